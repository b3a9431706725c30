"""Find the settings, on the command line or in a user's YAML, that have no effect on the command.

Most get a warning and no error, since sweeps and scripts share settings between commands. Those
that show that the user expects another number than the run would give are refused.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from seqtool.cli.hydra_adapter import replaced_in_files, set_in_files
from seqtool.cli.overrides import within
from seqtool.cli.stored_config import is_stored
from seqtool.config import Config, DataConfig
from seqtool.config.fields import Command, all_settings
from seqtool.data.readers import data_sets
from seqtool.data.readers.formats import format_by_name
from seqtool.data.readers.paths import HUB
from seqtool.data.readers.pipes import is_pipe
from seqtool.errors import ConfigError, SeqtoolError
from seqtool.tasks.definitions import Task, is_named, tasks_of
from seqtool.training.objective_config import load_objective, objective_name, objective_settings

_ON_A_FILE = "on a plain file or a pipe"
_WITHOUT_CHAT = "without task.chat"
_WITHOUT_SHOTS = "without task.shots"
# Earlier releases stored a value for these in every run's config, whether or not it was given.
_ALWAYS_STORED = ("objective.beta", "train.save_every", "train.keep_checkpoints")


def unused_settings(
    overrides: Iterable[str], config: Config, command: Command, in_files: bool = True
) -> Iterator[str]:
    """Sentences on what changes nothing: among the typed `overrides`, and in the job's files."""
    used = [key for key, _, declared in all_settings(config) if declared["used_by"] & command]
    idle = {key: why for keys, why in _idle(config, command) for key in keys.split()}
    if config.model.init == "random" and command != Command.COLLATE_CHECK:
        idle.pop("seed", None)  # it decides the weights

    def sentence(typed: str) -> str | None:
        """It has `{}` in place of the key."""
        key = typed.rpartition("@")[2]
        if typed.startswith(("hydra", "~")) or key.partition(".")[0] not in vars(config):
            return None  # a group of the user's own, whose file is looked at below
        if (command, key) == (Command.SCORE_LOGPROBS, "logger"):
            return None  # the command warns of a tracker itself
        if key.startswith("data.sets."):  # the rest is one of `data`'s own keys
            key = ".".join(["data", *key.split(".")[3:]])
        if not any(within(key, each) or within(each, key) for each in used):
            return f"{command} does not use {{}}."
        why = next((idle[each] for each in idle if within(key, each)), None)
        return why and f"{{}} has no effect {why}."

    for typed in dict.fromkeys(override.partition("=")[0].lstrip("+") for override in overrides):
        if found := sentence(typed):
            yield found.replace("{}", typed, 1)
    if not in_files:
        return
    for file, keys in set_in_files().items():
        alike: dict[str, list[str]] = {}
        for key in keys:
            if key in _ALWAYS_STORED and is_stored(Path(file)):
                continue
            if found := sentence(key):
                alike.setdefault(found, []).append(key)
        for found, named in alike.items():
            found = found.replace("{} has", "{} have") if len(named) > 1 else found
            yield f"{file}: {found.replace('{}', ', '.join(named), 1)}"
    for file, keys in replaced_in_files().items():
        yield f"{file}: an option that is chosen later replaces its {', '.join(keys)}."


def refuse_misleading(
    overrides: Iterable[str], config: Config, command: Command, sweeping: bool
) -> None:
    """Refuse a typed setting that waits for a switch which the user has not touched."""
    typed = [override.partition("=")[0].lstrip("+") for override in overrides]
    advice = {}
    if not sweeping:  # the data of the other jobs may have splits
        advice[_ON_A_FILE] = "The whole file would be read. Remove data.split to do that."
    if config.task.chat is None:
        advice[_WITHOUT_CHAT] = "Add task.chat=true, or task.chat=false to score plain text."
    if config.task.shots is None:
        advice[_WITHOUT_SHOTS] = "Add task.shots=<number>, or task.shots=0 for none."
    if command == Command.TRAIN and not {"objective", "objective.name"} & set(typed):
        advice["under objective=sft as it is set"] = (
            "Name the objective that it is for, or add objective=sft."
        )
    for keys, why in _idle(config, command):
        for key in typed:
            if why in advice and any(within(key, idle) for idle in keys.split()):
                raise ConfigError(f"{key} has no effect {why}. {advice[why]}")


def refuse_equal_jobs(varied: Collection[str], configs: list[Config], command: Command) -> None:
    """Refuse a sweep that varies nothing that counts: its equal numbers would seem a finding."""
    reasons = []
    for config in configs:
        try:
            sentences = list(unused_settings(varied, config, command, in_files=False))
        except SeqtoolError:  # the job reports it, and the others still run
            return
        if len(sentences) < len(varied):
            return
        reasons = sentences
    if reasons:
        raise ConfigError(f"All the jobs of this sweep would be the same. {' '.join(reasons)}")


