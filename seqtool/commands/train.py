"""`seqtool train`: check the data, score the reference, take the steps, and write the model."""

from __future__ import annotations

from functools import partial
from typing import Any

from seqtool.config import Config
from seqtool.figures import TrainingFigures
from seqtool.prepare.job import Job
from seqtool.prepare.pipelines import quiet_pipeline
from seqtool.report.console.render import print_report
from seqtool.report.pages.render import write_page
from seqtool.report.train import train_report
from seqtool.runs.record import RunRecord
from seqtool.training.inputs import resolve_training
from seqtool.training.prompts import check_samples, read_prompts
from seqtool.training.record import RecordWriter
from seqtool.training.result import training_result
from seqtool.training.run import (
    TrainingRun,
    identify_training,
    lock_folder,
    prepare_training,
    reuse_finished_run,
)


def run(config: Config, job: Job) -> int:
    world = job.world
    check_samples(config.train)
    inputs = resolve_training(config, job)
    folder = inputs.folder

    with lock_folder(inputs, world) as stored:
        attempt = identify_training(inputs, stored, world)
        training = prepare_training(inputs, attempt, job)
        record = reuse_finished_run(training)
        if record is None:
            record = _train(training)

    if world.is_main:
        result = record.content["result"]
        # A stored result may have validation sets that this command has left out.
        figures = TrainingFigures(training.objective.figures, result.get("valid_pairs", ()))
        print_report(train_report(result, figures, training.opening(), folder.model, folder.page))
    return 0


def _train(training: TrainingRun) -> RunRecord:
    """Load the model, take the remaining steps, and store the model, the page and the result."""
    from seqtool.scoring.runner import Runner
    from seqtool.training.loop import Loop, open_monitor
    from seqtool.training.samples import Samples
    from seqtool.training.start import load_trainer, prepare_saving

    world = training.world
    prompts = world.on_main(partial(read_prompts, training.inputs.valid_sets, training.setup))
    record = RecordWriter(training)
    engine, trainer = load_trainer(training, record)
    model = prepare_saving(training, engine)
    tokenizer = training.setup.vocabulary.tokenizer
    samples = Samples(prompts, engine, tokenizer, training.data.stop_ids, world)

    loop = Loop(training, engine, trainer, model, record, samples)
    checkpoint = loop.resume()
    only_validates = training.has_finished and loop.state.step == training.schedule.steps
    if world.is_main and not only_validates:
        loop.announce(checkpoint)

    with (
        quiet_pipeline(Runner(engine), world) as pipeline,
        world.held_by_main(partial(open_monitor, training), None) as monitor,
    ):
        loop.train(pipeline, monitor)
        # Everything is stored before the trackers close, which may wait for a server.
        if not only_validates:
            model.write_folder(training.folder.model)
        samples.answer("after", pipeline.stop)
        result = world.on_main(
            partial(training_result, training, loop.state.best, samples.result())
        )
        num_weights = sum(weight.numel() for weight in engine.backbone.model.parameters())
        world.on_main(partial(_write_page, training, result, num_weights))
        return record.finish(engine, result)


def _write_page(training: TrainingRun, result: dict[str, Any], num_weights: int) -> None:
    folder = training.folder
    model = training.setup.models.model
    report = train_report(
        result,
        training.figures,
        training.opening() | {"model": model.name},  # The heading says how the model started.
        folder.model,
        folder.page,
        steps=training.validator.steps(folder.logged_steps()),
        datasets=training.datasets,
        random_weights=num_weights if model.is_random else None,
    )
    write_page(folder.page, report)
