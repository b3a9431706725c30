"""Rewrite what users type into overrides that Hydra takes.

`data=`, `model=` and `reference=` take a path as well as an option's name. A path is registered as
an option of its own, so that a sweep can mix both kinds, and no path meets Hydra's grammar.
So is the text of `data.text=`, which also keeps it out of folders that are named for the overrides.
The same goes for a setting with a name such as `data.sets.größe`.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Protocol, get_args, get_origin, get_type_hints

from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from seqtool.cli.brackets import inside, list_items
from seqtool.config import Config, DataConfig
from seqtool.config.fields import all_settings
from seqtool.errors import ConfigError, did_you_mean

_SECTIONS = {entry.name for entry in fields(Config)}
KEYS = [setting.key for setting in all_settings(Config())]
PATH_GROUPS = {"data": "data", "model": "model", "reference": "model"}
_TASK_TEXTS = [
    f"task.{key}" for key in ("description", "prompt", "target", "delimiter", "shot_delimiter")
]
_TEXT_GROUP = "_text"
TEXT_OVERRIDE = f"+{_TEXT_GROUP}@data"
# OmegaConf has no escape for `???`, its mark of a missing value, but a resolver may return it.
QUESTION_MARKS = "${oc.decode:\"'???'\"}"
_REGISTERED = re.compile(r"-[0-9a-f]{8}_$")  # how the option for a path ends
_SETTING_GROUP = "_setting"  # its options hold the settings whose names Hydra's grammar refuses
_PLAIN_NAME = re.compile(r"\w[\w-]*", re.ASCII)
_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


class Groups(Protocol):
    def get_group_options(self, group_name: str, results_filter: ObjectType = ...) -> list[str]: ...


def rewrite(argument: str, groups: Groups, sweeping: bool) -> str:
    spelled, equals, value = argument.partition("=")
    key = spelled.lstrip("+")
    if spelled.startswith("~") or key.startswith(("hydra.", "hydra/")):
        return argument
    if not equals:
        use = "--config-name " if argument.endswith((".yaml", ".yml")) else "+data="
        raise ConfigError(f"'{argument}' is not key=value. For a file, write {use}{argument}.")
    if key == "data.text":
        return _text_override(value)
    if key in PATH_GROUPS:
        return path_override(key, value, groups, sweeping)
    if key == "task":
        return _task_override(value, groups, sweeping)
    if key in _TASK_TEXTS:  # a shell has no easy way to type a line break
        value = value.replace("\\n", "\n")
    if re.match(r"[^.]*[@/]", key):  # a group; after a dot, these are in a name of the user's
        return argument
    if options := _options(key, value, groups):
        value = _group_choice(key, value, options, sweeping)
        return f"{key if key in _SECTIONS else spelled}={value}"
    kind = type_of(key, groups)
    if key == "task.choices":  # a list of columns, or else text
        kind = list if value.startswith("[") else str
    items = _sweep_items(value) if sweeping else [value]
    if not all(_has_plain_names(kind, key, item) for item in items):
        return _setting_override(kind, key, items)
    # The key is known to be valid, and may be new inside a mapping.
    return f"++{key}={','.join(_spelled_as(kind, key, item, sweeping) for item in items)}"


def _sweep_items(value: str) -> list[str]:
    """The value for each job. A comma in a sentence or a template separates nothing."""
    items = list_items(value)
    for item in items:
        is_collection = inside(item, "[]") is not None or _entries(item) is not None
        is_word = re.fullmatch(r"[^\s{}]+", item) is not None
        if not (is_collection or is_word or (item and _parsed(item) is not None)):
            return [value]
    return items


def _entries(text: str) -> list[tuple[str, str]] | None:
    """The names and values of `{name:value,...}`. None for any other text."""
    items = inside(text, "{}")
    if items is None or text.startswith("{{") or not all(":" in item for item in items):
        return None
    parts = (item.partition(":") for item in items)
    return [(unquoted(name.strip()), value.strip()) for name, _, value in parts]


def _has_plain_names(kind: Any, key: str, text: str) -> bool:
    """Whether Hydra's grammar takes the key, and the names in the mapping that it may be given."""
    if not all(_PLAIN_NAME.fullmatch(name) for name in key.split(".")):
        return False
    entries = None if kind is str else _entries(text)
    return all(_has_plain_names(Any, name, value) for name, value in entries or ())


