"""What a user's YAML file means: the same as its keys would on the command line.

`model: gpt2` chooses an option, `train.lr: 1e-5` is a nested key, and a value is read as its
setting needs. These rules work on plain dicts, and hydra_adapter/ applies them as Hydra composes.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, is_dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from seqtool.cli.globs import is_glob
from seqtool.cli.overrides import (
    PATH_GROUPS,
    Groups,
    escaped,
    holds_texts,
    register,
    rewrite,
    type_of,
)
from seqtool.config import Config, DataConfig
from seqtool.errors import ConfigError

Names = tuple[Any, ...]  # the way to a value through nested mappings

# The sections that a group fills, with the keys by which a file makes the group's choice itself.
DECIDING_KEYS = {
    "model": ["path"],
    "reference": ["path"],
    "data": ["path", "text"],
    "task": ["include", "name"],
    "protocol": ["name"],
    "collator": ["name"],
    "chunk": ["size"],
    "precision": ["name"],
    "parallel": ["sp_degree", "shard_weights"],
    "objective": ["name", "_target_"],
    "logger": ["wandb", "tensorboard"],
}
DEFAULTS = asdict(Config())
# Keys that describe such a choice, and would be wrong for another one.
_DESCRIBING_KEYS = {
    "model": {"revision"},
    "reference": {"revision"},
    "data": {"name"},
    "task": DEFAULTS["task"].keys() - {"shots", "shot_order", "chat", "mutual_info"},
    "objective": {"args"},
}
# Their keys can be combined, as FSDP with sp2, so only one that the option contradicts gives way.
_COMBINING = ("parallel", "logger")
_HEADER_HINT = "To set keys of several sections, make `# @package _global_` its first line."


@contextmanager
def naming(file: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from error


def group_of(section: str) -> str:
    """The folder of its options."""
    return PATH_GROUPS.get(section, section)


def override_key(section: str) -> str:
    return section if group_of(section) == section else f"{group_of(section)}@{section}"


def is_choice(key: Any, value: Any) -> bool:
    return key in DECIDING_KEYS and not isinstance(value, dict)


def option_for(section: str, value: Any, groups: Groups) -> str | list[str] | None:
    """The option that `section=value` would choose on the command line."""
    if value is None or value == MISSING:
        return None if value is None else MISSING
    if isinstance(value, list) and section in ("task", "logger"):
        value = f"[{','.join(map(str, value))}]"
    elif isinstance(value, list) or (group_of(section) == "model" and is_glob(str(value))):
        raise ConfigError(
            f"{section} takes one value here, not {value}. To sweep, add -m, and give the values "
            "on the command line or under hydra.sweeper.params."
        )
    try:
        text = str(OmegaConf.create({"given": value}).given)  # which fills in `${oc.env:HOME}`
    except OmegaConfBaseException as error:
        if section not in PATH_GROUPS:
            raise ConfigError(f"{section}: {str(error).splitlines()[0]}") from error
        return register(section, value, {"path": value})  # it refers to other settings
    option = rewrite(f"{section}={text}", groups, sweeping=False).partition("=")[2]
    return option[1:-1].split(",") if option.startswith("[") else option


def checked(content: dict[Any, Any], spelled: Any, package: str) -> dict[Any, Any]:
    """A file's content, at its place in the config.

    `spelled` is the same content with each value as text, before YAML guessed its type.
    """
    top = tuple(filter(None, package.split(".")))
    if top and top[0] not in (*DEFAULTS, "hydra"):
        raise ConfigError(
            f"its keys would go under '{package}', which is no section. {_HEADER_HINT}"
        )
    placed: dict[Any, Any] = {}
    for names, value, text in _leaves(top, content, spelled):
        try:
            kind = (Any if names[1:] else dict) if names[0] == "hydra" else _kind(names)
        except ConfigError as error:
            hint = f" {_HEADER_HINT}" if top and names[len(top)] in DEFAULTS else ""
            raise ConfigError(f"{error}{hint}") from None
        _place(placed, names, _as_kind(kind, dotted(names), value, text))
    return placed


def _leaves(names: Names, value: Any, spelled: Any) -> Iterator[tuple[Names, Any, Any]]:
    if not isinstance(value, dict) or not value:
        yield from [(names, value, spelled)] if names else []
        return
    for name, inner in value.items():
        text = spelled.get(name) if isinstance(spelled, dict) else None
        # Deeper down a name may be the user's own, such as a data set's, and hold a dot.
        parts = name.split(".") if isinstance(name, str) and len(names) < 2 else [name]
        yield from _leaves((*names, *parts), inner, text)


def _kind(names: Names) -> Any:
    """A data set's own keys are those of `data`, wherever the set is."""
    in_a_set = names[:2] in (("data", "sets"), ("train", "valid")) and len(names) > 2
    start = 3 if in_a_set else 2 if names[:2] == ("task", "data") and len(names) > 2 else 0
    if not start:
        return type_of(dotted(names))
    if len(names) == start:
        return str  # its path
    try:
        return type_of(dotted(("data", *names[start:])))
    except ConfigError as error:
        raise ConfigError(str(error).replace("'data.", f"'{dotted(names[:start])}.")) from None


