"""Join rows that hold one word each into texts, as `data.join_by` asks.

A text is one Row, so limits, blocks, ranks and saved progress never divide it. It carries the rows
that it was made of, which score-logprobs gives back.
"""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from seqtool.config import DataConfig
from seqtool.data.cells import TableCells, kind_of
from seqtool.data.columns import fold, lookup
from seqtool.data.readers.streams import too_large
from seqtool.errors import BadRecord
from seqtool.types import Row, WordRow

# A copy sets this key on a text's first row if the text before it has the same value.
NEW_TEXT = "seqtool_new_text"

# Reading-time corpora number a text's words under these names. Any other column that counts up may
# only number the file's rows.
_NAMES_POSITIONS = re.compile(
    r"position|zone|wnum|ia[ _.]?(id|num)|word[ _.]?(position|pos|number|num|nr|index|idx)"
)
_POSITION = re.compile(r"[0-9]{1,18}")


def word_column(names: Iterable[str], data: DataConfig) -> str | None:
    """Return the column that holds the words, or None if a row with these `names` lacks it."""
    wanted = data.columns.text
    if wanted is not None and "." in wanted:  # It may lie inside a cell.
        return wanted
    # Many corpora have a column "text" beside "word", for the whole text or for its number.
    for candidate in [wanted] if wanted else ["word", "text"]:
        for name in names:
            if name == candidate:
                return name
        for name in names:
            if fold(name) == fold(candidate):
                return name
    return None


def text_key(cells: Mapping[str, Any], data: DataConfig) -> tuple[str, ...]:
    """Return a row's values under `data.join_by`, or () if it lacks one."""
    key = tuple(cell_text(cells, name) for name in data.join_by or ())
    return key if all(key) else ()


def cell_text(cells: Mapping[str, Any], name: str) -> str:
    """Return a row's value in one column as text, or "" if it has none."""
    value = lookup(cells, name)
    if _is_null(value):
        return ""
    if isinstance(value, float) and value.is_integer():  # pandas may write 1 as 1.0.
        value = int(value)
    return unicodedata.normalize("NFC", str(value).strip())


def word_positions(words: Sequence[WordRow], data: DataConfig) -> list[int] | None:
    """Return the numbers that a column of positions gives a text's rows, or None if none does.

    The numbers must never fall, and rows with one number must have one word.
    """
    joined = {fold(name) for name in data.join_by or ()}
    names = [name for name in words[0].cells if _NAMES_POSITIONS.fullmatch(fold(name))]
    for name in sorted(names, key=lambda name: fold(name) != "position"):
        cells = [cell_text(row.cells, name).removesuffix(".0") for row in words]
        if fold(name) in joined or not all(map(_POSITION.fullmatch, cells)):
            continue
        numbered = [(int(cell), row.word) for cell, row in zip(cells, words, strict=True)]
        if all(first[0] < second[0] or first == second for first, second in pairwise(numbered)):
            return [position for position, _ in numbered]
    return None


def words_of(rows: Iterable[WordRow]) -> list[str]:
    """Return the words that a text's rows give it."""
    return [row.word for row in rows if row.word and not row.is_repeat]


def is_marked_new(cells: Mapping[str, Any]) -> bool:
    """Say whether a row has the mark NEW_TEXT. A spreadsheet or pandas may have respelt it."""
    return str(cells.get(NEW_TEXT)).strip().lower() in ("true", "1", "1.0")


def joined_texts(
    files: Iterable[Iterable[Row]], data: DataConfig, also: Sequence[str] = ()
) -> Iterator[Row]:
    """Yield a Row for each run of rows with one value. `also` names columns to give each text.

    A file's end ends a text, since files of one story each may all use the same value.
    """
    index = 0
    for rows in files:
        for text in _texts_of_file(rows, data):
            yield text.as_row(index, data, also)
            index += 1


def _texts_of_file(rows: Iterable[Row], data: DataConfig) -> Iterator[_Text]:
    text: _Text | None = None
    stray_fault = None
    for row in rows:
        key = text_key(row.fields, data)
        if text is None:
            text = _Text(row)
        elif (key and text.key and key != text.key) or is_marked_new(row.fields):
            yield text
            # A row without a value may be the end of one text or the start of the next, so it
            # spoils both.
            text = _Text(row, fault=stray_fault)
        text.key = text.key or key
        fault = text.add(row, key, data)
        stray_fault = None if key else fault
    if text is not None:
        yield text


