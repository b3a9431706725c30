"""From a subcommand's arguments to its jobs, through Hydra."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from seqtool.cli import slurm
from seqtool.cli.flags import parse_flags
from seqtool.cli.folders import folder_overrides, remove_if_unused
from seqtool.cli.globs import expand_globs
from seqtool.cli.hydra_adapter import (
    Hydra,
    config_errors,
    has_numbered_jobs,
    hydra_for,
    show_config,
    show_info,
    sweep_jobs,
    sweep_parameters,
    typed_config,
    with_own_groups,
)
from seqtool.cli.hydra_record import recording_sweep
from seqtool.cli.job import Job
from seqtool.cli.overrides import quoted, rewrite, with_text_last
from seqtool.cli.search_path import search_path
from seqtool.cli.sweep import Ended, Sweep
from seqtool.cli.sweep_folders import by_key, subdir_override
from seqtool.errors import ConfigError
from seqtool.messages import warn
from seqtool.runtime.world import launched_rank

_NO_RECORD = "hydra.output_subdir=null"  # the job writes it: see hydra_record.py


@dataclass
class _Composed:
    """A command line, as Hydra takes it."""

    name: str  # of the primary config
    overrides: list[str]
    config: DictConfig
    sweeping: bool
    has_glob: bool  # of models

    @property
    def submits(self) -> bool:
        return "submitit" in self.config.hydra.launcher._target_


def launch(command: str, arguments: list[str]) -> int:
    flags = parse_flags(command, arguments)
    folders, name = search_path(flags.config_path, flags.config_dir, flags.config_name)
    typed = flags.overrides or []
    sweeping = flags.multirun or "hydra.mode=MULTIRUN" in typed
    with hydra_for(command, folders, name, typed) as hydra, TemporaryDirectory() as scratch:
        with config_errors():
            if flags.cfg or flags.info:
                overrides, _ = _rewritten(hydra, name, typed, sweeping)
                if flags.cfg:
                    show_config(hydra, name, overrides, flags.cfg, flags.package, flags.resolve)
                else:
                    show_info(hydra, name, overrides, flags.info)
                return 0
            composed = _compose(hydra, name, typed, sweeping)
            if composed.submits:
                slurm.check_launcher(composed.config.hydra.launcher._target_, composed.sweeping)
        start = _launch_sweep if composed.sweeping else _launch_run
        return start(hydra, command, composed, scratch)


def _compose(hydra: Hydra, name: str, typed: list[str], sweeping: bool) -> _Composed:
    """A user's YAML may ask for a sweep, and may list its values."""
    overrides, has_glob = _rewritten(hydra, name, typed, sweeping)
    config = hydra.compose_config(name, overrides, RunMode.MULTIRUN if sweeping else RunMode.RUN)
    sweeping = sweeping or config.hydra.mode == RunMode.MULTIRUN
    parameters = sweep_parameters(config)
    from_file = [each for each in parameters if not by_key([each]).keys() & by_key(typed).keys()]
    if sweeping and parameters:
        overrides, has_glob = _rewritten(hydra, name, from_file + typed, sweeping)
        overrides.append("hydra.sweeper.params=null")
        config = hydra.compose_config(name, overrides, RunMode.MULTIRUN)
    elif from_file and not launched_rank():
        warn("Warning: hydra.sweeper.params has no effect without -m.")
    return _Composed(name, overrides, config, sweeping, has_glob)


def _rewritten(hydra: Hydra, name: str, typed: list[str], sweeping: bool) -> tuple[list[str], bool]:
    """The overrides for Hydra, and whether any is a glob of models."""
    globs = {each: expand_globs(each, hydra.config_loader, sweeping) for each in typed}
    overrides = [globs[each] or rewrite(each, hydra.config_loader, sweeping) for each in typed]
    return with_text_last(with_own_groups(hydra, name, overrides)), any(globs.values())


def _record_folder(command: str, composed: _Composed) -> str | None:
    """Where a job writes Hydra's record of it. An export's folder holds only the model."""
    return None if command == "export" else composed.config.hydra.output_subdir


def _launch_run(hydra: Hydra, command: str, composed: _Composed, scratch: str) -> int:
    with config_errors():
        config = typed_config(composed.config)
        overrides = composed.overrides + folder_overrides(composed.config, config, False, scratch)
    if command == "export" and config.output.dir is not None:  # it makes that folder atomically
        overrides.append(f"hydra.run.dir={quoted(scratch)}")
    job = Job(command, _record_folder(command, composed))
    done = hydra.run(composed.name, job, [*overrides, _NO_RECORD])
    if done.return_value and config.output.dir is None:
        assert done.hydra_cfg is not None
        remove_if_unused(Path(done.hydra_cfg.hydra.runtime.output_dir), composed.config)
    return int(done.return_value)


def _launch_sweep(hydra: Hydra, command: str, composed: _Composed, scratch: str) -> int:
    name, record = composed.name, _record_folder(command, composed)
    with config_errors():
        jobs = sweep_jobs(hydra, composed.config, composed.overrides)
        if not jobs:
            raise ConfigError("The sweep has no jobs: one of its lists, ranges or globs is empty.")
        first = jobs[0][1]
        overrides = composed.overrides + folder_overrides(composed.config, first, True, scratch)
        HydraConfig.instance().set_config(hydra.compose_config(name, overrides, RunMode.MULTIRUN))
        folder = Path(first.output.dir or HydraConfig.get().sweep.dir).expanduser()
        sweep = Sweep(command, jobs, folder.absolute(), composed.submits)
        if has_numbered_jobs(composed.config):
            sweep.keep_earlier_numbers(record, composed.has_glob)
            overrides.append(subdir_override(sweep.numbers))
    job = Job(command, record, composed.submits, sweep)
    multirun = partial(hydra.multirun, name, job, [*overrides, _NO_RECORD, "hydra.mode=MULTIRUN"])
    run = partial(_run_sweep, sweep, multirun)
    return max(recording_sweep(run), default=0)


def _run_sweep(sweep: Sweep, multirun: Callable[[], Any]) -> list[int]:
    """The jobs' exit codes. Rank 0 ends with the table, unless the sweep was told to stop."""

    def outcomes() -> list[Any]:
        returns = [done for batch in multirun() or [] for done in batch]
        for done in returns if sweep.submitted else ():
            own = done.return_value
            sweep.ended.append(Ended(done.overrides, own.folder, own.code, own.failure is None))
        return [done.return_value for done in returns]

    if not launched_rank():
        sweep.warn()
    try:
        with closing(sweep):
            return slurm.submit(outcomes, sweep.number) if sweep.submitted else outcomes()
    finally:
        was_stopped = not sweep.submitted and any(job.code > 128 for job in sweep.ended)
        if sweep.ended and not was_stopped and not launched_rank():
            sweep.conclude()
