"""A training run from its data to its model, on every rank."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch

from seqtool.commands import provenance
from seqtool.commands.train_folder import TrainFolder
from seqtool.commands.train_setup import Setup
from seqtool.data.sources import read_rows
from seqtool.engine.engine import Engine
from seqtool.errors import RunError, SeqtoolError
from seqtool.metrics.evaluation import Evaluation
from seqtool.report.figures import counted
from seqtool.report.progress import ScoringProgress
from seqtool.report.trackers import Trackers, validation_values
from seqtool.report.train_progress import TrainingProgress, print_findings, reading, say
from seqtool.report.train_results import summarise_steps, write_report
from seqtool.runtime.files import whole_file, write_json
from seqtool.runtime.folder import refuse_changes
from seqtool.runtime.journal import Journal, discard_journal
from seqtool.runtime.jsonl import append_jsonl
from seqtool.runtime.stop import StopFlag, Stopped, deferred_stops
from seqtool.scoring.pipeline import Pipeline
from seqtool.scoring.runner import Runner
from seqtool.training import objectives
from seqtool.training.examples import TrainingSet
from seqtool.training.intake import Intake
from seqtool.training.model import export, load_trainable
from seqtool.training.objectives import Objective, PairScores
from seqtool.training.reference import read_reference, score_reference, scores_file
from seqtool.training.schedule import Schedule
from seqtool.training.trainer import Progress, Trainer
from seqtool.types import Row, Scored


class TrainingRun:
    def __init__(self, setup: Setup, files: TrainFolder, stored: dict[str, Any] | None) -> None:
        """Takes in the data. `stored` is train.json of the same run, where it is to go on."""
        self._setup, self._config, self._world = setup, setup.config, setup.world
        self._files, self._fresh = files, stored is None
        self._data = TrainingSet(setup.encoders, pairs=self._config.objective.name == "dpo")
        self._record: dict[str, Any] = {
            "datasets": self._take_in_data(),
            "provenance": {
                **setup.sources,
                "tokens_fingerprint": self._data.fingerprint(),
                "precision": setup.precision.name,
                "device": setup.device.type,
                "ranks": self._world.size,
                "versions": provenance.library_versions(),
                "settings": setup.settings(),
            },
            "config": provenance.stored_config(self._config),
        }
        if stored is not None:  # equal settings can give other tokens, as after an upgrade
            before, now = (r["provenance"]["tokens_fingerprint"] for r in (stored, self._record))
            refuse_changes(files.path, {"tokenised data": before}, {"tokenised data": now})
        self._schedule = Schedule(self._config.train, len(self._data), self._config.seed, setup.lr)

    def run(self) -> dict[str, Any]:
        """The result, once the model is written."""
        config, setup, world = self._config, self._setup, self._world
        reference = self._known_reference() if self._data.pairs else None
        if reference is None and config.reference.path:
            reference = self._score_other_model()
        engine = load_trainable(config, setup.precision, setup.device, world)
        self._begin(engine)
        objective: Objective = objectives.sft
        if self._data.pairs:
            if reference is None:  # no checkpoint is loaded yet, so these are the first weights
                reference = self._score_reference(engine)
            objective = partial(objectives.dpo, reference=reference, beta=config.objective.beta)
        trainer = Trainer(engine, self._data, self._schedule, objective, config, world)
        self._resume(trainer)
        with deferred_stops(impatient=world.size == 1) as stop:
            self._take_steps(trainer, Runner(engine), stop)
            if not trainer.weights.are_finite():
                raise RunError("The last update overflowed the weights. Try a lower train.lr.")
            export(engine, setup.vocabulary, self._files.model, world)
            result = world.on_main(self._finish)
            self._heed(stop)  # a signal this late lets the run finish, but must still end a sweep
        return result

    def _heed(self, stop: StopFlag) -> None:
        """If any rank has had a signal, all of them stop."""
        if signal_number := max(self._world.gather(stop.signal_number)):
            raise Stopped(signal_number)

    def _take_in_data(self) -> dict[str, Any]:
        setup, datasets = self._setup, {}
        intake = Intake(self._config, self._world, setup.vocabulary.processor is not None)
        for name, data in setup.sets.items():
            with reading(name, self._world.is_main) as show:
                summary, skipped = intake.fill(self._data, name, data, show)
            datasets[name] = {"findings": summary.findings, "skipped_rows": skipped}
            if self._world.is_main:
                print_findings(name, summary.findings, skipped)
        for name, data in setup.valid_sets.items():
            intake.check_validation(setup.valid_encoders[name], data)
        return datasets

    def _begin(self, engine: Engine, whose: str = "the model") -> None:
        self._record["provenance"] |= {
            "fast_paths": engine.fast_paths,
            "switched_off": engine.switched_off,
        }
        if self._world.is_main:
            provenance.print_switched_off(engine.switched_off, whose)
        self._world.on_main(lambda: self._files.begin(self._record, self._fresh))
        self._fresh = False

    def _known_reference(self) -> PairScores | None:
        """The scores that the user gave, or that this run has saved."""
        given, saved = self._config.objective.reference_scores, self._files.reference
        items, settings = self._schedule.used_items().tolist(), self._setup.token_settings()

        def read() -> PairScores | None:
            if given is not None:
                return read_reference(scores_file(given), self._data, items, settings)
            return None if self._fresh or not saved.exists() else np.load(saved)

        return self._world.on_main(read)

    def _score_other_model(self) -> PairScores:
        config, setup = self._config, self._setup
        precision = setup.reference_precision
        engine = Engine.load(config.reference, precision, setup.device, config, self._world)
        self._begin(engine, "the reference")
        scores = self._score_reference(engine)
        del engine
        gc.collect()  # a model's modules refer to each other
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
        return scores

    def _score_reference(self, engine: Engine) -> PairScores:
        files, world, runner = self._files, self._world, Runner(engine)

        def score(name: str, rows: Callable[[], Iterable[Row]]) -> Iterator[Scored]:
            pipeline = self._pipeline(runner, name, stop, training=True)
            pipeline.journal = journal
            with ExitStack() as stack:
                if world.is_main:
                    progress = ScoringProgress(f"reference on {name}", rows)
                    pipeline.watcher = stack.enter_context(progress)
                yield from pipeline.run(rows())

        with (
            deferred_stops(impatient=world.size == 1) as stop,
            closing(Journal(files.reference_journal))
            if world.is_main
            else nullcontext() as journal,
        ):
            items = self._schedule.used_items().tolist()
            scores = score_reference(self._data, items, self._setup.sets, score)
            if world.is_main:
                with whole_file(files.reference, "wb") as file:
                    np.save(file, scores)
        world.on_main(lambda: discard_journal(files.reference_journal))
        self._heed(stop)
        return world.from_main(scores)

    def _pipeline(self, runner: Runner, name: str, stop: StopFlag, training: bool) -> Pipeline:
        setup = self._setup
        return Pipeline(
            runner,
            (setup.encoders if training else setup.valid_encoders)[name],
            skip_errors=not training and setup.valid_sets[name].on_error == "skip",
            images=setup.vocabulary.processor is not None,
            collator=self._config.collator,
            world=self._world,
            stop=stop,
            name=name,
        )

    def _resume(self, trainer: Trainer) -> None:
        checkpoints, schedule = self._files.checkpoints, self._schedule
        if saved := self._world.on_main(checkpoints.saved):
            trainer.progress = Progress(**checkpoints.load(saved[-1], trainer.weights.state()))
        progress = trainer.progress
        logged = progress.step - (progress.unlogged is not None)
        self._world.on_main(lambda: self._files.keep_steps(logged))
        if self._world.is_main:
            items = counted(len(self._data), "pair" if self._data.pairs else "example")
            say(
                f"Training {trainer.weights.count:,} weights on {items}: "
                f"{counted(schedule.steps, 'step')} of {self._config.train.batch_size} "
                f"at a learning rate of {self._setup.lr:g}."
            )
            if saved:
                say(f"Resumed after step {progress.step:,}, from {saved[-1]}.")

    def _take_steps(self, trainer: Trainer, runner: Runner, stop: StopFlag) -> None:
        train, progress, last = self._config.train, trainer.progress, self._schedule.steps
        main, first = self._world.is_main, progress.step

        def save() -> None:
            self._files.checkpoints.save(trainer.weights.state(), asdict(progress))

        with ExitStack() as stack:
            if main:
                bar = stack.enter_context(TrainingProgress(last, list(self._setup.valid_sets)))
                trackers = Trackers(self._config.logger, self._files.path, self._record["config"])
                stack.enter_context(trackers)
            try:
                while progress.step < last or progress.unlogged:
                    line = progress.unlogged = progress.unlogged or trainer.step(say)
                    if progress.step % train.valid_every == 0 or progress.step == last:
                        line = line | self._validate(runner, stop)
                    if main:
                        append_jsonl(self._files.metrics, [line])
                        trackers.log({k: v for k, v in line.items() if k != "step"}, progress.step)
                        bar.advance(line)
                    progress.unlogged = None
                    self._heed(stop)
                    if progress.step % train.save_every == 0:
                        save()
            except Stopped:
                save()
                raise
            except SeqtoolError:
                # Other ranks may be waiting inside a batch, and could not join in a save.
                if self._world.size == 1 and progress.step > first and trainer.weights.are_finite():
                    with suppress(SeqtoolError, OSError):  # the first cause is the one to tell
                        save()
                raise

    def _validate(self, runner: Runner, stop: StopFlag) -> dict[str, Any]:
        """On rank 0, eval-ppl's figures as `valid/<data set>/<key>`."""
        config, sets = self._config, self._setup.valid_sets
        if not sets:
            return {}
        group_by = {name: data.group_by for name, data in sets.items()}
        evaluation = Evaluation(group_by, config.interval, config.seed)
        for name, data in sets.items():
            for scored in self._pipeline(runner, name, stop, training=False).run(read_rows(data)):
                evaluation.add(name, scored)
        if not self._world.is_main:
            return {}
        values = validation_values(evaluation.result()["datasets"])
        return {key: value for key, value in values.items() if not isinstance(value, str)}

    def _finish(self) -> dict[str, Any]:
        files = self._files
        result, curves = summarise_steps(files.lines(), list(self._setup.valid_sets))
        result["skipped"] = sum(len(d["skipped_rows"]) for d in self._record["datasets"].values())
        write_report(files.report, result, curves, self._setup.opening(), self._record["datasets"])
        write_json(files.record, {"result": result, **self._record})
        return result
