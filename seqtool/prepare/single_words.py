"""Check data that has one word to a row: it needs `data.join_by`, and that must fit it."""

from __future__ import annotations

import json
import re
import shlex
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby, islice, pairwise

from seqtool.config import DataConfig
from seqtool.data.columns import ColumnMap, fold, lookup, named_columns, setting
from seqtool.data.readers import read_rows, read_whole_rows
from seqtool.data.readers.selection import has_shape
from seqtool.data.readers.word_rows import is_marked_new, text_key, word_column
from seqtool.errors import BadRecord, ConfigError, DataError, counted, did_you_mean
from seqtool.messages import warn
from seqtool.types import Row

_FIRST_ROWS = 200
_FEWEST_WORDS = 5  # Fewer different words show nothing, unless their column is called "word".
_LONGEST_WORD = 24  # characters
_REPEATED_OPENING = 8  # words
# Letters, which may have hyphens, apostrophes or dots among them; a number; or only punctuation.
_WORD = re.compile(r"\W*([^\W\d_]+(\W{1,2}[^\W\d_]+)*|\d{1,4}|)\W*")
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
_NAMES_A_TEXT = re.compile(r"item|text|story|sent|passage|doc|article|trial|stim")


def check_word_rows(data: DataConfig) -> None:
    """Refuse the words of running text without `data.join_by`, and a setting that cannot work."""
    if data.joins_words:
        _check_settings(data)
        _check_columns(data)
        _check_texts(data)
    elif data.join_by is None and data.text is None:
        _check_for_single_words(data)


def _check_for_single_words(data: DataConfig) -> None:
    column = _column_of_words(data)
    if column is None:
        return
    rows = list(_first_rows(read_whole_rows(data, [column]), data))
    candidates = _columns_with_runs(rows, column)
    cause = f"{data.source} has one word to a row, so each would be scored without its context."
    separate = "data.join_by=none"
    if not any(has_shape(row.fields, data) for row in rows):
        separate += f" {setting('text', column)}"
    if candidates:
        raise DataError(
            f"{cause} Name the column that tells the texts apart, as in "
            f"{_join_by(candidates[0])}. To score each word by itself, set {separate}."
        )
    warn(
        f"{cause} If they are running text, add a column that numbers the texts, and name it with "
        f"data.join_by. If not, set {separate}."
    )


def _column_of_words(data: DataConfig) -> str | None:
    """Return the column that would be scored, if the first rows have single words in it."""
    rows = read_rows(data)
    first = next(rows)
    if first.size >= data.max_record_bytes:
        return None
    if has_shape(first.fields, data):
        rows = chain([first], rows)
    else:  # Under a title, only the column's name may mark the header.
        rows = read_whole_rows(data, ["word"])
    columns = ColumnMap(data.columns)
    column = None
    words = []
    num_others = 0
    for row in _first_rows(rows, data):
        column = _text_column(row, columns, data)
        if column is None:
            return None
        cell = lookup(row.fields, column)
        text = "" if cell is None else str(cell).strip()
        if _is_word(text):
            words.append(text)
        else:
            num_others += 1
        # Some corpora have a few cells of several words. Ordinary data ends the search at once.
        if len(text) > 4 * _LONGEST_WORD or num_others > 2 + len(words) // 10:
            return None
    spelled = {word for word in words if sum(map(str.isalpha, word)) > 1}
    fewest = 2 if fold(column) == "word" else _FEWEST_WORDS
    if len(spelled) < fewest or 4 * num_others > len(words):
        return None
    return column


def _first_rows(rows: Iterable[Row], data: DataConfig) -> Iterator[Row]:
    """Yield the readable ones among the first rows. The run itself reports any fault."""
    with suppress(DataError):
        for row in islice(rows, _FIRST_ROWS):
            if row.size >= data.max_record_bytes:  # Finding the end of such a record is slow.
                return
            if row.error is None:
                yield row


def _text_column(row: Row, columns: ColumnMap, data: DataConfig) -> str | None:
    """Return the column that a row would be scored by, or None if it is no plain text."""
    try:
        key_map, _, _ = columns.read(row.fields)
    except BadRecord:
        return word_column(row.fields, data)
    if key_map.form != "text":
        return None
    return key_map.names["text"]


def _is_word(cell: str) -> bool:
    """Tell a word from a phrase, a code, and a sentence in a script that has no spaces."""
    if len(cell) > _LONGEST_WORD or len(cell.split()) > 1:
        return False
    letters = ""
    for character in cell:
        if unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS):
            return False
        if not unicodedata.category(character).startswith("M"):  # `\w` leaves out vowel signs.
            letters += character
    return _WORD.fullmatch(letters) is not None


