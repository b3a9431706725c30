"""Find the settings, on the command line or in a user's YAML, that have no effect on the command.

Most get a warning and no error, since sweeps and scripts share settings between commands. Those
that show that the user expects another number than the run would give are refused.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from seqtool.cli.overrides import by_key
from seqtool.cli.stored_config import is_stored
from seqtool.cli.user_yaml import FileKeys
from seqtool.cli.values import SECTIONS, within
from seqtool.config import Config, DataConfig
from seqtool.config.fields import Command, all_settings
from seqtool.data.readers import data_sets
from seqtool.data.readers.formats import format_by_name
from seqtool.data.readers.paths import HUB
from seqtool.data.readers.pipes import is_pipe
from seqtool.errors import ConfigError, SeqtoolError
from seqtool.runs.migration import ALWAYS_STORED
from seqtool.tasks.definitions import Task, is_named, tasks_of
from seqtool.training.objective_config import load_objective, objective_name, objective_settings

_ON_A_FILE = "on a plain file or a pipe"
_WITHOUT_CHAT = "without task.chat"
_WITHOUT_SHOTS = "without task.shots"
_UNDER_SFT = "under objective=sft as it is set"
_WITHOUT_WSD = "without train.schedule=wsd"
_SHOT_KEYS = (
    "task.shot_order",
    "task.shot_data",
    "task.shot_split",
    "task.shots_by",
    "task.shot_delimiter",
    "task.spare_shot",
)


class _Idle(NamedTuple):
    """Idle keys are known to the command, but its other settings leave them without a use."""

    keys: Collection[str]  # A section's name stands for all of its keys.
    reason: str  # It ends the sentence "<key> has no effect ...".


class _Usage:
    """Usage knows which keys count for one command with one config."""

    def __init__(self, config: Config, command: Command) -> None:
        self._command = command
        self._used = []
        for setting in all_settings(config):
            if setting.declared["used_by"] & command:
                self._used.append(setting.key)
        self._idle: dict[str, str] = {}  # the reason, by key
        for keys, reason in _idle_keys(config, command):
            self._idle |= dict.fromkeys(keys, reason)
        if config.model.init == "random" and command != Command.COLLATE_CHECK:
            self._idle.pop("seed", None)  # It decides the weights.

    def sentences(self, keys: Iterable[str]) -> list[str]:
        """Return a sentence on the `keys` without effect, one for all that share a reason."""
        keys_by_reason: dict[str, list[str]] = {}
        for key in keys:
            reason = self._reason(key)
            if reason is not None:
                keys_by_reason.setdefault(reason, []).append(key)
        sentences = []
        for reason, idle_keys in keys_by_reason.items():
            listed = ", ".join(idle_keys)
            if not reason:
                sentences.append(f"{self._command} does not use {listed}.")
            else:
                verb = "has" if len(idle_keys) == 1 else "have"
                sentences.append(f"{listed} {verb} no effect {reason}.")
        return sentences

    def _reason(self, typed_key: str) -> str | None:
        """Return why a key is idle, "" if the command never uses it, and None if it counts."""
        key = typed_key.rpartition("@")[2]
        if typed_key.startswith(("hydra", "~")) or key.partition(".")[0] not in SECTIONS:
            return None  # For a group of the user's own, the keys in its file are looked at.
        if self._command == Command.SCORE_LOGPROBS and key == "logger":
            return None  # The command warns of a tracker itself.
        if key.startswith("data.sets."):  # What follows the set's name is one of `data`'s keys.
            key = ".".join(["data", *key.split(".")[3:]])
        if not any(within(key, used) or within(used, key) for used in self._used):
            return ""
        for idle_key, reason in self._idle.items():
            if within(key, idle_key):
                return reason
        return None


def unused_settings(
    arguments: Iterable[str], config: Config, command: Command, file_keys: FileKeys | None = None
) -> list[str]:
    """Return sentences on what changes nothing, among the `arguments` and in the user's files."""
    usage = _Usage(config, command)
    sentences = []
    for key in by_key(arguments):
        sentences += usage.sentences([key])
    if file_keys is None:
        return sentences
    for file, keys in file_keys.changed.items():
        if is_stored(Path(file)):
            keys = [key for key in keys if key not in ALWAYS_STORED]
        sentences += [f"{file}: {sentence}" for sentence in usage.sentences(keys)]
    for file, keys in file_keys.replaced.items():
        sentences.append(f"{file}: an option that is chosen later replaces its {', '.join(keys)}.")
    return sentences