def copied_cells(text: Row, previous: Row | None, data: DataConfig) -> list[dict[str, Any]]:
    """Return a text's rows for a copy, in which they must not run on from the `previous` text."""
    assert text.words is not None
    rows = [word.cells for word in text.words]
    if previous is None or not previous.words:
        return rows
    if text_key(previous.words[-1].cells, data) == text_key(rows[0], data):
        rows[0] = {**rows[0], NEW_TEXT: True}
    return rows


@dataclass
class _Text:
    """The rows of one text so far. One bad row spoils it, as later words would lack context."""

    first: Row
    key: tuple[str, ...] = ()
    fault: tuple[str, str] | None = None  # the place and the cause of the first
    words: list[WordRow] = field(default_factory=list)
    size: int = 0

    def add(self, row: Row, key: tuple[str, ...], data: DataConfig) -> tuple[str, str] | None:
        """Add a row, and return its fault if it has one."""
        word = ""
        fault = None
        try:
            word = _read_word(row, key, data)
        except BadRecord as error:
            fault = row.place, str(error)
        self.fault = self.fault or fault
        self.size += row.size
        if self.size <= data.max_record_bytes:
            self.words.append(WordRow(word, row.fields))
        return fault

    def as_row(self, index: int, data: DataConfig, also: Sequence[str]) -> Row:
        first = self.first
        text = Row(index, first.place, {}, None, first.folder, self.size, words=self.words)
        if self.fault is not None:
            text.place, text.error = self.fault
        elif self.size > data.max_record_bytes:
            text.error = too_large(data.max_record_bytes)
        else:
            self._mark_repeats(data)
            try:
                text.fields = self._fields(data, also)
            except BadRecord as error:
                text.error = str(error)
        return text

    def _mark_repeats(self, data: DataConfig) -> None:
        """Mark each row that has the same position as the row before it."""
        if all(row.word != following.word for row, following in pairwise(self.words)):
            return
        positions = word_positions(self.words, data) or []
        for number in range(1, len(positions)):
            if positions[number] == positions[number - 1]:
                self.words[number] = self.words[number]._replace(is_repeat=True)

    def _fields(self, data: DataConfig, also: Sequence[str]) -> dict[str, Any]:
        """Return the text, and the columns that settings name. One that varies becomes a list."""
        text_column = data.columns.text or "text"
        fields: dict[str, Any] = {text_column: " ".join(words_of(self.words))}
        join_by = data.join_by or []
        weight = data.columns.weight or "weight"
        for name in (*join_by, data.group_by, data.columns.id, weight, *also):
            if name is None or fold(name) in map(fold, fields):
                continue
            values = [lookup(row.cells, name) for row in self.words]
            if name in join_by or all(value == values[0] for value in values):
                if values[0] is not None:
                    fields[name] = values[0]
            elif name == data.group_by:
                raise BadRecord(
                    f"data.group_by groups whole texts, and {name!r} changes within this one."
                )
            else:
                fields[name] = values
        return fields


def _read_word(row: Row, key: tuple[str, ...], data: DataConfig) -> str:
    """Return the row's word, or "" if its cell is empty. Raises BadRecord."""
    if row.error is not None:
        raise BadRecord(row.error)
    if not key:
        lacking = [name for name in data.join_by or () if not cell_text(row.fields, name)]
        raise BadRecord(
            f"the row has no value under {lacking[0]!r}, so data.join_by cannot tell which text "
            "it belongs to. Fill in that column on every row."
        )
    column = word_column(row.fields, data)
    if column is None:
        raise BadRecord(f"the row has no column {data.columns.text or 'word'!r}.")
    return _as_word(row.fields, column)


def _as_word(fields: Mapping[str, Any], column: str) -> str:
    value = lookup(fields, column)
    if _is_null(value):
        return ""
    if type(value) is int:  # Unlike 3.50 or TRUE, a year has only one spelling.
        return str(value)
    if not isinstance(value, str):
        raise BadRecord(f"{column!r} must be text, not {kind_of(value)}. Save the words as text.")
    word = value.strip()
    if isinstance(fields, TableCells) and ("\n" in word or "\t" in word):
        raise BadRecord(
            f"the word {word[:30]!r} holds a line break or a tab, so a quote has most likely "
            'swallowed other cells. Enclose a word that has a " in quotes, and write it as "".'
        )
    return word


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
