"""What a command refuses before it loads weights, and nearly all of it before it imports torch."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from seqtool.audit.clean import check_writable
from seqtool.audit.rules import RuleSet
from seqtool.config import Config, DataConfig, LoraConfig, ModelConfig, TaskConfig
from seqtool.data.columns import lookup
from seqtool.data.readers import data_sets, pin_source, read_rows, refuse_oversized
from seqtool.data.readers.cleaned import CleanFiles, clean_files
from seqtool.data.readers.paths import data_files, needs_datasets
from seqtool.data.readers.selection import has_shape
from seqtool.data.records.named_columns import check_named_columns
from seqtool.data.records.shapes import check_shapes
from seqtool.drafts import features_folder
from seqtool.errors import ConfigError, DataError, did_you_mean
from seqtool.messages import warn
from seqtool.metrics.evaluation import NO_GROUP, group_of
from seqtool.models.hub import main_rank_asks
from seqtool.models.source import (
    check_model,
    check_reference_named,
    described_by,
    split_adapter,
)
from seqtool.prepare.piped import open_source
from seqtool.runtime.world import World
from seqtool.tasks.definitions import Task, is_named, tasks_of
from seqtool.tasks.encoder import OpenTask
from seqtool.tasks.items import ItemReader
from seqtool.tasks.shots import Shots
from seqtool.training.best import is_on
from seqtool.training.objective_config import load_objective, objective_name
from seqtool.types import Row

Sets = dict[str, DataConfig]


def checked_sets(config: Config, world: World, commits: dict[Any, str] | None = None) -> Sets:
    """The data sets of a command that runs the model, once the settings they share are checked.

    `commits` are those that an earlier attempt read from the Hub, by path and `data.revision`.
    """
    sets = data_sets(config.data)
    for data in sets.values():
        open_source(data, world)
    check_setup(config, world)
    for data in sets.values():
        pin_source(data, world, (commits or {}).get((data.path, data.revision)))
    _check_shapes(sets.values(), world)
    world.on_main(lambda: check_named_columns(sets.values(), read_rows))
    return sets


def check_setup(config: Config, world: World) -> None:
    """The models, the collator and the ranks of a command that runs the model."""
    if config.collator.name == "regions":
        raise ConfigError("collator=regions works only in collate-check. Use collator=auto.")
    if config.collator._target_ is not None:
        raise ConfigError("collator._target_ works only in collate-check, which audits it.")
    main_rank_asks(world, lambda: _check_models(config))
    world.check_degree(config.parallel.sp_degree)
    if config.parallel.sp_degree > 1 and config.collator.name not in ("auto", "packed"):
        raise ConfigError(
            f"collator={config.collator.name} pads, and only packed rows run sequence-parallel. "
            "Use collator=auto."
        )


def _check_models(config: Config) -> None:
    check_model(config.model)
    check_reference_named(config.reference)
    if config.reference.path:
        check_model(config.reference, "reference")


def checked_tasks(
    tasks: list[Task], config: Config, world: World, strict: bool = True
) -> list[OpenTask]:
    """Each task with its shots, once its first records have been read. `strict` as in its check."""
    opened = []
    for task in tasks:
        for data in filter(None, (task.data, task.shot_data)):
            open_source(data, world)
            pin_source(task.sources(data)[0], world)
        with world.at_own_pace():
            reader = ItemReader(task)
            reader.check(strict)
            opened.append(OpenTask(reader, Shots(reader, strict)))
            for note in reader.notes if world.is_main else ():
                warn(note)
            if (column := task.data.group_by) and world.is_main and reader.lacks(column):
                missing = f"data.group_by: no record of {task.name} has the column '{column}'."
                if config.data.group_by and len(tasks) == 1:
                    raise ConfigError(missing)
                warn(missing)
    return opened


def collate_check_sets(config: Config, world: World) -> Sets:
    """As `checked_sets`, for the command that also takes region captions and draft features."""
    sets = data_sets(config.data)
    if config.collator.name == "regions" and config.collator._target_ is not None:
        raise ConfigError("collator._target_ cannot be audited on region captions.")
    for data in sets.values():
        if features_folder(data.path) is None:
            open_source(data, world)
        elif config.collator.name not in ("auto", "padded"):
            raise ConfigError(f"{data.path} holds draft features, which need collator=padded.")
    main_rank_asks(world, lambda: check_model(config.model, weights=False))
    for data in sets.values():
        pin_source(data, world)
    if config.collator.name != "regions" and "bad-record" not in config.check.ignore:
        records = [data for data in sets.values() if not features_folder(data.path)]
        _check_shapes(records, world, strict=False)
        world.on_main(lambda: check_named_columns(records, read_rows))
    return sets


def check_cleanable(config: Config) -> None:
    """The settings beside `check.write_clean`."""
    if is_named(config.task):
        cause = "a task's shots and the reading of its answers depend on all its rows"
    elif config.protocol.join is not None:
        cause = f"protocol={config.protocol.name} joins all rows into one text"
    elif "dropped-regions" in config.check.fatal:
        cause = "dropped-regions, in check.fatal, depends on the other records of a batch"
    else:
        return
    raise ConfigError(f"check.write_clean judges each record by itself, but {cause}.")


def clean_outputs(config: Config, sets: Sets, folder: Path, world: World) -> list[CleanFiles]:
    """Each data set's files under `check.write_clean`, once it is known that they can be made."""
    outputs = [clean_files(folder, name if len(sets) > 1 else None) for name in sets]

    def check() -> None:
        for data in (data for data in sets.values() if features_folder(data.path)):
            raise ConfigError(
                f"check.write_clean writes JSONL, and {data.path} holds draft features."
            )
        check_inputs_survive(config, sets.values(), [file for files in outputs for file in files])
        for data, files in zip(sets.values(), outputs, strict=True):
            check_writable(data, files)

    world.on_main(check)
    return outputs


