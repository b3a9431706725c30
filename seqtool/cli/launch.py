"""From a subcommand's arguments to its jobs, through Hydra."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from seqtool.cli import slurm
from seqtool.cli.flags import parse_flags
from seqtool.cli.folders import folder_overrides, keeping_sweep_record, remove_if_unused
from seqtool.cli.globs import expand_globs
from seqtool.cli.hydra_adapter import (
    config_errors,
    has_numbered_jobs,
    hydra_for,
    show_config,
    sweep_jobs,
    sweep_parameters,
    typed_config,
    with_own_groups,
)
from seqtool.cli.job import Job
from seqtool.cli.overrides import quoted, rewrite, with_text_last
from seqtool.cli.search_path import search_path
from seqtool.cli.sweep import Ended, Sweep
from seqtool.cli.sweep_folders import by_key, subdir_override
from seqtool.report.console import say
from seqtool.runtime.world import launched_rank


def launch(command: str, arguments: list[str]) -> int:
    flags = parse_flags(command, arguments)
    folders, name = search_path(flags.config_path, flags.config_dir, flags.config_name)
    typed = flags.overrides or []
    sweeping = flags.multirun or "hydra.mode=MULTIRUN" in typed
    with hydra_for(command, folders, name, typed) as hydra, TemporaryDirectory() as scratch:
        with config_errors():
            overrides, has_glob = _rewritten(hydra, name, typed, sweeping)
            if flags.cfg:
                show_config(hydra, name, overrides, flags.cfg, flags.package, flags.resolve)
                return 0
            if flags.info:
                hydra.show_info(flags.info, name, overrides)
                return 0
            mode = RunMode.MULTIRUN if sweeping else RunMode.RUN
            composed = hydra.compose_config(name, overrides, mode)
            sweeping = sweeping or composed.hydra.mode == RunMode.MULTIRUN
            from_file = _not_typed(sweep_parameters(composed), typed)
            if sweeping and sweep_parameters(composed):
                overrides, has_glob = _rewritten(hydra, name, from_file + typed, sweeping)
                overrides.append("hydra.sweeper.params=null")
                composed = hydra.compose_config(name, overrides, RunMode.MULTIRUN)
            elif from_file and not launched_rank():
                say("Warning: hydra.sweeper.params has no effect without -m.", "yellow")
            submits = "submitit" in composed.hydra.launcher._target_
            if submits:
                slurm.check_launcher(composed.hydra.launcher._target_, sweeping)
            jobs = sweep_jobs(hydra, composed, overrides) if sweeping else []
            first = jobs[0][1] if jobs else typed_config(composed)
            overrides += folder_overrides(composed, first, sweeping, scratch)
            record, sweep = composed.hydra.output_subdir, None
            if command == "export":  # its folder appears whole, and holds only the model
                record = None
                if first.output.dir is not None and not sweeping:
                    overrides.append(f"hydra.run.dir={quoted(scratch)}")
            if sweeping:
                HydraConfig.instance().set_config(hydra.compose_config(name, overrides, mode))
                folder = Path(first.output.dir or HydraConfig.get().sweep.dir).expanduser()
                sweep = Sweep(command, jobs, folder.absolute(), submits)
                if has_glob and record and has_numbered_jobs(composed):
                    sweep.keep_earlier_numbers(record)
                    overrides.append(subdir_override(sweep.numbers))
            job = Job(command, record, submits, sweep)
            overrides.append("hydra.output_subdir=null")  # the job writes it
        if sweep is not None:
            multirun = partial(hydra.multirun, name, job, [*overrides, "hydra.mode=MULTIRUN"])
            run = partial(_run_sweep, sweep, multirun)
            return max(keeping_sweep_record(first.output.dir, run), default=0)
        done = hydra.run(name, job, overrides)
        if done.return_value and first.output.dir is None:
            assert done.hydra_cfg is not None
            remove_if_unused(Path(done.hydra_cfg.hydra.runtime.output_dir), composed)
        return int(done.return_value)


def _rewritten(hydra: Any, name: str, typed: list[str], sweeping: bool) -> tuple[list[str], bool]:
    """The overrides for Hydra, and whether any is a glob of models."""
    globs = {each: expand_globs(each, hydra.config_loader, sweeping) for each in typed}
    overrides = [globs[each] or rewrite(each, hydra.config_loader, sweeping) for each in typed]
    return with_text_last(with_own_groups(hydra, name, overrides)), any(globs.values())


def _not_typed(parameters: list[str], typed: list[str]) -> list[str]:
    """A file's sweep over a key gives way to that key on the command line."""
    return [each for each in parameters if not by_key([each]).keys() & by_key(typed).keys()]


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
