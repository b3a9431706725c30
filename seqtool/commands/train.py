"""`seqtool train`: check the data, score the reference, take the steps, and write the model."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from seqtool.audit.rules import RuleSet
from seqtool.audit.tally import Tally
from seqtool.config import Config
from seqtool.data.tokenize.vocabulary import with_original_tokenizer
from seqtool.errors import ConfigError, counted
from seqtool.messages import say, warn
from seqtool.metrics.step_lines import comparable_lines
from seqtool.prepare import checks
from seqtool.prepare.run import BEYOND_THE_TOKENS, Run
from seqtool.report.check_words import weights_phrase
from seqtool.report.console.progress import TrainingProgress, reading
from seqtool.report.console.train_table import print_findings, print_result
from seqtool.report.pages.train_page import write_report
from seqtool.report.trackers import Trackers
from seqtool.report.train_results import summarise_steps
from seqtool.runs.outputs import release_name
from seqtool.runtime.world import World
from seqtool.training.dataset_builder import DatasetBuilder
from seqtool.training.examples import TrainingSet
from seqtool.training.extension import describe_extension, earlier_schedule
from seqtool.training.folder import TrainFolder, with_stored_settings
from seqtool.training.objective_config import (
    item_noun,
    load_objective,
    objective_name,
    objective_settings,
)
from seqtool.training.objectives import BuiltIn, Objective
from seqtool.training.reference import scores_fingerprint
from seqtool.training.schedule import Schedule, peak_lr
from seqtool.training.starting_models import keep_starting_models, with_starting_models
from seqtool.training.train_reference import References
from seqtool.training.validation import Validation
from seqtool.types import Progress

if TYPE_CHECKING:
    from seqtool.engine.engine import Engine
    from seqtool.training.trainer import Trainer


def run(config: Config, world: World, path: Path) -> int:
    config = world.on_main(partial(with_starting_models, config, path))
    config = world.on_main(partial(with_stored_settings, config, path))
    folder = TrainFolder(path, config, world)
    sets = checks.checked_sets(config, world, world.on_main(folder.data_commits))
    checks.check_training(config)
    config = with_original_tokenizer(config)
    valid_sets = checks.validation_sets(config, world)
    tasks = checks.validation_tasks(config, world)
    objective = load_objective(config.objective)
    world.on_main(lambda: folder.refuse_other_order(list(sets)))
    with Run.open(config, world, folder, sets, valid_sets, tasks) as run:
        settings = _resolved_settings(run, objective)
        run.identify(work=settings, opening=_opening(run, objective))
        data, datasets = _read_data(run)
        _follow_corrections(run, folder, datasets)
        validation = Validation(run, objective, world.on_main(folder.checkpoints.last_step))
        has_finished = run.has_finished()
        if has_finished and not validation.changed:
            record = run.finished_record()
        else:
            world.on_main(folder.refuse_foreign_files)
            if has_finished:
                world.on_main(lambda: _check_revalidation(folder, validation.changed))
            run.provenance["run_id"] = world.on_main(lambda: _run_id(run.stored))
            schedule = Schedule(config.train, len(data), config.seed, settings["train.lr"])
            content = {"datasets": datasets | validation.datasets, **validation.carried_over()}
            record = _train(run, folder, data, schedule, validation, content, has_finished)
    if world.is_main:
        print_result(record["result"], objective.figures, folder.model, folder.page)
    return 0


def _check_revalidation(folder: TrainFolder, changed: list[str]) -> None:
    name = changed[0].removeprefix("valid/")
    if not folder.checkpoints.saved():
        raise ConfigError(
            f"The finished run in {folder.path} was not validated on what {name} holds now, and it "
            f"has no checkpoint left. Run eval-ppl or eval-tasks with model={folder.model}."
        )
    say(f"This run had finished. Its first and last steps are now validated on {name}.")


def _run_id(stored: dict[str, Any] | None) -> str | None:
    """An id that is new whenever training starts over, so that curves never mix two runs."""
    return uuid4().hex if stored is None else stored["provenance"].get("run_id")


def _resolved_settings(run: Run, objective: Objective) -> dict[str, Any]:
    """The settings that a rerun must repeat, after defaults are applied."""
    from seqtool.training.model import check_lora_rank, trains_adapter

    check_lora_rank(run.config, run.placement.device, run.world)
    config, adapter = run.config, trains_adapter(run.config)
    given = config.objective.reference_scores
    scores = None if given is None else run.world.on_main(lambda: scores_fingerprint(given))
    run.provenance["reference_scores"] = scores
    return {
        "seed": config.seed,
        "objective": objective_name(config.objective),
        "train.lr": peak_lr(config.train, objective.default_lr, adapter),
        "train.epochs": None if config.train.steps else config.train.epochs,
        **objective_settings(config.objective, objective),
        **({"objective.reference_scores": scores} if objective.reference else {}),
    }


def _opening(run: Run, objective: Objective) -> dict[str, str]:
    """What runs, for the console and the page."""
    from seqtool.training.model import trains_adapter

    config, lines = run.config, run.opening()
    lines["objective"] = objective_name(config.objective)
    if trains_adapter(config):
        lines["objective"] += " with LoRA"
    beta = objective_settings(config.objective, objective).get("objective.beta")
    if beta:
        lines["objective"] += f", beta {beta:g}"
    if config.objective.reference_scores:
        lines["reference"] = config.objective.reference_scores
    return lines


def _read_data(run: Run) -> tuple[TrainingSet, dict[str, Any]]:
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
            warn(warning)
    run.provenance["tokens_fingerprint"] = data.fingerprint()
    return data, datasets


def _follow_corrections(run: Run, folder: TrainFolder, datasets: dict[str, Any]) -> None:
    """Equal settings can give other tokens than the stored run had, as after an upgrade.

    A finished run is then trained again, and an unfinished one goes on with today's tokens.
    """
    if run.stored is None:
        return
    has_other_tokens = (
        run.stored["provenance"]["tokens_fingerprint"] != run.provenance["tokens_fingerprint"]
    )
    # Any other correction matters only if it changes the tokens, and training again is dear.
    run.corrected = [key for key in run.corrected if key in BEYOND_THE_TOKENS]
    if not (has_other_tokens or run.corrected):
        _refuse_other_scores(run)
        return
    _refuse_other_rules(run, datasets)
    if run.repeats_finished_run():
        run.start_over()
        return
    # The file has the reference's log-probs of the old tokens, or in the old precision.
    run.world.on_main(lambda: release_name(folder.reference, run.provenance["checksums"]))
    if run.world.is_main:
        what = "tokens" if has_other_tokens else run.corrected[0]
        warn(
            f"This run began on another release of seqtool or its libraries, which gave it other "
            f"{what}. Training goes on with today's {what}. To start over instead, add "
            "output.overwrite=true."
        )


def _refuse_other_scores(run: Run) -> None:
    """Where nothing was corrected, the reference's stored scores had no reason to change."""
    assert run.stored is not None
    key = "objective.reference_scores"
    before, now = run.stored["provenance"]["settings"].get(key), run.provenance["settings"].get(key)
    if before != now:
        raise run.folder.different_run([key], {key: before}, {key: now})


