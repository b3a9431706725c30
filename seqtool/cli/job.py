"""Run one job, which is a lone run or one point of a sweep."""

from __future__ import annotations

import gc
import shlex
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from omegaconf import DictConfig

from seqtool.cli import slurm
from seqtool.cli.failures import EXPECTED, exit_code
from seqtool.cli.hydra_adapter import HydraJob, JobRequest
from seqtool.cli.hydra_record import recorded
from seqtool.cli.process import reuse_freed_memory
from seqtool.cli.sweep import EndedJob, Sweep
from seqtool.cli.unused import refuse_misleading, unused_settings
from seqtool.config import QUANTISATIONS, Config
from seqtool.config.fields import Command
from seqtool.data.readers.sources import Sources
from seqtool.messages import printable, warn
from seqtool.models.hub import Hub
from seqtool.prepare.job import Job
from seqtool.report.console import messages_on_stderr
from seqtool.runtime.stop import Stopped
from seqtool.runtime.world import World, join_world, launched_size, watching_ranks

_LONG_ROW = 4096  # tokens


@dataclass(frozen=True)
class JobRunner:
    """Hydra calls the runner with each job's config. A launcher may pickle it to do so."""

    command: Command
    record_subfolder: str | None  # for Hydra's record of the job
    sweep: Sweep | None = None
    # The jobs of a sweep share these, so that all get the same data and the same commits.
    sources: Sources = field(default_factory=Sources)
    hub: Hub = field(default_factory=Hub)

    def __call__(self, composed: DictConfig) -> int | slurm.Outcome:
        hydra_job = HydraJob(composed)
        if self.sweep is not None and self.sweep.submitted:
            with slurm.as_task(hydra_job.arguments, hydra_job.folder) as outcome:
                outcome.code = self.run(hydra_job.request())
            return outcome
        code = 1  # This stays if a bug ends the job.
        finished = False
        try:
            code = self.run(hydra_job.request())
            finished = True
        except EXPECTED as error:
            code = exit_code(error)
        finally:
            if self.sweep is not None:
                ended = EndedJob(hydra_job.arguments, hydra_job.folder, code, finished)
                self.sweep.ended.append(ended)
        # Hydra goes on to the next job. After a stop it must not, and a rank cannot go on alone.
        if code > 128 or (not finished and launched_size() > 1):
            raise SystemExit(code)
        return code

    @messages_on_stderr()  # A launcher may call the job in a process of its own.
    def run(self, request: JobRequest) -> int:
        """Run the command on every rank, and return its exit code."""
        config = request.config
        world = join_world(config.parallel.timeout)
        _tune_memory(config, world)
        if self.sweep is not None:
            if request.index > 0:
                gc.collect()  # The last job's model and optimiser are held in reference cycles.
            if world.is_main:
                _print_heading(self.sweep, request)
        # Only rank 0 knows a dated folder.
        folder, resume_in = world.from_main(_folders(request))
        job = Job(world, folder, self.sources, self.hub)
        if self.sweep is not None:
            job = self.sweep.share_with(job, request.index, request.arguments)

        arguments = request.arguments
        refuse_misleading(arguments, config, self.command, sweeping=self.sweep is not None)
        for warning in unused_settings(arguments, config, self.command, request.file_keys):
            if world.is_main:
                warn(f"Warning: {warning}")

        module = import_module(f"seqtool.commands.{str(self.command).replace('-', '_')}")
        try:
            with (
                watching_ranks(world.timeout),
                recorded(request.record, folder, self.record_subfolder, world),
            ):
                code: int = module.run(config, job)
        except Stopped as stop:
            stop.folder = resume_in
            raise
        return max(world.gather(code))  # So a late failure on one rank fails them all.


def _folders(request: JobRequest) -> tuple[Path, str]:
    """Return the job's folder, and the `output.dir` with which a stopped job resumes."""
    folder = request.folder
    if folder.is_relative_to(Path.cwd()):
        folder = folder.relative_to(Path.cwd())  # This is shorter in messages.
    return folder, request.config.output.dir or request.sweep_folder or str(folder)


def _tune_memory(config: Config, world: World) -> None:
    # Long rows are short of memory, and beside their attention a page fault costs little.
    longest_row = max(config.protocol.window or 0, config.data.max_length or 0)
    thrifty = config.parallel.sp_degree > 1 or longest_row > _LONG_ROW
    # Quantising frees each wide weight just after it has made the narrow one, which leaves holes.
    if config.model.quantize in QUANTISATIONS or config.reference.quantize in QUANTISATIONS:
        thrifty = True
    reuse_freed_memory(thrifty, sharded=config.parallel.shard_weights and world.size > 1)


def _print_heading(sweep: Sweep, request: JobRequest) -> None:
    """Print a line on stdout, where it tells one job's result from the next."""
    if request.index > 0:
        print()
    arguments = printable(shlex.join(request.arguments))
    print(f"Job #{sweep.number(request.index)}: {arguments}", flush=True)
