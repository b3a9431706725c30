"""A training run from its data to its model, on every rank."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch

from seqtool.commands.passes import Passes
from seqtool.commands.train_setup import Setup
from seqtool.engine.engine import Engine
from seqtool.errors import counted
from seqtool.metrics.evaluation import Evaluation
from seqtool.report.console import print_switched_off, say
from seqtool.report.console.progress import TrainingProgress, reading
from seqtool.report.console.train_table import print_findings
from seqtool.report.pages.train_page import write_report
from seqtool.report.trackers import Trackers, validation_values
from seqtool.report.train_results import summarise_steps
from seqtool.runtime.files import atomic_write, write_json
from seqtool.runtime.folder import refuse_changes
from seqtool.runtime.journal import Journal, discard_journal
from seqtool.runtime.stop import deferred_stops
from seqtool.scoring.runner import Runner
from seqtool.training.dataset_builder import DatasetBuilder
from seqtool.training.examples import TrainingSet
from seqtool.training.export import export
from seqtool.training.folder import TrainFolder
from seqtool.training.loop import Loop, StepLine
from seqtool.training.model import check_learning, load_trainable
from seqtool.training.optimizer import Optimizer
from seqtool.training.reference import PairScores, collect_reference, read_reference, scores_file
from seqtool.training.schedule import Schedule
from seqtool.training.trainer import Trainer
from seqtool.types import ScoredRecord


class TrainingRun:
    def __init__(self, setup: Setup, files: TrainFolder, stored: dict[str, Any] | None) -> None:
        """Takes in the data. `stored` is train.json of the same run, where it is to go on."""
        self._setup, self._config, self._world = setup, setup.config, setup.world
        self._files, self._fresh = files, stored is None
        self._data = TrainingSet(setup.encoders, setup.objective)
        self._datasets = self._take_in_data()
        self._tokens_fingerprint = self._data.fingerprint()
        self._earlier_paths = stored["provenance"]["fast_paths"] if stored else []
        if stored is not None:  # equal settings can give other tokens, as after an upgrade
            before, now = stored["provenance"]["tokens_fingerprint"], self._tokens_fingerprint
            refuse_changes(files.path, {"tokenised data": before}, {"tokenised data": now})
        self._schedule = Schedule(self._config.train, len(self._data), self._config.seed, setup.lr)

    def run(self) -> dict[str, Any]:
        """The result, once the model is written."""
        config, setup, world = self._config, self._setup, self._world
        needs_reference = setup.objective.needs_reference
        reference = world.on_main(self._known_reference) if needs_reference else None
        if reference is None and config.reference.path:
            reference = self._score_other_model()
        engine = load_trainable(config, setup.precision, setup.device, world)
        unused = check_learning(engine, self._data.has_images)
        engine.backbone.ran.update(self._earlier_paths)
        self._begin(engine, "the model")
        if needs_reference and reference is None:
            reference = self._score_reference(engine)  # no checkpoint is loaded yet
        optimizer = Optimizer(engine, config.train, world, unused)
        trainer = Trainer(engine, optimizer, self._data, self._schedule, reference, config, world)
        loop = Loop(trainer, self._files, config.train, world, partial(self._update, engine))
        checkpoint = loop.resume()
        if world.is_main:
            self._announce(optimizer.count)
            if checkpoint:
                say(f"Resumed after step {trainer.progress.step:,}, from {checkpoint}.")
        with deferred_stops(impatient=world.size == 1) as stop:
            validate = partial(self._validate, Passes(setup, Runner(engine), stop))
            with self._showing() as show:
                loop.run(stop, validate, show, say)
            export(engine, setup.vocabulary, self._files.model, world)
            result = world.on_main(lambda: self._finish(engine))
            # A signal this late lets the run finish, but must still end a sweep.
            stop.raise_if_stopped(world)
        return result

    def _take_in_data(self) -> dict[str, Any]:
        setup, datasets = self._setup, {}
        builder = DatasetBuilder(self._config, self._world)
        for name, data in setup.sets.items():
            with reading(name, self._world.is_main) as show:
                summary, skipped = builder.fill(self._data, name, data, show)
            datasets[name] = {"findings": summary.findings, "skipped_rows": skipped}
            if self._world.is_main:
                print_findings(name, summary.findings, skipped)
        for name, data in setup.valid_sets.items():
            builder.check_validation(setup.valid_encoders[name], data)
        return datasets

    def _begin(self, engine: Engine, whose: str) -> None:
        if self._world.is_main:
            print_switched_off(engine.switched_off, whose)
        self._world.on_main(lambda: self._files.begin(self._record(engine), self._fresh))
        self._fresh = False

    def _update(self, engine: Engine) -> None:
        """Note in train.json which paths the saved steps took, for a later run to add to."""
        engine.pool_paths()
        self._world.on_main(lambda: write_json(self._files.record, self._record(engine)))

    def _record(self, engine: Engine) -> dict[str, Any]:
        """On rank 0: train.json, but for the result."""
        provenance = self._setup.provenance(engine, self._setup.settings())
        return {
            "datasets": self._datasets,
            "provenance": provenance | {"tokens_fingerprint": self._tokens_fingerprint},
            "config": asdict(self._config),
        }

    def _known_reference(self) -> PairScores | None:
        """On rank 0: the scores that the user gave, or that this run has saved."""
        given, saved = self._config.objective.reference_scores, self._files.reference
        if given is None:
            return None if self._fresh or not saved.exists() else np.load(saved)
        items, settings = self._schedule.used_items().tolist(), self._setup.token_settings()
        return read_reference(scores_file(given), self._data, items, settings)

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
        setup, files, world = self._setup, self._files, self._world
        items = self._schedule.used_items().tolist()

        def score(name: str) -> Iterator[ScoredRecord]:
            rows = partial(self._data.rows, name, items)
            return passes.over(setup.sets[name], self._data, f"reference on {name}", rows)

        saving = closing(Journal(files.reference_journal)) if world.is_main else nullcontext()
        with saving as journal, deferred_stops(impatient=world.size == 1) as stop:
            passes = Passes(setup, Runner(engine), stop, journal)
            scores = collect_reference(self._data, map(score, setup.sets))
            if world.is_main:
                with atomic_write(files.reference, "wb") as file:
                    np.save(file, scores)
        world.on_main(lambda: discard_journal(files.reference_journal))
        stop.raise_if_stopped(world)
        return world.from_main(scores)

    def _announce(self, weights: int) -> None:
        items = counted(len(self._data), self._setup.objective.whole_records or "example")
        say(
            f"Training {weights:,} weights on {items}: {counted(self._schedule.steps, 'step')} "
            f"of {self._config.train.batch_size} at a learning rate of {self._setup.lr:g}."
        )

    @contextmanager
    def _showing(self) -> Iterator[Callable[[StepLine], None]]:
        """Gives a function that sends a step's line to the console and the trackers."""
        config, world = self._config, self._world

        def show(line: StepLine) -> None:
            trackers.log({key: value for key, value in line.items() if key != "step"}, line["step"])
            bar.advance(line)

        with ExitStack() as stack:
            with world.at_own_pace():  # a tracker may take long to connect, and to upload
                if world.is_main:
                    names = list(self._setup.valid_sets)
                    figures = self._setup.objective.figures
                    bar = stack.enter_context(
                        TrainingProgress(self._schedule.steps, names, figures)
                    )
                    trackers = Trackers(config.logger, self._files.path, asdict(config))
                    stack.enter_context(trackers)
            yield show if world.is_main else lambda line: None
            with world.at_own_pace():
                stack.close()

    def _validate(self, passes: Passes) -> StepLine:
        """On rank 0, eval-ppl's figures as `valid/<data set>/<key>`."""
        config, sets = self._config, self._setup.valid_sets
        group_by = {name: data.group_by for name, data in sets.items()}
        evaluation = Evaluation(group_by, config.interval, config.seed)
        for name, data in sets.items():
            for scored in passes.over(data, self._setup.valid_encoders[name]):
                evaluation.add(name, scored)
        if not sets or not self._world.is_main:
            return {}
        with self._world.busy():  # the bootstraps
            values = validation_values(evaluation.result()["datasets"])
        return {key: value for key, value in values.items() if not isinstance(value, str)}

    def _finish(self, engine: Engine) -> dict[str, Any]:
        files, figures = self._files, self._setup.objective.figures
        result, curves = summarise_steps(files.lines(), list(self._setup.valid_sets), figures)
        result["skipped"] = sum(len(data["skipped_rows"]) for data in self._datasets.values())
        write_report(files.report, result, figures, curves, self._setup.opening(), self._datasets)
        write_json(files.record, {"result": result, **self._record(engine)})
        return result
