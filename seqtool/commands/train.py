"""`seqtool train`: check the data, score the reference, take the steps, and write the model."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from seqtool.audit.rules import RuleSet
from seqtool.audit.tally import Tally
from seqtool.commands import checks
from seqtool.commands.run import Run
from seqtool.commands.train_reference import References
from seqtool.commands.train_validation import Validation
from seqtool.config import Config
from seqtool.data.tokenize.vocabulary import with_original_tokenizer
from seqtool.errors import counted
from seqtool.report.check_words import weights_phrase
from seqtool.report.console import say
from seqtool.report.console.progress import NotesOnly, TrainingProgress, reading
from seqtool.report.console.train_table import print_findings, print_result
from seqtool.report.pages.train_page import write_report
from seqtool.report.trackers import Trackers
from seqtool.report.train_results import summarise_steps
from seqtool.runtime.world import World
from seqtool.training.dataset_builder import DatasetBuilder
from seqtool.training.examples import TrainingSet
from seqtool.training.extension import describe_extension, earlier_schedule
from seqtool.training.folder import TrainFolder
from seqtool.training.objective_config import (
    item_noun,
    load_objective,
    objective_name,
    objective_settings,
)
from seqtool.training.objectives import BuiltIn, Objective
from seqtool.training.reference import scores_fingerprint
from seqtool.training.schedule import Schedule, peak_lr
from seqtool.types import Progress

if TYPE_CHECKING:
    from seqtool.engine.engine import Engine
    from seqtool.training.trainer import Trainer


def run(config: Config, world: World, path: Path) -> int:
    folder = TrainFolder(path, config, world)
    sets = checks.checked_sets(config, world, world.on_main(folder.data_commits))
    checks.check_training(config)
    config = with_original_tokenizer(config)
    valid_sets = checks.validation_sets(config, world)
    tasks = checks.validation_tasks(config, world)
    objective = load_objective(config.objective)
    world.on_main(lambda: folder.refuse_other_order(list(sets)))
    with Run.open(config, world, folder, sets, valid_sets, tasks) as run:
        settings, opening = _resolved(run, objective)
        record = run.stored_result(work=settings, opening=opening)
        if record is None:
            run.provenance["run_id"] = world.on_main(lambda: _run_id(run.stored))
            data, datasets = _read_data(run, folder)
            schedule = Schedule(config.train, len(data), config.seed, settings["train.lr"])
            validation = Validation(run, objective)
            content = {"datasets": datasets | validation.datasets}
            record = _train(run, folder, data, schedule, validation, content, opening)
    if world.is_main:
        print_result(record["result"], objective.figures, folder.model, folder.report)
    return 0


def _run_id(stored: dict[str, Any] | None) -> str | None:
    """An id that is new whenever training starts over, so that curves never mix two runs."""
    return uuid4().hex if stored is None else stored["provenance"].get("run_id")


def _resolved(run: Run, objective: Objective) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings that a rerun must repeat after defaults are applied, and the opening lines."""
    from seqtool.training.model import check_lora_rank, trains_adapter

    check_lora_rank(run.config, run.placement.device, run.world)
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
    if beta := settings.get("objective.beta"):
        opening["objective"] += f", beta {beta:g}"
    return settings, opening | ({"reference": given} if given else {})


def _read_data(run: Run, folder: TrainFolder) -> tuple[TrainingSet, dict[str, Any]]:
    """The training set, and for each data set what the rules found and which rows are left out."""
    data, datasets, world = TrainingSet(run.loaders, run.config.objective), {}, run.world
    for loader in run.loaders:
        builder = DatasetBuilder(data, RuleSet(run.config.check), Tally(loader.name))
        with reading(world, f"checking {loader.name}") as progress:
            summary = builder.fill(loader, world, progress)
        findings, weights = summary.findings, summary.stats["weights"]
        datasets[loader.name] = {"findings": findings, "skipped_rows": builder.skipped}
        if world.is_main:
            print_findings(loader.name, findings, builder.skipped)
            if weights and data.objective.weighs:  # a column of that name may mean something else
                say(f"The weights in {loader.name} are {weights_phrase(weights)}.")
    if isinstance(data.objective, BuiltIn):
        data.counts, warning = data.objective.complete(data)
        if warning and world.is_main:
            say(warning, "yellow")
    run.provenance["tokens_fingerprint"] = now = data.fingerprint()
    if run.stored is not None:  # equal settings can give different tokens, as after an upgrade
        before = run.stored["provenance"]["tokens_fingerprint"]
        if not run.began_in_first_release:
            run.folder.refuse_changes({"tokenised data": before}, {"tokenised data": now})
        elif before != now:
            world.on_main(partial(_adopt_corrected_tokens, folder))
    return data, datasets


def _adopt_corrected_tokens(folder: TrainFolder) -> None:
    folder.reference.unlink(missing_ok=True)  # it has the log-probs of the old tokens
    say(
        "The first release began this run, and tokenised some records differently: since then "
        "turn weights and labels are read, and some masks and cuts were corrected. Training goes "
        "on with today's tokens. To start over on them, add output.overwrite=true.",
        "yellow",
    )


