"""Set a training run up as far as it can be without weights. Every rank takes every step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from seqtool.config import Config
from seqtool.errors import ConfigError, DataError
from seqtool.figures import TrainingFigures
from seqtool.messages import say, warn
from seqtool.prepare.attempt import Attempt, identify_early, identify_fully, say_finished
from seqtool.prepare.inputs import check_inputs_survive
from seqtool.prepare.job import Job
from seqtool.prepare.placement import TrainingNeeds
from seqtool.prepare.setup import Setup, set_up
from seqtool.report.collate_check import weights_phrase
from seqtool.report.console import print_opening
from seqtool.report.train import warn_of_findings
from seqtool.runs.lock import lock_run_dir
from seqtool.runs.record import RunRecord
from seqtool.runs.run_folder import StoredRun
from seqtool.runtime.world import World
from seqtool.training.dataset_builder import refuse_empty, refuse_faults
from seqtool.training.examples import TrainingSet
from seqtool.training.folder import TrainFolder
from seqtool.training.inputs import TrainInputs
from seqtool.training.learning_rate import check_rates
from seqtool.training.loaders import Loaders, make_loaders
from seqtool.training.objective_config import objective_name, objective_settings
from seqtool.training.objectives import Objective
from seqtool.training.reference_scores import ReferenceScores
from seqtool.training.rerun import (
    asks_for_samples,
    earlier_schedule,
    follow_corrections,
    repeats_finished_run,
)
from seqtool.training.schedule import Schedule, check_length_and_mix, peak_lr
from seqtool.training.store import StoredData, open_training_data
from seqtool.training.validation import Validator, prepare_validator


@dataclass(frozen=True)
class TrainingRun:
    """A training run is identified, and all its data is tokenised and checked."""

    inputs: TrainInputs
    attempt: Attempt
    setup: Setup
    loaders: Loaders
    data: TrainingSet
    tokens_fingerprint: str  # of `data`, before it gets a reference's log-probs
    datasets: dict[str, Any]  # train.json's findings and left-out rows, by data set
    reference_scores: ReferenceScores | None
    validator: Validator
    schedule: Schedule
    router_loss: float  # the weight of a mixture of experts' balancing loss
    earlier_schedule: Schedule | None  # the stored run's, if this attempt makes it longer
    has_finished: bool  # The stored run's result and model are this run's, and are intact.

    @property
    def config(self) -> Config:
        return self.setup.config

    @property
    def world(self) -> World:
        return self.setup.world

    @property
    def folder(self) -> TrainFolder:
        return self.inputs.folder

    @property
    def objective(self) -> Objective:
        return self.data.objective

    @property
    def figures(self) -> TrainingFigures:
        return TrainingFigures(self.objective.figures, self.validator.pair_sets)

    def opening(self) -> dict[str, str]:
        """Return what runs, in words. The precision in it is settled once a model has loaded."""
        return _opening(self.inputs, self.setup, self.loaders)


@contextmanager
def lock_folder(inputs: TrainInputs, world: World) -> Iterator[StoredRun | None]:
    """Lock the run's folder, and yield the run in it that this one may continue."""
    folder = inputs.folder
    replaced = [folder.record, *folder.list_work(), folder.page]
    check_inputs_survive(inputs.common.models, inputs.sources, replaced)
    with lock_run_dir(folder.path, world):
        stored = world.on_main(partial(folder.read_stored_run, inputs.known_record))
        if stored is None:
            world.on_main(partial(folder.refuse_foreign_files, None))
        yield stored


def identify_training(inputs: TrainInputs, stored: StoredRun | None, world: World) -> Attempt:
    """Refuse a run whose settings differ from the stored one's, before torch is imported."""
    config = inputs.common.config
    train = config.train
    computation = {
        "seed": config.seed,
        "objective": objective_name(config.objective),
        "train.lr": peak_lr(train, inputs.objective.default_lr, inputs.trains_adapter),
        "train.epochs": None if train.steps or train.tokens else train.epochs,
        **objective_settings(config.objective, inputs.objective),
    }
    shares = check_length_and_mix(train, [data_set.name for data_set in inputs.common.data_sets])
    if shares is not None:
        computation["train.mix"] = shares
    has_only_journal = stored is not None and stored.record is None
    holds_work = has_only_journal or bool(world.on_main(inputs.folder.list_work))
    return identify_early(
        inputs.common, inputs.folder, stored, world, computation=computation, holds_work=holds_work
    )


