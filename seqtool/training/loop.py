"""The steps of a run, from its last checkpoint: each is taken, validated, logged and saved."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from seqtool.config import USUAL_SAVE_EVERY
from seqtool.engine.engine import Engine
from seqtool.errors import RunError, SeqtoolError, counted
from seqtool.messages import say, warn
from seqtool.metrics.steps import StepLog
from seqtool.prepare.pipelines import quiet_pipeline
from seqtool.report.console import progress_console
from seqtool.report.console.render import print_views
from seqtool.report.progress import TrainingProgress
from seqtool.report.set_shares import set_shares_table
from seqtool.report.trackers import Trackers
from seqtool.runtime.files import file_checksum
from seqtool.runtime.jsonl import append_jsonl
from seqtool.runtime.stop import Stopped
from seqtool.runtime.world import LostRanks
from seqtool.scoring.pipeline import Pipeline
from seqtool.scoring.runner import Runner
from seqtool.training.best import are_comparable, candidate, is_better, is_on
from seqtool.training.learning_rate import decay_of
from seqtool.training.objective_config import item_noun
from seqtool.training.record import RecordWriter
from seqtool.training.rerun import describe_extension
from seqtool.training.run import TrainingRun
from seqtool.training.samples import Samples
from seqtool.training.saved_model import SavedModel
from seqtool.training.trainer import Trainer, TrainerState


@dataclass(frozen=True)
class Monitor:
    """The monitor sends each step's figures to the trackers and the terminal. Rank 0 has one."""

    trackers: Trackers
    progress: TrainingProgress

    def show(self, log: StepLog) -> None:
        self.trackers.log(log.entries(), log.step)
        self.progress.show_step(log)


@contextmanager
def open_monitor(run: TrainingRun) -> Iterator[Monitor]:
    with (
        Trackers(run.config.logger, run.folder.path, asdict(run.config)) as trackers,
        TrainingProgress(run.schedule.steps, run.figures) as progress,
    ):
        yield Monitor(trackers, progress)


