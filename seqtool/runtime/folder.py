"""A run's folder: one run in it at a time, and never two runs mixed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from seqtool.errors import ConfigError, DataError
from seqtool.runtime.world import World

_ADVICE = "Choose another output.dir, or add output.overwrite=true to replace it."


@contextmanager
def claimed(folder: Path, world: World) -> Iterator[None]:
    """Rank 0 holds the folder. The system frees the lock of a killed run."""
    lock = FileLock(folder / ".lock", timeout=0)

    def acquire() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise ConfigError(
                f"{folder} is in use by another run. Wait for it, or choose another output.dir."
            ) from None

    world.on_main(acquire)
    try:
        yield
    finally:
        lock.release()


def in_use(folder: Path) -> bool:
    try:
        with FileLock(folder / ".lock", timeout=0):
            return False
    except Timeout:
        return True


def starts_over(overwrite: bool, refuse_other_run: Callable[[], None]) -> bool:
    """Whether what the folder holds is to be replaced. Without `overwrite`, it never is.

    A restarted job repeats its command line, but must not discard its own progress.
    """
    restarts = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
    if overwrite and all(os.environ.get(name, "0") == "0" for name in restarts):
        return True
    try:
        refuse_other_run()
    except (ConfigError, DataError):
        if not overwrite:
            raise
        return True  # a restarted job that had not yet replaced the old run
    return False


def refuse_unclaimed(paths: Iterable[Path], command: str) -> None:
    """Raise if any of a run's `paths` exists, in a folder that has no record of such a run."""
    for path in paths:
        if path.exists():
            raise ConfigError(f"{path} is in the way, and no {command} run here made it. {_ADVICE}")


def refuse_changes(folder: Path, stored: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Raise if the run in `folder` had other settings. Both map a setting's name to JSON."""
    changes = [
        f"  {key}: was {stored.get(key)}, is now {current.get(key)}"
        for key in {**stored, **current}
        if stored.get(key) != current.get(key)
    ]
    if changes:
        lines = [f"{folder} holds a run that differs from this one:", *changes, _ADVICE]
        raise ConfigError("\n".join(lines))
