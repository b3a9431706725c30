"""Finding a table's header and delimiter in its first lines, under any titles.

csv.Sniffer goes by how often a character occurs, which prose in the cells defeats.
"""

from __future__ import annotations

import csv
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from seqtool.config import DataConfig
from seqtool.data.columns import KNOWN_KEYS
from seqtool.errors import ConfigError

_DELIMITERS = ",;\t|"


@dataclass(slots=True)
class Header:
    at: int  # which of the lines it is
    delimiter: str
    names: list[str]
    spaced: bool  # written as `a, b`: the space is part of the delimiter


def stated_delimiter(data: DataConfig) -> str | None:
    delimiter = "\t" if data.delimiter in ("tab", "\\t") else data.delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ConfigError(f"data.delimiter is one character, or tab, not {delimiter!r}.")
    return delimiter


def find_header(lines: list[str], usual: str, data: DataConfig) -> Header | None:
    """The first line that names known columns, else the first line of all."""
    names = (*KNOWN_KEYS, *astuple(data.columns), data.group_by)
    known = {name.casefold() for name in names if name}
    delimiters = stated_delimiter(data) or usual + _DELIMITERS

    def count_known(header: Header) -> int:
        return sum(name.casefold() in known for name in header.names)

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
    for header in later:  # a title can hold a known word too
        in_a_cell = sum(line.count('"') for line in lines[best.at : header.at]) % 2
        same_table = (header.delimiter, len(header.names)) == (best.delimiter, len(best.names))
        if in_a_cell or same_table:
            continue
        if count_known(header) > count_known(best) and _fits_the_rows(header, lines):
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


def _fits_the_rows(header: Header, lines: list[str]) -> bool:
    rows = csv.reader(lines[header.at + 1 :], delimiter=header.delimiter)
    fits = [len(row) == len(header.names) for row in rows if _filled(row)]
    return 2 * sum(fits) > len(fits)