def refuse_misleading(
    arguments: Iterable[str], config: Config, command: Command, sweeping: bool
) -> None:
    """Refuse a typed setting that waits for a switch which the user has not touched."""
    typed_keys = by_key(arguments).keys()
    advice = {}  # by the reason why a key is idle
    if not sweeping:  # The data of the other jobs may have splits.
        advice[_ON_A_FILE] = "The whole file would be read. Remove data.split to do that."
    if config.task.chat is None:
        advice[_WITHOUT_CHAT] = "Add task.chat=true, or task.chat=false to score plain text."
    if config.task.shots is None:
        advice[_WITHOUT_SHOTS] = "Add task.shots=<number>, or task.shots=0 for none."
    if command == Command.TRAIN and typed_keys.isdisjoint(["objective", "objective.name"]):
        advice[_UNDER_SFT] = "Name the objective that it is for, or add objective=sft."
    if command == Command.TRAIN and "train.schedule" not in typed_keys:
        advice[_WITHOUT_WSD] = "Add that, or remove train.decay_steps to decay over the whole run."
    for idle_keys, reason in _idle_keys(config, command):
        if reason not in advice:
            continue
        for key in typed_keys:
            if any(within(key, idle_key) for idle_key in idle_keys):
                raise ConfigError(f"{key} has no effect {reason}. {advice[reason]}")


def refuse_equal_jobs(varied: Collection[str], configs: list[Config], command: Command) -> None:
    """Refuse a sweep that varies nothing that counts: its equal numbers would seem a finding."""
    sentences = []
    for config in configs:
        try:
            sentences = unused_settings(varied, config, command)
        except SeqtoolError:  # The job reports it, and the others still run.
            return
        if len(sentences) < len(varied):
            return
    if sentences:
        raise ConfigError(f"All the jobs of this sweep would be the same. {' '.join(sentences)}")


def _idle_keys(config: Config, command: Command) -> Iterator[_Idle]:
    """Yield all idle keys. Where a key has two reasons, a warning gives the later one."""
    has_random_weights = "random" in (config.model.init, config.reference.init)
    seeds_nothing_else = Command.SCORE_LOGPROBS | Command.EVAL_TASKS | Command.EXPORT
    if not has_random_weights and command in seeds_nothing_else:
        yield _Idle(["seed"], "without model.init=random")
    if command == Command.EXPORT:
        return
    is_check = command == Command.COLLATE_CHECK
    tasks = []
    if command == Command.EVAL_TASKS or (is_check and is_named(config.task)):
        tasks = tasks_of(config.task, config.data)
    sets = _all_data(tasks, config.data)
    yield from _idle_for_tasks(tasks, config.data)

    if command == Command.EVAL_TASKS:
        yield _Idle(["reference"], "in eval-tasks. Run each model, and then `seqtool compare`")
    if not config.reference.path:
        keys = [f"reference.{name}" for name in vars(config.reference) if name != "path"]
        yield _Idle(keys, "without a reference")
    yield from _idle_for_sources(sets, config)
    if config.collator.name != "regions":
        keys = ["collator.regions", "collator.virtual_bos", "collator.batch_size"]
        yield _Idle(keys, "without collator=regions")
    if config.collator._target_ is None:
        yield _Idle(["collator.args"], "without collator._target_")
    if is_check and config.check.purpose == "eval":
        yield _Idle(["train", "objective", "seed"], "under check.purpose=eval")
    if not config.score.hidden_states:
        yield _Idle(["score.layers"], "without score.hidden_states")
    if not (config.interval.sequences or config.interval.tokens):
        keys = ["interval.iterations", "interval.max_population"]
        if command == Command.EVAL_PPL and not has_random_weights:
            keys.append("seed")
        yield _Idle(keys, "without a bootstrap")
    if not (config.logger.wandb or config.logger.tensorboard):
        keys = ["logger.name", "logger.dir", "logger.step", "logger.epoch"]
        yield _Idle(keys, "without a tracker")
    if not config.logger.wandb:
        yield _Idle(["logger.project"], "without logger=wandb")
    if command == Command.TRAIN or (is_check and not tasks):
        yield _idle_for_objective(config)
    if command == Command.TRAIN:
        yield from _idle_for_training(config)


