"""Refuse data with one word to a row, whose words would each be scored without their context."""

from __future__ import annotations

import re
import unicodedata
from itertools import chain, groupby

from seqtool.config import DataConfig
from seqtool.data.columns import ColumnMap, fold, lookup, setting
from seqtool.data.readers import read_rows, read_whole_rows
from seqtool.data.readers.selection import has_shape
from seqtool.data.readers.word_rows import word_column
from seqtool.errors import BadRecord, DataError
from seqtool.prepare.joined_words import check_joined_words, first_rows, join_by_setting
from seqtool.types import Row

_FEWEST_WORDS = 5  # Fewer different words show nothing, unless their column is called "word".
_LONGEST_WORD = 24  # characters
_SHORTEST_LIST = 100  # words
_SENTENCE_ENDS = tuple(".!?…।؟")
_CLOSING_MARKS = "\"')”’»"
# Letters, which may have hyphens, apostrophes or dots among them; a number; or only punctuation.
_WORD = re.compile(r"\W*([^\W\d_]+(\W{1,2}[^\W\d_]+)*|\d{1,4}|)\W*")
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
_NAMES_A_TEXT = re.compile(r"item|text|story|sent|passage|doc|article|trial|stim")


def check_word_rows(data: DataConfig, separator: str | None = None) -> None:
    """Refuse the words of running text without `data.join_by`, and a setting that cannot work.

    `separator` is `protocol.join`. A space makes running text of the rows, unless they have groups.
    """
    is_running_text = separator == " " and data.group_by is None
    if data.joins_words:
        check_joined_words(data)
    elif not data.join_by and data.text is None and not is_running_text:
        _check_for_single_words(data)


def _check_for_single_words(data: DataConfig) -> None:
    column = _column_of_words(data)
    if column is None:
        return
    rows = list(first_rows(read_whole_rows(data, [column]), data))
    candidates = _columns_with_runs(rows, column)
    cause = f"{data.source} has one word to a row, so each would be scored without its context."
    joined = "If they are running text, add a column that numbers the texts, and name it with "
    joined += "data.join_by."
    if candidates:
        joined = "Name the column that tells the texts apart, as in "
        joined += f"{join_by_setting(candidates[:1])}."
    separate = "data.join_by=none"
    if not any(has_shape(row.fields, data) for row in rows):
        separate += f" {setting('text', column)}"
    raise DataError(f"{cause} {joined} To score each word by itself, set {separate}.")


def _column_of_words(data: DataConfig) -> str | None:
    """Return the column that would be scored, if its first rows look like the words of a text."""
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
    for row in first_rows(rows, data):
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
    if len(spelled) < fewest or 4 * num_others > len(words) or _stand_alone(words):
        return None
    return column


def _stand_alone(words: list[str]) -> bool:
    """Tell replies such as "Yes.", and a list of names or terms, from the words of a text."""
    num_sentences = sum(word.rstrip(_CLOSING_MARKS).endswith(_SENTENCE_ENDS) for word in words)
    if 2 * num_sentences > len(words):
        return True
    # A text of this length uses some word twice.
    return len(set(map(str.casefold, words))) == len(words) >= _SHORTEST_LIST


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
