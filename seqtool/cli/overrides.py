"""Rewrite what users type into overrides that Hydra takes, and back.

`data=`, `model=` and `reference=` take a path as well as an option's name. A path is registered as
an option of its own, so that a sweep can mix both kinds, and no path meets Hydra's grammar.
So is the text of `data.text=`, which also keeps it out of folders that are named for the overrides.
The same goes for a setting with a name such as `data.sets.größe`.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterable
from typing import Any

from hydra.core.config_store import ConfigStore

from seqtool.cli import grammar
from seqtool.cli.grammar import escaped, filled_items, unquoted
from seqtool.cli.values import SECTIONS, Groups, TypedValue, coerce, setting_type
from seqtool.errors import ConfigError, did_you_mean

PATH_GROUPS = {"data": "data", "model": "model", "reference": "model"}  # by their sections
TEXT_GROUP = "_text"
TEXT_OVERRIDE = f"+{TEXT_GROUP}@data"
# OmegaConf has no escape for `???`, its mark of a missing value, but a resolver may return it.
QUESTION_MARKS = "${oc.decode:\"'???'\"}"

_SETTING_GROUP = "_setting"  # Its options hold the settings whose names Hydra's grammar refuses.
_SETTING_PREFIX = f"+{_SETTING_GROUP}/x"
_REGISTERED = re.compile(r"-[0-9a-f]{8}_$")  # how the option for a path ends
_TASK_TEXTS = (
    "task.description",
    "task.prompt",
    "task.target",
    "task.delimiter",
    "task.shot_delimiter",
)


def rewrite(argument: str, groups: Groups, sweeping: bool) -> str:
    """Return the override for one `key=value` argument."""
    typed, equals, value = argument.partition("=")
    key = typed.lstrip("+")
    if typed.startswith("~") or key.startswith(("hydra.", "hydra/")):
        return argument
    if not equals:
        usage = "--config-name " if argument.endswith((".yaml", ".yml")) else "+data="
        raise ConfigError(f"'{argument}' is not key=value. For a file, write {usage}{argument}.")
    if key == "data.text":
        return _text_override(value)
    if key in PATH_GROUPS:
        return _path_override(key, value, groups, sweeping)
    if key == "task":
        return _task_override(value, groups, sweeping)
    # These mark a group, unless they come after a dot, and so are in a name of the user's.
    if re.match(r"[^.]*[@/]", key):
        return argument
    options = _options_of(key, value, groups)
    if not options:
        return _setting_override(key, value, groups, sweeping)
    choice = _checked_choice(key, value, options, sweeping)
    if key in SECTIONS:  # The defaults list has these groups already, so Hydra would refuse a `+`.
        return f"{key}={choice}"
    return f"{typed}={choice}"


def with_text_last(overrides: list[str]) -> list[str]:
    """Move typed texts and settings that are options to the end, and keep the last of each.

    Hydra merges appended options in order, and what was typed must win over an experiment's.
    """
    others = []
    appended = {}
    for override in overrides:
        if override.startswith((f"{TEXT_OVERRIDE}=", _SETTING_PREFIX)):
            appended[override.partition("=")[0]] = override
        else:
            others.append(override)
    return [*others, *appended.values()]


def as_typed(override: str) -> str:
    """Return one job's override in the form that `rewrite` takes."""
    key, equals, value = override.removeprefix("++").partition("=")
    if key.startswith(_SETTING_PREFIX):
        return f"{typed_key(override)}={_from_hex(value.removeprefix('x'))}"
    if key == TEXT_OVERRIDE:
        return f"data.text={_registered(TEXT_GROUP, value).text}"
    if key == "model@reference":
        key = "reference"
    if key == "task" and _REGISTERED.search(value):
        names = _registered("task", value)["include"]
        value = names[0] if len(names) == 1 else f"[{','.join(names)}]"
    elif key in PATH_GROUPS and _REGISTERED.search(value):
        value = str(_registered(PATH_GROUPS[key], value).get("path", "null"))
    return key + equals + value


def typed_key(override: str) -> str:
    """Return the key of one of `rewrite`'s overrides. A registered setting's is the user's own."""
    key = override.partition("=")[0]
    if key.startswith(_SETTING_PREFIX):
        return _from_hex(key.removeprefix(_SETTING_PREFIX))
    return key


def by_key(arguments: Iterable[str]) -> dict[str, str]:
    """Return the values of typed arguments by their keys, without any `+` or quotes."""
    values = {}
    for argument in arguments:
        key, _, value = argument.partition("=")
        values[key.lstrip("+")] = unquoted(value)
    return values


