"""What a rerun may do to a run's folder: two runs are never mixed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from seqtool.errors import ConfigError, DataError
from seqtool.runtime.world import was_restarted

_ADVICE = "Choose another output.dir, or add output.overwrite=true to replace it."


def starts_over(overwrite: bool, refuse_other_run: Callable[[], None]) -> bool:
    """Whether what the folder holds is to be replaced. Without `overwrite`, it never is.

    A restarted job repeats its command line, but must not discard its own progress.
    """
    if overwrite and not was_restarted():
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
