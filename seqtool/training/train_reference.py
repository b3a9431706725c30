"""Where train gets its reference's log-probs: given by the user, saved by this run, or scored."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from seqtool.messages import warn
from seqtool.prepare.provenance import token_settings
from seqtool.prepare.run import Run
from seqtool.runtime.files import atomic_write
from seqtool.training.examples import TrainingSet
from seqtool.training.folder import TrainFolder
from seqtool.training.reference import read_reference, score_reference, scored_model
from seqtool.training.schedule import Schedule

if TYPE_CHECKING:
    from seqtool.engine.engine import Engine


class References:
    """Gives the training set and the held-out sets their reference's log-probs, before step 1.

    The training set's log-probs are saved for a resume. A rerun may change the held-out sets, so
    those are scored each time.
    """

    def __init__(
        self,
        run: Run,
        folder: TrainFolder,
        data: TrainingSet,
        schedule: Schedule,
        held_out: list[TrainingSet],
    ) -> None:
        self._run, self._file, self._data, self._schedule = run, folder.reference, data, schedule
        self._unscored: list[TrainingSet] = []
        world, given = run.world, run.config.objective.reference_scores
        if given is not None:
            items = schedule.used_items().tolist()
            data.set_reference(world.on_main(partial(stored_reference, run, data, items)))
        elif data.objective.reference in ("tokens", "pair sums"):
            self._unscored = list(held_out)
            if (saved := world.on_main(self._saved)) is None:
                self._unscored.insert(0, data)
            else:
                data.set_reference(saved)

    @property
    def need_scoring(self) -> bool:
        return bool(self._unscored)

    @property
    def are_the_models_own(self) -> bool:
        """Whether the reference is known to be the model as it starts."""
        provenance, given = self._run.provenance, self._run.config.objective.reference_scores
        theirs = (provenance["reference"] or provenance["model"])["revision"]
        if given is not None:
            theirs = self._run.world.on_main(lambda: scored_model(given))
        return bool(self._data.objective.reference) and theirs == provenance["model"]["revision"]

    def score(self, engine: Engine, write_record: Callable[[Engine], object]) -> None:
        from seqtool.engine.head import Request
        from seqtool.scoring.runner import Runner

        run, runner = self._run, Runner(engine, Request(self._data.objective.temperature))
        while self._unscored:
            own = self._unscored.pop(0)
            if own is not self._data:
                with run.scoring(runner, None) as pipeline:
                    logprobs = score_reference(pipeline, own, [np.arange(len(own))])
                own.set_reference(run.world.from_main(logprobs))
                continue
            with run.scoring(runner, "reference on {}") as pipeline:
                logprobs = score_reference(pipeline, own, self._schedule.waves())
                own.set_reference(run.world.on_main(partial(self._save, logprobs)))
                write_record(engine)

    def _save(self, logprobs: NDArray[Any]) -> NDArray[Any]:
        with atomic_write(self._file, "wb") as file:
            np.save(file, logprobs)
        self._run.note_checksums([self._file])
        return logprobs

    def _saved(self) -> NDArray[Any] | None:
        """The saved log-probs. None if they are absent or damaged, or a longer run needs more."""
        if not (self._run.resumes and self._file.exists() and self._run.is_intact(self._file)):
            return None
        try:
            saved = np.array(np.load(self._file))
        except (ValueError, EOFError):  # the first release kept no checksum
            warn(f"{self._file} is damaged, so it is computed again.")
            return None
        fits = saved.shape == self._data.empty_reference().shape
        return saved if fits and self._data.is_covered(saved, self._schedule.used_items()) else None


def stored_reference(run: Run, data: TrainingSet, items: list[int]) -> NDArray[Any]:
    """On rank 0: read the reference's log-probs of `items` from `objective.reference_scores`."""
    provenance, given = run.provenance, str(run.config.objective.reference_scores)
    settings = {
        loader.name: {"model.tokenizer": provenance["model"]["tokenizer_fingerprint"]}
        | (token_settings(provenance, loader.name) if data.loaders is run.loaders else {})
        for loader in data.loaders
    }
    return read_reference(given, data, items, settings, run.vocabulary.size)
