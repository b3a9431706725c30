"""Read a value as the type that its setting needs, whether it was typed or stands in a file.

Hydra and YAML both guess a type from the spelling. They would make 1.1 of the folder `1.10`, and 7
of the column `007`. So both hand over their guess with its spelling, and `coerce` decides.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, is_dataclass
from functools import cache, cached_property
from types import UnionType
from typing import Any, Protocol, get_args, get_origin, get_type_hints

from hydra.core.object_type import ObjectType
from omegaconf import MISSING

from seqtool.cli import grammar
from seqtool.config import Config, DataConfig, with_samples
from seqtool.config.fields import all_settings, validate
from seqtool.data.readers.sets import overlay
from seqtool.errors import ConfigError, did_you_mean
from seqtool.models.resolve import expand_home

Names = tuple[Any, ...]  # the path to a value through nested mappings

KEYS = [setting.key for setting in all_settings(Config())]
SECTIONS = [entry.name for entry in fields(Config)]


class Groups(Protocol):
    """Groups lists the options in a folder of Hydra's search path."""

    def get_group_options(self, group_name: str, results_filter: ObjectType = ...) -> list[str]: ...


@dataclass(frozen=True)
class TypedValue:
    """A typed value is what follows the `=` of an argument, or an item of that."""

    text: str

    @cached_property
    def guess(self) -> Any:
        """The guess is the value that Hydra reads, or the literal text if it reads none or many."""
        override = grammar.parsed(self.text)
        if override is None or override.is_sweep_override():
            return grammar.escaped(self.text)
        return override.value()

    def as_text(self) -> Any:
        # Hydra would drop the spaces around a text, such as a tab that is a delimiter.
        if isinstance(self.guess, str) and self.text == self.text.strip():
            return self.guess
        return grammar.escaped(self.text)

    def is_list(self) -> bool:
        return grammar.list_items(self.text) is not None

    def items(self, key: str) -> list[Written]:
        """Return the items of a list, whose brackets may be left out."""
        items = grammar.list_items(self.text)
        if items is not None:
            return [TypedValue(item) for item in items]
        if self.text.startswith("[") and "]" not in self.text:
            raise ConfigError(
                f"{key}: the list {self.text} lacks its `]`. Put it in the shell's quotes."
            )
        if not self.text:
            return []
        return [TypedValue(item.strip()) for item in grammar.split_at_commas(self.text)]

    def entries(self) -> dict[Any, Written] | None:
        entries = grammar.mapping_entries(self.text)
        if entries is None:
            return None
        return {name: TypedValue(text) for name, text in entries.items()}


@dataclass(frozen=True)
class YamlValue:
    """A YAML value stands in a user's file."""

    guess: Any
    spelling: Any  # the same value with each scalar as text, or None where that is not known

    @property
    def text(self) -> str:
        if isinstance(self.spelling, str):
            return self.spelling or "nothing"
        return str(self.guess)

    def as_text(self) -> Any:
        if isinstance(self.guess, str) or not isinstance(self.spelling, str):
            return self.guess
        return grammar.escaped(self.spelling)

    def is_list(self) -> bool:
        return isinstance(self.guess, list)

    def items(self, key: str) -> list[Written]:
        """Return the items of a list. A text is split at its commas, as on the command line."""
        if isinstance(self.guess, str):
            return [YamlValue(item.strip(), None) for item in grammar.split_at_commas(self.guess)]
        if not self.is_list():
            return [self]
        spellings = self.spelling
        if not isinstance(spellings, list):
            spellings = [None] * len(self.guess)
        return [YamlValue(*item) for item in zip(self.guess, spellings, strict=True)]

    def entries(self) -> dict[Any, Written] | None:
        if not isinstance(self.guess, dict):
            return None
        spellings = self.spelling if isinstance(self.spelling, dict) else {}
        return {name: YamlValue(value, spellings.get(name)) for name, value in self.guess.items()}


Written = TypedValue | YamlValue


