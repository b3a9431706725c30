"""Finding a table's header and delimiter in its first lines, under any titles.

csv.Sniffer goes by how often a character occurs, which prose in the cells defeats.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from seqtool.config import DataConfig
from seqtool.data.columns import KNOWN_KEYS
from seqtool.data.readers.pipes import DataFile
from seqtool.data.readers.selection import has_shape, named_by_user
from seqtool.errors import ConfigError, DataError, counted

HEADER_LINES = 50  # the header is one of the first so many
_DELIMITERS = ",;\t|"
FENCE = "```"  # around a table that was copied from Markdown
# A number, or several words that end as a sentence does or are too many for a column's name.
_DATUM = re.compile(r"[-+]?[\d.,]+|\S+( \S+)+[.?!]|(\S+ ){5,}\S+")
_PREAMBLE = re.compile(rf"sep=.|{FENCE}\w*")  # Excel's hint, or a code fence
_USUAL_NAMES = ("question", "answer", "query", "sentence", "source", "target")


@dataclass(slots=True)
class Header:
    at: int  # which of the lines it is. Under `data.header`, the last before the records, or -1
    delimiter: str
    names: list[str]
    spaced: bool  # written as `a, b`: the space is part of the delimiter


def stated_delimiter(data: DataConfig) -> str | None:
    delimiter = "\t" if data.delimiter in ("tab", "\\t") else data.delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ConfigError(f"data.delimiter is one character, or tab, not {delimiter!r}.")
    return delimiter


def stated_header(lines: list[str], usual: str, data: DataConfig, path: DataFile) -> Header:
    """The header that `data.header` gives, with the delimiter that makes rows of its width."""
    names = [name.strip() for name in data.header or ()]
    if not all(names) or len(set(names)) < len(names):
        raise ConfigError(f"data.header needs a different name for each column, not {names}.")
    delimiters = stated_delimiter(data) or usual + _DELIMITERS

    def count_fitting(delimiter: str) -> int:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return sum(len(row) == len(names) for row in rows)

    delimiter = max(delimiters, key=count_fitting)
    wanted = [name.casefold() for name in names]
    last_skipped, title = -1, ""
    for at, line in enumerate(lines):
        first = next(_readings(line, at, delimiter))
        cells = [cell.casefold() for cell in first.names if cell]
        if cells == wanted:  # Some files of a data set may have the header, under any titles.
            return Header(at, delimiter, names, first.spaced)
        if last_skipped == at - 1 and (not cells or _PREAMBLE.fullmatch(line)):
            last_skipped = at
        elif cells and len(first.names) >= len(names):
            place = f"{path}, line {at + 1} ({line[:40]!r})"
            _refuse_other_header(cells, wanted, place)
            if len(names) > 1 and _is_padded_title(lines[at:], delimiter):
                title = title or place
                continue
            break
    if title:
        raise DataError(
            f"{title} looks like a title, and data.header would make a record of it. Remove it or, "
            "if it is a record, put a header row above it."
        )
    # Prose has a space after its commas too, so one line cannot tell whether the table is spaced.
    text = "\n".join(lines[last_skipped + 1 :])
    spaced = 0 < text.count(delimiter) == text.count(delimiter + " ") and delimiter != "\t"
    return Header(last_skipped, delimiter, names, spaced)


def _is_padded_title(lines: list[str], delimiter: str) -> bool:
    """Whether the first line has one cell, which a spreadsheet has padded to the table's width."""
    first, *others = csv.reader(lines, delimiter=delimiter)
    if _filled(first) != 1 or not first[0] or not any(_filled(row) > 1 for row in others):
        return False
    # In a table of two columns, only an empty row after it sets it apart from a record.
    return len(first) > 2 or not _filled(others[0])


