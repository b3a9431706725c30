"""Find a run's tasks: presets and YAML files, with the user's `task` and `data` keys on top."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import yaml

from seqtool.config import STANDARD_INPUT, DataConfig, TaskConfig, with_samples
from seqtool.config.fields import validate
from seqtool.data.readers.paths import HUB
from seqtool.data.readers.sets import data_sets, overlay
from seqtool.errors import ConfigError, did_you_mean

Section = TypeVar("Section", TaskConfig, DataConfig)

_PRESETS = Path(str(files("seqtool.conf") / "task"))
_MOST_NESTED = 16
_OF_A_FILE = ("format", "encoding", "delimiter", "revision")
_OF_THE_HUB = ("config", "split")
_NAMES_ITS_COLUMNS = re.compile(r"\.(jsonl?|parquet|arrow)(\.\w+)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Task:
    """A task is one benchmark, with every default filled in."""

    name: str
    rules: TaskConfig
    data: DataConfig
    shot_data: DataConfig | None  # None: shots come from the items' own data

    def sources(self, data: DataConfig) -> list[DataConfig]:
        """Return `data`, or each of the Hub configs that together make it up."""
        if data.config or not self.rules.configs or not str(data.path).startswith(HUB):
            return [data]
        return [replace(data, config=config) for config in self.rules.configs]


def is_named(task: TaskConfig) -> bool:
    """Tell whether the settings ask for a task at all."""
    if task.include:
        return True
    return task.prompt is not None or task.choices is not None or task.target is not None


def tasks_of(task: TaskConfig, data: DataConfig) -> list[Task]:
    """List the tasks to run. A path in `data` replaces the source of a lone task.

    With several tasks, each of `data.sets` replaces the source of the task of that name.
    """
    if not is_named(task):
        raise ConfigError(
            f"No task was given. Add task=<YAML file>, or one of {', '.join(presets())}. For a "
            "file of your own, add +data=<file> with task.prompt, task.choices and task.answer."
        )
    if data.text is not None:
        raise ConfigError(
            "A task needs records with choices, and data.text is one plain text. Remove it."
        )
    tasks = _with_data(list(_expanded(task, 0)), data)
    names: set[str] = set()
    for complete in tasks:
        if complete.name in names:
            raise ConfigError(
                f"Two tasks are named '{complete.name}'. Give each a name in its YAML."
            )
        names.add(complete.name)
    return tasks


def _with_data(definitions: list[TaskConfig], data: DataConfig) -> list[Task]:
    """Complete each definition with the user's `data`, or with its own one of `data.sets`."""
    if len(definitions) > 1 and data.path and not data.sets:
        raise ConfigError(
            f"+data= replaces the source of one task, and there are {len(definitions)}. Give each "
            f"its own, as in data.sets.{definitions[0].name}={data.path}."
        )
    sets = data_sets(data) if data.sets else {}
    if len(definitions) == 1 and sets:  # The one task runs on each set, under that set's name.
        (rules,) = definitions
        return [_complete(replace(rules, name=name), source) for name, source in sets.items()]
    names = [str(rules.name) for rules in definitions]
    unknown = sets.keys() - names
    if unknown:
        name = next(iter(unknown))
        raise ConfigError(f"data.sets.{name} is not the name of a task.{did_you_mean(name, names)}")
    shared = replace(data, sets={}, path=None if sets else data.path)
    return [_complete(rules, sets.get(str(rules.name), shared)) for rules in definitions]


def presets() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def _expanded(task: TaskConfig, depth: int) -> Iterator[TaskConfig]:
    """Yield each task that `task` includes, with the keys of `task` overriding that one's."""
    if depth > _MOST_NESTED:
        raise ConfigError(f"The task {task.include[0]} includes itself.")
    if not task.include:
        yield task
    for name in task.include:
        if name in presets():
            path = _PRESETS / f"{name}.yaml"
        else:
            path = Path(name).expanduser()
        included = list(_expanded(_read(path), depth + 1))
        for base in included:
            if base.name is None:
                base = replace(base, name=path.stem)
            data = _sourced(base.data, task.data)
            overridden = replace(base, **_changed(task))
            yield replace(overridden, include=[], data=data)


class _RepeatedKey(Exception):
    """A YAML mapping has the same key twice."""


