"""From a subcommand's arguments to its jobs, through Hydra."""

from __future__ import annotations

import argparse
import itertools
import shutil
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig

from seqtool.cli import slurm
from seqtool.cli.compose import config_errors, hydra_for, typed_config
from seqtool.cli.job import Job
from seqtool.cli.overrides import quoted, rewrite
from seqtool.config import Config
from seqtool.errors import ConfigError
from seqtool.runtime.folder import in_use
from seqtool.runtime.world import launched_rank

_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. Settings are key=value: see `{self.prog} --help`.")


def _parse(command: str, arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(f"seqtool {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--package", "-p")
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=_INFO)
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-name", "-cn", default="config")
    return parser.parse_intermixed_args(arguments)


def launch(command: str, arguments: list[str]) -> int:
    flags = _parse(command, arguments)
    name = flags.config_name
    sweeping = flags.multirun or "hydra.mode=MULTIRUN" in flags.overrides
    with hydra_for(command, flags.config_dir) as hydra, tempfile.TemporaryDirectory() as scratch:
        with config_errors():
            overrides = [rewrite(a, hydra.config_loader, sweeping) for a in flags.overrides or []]
            if flags.cfg:
                hydra.show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
                return 0
            if flags.info:
                hydra.show_info(flags.info, name, overrides)
                return 0
            mode = RunMode.MULTIRUN if sweeping else RunMode.RUN
            composed = hydra.compose_config(name, overrides, mode)
            sweeping = sweeping or composed.hydra.mode == RunMode.MULTIRUN
            submits = "submitit" in composed.hydra.launcher._target_
            if submits:
                slurm.check_launcher(composed.hydra.launcher._target_, sweeping)
            configs = (
                _check_jobs(hydra, composed, overrides) if sweeping else [typed_config(composed)]
            )
            overrides += _folder_overrides(composed, configs[0], sweeping, scratch)
        if not sweeping:
            done = hydra.run(name, Job(command), overrides)
            if done.return_value and configs[0].output.dir is None:
                _remove_if_unused(Path(done.hydra_cfg.hydra.runtime.output_dir))  # type: ignore[union-attr]
            return int(done.return_value)

        def sweep() -> list[Any]:
            job = Job(command, submits)
            batches = hydra.multirun(name, job, [*overrides, "hydra.mode=MULTIRUN"])
            return [done.return_value for batch in batches or [] for done in batch]

        return slurm.submit(sweep) if submits else int(max(sweep(), default=0))


def _check_jobs(hydra: Hydra, composed: DictConfig, overrides: list[str]) -> list[Config]:
    """Every job's config, so that a bad value in the last job stops a sweep before the first."""
    parsed = OverridesParser.create(hydra.config_loader).parse_overrides(overrides)
    own = [override for override in parsed if not override.is_hydra_override()]
    return [
        typed_config(hydra.config_loader.load_sweep_config(composed, job))
        for job in BasicSweeper.split_arguments(own, None)[0]
    ]


def _folder_overrides(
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
        # A rerun that is refused must not replace the config of the run that is there.
        keep = (folder / ".hydra").exists() and (not config.output.overwrite or in_use(folder))
        return [f"{key}={quoted(str(folder))}", *(["hydra.output_subdir=null"] if keep else [])]
    section = composed.hydra.sweep if sweeping else composed.hydra.run
    if "${now:" not in str(section._get_node("dir")):
        return []
    HydraConfig.instance().set_config(composed)
    return [f"{key}={quoted(_new_folder(str(section.dir)))}"]


def _new_folder(name: str) -> str:
    """Runs that start in the same second each get a folder of their own."""
    for attempt in itertools.count(1):
        candidate = name if attempt == 1 else f"{name}-{attempt}"
        try:
            Path(candidate).mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return candidate


def _remove_if_unused(folder: Path) -> None:
    """A refused run leaves no folder with nothing in it but Hydra's copy of the config."""
    if {entry.name for entry in folder.iterdir()} <= {".hydra", ".lock"} and not in_use(folder):
        shutil.rmtree(folder)