def _train(
    run: Run,
    folder: TrainFolder,
    data: TrainingSet,
    schedule: Schedule,
    validation: Validation,
    content: dict[str, Any],
    opening: dict[str, str],
) -> dict[str, Any]:
    """Train, and write the model. Returns train.json's content, which includes `content`."""
    from seqtool.scoring.runner import Runner
    from seqtool.training.checkpoint_model import CheckpointModel
    from seqtool.training.export import export
    from seqtool.training.loop import Loop

    config, world = run.config, run.world
    earlier = earlier_schedule(run.stored, schedule, config.train, folder, world)
    content |= {"initial": initial} if (initial := validation.initial()) else {}
    write_record = partial(run.write_record, content=content.copy)
    held_out = [each.data for each in validation.held_out.values()]
    references = References(run, folder, data, schedule, held_out)
    engine, trainer = _load_trainer(run, data, schedule, references, write_record)

    start = config.model, run.provenance["model"]["revision"]
    folder.checkpoints.model = CheckpointModel(engine, run.vocabulary, data.stop_ids, *start, world)
    # train.json is rewritten at each checkpoint, so that a resumed run knows which fast paths the
    # earlier steps took.
    loop = Loop(
        trainer, folder, config.train, world, lambda: write_record(engine), validation.fingerprints
    )
    checkpoint = loop.resume(lambda note: say(note, "yellow") if world.is_main else None)
    state = trainer.state
    if world.is_main:
        say(
            f"Training {trainer.optimizer.count:,} weights on "
            f"{counted(len(data), item_noun(data.objective))}: "
            f"{counted(schedule.steps, 'step')} of {min(config.train.batch_size, len(data))} "
            f"at a learning rate of {schedule.peak:g}."
        )
        if (warmup := config.train.warmup_steps) >= schedule.steps:
            say(
                f"Warning: the run ends within train.warmup_steps={warmup}, so the learning rate "
                f"only reaches {schedule.lr(schedule.steps):.3g}.",
                "yellow",
            )
        if checkpoint:
            say(f"Resumed after step {state.step:,}, from {checkpoint}.")
        if earlier:
            say(describe_extension(earlier, schedule, state.step, config.train.schedule))

    with run.scoring(Runner(engine), label=None) as pipeline:
        quiet: Progress = NotesOnly()
        pairs = validation.pair_sets
        validate = partial(validation.figures, pipeline, trainer)
        with world.held_by_main(
            lambda: _shown(run, data.objective, schedule, pairs), quiet
        ) as progress:
            if validation.is_on and not state.step:
                content["initial"] = loop.validate_start(validate, progress)
                write_record(engine)
            loop.run(pipeline.stop, validate, progress)
        export(engine, run.vocabulary, folder.model, world, data.stop_ids)
        report = partial(_report, run, folder, data, content, state.best, opening, pairs)
        return run.write_record(engine, report)


def _load_trainer(
    run: Run,
    data: TrainingSet,
    schedule: Schedule,
    references: References,
    write_record: Callable[[Engine], object],
) -> tuple[Engine, Trainer]:
    """Load the model with its starting weights, and make its trainer.

    A reference that only supplies log-probs is scored and freed first, so that the two models are
    never in memory together.
    """
    from seqtool.training.adapter_base import secure_base
    from seqtool.training.model import check_learning, trains_adapter
    from seqtool.training.optimizer import Optimizer
    from seqtool.training.trainer import Trainer

    config, world = run.config, run.world
    ran = run.stored["provenance"]["fast_paths"] if run.stored else []
    if references.need_scoring and config.reference.path:
        engine = run.placement.load_engine(reference=True)
        engine.backbone.ran.update(ran)
        run.begin(None, engine)
        write_record(engine)
        references.score(engine, write_record)
        del engine
        gc.collect()  # a model's modules form reference cycles, so `del` alone frees nothing

    engine = run.placement.load_trainable()
    unused = check_learning(engine, data.has_images)
    teacher = (
        run.placement.load_engine(reference=True) if data.objective.reference == "live" else None
    )
    if teacher is not None:
        engine.pair_with(teacher)
    engine.backbone.ran.update(ran)
    run.begin(engine, teacher)
    if trains_adapter(config):
        secure_base(engine.backbone.model, config.model, run.folder.path, world)
    write_record(engine)
    references.score(engine, write_record)

    optimizer = Optimizer(engine, config.train, world, unused)
    is_reference = references.are_the_models_own
    return engine, Trainer(engine, optimizer, data, schedule, config, world, teacher, is_reference)


def _report(
    run: Run,
    folder: TrainFolder,
    data: TrainingSet,
    content: dict[str, Any],
    best: dict[str, Any] | None,
    opening: dict[str, str],
    pairs: list[str],
) -> dict[str, Any]:
    """On rank 0: write report.html, and return train.json's content with its result."""
    names, datasets = [loader.name for loader in run.valid_loaders], content["datasets"]
    lines = chain([content["initial"]] if "initial" in content else [], folder.lines())
    figures = data.objective.figures
    result, curves = summarise_steps(lines, names, figures, pairs)
    result["skipped"] = sum(len(each["skipped_rows"]) for each in datasets.values())
    result |= data.counts
    if best is not None:
        result["best"] = best | {"checkpoint": str(folder.best_checkpoint(best) or folder.model)}
    write_report(folder.report, result, figures, curves, opening, datasets)
    return {"result": result, **content}


@contextmanager
def _shown(
    run: Run, objective: Objective, schedule: Schedule, pairs: list[str]
) -> Iterator[Progress]:
    """Sends each step's figures to the console and the trackers."""
    names = [loader.name for loader in run.valid_loaders]
    with (
        Trackers(run.config.logger, run.folder.path, asdict(run.config)) as trackers,
        TrainingProgress(schedule.steps, names, objective.figures, trackers.log, pairs) as progress,
    ):
        yield progress
