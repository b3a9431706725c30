"""Read a record's choices from a list, an object, or a column for each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from seqtool.data.cells import as_list, check_unicode, kind_of
from seqtool.data.columns import fold
from seqtool.errors import BadRecord, ConfigError, DataError
from seqtool.tasks.templates import Field, MissingTaskColumn, is_empty
from seqtool.types import Row

_MARKS = {0, 1}  # These also equal False and True.


class ChoiceReader:
    """A choice reader follows `task.choices`. It uses `first_rows` where a record leaves doubt."""

    def __init__(self, setting: Any, first_rows: Callable[[], Iterator[Row]]) -> None:
        self.fields = [Field("task.choices", source) for source in _sources(setting)]
        self._name = "choices"  # what messages call a cell that holds all the choices
        if self.fields and self.fields[0].columns:
            self._name = self.fields[0].columns[0]
        self._first_rows = first_rows

    @property
    def columns(self) -> list[str]:
        """List the columns that each hold one choice."""
        if len(self.fields) < 2:
            return []
        return [field.columns[0] for field in self.fields if field.is_column]

    def read(self, cells: Mapping[str, Any]) -> tuple[list[str], list[str] | None]:
        """Return the choices, and their keys or columns if an answer may name those.

        Raises BadRecord if the record has no usable choices.
        """
        letters = None
        if len(self.fields) > 1:
            values = [self._option(field, cells) for field in self.fields]
            names = self.columns
            are_letters = all(len(name) == 1 and name.isalpha() for name in names)
            if are_letters and len(names) == len(values):
                letters = names
        else:
            values, letters = self._unpacked(self.fields[0](cells))
        # An item with fewer options than the others leaves its last places empty.
        count = len(values)
        while count and is_empty(values[count - 1]):
            count -= 1
        choices = [checked_text(values[index], f"choice {index}") for index in range(count)]
        if len(choices) < 2:
            raise BadRecord(f"an item needs two choices or more, and this has {len(choices)}.")
        for index, choice in enumerate(choices):
            if not choice.strip():
                raise BadRecord(f"choice {index} is empty.")
        if letters is None:
            return choices, None
        return choices, letters[:count]

    def _option(self, field: Field, cells: Mapping[str, Any]) -> Any:
        """Read one choice. It is None if this record lacks a column that the file has."""
        try:
            return field(cells)
        except MissingTaskColumn as error:
            if field in self._fields_in_file:
                return None
            raise BadRecord(
                f"{error} Fixed choices are a template, such as {{{{ ['no', 'yes'] }}}}."
            ) from None

    @cached_property
    def _fields_in_file(self) -> set[Field]:
        """Find the fields that any of the first rows has.

        A misspelt last column must not pass for an option that every item leaves out.
        """
        present: set[Field] = set()
        for row in self._first_rows():
            keys = {fold(key) for key in row.fields}
            for field in set(self.fields) - present:
                if field.is_column and fold(field.columns[0]) in keys:
                    present.add(field)
                with suppress(BadRecord):
                    field(row.fields)
                    present.add(field)
            if len(present) == len(self.fields):
                break
        return present

    def _unpacked(self, value: Any) -> tuple[list[Any], list[str] | None]:
        """Return the choices that one list or object holds, and their keys."""
        name = self._name
        if not isinstance(value, Mapping):
            return as_list(value, name), None
        options = _without_nulls(value)
        lists = [key for key, option in options.items() if isinstance(option, list)]
        if lists and lists[0].isdecimal():
            raise BadRecord('the file holds whole columns. Save it with orient="records".')
        if lists:
            inner = "text" if "text" in lists else lists[0]
            raise BadRecord(f"the choices hold lists. Name one, as in task.choices={name}.{inner}.")
        if _numbers_of(options) and self._keys_are_choices:
            return list(options), None
        return list(options.values()), list(options)

    @cached_property
    def _keys_are_choices(self) -> bool:
        """Tell whether objects of numbers score each choice, as {"a pear": 1, "a nail": 0} does.

        They may instead label choices that are numbers, as {"A": 12, "B": 15} does. One record
        can look like either, so the file decides.
        """
        only_labels = True
        only_marks = True
        with_texts = 0
        with_numbers = 0
        for row in self._first_rows():
            with suppress(BadRecord):
                value = self.fields[0](row.fields)
                if not isinstance(value, Mapping):
                    continue
                options = _without_nulls(value)
                numbers = _numbers_of(options)
                if not numbers:
                    if options:
                        with_texts += 1
                    continue
                with_numbers += 1
                only_labels = only_labels and _are_labels(list(options))
                only_marks = only_marks and set(numbers) <= _MARKS
        if with_texts >= with_numbers:
            return False
        if only_marks != only_labels:
            return only_marks
        name = self._name
        raise DataError(
            f"task.choices: '{name}' holds objects of numbers, and either their keys or the "
            f"numbers could be the choices. Set task.choices to {{{{ {name}.keys() | list }}}} "
            f"or to {{{{ {name}.values() | list }}}}."
        )


def _numbers_of(scores: Mapping[str, Any]) -> list[float]:
    """Return an object's values if each is or spells a number or a truth value, and else []."""
    try:
        return [float(value) for value in scores.values()]
    except (TypeError, ValueError, OverflowError):
        return []


def checked_text(value: Any, what: str) -> str:
    # A table's cell that spells a list is of a class of its own, and prints as it was written.
    is_other_kind = type(value) in (type(None), bool, list, tuple, dict, bytes)
    if is_other_kind or value != value:  # Only NaN differs from itself.
        kind = "NaN" if isinstance(value, float) else kind_of(value)
        raise BadRecord(f"{what} must be text, not {kind}.")
    text = str(value)
    check_unicode(text, what)
    return text


def _sources(setting: Any) -> list[str]:
    """List the columns or templates of `task.choices`: one for all choices, or one for each."""
    if setting is None:
        return []
    if isinstance(setting, str):
        if "{" in setting:  # It is a template, whose commas are its own.
            return [setting]
        return [name.strip() for name in setting.split(",")]
    if isinstance(setting, list) and setting and all(type(source) is str for source in setting):
        return setting
    raise ConfigError(
        f"task.choices is a column, a list of columns or a template, not {setting!r}. "
        "Fixed choices are a template, such as \"{{ ['no', 'yes'] }}\"."
    )


def _without_nulls(options: Mapping[Any, Any]) -> dict[str, Any]:
    """Drop an object's nulls, as Parquet gives each object the keys of all the others."""
    return {str(key): value for key, value in options.items() if value is not None}


def _are_labels(keys: list[str]) -> bool:
    """Tell whether the keys only count the options, as A and B do, or option_1 and option_2."""
    return len({key.rstrip(".)")[:-1] for key in keys}) <= 1