class Loop:
    """The loop drives a trainer from its last checkpoint to its last step. Every rank has one."""

    def __init__(
        self,
        run: TrainingRun,
        engine: Engine,
        trainer: Trainer,
        model: SavedModel,
        record: RecordWriter,
        samples: Samples,
    ) -> None:
        self._run = run
        self._engine = engine
        self._trainer = trainer
        self._model = model
        self._record = record
        self._samples = samples
        self._world = run.world
        self._folder = run.folder
        self._train = run.config.train
        decay = decay_of(self._train, run.schedule.steps)
        self._before_decay = decay.after if decay else None  # A longer run goes on from this step.

    @property
    def state(self) -> TrainerState:
        return self._trainer.state

    # Resuming

    def resume(self) -> Path | None:
        """Load and return the last sound checkpoint, if any. metrics.jsonl is cut to match."""
        world = self._world
        checkpoints = self._folder.checkpoints
        if self._run.validator.is_on and world.on_main(checkpoints.saved):
            # The model has its starting weights only until the checkpoint is loaded.
            with quiet_pipeline(Runner(self._engine), world) as pipeline:
                self._validate_start(pipeline, monitor=None)

        checkpoint = checkpoints.last_sound()
        if checkpoint is not None:
            progress = checkpoints.load(checkpoint, self._trainer.optimizer.state(), self._model)
            self._trainer.state = TrainerState(**progress)
        state = self.state
        logged = state.step if state.unlogged is None else state.step - 1
        world.on_main(partial(self._folder.keep_steps, logged, state.metrics_checksum))
        if state.tokens is None:  # An old checkpoint does not count them.
            state.tokens = world.on_main(self._count_tokens)
        if state.best and not world.on_main(partial(self._folder.best_checkpoint, state.best)):
            # Its checkpoint was pruned for a better one, which was then found damaged.
            state.best = None
        if state.best:  # The link may have led to a later step.
            world.on_main(partial(self._folder.link_best, state.best))
        if self._run.validator.history.go_back(state.step):
            self._record.write(self._engine)
        return checkpoint

    def _count_tokens(self) -> int:
        tokens: int = sum(line["tokens"] for line in self._folder.logged_steps())
        if self.state.unlogged is not None:
            tokens += self.state.unlogged["tokens"]
        return tokens

    def announce(self, checkpoint: Path | None) -> None:
        """On rank 0: say what will be trained, from the `checkpoint` that `resume` has loaded."""
        run = self._run
        train = self._train
        schedule = run.schedule
        say(
            f"Training {self._trainer.optimizer.count:,} weights on "
            f"{counted(len(run.data), item_noun(run.objective))}: "
            f"{counted(schedule.steps, 'step')} of {min(train.batch_size, len(run.data))} "
            f"at train.lr={schedule.peak:g}."
        )
        sets = schedule.describe_sets()
        if len(sets) > 1 or any(entry["epochs"] > 1 for entry in sets.values()):
            console = progress_console()
            console.print()
            print_views([set_shares_table(sets)], console)
            console.print()
        if train.warmup_steps >= schedule.steps:
            warn(
                "Warning: the learning rate only reaches "
                f"{schedule.lr(schedule.steps):.3g}. The run ends within "
                f"train.warmup_steps={train.warmup_steps}."
            )
        if checkpoint is not None:
            say(f"Resumed after step {self.state.step:,}, from {checkpoint}.")
        if run.earlier_schedule is not None:
            say(describe_extension(run.earlier_schedule, schedule, self.state.step, train.schedule))

    # Training

    def train(self, pipeline: Pipeline, monitor: Monitor | None) -> None:
        """Take the remaining steps. `pipeline` validates, and says when a signal stops the run."""
        validator = self._run.validator
        if validator.is_on and self.state.step == 0:
            self._validate_start(pipeline, monitor)
        self._take_steps(pipeline, monitor)
        self._save_last_step()
        if validator.lacks_end(self.state.step):
            self._validate_end(pipeline)

    def _take_steps(self, pipeline: Pipeline, monitor: Monitor | None) -> None:
        """Run to the last step. Whatever ends the run sooner, it saves where it can."""
        state = self.state
        first_step = state.step
        try:
            while state.step < self._run.schedule.steps or state.unlogged:
                self._take_step(pipeline, monitor)
        except Stopped:
            self._save()
            raise
        except (SeqtoolError, OSError):
            # Other ranks may be waiting inside a batch, and could not join in a save.
            is_alone = self._world.size == 1
            if is_alone and state.step > first_step and self._trainer.optimizer.are_finite():
                with suppress(SeqtoolError, OSError):  # The first cause is the one to tell.
                    self._save()
            raise

    def _take_step(self, pipeline: Pipeline, monitor: Monitor | None) -> None:
        state = self.state
        # A run that was stopped while it validated has taken the step, and only lacks its log.
        if not state.unlogged:
            state.unlogged = self._trainer.step()
        log = StepLog.from_line(state.unlogged)
        is_last = state.step == self._run.schedule.steps
        is_best = False
        if is_last or state.step % self._train.valid_every == 0:
            log = replace(log, validation=self._run.validator.measure(pipeline, self._trainer))
            is_best = self._note_if_best(log)
        if self._world.is_main:
            append_jsonl(self._folder.lines, [log.line()])
        state.unlogged = None
        if monitor is not None:
            monitor.show(log)
        pipeline.stop.raise_if_stopped(self._world)
        is_due = state.step % (self._train.save_every or USUAL_SAVE_EVERY) == 0
        if (is_best or is_due or state.step == self._before_decay) and not is_last:
            self._save()

    def _save_last_step(self) -> None:
        """Save a checkpoint, so that a kill while the model is written loses no step."""
        if not self._trainer.optimizer.are_finite():
            raise RunError("The last update overflowed the weights. Try a lower train.lr.")
        try:
            self._save()
        except LostRanks:
            raise
        except RunError as error:
            # The model is a third of a checkpoint's size, so it may still fit on the disk.
            if self._world.is_main:
                warn(f"The last step has no checkpoint. {str(error).splitlines()[0]}")

    def _save(self) -> None:
        state = self.state
        folder = self._folder
        state.metrics_checksum = self._world.on_main(partial(file_checksum, folder.lines))
        progress = asdict(state)
        spared = _best_steps(progress)
        if self._before_decay is not None:
            # A step of the decay may beat the earlier best, but a longer run has no such step.
            read = partial(folder.checkpoints.progress_at, self._before_decay)
            spared |= _best_steps(self._world.on_main(read))
        tensors = self._trainer.optimizer.state()
        folder.checkpoints.save(tensors, progress, self._model, spared, self._before_decay)
        if self._train.keep_best is not None:  # A rerun without validation leaves the link.
            self._world.on_main(partial(folder.link_best, state.best))
        # A resumed run learns from train.json which fast paths the earlier steps took.
        self._record.write(self._engine)

    # Validating outside the steps

    def _validate_start(self, pipeline: Pipeline, monitor: Monitor | None) -> None:
        """Validate the starting weights. Step 0 has no loss, so it stays out of metrics.jsonl."""
        validator = self._run.validator
        log = StepLog(0, validation=validator.measure(pipeline, self._trainer))
        if monitor is not None:
            monitor.show(log)
        self._candidate(log)  # This refuses a mistyped `train.keep_best` before it costs a step.
        validator.history.initial = log
        self._record.write(self._engine)
        self._samples.answer("before", pipeline.stop)

    def _validate_end(self, pipeline: Pipeline) -> None:
        """Validate the last step again, on data that it was not validated on when it was logged."""
        validator = self._run.validator
        log = StepLog(self.state.step, validation=validator.measure(pipeline, self._trainer))
        self._note_if_best(log)
        if self.state.best:
            self._save()
        validator.history.final = log

    # The best step

    def _candidate(self, log: StepLog) -> dict[str, Any] | None:
        """Describe a validated step by the figure of `train.keep_best`, unless that is off."""
        setting = self._train.keep_best
        if setting is None or not is_on(setting):
            return None
        fingerprints = self._run.validator.fingerprints
        figures = self._run.objective.figures
        return self._world.on_main(partial(candidate, setting, log, fingerprints, figures))

    def _note_if_best(self, log: StepLog) -> bool:
        """Make a validated step the best one if it is, and say whether it is."""
        state = self.state
        new = self._candidate(log)
        if state.best and (new is None or not are_comparable(state.best, new)):
            if self._world.is_main:
                warn(
                    "train.keep_best or its validation data has changed. Step "
                    f"{state.best['step']:,} was the best until now, and its checkpoint stays."
                )
            state.former_best.append(state.best["step"])
            state.best = None
        if new is None:
            return False

        since = None
        if state.best:
            if not is_better(new, state.best):
                return False
            since = state.best.get("since")
        else:
            # If a rerun has turned keep_best on or changed it, an earlier step may be better.
            was_logged = self._world.on_main(partial(self._was_logged, new["figure"]))
            if was_logged or state.former_best:
                since = state.step
        state.best = new | {"since": since}
        return True

    def _was_logged(self, key: str) -> bool:
        return any(key in line for line in self._folder.logged_steps())


def _best_steps(progress: dict[str, Any]) -> set[int]:
    """Return the steps that are or were the best, by a checkpoint's progress."""
    steps = set(progress.get("former_best", ()))
    if progress.get("best"):
        steps.add(progress["best"]["step"])
    return steps
