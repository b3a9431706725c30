"""Take a subcommand's arguments through Hydra to its run, or to the jobs of its sweep."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from seqtool.cli import slurm
from seqtool.cli.flags import parse_flags, search_path
from seqtool.cli.globs import expand_globs, has_model_glob
from seqtool.cli.hydra_adapter import Composed, HydraSession, hydra_session, typed_config
from seqtool.cli.hydra_adapter.messages import config_errors
from seqtool.cli.hydra_record import has_sweep_record, is_unused, write_sweep_record
from seqtool.cli.job import JobRunner
from seqtool.cli.overrides import by_key, rewrite, with_text_last
from seqtool.cli.sweep import EndedJob, Sweep
from seqtool.config import Config
from seqtool.config.fields import Command
from seqtool.data.readers.sources import Sources, refuse_pipes
from seqtool.errors import ConfigError
from seqtool.messages import warn
from seqtool.runtime.world import launched_rank


@dataclass(frozen=True)
class _CommandLine:
    """A command line is a command with its composed config."""

    command: Command
    arguments: list[str]  # Those that a user's file lists for a sweep are among them.
    composed: Composed
    sweeping: bool

    @property
    def submits(self) -> bool:
        return "submitit" in self.composed.launcher

    @property
    def record_subfolder(self) -> str | None:
        """The subfolder takes Hydra's record of a job. An export's folder holds only the model."""
        if self.command == Command.EXPORT:
            return None
        return self.composed.record_subfolder


def launch(command: Command, words: list[str]) -> int:
    """Run a command on the words that follow its name, and return the exit code."""
    flags = parse_flags(str(command), words)
    arguments = flags.overrides or []
    sweeping = flags.multirun or "hydra.mode=MULTIRUN" in arguments
    with hydra_session(str(command), search_path(flags), arguments) as session:
        overrides = _overrides(session, arguments, sweeping)
        if flags.cfg:
            session.show_config(overrides, flags.cfg, flags.package, flags.resolve)
            return 0
        if flags.info:
            session.show_info(overrides, flags.info)
            return 0
        line = _CommandLine(command, arguments, session.compose(overrides, sweeping), sweeping)
        line = _with_sweep_from_file(session, line)
        if line.submits:
            slurm.check_launcher(line.composed.launcher, line.sweeping)
        if launched_rank():
            session.silence()
        with TemporaryDirectory() as scratch:
            if line.sweeping:
                return _launch_sweep(session, line, scratch)
            return _launch_run(session, line, scratch)


def _overrides(session: HydraSession, arguments: Sequence[str], sweeping: bool) -> list[str]:
    overrides = []
    with config_errors():  # OmegaConf checks a value that is registered as an option.
        for argument in arguments:
            if has_model_glob(argument):
                overrides.append(expand_globs(argument, session.groups, sweeping))
            else:
                overrides.append(rewrite(argument, session.groups, sweeping))
    return with_text_last(session.with_users_groups(overrides))


def _with_sweep_from_file(session: HydraSession, line: _CommandLine) -> _CommandLine:
    """Follow a user's file that asks for a sweep, or that lists the values of one."""
    sweeping = line.sweeping or line.composed.asks_for_sweep
    parameters = line.composed.sweep_parameters()
    typed_keys = by_key(line.arguments).keys()
    from_file = [word for word in parameters if typed_keys.isdisjoint(by_key([word]))]
    if not sweeping and from_file and not launched_rank():
        warn("Warning: hydra.sweeper.params has no effect without -m.")
    if not sweeping or (line.sweeping and not parameters):
        return line
    # Only composing shows what the file asks for, so this config has to be composed again.
    arguments = [*from_file, *line.arguments]
    overrides = line.composed.overrides
    if parameters:
        overrides = [*_overrides(session, arguments, sweeping), "hydra.sweeper.params=null"]
    return _CommandLine(line.command, arguments, session.compose(overrides, sweeping), sweeping)