def register(section: str, path: str, content: dict[str, Any]) -> str:
    """Make `content` an option for `section`, and return its name, which is made from `path`."""
    readable = re.sub(r"[^A-Za-z0-9]+", "-", path)[-40:].strip("-")
    name = f"{readable or 'path'}-{zlib.crc32(os.fsencode(path)):08x}_"
    ConfigStore.instance().store(name, content, PATH_GROUPS.get(section, section))
    return name


def _registered(group: str, option: str) -> Any:
    return ConfigStore.instance().load(f"{group}/{option}.yaml").node


def setting_value(key: str, text: str) -> Any:
    """Return the value that `key=text` gives one setting, in OmegaConf's notation."""
    names = tuple(key.split("."))
    wanted = setting_type(names)
    if key == "task.choices":  # It is a list of columns, or else a text.
        wanted = list[str] if text.startswith("[") else str
    return coerce(names, wanted, TypedValue(_with_line_breaks(key, text)))


def _with_line_breaks(key: str, text: str) -> str:
    """Spell out the line breaks in a task's text, as a shell has no easy way to type one."""
    if key in _TASK_TEXTS:
        return text.replace("\\n", "\n")
    return text


def _setting_override(key: str, value: str, groups: Groups, sweeping: bool) -> str:
    """Return the override for one setting, with a value for each job if `sweeping`."""
    setting_type(tuple(key.split(".")), groups)  # This refuses an unknown key.
    # A line break shows that a value is one text, whose commas separate no jobs.
    value = _with_line_breaks(key, value)
    texts = _values_of_jobs(value) if sweeping else [value]
    if not grammar.is_plain_key(key):
        return _register_setting(key, texts)
    spellings = []
    for text in texts:
        if sweeping and grammar.is_sweep(text):  # It is one of Hydra's functions, such as range(3).
            spellings.append(text)
            continue
        coerced = setting_value(key, text)
        if not grammar.has_plain_names(coerced):
            return _register_setting(key, texts)
        # The user's own spelling is kept where it can be, since headings and records show it.
        if grammar.means(text, coerced):
            spellings.append(text)
        else:
            spellings.append(grammar.spelled(coerced))
    # The key is known to be valid, and may be new inside a mapping.
    return f"++{key}={','.join(spellings)}"


def _values_of_jobs(value: str) -> list[str]:
    """Split a swept value. A comma in a sentence or a template separates nothing."""
    items = grammar.split_at_commas(value)
    for item in items:
        is_list = grammar.list_items(item) is not None
        is_mapping = grammar.mapping_entries(item) is not None
        is_word = re.fullmatch(r"[^\s{}]+", item) is not None
        if not (is_list or is_mapping or is_word or (item and grammar.parsed(item))):
            return [value]
    return items


def _register_setting(key: str, texts: list[str]) -> str:
    """Register each value as an option, whose name spells out in hex what was typed."""
    group = f"{_SETTING_GROUP}/x{os.fsencode(key).hex()}"
    options = []
    for text in texts:
        content = setting_value(key, text)
        for name in reversed(key.split(".")):
            content = {name: content}
        option = f"x{os.fsencode(text).hex()}"
        ConfigStore.instance().store(option, content, group, package="_global_")
        options.append(option)
    return f"+{group}={','.join(options)}"


def _from_hex(digits: str) -> str:
    return os.fsdecode(bytes.fromhex(digits))


def _text_override(text: str) -> str:
    if re.search(r"[\ud800-\udfff]", text):  # Python hands over undecodable bytes as surrogates.
        raise ConfigError(
            "data.text is not valid UTF-8. Put the text in a file, and set data.encoding."
        )
    option = f"text-{zlib.crc32(text.encode()):08x}_"
    literal = QUESTION_MARKS if text == "???" else escaped(text)
    ConfigStore.instance().store(option, {"text": literal}, TEXT_GROUP)
    return f"{TEXT_OVERRIDE}={option}"


def _path_override(key: str, value: str, groups: Groups, sweeping: bool) -> str:
    options = groups.get_group_options(PATH_GROUPS[key])
    presets = [option for option in options if not _REGISTERED.search(option)]
    items = _swept_paths(value, sweeping)
    if not value or not items:
        raise ConfigError(f"{key}= needs a value: a path, or one of {', '.join(presets)}.")
    chosen = [_option_for_path(key, unquoted(item), presets) for item in items]
    target = "model@reference" if key == "reference" else key
    return f"{target}={','.join(chosen)}"