class _TaskLoader(yaml.SafeLoader):  # type: ignore[misc]
    """This loader refuses a repeated key, of which PyYAML would silently keep the last value."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        mapping = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in mapping.value:
            name = str(key.value)
            line = key.start_mark.line + 1
            if name in lines:
                raise _RepeatedKey(
                    f"line {line}: '{name}' is set twice, first in line {lines[name]}. Remove one."
                )
            lines[name] = line
        return mapping


def _read(path: Path) -> TaskConfig:
    """Read a task's YAML file. Relative paths in it start from the file's folder."""
    if not path.is_file():
        hint = did_you_mean(str(path), presets()) or f" The presets are {', '.join(presets())}."
        raise ConfigError(f"task: '{path}' is neither a preset nor a YAML file.{hint}")
    try:
        keys = yaml.load(path.read_bytes(), _TaskLoader)
    except _RepeatedKey as error:
        raise ConfigError(f"{path}, {error}") from None
    except (yaml.YAMLError, RecursionError) as error:
        hint = '\nPut a template in quotes, as in "{{ question }}".'
        raise ConfigError(f"{path} is not valid YAML: {error}{hint}") from None
    if not isinstance(keys, dict):
        raise ConfigError(f"{path} must hold keys, such as prompt, choices and answer.")
    if isinstance(keys.get("include"), str):
        keys["include"] = [keys["include"]]
    if isinstance(keys.get("data"), str):
        keys["data"] = {"path": keys["data"]}
    task = overlay(TaskConfig(), with_samples(keys), f"{path}: task")
    validate(task, f"{path}: task.")

    if isinstance(task.data.get("path"), str):
        task.data["path"] = _beside(path, task.data["path"])
    if task.shot_data:
        task.shot_data = _beside(path, task.shot_data)
    included = []
    for name in task.include:
        if name not in presets():
            name = _beside(path, name)
        included.append(name)
    task.include = included
    return task


def _beside(yaml_file: Path, name: str) -> str:
    """Make a local path that a task's file names start from that file's folder."""
    if name.startswith(HUB) or name in STANDARD_INPUT:
        return name
    return str(yaml_file.parent / os.path.expanduser(name))


def _changed(section: Section) -> dict[str, Any]:
    """Return the keys that are not at their defaults."""
    defaults = type(section)()
    changed = {}
    for field in fields(section):
        value = getattr(section, field.name)
        if value != getattr(defaults, field.name):
            changed[field.name] = value
    return changed


def _sourced(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Apply `overrides` to `base`. A new path drops the keys that described the old source."""
    dropped: list[str] = []
    if overrides.get("path"):
        path = str(overrides["path"])
        dropped += _OF_A_FILE
        if not path.startswith(HUB):
            dropped += _OF_THE_HUB
        # Tables of one benchmark share a layout, and the other formats name their own columns.
        if path.startswith(HUB) or _NAMES_ITS_COLUMNS.search(path):
            dropped.append("header")
    return {key: value for key, value in base.items() if key not in dropped} | overrides


def _complete(rules: TaskConfig, user_data: DataConfig) -> Task:
    """Put the user's `data` keys on a task's own, check the task, and fill in its defaults."""
    changed = {key: asdict(user_data)[key] for key in _changed(user_data)}
    data = overlay(DataConfig(), _sourced(rules.data, changed), "task.data")
    validate(data, "task.data.")
    if not data.path or data.sets:
        raise ConfigError(f"The task {rules.name or 'given'} needs its data. Add +data=<file>.")
    name = data.name or rules.name or next(iter(data_sets(data)))
    if rules.prompt is None or (rules.choices is None and rules.target is None):
        raise ConfigError(f"The task {name} needs task.prompt and task.choices, or a task.target.")
    if (rules.choices is None) != (rules.answer is None):
        raise ConfigError(f"The task {name} needs task.choices and task.answer together.")
    delimiter = " " if rules.delimiter is None else rules.delimiter
    if rules.shot_delimiter is None:
        shot_delimiter = delimiter
    else:
        shot_delimiter = rules.shot_delimiter
    rules = replace(
        rules,
        delimiter=delimiter,
        shots=rules.shots or 0,
        shot_order=rules.shot_order or "fixed",
        shot_delimiter=shot_delimiter,
        chat=bool(rules.chat),
        # If all choices share one target, mutual information would subtract the same from each.
        mutual_info=bool(rules.mutual_info) and rules.target is None,
    )
    data = replace(data, name=name)
    return Task(name, rules, data, _shot_data(rules, data))


def _shot_data(rules: TaskConfig, data: DataConfig) -> DataConfig | None:
    """Find the source of the shots. Returns None if it is the items' own data."""
    if not rules.shots:
        return None
    if rules.shot_data:
        keys = _sourced(_changed(replace(data, limit=None)), {"path": rules.shot_data})
        is_saved = Path(rules.shot_data, "dataset_dict.json").exists()
        split = None
        if is_saved or rules.shot_data.startswith(HUB):
            split = rules.shot_split
        other = replace(DataConfig(**keys), split=split, encoding=data.encoding)
    elif rules.shot_split and data.split and not os.path.isfile(str(data.path)):
        other = replace(data, limit=None, split=rules.shot_split)
    else:
        return None
    same_path = os.path.realpath(other.source) == os.path.realpath(data.source)
    if same_path and (other.config, other.split) == (data.config, data.split):
        return None
    return other
