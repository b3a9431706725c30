"""Check that `data.join_by` fits its data, and makes whole texts that have each word once."""

from __future__ import annotations

import json
import shlex
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice

from seqtool.config import DataConfig
from seqtool.data.columns import fold, lookup, named_columns
from seqtool.data.readers import read_rows, read_whole_rows
from seqtool.data.readers.word_rows import (
    NEW_TEXT,
    cell_text,
    is_marked_new,
    text_key,
    word_column,
    word_positions,
    words_of,
)
from seqtool.errors import ConfigError, DataError, counted, did_you_mean
from seqtool.messages import say, warn
from seqtool.types import Row, WordRow

_FIRST_ROWS = 200
_FEWEST_TEXTS = 5  # Fewer texts may well have one word each.
_REPEATED_OPENING = 8  # words


def check_joined_words(data: DataConfig) -> None:
    """Refuse a `data.join_by` that cannot work, or would give a word the wrong context."""
    _check_settings(data)
    _check_columns(data)
    _check_texts(data)


def first_rows(rows: Iterable[Row], data: DataConfig) -> Iterator[Row]:
    """Yield the readable ones among the first rows. The run itself reports any fault."""
    with suppress(DataError):
        for row in islice(rows, _FIRST_ROWS):
            if row.size >= data.max_record_bytes:  # Finding the end of such a record is slow.
                return
            if row.error is None:
                yield row


def join_by_setting(columns: Sequence[str]) -> str:
    """Write the setting, quoted where a shell or Hydra would misread it."""
    names = []
    for column in columns:
        is_plain = column.isascii() and column.isidentifier()
        names.append(column if is_plain else json.dumps(column, ensure_ascii=False))
    if len(names) == 1:
        return shlex.quote(f"data.join_by={names[0]}")
    return shlex.quote(f"data.join_by=[{','.join(names)}]")


def _check_settings(data: DataConfig) -> None:
    others = [f"data.columns.{key}" for key in named_columns(data.columns)]
    others = [key for key in others if key not in ("data.columns.text", "data.columns.weight")]
    if data.format == "harmony":
        others.append("data.format=harmony")
    if others:
        raise ConfigError(
            f"data.join_by makes plain texts of the words in data.columns.text, so {others[0]} "
            "does not apply. Remove one of them."
        )


def _check_columns(data: DataConfig) -> None:
    """Refuse a table that lacks the words' column, or one of `data.join_by`."""
    join_by = data.join_by or []
    rows = list(first_rows(read_whole_rows(replace(data, limit=None), ()), data))
    if not rows:
        return
    names = [str(name) for name in rows[0].fields]
    listed = f" Its columns are {', '.join(map(repr, names[:12]))}."
    for name in join_by:
        if not any(cell_text(row.fields, name) for row in rows):
            hint = did_you_mean(name, set(names) - {name}) or listed
            raise ConfigError(f"data.join_by: {data.source} has no values under {name!r}.{hint}")
    column = word_column(names, data)
    has_words = column is not None and any(
        lookup(row.fields, column) not in (None, "") for row in rows
    )
    if not has_words or fold(column) in map(fold, join_by):
        raise ConfigError(
            f"{join_by_setting(join_by)} needs another column of {data.source} that holds the "
            f"words. Name it with data.columns.text.{listed}"
        )


def _check_texts(data: DataConfig) -> None:
    """Refuse texts that repeat or lie in pieces, and columns that join nothing."""
    num_texts = num_rows = 0
    num_repeats = 0
    earlier = _EarlierTexts(data)
    refusal = None
    warning = None
    for text in read_rows(data):
        assert text.words is not None
        if text.error is not None:
            if data.on_error != "skip":  # The run stops here, and says why.
                return
            continue
        num_texts += 1
        num_rows += len(text.words)
        num_repeats += sum(row.is_repeat for row in text.words)
        warning = warning or _empty_cells(text.place, text.words)
        refusal = refusal or _why_repeated(text.place, text.words, data)
        if refusal is None and earlier.may_be_continued_by(text.words):
            refusal = _why_returned(text.place, text.words, data)
        earlier.add(text.words)
        # Where nothing is joined, values come back too, but that is not the cause.
        if refusal is not None and num_rows > num_texts:
            break
    if num_texts == num_rows >= _FEWEST_TEXTS:
        raise ConfigError(
            f"{join_by_setting(data.join_by or [])} joins nothing: no neighbouring rows of "
            f"{data.source} have the same value there. Name the column that tells the texts "
            "apart, and put the rows in reading order."
        )
    if refusal is not None:
        raise DataError(refusal)
    if warning is not None:
        warn(warning)
    if num_repeats:
        say(
            f"{data.source} has {counted(num_repeats, 'row')} with the word and the position of "
            "the row before. Each such word is scored once."
        )


def _empty_cells(place: str, rows: list[WordRow]) -> str | None:
    num_empty = sum(not row.word for row in rows)
    if not num_empty:
        return None
    return (
        f"{place}: the text that starts here has {counted(num_empty, 'row')} without a word, left "
        "out of its context. Check that no word such as NA or null was lost when the file was "
        "saved."
    )


# A text that repeats itself


def _why_repeated(place: str, rows: list[WordRow], data: DataConfig) -> str | None:
    """Return the refusal of a text that repeats itself, unless its positions show that it does."""
    if not _repeats_itself(words_of(rows)) or word_positions(rows, data) is not None:
        return None
    advice = "If so, give each word one row, or give its neighbouring rows one number in a column "
    advice += "'position'."
    reader = _column_of_readers(rows)
    if reader is not None:
        advice = f"If so, set {join_by_setting([*(data.join_by or []), reader])}."
    return (
        f"{place}: the text that starts here repeats itself, as if it had rows for several "
        f"readers, and a repeated word is hardly a surprise. {advice} If the text really repeats, "
        "number all its words, from first to last, in a column 'position'."
    )