def _check_shapes(sets: Iterable[DataConfig], world: World, strict: bool = True) -> None:
    """Refuse data whose first rows fit no shape. If bad rows are skipped, any later one will do.

    `strict` also refuses an oversized record among them, which collate-check lists instead.
    """

    def check() -> None:
        for data in sets:
            rows = refuse_oversized(read_rows(data), data) if strict else iter(read_rows(data))
            try:
                check_shapes(rows, data)
            except DataError:
                read = (has_shape(row.fields, data) for row in rows)
                if data.on_error != "skip" or not any(read):
                    raise

    world.on_main(check)


def check_inputs_survive(config: Config, sets: Iterable[DataConfig], outputs: list[Path]) -> None:
    """Refuse a run that reads from one of its `outputs`, even with `output.overwrite`."""
    replaced = [path.resolve() for path in outputs if path.exists()]
    if not replaced:
        return
    files = (file for data in sets if not needs_datasets(data) for file in data_files(data))
    # Standard input may be a file too, as in `< clean.jsonl`.
    names = (file if isinstance(file, Path) else file.name for file in files)
    needed: list[str | Path | None] = ["/dev/stdin" if name == "-" else name for name in names]
    for model in (config.model, config.reference):
        needed += model_inputs(model) if model.path else []
    for path in filter(os.path.exists, filter(None, needed)):
        if any(map(Path(path).resolve().is_relative_to, replaced)):
            raise ConfigError(f"The run would replace {path}, which it needs. Change output.dir.")


def model_inputs(model: ModelConfig) -> list[str]:
    """The folders, files and Hub ids that a model is read from."""
    whole = split_adapter(model)
    files = described_by(whole)
    places = [whole.path, files.path, files.adapter, files.tokenizer, files.chat_template]
    return [place for place in places if place]


def warn_of_absent_columns(keep: list[str], rows: Iterable[Row], world: World) -> None:
    """For each of `output.keep` that no record has. Reading stops once all are seen."""
    unseen = set(keep if world.is_main else ())
    keys: list[str] = []
    for row in rows if unseen else ():
        keys = keys or list(map(str, row.fields))
        if not (unseen := {column for column in unseen if lookup(row.fields, column) is None}):
            break
    for column in sorted(unseen):
        warn(f"output.keep: no record has '{column}'.{did_you_mean(column, keys)}")


def check_columns(config: Config, sets: Sets, world: World) -> None:
    """For the scoring commands: those of `data.group_by` and `output.keep`."""
    with world.at_own_pace():
        _check_groups(config, sets)
        rows = (row for data in sets.values() for row in read_rows(data, config.output.keep))
        warn_of_absent_columns(config.output.keep, rows, world)


