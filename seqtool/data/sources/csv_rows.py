"""CSV and TSV. Every cell stays the text that it is: `007` and `NA` are never retyped."""

from __future__ import annotations

import csv
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from seqtool.config.data import DataConfig
from seqtool.data.sources.csv_header import Header, find_header
from seqtool.data.sources.found import Found, not_utf8, too_large
from seqtool.data.sources.streams import CHUNK, Overlong, as_utf8, lines, peek
from seqtool.errors import BadRecord, DataError

_HEADER_LINES = 50
_NO_DELIMITER = "\udfff"  # no decoded text holds a lone surrogate
_BAD_QUOTES = 'a quoted cell is not closed, or has a " inside that is not written as ""'


def read_table(path: Path, data: DataConfig, usual_delimiter: str) -> Iterator[Found]:
    # The module's own limit is global, and far below data.max_record_bytes, which is held here.
    csv.field_size_limit(2**31 - 1)
    head, chunks = peek(as_utf8(path, data.encoding), CHUNK)
    first_lines = head.decode(errors="replace").split("\n", _HEADER_LINES)[:_HEADER_LINES]
    header = find_header([line.replace("\r", "") for line in first_lines], usual_delimiter, data)
    if header is None:
        return
    names = _column_names(header, path)
    # With one column, no delimiter was seen, and a comma in a row can only be part of its text.
    delimiter = header.delimiter if len(names) > 1 or data.delimiter else _NO_DELIMITER
    crlf = first_lines[header.at].endswith("\r")
    records = _Records(chunks, path, delimiter, crlf, data.max_record_bytes)
    needed = max(at for at, name in enumerate(header.names, 1) if name)
    unnamed = [name for name, given in zip(names, header.names, strict=True) if not given]

    for number, cells, size in records.after(header.at + 1):
        place = f"line {number}"
        if isinstance(cells, str):
            yield place, cells, 0
        elif len(names) > 1 and (cells == header.names or not any(map(str.strip, cells))):
            continue  # a spreadsheet's empty row, or the header of a second file joined on
        elif len(cells) < needed or any(cells[len(names) :]):
            hint = f"; quote a cell that holds {delimiter!r}" if len(cells) > needed else ""
            yield place, f"the header has {len(names)} columns, this row {len(cells)}{hint}", 0
        else:
            fields = dict(zip(names, cells, strict=False))
            for name in unnamed:
                if fields.get(name) == "":
                    del fields[name]
            yield place, fields, size


def _column_names(header: Header, path: Path) -> list[str]:
    names = [name or f"column {at}" for at, name in enumerate(header.names, 1)]
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise DataError(f"{path}, line {header.at + 1}: {times} columns are named {name!r}.")
    return names


class _Records:
    """Splits lines into cells. A record takes further lines while a quoted cell is open."""

    def __init__(
        self, chunks: Iterable[bytes], path: Path, delimiter: str, crlf: bool, limit: int
    ) -> None:
        self._lines = enumerate(lines(chunks, limit), 1)
        self._again: deque[tuple[int, bytes | Overlong]] = deque()
        self._taken: list[tuple[int, bytes | Overlong]] = []
        self._path, self._delimiter, self._crlf, self._limit = path, delimiter, crlf, limit

    def after(self, header_line: int) -> Iterator[tuple[int, list[str] | str, int]]:
        """Each record's first line, its cells or its fault, and its size."""
        while entry := self._next():
            number, line = entry
            if number <= header_line or (isinstance(line, bytes) and not line.strip()):
                continue
            self._taken = [entry]
            try:
                cells = self._split(line)
            except BadRecord as error:
                yield number, str(error), 0
                self._skip_open_cell(number)
            else:
                yield number, cells, sum(map(len, cells))

    def _next(self) -> tuple[int, bytes | Overlong] | None:
        return self._again.popleft() if self._again else next(self._lines, None)

    def _split(self, line: bytes | Overlong) -> list[str]:
        text = self._decode(line, 0).removesuffix("\r")
        if not text.startswith('"') and self._delimiter + '"' not in text:
            return text.split(self._delimiter)
        try:
            return next(csv.reader(self._record_lines(), delimiter=self._delimiter, strict=True))
        except csv.Error as error:
            (number, _), *others = self._taken
            self._taken = []
            if self._delimiter == "\t":  # many TSV files quote nothing, so the quote is text
                self._again.extendleft(reversed(others))
                return text.split("\t")
            if others:  # skipping it could lose good rows, or make rows of its pieces
                raise DataError(f"{self._path}, line {number}: {_BAD_QUOTES}.") from error
            raise BadRecord(_BAD_QUOTES) from error

    def _record_lines(self) -> Iterator[str]:
        size = 0
        while True:
            line = self._taken[-1][1]
            text = self._decode(line, size)
            size += len(line) + 1 if isinstance(line, bytes) else 0
            # Where rows end in CRLF, so do the lines inside a cell.
            yield (text.removesuffix("\r") if self._crlf else text) + "\n"
            if not (entry := self._next()):
                return
            self._taken.append(entry)

    def _decode(self, line: bytes | Overlong, size_before: int) -> str:
        if isinstance(line, Overlong) or size_before + len(line) > self._limit:
            raise BadRecord(too_large(self._limit))
        try:
            return line.decode().removeprefix("" if size_before else "\ufeff")
        except UnicodeDecodeError as error:
            raise BadRecord(not_utf8(error)) from error

    def _skip_open_cell(self, number: int) -> None:
        """Move past the rest of a refused record: it ends where its quotes are even."""
        entry = self._next()  # first, since that completes the count of an overlong line
        quotes = sum(_quotes(line) for _, line in self._taken)
        while quotes % 2:
            if entry is None:
                raise DataError(f"{self._path}, line {number}: {_BAD_QUOTES}.")
            line, entry = entry[1], self._next()
            quotes += _quotes(line)
            # If the odd quote was a stray one, the next opens a cell, and good rows lay between.
            if isinstance(line, bytes) and quotes % 2 == 0 and not self._closes_a_cell(line):
                raise DataError(f"{self._path}, line {number}: {_BAD_QUOTES}.")
        if entry:
            self._again.appendleft(entry)

    def _closes_a_cell(self, line: bytes) -> bool:
        after = line.replace(b'""', b"").partition(b'"')[2].decode(errors="replace")
        return after[:1] in ("", "\r", self._delimiter)


def _quotes(line: bytes | Overlong) -> int:
    return line.quotes if isinstance(line, Overlong) else line.count(b'"')
