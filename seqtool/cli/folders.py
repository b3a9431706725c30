"""Which folder a run or a sweep gets."""

from __future__ import annotations

import itertools
import shutil
from contextlib import suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from seqtool.cli.hydra_adapter import is_dated
from seqtool.cli.overrides import as_typed, quoted
from seqtool.config import Config
from seqtool.errors import ConfigError
from seqtool.runs.lock import in_use
from seqtool.runtime.world import launched_rank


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


def job_overrides() -> list[str]:
    """The running job's overrides as Hydra was given them, with no interpolation filled in."""
    return list(map(str, OmegaConf.to_container(HydraConfig.get().overrides.task) or ()))


def typed_overrides() -> list[str]:
    """The running job's overrides, as a user would type them."""
    return list(map(as_typed, job_overrides()))
