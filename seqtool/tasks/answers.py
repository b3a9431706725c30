"""Find the choice that an answer names: by index, number, letter or text.

Each of those four ways is a *reading*, and one reading holds for a whole file.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any, NamedTuple

from seqtool.errors import BadRecord, DataError, either

READINGS = {
    "index": "an index from 0",
    "number": "a number from 1",
    "letter": "a letter",
    "text": "a choice's text",
}
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_WHOLE_NUMBER = re.compile(r"[0-9]{1,9}(\.0)?")
_TRUTHS = {"true": ["yes"], "false": ["no"]}
_NEARLY_ALL = 0.9


class _Index(int):
    """An `_Index` is a choice's place that is known for certain, and the same in every reading."""


class Answer(NamedTuple):
    """An answer holds a record's value as it is written, beside the record's choices."""

    value: Any
    choices: list[str]
    letters: list[str] | None = None  # the choices' own keys or columns

    def read_as(self, reading: str) -> int | None:
        """Return the gold choice's index, if the answer names one in that reading."""
        if isinstance(self.value, _Index):
            return int(self.value)
        text = str(self.value).strip()
        if reading == "text":
            return _place([text, *_TRUTHS.get(text.casefold(), ())], self.choices)
        if reading == "letter":
            letter = _LETTER.fullmatch(text)
            if self.letters is not None:
                if letter is not None:
                    text = letter[1]
                return _place([text], self.letters)
            if letter is None:
                return None
            index = ord(letter[1].upper()) - ord("A")
        else:
            if not _WHOLE_NUMBER.fullmatch(text):
                return None
            index = int(float(text))  # A table may spell 1 as 1.0.
            if reading == "number":
                index -= 1
        if not 0 <= index < len(self.choices):
            return None
        return index

    def gold(self, reading: str) -> int:
        index = self.read_as(reading)
        if index is not None:
            return index
        message = (
            f"the answer {repr(self.value)[:60]} matches none of the {len(self.choices)} choices"
        )
        if any(self.read_as(other) is not None for other in READINGS):
            message += f" as {READINGS[reading]}, which is how this task's answers are read"
        raise BadRecord(f"{message}.")


def one_answer(value: Any, choices: list[str]) -> Any:
    """Unwrap an answer that a record holds in a list, or as the best of the choices' scores.

    Raises BadRecord if several choices are right, or none.
    """
    if not isinstance(value, list | tuple | Mapping) or str(value) in choices:
        return value
    shown = repr(value)[:60]
    if isinstance(value, Mapping):
        scores = [value.get(choice) for choice in choices]
        if not all(isinstance(score, int | float) for score in scores):
            raise BadRecord(f"the answer {shown} is an object. Name its key in task.answer.")
        best = max(scores)  # type: ignore[type-var]
        if scores.count(best) > 1:
            raise BadRecord(f"{scores.count(best)} choices share the best score in {shown}.")
        return _Index(scores.index(best))
    if len(value) == 1:
        return value[0]
    if len(value) == len(choices) and value.count(1) == 1 and value.count(0) == len(value) - 1:
        raise BadRecord(
            f"the answer {shown} is a list. If it marks the right choice with 1, set task.answer "
            "to {{ <its column>.index(1) }}."
        )
    raise BadRecord(f"the answer {shown} lists {len(value)} values. An item has one right choice.")


def _place(spellings: Iterable[str], options: list[str]) -> int | None:
    """Find an exact match, or else the one option that differs only in letter case."""
    stripped = [option.strip() for option in options]
    for text in spellings:
        if text in stripped:
            return stripped.index(text)
        folded = [option.casefold() for option in stripped]
        if folded.count(text.casefold()) == 1:
            return folded.index(text.casefold())
    return None


def reading_of(answers: list[tuple[str, Answer]], is_fixed: bool = False) -> str:
    """Find the reading that fits the most answers. Raises DataError if that is unclear.

    Each answer comes with its place in the file. With `is_fixed`, the task itself gives them.
    """
    answers = [(place, answer) for place, answer in answers if not isinstance(answer.value, _Index)]
    golds: dict[str, list[int | None]] = {}
    fits: dict[str, int] = {}
    for name in READINGS:
        golds[name] = [answer.read_as(name) for _, answer in answers]
        fits[name] = len(answers) - golds[name].count(None)
    fewest = max(max(fits.values()) * _NEARLY_ALL, 1)
    likely = [name for name in READINGS if fits[name] >= fewest]

    # Only a 0 shows that a file counts from 0. Without one, the user must say.
    doubtful = fits["number"] > fits["index"] or (fits["number"] == fits["index"] and not is_fixed)
    if "number" in likely and not doubtful:
        likely.remove("number")
    if likely == ["number"]:
        likely = ["index", "number"]

    for first, second in combinations(likely, 2):
        compared = zip(answers, golds[first], golds[second], strict=True)
        for (place, answer), first_gold, second_gold in compared:
            if None not in (first_gold, second_gold) and first_gold != second_gold:
                raise _ambiguous(place, answer, likely)
    if "number" in likely:  # Every answer names the last choice, counting from 1.
        for place, answer in answers:
            if answer.read_as("number") is not None:
                raise _ambiguous(place, answer, ["index", "number"])
    return max(likely, key=lambda name: fits[name], default="index")


def _ambiguous(place: str, answer: Answer, readings: list[str]) -> DataError:
    meanings = either([READINGS[name] for name in readings])
    settings = either([f"task.answer_is={name}" for name in readings])
    return DataError(
        f"{place}: the answer {repr(answer.value)[:60]} could be {meanings}, and the other "
        f"records do not settle it. Add {settings}."
    )
