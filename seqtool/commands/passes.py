"""A model's passes over data sets: to score them, to validate, and for an objective's reference."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from seqtool.commands.inputs import Inputs
from seqtool.config import DataConfig
from seqtool.data.readers import read_rows
from seqtool.data.readers.paths import needs_datasets
from seqtool.report.console.progress import ScoringProgress
from seqtool.runtime.journal import Journal
from seqtool.runtime.stop import StopFlag
from seqtool.scoring.pipeline import Pipeline, RowEncoder
from seqtool.scoring.runner import Runner
from seqtool.types import Row, ScoredRecord, Timing


@dataclass
class Passes:
    inputs: Inputs
    runner: Runner
    stop: StopFlag
    journal: Journal | None = None  # on rank 0

    def over(
        self,
        data: DataConfig,
        encoder: RowEncoder,
        label: str | None = None,
        rows: Callable[[], Iterable[Row]] | None = None,
        timing: Timing | None = None,
    ) -> Iterator[ScoredRecord]:
        """The records in input order on rank 0, and nothing on the other ranks.

        A `label` shows the progress. `rows` gives the rows, instead of the data set's files.
        """
        # A Hub stream would be downloaded twice to measure it.
        measurable = rows is not None or not needs_datasets(data)
        world, rows = self.inputs.world, rows or partial(read_rows, data)
        pipeline = Pipeline(
            self.runner,
            encoder,
            skip_errors=data.on_error == "skip",
            collator=self.inputs.config.collator,
            world=world,
            stop=self.stop,
            journal=self.journal,
            name=str(data.name),
            timing=timing or Timing(),
        )
        with ExitStack() as stack:
            if label is not None and world.is_main:
                progress = ScoringProgress(label, rows if measurable else None)
                pipeline.watcher = stack.enter_context(progress)
            yield from pipeline.run(rows())
