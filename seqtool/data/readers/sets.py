"""`data.sets` names several data sets, each a path or its own keys over the shared ones."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from seqtool.config import STANDARD_INPUT, Columns, Config, DataConfig, TaskConfig
from seqtool.config.fields import validate
from seqtool.data.readers.formats import format_by_name, split_name
from seqtool.data.readers.paths import HUB
from seqtool.data.readers.pipes import is_unnamed
from seqtool.errors import ConfigError, did_you_mean

Section = TypeVar("Section", DataConfig, Columns, TaskConfig, Config)

_TYPE_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a mapping",
    NoneType: "null",
}


def data_sets(data: DataConfig) -> dict[str, DataConfig]:
    """Return the run's data sets by name, each complete, with `name` set and without `sets`."""
    if data.text is not None:
        _check_typed(data)
        name = data.name or "text"
        return {name: replace(data, name=name)}
    if not data.sets:
        if not data.path:
            raise ConfigError("No data was given. Add +data=<file>, or try +data=sample.")
        name = data.name or _default_name(data.path)
        return {name: replace(data, name=name)}

    sets: dict[str, DataConfig] = {}
    for key, entry in data.sets.items():
        data_set = _data_set(data, key, entry)
        data_set.name = data_set.name or str(key)
        if data_set.name in sets:
            raise ConfigError(f"Two of data.sets are named '{data_set.name}'.")
        sets[data_set.name] = data_set
    if data.path and all(data_set.path != data.path for data_set in sets.values()):
        raise ConfigError(
            f"data.path ({data.source}) would go unread, since each of data.sets has its own. "
            "Make it one of the sets, or remove it."
        )
    return sets


def _data_set(data: DataConfig, key: str, entry: Any) -> DataConfig:
    """Lay one entry of `data.sets` over the keys that the sets share, and check the result."""
    prefix = f"data.sets.{key}"
    if isinstance(entry, str | os.PathLike):
        entry = {"path": os.fspath(entry)}
    if not isinstance(entry, Mapping):
        raise ConfigError(f"{prefix} must be a path or a mapping of data keys, not {entry!r}.")
    if "sets" in entry:
        raise ConfigError(f"{prefix} cannot have sets of its own.")
    if "cache" in entry:
        raise ConfigError(f"{prefix} cannot have a cache of its own. Set data.cache, for all sets.")
    if "text" in entry:
        raise ConfigError(
            f"{prefix} takes a path, not a text. To name its column of texts, set "
            f"{prefix}.columns.text."
        )
    shared = copy.deepcopy(replace(data, name=None, sets={}))
    data_set = overlay(shared, entry, prefix)
    validate(data_set, f"{prefix}.")
    if not data_set.path:
        raise ConfigError(f"{prefix} has no path.")
    return data_set


def _check_typed(data: DataConfig) -> None:
    """Refuse the settings that make no sense beside `data.text`."""
    if data.path or data.sets:
        other = data.source if data.path else "data.sets"
        raise ConfigError(
            f"data.text is a text to use in place of a file, and {other} is given too. Remove one "
            "of them. To name a file's column of texts, set data.columns.text."
        )
    if not data.text:
        raise ConfigError("data.text is empty. Give it a text, as in data.text='A sentence.'")
    keys = ("split_on", "encoding", "delimiter", "header", "split")
    file_settings = [key for key in keys if getattr(data, key)]
    if data.joins_words:
        file_settings.append("join_by")
    if data.format not in ("auto", "text", "harmony"):
        file_settings.append("format")
    file_settings += [f"columns.{key}" for key, name in vars(data.columns).items() if name]
    if file_settings:
        raise ConfigError(
            f"data.text is one document, taken as it is, so data.{file_settings[0]} does not "
            "apply. Remove that setting, or pipe the text to +data=-."
        )


def overlay(section: Section, entry: Mapping[Any, Any], prefix: str) -> Section:
    """Return `section` with the keys of `entry`, whose names and types are checked."""
    schema: type = type(section)
    types = _field_types(schema)
    changes: dict[str, Any] = {}
    for key, value in entry.items():
        name = f"{prefix}.{key}" if prefix else str(key)
        if key not in types:
            raise ConfigError(f"{name} is not a setting.{did_you_mean(str(key), types)}")
        current = getattr(section, key)
        if is_dataclass(types[key]):
            changes[key] = overlay(current, _as_type(value, dict, name), name)
        else:
            value = _as_type(value, types[key], name)
            changes[key] = current | value if isinstance(value, dict) else value
    return replace(section, **changes)


@cache
def _field_types(schema: type) -> dict[str, Any]:
    return get_type_hints(schema)


def _as_type(value: Any, hint: Any, name: str) -> Any:
    """Return `value` if it has the type `hint`, and otherwise raise ConfigError for `name`."""
    if hint is Any:
        return value
    options = get_args(hint) if isinstance(hint, UnionType) else (hint,)
    allowed = [get_origin(option) or option for option in options]
    if type(value) is int and int not in allowed:
        if float in allowed:
            return float(value)
        if str in allowed:  # YAML reads `config: 2020` as a number.
            return str(value)
    if type(value) not in allowed:
        wanted = " or ".join(_TYPE_NAMES.get(kind, kind.__name__) for kind in allowed)
        raise ConfigError(f"{name} must be {wanted}, not {value!r}.")
    if isinstance(value, list):
        item_hint = get_args(options[allowed.index(list)])[0]
        return [_as_type(item, item_hint, f"{name}[{index}]") for index, item in enumerate(value)]
    return value


def _default_name(spec: str) -> str:
    """Return a file's stem, a folder's or a Hub data set's name, or a pattern's fixed start."""
    if spec in STANDARD_INPUT:
        return "stdin"
    if is_unnamed(spec):
        return "pipe"
    spec = spec.removeprefix(HUB)
    if not os.path.lexists(spec):
        fixed, *pattern = re.split(r"::|[*?\[{]", spec, maxsplit=1)
        spec = fixed.rstrip("-_.") if pattern else fixed
    path = Path(os.path.abspath(spec))
    name = split_name(path)[0] if format_by_name(path) else path.name
    return name or "data"
