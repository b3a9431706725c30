"""Rewrite what users type into overrides that Hydra takes.

`data=` and `model=` take a path as well as an option's name. A path is registered as an option of
its own, so that a sweep can mix both kinds, and no path has to survive Hydra's grammar.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from seqtool.config import Config
from seqtool.errors import ConfigError, did_you_mean

_PATH_GROUPS = {"data": "data", "model": "model", "reference": "model"}
_LIST_ITEM = re.compile(r"""(?:'[^']*'|"[^"]*"|\{[^}]*\}|\[[^\]]*\]|[^,])+""")


def rewrite(argument: str, loader: ConfigLoader, sweeping: bool) -> str:
    spelled, equals, value = argument.partition("=")
    key = spelled.lstrip("+")
    if spelled.startswith("~") or key.startswith(("hydra.", "hydra/")):
        return argument
    if not equals:
        raise ConfigError(f"'{argument}' is not key=value. For a file, write +data={argument}.")
    if key in _PATH_GROUPS:
        return _path_override(key, value, loader, sweeping)
    if "@" in key or "/" in key:
        return argument
    if options := loader.get_group_options(key):
        for option in re.split(r"\s*,\s*", value.strip("[]")) if "(" not in value else []:
            if option not in (*options, "null", ""):
                hint = did_you_mean(option, options) or f" Its options are {', '.join(options)}."
                raise ConfigError(f"{key} has no option '{option}'.{hint}")
        return f"{key}={value}" if hasattr(Config(), key) else argument
    default = _default_of(key, loader)
    if not _parses(value) or ("," in value and not sweeping and _is_text(value, default)):
        value = quoted(value)
    return f"++{key}={value}"  # the key is known to be valid, and may be new inside a mapping


def quoted(text: str) -> str:
    """`text` as a value that is taken literally."""
    return QuotedString(_escaped(text), Quote.single).with_quotes()


def _escaped(text: str) -> str:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _is_text(value: str, default: Any) -> bool:
    is_literal = value.startswith(("[", "{", "'", '"', "${"))
    return not is_literal and (default is None or isinstance(default, str))


def _parses(value: str) -> bool:
    try:
        OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return False
    return True


def _default_of(key: str, loader: ConfigLoader) -> Any:
    value: Any = Config()
    for name in key.split("."):
        if isinstance(value, dict):  # its keys are the user's to choose
            return None
        if not is_dataclass(value) or name not in [entry.name for entry in fields(value)]:
            known = [*all_keys(Config()), *loader.list_groups("")]
            same_ending = [other for other in known if other.endswith(f".{key}")]
            hint = f" Did you mean '{same_ending[0]}'?" if same_ending else did_you_mean(key, known)
            raise ConfigError(f"There is no setting '{key}'.{hint}")
        value = getattr(value, name)
    return value


def all_keys(section: Any, prefix: str = "") -> Iterator[str]:
    for entry in fields(section):
        value = getattr(section, entry.name)
        if is_dataclass(value):
            yield from all_keys(value, f"{prefix}{entry.name}.")
        else:
            yield prefix + entry.name


def _path_override(key: str, value: str, loader: ConfigLoader, sweeping: bool) -> str:
    group = _PATH_GROUPS[key]
    options = loader.get_group_options(group)
    items = _LIST_ITEM.findall(value) if sweeping and not os.path.exists(value) else [value]
    if not value or not items:
        raise ConfigError(f"{key}= needs a value: a path, or one of {', '.join(options)}.")
    names = [_option_for(key, _unquoted(item), options) for item in items]
    target = "model@reference" if key == "reference" else key
    return f"{target}={','.join(names)}"


def _unquoted(item: str) -> str:
    wrapped = len(item) > 1 and item[0] == item[-1] and item[0] in "'\""
    return item[1:-1] if wrapped else item


def _option_for(key: str, given: str, options: list[str]) -> str:
    if given in options or given == "null":
        return given
    path = os.path.expanduser(given)
    is_word = re.fullmatch(r"[\w-]+" if key == "data" else r"[\w.-]+", path)
    if is_word and not os.path.exists(path):
        others = "file or folder" if key == "data" else "folder, and a Hub id reads owner/name"
        hint = did_you_mean(given, options) or f" The presets are {', '.join(options)}."
        if "," in given:
            hint = " To sweep over a list, add -m."
        raise ConfigError(f"{key}: '{given}' is no preset, nor a {others}.{hint}")
    if "," in path and not os.path.exists(path) and "{" not in path:
        raise ConfigError(f"{key}: there is no '{given}'. To sweep over a list, add -m.")
    readable = re.sub(r"[^A-Za-z0-9]+", "-", path)[-40:].strip("-")
    name = f"{readable or 'path'}-{zlib.crc32(os.fsencode(path)):08x}_"
    ConfigStore.instance().store(name, {"path": _escaped(path)}, _PATH_GROUPS[key])
    return name
