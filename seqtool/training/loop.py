"""The steps of a run, from its last checkpoint: each is taken, validated, logged and saved."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from seqtool.config import TrainConfig
from seqtool.errors import RunError, SeqtoolError
from seqtool.runtime.files import file_checksum
from seqtool.runtime.jsonl import append_jsonl
from seqtool.runtime.stop import StopFlag, Stopped
from seqtool.runtime.world import LostRanks, World
from seqtool.training.folder import TrainFolder
from seqtool.training.trainer import Trainer, TrainerState
from seqtool.types import Progress

StepLine = dict[str, Any]  # of metrics.jsonl


@dataclass
class Loop:
    """Drives a Trainer from its last checkpoint to its last step. Every rank runs it."""

    trainer: Trainer
    files: TrainFolder
    train: TrainConfig
    world: World
    on_save: Callable[[], object]  # called on every rank after each checkpoint

    def resume(self, note: Callable[[str], None]) -> Path | None:
        """Load and return the last sound checkpoint, if any. metrics.jsonl is cut to match."""
        trainer, checkpoints = self.trainer, self.files.checkpoints
        if checkpoint := checkpoints.last_sound(note):
            trainer.state = TrainerState(**checkpoints.load(checkpoint, trainer.optimizer.state()))
        logged = trainer.state.step - (trainer.state.unlogged is not None)
        self.world.on_main(lambda: self.files.keep_steps(logged, trainer.state.metrics_checksum))
        return checkpoint

    def run(self, stop: StopFlag, validate: Callable[[], StepLine], progress: Progress) -> None:
        """`validate` gives the further figures of a step's line, and `progress` gets each line."""
        trainer, state, last = self.trainer, self.trainer.state, self.trainer.schedule.steps
        first = state.step
        try:
            while state.step < last or state.unlogged:
                line = state.unlogged = state.unlogged or trainer.step(progress)
                if state.step % self.train.valid_every == 0 or state.step == last:
                    line = line | validate()
                if self.world.is_main:
                    append_jsonl(self.files.metrics, [line])
                state.unlogged = None
                progress.advance(line)
                stop.raise_if_stopped(self.world)
                if state.step % self.train.save_every == 0 and state.step < last:
                    self._save()
        except Stopped:
            self._save()
            raise
        except (SeqtoolError, OSError):
            # Other ranks may be waiting inside a batch, and could not join in a save.
            if self.world.size == 1 and state.step > first and trainer.optimizer.are_finite():
                with suppress(SeqtoolError, OSError):  # the first cause is the one to tell
                    self._save()
            raise
        if not trainer.optimizer.are_finite():
            raise RunError("The last update overflowed the weights. Try a lower train.lr.")
        try:
            self._save()  # so that a kill while the model is written loses no step
        except LostRanks:
            raise
        except RunError as error:  # the model is a third of the size, and may still fit
            if self.world.is_main:
                progress.note(f"The last step has no checkpoint. {str(error).splitlines()[0]}")

    def _save(self) -> None:
        checksum = self.world.on_main(lambda: file_checksum(self.files.metrics))
        self.trainer.state.metrics_checksum = checksum
        self.files.checkpoints.save(self.trainer.optimizer.state(), asdict(self.trainer.state))
        self.on_save()