def _all_data(tasks: list[Task], data: DataConfig) -> list[DataConfig]:
    """Return the tasks' items and shots, or without tasks the data sets."""
    if not tasks:
        return list(data_sets(data).values())
    sets = [task.data for task in tasks]
    return sets + [task.shot_data for task in tasks if task.shot_data]


def _idle_for_sources(sets: list[DataConfig], config: Config) -> Iterator[_Idle]:
    paths = [str(data.path) for data in sets]
    paths += [str(entry) for entry in config.train.valid.values()]
    if not any(HUB in path for path in paths):
        yield _Idle(["data.config", "data.revision", "data.streaming"], "without hf: data")
        if all(os.path.isfile(path) or is_pipe(path) for path in paths):
            yield _Idle(["data.split"], _ON_A_FILE)
    # None stands for a path whose name does not tell, such as a folder's.
    formats = {format_by_name(Path(path)) for path in paths} | {data.format for data in sets}
    if formats.isdisjoint(["csv", "tsv", None]):
        yield _Idle(["data.delimiter"], "without a CSV or TSV file")


def _idle_for_objective(config: Config) -> _Idle:
    used = objective_settings(config.objective, load_objective(config.objective))
    keys = {f"objective.{key}" for key in vars(config.objective)} - used.keys()
    keys -= {"objective.name", "objective.reference_scores", "objective._target_"}
    return _Idle(keys, f"under objective={objective_name(config.objective)} as it is set")


def _idle_for_training(config: Config) -> Iterator[_Idle]:
    train = config.train
    if train.steps is not None:
        yield _Idle(["train.epochs"], "beside train.steps")
    if train.tokens is not None:
        yield _Idle(["train.epochs"], "beside train.tokens")
    kept = train.keep_checkpoints
    if isinstance(kept, int) and kept <= (train.keep_resumable or 0) and not train.keep_best:
        yield _Idle(["train.keep_resumable"], f"beside train.keep_checkpoints={kept}")
    if train.schedule != "wsd":
        yield _Idle(["train.decay_steps"], _WITHOUT_WSD)
    if train.schedule == "constant":
        yield _Idle(["train.min_lr"], "under train.schedule=constant")
    if train.optimizer == "sgd":
        yield _Idle(["train.betas"], "under train.optimizer=sgd")
    if not train.valid:
        keys = ["interval", "data.group_by"]
        if not train.valid_tasks:
            keys.append("train.valid_every")
        yield _Idle(keys, "without train.valid")


def _idle_for_tasks(tasks: list[Task], data: DataConfig) -> Iterator[_Idle]:
    if not tasks:
        yield _Idle(["task"], "without a task")
        return
    record_keys = []
    for key, _, declared in all_settings(Config()):
        if key.startswith(("data.", "protocol.")) and not declared["used_by"] & Command.EVAL_TASKS:
            record_keys.append(key)
    other_keys = ["protocol", "train", "objective", "seed", "check.purpose"]
    yield _Idle([*record_keys, *other_keys], "on a task")

    # A typed default cannot be told from no value at all, so it does not replace the task's own.
    for task in tasks:
        for key in task.rules.data:
            if key != "path" and getattr(data, key) == getattr(DataConfig(), key):
                reason = f"at its default, as the task has its own. Set task.data.{key}"
                yield _Idle([f"data.{key}"], reason)
    if all(task.sources(task.data) == [task.data] for task in tasks):
        yield _Idle(["task.configs"], "without hf: data, or beside data.config")
    if all(task.rules.choices is None for task in tasks):
        yield _Idle(["task.answer_is"], "without task.choices")
    if all(task.rules.shot_order == "fixed" for task in tasks):
        yield _Idle(["task.spare_shot"], "without task.shot_order=fresh")
    if not any(task.rules.shots for task in tasks):
        yield _Idle(_SHOT_KEYS, _WITHOUT_SHOTS)
    elif not any(task.shot_data and task.shot_data.split for task in tasks):
        yield _Idle(["task.shot_split"], "unless the items come from another split, by data.split")
    if all(task.rules.chat for task in tasks):
        yield _Idle(["task.delimiter", "task.shot_delimiter"], "beside task.chat")
    if not any(task.rules.chat for task in tasks):
        keys = ["data.template_args", "data.template_date", "model.chat_template"]
        yield _Idle(keys, _WITHOUT_CHAT)
    if all(task.rules.target and not task.rules.mutual_info for task in tasks):
        yield _Idle(["task.mutual_info"], "on a task with a target")
