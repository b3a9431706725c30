"""The steps that eval-ppl, eval-tasks and score-logprobs share. Every rank takes each of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from seqtool.config import Config
from seqtool.config.fields import Command
from seqtool.data.loader import Loader
from seqtool.data.tokenize.vocabulary import was_corrected
from seqtool.prepare.attempt import Attempt, identify_fully, say_finished, start_over
from seqtool.prepare.inputs import Inputs, check_inputs_survive, warn_of_absent_columns
from seqtool.prepare.job import Job
from seqtool.prepare.pipelines import resumable_pipeline
from seqtool.prepare.provenance import describe_engine
from seqtool.prepare.reference_data import check_data_is_stored
from seqtool.prepare.reference_output import ReferenceFolder, plan_reference
from seqtool.prepare.scoring_folder import ScoringFolder
from seqtool.prepare.setup import Setup, set_up, warn_of_slow_paths
from seqtool.prepare.stored_tokens import has_todays_tokens
from seqtool.report.console import print_opening
from seqtool.report.trackers import track_evaluation
from seqtool.runs.lock import lock_run_dir
from seqtool.runs.matching import SCORES_FINGERPRINT
from seqtool.runs.migration import has_corrected_task_contexts
from seqtool.runs.record import RunRecord
from seqtool.runs.run_folder import StoredRun
from seqtool.runtime.files import checksums
from seqtool.runtime.world import World
from seqtool.types import Purpose

if TYPE_CHECKING:
    from seqtool.engine.engine import Engine, Reference
    from seqtool.scoring.pipeline import Pipeline
    from seqtool.scoring.runner import Runner


@dataclass(frozen=True)
class ScoringRun:
    """A scoring run is identified, and has a loader for each of its data sets or tasks."""

    attempt: Attempt
    folder: ScoringFolder
    setup: Setup
    loaders: list[Loader]

    @property
    def config(self) -> Config:
        return self.setup.config

    @property
    def world(self) -> World:
        return self.setup.world

    @property
    def reference_folder(self) -> ReferenceFolder:
        return ReferenceFolder(self.folder, self.config)

    def opening(self) -> dict[str, str]:
        """Return what runs, in words. The precision in it is settled once a model has loaded."""
        return _opening(self.folder.command, self.setup, self.loaders)


@contextmanager
def lock_folder(folder: ScoringFolder, inputs: Inputs, world: World) -> Iterator[StoredRun | None]:
    """Lock the folder, and yield the run in it that this one may continue."""
    sources = []
    for data_set in inputs.data_sets:
        sources += data_set.sources
    reference_folder = ReferenceFolder(folder, inputs.config)
    replaced = [*folder.replaced_files(), *reference_folder.replaced_files(), folder.page]
    check_inputs_survive(inputs.models, sources, replaced)
    with lock_run_dir(folder.path, world):
        world.on_main(folder.settle_rewrite)
        stored = world.on_main(folder.read_stored_run)
        if stored is None:
            world.on_main(partial(folder.refuse_foreign_files, None))
        world.on_main(partial(reference_folder.refuse_foreign_files, stored is not None))
        yield stored


def prepare_scoring(attempt: Attempt, folder: ScoringFolder, job: Job) -> ScoringRun:
    """Choose the device, load the tokenizer, and compare the whole run with the stored one."""
    purpose: Purpose = "score" if folder.command == Command.SCORE_LOGPROBS else "eval"
    setup = set_up(attempt.inputs, job, purpose)
    loaders = []
    for data_set in attempt.inputs.data_sets:
        if data_set.task is None:
            loaders.append(setup.record_loader(data_set, purpose))
        else:
            loaders.append(setup.task_loader(data_set))
    if job.world.is_main:
        print_opening(_opening(folder.command, setup, loaders))

    attempt = identify_fully(attempt, setup, loaders)
    warn_of_absent_columns(attempt.inputs, job.world)
    # A stored result is superseded if today's code gives other defaults or tokens.
    if attempt.corrected and attempt.record is not None:
        attempt = start_over(attempt, attempt.corrected, job.world)
    elif job.world.on_main(partial(_has_old_tokens, attempt, setup, loaders)):
        attempt = start_over(attempt, [], job.world)
    return ScoringRun(attempt, folder, setup, loaders)


def _opening(command: Command, setup: Setup, loaders: Sequence[Loader]) -> dict[str, str]:
    if command == Command.EVAL_TASKS:
        return setup.opening(tasks=loaders)
    return setup.opening(data=loaders)


def _has_old_tokens(attempt: Attempt, setup: Setup, loaders: Sequence[Loader]) -> bool:
    record = attempt.record
    if record is None:
        return False
    if not record.lines_path.is_file() or not record.matches_checksum(record.lines_path):
        return False  # Nothing shows what it was made on, and it is computed again anyway.
    has_corrected_tasks = has_corrected_task_contexts(attempt.identity.work)
    contexts_may_differ = has_corrected_tasks or was_corrected(setup.vocabulary)
    return not has_todays_tokens(record, loaders, contexts_may_differ)


def reuse_finished_run(run: ScoringRun) -> RunRecord | None:
    """Verify the files of this same run if it has finished, and return its record if they hold.

    Otherwise there is work to do, which is refused if a user's file is in its way.
    """
    record = run.attempt.record
    if record is not None and run.attempt.repeats_finished_run:
        is_intact = run.world.on_main(partial(run.folder.verify, record))
        if is_intact and run.reference_folder.is_wanted:
            is_complete = partial(run.reference_folder.is_complete, run.attempt, run.setup)
            is_intact = run.world.on_main(is_complete)
        if is_intact:
            say_finished(run.world)
            return record
    run.world.on_main(partial(run.folder.refuse_foreign_files, run.attempt.stored))
    return None


def load_models(run: ScoringRun) -> tuple[Engine, Reference | None]:
    """Load the model and any reference. Data that a stored one lacks is refused first."""
    setup = run.setup
    stored = setup.models.stored
    if stored is not None:
        check_data_is_stored(stored, run.attempt, setup, run.loaders)
    engine = setup.placement.load_engine()
    reference = None
    if setup.models.reference is not None or stored is not None:
        reference = setup.load_reference_beside(engine)
    warn_of_slow_paths(engine, reference, setup.world)
    return engine, reference


@contextmanager
def open_pipeline(run: ScoringRun, runner: Runner) -> Iterator[Pipeline]:
    """Take over the folder, and open a resumable pipeline. The block must also store the result.

    An old run's files go only now, since `runner` shows that the models have loaded.
    """
    world = run.world
    reference_folder = run.reference_folder
    new = plan_reference(reference_folder, run.attempt, run.setup, run.loaders, runner.engine)
    world.on_main(partial(reference_folder.take_over, run.attempt))
    world.on_main(partial(run.folder.take_over, run.attempt))
    with resumable_pipeline(runner, run.attempt, run.setup) as pipeline:
        if new is None:
            yield pipeline
        else:
            runner.request = replace(runner.request, head_inputs=True)
            with world.held_by_main(new.writing, None) as writer:
                pipeline.head_inputs = writer
                yield pipeline


def describe_run(run: ScoringRun, engine: Engine) -> dict[str, Any]:
    """Return the `provenance` and the `config` of the record, once the lines are written."""
    provenance = run.attempt.provenance(run.setup.placement)
    written = run.world.on_main(partial(checksums, run.folder.path, run.folder.results))
    provenance["checksums"] = run.attempt.checksums | written
    record = run.attempt.record
    lines = run.folder.lines.name
    has_same_lines = run.attempt.checksums.get(lines) == written[lines]
    if record is not None and has_same_lines and SCORES_FINGERPRINT in record.provenance:
        provenance[SCORES_FINGERPRINT] = record.provenance[SCORES_FINGERPRINT]
    provenance |= describe_engine(engine)
    return {"provenance": provenance, "config": asdict(run.config)}


def track(run: ScoringRun, record: RunRecord) -> None:
    """On rank 0 alone: send an evaluation's results to the trackers, unless its sweep will."""
    curve = run.setup.job.curve
    if curve is not None and curve.later:
        return
    place = run.attempt.inputs.models.model.training
    with run.world.busy():  # A tracker may upload for long.
        track_evaluation(run.config, record.folder, record.content, place, curve)