def _launch_run(session: HydraSession, line: _CommandLine, scratch: str) -> int:
    config = typed_config(line.composed.config)
    # Placing the run changes Hydra's setting, so this is read first.
    is_dated = config.output.dir is None and line.composed.has_dated_folder(sweeping=False)
    folder = _folder_for_hydra(line, config, scratch)
    if line.command == Command.EXPORT and config.output.dir is not None:
        folder = scratch  # Hydra would make the folder, which an export does atomically.
    runner = JobRunner(line.command, line.record_subfolder)
    code: int = session.run(line.composed, runner, folder)
    # A refused run must not leave behind a dated folder with nothing but its config.
    if code and is_dated and folder and folder != scratch and is_unused(Path(folder)):
        shutil.rmtree(folder)
    return code


def _launch_sweep(session: HydraSession, line: _CommandLine, scratch: str) -> int:
    composed = line.composed
    jobs = session.plan_sweep(composed)
    if not jobs:
        raise ConfigError("The sweep has no jobs: one of its lists, ranges or globs is empty.")
    _, first_config = jobs[0]
    chosen_folder = _folder_for_hydra(line, first_config, scratch)
    hydra_folder = Path(chosen_folder or composed.hydra_folder(sweeping=True))
    folder = Path(first_config.output.dir or hydra_folder).expanduser().absolute()
    sweep = Sweep(line.command, jobs, folder, line.submits)
    if composed.has_numbered_jobs:
        has_glob = any(has_model_glob(argument) for argument in line.arguments)
        sweep.keep_earlier_numbers(line.record_subfolder, has_glob)
        session.place_sweep(composed, chosen_folder, sweep.numbers)
    else:
        session.place_sweep(composed, chosen_folder, numbers=None)
    if line.submits:
        for _, config in jobs:
            refuse_pipes(config)

    record = composed.sweep_record()
    has_earlier_record = has_sweep_record(hydra_folder)
    if not has_earlier_record:
        write_sweep_record(hydra_folder, record)
    codes = _run_jobs(session, line, sweep)
    # If all jobs were refused, the folder still holds the earlier sweep, and so keeps its record.
    if has_earlier_record and 0 in codes:
        write_sweep_record(hydra_folder, record)
    return max(codes, default=0)


def _run_jobs(session: HydraSession, line: _CommandLine, sweep: Sweep) -> list[int]:
    """Run a sweep's jobs, end with its table, and return the jobs' exit codes."""
    # Any other launcher runs each job in a process of its own, which cannot read our pipes.
    runs_here = line.composed.launcher.endswith(".BasicLauncher")
    sources = Sources() if runs_here else Sources(pipes=None)
    runner = JobRunner(line.command, line.record_subfolder, sweep, sources)
    if not launched_rank():
        sweep.warn_of_shared_steps()
    try:
        if not line.submits:
            return session.run_sweep(line.composed, runner)
        with slurm.explained_failures():
            outcomes = session.run_sweep(line.composed, runner)
        for index, outcome in enumerate(outcomes):
            slurm.show(outcome, sweep.number(index))
            finished = outcome.failure is None
            sweep.ended.append(EndedJob(outcome.arguments, outcome.folder, outcome.code, finished))
        return [outcome.code for outcome in outcomes]
    finally:
        if not launched_rank():
            sweep.conclude()


def _folder_for_hydra(line: _CommandLine, config: Config, scratch: str) -> str | None:
    """Return the folder for the run or the sweep, or None if the user has given Hydra one."""
    if launched_rank():  # Only rank 0's is kept.
        return scratch
    if config.output.dir is not None:
        folder = Path(config.output.dir).expanduser()
        if folder.exists() and not folder.is_dir():
            raise ConfigError(f"output.dir: {folder} is a file, not a folder.")
        return str(folder)
    if line.composed.has_dated_folder(line.sweeping):
        return _make_new_folder(line.composed.hydra_folder(line.sweeping))
    return None


def _make_new_folder(name: str) -> str:
    """Make a folder of this name, or of a numbered one if another run has started this second."""
    for attempt in itertools.count(1):
        candidate = name if attempt == 1 else f"{name}-{attempt}"
        with suppress(FileExistsError):
            Path(candidate).mkdir(parents=True)
            break
    return candidate
