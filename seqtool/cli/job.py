"""One job: a run, or one point of a sweep. A launcher may pickle it and call it elsewhere."""

from __future__ import annotations

import gc
import shlex
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from seqtool.cli import slurm
from seqtool.cli.failures import reported
from seqtool.cli.folders import job_overrides, typed_overrides
from seqtool.cli.hydra_adapter import typed_config
from seqtool.cli.hydra_record import recorded
from seqtool.cli.process import reuse_freed_memory
from seqtool.cli.sweep import Ended, Sweep
from seqtool.cli.unused import refuse_misleading, unused_settings
from seqtool.config.fields import Command
from seqtool.data.readers.pipes import holding
from seqtool.data.readers.sources import Sources
from seqtool.messages import printable, warn
from seqtool.prepare.job import Job as CommandJob
from seqtool.prepare.piped import refuse_pipes
from seqtool.prepare.sweep_job import running
from seqtool.report.console import messages_on_stderr
from seqtool.runtime.stop import Stopped
from seqtool.runtime.world import join_world, launched_size, watching_ranks

_LONG_ROW = 4096


@dataclass(frozen=True)
class Job:
    command: str
    record: str | None  # the subfolder for Hydra's record of the job
    submitted: bool = False  # it runs as a task of a submitit job
    sweep: Sweep | None = None
    sources: Sources = field(default_factory=Sources)

    def __post_init__(self) -> None:
        for config in self.sweep.configs if self.sweep and self.submitted else ():
            refuse_pipes(config)

    def __call__(self, composed: DictConfig) -> int | slurm.Outcome:
        if self.submitted:
            return slurm.run_task(lambda: self._run(composed), job_overrides(), _folder(composed))
        finished, code = False, 1

        def run() -> int:
            nonlocal finished
            code = self._run(composed)
            finished = True
            return code

        try:
            code = reported(run)
        finally:
            if self.sweep is not None:
                self.sweep.ended.append(Ended(job_overrides(), _folder(composed), code, finished))
        # Hydra goes on to the next job. After a stop it must not, and a rank cannot go on alone.
        if code > 128 or (not finished and launched_size() > 1):
            raise SystemExit(code)
        return code

    @messages_on_stderr()  # A launcher may call the job in a process of its own.
    def _run(self, composed: DictConfig) -> int:
        config = typed_config(composed)
        world = join_world(config.parallel.timeout)
        # Long rows are short of memory, and beside their attention a page fault costs little.
        longest = max(config.protocol.window or 0, config.data.max_length or 0)
        thrifty = config.parallel.sp_degree > 1 or longest > _LONG_ROW
        reuse_freed_memory(thrifty, sharded=config.parallel.shard_weights and world.size > 1)
        hydra = HydraConfig.get()
        sweeping = hydra.mode == RunMode.MULTIRUN
        if sweeping:  # the last job's model and optimiser are held in reference cycles
            gc.collect()
        if self.sweep is not None:
            if world.is_main:
                _print_heading(self.sweep.number(hydra.job.num), is_first=not hydra.job.num)
        folder = _folder(composed)
        if folder.is_relative_to(Path.cwd()):
            folder = folder.relative_to(Path.cwd())  # shorter in messages
        resume_in = config.output.dir or str(hydra.sweep.dir if sweeping else folder)
        folder, resume_in = world.from_main((folder, resume_in))
        name = self.command.replace("-", "_")
        command = import_module(f"seqtool.commands.{name}")
        refuse_misleading(typed_overrides(), config, Command[name.upper()], sweeping)
        warnings = list(unused_settings(typed_overrides(), config, Command[name.upper()]))
        for warning in warnings if world.is_main else ():
            warn(f"Warning: {warning}")
        try:
            record = recorded(folder, self.record, composed, world)
            # Any other launcher runs each job in a process of its own.
            is_here = not sweeping or hydra.launcher._target_.endswith(".BasicLauncher")
            job = CommandJob(world, folder, self.sources if is_here else Sources(pipes=None))
            if self.sweep is not None:
                job = self.sweep.job(job, hydra.job.num, job_overrides())
            with watching_ranks(world.timeout), record, running(job), holding(job.sources.pipes):
                takes_job = command.run.__code__.co_argcount == 2
                arguments = (job,) if takes_job else (world, folder)
                code: int = command.run(config, *arguments)
        except Stopped as stop:
            stop.folder = resume_in
            raise
        return max(world.gather(code))  # also, a late failure on one rank fails them all


def _folder(composed: DictConfig) -> Path:
    """The running job's. A sweep may vary `output.dir` itself, which Hydra does not follow."""
    hydra = HydraConfig.get()
    if composed.output.dir is None:
        return Path(hydra.runtime.output_dir)
    own = str(hydra.sweep.subdir) if hydra.mode == RunMode.MULTIRUN else ""
    return Path(hydra.runtime.cwd, Path(composed.output.dir).expanduser(), own)


def _print_heading(number: int, is_first: bool) -> None:
    """On stdout, where it tells one job's result from the next."""
    gap = "" if is_first else "\n"
    print(f"{gap}Job #{number}: {printable(shlex.join(typed_overrides()))}", flush=True)