def coerce(names: Names, wanted: Any, written: Written) -> Any:
    """Return `written` as the type `wanted`, for the setting at `names`.

    A text in the result is in OmegaConf's notation, so a literal `${` is escaped. What does not
    fit the type is returned as it was guessed, and OmegaConf then refuses it by its key.
    """
    key = dotted(names)
    guess = written.guess
    if isinstance(guess, str) and (guess == MISSING or guess.startswith("${")):
        return guess  # Its value comes later.
    entries = written.entries()
    if entries is not None and wanted not in (str, list[str]):  # A text may look like a mapping.
        mapping = {}
        for name, entry in entries.items():
            entry_names = (*names, name)
            entry_type = Any if wanted is Any else setting_type(entry_names)
            mapping[name] = coerce(entry_names, entry_type, entry)
        return mapping
    # A data set is either a mapping or just its path.
    if get_origin(wanted) is dict or (is_dataclass(wanted) and wanted is not DataConfig):
        example = fields(wanted)[0].name if is_dataclass(wanted) else "<name>"
        raise ConfigError(
            f"{key} holds keys of its own, and cannot be {written.text}. Write {key}.{example}=..."
        )
    if guess is None:
        return None
    if wanted in (str, DataConfig):
        return written.as_text()
    if wanted == list[str]:
        return [item.as_text() for item in written.items(key)]
    if get_origin(wanted) is list or (wanted is Any and written.is_list()):
        return [coerce(names, Any, item) for item in written.items(key)]
    if wanted is int and isinstance(guess, float) and guess.is_integer():
        return int(guess)
    if wanted in (int, float, bool) and isinstance(guess, str) and grammar.is_sweep(guess):
        raise ConfigError(f"{key} takes one value, not {guess}. To sweep over a list, add -m.")
    return guess


def setting_type(names: Names, groups: Groups | None = None, in_sets_too: bool = False) -> Any:
    """Return the type of a setting without its `| None`, or Any where the keys are the user's.

    An unknown key is refused. Within a data set that happens only with `in_sets_too`, and
    otherwise when the set is read. `groups` adds the user's own groups to the suggestions.
    """
    if names[0] == "hydra":
        return Any if names[1:] else dict[str, Any]
    set_length = _length_of_data_set(names)
    if set_length is None:
        wanted = _type_below(Config, names)
        if wanted is None:
            key = dotted(names)
            raise ConfigError(f"There is no setting '{key}'.{_advice(key, groups)}")
        return wanted
    wanted = _type_below(DataConfig, names[set_length:])
    if wanted is None and in_sets_too:
        advice = _advice(dotted(("data", *names[set_length:])), None)
        advice = advice.replace("'data.", f"'{dotted(names[:set_length])}.")
        raise ConfigError(f"There is no setting '{dotted(names)}'.{advice}")
    return wanted or Any


def _length_of_data_set(names: Names) -> int | None:
    """Return how many of `names` lead to a data set, whose own keys are those of `data`."""
    if len(names) <= 2:
        return None
    if names[:2] in (("data", "sets"), ("train", "valid")):
        return 3
    if names[:2] == ("task", "data"):
        return 2
    return None


def _type_below(schema: Any, names: Names) -> Any:
    """Return the type at `names` within a dataclass, or None if it has no such setting."""
    wanted = schema
    for name in names:
        if get_origin(wanted) is dict:
            return Any
        wanted = _field_types(wanted).get(name)
        if wanted is None:
            return None
        if isinstance(wanted, UnionType):
            wanted = get_args(wanted)[0]
    return wanted


@cache
def _field_types(schema: Any) -> dict[str, Any]:
    """Return the types of a dataclass's fields. Any other type has none."""
    return get_type_hints(schema) if is_dataclass(schema) else {}


def _advice(key: str, groups: Groups | None) -> str:
    """Return what to say after a key that does not exist."""
    if key == "experiment":
        return (
            " An experiment is a file FOLDER/experiment/NAME.yaml, "
            "chosen with --config-dir FOLDER +experiment=NAME. "
            "For a file on its own, write --config-name FILE."
        )
    known = [*KEYS, *SECTIONS]
    if groups is not None:
        folders = groups.get_group_options("", ObjectType.GROUP)
        known += [name for name in folders if not name.startswith("_")]
    for other in known:
        if other.endswith(f".{key}"):
            return f" Did you mean '{other}'?"
    return did_you_mean(key, known)


def checked_config(settings: dict[str, Any]) -> Config:
    """Make the Config from nested settings whose interpolations are filled in, and check it."""
    config = overlay(Config(), settings, "")
    validate(config)
    if config.output.dir == "":  # This is most likely a shell variable that is not set.
        raise ConfigError("output.dir is empty. For the current folder, write output.dir=./")
    if "${" in (config.output.dir or ""):  # Hydra would read its own folder as an interpolation.
        raise ConfigError(f"output.dir cannot hold '${{', as {config.output.dir} does.")
    text = config.data.text
    for section in (config.data, config.train, config.task):
        with_samples(vars(section))
    config.data.text = text  # Even a text that begins with `seqtool:` is no path.
    config.model = expand_home(config.model)
    config.reference = expand_home(config.reference)
    return config


def dotted(names: Names) -> str:
    return ".".join(map(str, names))


def within(key: str, section: str) -> bool:
    """Tell whether `key` is `section` itself, or one of the keys below it."""
    return f"{key}.".startswith(f"{section}.")
