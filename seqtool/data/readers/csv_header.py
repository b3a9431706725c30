"""Find a table's header and delimiter in its first lines, under any titles.

csv.Sniffer goes by how often a character occurs, which prose in the cells defeats.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass

from seqtool.config import DataConfig
from seqtool.data.columns import KNOWN_KEYS
from seqtool.data.readers.pipes import DataFile
from seqtool.data.readers.selection import has_shape, named_by_user
from seqtool.errors import ConfigError, DataError, counted

HEADER_LINES = 50  # The header is one of the first so many lines.
_DELIMITERS = ",;\t|"
FENCE = "```"  # around a table that was copied from Markdown
# A number, or several words that end as a sentence does or are too many for a column's name.
_DATUM = re.compile(r"[-+]?[\d.,]+|\S+( \S+)+[.?!]|(\S+ ){5,}\S+")
_PREAMBLE = re.compile(rf"sep=.|{FENCE}\w*")  # Excel's hint, or a code fence
_USUAL_NAMES = ("question", "answer", "query", "sentence", "source", "target")


@dataclass(slots=True)
class Header:
    """A header is one line of a table, read as the names of its columns."""

    # This counts lines from 0. Under `data.header` it is the last line before the records, or -1.
    index: int
    delimiter: str
    names: list[str]
    spaced: bool  # The table is written as `a, b`, so the space is part of the delimiter.

    @property
    def number(self) -> int:
        """The line's number counts from 1, as messages do."""
        return self.index + 1


def stated_delimiter(data: DataConfig) -> str | None:
    delimiter = "\t" if data.delimiter in ("tab", "\\t") else data.delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ConfigError(f"data.delimiter is one character, or tab, not {delimiter!r}.")
    return delimiter


def stated_header(lines: list[str], usual: str, data: DataConfig, path: DataFile) -> Header:
    """Return the header that `data.header` gives, with a delimiter that makes rows of its width."""
    names = [name.strip() for name in data.header or ()]
    if not all(names) or len(set(names)) < len(names):
        raise ConfigError(f"data.header needs a different name for each column, not {names}.")
    delimiters = stated_delimiter(data) or usual + _DELIMITERS

    def count_fitting(delimiter: str) -> int:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return sum(len(row) == len(names) for row in rows)

    delimiter = max(delimiters, key=count_fitting)
    wanted = [name.casefold() for name in names]
    last_skipped = -1
    title_place = ""
    for index, line in enumerate(lines):
        reading = _reading(line, index, delimiter)
        cells = [cell.casefold() for cell in reading.names if cell]
        if cells == wanted:  # Some files of a data set may have the header, under any titles.
            return Header(index, delimiter, names, reading.spaced)
        if last_skipped == index - 1 and (not cells or _PREAMBLE.fullmatch(line)):
            last_skipped = index
        elif cells and len(reading.names) >= len(names):
            place = f"{path}, {_quoted_line(reading, lines)}"
            _refuse_other_header(cells, wanted, place)
            if len(names) > 1 and _is_padded_title(lines[index:], delimiter):
                title_place = title_place or place
                continue
            break
    if title_place:
        raise DataError(
            f"{title_place} looks like a title, and data.header would make a record of it. "
            "Remove it or, if it is a record, put a header row above it."
        )
    # Prose has a space after its commas too, so one line cannot tell whether the table is spaced.
    text = "\n".join(lines[last_skipped + 1 :])
    return Header(last_skipped, delimiter, names, _is_spaced(text, delimiter))


def _is_padded_title(lines: list[str], delimiter: str) -> bool:
    """Tell whether the first line is one cell that a spreadsheet padded to the table's width."""
    first, *others = csv.reader(lines, delimiter=delimiter)
    if _filled(first) != 1 or not first[0] or not any(_filled(row) > 1 for row in others):
        return False
    # In a table of two columns, only an empty row after it sets it apart from a record.
    return len(first) > 2 or not _filled(others[0])


def _refuse_other_header(cells: list[str], names: list[str], place: str) -> None:
    """Raise DataError if a table's first row names its columns, but not as `data.header` does."""
    num_alike = sum(cell == name for cell, name in zip(cells, names, strict=False))
    are_all_names = bool(cells) and set(cells) <= {*KNOWN_KEYS, *_USUAL_NAMES, *names}
    if 2 * num_alike > len(names) or are_all_names:
        raise DataError(
            f"{place} is a header, and data.header would make a record of it. Remove data.header, "
            "and name the columns with data.columns."
        )


def refuse_record_as_header(
    header: Header, lines: list[str], data: DataConfig, path: DataFile, columns: Sequence[str]
) -> None:
    """Raise DataError if the line that would be the header looks like the table's first record."""
    named = named_by_user(data, columns)
    folded = [name.casefold() for name in header.names]
    if named.intersection(folded):
        return
    # A record may have a cell such as "text", so only names that make a shape prove a header.
    if has_shape(dict.fromkeys(header.names, ""), data):
        return
    if any(map(_DATUM.fullmatch, header.names)):
        raise DataError(
            f"{path} seems to have no header: {_quoted_line(header, lines)} "
            f"looks like a record of {counted(len(header.names), 'column')}. Give each a name, as "
            "in 'data.header=[prompt,completion]'. If that line is the header, name the columns "
            "to read, as with data.columns.text."
        )


