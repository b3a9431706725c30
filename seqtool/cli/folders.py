"""Which folder a run or a sweep gets, and Hydra's record in it: `.hydra/` and `multirun.yaml`.

Hydra writes them before a run can be refused, over those of the run that is there. So its own
`.hydra/` is switched off, and the job writes the same files once it has a right to the folder.
"""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from seqtool.cli.hydra_adapter import is_dated, to_yaml
from seqtool.cli.overrides import as_typed, quoted
from seqtool.config import Config
from seqtool.errors import ConfigError
from seqtool.runtime.lock import in_use
from seqtool.runtime.stop import Stopped
from seqtool.runtime.world import World, launched_rank


def folder_overrides(
    composed: DictConfig, config: Config, sweeping: bool, scratch: str
) -> list[str]:
    """Where Hydra's own files go. Only rank 0's are kept."""
    key = "hydra.sweep.dir" if sweeping else "hydra.run.dir"
    if launched_rank():
        return [f"{key}={quoted(scratch)}", "++hydra.hydra_logging.handlers.console.level=ERROR"]
    if config.output.dir is not None:
        folder = Path(config.output.dir).expanduser()
        if folder.exists() and not folder.is_dir():
            raise ConfigError(f"output.dir: {folder} is a file, not a folder.")
        return [f"{key}={quoted(str(folder))}"]
    section = composed.hydra.sweep if sweeping else composed.hydra.run
    if not is_dated(section):
        return []
    HydraConfig.instance().set_config(composed)
    return [f"{key}={quoted(_new_folder(str(section.dir)))}"]


def _new_folder(name: str) -> str:
    """Runs that start in the same second each get a folder of their own."""
    for attempt in itertools.count(1):
        candidate = name if attempt == 1 else f"{name}-{attempt}"
        with suppress(FileExistsError):
            Path(candidate).mkdir(parents=True)
            break
    return candidate


def remove_if_unused(folder: Path, composed: DictConfig) -> None:
    """Remove the dated folder of a refused run, if it holds nothing but the run's config."""
    if is_dated(composed.hydra.run) and is_unused(folder):
        shutil.rmtree(folder)


def is_unused(folder: Path) -> bool:
    """Whether the folder holds no run's output, and no running job has locked it."""
    return {entry.name for entry in folder.iterdir()} <= {".hydra", ".lock"} and not in_use(folder)


@contextmanager
def recorded(
    folder: Path, subfolder: str | None, composed: DictConfig, world: World
) -> Iterator[None]:
    """Write the job's record: at once in an unused folder, else once the job finishes or saves.

    A job that is refused thus leaves the record of the run that is there.
    """
    if subfolder is None:
        yield
        return
    record = folder / subfolder

    def begin() -> None:
        if not record.exists() or is_unused(folder):
            _write(record, composed)

    def end() -> None:
        if world.is_main:
            with suppress(OSError):  # a full disk must not hide the result or the stop
                _write(record, composed)

    world.on_main(begin)
    try:
        yield
    except Stopped:
        end()
        raise
    end()


def _write(record: Path, composed: DictConfig) -> None:
    record.mkdir(parents=True, exist_ok=True)
    (record / "config.yaml").write_text(to_yaml(composed), encoding="utf-8")
    OmegaConf.save(HydraConfig.instance().cfg, record / "hydra.yaml")
    (record / "overrides.yaml").write_text(yaml.safe_dump(typed_overrides()), encoding="utf-8")


def job_overrides() -> list[str]:
    """The running job's overrides as Hydra was given them, with no interpolation filled in."""
    return list(map(str, OmegaConf.to_container(HydraConfig.get().overrides.task) or ()))


def typed_overrides() -> list[str]:
    """The running job's overrides, as a user would type them."""
    return list(map(as_typed, job_overrides()))


def keeping_sweep_record(folder: str | None, sweep: Callable[[], list[int]]) -> list[int]:
    """The exit codes of `sweep`. If no job succeeds, an earlier sweep's record is put back."""
    if folder is None or launched_rank():
        return sweep()
    record = Path(folder, "multirun.yaml").expanduser()
    earlier = record.read_bytes() if record.exists() else None
    codes = sweep()
    if earlier is not None and all(codes):
        record.write_bytes(earlier)
    return codes