def prepare_training(inputs: TrainInputs, attempt: Attempt, job: Job) -> TrainingRun:
    """Choose the device, tokenise and check the data, and compare it with the stored run's."""
    from seqtool.training.balancing import router_loss_weight
    from seqtool.training.model import check_lora_rank

    config = inputs.common.config
    world = job.world
    folder = inputs.folder
    objective = inputs.objective
    needs = TrainingNeeds(inputs.trains_adapter, has_teacher=objective.reference == "live")
    setup = set_up(attempt.inputs, job, "train", needs)
    loaders = make_loaders(inputs, setup)
    check_lora_rank(setup.models.model, config, setup.placement.device, world)
    router_loss = router_loss_weight(setup.models.model, config.train.router_loss)
    scores = None
    if config.objective.reference_scores is not None:
        scores = world.on_main(partial(ReferenceScores.open, config.objective.reference_scores))
    if world.is_main:
        print_opening(_opening(inputs, setup, loaders))

    computation: dict[str, Any] = {}
    if router_loss:
        computation["train.router_loss"] = router_loss
    if objective.reference:
        computation["objective.reference_scores"] = scores.fingerprint if scores else None
    attempt = identify_fully(attempt, setup, loaders.training, computation)
    setup = replace(setup, models=attempt.inputs.models)  # They have their fingerprints by now.
    store = job.token_store(config)
    stored = open_training_data(config, attempt.inputs.data_sets, loaders.training, store, world)
    datasets = _accept(stored, world)
    attempt = follow_corrections(attempt, folder, stored.fingerprint, datasets, world)
    saved_step = world.on_main(folder.checkpoints.last_step)
    validator = prepare_validator(
        attempt, setup, objective, inputs.valid_sets, loaders, scores, saved_step
    )

    has_finished = False
    if attempt.record is not None and repeats_finished_run(attempt, folder, world):
        has_finished = world.on_main(partial(folder.verify, attempt.record))
    lr = attempt.identity.work["train.lr"]
    with world.at_own_pace():  # It may shuffle all the items.
        schedule = Schedule(config.train, stored.data.sets(), config.seed, lr)
    check_rates(config.train, schedule.peak, schedule.steps)
    return TrainingRun(
        inputs,
        attempt,
        setup,
        loaders,
        stored.data,
        stored.fingerprint,
        datasets | validator.describe(),
        scores,
        validator,
        schedule,
        router_loss,
        earlier_schedule(attempt.record, schedule, config.train, folder, world),
        has_finished,
    )


def reuse_finished_run(run: TrainingRun) -> RunRecord | None:
    """Return the stored record if it leaves nothing to do.

    Otherwise there are steps to take or to validate, which is refused if it cannot be done.
    """
    world = run.world
    folder = run.folder
    lacks_samples = asks_for_samples(run.attempt.record, run.config.train)
    if run.has_finished and not run.validator.changed and not lacks_samples:
        say_finished(world)
        return run.attempt.record
    world.on_main(partial(folder.refuse_foreign_files, run.attempt.stored))
    if run.attempt.record is not None and run.attempt.record.is_finished:
        # train.json loses its result before a checkpoint is loaded, so that must not fail.
        folder.checkpoints.refuse_unusable()
    if run.has_finished and not run.validator.changed:
        if not world.on_main(folder.checkpoints.saved):
            raise ConfigError(
                f"The finished run in {folder.path} has no checkpoint left, which train.samples "
                "needs to answer its prompts. Leave train.samples out to see the stored result."
            )
        if world.is_main:
            say("This run had finished. Its first and last steps now answer the prompts.")
    elif run.has_finished:
        name = run.validator.changed[0]
        if not world.on_main(folder.checkpoints.saved):
            raise ConfigError(
                f"The finished run in {folder.path} was not validated on what {name} holds now, "
                f"and it has no checkpoint left. Run eval-ppl or eval-tasks with "
                f"model={folder.model}."
            )
        if world.is_main:
            say(f"This run had finished. Its first and last steps are now validated on {name}.")
    return None


def _accept(stored: StoredData, world: World) -> dict[str, Any]:
    """Refuse data that cannot be trained on. Return each set's findings and left-out rows."""
    objective = stored.data.objective
    datasets = {}
    for loader in stored.data.loaders:
        audit = stored.audits[loader.name]
        refuse_faults(audit, loader, objective, some_are_good=bool(audit.items))
        refuse_empty(audit, loader)
        datasets[loader.name] = {"findings": audit.findings, "skipped_rows": audit.skipped}
        if world.is_main:
            warn_of_findings(loader.name, audit.findings, audit.skipped)
            # To an objective that does not weigh, a column of that name may mean something else.
            if audit.weights and objective.weighs:
                say(f"The weights in {loader.name} are {weights_phrase(audit.weights)}.")
    if stored.refusal:
        raise DataError(stored.refusal)
    if stored.warning and world.is_main:
        warn(stored.warning)
    return datasets


def _opening(inputs: TrainInputs, setup: Setup, loaders: Loaders) -> dict[str, str]:
    settings = setup.config.objective
    lines = setup.opening(loaders.training, loaders.validation, loaders.tasks)
    lines["objective"] = objective_name(settings)
    if inputs.trains_adapter:
        lines["objective"] += " with LoRA"
    beta = objective_settings(settings, inputs.objective).get("objective.beta")
    if beta:
        lines["objective"] += f", beta {beta:g}"
    if settings.reference_scores:
        lines["reference"] = settings.reference_scores
    return lines