def _setting_override(kind: Any, key: str, items: list[str]) -> str:
    """Register each value as an option, whose name spells out what was typed."""
    group = f"{_SETTING_GROUP}/x{os.fsencode(key).hex()}"
    names = []
    for item in items:
        content = _value(kind, key, item)
        for name in reversed(key.split(".")):
            content = {name: content}
        names.append(f"x{os.fsencode(item).hex()}")
        ConfigStore.instance().store(names[-1], content, group, package="_global_")
    return f"+{group}={','.join(names)}"


def _value(kind: Any, key: str, text: str) -> Any:
    entries = None if kind is str else _entries(text)
    if entries is None:
        return _parse(_spelled_as(kind, key, text, sweeping=False)).value()
    return {name: _value(_type_in(key, name), f"{key}.{name}", item) for name, item in entries}


def _type_in(key: str, name: str) -> Any:
    """The type of a mapping's entry. A dot in its name is a part of that name."""
    return type_of(f"{key}.{name.replace('.', '_')}")


def typed_key(override: str) -> str:
    """The key of one of `rewrite`'s overrides, which is the user's own for a registered setting."""
    key = override.partition("=")[0]
    prefix = f"+{_SETTING_GROUP}/x"
    return _from_hex(key.removeprefix(prefix)) if key.startswith(prefix) else key


def _from_hex(digits: str) -> str:
    return os.fsdecode(bytes.fromhex(digits))


def as_typed(override: str) -> str:
    """One job's override, back in the form that `rewrite` takes."""
    key, equals, value = override.removeprefix("++").partition("=")
    if key.startswith(f"+{_SETTING_GROUP}/"):
        return f"{typed_key(override)}={_from_hex(value.removeprefix('x'))}"
    if key == TEXT_OVERRIDE:
        return f"data.text={ConfigStore.instance().load(f'{_TEXT_GROUP}/{value}.yaml').node.text}"
    key = "reference" if key == "model@reference" else key
    if key == "task" and _REGISTERED.search(value):
        names = ConfigStore.instance().load(f"task/{value}.yaml").node["include"]
        value = names[0] if len(names) == 1 else f"[{','.join(names)}]"
    return key + equals + (path_of(key, value) if key in PATH_GROUPS else value)


def _text_override(text: str) -> str:
    if re.search(r"[\ud800-\udfff]", text):  # how Python hands over bytes that it cannot decode
        raise ConfigError(
            "data.text is not valid UTF-8. Put the text in a file, and set data.encoding."
        )
    name = f"text-{zlib.crc32(text.encode()):08x}_"
    content = {"text": QUESTION_MARKS if text == "???" else escaped(text)}
    ConfigStore.instance().store(name, content, _TEXT_GROUP)
    return f"{TEXT_OVERRIDE}={name}"


def with_text_last(overrides: list[str]) -> list[str]:
    """Hydra merges appended options in order, and what was typed must win over an experiment's."""
    others, appended = [], {}
    for override in overrides:
        if override.startswith((f"{TEXT_OVERRIDE}=", f"+{_SETTING_GROUP}/")):
            appended[override.partition("=")[0]] = override
        else:
            others.append(override)
    return [*others, *appended.values()]