def _check_groups(config: Config, sets: Sets) -> None:
    """Refuse a column that no record has. Reading stops at the first record that has it."""
    for column in sorted({data.group_by for data in sets.values() if data.group_by is not None}):
        if config.protocol.join is not None:
            raise ConfigError(
                f"protocol={config.protocol.name} joins all rows into one text, so "
                "data.group_by has nothing to group. Use protocol=default."
            )
        keys: list[str] = []
        for row in (
            r for data in sets.values() if data.group_by == column for r in read_rows(data)
        ):
            if group_of(row, column) != NO_GROUP:
                break
            keys = keys or list(map(str, row.fields))
        else:
            if keys:  # with no readable record at all, the run has a better message
                hint = did_you_mean(column, keys) or f" The first has {', '.join(keys[:12])}."
                raise ConfigError(f"data.group_by: no record has the column '{column}'.{hint}")


def check_training(config: Config) -> None:
    RuleSet(config.check)  # refuses a mistyped rule
    train, objective = config.train, config.objective
    references = [bool(config.reference.path), objective.reference_scores is not None]
    kind, name = load_objective(objective).reference, objective_name(objective)
    if kind is None and any(references):
        raise ConfigError(
            f"objective={name} uses no reference as it is set. Remove the reference, or choose an "
            "objective or an objective.beta that has one."
        )
    if kind == "live" and not references[0]:
        raise ConfigError(f"objective={name} needs a teacher. Name it with reference=<model>.")
    if kind == "top-k" and not references[1]:
        raise ConfigError(f"objective={name} needs a stored top-k: objective.reference_scores=.")
    if all(references):
        raise ConfigError("Give either reference= or objective.reference_scores=, not both.")
    if config.score.temperature != 1:
        raise ConfigError(
            "score.temperature is for scoring. In training, see objective.temperature."
        )
    if is_on(train.keep_best) and not (train.valid or train.valid_tasks):
        raise ConfigError("train.keep_best needs train.valid or train.valid_tasks to judge by.")
    if len(train.betas) != 2 or not all(0 <= beta < 1 for beta in train.betas):
        raise ConfigError(f"train.betas is two numbers from 0 to below 1, not {train.betas}.")
    if train.lora.dropout >= 1:
        raise ConfigError(f"train.lora.dropout must be below 1, not {train.lora.dropout}.")
    if train.lora.rank is None and train.lora != LoraConfig():
        raise ConfigError("LoRA is off until train.lora.rank is set. Add train.lora.rank=16.")
    if train.lora.rank is not None and config.model.init == "random":
        raise ConfigError(
            "LoRA would leave the weights of model.init=random as random as they start. "
            "Remove train.lora.rank to train them all."
        )
    if train.lora.rank is not None and split_adapter(config.model).adapter:
        raise ConfigError(
            "This model has an adapter already. Remove train.lora.rank to train it further."
        )


def validation_sets(config: Config, world: World) -> Sets:
    """They share the `data` keys, but for those that choose which rows to train on."""
    if not config.train.valid:
        return {}
    shared = replace(config.data, path=None, text=None, limit=None, split=None)
    try:
        sets = data_sets(replace(shared, sets=config.train.valid))
    except ConfigError as error:
        raise ConfigError(str(error).replace("data.sets", "train.valid")) from error
    for data in sets.values():
        open_source(data, world)
        pin_source(data, world)
    _check_shapes(sets.values(), world)
    with world.at_own_pace():
        _check_groups(replace(config, protocol=replace(config.protocol, join=None)), sets)
    return sets


def validation_tasks(config: Config, world: World) -> list[OpenTask]:
    """Of the `data` keys, they share only those of the chat template and of bad records."""
    if not config.train.valid_tasks:
        return []
    keys = ("template_args", "template_date", "on_error")
    shared = DataConfig(**{key: getattr(config.data, key) for key in keys})
    tasks = tasks_of(TaskConfig(config.train.valid_tasks), shared)
    for name in {task.name for task in tasks} & set(config.train.valid):
        raise ConfigError(f"'{name}' is in both train.valid and train.valid_tasks. Rename one.")
    return checked_tasks(tasks, replace(config, data=shared), world)
