"""`seqtool train`: check the data, score the reference, take the steps, and write the model."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from seqtool.audit.rules import RuleSet
from seqtool.audit.tally import Tally
from seqtool.commands import checks
from seqtool.commands.provenance import token_settings
from seqtool.commands.run import Run
from seqtool.config import Config
from seqtool.errors import counted
from seqtool.report.console import say
from seqtool.report.console.progress import NotesOnly, TrainingProgress, reading
from seqtool.report.console.train_table import print_findings, print_result
from seqtool.report.pages.train_page import write_report
from seqtool.report.trackers import Trackers, task_values, validation_values
from seqtool.report.train_results import summarise_steps
from seqtool.runtime.files import atomic_write
from seqtool.runtime.world import World
from seqtool.tasks.evaluate import evaluate_tasks
from seqtool.training.dataset_builder import DatasetBuilder, check_validation
from seqtool.training.examples import TrainingSet
from seqtool.training.folder import TrainFolder
from seqtool.training.objective_config import (
    item_noun,
    load_objective,
    objective_name,
    objective_settings,
)
from seqtool.training.objectives import BuiltIn, Objective
from seqtool.training.reference import read_reference, score_reference, scores_fingerprint
from seqtool.training.schedule import Schedule, peak_lr
from seqtool.types import Progress

if TYPE_CHECKING:
    from seqtool.engine.engine import Engine
    from seqtool.scoring.pipeline import Pipeline


def run(config: Config, world: World, path: Path) -> int:
    folder = TrainFolder(path, config, world)
    sets = checks.checked_sets(config, world, world.on_main(folder.data_commits))
    checks.check_training(config)
    valid_sets = checks.validation_sets(config, world)
    tasks = checks.validation_tasks(config, world)
    objective = load_objective(config.objective)
    with Run.open(config, world, folder, sets, valid_sets, tasks) as run:
        settings, opening = _resolved(run, objective)
        record = run.stored_result(work=settings, opening=opening)
        if record is None:
            data, datasets = _read_data(run, folder)
            schedule = Schedule(config.train, len(data), config.seed, settings["train.lr"])
            record = _train(run, folder, data, schedule, datasets, opening)
    if world.is_main:
        print_result(record["result"], objective.figures, folder.model, folder.report)
    return 0


def _resolved(run: Run, objective: Objective) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings that count by what they come to, not as they were given; and the opening."""
    from seqtool.training.model import check_lora_rank, trains_adapter

    check_lora_rank(run.config, run.device, run.world)
    config, adapter = run.config, trains_adapter(run.config)
    given = config.objective.reference_scores
    scores = None if given is None else run.world.on_main(lambda: scores_fingerprint(given))
    run.provenance["reference_scores"] = scores
    settings: dict[str, Any] = {
        "seed": config.seed,
        "objective": objective_name(config.objective),
        "train.lr": peak_lr(config.train, objective.default_lr, adapter),
        "train.epochs": None if config.train.steps else config.train.epochs,
        **objective_settings(config.objective, objective),
        **({"objective.reference_scores": scores} if objective.reference else {}),
    }
    opening = run.opening() | {"objective": settings["objective"] + " with LoRA" * adapter}
    return settings, opening | ({"reference": given} if given else {})


def _read_data(run: Run, folder: TrainFolder) -> tuple[TrainingSet, dict[str, Any]]:
    """The training set, and for each data set what the rules found and which rows are left out."""
    data, datasets, world = TrainingSet(run.loaders, run.config.objective), {}, run.world
    for loader in run.loaders:
        builder = DatasetBuilder(data, RuleSet(run.config.check), Tally(loader.name))
        with reading(world, f"checking {loader.name}") as progress:
            findings = builder.fill(loader, world, progress).findings
        datasets[loader.name] = {"findings": findings, "skipped_rows": builder.skipped}
        if world.is_main:
            print_findings(loader.name, findings, builder.skipped)
    if isinstance(data.objective, BuiltIn):
        data.counts, warning = data.objective.complete(data)
        if warning and world.is_main:
            say(warning, "yellow")
    for loader in (*run.valid_loaders, *run.task_loaders):
        rules, tally = RuleSet(run.config.check), Tally(loader.name)
        findings = check_validation(loader, world, rules, tally).findings
        datasets[f"valid/{loader.name}"] = {"findings": findings, "skipped_rows": []}
        if world.is_main:
            print_findings(loader.name, findings, [])
    run.provenance["tokens_fingerprint"] = now = data.fingerprint()
    if run.stored is not None:  # equal settings can give other tokens, as after an upgrade
        before = run.stored["provenance"]["tokens_fingerprint"]
        if not run.began_in_first_release:
            run.folder.refuse_changes({"tokenised data": before}, {"tokenised data": now})
        elif before != now:
            world.on_main(partial(_adopt_corrected_tokens, folder))
    return data, datasets


def _adopt_corrected_tokens(folder: TrainFolder) -> None:
    folder.reference.unlink(missing_ok=True)  # it has the log-probs of the old tokens
    say(
        "The first release began this run, and tokenised some records otherwise: since then "
        "turn weights and labels are read, and some masks and cuts were corrected. Training goes "
        "on with today's tokens. To start over on them, add output.overwrite=true.",
        "yellow",
    )