def _task_override(value: str, groups: Groups, sweeping: bool) -> str:
    """An option stays one. A YAML file, or a list of tasks, becomes an option that includes it."""
    options = groups.get_group_options("task")
    if value.startswith("glob("):
        return f"task={value}"
    chosen = []
    for item in filled_items(value) if sweeping and not os.path.exists(value) else [value]:
        listed = [item] if os.path.exists(item) else filled_items(item.strip("[]"))
        names = [unquoted(name.strip()) for name in listed]
        if not names:
            raise ConfigError("task= needs a value: a preset, a list of them, or a YAML file.")
        if len(names) > 1 or names[0] not in options:
            include = [] if names == ["null"] else list(map(escaped, names))
            names = [register("task", ",".join(names), {"include": include})]
        chosen += names
    return f"task={','.join(chosen)}"


def _options(group: str, value: str, groups: Groups) -> list[str]:
    """Those in the group's folder, and in the subfolders that `value` names."""
    options = groups.get_group_options(group)
    for folder in re.findall(r"(?:^|[\s,\[])((?:[\w-]+/)+)", value):
        options += [folder + name for name in groups.get_group_options(f"{group}/{folder[:-1]}")]
    return options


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
        if option.removesuffix(".yaml") not in options:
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
    if kind is list or (kind is Any and inside(text, "[]") is not None):
        return _spelled_list(key, text, of_texts=kind is list and holds_texts(key))
    if kind is int and isinstance(value, float) and value.is_integer():
        return str(int(value))
    entries = None if kind is str else _entries(text)
    if entries is not None:
        spelled = []
        for name, item in entries:
            item = _spelled_as(_type_in(key, name), f"{key}.{name}", item, sweeping=False)
            spelled.append(f"{name}:{item}")
        return f"{{{','.join(spelled)}}}"
    if kind is dict or (is_dataclass(kind) and kind is not DataConfig):
        example = f"{key}.{next(iter(_hints(kind)), '<name>')}=..."
        raise ConfigError(f"{key} holds keys of its own, and cannot be {text}. Write {example}")
    if is_sweep and kind in (int, float, bool):
        raise ConfigError(f"{key} takes one value, not {text}. To sweep over a list, add -m.")
    is_text = isinstance(value, str | QuotedString) and text == text.strip()
    mistyped = kind in (str, DataConfig) and not is_text  # a set is a path, or a mapping
    return quoted(text) if override is None or is_sweep or mistyped else text


def _spelled_list(key: str, text: str, of_texts: bool) -> str:
    """The brackets of `text` may be left out."""
    items = inside(text, "[]")
    if items is None and text.startswith("[") and "]" not in text:
        raise ConfigError(f"{key}: the list {text} lacks its `]`. Put it in the shell's quotes.")
    if items is None:
        items = [item.strip() for item in list_items(text)] if text else []
    spelled = []
    for item in items:
        override = _parsed(item) if item else None
        if override is None and inside(item, "[]") is None and _entries(item) is None:
            spelled.append(quoted(item))
        elif not of_texts:
            spelled.append(_spelled_as(Any, key, item, sweeping=False))
        elif override and not override.is_sweep_override() and isinstance(override.value(), str):
            spelled.append(item)
        else:
            spelled.append(quoted(item))
    return f"[{','.join(spelled)}]"


def _parse(value: str) -> Override:
    return OverridesParser.create().parse_override(f"key={value}")


def _parsed(value: str) -> Override | None:
    try:
        return _parse(value)
    except HydraException:
        return None


def holds_texts(key: str) -> bool:
    """Whether a list's items are text, as all are but the few lists of numbers."""
    return get_args(_annotation(key, None)) not in ((int,), (float,))


def type_of(key: str, groups: Groups | None = None) -> Any:
    """The setting's type, without `| None` or item types. Any where its keys are the user's."""
    annotation = _annotation(key, groups)
    return get_origin(annotation) or annotation


