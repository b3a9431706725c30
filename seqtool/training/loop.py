"""The steps of a run, from its last checkpoint: each is taken, validated, logged and saved."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from seqtool.config import USUAL_SAVE_EVERY, TrainConfig
from seqtool.errors import RunError, SeqtoolError
from seqtool.messages import warn
from seqtool.runtime.files import file_checksum
from seqtool.runtime.jsonl import append_jsonl
from seqtool.runtime.stop import StopFlag, Stopped
from seqtool.runtime.world import LostRanks, World
from seqtool.training.best import are_comparable, candidate, chosen_figure, is_better, is_on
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
    fingerprints: Mapping[str, str]  # of the validation sets

    def resume(self) -> Path | None:
        """Load and return the last sound checkpoint, if any. metrics.jsonl is cut to match."""
        trainer, checkpoints = self.trainer, self.files.checkpoints
        if checkpoint := checkpoints.last_sound():
            trainer.state = TrainerState(**checkpoints.load(checkpoint, trainer.optimizer.state()))
        logged = trainer.state.step - (trainer.state.unlogged is not None)
        self.world.on_main(lambda: self.files.keep_steps(logged, trainer.state.metrics_checksum))
        state = trainer.state
        if state.tokens is None:  # the first release did not count them
            state.tokens = self.world.on_main(self.files.logged_tokens)
            state.tokens += (state.unlogged or {}).get("tokens", 0)
        if state.best and not self.world.on_main(lambda: self.files.best_checkpoint(state.best)):
            # Its checkpoint was pruned for a better one, which was then found damaged
            state.best = None
        return checkpoint

    def validate_start(self, validate: Callable[[], StepLine], progress: Progress) -> StepLine:
        """Validate before training. This line stays out of metrics.jsonl, as it has no loss."""
        line, setting = {"step": 0, **validate()}, self.train.keep_best
        progress.advance(line)
        if setting is not None and is_on(setting):  # a mistyped name must not cost any steps
            self.world.on_main(lambda: chosen_figure(setting, line))
        return line

    def validate_end(self, validate: Callable[[], StepLine], progress: Progress) -> StepLine:
        """Validate the last step again, on data that it was not validated on when it was logged."""
        line = {"step": self.trainer.state.step, **validate()}
        self._note_if_best(line, progress)
        if self.trainer.state.best:
            self._save()
        return line

    def run(self, stop: StopFlag, validate: Callable[[], StepLine], progress: Progress) -> None:
        """`validate` gives the further figures of a step's line, and `progress` gets each line."""
        trainer, state, last = self.trainer, self.trainer.state, self.trainer.schedule.steps
        first, save_every = state.step, self.train.save_every or USUAL_SAVE_EVERY
        try:
            while state.step < last or state.unlogged:
                line = state.unlogged = state.unlogged or trainer.step()
                is_best = False
                if state.step % self.train.valid_every == 0 or state.step == last:
                    line = line | validate()
                    is_best = self._note_if_best(line, progress)
                if self.world.is_main:
                    append_jsonl(self.files.metrics, [line])
                state.unlogged = None
                progress.advance(line)
                stop.raise_if_stopped(self.world)
                if (is_best or state.step % save_every == 0) and state.step < last:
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
        # The model is a third of a checkpoint's size, so it may still fit on the disk
        except RunError as error:
            if self.world.is_main:
                warn(f"The last step has no checkpoint. {str(error).splitlines()[0]}")

    def _note_if_best(self, line: StepLine, progress: Progress) -> bool:
        setting, state, world = self.train.keep_best, self.trainer.state, self.world
        new = None
        if setting is not None and is_on(setting):
            new = world.on_main(lambda: candidate(setting, line, self.fingerprints))
        if state.best and not (new and are_comparable(state.best, new)):
            if world.is_main:
                warn(
                    "train.keep_best or its validation data has changed. Step "
                    f"{state.best['step']:,} was the best until now, and its checkpoint stays."
                )
            state.former_best, state.best = [*state.former_best, state.best["step"]], None
        if new is None or (state.best and not is_better(new, state.best)):
            return False
        if state.best:
            since = state.best.get("since")
        else:  # if a rerun turned keep_best on or changed it, earlier steps may have been better
            was_logged = world.on_main(lambda: self.files.has_logged(new["figure"]))
            since = state.step if was_logged or state.former_best else None
        state.best = new | {"since": since}
        return True

    def _save(self) -> None:
        state, checkpoints = self.trainer.state, self.files.checkpoints
        state.metrics_checksum = self.world.on_main(lambda: file_checksum(self.files.metrics))
        checkpoints.spared = {*state.former_best, *([state.best["step"]] if state.best else [])}
        checkpoints.save(self.trainer.optimizer.state(), asdict(state))
        if self.train.keep_best is not None:  # A rerun without validation leaves the link.
            self.world.on_main(lambda: self.files.link_best(state.best))
        self.on_save()
