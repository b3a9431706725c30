"""A task's records as items: a prompt, its choices, and which of them is right."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from seqtool.config import DataConfig
from seqtool.data.cells import as_list, check_unicode, kind_of
from seqtool.data.readers import read_whole_rows, refuse_oversized
from seqtool.errors import BadRecord, ConfigError, DataError
from seqtool.metrics.evaluation import NO_GROUP, group_of
from seqtool.tasks.answers import Answer, reading_of
from seqtool.tasks.definitions import Task
from seqtool.tasks.templates import Field, MissingTaskColumn
from seqtool.types import Row

_ROWS_FOR_A_READING = 10_000
_FIRST_ROWS = 100


@dataclass(frozen=True, slots=True)
class Item:
    """One question. Where it has a `target`, each choice ends the prompt, and the target is scored.

    With a target alone there is one choice, which is empty.
    """

    description: str
    prompt: str
    choices: tuple[str, ...]
    target: str | None
    gold: int

    def pairs(self) -> list[tuple[str, str]]:
        """For each choice, the question and the text that is scored after it."""
        if self.target is None:
            return [(self.prompt, choice) for choice in self.choices]
        return [(self.prompt + choice, self.target) for choice in self.choices]


class ItemReader:
    """Reads one task's items. The constructor reads the first rows to learn the answer format."""

    def __init__(self, task: Task) -> None:
        self.task, rules = task, task.rules
        self._description = Field(
            "task.description", rules.description or "", True, may_be_fixed=True
        )
        self._prompt = Field("task.prompt", rules.prompt or "", is_text=True)
        self._target = None if rules.target is None else Field("task.target", rules.target, True)
        self._answer = None if rules.answer is None else Field("task.answer", rules.answer)
        self._choices = [Field("task.choices", each) for each in _choice_sources(rules.choices)]
        self.notes: list[str] = []  # what the user should know of how its files are read
        self.answer_is = self._reading(task.data)

    def rows(self, data: DataConfig) -> Iterator[Row]:
        """The rows of the items or of the shots, numbered on across the Hub's configs."""
        fields = [self._description, self._prompt, self._target, self._answer, *self._choices]
        columns = [name for field in fields if field for name in field.columns]
        sources = (read_whole_rows(each, columns) for each in self.task.sources(data))
        for index, row in enumerate(islice(chain.from_iterable(sources), data.limit)):
            row.index = index
            yield row

    def item(self, row: Row, answer_is: str | None = None) -> Item:
        """Raises BadRecord. `answer_is` is given for a file of shots, which has its own."""
        if row.error is not None:
            raise BadRecord(row.error)
        fields, choices, gold, target = row.fields, [""], 0, None
        prompt = _text(self._prompt(fields), "the prompt")
        if self._prompt.is_blank(fields):
            raise BadRecord(f"'{self._prompt.columns[0]}' is empty, so there is no question.")
        if self._target and not (target := _text(self._target(fields), "the target")).strip():
            raise BadRecord("the target is empty.")
        if self._choices:
            answer = self._answer_of(fields)
            choices, gold = answer.choices, answer.gold(answer_is or self.answer_is)
        description = _text(self._description(fields), "the description")
        return Item(description, prompt, tuple(choices), target, gold)

    def items(self, data: DataConfig, of_shots: bool = False) -> Iterator[tuple[Row, Item]]:
        """The usable items. A bad record raises DataError, unless `data.on_error` is skip."""
        answer_is = self._reading(data) if of_shots else None
        bad: str | None = None
        some_good = False
        for row in refuse_oversized(self.rows(data), data):
            try:
                item = self.item(row, answer_is)
            except BadRecord as error:
                if of_shots and not bad:
                    self.notes.append(f"Bad shots are skipped, the first at {row.place}: {error}")
                bad = bad or f"{row.place}: {error}"
            else:
                some_good = True
                yield row, item
            if bad and some_good and data.on_error != "skip":
                raise DataError(
                    f"{bad}\nMend the record, or add data.on_error=skip to go on without it."
                )
            if not some_good and row.index >= _FIRST_ROWS and data.on_error != "skip":
                break
        if not some_good:
            raise DataError(str(bad))

    def check(self, strict: bool = True) -> None:
        """Refuse at once a task that fits none of its records, or a bad one among the first.

        collate-check is not `strict`, since it lists the bad ones.
        """
        data = self.task.data
        if strict and data.on_error != "skip":
            data = replace(data, limit=min(data.limit or _FIRST_ROWS, _FIRST_ROWS))
            list(self.items(data))
        else:
            next(self.items(replace(data, on_error="skip")))

    def lacks(self, column: str) -> bool:
        return all(group_of(row, column) == NO_GROUP for row in self.rows(self.task.data))

    def _reading(self, data: DataConfig) -> str:
        """How the answers name a choice. `data.limit` is ignored, so it cannot change that."""
        if self.task.rules.answer_is:
            return self.task.rules.answer_is
        answers, data = [], replace(data, limit=_ROWS_FOR_A_READING)
        for row in refuse_oversized(self.rows(data), data) if self._choices else ():
            with suppress(BadRecord):
                answers.append((row.place, self._answer_of(row.fields)))
        reading = reading_of(answers)
        if reading == "index" and answers and all(a.read_as(reading) for _, a in answers):
            self.notes.append(
                f"No answer of {data.source} is 0, and they are read as indices from 0. "
                "If they count from 1, add task.answer_is=number."
            )
        return reading

    def _answer_of(self, fields: Mapping[str, Any]) -> Answer:
        try:
            values: Any = [field(fields) for field in self._choices]
        except MissingTaskColumn as error:
            fixed = " Fixed choices are a template, such as {{ ['no', 'yes'] }}."
            raise BadRecord(f"{error}{fixed * (len(self._choices) > 1)}") from None
        names = [(field.columns or ["choices"])[0] for field in self._choices]
        lettered = all(field.is_column for field in self._choices) and {*map(len, names)} == {1}
        letters = names if lettered and len(names) > 1 and "".join(names).isalpha() else None
        if len(values) == 1 and isinstance(values[0], Mapping):
            given = {key: value for key, value in values[0].items() if value is not None}
            if lists := [key for key, value in given.items() if isinstance(value, list)]:
                if lists[0].isdecimal():
                    raise BadRecord('the file holds whole columns. Save it with orient="records".')
                inner = f"{names[0]}.{'text' if 'text' in lists else lists[0]}"
                raise BadRecord(f"the choices hold lists. Name one, as in task.choices={inner}.")
            letters, values = list(map(str, given)), list(given.values())
        elif len(values) == 1:
            values = as_list(values[0], names[0])
        choices = [_text(value, f"choice {at}") for at, value in enumerate(values)]
        if len(choices) < 2:
            raise BadRecord(f"an item needs two choices or more, and this has {len(choices)}.")
        for at, choice in enumerate(choices):
            if not choice.strip():
                raise BadRecord(f"choice {at} is empty.")
        assert self._answer is not None
        return Answer(self._answer(fields), choices, letters)


def _choice_sources(choices: Any) -> list[str]:
    """The columns or templates of `task.choices`: one that gives a list, or one for each choice."""
    if isinstance(choices, str):
        return [choices] if "{" in choices else [name.strip() for name in choices.split(",")]
    if choices is None or (isinstance(choices, list) and {*map(type, choices)} == {str}):
        return choices or []
    raise ConfigError(
        f"task.choices is a column, a list of columns or a template, not {choices!r}. "
        "Fixed choices are a template, such as \"{{ ['no', 'yes'] }}\"."
    )


def _text(value: Any, what: str) -> str:
    # A table's cell that spells a list is of a class of its own, and prints as it was written.
    if type(value) in (type(None), bool, list, tuple, dict, bytes) or value != value:
        kind = "NaN" if isinstance(value, float) else kind_of(value)
        raise BadRecord(f"{what} must be text, not {kind}.")
    check_unicode(text := str(value), what)
    return text