def _as_kind(kind: Any, key: str, value: Any, text: Any) -> Any:
    if isinstance(value, dict) or value == MISSING or (isinstance(value, str) and "${" in value):
        return value
    if (kind is dict or is_dataclass(kind)) and kind is not DataConfig:
        given = "nothing" if value is None else f"'{value}'"
        raise ConfigError(f"{key} holds keys of its own, but it is given {given}.")
    if value is None:
        return value
    if kind is str and isinstance(text, str):
        return text  # YAML would make 1.1 of the folder `1.10`, and False of the text `no`
    if kind is list and not isinstance(value, list):
        return value.split(",") if isinstance(value, str) else [value]
    if kind is list and isinstance(text, list) and holds_texts(key):
        return text  # YAML would make 7 of the column `007`
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _place(content: dict[Any, Any], names: Names, value: Any) -> None:
    for name in names[:-1]:
        content = content.setdefault(name, {})
        if not isinstance(content, dict):
            break
    if not isinstance(content, dict) or (names[-1] in content and value != {}):
        raise ConfigError(f"{dotted(names)} is set twice.")
    content.setdefault(names[-1], value)


def give_way(content: dict[Any, Any], section: str, option: dict[str, Any]) -> list[str]:
    """Remove the file's own choice for `section`, since another has been made after it.

    Hydra merges a file over all options, so its `model.path` would silently undo `model=gpt2`. Keys
    that only refine an option, as `objective.beta` does, stay unless the file's choice goes.
    Returns the keys whose values are lost by this.
    """
    own, usual = content.get(section), DEFAULTS[section]
    if not isinstance(own, dict):
        return []
    chosen = usual | option
    going = {key for key in DECIDING_KEYS[section] if key in own and own[key] != chosen[key]}
    if section in _COMBINING:
        going = {key for key in going if chosen[key] != usual[key] or chosen == usual}
    elif section == "protocol" and not _is_packaged_protocol(own.get("name")):
        going = set()  # any other name is only a label
    elif going:
        going = {*DECIDING_KEYS[section], *_DESCRIBING_KEYS.get(section, ()), *option}
    removed = {key: own.pop(key) for key in list(own) if key in going}
    return [f"{section}.{key}" for key in removed if removed[key] not in (usual[key], chosen[key])]


def _is_packaged_protocol(name: object) -> bool:
    return (files("seqtool.conf") / "protocol" / f"{name}.yaml").is_file()


def as_repeat(content: dict[Any, Any], record: Path) -> None:
    """Make the config that is stored in `record` point at its run, and not replace it.

    It may hold a sweep's folder, or the `output.overwrite` that started the run over.
    """
    run = os.path.normpath(record / os.pardir)
    output = content.get("output")
    if not isinstance(output, dict):
        output = {}
    content["output"] = output | {"dir": escaped(run), "overwrite": False}


def settings_in(content: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted key."""
    for name, value in content.items():
        if isinstance(value, dict):
            yield from settings_in(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def dotted(names: Names) -> str:
    return ".".join(map(str, names))