def _swept_paths(value: str, sweeping: bool) -> list[str]:
    """Split a swept value, unless it is a real path that holds a comma."""
    if sweeping and not os.path.exists(value):
        return filled_items(value)
    return [value]


def _option_for_path(key: str, value: str, presets: list[str]) -> str:
    if value in presets:
        return value
    if value == "null":  # Hydra takes no null for a group.
        return register(key, value, {})
    path = os.path.expanduser(value)
    if not os.path.exists(path):
        if key == "data":
            _refuse_mistyped_data(value, path, presets)
        else:
            _refuse_mistyped_model(key, value, path, presets)
    return register(key, path, {"path": escaped(path)})


def _refuse_mistyped_data(value: str, path: str, presets: list[str]) -> None:
    """Refuse a missing path that was more likely meant as a preset, or as a list."""
    if re.fullmatch(r"[\w-]+", path) and path != "-":
        advice = _nearest_preset(value, presets)
        raise ConfigError(f"data: '{value}' is no preset, nor a file or folder.{advice}")
    if "," in path and "{" not in path:
        raise ConfigError(
            f"data: there is no '{value}'. To sweep over a list, add -m. "
            "For several data sets in one run, write data.sets.<name>=<path> for each."
        )


def _refuse_mistyped_model(key: str, value: str, path: str, presets: list[str]) -> None:
    """Refuse a missing path that cannot be a Hub id either."""
    if re.fullmatch(r"[\w.-]+", path):
        if path.lower().endswith(".gguf"):
            raise ConfigError(f"{key}: there is no file {value}.")
        raise ConfigError(
            f"{key}: '{value}' is no preset, nor a folder, and a Hub id reads owner/name."
            f"{_nearest_preset(value, presets)}"
        )
    if "," in path and "{" not in path:
        raise ConfigError(f"{key}: there is no '{value}'. To sweep over a list, add -m.")


def _nearest_preset(value: str, presets: list[str]) -> str:
    return did_you_mean(value, presets) or f" The presets are {', '.join(presets)}."


def _task_override(value: str, groups: Groups, sweeping: bool) -> str:
    if value.startswith("glob("):
        return f"task={value}"
    presets = groups.get_group_options("task")
    chosen = [_option_for_tasks(item, presets) for item in _swept_paths(value, sweeping)]
    return f"task={','.join(chosen)}"


def _option_for_tasks(value: str, presets: list[str]) -> str:
    """Return a preset itself. A YAML file, or a list of tasks, gets an option that includes it."""
    items = [value] if os.path.exists(value) else filled_items(value.strip("[]"))
    names = [unquoted(item.strip()) for item in items]
    if not names:
        raise ConfigError("task= needs a value: a preset, a list of them, or a YAML file.")
    if len(names) == 1 and names[0] in presets:
        return names[0]
    included = []
    if names != ["null"]:
        included = [escaped(name) for name in names]
    return register("task", ",".join(names), {"include": included})


def _options_of(group: str, value: str, groups: Groups) -> list[str]:
    """Return the options in the group's folder, and in the subfolders that `value` names."""
    options = groups.get_group_options(group)
    for folder in re.findall(r"(?:^|[\s,\[])((?:[\w-]+/)+)", value):
        for name in groups.get_group_options(f"{group}/{folder.removesuffix('/')}"):
            options.append(folder + name)
    return options


def _checked_choice(group: str, value: str, options: list[str], sweeping: bool) -> str:
    """Return `value` as Hydra takes it, once each option that it names is known to exist."""
    if "(" in value:  # It is one of Hydra's functions, such as glob(*).
        return value
    chosen = re.findall(r"[^\s,\[\]]+", value)
    if group == "logger":
        if chosen == ["null"]:
            return "none"
        if len(chosen) > 1 and not sweeping:
            value = f"[{','.join(chosen)}]"
    elif group in SECTIONS and ("[" in value or ("," in value and not sweeping)):
        raise ConfigError(f"{group} takes one option. To sweep, add -m and write {group}=a,b.")
    if not chosen and "[" not in value:  # An empty list is a choice, but an empty value is none.
        chosen = [""]
    for option in chosen:
        if option.removesuffix(".yaml") not in options:
            advice = did_you_mean(option, options) or f" Its options are {', '.join(options)}."
            raise ConfigError(f"{group} has no option '{option}'.{advice}")
    return value
