"""Resolve what train runs on, and refuse settings that cannot work. This imports no torch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from seqtool.audit.rules import RuleSet
from seqtool.config import Config, DataConfig, LoraConfig, TaskConfig
from seqtool.config.fields import Command
from seqtool.data.readers import data_sets
from seqtool.errors import ConfigError
from seqtool.messages import warn
from seqtool.models.hub import Hub
from seqtool.models.source import ModelSource
from seqtool.models.starting_models import check_starting_models, with_starting_models
from seqtool.prepare.inputs import (
    DataSet,
    Inputs,
    check_first_rows,
    check_groups,
    open_tasks,
    resolve_inputs,
)
from seqtool.prepare.job import Job
from seqtool.prepare.placement import trains_adapter
from seqtool.runs.record import RunRecord
from seqtool.runs.run_folder import RunFolder
from seqtool.tasks.definitions import tasks_of
from seqtool.training.best import is_on
from seqtool.training.folder import TrainFolder
from seqtool.training.objective_config import load_objective, objective_name
from seqtool.training.objectives import Objective
from seqtool.training.rerun import stored_commits, with_stored_settings


@dataclass(frozen=True)
class TrainInputs:
    """A training run's inputs are those of any command, with an objective and held-out data."""

    common: Inputs  # the config, the models and the training data
    objective: Objective
    valid_sets: list[DataSet]
    valid_tasks: list[DataSet]
    folder: TrainFolder
    known_record: RunRecord | None  # the folder's train.json, as it was before the lock
    hub: Hub  # It has the commits that the models were resolved to.

    @property
    def trains_adapter(self) -> bool:
        return trains_adapter(self.common.models.model, self.common.config)

    @property
    def sources(self) -> list[DataConfig]:
        """All the data that the run reads."""
        sources = []
        for data_set in (*self.common.data_sets, *self.valid_sets, *self.valid_tasks):
            sources += data_set.sources
        return sources


def resolve_training(config: Config, job: Job) -> TrainInputs:
    """Resolve the models, the objective and all the data. Every rank calls this.

    A run that goes on keeps the models, the Hub commits and some settings that it began with.
    """
    world = job.world
    record = world.on_main(
        RunFolder(job.folder, Command.TRAIN, config.output.overwrite).find_record
    )
    config = world.on_main(partial(with_starting_models, config, job.folder))
    config = with_stored_settings(config, record)

    objective = load_objective(config.objective)
    common = resolve_inputs(
        config, job, has_groups=False, also_read=objective.reads, commits=stored_commits(record)
    )
    config = common.config
    store = job.token_store(config)
    data_sets = [replace(data_set, store=store) for data_set in common.data_sets]
    common = replace(common, data_sets=data_sets)
    world.on_main(partial(check_starting_models, config, common.models, job.folder))
    _check_reference(config, objective)
    _check_settings(config)
    _check_lora(config.train.lora, common.models.model)
    if config.train.lora.dropout and not objective.dropout:
        warn("train.lora.dropout has no effect, because this objective turns dropout off.")
    return TrainInputs(
        common,
        objective,
        valid_sets=_validation_sets(config, objective, job),
        valid_tasks=_validation_tasks(config, job),
        folder=TrainFolder(job.folder, config, world),
        known_record=record,
        hub=job.hub,
    )


def _check_reference(config: Config, objective: Objective) -> None:
    """Refuse a reference that the objective does not use, and the lack of one that it needs."""
    name = objective_name(config.objective)
    has_model = bool(config.reference.path)
    has_scores = config.objective.reference_scores is not None
    if objective.reference is None and (has_model or has_scores):
        raise ConfigError(
            f"objective={name} uses no reference as it is set. Remove the reference, or choose an "
            "objective or an objective.beta that has one."
        )
    if objective.reference == "live" and not has_model:
        raise ConfigError(f"objective={name} needs a teacher. Name it with reference=<model>.")
    if objective.reference == "top-k" and not has_scores:
        raise ConfigError(f"objective={name} needs a stored top-k: objective.reference_scores=.")
    if has_model and has_scores:
        raise ConfigError("Give either reference= or objective.reference_scores=, not both.")


def _check_settings(config: Config) -> None:
    train = config.train
    RuleSet(config.check)  # This refuses a mistyped rule.
    if config.score.temperature != 1:
        raise ConfigError(
            "score.temperature is for scoring. In training, see objective.temperature."
        )
    if is_on(train.keep_best) and not (train.valid or train.valid_tasks):
        raise ConfigError("train.keep_best needs train.valid or train.valid_tasks to judge by.")
    if len(train.betas) != 2 or not all(0 <= beta < 1 for beta in train.betas):
        raise ConfigError(f"train.betas is two numbers from 0 to below 1, not {train.betas}.")


def _check_lora(lora: LoraConfig, model: ModelSource) -> None:
    if lora.dropout >= 1:
        raise ConfigError(f"train.lora.dropout must be below 1, not {lora.dropout}.")
    if lora.rank is None:
        if lora != LoraConfig():
            raise ConfigError("LoRA is off until train.lora.rank is set. Add train.lora.rank=16.")
        if model.quantize and model.adapter is None:
            raise ConfigError(
                f"The weights that model.quantize={model.quantize} rounds cannot be trained. "
                "Add train.lora.rank=16 for QLoRA, or leave model.quantize out."
            )
        return
    if model.is_random:
        raise ConfigError(
            "LoRA would leave the weights of model.init=random as random as they start. "
            "Remove train.lora.rank to train them all."
        )
    if model.adapter is not None:
        raise ConfigError(
            "This model has an adapter already. Remove train.lora.rank to train it further."
        )


def _validation_sets(config: Config, objective: Objective, job: Job) -> list[DataSet]:
    """Resolve `train.valid`. It shares the `data` keys, but for those that choose the rows."""
    if not config.train.valid:
        return []
    world = job.world
    shared = replace(config.data, path=None, text=None, limit=None, split=None)
    try:
        settings = data_sets(replace(shared, sets=config.train.valid))
    except ConfigError as error:
        raise ConfigError(str(error).replace("data.sets", "train.valid")) from error
    pinned = [job.sources.pin(job.sources.open(data, world), world) for data in settings.values()]
    check_first_rows(pinned, config, world)
    columns = [*config.output.keep, *objective.reads]
    resolved = [DataSet.of_records(data, columns) for data in pinned]
    # A validation set with groups keeps its rows apart, even where the training data is joined.
    unjoined = replace(config, protocol=replace(config.protocol, join=None))
    return check_groups(unjoined, resolved, world)


def _validation_tasks(config: Config, job: Job) -> list[DataSet]:
    """Resolve `train.valid_tasks`. It shares only the `data` keys on templates and bad records."""
    if not config.train.valid_tasks:
        return []
    shared = DataConfig(
        template_args=config.data.template_args,
        template_date=config.data.template_date,
        on_error=config.data.on_error,
    )
    tasks = tasks_of(TaskConfig(config.train.valid_tasks), shared)
    for task in tasks:
        if task.name in config.train.valid:
            raise ConfigError(
                f"'{task.name}' is in both train.valid and train.valid_tasks. Rename one."
            )
    resolved = [DataSet.of_task(task) for task in open_tasks(tasks, job)]
    return check_groups(replace(config, data=shared), resolved, job.world)
