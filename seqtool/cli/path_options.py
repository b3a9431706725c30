"""`data=`, `model=` and `reference=` take a path as well as an option's name.

A path is registered as an option of its own, so that a sweep can mix both kinds, and no path has
to survive Hydra's grammar.
"""

from __future__ import annotations

import os
import re
import zlib

from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore

from seqtool.cli.quoting import escaped, list_items, unquoted
from seqtool.errors import ConfigError, did_you_mean

PATH_GROUPS = {"data": "data", "model": "model", "reference": "model"}
_REGISTERED = re.compile(r"-[0-9a-f]{8}_$")  # how the option for a path ends


def path_override(key: str, value: str, loader: ConfigLoader, sweeping: bool) -> str:
    group = PATH_GROUPS[key]
    options = [name for name in loader.get_group_options(group) if not _REGISTERED.search(name)]
    items = list_items(value) if sweeping and not os.path.exists(value) else [value]
    if not value or not items:
        raise ConfigError(f"{key}= needs a value: a path, or one of {', '.join(options)}.")
    names = [_option_for(key, unquoted(item), options) for item in items]
    target = "model@reference" if key == "reference" else key
    return f"{target}={','.join(names)}"


def _option_for(key: str, given: str, options: list[str]) -> str:
    if given in options:
        return given
    if given == "null":  # Hydra takes no null for a group
        return _register(key, given, {})
    path = os.path.expanduser(given)
    is_word = re.fullmatch(r"[\w-]+" if key == "data" else r"[\w.-]+", path)
    if is_word and not os.path.exists(path):
        others = "file or folder" if key == "data" else "folder, and a Hub id reads owner/name"
        hint = did_you_mean(given, options) or f" The presets are {', '.join(options)}."
        raise ConfigError(f"{key}: '{given}' is no preset, nor a {others}.{hint}")
    if "," in path and not os.path.exists(path) and "{" not in path:
        sets = " For several data sets in one run, write data.sets.<name>=<path> for each."
        hint = f"To sweep over a list, add -m.{sets if key == 'data' else ''}"
        raise ConfigError(f"{key}: there is no '{given}'. {hint}")
    return _register(key, path, {"path": escaped(path)})


def _register(key: str, path: str, content: dict[str, str]) -> str:
    readable = re.sub(r"[^A-Za-z0-9]+", "-", path)[-40:].strip("-")
    name = f"{readable or 'path'}-{zlib.crc32(os.fsencode(path)):08x}_"
    ConfigStore.instance().store(name, content, PATH_GROUPS[key])
    return name


def path_of(key: str, option: str) -> str:
    """What the user gave for `option`: the path if one was registered, else the name itself."""
    if not _REGISTERED.search(option):
        return option
    stored = ConfigStore.instance().load(f"{PATH_GROUPS[key]}/{option}.yaml")
    return str(stored.node.get("path", "null"))