def _columns_with_runs(rows: list[Row], words_column: str) -> list[str]:
    """Return the columns whose value stays the same over several rows, the likeliest first."""
    if not rows:
        return []
    names = []
    for name in rows[0].fields:
        values = [row.fields.get(name) for row in rows]
        if name == words_column or values[0] in (None, ""):
            continue
        num_runs = len(list(groupby(values)))
        # Labels in a random order make runs of two rows on average.
        shortest_mean = 2 if _NAMES_A_TEXT.search(fold(name)) else 4
        if len(rows) >= shortest_mean * num_runs:
            names.append(name)
    return sorted(names, key=lambda name: not _NAMES_A_TEXT.search(fold(name)))


def _join_by(column: str) -> str:
    """Write the setting, quoted where a shell or Hydra would misread the name."""
    if column.isascii() and column.isidentifier():
        return f"data.join_by={column}"
    return shlex.quote(f"data.join_by={json.dumps(column, ensure_ascii=False)}")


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
    """Refuse a table that lacks the words' column, or that of `data.join_by`."""
    join_by = str(data.join_by)
    rows = list(_first_rows(read_whole_rows(replace(data, limit=None), ()), data))
    if not rows:
        return
    names = [str(name) for name in rows[0].fields]
    listed = f" Its columns are {', '.join(map(repr, names[:12]))}."
    if not any(text_key(row.fields, data) for row in rows):
        hint = did_you_mean(join_by, set(names) - {join_by}) or listed
        raise ConfigError(f"data.join_by: {data.source} has no values under {join_by!r}.{hint}")
    column = word_column(names, data)
    has_words = column is not None and any(
        lookup(row.fields, column) not in (None, "") for row in rows
    )
    if not has_words or fold(column) == fold(join_by):
        raise ConfigError(
            f"data.join_by={join_by} needs another column of {data.source} that holds the words. "
            f"Name it with data.columns.text.{listed}"
        )


def _check_texts(data: DataConfig) -> None:
    """Refuse a column that joins nothing, and warn once of each sign that texts are not whole."""
    num_texts = num_rows = 0
    warnings: dict[str, str] = {}  # by their kind
    hashes: dict[str, int] = {}  # of the latest text with each value
    for text in read_rows(data):
        assert text.words is not None
        if text.error is not None:
            if data.on_error != "skip":  # The run stops here, and says why.
                return
            continue
        num_texts += 1
        num_rows += len(text.words)
        for kind, doubt in _doubts(text, data, hashes):
            warnings.setdefault(kind, f"{text.place}: {doubt}")
    if num_texts == num_rows >= _FEWEST_WORDS:
        raise ConfigError(
            f"data.join_by={data.join_by} joins nothing: no neighbouring rows of {data.source} "
            "have the same value there. Name the column that tells the texts apart, and put the "
            "rows in reading order."
        )
    for warning in warnings.values():
        warn(warning)


def _doubts(text: Row, data: DataConfig, hashes: dict[str, int]) -> Iterator[tuple[str, str]]:
    """Yield the kind and the words of each doubt about a text, and add its hash to `hashes`."""
    assert text.words is not None
    words = [row.word for row in text.words if row.word]
    key = text_key(text.words[0].cells, data)
    if len(words) < len(text.words):
        empty = counted(len(text.words) - len(words), "row")
        yield (
            "empty",
            f"the text that starts here has {empty} without a word, left out of its context. "
            "Check that no word such as NA or null was lost when the file was saved.",
        )
    digest = hash(tuple(words))
    # The same text again is only another reader's.
    if hashes.get(key, digest) != digest and not is_marked_new(text.words[0].cells):
        yield (
            "returns",
            f"{data.join_by} {key[:40]!r} comes back after other values or in another file, and "
            "starts a new text here. If it continues the earlier one, put the rows in one file, "
            "in reading order.",
        )
    hashes[key] = digest
    if _repeats_itself(words):
        yield (
            "repeats",
            "the text that starts here repeats itself, as if it had rows for several readers, and "
            "a repeated word is hardly a surprise. Give each word of a text one row.",
        )


def _repeats_itself(words: list[str]) -> bool:
    """Tell whether most words are doubled, or the whole text stands there several times."""
    num_doubled = sum(word == following for word, following in pairwise(words))
    if num_doubled >= 3 and 2 * num_doubled >= len(words):
        return True
    opening = words[: min(_REPEATED_OPENING, len(words) // 2)]
    if len(opening) < 3:
        return False
    return f" {' '.join(opening)} " in f" {' '.join(words[len(opening) :])} "
