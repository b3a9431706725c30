"""Find the choice that an answer names: by index, number, letter or text.

Each of those four ways is a *reading*, and one reading holds for a whole file.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import combinations
from typing import Any, NamedTuple

from seqtool.errors import BadRecord, DataError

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
# With this many varied answers and no 0 among them, they may well count from 1
_ENOUGH_FOR_A_ZERO = 20


class Answer(NamedTuple):
    """A record's answer as it is written, beside its choices."""

    value: Any
    choices: list[str]
    letters: list[str] | None = None  # the choices' own keys or columns

    def read_as(self, reading: str) -> int | None:
        """The gold choice's index, if the answer names one in that reading."""
        text = str(self.value).strip()
        if reading == "text":
            return _place([text, *_TRUTHS.get(text.casefold(), ())], self.choices)
        if reading == "letter":
            letter = _LETTER.fullmatch(text)
            if self.letters is not None:
                return _place([letter[1] if letter else text], self.letters)
            index = ord(letter[1].upper()) - ord("A") if letter else -1
        else:
            index = (
                int(float(text)) - (reading == "number") if _WHOLE_NUMBER.fullmatch(text) else -1
            )
        return index if 0 <= index < len(self.choices) else None

    def gold(self, reading: str) -> int:
        if (index := self.read_as(reading)) is None:
            others = [name for name in READINGS if self.read_as(name) is not None]
            how = f" as {READINGS[reading]}, which is how this task's answers are read"
            raise BadRecord(
                f"the answer {repr(self.value)[:60]} matches none of the {len(self.choices)} "
                f"choices{how if others else ''}."
            )
        return index


def _place(spellings: Iterable[str], options: list[str]) -> int | None:
    """An exact match, or else the one option that differs only in letter case."""
    for text in spellings:
        stripped = [option.strip() for option in options]
        if text in stripped:
            return stripped.index(text)
        alike = [at for at, option in enumerate(stripped) if option.casefold() == text.casefold()]
        if len(alike) == 1:
            return alike[0]
    return None


def reading_of(answers: list[tuple[str, Answer]]) -> str:
    """The reading that fits the most answers, each given with its place. DataError if unclear."""
    golds = {name: [answer.read_as(name) for _, answer in answers] for name in READINGS}
    fits = {name: sum(gold is not None for gold in own) for name, own in golds.items()}
    best = max(fits.values())
    varied = len(answers) >= _ENOUGH_FOR_A_ZERO and len(set(golds["index"])) > 1
    # Numbers count from 0 unless the file speaks against that, and then the user must say.
    doubtful = fits["number"] > fits["index"] or (fits["number"] == fits["index"] and varied)
    likely = [
        name
        for name in READINGS
        if fits[name] >= max(best * _NEARLY_ALL, 1) and (name != "number" or doubtful)
    ]
    if likely == ["number"]:
        likely = ["index", "number"]
    for first, second in combinations(likely, 2):
        pairs = zip(answers, golds[first], golds[second], strict=True)
        for (place, answer), ours, theirs in pairs:
            if None not in (ours, theirs) and ours != theirs:
                raise _ambiguous(place, answer, first, second)
    if "number" in likely:  # every answer names the last choice, counting from 1
        place, answer = next(each for each in answers if each[1].read_as("number") is not None)
        raise _ambiguous(place, answer, "index", "number")
    return max(likely, key=fits.__getitem__, default="index")


def _ambiguous(place: str, answer: Answer, first: str, second: str) -> DataError:
    return DataError(
        f"{place}: the answer {repr(answer.value)[:60]} could be {READINGS[first]} or "
        f"{READINGS[second]}, and the other records do not settle it. "
        f"Add task.answer_is={first} or task.answer_is={second}."
    )
