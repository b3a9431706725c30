"""Which folder a run or a sweep gets."""

from __future__ import annotations

import itertools
import shutil
from contextlib import suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from seqtool.cli.hydra_adapter import is_dated
from seqtool.cli.overrides import quoted
from seqtool.config import Config
from seqtool.errors import ConfigError
from seqtool.runtime.lock import in_use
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
    """A refused run leaves no folder of its own making with nothing in it but its config."""
    if is_dated(composed.hydra.run) and is_unused(folder):
        shutil.rmtree(folder)


def is_unused(folder: Path) -> bool:
    """No run has left anything in it, and none is about to."""
    return {entry.name for entry in folder.iterdir()} <= {".hydra", ".lock"} and not in_use(folder)