def _repeats_itself(words: list[str]) -> bool:
    """Tell whether most words are doubled, or much of the text stands there again."""
    run_lengths = [len(list(run)) for _, run in groupby(words)]
    num_doubled = len(words) - len(run_lengths)
    if num_doubled >= 3 and 2 * num_doubled >= len(words):
        return True
    if run_lengths and min(run_lengths) > 1:
        return True
    # Only a text made of copies of a shorter one lies inside itself written twice.
    if len(words) > 1 and _contains([*words[1:], *words[:-1]], words):
        return True
    # Readers who skip words have other openings, but most of their phrases in common.
    phrases = list(zip(words, words[1:], words[2:], words[3:], strict=False))
    num_repeated = len(phrases) - len(set(phrases))
    if num_repeated >= 3 and 4 * num_repeated >= len(phrases):
        return True
    opening = words[: min(_REPEATED_OPENING, len(words) // 2)]
    return len(opening) >= 3 and _contains(words[len(opening) :], opening)


def _contains(words: list[str], part: list[str]) -> bool:
    return f" {' '.join(part)} " in f" {' '.join(words)} "


def _column_of_readers(rows: list[WordRow]) -> str | None:
    """Return a column that divides the rows into readings of one text, which may end early."""
    for name in rows[0].cells:
        readings = _divided_by(name, rows)
        whole = max(readings, key=len)
        if len(whole) < 2 or _repeats_itself(whole):
            continue
        if all(reading == whole[: len(reading)] for reading in readings):
            return name
    return None


def _divided_by(column: str, rows: list[WordRow]) -> list[list[str]]:
    """Return the words of each run of rows with one value in the column."""
    runs = groupby(rows, lambda row: cell_text(row.cells, column))
    return [words_of(run) for _, run in runs]


# A value that comes back


def _folded_key(rows: list[WordRow], data: DataConfig) -> tuple[str, ...]:
    """Return a text's values without their spelling, as a slip in typing one divides the text."""
    values = text_key(rows[0].cells, data)
    return tuple(unicodedata.normalize("NFKC", value).casefold().rstrip(".") for value in values)


class _EarlierTexts:
    """These are the texts so far, as far as is needed to tell a new one from a second piece."""

    def __init__(self, data: DataConfig) -> None:
        self._data = data
        self._hashes: set[int] = set()  # of each text with its value
        self._first_positions: dict[tuple[str, ...], int | None] = {}  # by value

    def add(self, rows: list[WordRow]) -> None:
        key = _folded_key(rows, self._data)
        self._hashes.add(hash((key, *words_of(rows))))
        if key not in self._first_positions:
            self._first_positions[key] = self._first_position(rows)

    def may_be_continued_by(self, rows: list[WordRow]) -> bool:
        """Say whether the rows have an earlier text's value, and nothing shows them to be whole."""
        key = _folded_key(rows, self._data)
        if key not in self._first_positions or is_marked_new(rows[0].cells):
            return False
        if hash((key, *words_of(rows))) in self._hashes:  # It is only another reader's.
            return False
        start = self._first_position(rows)
        return start is None or start != self._first_positions[key]

    def _first_position(self, rows: list[WordRow]) -> int | None:
        """Return the position at which the rows start, if they have positions and skip none."""
        positions = word_positions(rows, self._data)
        if positions is None or positions[-1] - positions[0] >= len(set(positions)):
            return None
        return positions[0]


def _why_returned(place: str, rows: list[WordRow], data: DataConfig) -> str:
    """Return the refusal of rows that have an earlier text's value, but other words."""
    join_by = data.join_by or []
    key = text_key(rows[0].cells, data)
    values = " with ".join(
        f"{name} {value[:40]!r}" for name, value in zip(join_by, key, strict=True)
    )
    advice = f"give it a value of its own, or a true {NEW_TEXT} in its first row"
    column = _column_that_differs(_first_text_with(_folded_key(rows, data), data), rows, data)
    if column is not None:
        advice = f"set {join_by_setting([*join_by, column])}"
    return (
        f"{place}: {values} comes back with other words, after other values, in another spelling "
        "or in another file. If they belong to the earlier text, put all of its words in one file, "
        f"in reading order and under one value. If they are a whole text of their own, {advice}."
    )


def _first_text_with(key: tuple[str, ...], data: DataConfig) -> list[WordRow]:
    for text in read_rows(data):
        if text.error is None and text.words and _folded_key(text.words, data) == key:
            return text.words
    raise DataError(f"{data.source} changed while it was read.")


def _column_that_differs(
    earlier: list[WordRow], later: list[WordRow], data: DataConfig
) -> str | None:
    """Return a column that has one value throughout each of two texts, and not the same one."""
    if len(earlier) == 1 and len(later) == 1:  # Any column would seem to.
        return None
    joined = {fold(name) for name in data.join_by or ()}
    for name in later[0].cells:
        if fold(name) in joined or name == word_column(later[0].cells, data):
            continue
        before = {cell_text(row.cells, name) for row in earlier}
        after = {cell_text(row.cells, name) for row in later}
        is_constant = len(before) == len(after) == 1 and "" not in before | after
        if is_constant and before != after:
            return name
    return None
