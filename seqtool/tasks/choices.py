"""A record's choices, from a list, an object, or a column for each."""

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
    """Reads `task.choices`. It looks at `first_rows` only where one record leaves a doubt."""

    def __init__(self, setting: Any, first_rows: Callable[[], Iterator[Row]]) -> None:
        self.fields = [Field("task.choices", source) for source in _sources(setting)]
        self._names = [(field.columns or ["choices"])[0] for field in self.fields]
        self._first_rows = first_rows

    @property
    def columns(self) -> list[str]:
        """The columns that each hold one choice."""
        if len(self.fields) < 2:
            return []
        return [field.columns[0] for field in self.fields if field.is_column]

    def read(self, cells: Mapping[str, Any]) -> tuple[list[str], list[str] | None]:
        """The choices, and their keys or columns if an answer may name those. Raises BadRecord."""
        letters = None
        if len(self.fields) > 1:
            values = [self._option(field, cells) for field in self.fields]
            names = self.columns
            if len(names) == len(values) and all(len(n) == 1 and n.isalpha() for n in names):
                letters = names
        else:
            values, letters = self._unpacked(self.fields[0](cells))
        # An item with fewer options than the others leaves its last places empty.
        count = len(values)
        while count and is_empty(values[count - 1]):
            count -= 1
        choices = [checked_text(values[at], f"choice {at}") for at in range(count)]
        if len(choices) < 2:
            raise BadRecord(f"an item needs two choices or more, and this has {len(choices)}.")
        for at, choice in enumerate(choices):
            if not choice.strip():
                raise BadRecord(f"choice {at} is empty.")
        return choices, letters and letters[:count]

    def _option(self, field: Field, cells: Mapping[str, Any]) -> Any:
        """One choice. It is None if this record lacks a column that the file has."""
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
        """A misspelt last column must not pass for an option that every item leaves out."""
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
        """The choices that one list or object holds, and their keys."""
        name = self._names[0]
        if not isinstance(value, Mapping):
            return as_list(value, name), None
        given = _without_nulls(value)
        lists = [key for key, option in given.items() if isinstance(option, list)]
        if lists and lists[0].isdecimal():
            raise BadRecord('the file holds whole columns. Save it with orient="records".')
        if lists:
            inner = "text" if "text" in lists else lists[0]
            raise BadRecord(f"the choices hold lists. Name one, as in task.choices={name}.{inner}.")
        if _numbers_of(given) and self._keys_are_choices:
            return list(given), None
        return list(given.values()), list(given)

    @cached_property
    def _keys_are_choices(self) -> bool:
        """Whether objects of numbers score each choice, as {"a pear": 1, "a nail": 0} does.

        They may instead label choices that are numbers, as {"A": 12, "B": 15} does. One record
        can look like either, so the file decides.
        """
        only_labels = only_marks = True
        with_texts = with_numbers = 0
        for row in self._first_rows():
            with suppress(BadRecord):
                value = self.fields[0](row.fields)
                if not isinstance(value, Mapping):
                    continue
                given = _without_nulls(value)
                numbers = _numbers_of(given)
                if not numbers:
                    with_texts += bool(given)
                    continue
                with_numbers += 1
                only_labels = only_labels and _are_labels(list(given))
                only_marks = only_marks and set(numbers) <= _MARKS
        if with_texts >= with_numbers:
            return False
        if only_marks != only_labels:
            return only_marks
        name = self._names[0]
        raise DataError(
            f"task.choices: '{name}' holds objects of numbers, and either their keys or the "
            f"numbers could be the choices. Set task.choices to {{{{ {name}.keys() | list }}}} "
            f"or to {{{{ {name}.values() | list }}}}."
        )


def _numbers_of(scores: Mapping[str, Any]) -> list[float]:
    """An object's values if each is or spells a number or a truth value, and else nothing."""
    try:
        return [float(value) for value in scores.values()]
    except (TypeError, ValueError, OverflowError):
        return []


def checked_text(value: Any, what: str) -> str:
    # A table's cell that spells a list is of a class of its own, and prints as it was written.
    if type(value) in (type(None), bool, list, tuple, dict, bytes) or value != value:
        kind = "NaN" if isinstance(value, float) else kind_of(value)
        raise BadRecord(f"{what} must be text, not {kind}.")
    text = str(value)
    check_unicode(text, what)
    return text


def _sources(setting: Any) -> list[str]:
    """The columns or templates of `task.choices`: one that gives a list, or one for each choice."""
    if isinstance(setting, str):
        return [setting] if "{" in setting else [name.strip() for name in setting.split(",")]
    if setting is None or (isinstance(setting, list) and {*map(type, setting)} == {str}):
        return setting or []
    raise ConfigError(
        f"task.choices is a column, a list of columns or a template, not {setting!r}. "
        "Fixed choices are a template, such as \"{{ ['no', 'yes'] }}\"."
    )


def _without_nulls(options: Mapping[Any, Any]) -> dict[str, Any]:
    """Parquet gives each object the keys of all the others, as nulls."""
    return {str(key): value for key, value in options.items() if value is not None}


def _are_labels(keys: list[str]) -> bool:
    """Whether the keys only count the options, as A and B do, or option_1 and option_2."""
    return len({key.rstrip(".)")[:-1] for key in keys}) <= 1
