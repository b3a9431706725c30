"""`data.sets`: several data sets, each a path or its own keys over the shared ones."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from seqtool.config import STANDARD_INPUT, Columns, DataConfig, TaskConfig
from seqtool.config.fields import validate
from seqtool.data.readers.formats import format_by_name, split_name
from seqtool.data.readers.paths import HUB
from seqtool.data.readers.pipes import is_unnamed
from seqtool.errors import ConfigError, did_you_mean

Section = TypeVar("Section", DataConfig, Columns, TaskConfig)

_TYPE_NAMES = {
    str: "text",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "a mapping",
    NoneType: "null",
}


def data_sets(data: DataConfig) -> dict[str, DataConfig]:
    """The run's data sets by name, each complete, with `name` set and no `sets` of its own."""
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
        prefix = f"data.sets.{key}"
        if isinstance(entry, str | os.PathLike):
            entry = {"path": os.fspath(entry)}
        if not isinstance(entry, Mapping):
            raise ConfigError(f"{prefix} must be a path or a mapping of data keys, not {entry!r}.")
        if "sets" in entry:
            raise ConfigError(f"{prefix} cannot have sets of its own.")
        if "text" in entry:
            raise ConfigError(
                f"{prefix} takes a path, not a text. To name its column of texts, set "
                f"{prefix}.columns.text."
            )
        shared = copy.deepcopy(replace(data, name=None, sets={}))
        each = overlay(shared, entry, prefix)
        validate(each, f"{prefix}.")
        if not each.path:
            raise ConfigError(f"{prefix} has no path.")
        each.name = each.name or str(key)
        if each.name in sets:
            raise ConfigError(f"Two of data.sets are named '{each.name}'.")
        sets[each.name] = each
    if data.path and all(each.path != data.path for each in sets.values()):
        raise ConfigError(
            f"data.path ({data.source}) would go unread, since each of data.sets has its own. "
            "Make it one of the sets, or remove it."
        )
    return sets


def _check_typed(data: DataConfig) -> None:
    if data.path or data.sets:
        other = data.source if data.path else "data.sets"
        raise ConfigError(
            f"data.text is a text to use in place of a file, and {other} is given too. Remove one "
            "of them. To name a file's column of texts, set data.columns.text."
        )
    if not data.text:
        raise ConfigError("data.text is empty. Give it a text, as in data.text='A sentence.'")
    keys = ("split_on", "encoding", "delimiter", "header", "split")
    of_a_file = {key: getattr(data, key) for key in keys}
    of_a_file["format"] = None if data.format in ("auto", "text", "harmony") else data.format
    of_a_file |= {f"columns.{key}": name for key, name in vars(data.columns).items()}
    for key in (key for key, value in of_a_file.items() if value):
        raise ConfigError(
            f"data.text is one document, taken as it is, so data.{key} does not apply. "
            "Remove that setting, or pipe the text to +data=-."
        )


def overlay(section: Section, entry: Mapping[Any, Any], prefix: str) -> Section:
    """`section` with the keys of `entry`, whose names and types are checked."""
    types = get_type_hints(type(section))
    changes: dict[str, Any] = {}
    for key, value in entry.items():
        name = f"{prefix}.{key}"
        if key not in types:
            raise ConfigError(f"{name} is not a setting.{did_you_mean(str(key), types)}")
        current = getattr(section, key)
        if is_dataclass(types[key]):
            changes[key] = overlay(current, _as_type(value, dict, name), name)
        else:
            value = _as_type(value, types[key], name)
            changes[key] = current | value if isinstance(value, dict) else value
    return replace(section, **changes)


def _as_type(value: Any, hint: Any, name: str) -> Any:
    if hint is Any:
        return value
    options = get_args(hint) if isinstance(hint, UnionType) else (hint,)
    allowed = [get_origin(option) or option for option in options]
    if type(value) is int and str in allowed:  # YAML reads `config: 2020` as a number
        return str(value)
    if type(value) not in allowed:
        wanted = " or ".join(_TYPE_NAMES.get(kind, kind.__name__) for kind in allowed)
        raise ConfigError(f"{name} must be {wanted}, not {value!r}.")
    if isinstance(value, list):
        item = get_args(options[allowed.index(list)])[0]
        return [_as_type(each, item, f"{name}[{at}]") for at, each in enumerate(value)]
    return value


def _default_name(spec: str) -> str:
    """A file's stem, a folder's or a Hub data set's name, or the fixed start of a pattern."""
    if spec in STANDARD_INPUT or is_unnamed(spec):
        return "stdin" if spec in STANDARD_INPUT else "pipe"
    spec = spec.removeprefix(HUB)
    if not os.path.lexists(spec):
        fixed, *pattern = re.split(r"::|[*?\[{]", spec, maxsplit=1)
        spec = fixed.rstrip("-_.") if pattern else fixed
    path = Path(os.path.abspath(spec))
    return (split_name(path)[0] if format_by_name(path) else path.name) or "data"
