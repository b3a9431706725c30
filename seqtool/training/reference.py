"""Give the data its reference's log-probs: from the user's files, an earlier attempt or a pass."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from seqtool.messages import warn
from seqtool.prepare.pipelines import quiet_pipeline, resumable_pipeline
from seqtool.prepare.provenance import settings_with_tokenizer
from seqtool.runs.outputs import delete_or_rename
from seqtool.runtime.array_file import mapped
from seqtool.runtime.files import atomic_write
from seqtool.training.examples import TrainingSet
from seqtool.training.record import RecordWriter
from seqtool.training.reference_scores import ReferenceScores
from seqtool.training.run import TrainingRun
from seqtool.training.stored_reference import check_items_are_stored, stored_log_probs
from seqtool.types import Ints, TokenScores, total

if TYPE_CHECKING:
    from seqtool.engine.engine import Engine
    from seqtool.scoring.pipeline import Pipeline


class ReferencePass:
    """The pass scores the training set and the held-out sets with the reference, before step 1.

    The training set's log-probs are saved for a resume. A rerun may change the held-out sets, so
    those are scored each time.
    """

    def __init__(self, run: TrainingRun, record: RecordWriter) -> None:
        self._run = run
        self._record = record
        self._scores_training_set = False
        self._held_out_sets: list[TrainingSet] = []
        self._users_logprobs: NDArray[Any] | None = None  # on rank 0, until the folder is the run's

    @property
    def is_needed(self) -> bool:
        return self._scores_training_set or bool(self._held_out_sets)

    def load_stored(self) -> None:
        """Give the training set any log-probs that are on disk, and note what is left to score."""
        run = self._run
        stored = run.setup.models.stored
        if stored is not None:
            described = run.attempt.described_inputs
            check_items_are_stored(
                stored, run.data, run.schedule.used_items(), described, run.world
            )
        if run.reference_scores is not None:
            run.world.on_main(partial(self._read_users_file, run.reference_scores))
        elif run.objective.reference in ("tokens", "pair sums"):
            self._held_out_sets = [held_out.data for held_out in run.validator.held_out.values()]
            if run.world.on_main(self._has_saved):
                run.data.set_reference(mapped(run.folder.reference))
            else:
                self._scores_training_set = True

    def score(self, engine: Engine) -> None:
        """Score what is left, with `engine` or the stored reference. Every rank calls this."""
        from seqtool.engine.head import Request
        from seqtool.scoring.runner import Runner

        run = self._run
        if run.reference_scores is not None:
            self._keep(self._users_logprobs, engine)
            self._users_logprobs = None
        if run.setup.models.stored is not None and self.is_needed:
            self._score_by_stored_head(engine)
        runner = Runner(engine, Request(run.objective.temperature))
        if self._scores_training_set:
            with resumable_pipeline(runner, run.attempt, run.setup, "reference on ") as pipeline:
                self._keep(_score_items(pipeline, run.data, run.schedule.waves()), engine)
            self._scores_training_set = False
        for data in self._held_out_sets:
            with quiet_pipeline(runner, run.world) as pipeline:
                logprobs = _score_items(pipeline, data, [np.arange(len(data))])
            data.set_reference(run.world.from_main(logprobs))
        self._held_out_sets = []

    def _score_by_stored_head(self, engine: Engine) -> None:
        """Only the head runs, which is quick enough to need no journal."""
        run = self._run
        head = run.setup.load_stored_head(engine)
        if self._scores_training_set:
            used = run.schedule.used_items()
            logprobs = stored_log_probs(head, run.data, run.schedule.waves(), used, run.world)
            self._keep(logprobs, engine)
            self._scores_training_set = False
        for data in self._held_out_sets:
            items = np.arange(len(data))
            logprobs = stored_log_probs(head, data, [items], items, run.world)
            data.set_reference(run.world.from_main(logprobs))
        self._held_out_sets = []

    def _read_users_file(self, scores: ReferenceScores) -> None:
        run = self._run
        inputs = run.attempt.described_inputs
        settings = {name: settings_with_tokenizer(inputs, name) for name in inputs["data"]}
        items = run.schedule.used_items().tolist()
        self._users_logprobs = scores.read(run.data, items, settings, run.setup.vocabulary.size)

    def _keep(self, logprobs: NDArray[Any] | None, engine: Engine) -> None:
        """Save rank 0's log-probs of the training set, which every rank then maps from the file."""
        run = self._run
        run.world.on_main(partial(self._save, logprobs))
        run.data.set_reference(mapped(run.folder.reference))
        self._record.write(engine)

    def _save(self, logprobs: NDArray[Any] | None) -> None:
        assert logprobs is not None
        run = self._run
        path = run.folder.reference
        if run.reference_scores is not None:  # `_has_saved` has not looked at an earlier file.
            delete_or_rename(path, run.attempt.checksums)
        with atomic_write(path, "wb") as file:
            np.save(file, logprobs)
        self._record.note_checksums([path])

    def _has_saved(self) -> bool:
        """Say whether there are saved log-probs that are sound, and enough for this run."""
        run = self._run
        path = run.folder.reference
        if not run.attempt.resumes or not path.exists():
            return False
        if run.attempt.record is not None and not run.attempt.record.matches_checksum(path):
            run.folder.keep_damaged_copy(path)
            return False
        try:
            saved = mapped(path)
        except (ValueError, EOFError):  # An old record lists no checksum of the file.
            warn(f"{path} is damaged, so it is computed again.")
            return False
        if saved.shape != run.data.reference_shape():
            return False
        return run.data.is_covered(saved, run.schedule.used_items())


def _score_items(pipeline: Pipeline, data: TrainingSet, waves: list[Ints]) -> NDArray[Any]:
    """Score the stored examples in `waves`. Rank 0 gets the log-probs, with NaN for the rest."""
    logprobs = data.empty_reference() if pipeline.world.is_main else np.empty(0)
    for loader in data.stored_loaders(waves):
        for scored in pipeline.score(loader):
            item = scored.encoded.row.fields["item"]
            if data.objective.reference == "pair sums":
                logprobs[item] = [total(side.logprobs) for side in scored.scores]
            else:
                logprobs[data.targets_of(item)] = TokenScores.join(scored.scores).logprobs
    return logprobs
