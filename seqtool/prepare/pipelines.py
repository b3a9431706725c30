"""Open the pipeline that a command scores with. A signal stops it only once its work is saved."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from seqtool.data.loader import Loader
from seqtool.data.readers import CheckedRows
from seqtool.prepare.attempt import Attempt
from seqtool.prepare.setup import Setup
from seqtool.report.progress import ScoringProgress
from seqtool.runs.journal import Journal, discard_journal
from seqtool.runtime.stop import deferred_stops
from seqtool.runtime.world import World
from seqtool.types import Progress

if TYPE_CHECKING:
    from seqtool.scoring.pipeline import Pipeline
    from seqtool.scoring.runner import Runner


@contextmanager
def quiet_pipeline(runner: Runner, world: World) -> Iterator[Pipeline]:
    """Open a pipeline that shows no progress and keeps no journal, as validation needs."""
    from seqtool.scoring.pipeline import Pipeline

    with deferred_stops(impatient=world.size == 1) as stop:
        yield Pipeline(runner, world, stop)
        stop.raise_if_stopped(world)


@contextmanager
def resumable_pipeline(
    runner: Runner, attempt: Attempt, setup: Setup, label: str = ""
) -> Iterator[Pipeline]:
    """Open a pipeline that saves its scores in a journal. The journal goes when the block ends.

    So the block must also store the result. `label` stands before a data set's name in the
    progress line.
    """
    from seqtool.scoring.pipeline import Pipeline

    world = setup.world
    path = attempt.folder.journal
    settings = attempt.journal_settings(setup.placement)
    with (
        world.held_by_main(lambda: closing(Journal(path, settings)), None) as journal,
        deferred_stops(impatient=world.size == 1) as stop,
    ):
        yield Pipeline(
            runner, world, stop, journal, partial(_progress, label, world), owns_process=True
        )
        if journal is not None:
            journal.close()
            discard_journal(path)
        # A signal after the last batch lets the files be written, but must still end a sweep.
        stop.raise_if_stopped(world)


def _progress(label: str, world: World, loader: Loader) -> Progress:
    if not world.is_main:
        return Progress()
    # The pass that hashed the rows has added up their size.
    size = loader.rows.size if isinstance(loader.rows, CheckedRows) else None
    return ScoringProgress(label + loader.name, size, loader.encoder.has_perplexity)
