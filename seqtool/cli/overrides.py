"""Rewrite what users type into overrides that Hydra takes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString
from hydra.errors import HydraException

from seqtool.cli.path_options import PATH_GROUPS, path_of, path_override
from seqtool.cli.quoting import list_items, quoted
from seqtool.config import Config, DataConfig
from seqtool.errors import ConfigError, did_you_mean

_SECTIONS = {entry.name for entry in fields(Config)}


def rewrite(argument: str, loader: ConfigLoader, sweeping: bool) -> str:
    spelled, equals, value = argument.partition("=")
    key = spelled.lstrip("+")
    if spelled.startswith("~") or key.startswith(("hydra.", "hydra/")):
        return argument
    if not equals:
        raise ConfigError(f"'{argument}' is not key=value. For a file, write +data={argument}.")
    if key in PATH_GROUPS:
        return path_override(key, value, loader, sweeping)
    if "@" in key or "/" in key:
        return argument
    if options := loader.get_group_options(key):
        value = _group_choice(key, value, options, sweeping)
        return f"{key if key in _SECTIONS else spelled}={value}"
    kind = _type_of(key, loader)
    is_list = sweeping and "(" not in value and _parsed(value) is not None
    items = list_items(value) if is_list and "," in value else [value]
    # The key is known to be valid, and may be new inside a mapping.
    return f"++{key}={','.join(_spelled_as(kind, key, item, sweeping) for item in items)}"


def as_typed(override: str) -> str:
    """One job's override, back in the form that `rewrite` takes."""
    key, equals, value = override.removeprefix("++").partition("=")
    key = "reference" if key == "model@reference" else key
    return key + equals + (path_of(key, value) if key in PATH_GROUPS else value)


def _group_choice(key: str, value: str, options: list[str], sweeping: bool) -> str:
    if "(" in value:  # one of Hydra's functions, such as glob(*)
        return value
    chosen = re.findall(r"[^\s,\[\]]+", value)
    if key == "logger":
        if chosen == ["null"]:
            return "none"
        if len(chosen) > 1 and not sweeping:
            value = f"[{','.join(chosen)}]"
    elif key in _SECTIONS and ("[" in value or ("," in value and not sweeping)):
        raise ConfigError(f"{key} takes one option. To sweep, add -m and write {key}=a,b.")
    for option in chosen or ([] if "[" in value else [""]):
        if option not in options:
            hint = did_you_mean(option, options) or f" Its options are {', '.join(options)}."
            raise ConfigError(f"{key} has no option '{option}'.{hint}")
    return value


def _spelled_as(kind: Any, key: str, text: str, sweeping: bool) -> str:
    """Hydra guesses a type from the spelling, and would make 1.1 of the folder `1.10`."""
    override = _parsed(text)
    is_sweep = override is not None and override.is_sweep_override()
    if is_sweep and sweeping:
        return text
    value = text if override is None or is_sweep else override.value()
    if value is None or (text.startswith("${") and override is not None and not is_sweep):
        return text
    if kind is list and not isinstance(value, list):
        return text if text.startswith("[") else f"[{text}]"
    if kind is int and isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, dict) and kind is not str:
        return text
    if kind is dict or (is_dataclass(kind) and kind is not DataConfig):
        example = f"{key}.{next(iter(get_type_hints(kind)), '<name>')}=..."
        raise ConfigError(f"{key} holds keys of its own, and cannot be {text}. Write {example}")
    if is_sweep and kind in (int, float, bool):
        raise ConfigError(f"{key} takes one value, not {text}. To sweep over a list, add -m.")
    is_text = isinstance(value, str | QuotedString) and text == text.strip()
    mistyped = kind in (str, DataConfig) and not is_text  # a set is a path, or a mapping
    return quoted(text) if override is None or is_sweep or mistyped else text


def _parsed(value: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return None


def _type_of(key: str, loader: ConfigLoader) -> Any:
    """The setting's type, without `| None` or item types. Any where its keys are the user's."""
    kind: Any = Config
    names = key.split(".")
    for place, name in enumerate(names):
        in_a_set = names[:2] == ["data", "sets"] and place > 1
        hints = get_type_hints(kind) if is_dataclass(kind) else {}
        if in_a_set and place == 2:
            kind = DataConfig
        elif name in hints:
            hint = hints[name]
            hint = get_args(hint)[0] if isinstance(hint, UnionType) else hint
            kind = get_origin(hint) or hint
        elif kind is dict or in_a_set:  # a set's keys are checked when it is read
            return Any
        else:
            known = [*all_keys(Config()), *loader.list_groups("")]
            same_ending = [other for other in known if other.endswith(f".{key}")]
            hint = f" Did you mean '{same_ending[0]}'?" if same_ending else did_you_mean(key, known)
            raise ConfigError(f"There is no setting '{key}'.{hint}")
    return kind


def all_keys(section: Any, prefix: str = "") -> Iterator[str]:
    for entry in fields(section):
        value = getattr(section, entry.name)
        if is_dataclass(value):
            yield from all_keys(value, f"{prefix}{entry.name}.")
        else:
            yield prefix + entry.name
