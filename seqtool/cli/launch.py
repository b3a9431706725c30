"""From a subcommand's arguments to its jobs, through Hydra."""

from __future__ import annotations

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from hydra.types import RunMode

from seqtool.cli import slurm
from seqtool.cli.folders import folder_overrides, keeping_sweep_record, remove_if_unused
from seqtool.cli.hydra_adapter import config_errors, hydra_for, sweep_configs, typed_config
from seqtool.cli.job import Job
from seqtool.cli.overrides import rewrite
from seqtool.errors import ConfigError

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
                sweep_configs(hydra, composed, overrides) if sweeping else [typed_config(composed)]
            )
            overrides += folder_overrides(composed, configs[0], sweeping, scratch)
            job = Job(command, composed.hydra.output_subdir, submits)
            overrides.append("hydra.output_subdir=null")  # the job writes it
        if not sweeping:
            done = hydra.run(name, job, overrides)
            if done.return_value and configs[0].output.dir is None:
                assert done.hydra_cfg is not None
                remove_if_unused(Path(done.hydra_cfg.hydra.runtime.output_dir), composed)
            return int(done.return_value)

        def sweep() -> list[Any]:
            batches = hydra.multirun(name, job, [*overrides, "hydra.mode=MULTIRUN"])
            return [done.return_value for batch in batches or [] for done in batch]

        run = partial(slurm.submit, sweep) if submits else sweep
        return max(keeping_sweep_record(configs[0].output.dir, run), default=0)
