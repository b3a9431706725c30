"""A user's YAML file means the same as its keys would on the command line.

`model: gpt2` chooses an option, `train.lr: 1e-5` is a nested key, and a value is read as its
setting needs. These rules work on plain dicts, and hydra_adapter/ applies them as Hydra composes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib.resources import files
from typing import Any

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from seqtool.cli.globs import is_glob
from seqtool.cli.overrides import PATH_GROUPS, register, rewrite
from seqtool.cli.values import Groups, Names, Written, YamlValue, coerce, dotted, setting_type
from seqtool.config import Config
from seqtool.errors import ConfigError

DEFAULTS = asdict(Config())
# These are the sections that a group fills, with the keys by which a file makes its choice itself.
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
# These keys describe such a choice, and would be wrong for another one.
_DESCRIBING_KEYS = {
    "model": {"revision"},
    "reference": {"revision"},
    "data": {"name"},
    "task": DEFAULTS["task"].keys() - {"shots", "shot_order", "chat", "mutual_info"},
    "objective": {"args"},
}
# The keys of these sections can be combined, as FSDP is with sp2.
_COMBINING_SECTIONS = ("parallel", "logger")
_HEADER_ADVICE = "To set keys of several sections, make `# @package _global_` its first line."


@dataclass(frozen=True)
class FileKeys:
    """FileKeys tells, for each of the user's files, what became of its keys in one job's config."""

    changed: dict[str, list[str]] = field(default_factory=dict)  # They differ from the defaults.
    replaced: dict[str, list[str]] = field(default_factory=dict)  # A later option has undone them.


@contextmanager
def naming(file: str) -> Iterator[None]:
    """Put the file's name before the message of a ConfigError in the block."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from error


def group_of(section: str) -> str:
    """Return the folder that holds a section's options."""
    return PATH_GROUPS.get(section, section)


def override_key(section: str) -> str:
    """Return the key under which Hydra's defaults list has a section's option."""
    group = group_of(section)
    if group == section:
        return section
    return f"{group}@{section}"


def is_choice(key: Any, value: Any) -> bool:
    """Tell whether a file's entry chooses an option, as `model: gpt2` does."""
    return key in DECIDING_KEYS and not isinstance(value, dict)


def option_for(section: str, value: Any, groups: Groups) -> str | list[str] | None:
    """Return the option that `section=value` would choose on the command line."""
    if value is None:
        return None
    if value == MISSING:
        return str(MISSING)
    if isinstance(value, list) and section in ("task", "logger"):
        value = f"[{','.join(map(str, value))}]"
    elif isinstance(value, list) or (group_of(section) == "model" and is_glob(str(value))):
        raise ConfigError(
            f"{section} takes one value here, not {value}. To sweep, add -m, and give the values "
            "on the command line or under hydra.sweeper.params."
        )
    try:
        text = str(OmegaConf.create({"value": value}).value)  # This fills in `${oc.env:HOME}`.
    except OmegaConfBaseException as error:
        if section not in PATH_GROUPS:
            raise ConfigError(f"{section}: {str(error).splitlines()[0]}") from error
        # The path refers to other settings, and is resolved with them.
        return register(section, value, {"path": value})
    option = rewrite(f"{section}={text}", groups, sweeping=False).partition("=")[2]
    if option.startswith("["):
        return option[1:-1].split(",")
    return option


def checked(content: YamlValue, package: str) -> dict[Any, Any]:
    """Return a file's content at its place in the config, with its keys and values checked."""
    top = tuple(name for name in package.split(".") if name)
    if top and top[0] not in (*DEFAULTS, "hydra"):
        raise ConfigError(
            f"its keys would go under '{package}', which is no section. {_HEADER_ADVICE}"
        )
    placed: dict[Any, Any] = {}
    for names, written in _leaves(top, content):
        try:
            wanted = setting_type(names, in_sets_too=True)
        except ConfigError as error:
            # An option's file that names a section was most likely meant to be global.
            if top and len(names) > len(top) and names[len(top)] in DEFAULTS:
                raise ConfigError(f"{error} {_HEADER_ADVICE}") from None
            raise
        _place(placed, names, coerce(names, wanted, written))
    return placed


def _leaves(names: Names, written: Written) -> Iterator[tuple[Names, Written]]:
    """Yield each value that has no entries of its own, with the names that lead to it."""
    entries = written.entries()
    if not entries:
        if names:
            yield names, written
        return
    for name, entry in entries.items():
        # Deeper down a name may be the user's own, such as a data set's, and hold a dot.
        if isinstance(name, str) and len(names) < 2:
            yield from _leaves((*names, *name.split(".")), entry)
        else:
            yield from _leaves((*names, name), entry)


def _place(content: dict[Any, Any], names: Names, value: Any) -> None:
    set_twice = ConfigError(f"{dotted(names)} is set twice.")
    for name in names[:-1]:
        content = content.setdefault(name, {})
        if not isinstance(content, dict):
            raise set_twice
    if names[-1] in content and value != {}:
        raise set_twice
    content.setdefault(names[-1], value)


def drop_earlier_choice(content: dict[Any, Any], section: str, option: dict[str, Any]) -> list[str]:
    """Remove a file's own choice for `section`, since `option` has been chosen after it.

    Hydra merges a file over all options, so its `model.path` would silently undo `model=gpt2`. Keys
    that only refine an option, as `objective.beta` does, stay unless the file's choice goes.
    Returns the keys whose values are lost by this.
    """
    settings = content.get(section)
    if not isinstance(settings, dict):
        return []
    defaults = DEFAULTS[section]
    chosen = defaults | option
    dropped = _keys_to_drop(section, settings, option)
    lost = []
    for key in list(settings):
        if key in dropped and settings.pop(key) not in (defaults[key], chosen[key]):
            lost.append(f"{section}.{key}")
    return lost


def _keys_to_drop(section: str, settings: dict[str, Any], option: dict[str, Any]) -> set[str]:
    defaults = DEFAULTS[section]
    chosen = defaults | option
    differing = set()
    for key in DECIDING_KEYS[section]:
        if key in settings and settings[key] != chosen[key]:
            differing.add(key)
    if not differing:
        return set()
    if section in _COMBINING_SECTIONS:
        # An option that sets nothing, such as logger=none, contradicts all of the section's keys.
        if chosen == defaults:
            return differing
        return {key for key in differing if chosen[key] != defaults[key]}
    if section == "protocol" and not _is_packaged_protocol(settings.get("name")):
        return set()  # Any other name is only a label.
    return {*DECIDING_KEYS[section], *_DESCRIBING_KEYS.get(section, ()), *option}


def _is_packaged_protocol(name: object) -> bool:
    return (files("seqtool.conf") / "protocol" / f"{name}.yaml").is_file()


def settings_in(content: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested mappings under its dotted key."""
    for name, value in content.items():
        if isinstance(value, dict):
            yield from settings_in(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