def find_header(
    lines: list[str], usual: str, data: DataConfig, path: DataFile, columns: Sequence[str] = ()
) -> Header | None:
    """Return the first line that names known columns, else the first line of all."""
    named = named_by_user(data, columns)
    known = {*KNOWN_KEYS, *named}
    delimiters = stated_delimiter(data) or usual + _DELIMITERS

    readings: list[Header] = []
    for index, line in enumerate(lines):
        reading = _best_reading(line, index, delimiters, known)
        if any(reading.names):
            readings.append(reading)
    if not readings:
        return None
    top = readings[0]
    candidates = [reading for reading in readings if _may_be_header(reading, lines, known)]
    if not candidates:
        return top

    best, *later = candidates
    if top is not best and _filled(top.names) == _filled(best.names):
        _check_is_title(top, best, lines, known, named, path)
    for header in later:  # A title can hold a known word too.
        in_a_cell = sum(line.count('"') for line in lines[best.index : header.index]) % 2 == 1
        same_table = header.delimiter == best.delimiter and len(header.names) == len(best.names)
        if in_a_cell or same_table or _count_among(best, named) > _count_among(header, named):
            continue
        if _count_among(header, known) > _count_among(best, known) and fits_the_rows(header, lines):
            _check_is_title(best, header, lines, known, named, path)
            best = header
    return best


def _may_be_header(header: Header, lines: list[str], known: set[str]) -> bool:
    num_known = _count_among(header, known)
    if num_known == _filled(header.names):
        return True
    # A record may have a cell such as "text" too, under a header of unknown names.
    return num_known > 0 and not _follows_a_row(header, lines)


def _check_is_title(
    above: Header,
    header: Header,
    lines: list[str],
    known: set[str],
    named: set[str],
    path: DataFile,
) -> None:
    """Raise DataError if the line `above` could be the header as well.

    Lines above the header are dropped, so they must not look like a table themselves. `known` are
    all the columns that could be read, and `named` are those of them that the user named.
    """
    if lines[above.index].startswith(("#", FENCE)):
        return
    between = lines[above.index + 1 : header.index]
    width = _filled(above.names)

    signs_of_a_table = 0
    for row in csv.reader(between, delimiter=above.delimiter):
        if _filled(row) == width or (width == 1 and _filled(row) > 1):
            signs_of_a_table += 1
    if _count_among(above, known) == width:
        signs_of_a_table += 1
    is_set_off_by_gap = bool(between) and not between[-1].strip(_DELIMITERS + ' "')
    if not is_set_off_by_gap:
        signs_of_a_table += 1

    if signs_of_a_table > 1 and _count_among(header, named) <= _count_among(above, named):
        raise DataError(
            f"{path}: {_quoted_line(above, lines)} and {_quoted_line(header, lines)} "
            "could each be the header. Name a column of the right one with data.columns, such as "
            "data.columns.text=<name>, or remove the titles."
        )


def _best_reading(line: str, index: int, delimiters: str, known: set[str]) -> Header:
    """Read a line with the delimiter that gives the most known names, and then the most cells."""
    readings = [_reading(line, index, delimiter) for delimiter in delimiters]
    return max(readings, key=lambda header: (_count_among(header, known), len(header.names)))


def _reading(line: str, index: int, delimiter: str) -> Header:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return Header(index, delimiter, [cell.strip() for cell in cells], _is_spaced(line, delimiter))


def _is_spaced(text: str, delimiter: str) -> bool:
    """Tell whether the text has delimiters other than tabs, and a space follows every one."""
    count = text.count(delimiter)
    return delimiter != "\t" and count > 0 and count == text.count(delimiter + " ")


def _quoted_line(header: Header, lines: list[str]) -> str:
    return f"line {header.number} ({lines[header.index][:40]!r})"


def _count_among(header: Header, columns: set[str]) -> int:
    return sum(name.casefold() in columns for name in header.names)


def _filled(cells: list[str]) -> int:
    """Count the cells that are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def _follows_a_row(header: Header, lines: list[str]) -> bool:
    """Tell whether the line above is as wide and at least as full, as in the midst of a table."""
    if header.index == 0:
        return False
    above = next(csv.reader([lines[header.index - 1]], delimiter=header.delimiter), [])
    return _filled(above) >= _filled(header.names) and len(above) == len(header.names)


def fits_the_rows(header: Header, lines: list[str]) -> bool:
    """Tell whether most of the rows below the header have its width."""
    rows = csv.reader(lines[header.index + 1 :], delimiter=header.delimiter)
    fits = [len(row) == len(header.names) for row in rows if _filled(row)]
    return 2 * sum(fits) > len(fits)