def _refuse_other_header(cells: list[str], names: list[str], place: str) -> None:
    """Raise DataError if a table's first row names its columns, but not as `data.header` does."""
    alike = sum(cell == name for cell, name in zip(cells, names, strict=False))
    if 2 * alike > len(names) or (cells and set(cells) <= {*KNOWN_KEYS, *_USUAL_NAMES, *names}):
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
            f"{path} seems to have no header: line {header.at + 1} ({lines[header.at][:40]!r}) "
            f"looks like a record of {counted(len(header.names), 'column')}. Give each a name, as "
            "in 'data.header=[prompt,completion]'. If that line is the header, name the columns "
            "to read, as with data.columns.text."
        )


def find_header(
    lines: list[str], usual: str, data: DataConfig, path: DataFile, columns: Sequence[str] = ()
) -> Header | None:
    """The first line that names known columns, else the first line of all."""
    named = named_by_user(data, columns)
    known = {*KNOWN_KEYS, *named}
    delimiters = stated_delimiter(data) or usual + _DELIMITERS

    def count_known(header: Header, among: set[str] = known) -> int:
        return sum(name.casefold() in among for name in header.names)

    def check_is_title(above: Header, header: Header) -> None:
        """Lines above the header are dropped, so they must not look like a table themselves."""
        if lines[above.at].startswith(("#", FENCE)):
            return
        between = lines[above.at + 1 : header.at]
        rows = csv.reader(between, delimiter=above.delimiter)
        width = _filled(above.names)
        signs = sum(_filled(row) == width or width == 1 <= _filled(row) for row in rows)
        signs += count_known(above) == width
        signs += not between or bool(between[-1].strip(_DELIMITERS + ' "'))  # no gap sets it off
        if signs > 1 and count_known(header, named) <= count_known(above, named):
            raise DataError(
                f"{path}: line {above.at + 1} ({lines[above.at][:40]!r}) and line {header.at + 1} "
                f"({lines[header.at][:40]!r}) could each be the header. Name a column of the right "
                "one with data.columns, such as data.columns.text=<name>, or remove the titles."
            )

    readings = [
        max(_readings(line, at, delimiters), key=lambda each: (count_known(each), len(each.names)))
        for at, line in enumerate(lines)
    ]
    readings = [header for header in readings if any(header.names)]
    candidates = [
        header
        for header in readings
        if count_known(header) == _filled(header.names)
        # Not a record with a cell such as "text", under a header of unknown names.
        or (count_known(header) and not _follows_a_row(header, lines))
    ]
    if not candidates:
        return next(iter(readings), None)
    best, *later = candidates
    top = readings[0]
    if top is not best and _filled(top.names) == _filled(best.names):
        check_is_title(top, best)
    for header in later:  # a title can hold a known word too
        in_a_cell = sum(line.count('"') for line in lines[best.at : header.at]) % 2
        same_table = (header.delimiter, len(header.names)) == (best.delimiter, len(best.names))
        if in_a_cell or same_table or count_known(best, named) > count_known(header, named):
            continue
        if count_known(header) > count_known(best) and fits_the_rows(header, lines):
            check_is_title(best, header)
            best = header
    return best


def _readings(line: str, at: int, delimiters: str) -> Iterator[Header]:
    for delimiter in delimiters:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        spaced = 0 < line.count(delimiter) == line.count(delimiter + " ") and delimiter != "\t"
        yield Header(at, delimiter, [cell.strip() for cell in cells], spaced)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _follows_a_row(header: Header, lines: list[str]) -> bool:
    if header.at == 0:
        return False
    above = next(csv.reader([lines[header.at - 1]], delimiter=header.delimiter), [])
    return _filled(above) >= _filled(header.names) and len(above) == len(header.names)


def fits_the_rows(header: Header, lines: list[str]) -> bool:
    rows = csv.reader(lines[header.at + 1 :], delimiter=header.delimiter)
    fits = [len(row) == len(header.names) for row in rows if _filled(row)]
    return 2 * sum(fits) > len(fits)