def _annotation(key: str, groups: Groups | None) -> Any:
    kind: Any = Config
    names = key.split(".")
    for place, name in enumerate(names):
        in_a_set = names[:2] == ["data", "sets"] and place > 1
        hints = _hints(kind) if is_dataclass(kind) else {}
        if in_a_set and place == 2:
            kind = DataConfig
        elif name in hints:
            hint = hints[name]
            kind = get_args(hint)[0] if isinstance(hint, UnionType) else hint
        elif get_origin(kind) is dict or in_a_set:  # a set's keys are checked when it is read
            return Any
        else:
            raise ConfigError(f"There is no setting '{key}'.{_hint(key, groups)}")
    return kind


def _hint(key: str, groups: Groups | None) -> str:
    folders = groups.get_group_options("", ObjectType.GROUP) if groups else []
    if key == "experiment":
        return (
            " An experiment is a file FOLDER/experiment/NAME.yaml, "
            "chosen with --config-dir FOLDER +experiment=NAME. "
            "For a file on its own, write --config-name FILE."
        )
    known = [*KEYS, *_SECTIONS, *(name for name in folders if not name.startswith("_"))]
    same_ending = [other for other in known if other.endswith(f".{key}")]
    return f" Did you mean '{same_ending[0]}'?" if same_ending else did_you_mean(key, known)


def within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def path_override(key: str, value: str, groups: Groups, sweeping: bool) -> str:
    group = PATH_GROUPS[key]
    options = [name for name in groups.get_group_options(group) if not _REGISTERED.search(name)]
    items = filled_items(value) if sweeping and not os.path.exists(value) else [value]
    if not value or not items:
        raise ConfigError(f"{key}= needs a value: a path, or one of {', '.join(options)}.")
    names = [_option_for(key, unquoted(item), options) for item in items]
    target = "model@reference" if key == "reference" else key
    return f"{target}={','.join(names)}"


def _option_for(key: str, given: str, options: list[str]) -> str:
    if given in options:
        return given
    if given == "null":  # Hydra takes no null for a group
        return register(key, given, {})
    path = os.path.expanduser(given)
    is_word = re.fullmatch(r"[\w-]+" if key == "data" else r"[\w.-]+", path)
    if is_word and not os.path.exists(path) and (key, path) != ("data", "-"):
        if key != "data" and path.lower().endswith(".gguf"):
            raise ConfigError(f"{key}: there is no file {given}.")
        others = "file or folder" if key == "data" else "folder, and a Hub id reads owner/name"
        hint = did_you_mean(given, options) or f" The presets are {', '.join(options)}."
        raise ConfigError(f"{key}: '{given}' is no preset, nor a {others}.{hint}")
    if "," in path and not os.path.exists(path) and "{" not in path:
        sets = " For several data sets in one run, write data.sets.<name>=<path> for each."
        hint = f"To sweep over a list, add -m.{sets if key == 'data' else ''}"
        raise ConfigError(f"{key}: there is no '{given}'. {hint}")
    return register(key, path, {"path": escaped(path)})


def register(key: str, path: str, content: dict[str, Any]) -> str:
    readable = re.sub(r"[^A-Za-z0-9]+", "-", path)[-40:].strip("-")
    name = f"{readable or 'path'}-{zlib.crc32(os.fsencode(path)):08x}_"
    ConfigStore.instance().store(name, content, PATH_GROUPS.get(key, key))
    return name


def path_of(key: str, option: str) -> str:
    """What the user gave for `option`: the path if one was registered, else the name itself."""
    if not _REGISTERED.search(option):
        return option
    stored = ConfigStore.instance().load(f"{PATH_GROUPS[key]}/{option}.yaml")
    return str(stored.node.get("path", "null"))


def quoted(text: str) -> str:
    """`text` as a value that is taken literally."""
    return QuotedString(escaped(text), Quote.single).with_quotes()


def unquoted(item: str) -> str:
    wrapped = len(item) > 1 and item[0] == item[-1] and item[0] in "'\""
    return item[1:-1] if wrapped else item


def escaped(text: str) -> str:
    """`text`, escaped so that OmegaConf finds no interpolation in it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def filled_items(value: str) -> list[str]:
    return [item for item in list_items(value) if item]
