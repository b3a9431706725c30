"""The steps that eval-ppl, eval-tasks and score-logprobs share. Every rank takes each of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from seqtool.data.loader import Loader
from seqtool.data.tokenize.vocabulary import was_corrected
from seqtool.prepare.attempt import Attempt, discard_outdated_journal, say_finished, start_over
from seqtool.prepare.inputs import Inputs, check_inputs_survive
from seqtool.prepare.provenance import describe_engine
from seqtool.prepare.scoring_folder import ScoringFolder
from seqtool.prepare.setup import Setup, warn_of_slow_paths
from seqtool.prepare.stored_tokens import has_todays_tokens
from seqtool.report.trackers import track_evaluation
from seqtool.runs.lock import lock_run_dir
from seqtool.runs.migration import setting_name
from seqtool.runs.record import RunRecord
from seqtool.runs.run_folder import StoredRun
from seqtool.runtime.files import checksums
from seqtool.runtime.world import World

if TYPE_CHECKING:
    from seqtool.engine.engine import Engine


@contextmanager
def lock_folder(folder: ScoringFolder, inputs: Inputs, world: World) -> Iterator[StoredRun | None]:
    """Lock the folder, and yield the run in it that this one may continue."""
    sources = []
    for data_set in inputs.data_sets:
        sources += data_set.sources
    check_inputs_survive(inputs.models, sources, [*folder.replaced_files(), folder.page])
    with lock_run_dir(folder.path, world):
        stored = world.on_main(folder.read_stored_run)
        if stored is None:
            world.on_main(partial(folder.refuse_foreign_files, None))
        yield stored


def supersede_if_outdated(attempt: Attempt, setup: Setup, loaders: Sequence[Loader]) -> Attempt:
    """Start over if the stored result has other tokens or defaults than today's code gives."""
    if attempt.record is None:
        return attempt
    if attempt.corrected:
        return start_over(attempt, attempt.corrected, setup.world)
    if setup.world.on_main(partial(_has_old_tokens, attempt, setup, loaders)):
        return start_over(attempt, [], setup.world)
    return attempt


def _has_old_tokens(attempt: Attempt, setup: Setup, loaders: Sequence[Loader]) -> bool:
    record = attempt.record
    assert record is not None
    if not record.lines_path.is_file() or not record.matches_checksum(record.lines_path):
        return False  # Nothing shows what it was made on, and it is computed again anyway.
    contexts_may_differ = was_corrected(setup.vocabulary)
    for key, value in attempt.identity.work.items():
        if setting_name(key) == "task.chat" and value:
            contexts_may_differ = True
        if setting_name(key) == "task.bos" and value is not None:
            contexts_may_differ = True
    return not has_todays_tokens(record, loaders, contexts_may_differ)


def reuse_finished_run(attempt: Attempt, folder: ScoringFolder, world: World) -> RunRecord | None:
    """Verify the files of this same run if it has finished, and return its record if they hold.

    Otherwise there is work to do, which is refused if a user's file is in its way.
    """
    record = attempt.record
    if record and attempt.repeats_finished_run and world.on_main(partial(folder.verify, record)):
        say_finished(world)
        return record
    world.on_main(partial(folder.refuse_foreign_files, attempt.stored))
    return None


def load_models(setup: Setup) -> tuple[Engine, Engine | None]:
    """Load the model and any reference."""
    engine = setup.placement.load_engine()
    reference = None
    if setup.models.reference is not None:
        reference = setup.load_reference()
        engine.pair_with(reference)
    warn_of_slow_paths(engine, reference, setup.world)
    return engine, reference


def take_over_folder(attempt: Attempt, folder: ScoringFolder, world: World) -> None:
    """Make room for this run's files. An old run's may go only once the models have loaded."""
    world.on_main(partial(_take_over_folder, attempt, folder))


def _take_over_folder(attempt: Attempt, folder: ScoringFolder) -> None:
    if attempt.resumes:
        folder.keep_users_files(attempt.checksums)
        discard_outdated_journal(attempt)
        return
    if attempt.supersedes:
        folder.supersede([path for path in (folder.table, folder.features) if path])
    folder.clear()


def describe_run(
    attempt: Attempt, folder: ScoringFolder, setup: Setup, engine: Engine
) -> dict[str, Any]:
    """Return the `provenance` and the `config` of the record, once the lines are written."""
    provenance = attempt.provenance(setup.placement)
    written = setup.world.on_main(partial(checksums, folder.path, folder.results))
    provenance["checksums"] = attempt.checksums | written
    provenance |= describe_engine(engine)
    return {"provenance": provenance, "config": asdict(setup.config)}


def track(record: RunRecord, attempt: Attempt, setup: Setup) -> None:
    """On rank 0 alone: send an evaluation's results to the trackers, unless its sweep will."""
    curve = setup.job.curve
    if curve is not None and curve.later:
        return
    place = attempt.inputs.models.model.training
    with setup.world.busy():  # A tracker may upload for long.
        track_evaluation(setup.config, record.folder, record.content, place, curve)