def _train(
    run: Run,
    folder: TrainFolder,
    data: TrainingSet,
    schedule: Schedule,
    datasets: dict[str, Any],
    opening: dict[str, str],
) -> dict[str, Any]:
    """From the training set to the model on disk. Returns the finished train.json."""
    from seqtool.scoring.runner import Runner
    from seqtool.training.export import export
    from seqtool.training.loop import Loop
    from seqtool.training.model import check_learning, load_trainable
    from seqtool.training.optimizer import Optimizer
    from seqtool.training.trainer import Trainer

    config, world, objective = run.config, run.world, data.objective
    write_record = partial(run.write_record, content=lambda: {"datasets": datasets})
    items = schedule.used_items().tolist()
    reference_from = partial(_score_reference, run, folder, data, items, write_record)

    reference = world.on_main(lambda: _known_reference(run, folder, data, items))
    scores_first = reference is None and objective.reference in ("tokens", "pair sums")
    if scores_first and config.reference.path:
        engine = run.load_engine(reference=True)
        run.begin(None, engine)
        write_record(engine)
        reference = reference_from(engine)
        del engine
        gc.collect()  # a model's modules refer to each other

    engine = load_trainable(config, run.precision, run.device, world)
    unused = check_learning(engine, data.has_images)
    teacher = run.load_engine(reference=True) if objective.reference == "live" else None
    if teacher is not None:
        engine.pair_with(teacher)
    engine.backbone.ran.update(run.stored["provenance"]["fast_paths"] if run.stored else [])
    run.begin(engine, teacher)
    write_record(engine)
    if scores_first and reference is None:  # no checkpoint is loaded yet
        reference = reference_from(engine)
    if reference is not None:
        data.set_reference(reference)

    optimizer = Optimizer(engine, config.train, world, unused)
    trainer = Trainer(engine, optimizer, data, schedule, config, world, teacher)
    # train.json notes which fast paths the saved steps took, for a later run to add to.
    loop = Loop(trainer, folder, config.train, world, on_save=lambda: write_record(engine))
    checkpoint = loop.resume(lambda note: say(note, "yellow") if world.is_main else None)
    if world.is_main:
        say(
            f"Training {optimizer.count:,} weights on "
            f"{counted(len(data), item_noun(objective))}: "
            f"{counted(schedule.steps, 'step')} of {config.train.batch_size} "
            f"at a learning rate of {schedule.peak:g}."
        )
        if checkpoint:
            say(f"Resumed after step {trainer.state.step:,}, from {checkpoint}.")

    def report() -> dict[str, Any]:
        names = [loader.name for loader in run.valid_loaders]
        result, curves = summarise_steps(folder.lines(), names, objective.figures)
        result["skipped"] = sum(len(each["skipped_rows"]) for each in datasets.values())
        result |= data.counts
        write_report(folder.report, result, objective.figures, curves, opening, datasets)
        return {"result": result, "datasets": datasets}

    with run.scoring(Runner(engine), label=None) as pipeline:
        quiet: Progress = NotesOnly()
        with world.held_by_main(lambda: _shown(run, objective, schedule), quiet) as progress:
            loop.run(pipeline.stop, lambda: _validate(run, pipeline), progress)
        export(engine, run.vocabulary, folder.model, world, data.stop_ids)
        return run.write_record(engine, report)


def _known_reference(
    run: Run, folder: TrainFolder, data: TrainingSet, items: list[int]
) -> NDArray[Any] | None:
    """On rank 0: the log-probs that the user gave, or that this run has saved."""
    given = run.config.objective.reference_scores
    if given is None:
        if not (run.resumes and folder.reference.exists() and run.is_intact(folder.reference)):
            return None
        try:
            return np.array(np.load(folder.reference))
        except (ValueError, EOFError):  # the first release kept no checksum
            say(f"{folder.reference} is damaged, so it is computed again.", "yellow")
            return None
    tokenizer = {"model.tokenizer": run.provenance["model"]["tokenizer_fingerprint"]}
    settings = {name: token_settings(run.provenance, name) for name in run.provenance["data"]}
    settings = {name: own | tokenizer for name, own in settings.items()}
    return read_reference(given, data, items, settings, run.vocabulary.size)


def _score_reference(
    run: Run,
    folder: TrainFolder,
    data: TrainingSet,
    items: list[int],
    write_record: Callable[[Engine], object],
    engine: Engine,
) -> NDArray[Any]:
    from seqtool.engine.head import Request
    from seqtool.scoring.runner import Runner

    def save() -> NDArray[Any]:
        with atomic_write(folder.reference, "wb") as file:
            np.save(file, logprobs)
        run.note_checksums([folder.reference])
        return logprobs

    with run.scoring(
        Runner(engine, Request(data.objective.temperature)), "reference on {}"
    ) as pipeline:
        logprobs = score_reference(pipeline, data, items)
        logprobs = run.world.on_main(save)
        write_record(engine)
    return logprobs


@contextmanager
def _shown(run: Run, objective: Objective, schedule: Schedule) -> Iterator[Progress]:
    """Sends each step's figures to the console and the trackers."""
    names = [loader.name for loader in run.valid_loaders]
    with (
        Trackers(run.config.logger, run.folder.path, asdict(run.config)) as trackers,
        TrainingProgress(schedule.steps, names, objective.figures, trackers.log) as progress,
    ):
        yield progress


def _validate(run: Run, pipeline: Pipeline) -> dict[str, Any]:
    """On rank 0, the figures of eval-ppl and eval-tasks as `valid/<name>/<key>`."""
    from seqtool.scoring.evaluate import evaluate

    totals = evaluate(pipeline, run.valid_loaders, run.config.interval, run.config.seed)
    tasks = evaluate_tasks(pipeline, run.task_loaders)
    if not run.world.is_main:
        return {}
    values = task_values({name: own.result() for name, own in tasks.items()}, groups=False)
    if run.valid_loaders:
        with run.world.busy():  # the bootstraps
            values |= validation_values(totals.result()["datasets"])
    return {key: value for key, value in values.items() if not isinstance(value, str)}
