"""The steps of a run, from its last checkpoint: each is taken, validated, logged and saved."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from seqtool.config import TrainConfig
from seqtool.errors import RunError, SeqtoolError
from seqtool.runtime.jsonl import append_jsonl
from seqtool.runtime.stop import StopFlag, Stopped
from seqtool.runtime.world import LostRanks, World
from seqtool.training.folder import TrainFolder
from seqtool.training.trainer import Trainer, TrainerState

StepLine = dict[str, Any]  # of metrics.jsonl


@dataclass
class Loop:
    """Every rank runs it."""

    trainer: Trainer
    files: TrainFolder
    train: TrainConfig
    world: World
    on_save: Callable[[], None]  # called on every rank after each checkpoint

    def resume(self) -> Path | None:
        """Load and return the last checkpoint, if there is one. metrics.jsonl is cut to match."""
        trainer, checkpoints = self.trainer, self.files.checkpoints
        if saved := self.world.on_main(checkpoints.saved):
            trainer.progress = TrainerState(
                **checkpoints.load(saved[-1], trainer.optimizer.state())
            )
        logged = trainer.progress.step - (trainer.progress.unlogged is not None)
        self.world.on_main(lambda: self.files.keep_steps(logged))
        return saved[-1] if saved else None

    def run(
        self,
        stop: StopFlag,
        validate: Callable[[], StepLine],
        show: Callable[[StepLine], None],
        note: Callable[[str], None],
    ) -> None:
        """`validate` gives the further figures of a step's line, and `show` gets each line."""
        trainer, progress, last = self.trainer, self.trainer.progress, self.trainer.schedule.steps
        first = progress.step
        try:
            while progress.step < last or progress.unlogged:
                line = progress.unlogged = progress.unlogged or trainer.step(note)
                if progress.step % self.train.valid_every == 0 or progress.step == last:
                    line = line | validate()
                if self.world.is_main:
                    append_jsonl(self.files.metrics, [line])
                progress.unlogged = None
                show(line)
                stop.raise_if_stopped(self.world)
                if progress.step % self.train.save_every == 0 and progress.step < last:
                    self._save()
        except Stopped:
            self._save()
            raise
        except (SeqtoolError, OSError):
            # Other ranks may be waiting inside a batch, and could not join in a save.
            if self.world.size == 1 and progress.step > first and trainer.optimizer.are_finite():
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
                note(f"The last step has no checkpoint. {str(error).splitlines()[0]}")

    def _save(self) -> None:
        self.files.checkpoints.save(self.trainer.optimizer.state(), asdict(self.trainer.progress))
        self.on_save()