def _refuse_other_rules(run: Run, datasets: dict[str, Any]) -> None:
    """The rules bind no rerun, unless a change to them leaves out other rows."""
    assert run.stored is not None
    stored_check, stored_sets = run.stored["config"]["check"], run.stored["datasets"]
    for name, summary in datasets.items():
        if stored_sets.get(name, summary)["skipped_rows"] != summary["skipped_rows"]:
            keys = ("ignore", "fatal")
            before = {f"check.{key}": stored_check[key] for key in keys}
            now = {f"check.{key}": getattr(run.config.check, key) for key in keys}
            run.folder.refuse_changes(before, now)


def _train(
    run: Run,
    folder: TrainFolder,
    data: TrainingSet,
    schedule: Schedule,
    validation: Validation,
    content: dict[str, Any],
    has_finished: bool,
) -> dict[str, Any]:
    """Train, and write the model. Returns train.json's content, which includes `content`.

    A run that `has_finished` takes no step, and is only validated again.
    """
    from seqtool.scoring.runner import Runner
    from seqtool.training.loop import Loop
    from seqtool.training.saved_model import SavedModel

    config, world = run.config, run.world
    earlier = earlier_schedule(run.stored, schedule, config.train, folder, world)
    # The metrics grow from here on. Until the run has finished, each checkpoint has their checksum.
    run.provenance["checksums"].pop(folder.metrics.name, None)
    write_record = partial(run.write_record, content=content.copy)
    held_out = [each.data for each in validation.held_out.values()]
    references = References(run, folder, data, schedule, held_out)
    engine, trainer = _load_trainer(run, data, schedule, references, write_record)

    revision = run.provenance["model"]["revision"]
    saved_model = SavedModel(engine, run.vocabulary, data, config, revision, folder.path, world)
    folder.checkpoints.model = saved_model
    # train.json is rewritten at each checkpoint, so that a resumed run knows which fast paths the
    # earlier steps took.
    loop = Loop(
        trainer, folder, config.train, world, lambda: write_record(engine), validation.fingerprints
    )
    if validation.lacks_start:
        # The model has its starting weights only until the checkpoint is loaded.
        with run.scoring(Runner(engine), label=None) as pipeline:
            validate = partial(validation.figures, pipeline, trainer)
            content["initial"] = loop.validate_start(validate, Progress())
            write_record(engine)
    checkpoint = loop.resume()
    state = trainer.state
    keeps_model = has_finished and state.step == schedule.steps
    if world.is_main and not keeps_model:
        say(
            f"Training {trainer.optimizer.count:,} weights on "
            f"{counted(len(data), item_noun(data.objective))}: "
            f"{counted(schedule.steps, 'step')} of {min(config.train.batch_size, len(data))} "
            f"at a learning rate of {schedule.peak:g}."
        )
        if (warmup := config.train.warmup_steps) >= schedule.steps:
            warn(
                f"Warning: the run ends within train.warmup_steps={warmup}, so the learning rate "
                f"only reaches {schedule.lr(schedule.steps):.3g}."
            )
        if checkpoint:
            say(f"Resumed after step {state.step:,}, from {checkpoint}.")
        if earlier:
            say(describe_extension(earlier, schedule, state.step, config.train.schedule))

    with run.scoring(Runner(engine), label=None) as pipeline:
        quiet: Progress = Progress()
        pairs = validation.pair_sets
        validate = partial(validation.figures, pipeline, trainer)
        with world.held_by_main(
            lambda: _shown(run, data.objective, schedule, pairs), quiet
        ) as progress:
            if validation.is_on and not state.step:
                content["initial"] = loop.validate_start(validate, progress)
                write_record(engine)
            loop.run(pipeline.stop, validate, progress)
            if validation.lacks_end(state.step):
                content["final"] = loop.validate_end(validate, progress)
            # The model and the record come before the trackers close, which may wait for a server.
            if not keeps_model:
                saved_model.write_folder(folder.model)
            report = partial(_report, run, folder, data, content, state.best, pairs)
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
    from seqtool.training.model import check_learning
    from seqtool.training.optimizer import Optimizer
    from seqtool.training.trainer import Trainer

    config, world = run.config, run.world
    ran = run.stored["provenance"]["fast_paths"] if run.stored else []
    if references.need_scoring and config.reference.path:
        engine = run.load_reference()
        engine.backbone.ran.update(ran)
        _begin(run, None, engine)
        write_record(engine)
        references.score(engine, write_record)
        del engine
        gc.collect()  # a model's modules form reference cycles, so `del` alone frees nothing

    engine = run.placement.load_trainable()
    unused = check_learning(engine, data.has_images)
    teacher = run.load_reference() if data.objective.reference == "live" else None
    if teacher is not None:
        engine.pair_with(teacher)
    engine.backbone.ran.update(ran)
    _begin(run, engine, teacher)
    write_record(engine)
    references.score(engine, write_record)

    optimizer = Optimizer(engine, config.train, world, unused)
    is_reference = references.are_the_models_own
    return engine, Trainer(engine, optimizer, data, schedule, config, world, teacher, is_reference)


def _begin(run: Run, engine: Engine | None, reference: Engine | None) -> None:
    """Take the folder over, and secure the models that another run may delete."""
    resumes = run.resumes
    run.begin(engine, reference)
    run.world.on_main(partial(keep_starting_models, run.config, run.folder.path, resumes))


def _report(
    run: Run,
    folder: TrainFolder,
    data: TrainingSet,
    content: dict[str, Any],
    best: dict[str, Any] | None,
    pairs: list[str],
) -> dict[str, Any]:
    """On rank 0: write report.html, and return train.json's content with its result."""
    names, datasets = [loader.name for loader in run.valid_loaders], content["datasets"]
    lines = comparable_lines(content, folder.lines())
    figures = data.objective.figures
    result, curves = summarise_steps(lines, names, figures, pairs)
    result["skipped"] = sum(len(each["skipped_rows"]) for each in datasets.values())
    result |= data.counts
    if best is not None:
        result["best"] = best | {"checkpoint": str(folder.best_checkpoint(best) or folder.model)}
    write_report(folder.page, result, figures, curves, _opening(run, data.objective), datasets)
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