def _idle(config: Config, command: Command) -> Iterator[tuple[str, str]]:
    """Keys that the command knows, but that its other settings leave without a use; and why."""
    train, logger = config.train, config.logger
    is_seeded = "random" in (config.model.init, config.reference.init)
    if not is_seeded and command in Command.SCORE_LOGPROBS | Command.EVAL_TASKS | Command.EXPORT:
        yield "seed", "without model.init=random"
    if command == Command.EXPORT:
        return
    has_task = command == Command.EVAL_TASKS or (
        command == Command.COLLATE_CHECK and is_named(config.task)
    )
    tasks = tasks_of(config.task, config.data) if has_task else []
    sets = [data for task in tasks for data in (task.data, task.shot_data) if data]
    sets = sets or list(data_sets(config.data).values())
    yield from _idle_in_tasks(tasks, config.data)
    paths = [str(data.path) for data in sets] + [str(entry) for entry in train.valid.values()]
    on_hub = any(HUB in path for path in paths)
    formats = {format_by_name(Path(path)) for path in paths} | {data.format for data in sets}
    if command == Command.EVAL_TASKS:
        yield "reference", "in eval-tasks. Run each model, and then `seqtool compare`"
    if not config.reference.path:
        own = [f"reference.{name}" for name in vars(config.reference) if name != "path"]
        yield " ".join(own), "without a reference"
    if not on_hub:
        yield "data.config data.revision data.streaming", "without hf: data"
    if not on_hub and all(os.path.isfile(path) or is_pipe(path) for path in paths):
        yield "data.split", _ON_A_FILE
    if not formats & {"csv", "tsv", None}:
        yield "data.delimiter", "without a CSV or TSV file"
    if config.collator.name != "regions":
        yield (
            "collator.regions collator.virtual_bos collator.batch_size",
            "without collator=regions",
        )
    if command == Command.COLLATE_CHECK and config.check.purpose == "eval":
        yield "train objective seed", "under check.purpose=eval"
    if not config.score.hidden_states:
        yield "score.layers", "without score.hidden_states"
    if not (config.interval.sequences or config.interval.tokens):
        seed = " seed" * (command == Command.EVAL_PPL and not is_seeded)
        yield f"interval.iterations interval.max_population{seed}", "without a bootstrap"
    if not (logger.wandb or logger.tensorboard):
        yield "logger.name logger.dir logger.step logger.epoch", "without a tracker"
    if not logger.wandb:
        yield "logger.project", "without logger=wandb"
    if command == Command.TRAIN or (command == Command.COLLATE_CHECK and not has_task):
        used = objective_settings(config.objective, load_objective(config.objective))
        others = {f"objective.{key}" for key in vars(config.objective)} - used.keys()
        others -= {"objective.name", "objective.reference_scores", "objective._target_"}
        yield " ".join(others), f"under objective={objective_name(config.objective)} as it is set"
    if command != Command.TRAIN:
        return
    if train.steps is not None:
        yield "train.epochs", "beside train.steps"
    keep = train.keep_checkpoints
    if isinstance(keep, int) and keep <= (train.keep_resumable or 0) and not train.keep_best:
        yield "train.keep_resumable", f"beside train.keep_checkpoints={keep}"
    if train.optimizer == "sgd":
        yield "train.betas", "under train.optimizer=sgd"
    if not train.valid:
        every = "" if train.valid_tasks else " train.valid_every"
        yield f"interval data.group_by{every}", "without train.valid"


def _idle_in_tasks(tasks: list[Task], given: DataConfig) -> Iterator[tuple[str, str]]:
    if not tasks:
        yield "task", "without a task"
        return
    of_records = [
        key
        for key, _, declared in all_settings(Config())
        if key.startswith(("data.", "protocol.")) and not declared["used_by"] & Command.EVAL_TASKS
    ]
    yield " ".join([*of_records, "protocol train objective seed check.purpose"]), "on a task"
    rules, usual = [task.rules for task in tasks], DataConfig()
    for key in {key for each in rules for key in each.data} - {"path"}:
        if getattr(given, key) == getattr(usual, key):
            yield f"data.{key}", f"at its default, as the task has its own. Set task.data.{key}"
    if all(task.sources(task.data) == [task.data] for task in tasks):
        yield "task.configs", "without hf: data, or beside data.config"
    if all(each.choices is None for each in rules):
        yield "task.answer_is", "without task.choices"
    if all(each.shot_order == "fixed" for each in rules):
        yield "task.spare_shot", "without task.shot_order=fresh"
    if not any(each.shots for each in rules):
        keys = "shot_order shot_data shot_split shots_by shot_delimiter spare_shot"
        yield " ".join(f"task.{key}" for key in keys.split()), _WITHOUT_SHOTS
    elif not any(task.shot_data and task.shot_data.split for task in tasks):
        yield "task.shot_split", "unless the items come from another split, by data.split"
    if all(each.chat for each in rules):
        yield "task.delimiter task.shot_delimiter", "beside task.chat"
    if not any(each.chat for each in rules):
        yield "data.template_args data.template_date model.chat_template", _WITHOUT_CHAT
    if not any(each.mutual_info for each in rules) and all(each.target for each in rules):
        yield "task.mutual_info", "on a task with a target"
