"""Read a task's records as items: a prompt, its choices, and which of them is right."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from seqtool.config import DataConfig
from seqtool.data.readers import read_whole_rows, refuse_oversized
from seqtool.errors import BadRecord, DataError
from seqtool.tasks.answers import Answer, one_answer, reading_of
from seqtool.tasks.choices import ChoiceReader, checked_text
from seqtool.tasks.definitions import Task
from seqtool.tasks.templates import Field
from seqtool.types import Row

_ROWS_FOR_A_READING = 10_000
_FIRST_ROWS = 100


@dataclass(frozen=True, slots=True)
class Item:
    """An item is one question, with its choices.

    Where it has a `target`, each choice ends the prompt, and the target is scored. With a target
    alone there is one choice, which is empty.
    """

    description: str
    prompt: str
    choices: tuple[str, ...]
    target: str | None
    gold: int

    def pairs(self) -> list[tuple[str, str]]:
        """Return, for each choice, the question and the text that is scored after it."""
        if self.target is None:
            return [(self.prompt, choice) for choice in self.choices]
        return [(self.prompt + choice, self.target) for choice in self.choices]


class ItemReader:
    """An item reader reads one task's items. It learns the answer format from the first rows."""

    def __init__(self, task: Task) -> None:
        self.task = task
        rules = task.rules
        self._choices = ChoiceReader(rules.choices, partial(self._first_rows, task.data))
        text_field = partial(Field, is_text=True, options=self._choices.columns)
        self._description = text_field(
            "task.description", rules.description or "", may_be_fixed=True
        )
        self._prompt = text_field("task.prompt", rules.prompt or "")
        self._target: Field | None = None
        if rules.target is not None:
            self._target = text_field("task.target", rules.target)
        self._answer: Field | None = None
        if rules.answer is not None:
            self._answer = Field("task.answer", rules.answer)
        self.notes: list[str] = []  # what the user should know of how its files are read
        self.answer_is = self._reading(task.data)

    def rows(self, data: DataConfig) -> Iterator[Row]:
        """Yield the rows of the items or of the shots, numbered on across the Hub's configs."""
        fields = [self._description, self._prompt, self._target, self._answer]
        fields += self._choices.fields
        columns: list[str] = []
        for field in fields:
            if field is not None:
                columns += field.columns
        sources = (read_whole_rows(source, columns) for source in self.task.sources(data))
        for index, row in enumerate(islice(chain.from_iterable(sources), data.limit)):
            row.index = index
            yield row

    def item(self, row: Row, answer_is: str | None = None) -> Item:
        """Read a row's item, or raise BadRecord. A file of shots passes its own `answer_is`."""
        if row.error is not None:
            raise BadRecord(row.error)
        fields = row.fields
        prompt = checked_text(self._prompt(fields), "the prompt")
        if self._prompt.is_blank(fields):
            raise BadRecord(f"'{self._prompt.columns[0]}' is empty, so there is no question.")
        target = None
        if self._target is not None:
            target = checked_text(self._target(fields), "the target")
            if not target.strip():
                raise BadRecord("the target is empty.")
        choices = [""]
        gold = 0
        if self._choices.fields:
            answer = self._answer_of(fields)
            choices = answer.choices
            gold = answer.gold(answer_is or self.answer_is)
        description = checked_text(self._description(fields), "the description")
        return Item(description, prompt, tuple(choices), target, gold)

    def items(self, data: DataConfig, of_shots: bool = False) -> Iterator[tuple[Row, Item]]:
        """Yield the usable items. A bad record raises DataError, unless `data.on_error` is skip."""
        answer_is = self._reading(data) if of_shots else None
        first_error: str | None = None
        some_good = False
        for row in refuse_oversized(self.rows(data), data):
            try:
                item = self.item(row, answer_is)
            except BadRecord as error:
                if first_error is None:
                    first_error = f"{row.place}: {error}"
                    if of_shots:
                        self.notes.append(f"Bad shots are skipped, the first at {first_error}")
            else:
                some_good = True
                yield row, item
            if first_error and some_good and data.on_error != "skip":
                raise DataError(
                    f"{first_error}\n"
                    "Mend the record, or add data.on_error=skip to go on without it."
                )
            if not some_good and row.index >= _FIRST_ROWS and data.on_error != "skip":
                break
        if not some_good:
            raise DataError(str(first_error))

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

    def _reading(self, data: DataConfig) -> str:
        """Work out how the answers of `data` name a choice."""
        if self.task.rules.answer_is:
            return self.task.rules.answer_is
        if self._answer is None:
            return "index"
        answers = []
        for row in self._first_rows(data):
            with suppress(BadRecord):
                answers.append((row.place, self._answer_of(row.fields)))
        # An answer that the task itself fixes, such as {{ 1 }}, is no file's way of counting.
        return reading_of(answers, is_fixed=not self._answer.columns)

    def _first_rows(self, data: DataConfig) -> Iterator[Row]:
        """Yield the rows that settle how a file is read. `data.limit` must not change that."""
        data = replace(data, limit=_ROWS_FOR_A_READING)
        return refuse_oversized(self.rows(data), data)

    def _answer_of(self, fields: Mapping[str, Any]) -> Answer:
        choices, letters = self._choices.read(fields)
        assert self._answer is not None
        return Answer(one_answer(self._answer(fields), choices), choices, letters)
