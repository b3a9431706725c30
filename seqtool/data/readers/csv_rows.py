"""CSV and TSV. Every cell stays the text that it is: `007` and `NA` are never retyped.

The csv module is fed line by line, so that a bad row is named and the next one is still read.
"""

from __future__ import annotations

import codecs
import csv
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Self

from seqtool.config import DataConfig
from seqtool.data.cells import TableCells
from seqtool.data.readers.csv_header import (
    FENCE,
    HEADER_LINES,
    Header,
    find_header,
    refuse_record_as_header,
    stated_header,
)
from seqtool.data.readers.pipes import DataFile
from seqtool.data.readers.streams import (
    CHUNK,
    KeepText,
    Overlong,
    RawRow,
    as_utf8,
    has_unquoted_return,
    lines,
    not_utf8,
    peek,
    returns_as_newlines,
    too_large,
)
from seqtool.errors import BadRecord, DataError

Numbered = tuple[int, bytes | Overlong]

_NO_DELIMITER = "\udfff"  # no decoded text holds a lone surrogate
_BARE_RETURN = "a cell holds a carriage return, and is not quoted"
_BAD_QUOTES = 'a quoted cell is not closed, or has a " inside that is not written as ""'


def read_table(
    path: DataFile, data: DataConfig, usual_delimiter: str, columns: Sequence[str], keep: KeepText
) -> Iterator[RawRow]:
    """`columns` are expected in the header, beside those that `data` names."""
    # The module's own limit is global, and far below data.max_record_bytes, which is held here.
    csv.field_size_limit(2**31 - 1)
    head, chunks = peek(as_utf8(path, data.encoding), CHUNK)
    # The first line decides, since an old Mac's spreadsheet breaks lines inside a cell with `\n`.
    if has_unquoted_return(head.partition(b"\n")[0]):
        head, chunks = peek(returns_as_newlines(chunks), CHUNK)
    first_lines = head.decode(errors="replace").split("\n", HEADER_LINES)[:HEADER_LINES]
    stripped = [line.replace("\r", "") for line in first_lines]
    header: Header | None
    if data.header:
        header = stated_header(stripped, usual_delimiter, data, path)
    else:
        header = find_header(stripped, usual_delimiter, data, path, columns)
    if header is None:
        return
    if len(head) >= CHUNK and header.at == head.count(b"\n"):
        raise DataError(
            f"{path}, line {header.at + 1}: the header does not end within the file's first "
            f"{CHUNK // 1024} KiB. If the file is no table, set data.format."
        )
    if not data.header:
        refuse_record_as_header(header, stripped, data, path, columns)
    names = _column_names(header, path)
    # With one column, no delimiter was seen, and a comma in a row can only be part of its text.
    if len(names) == 1 and not data.delimiter:
        header.delimiter = _NO_DELIMITER
    crlf = first_lines[max(header.at, 0)].endswith("\r")
    source = _Lines(chunks, header.at + 1, crlf, data.max_record_bytes)
    needed = max(at for at, name in enumerate(header.names, 1) if name)
    unnamed = [name for name, given in zip(names, header.names, strict=True) if not given]

    fenced = any(line.startswith(FENCE) for line in first_lines[: header.at + 1])
    # Many TSV files quote nothing. One with quotes in its header does quote.
    may_not_quote = header.delimiter == "\t" and (
        header.at < 0 or '"' not in first_lines[header.at]
    )
    quoting = "csv" if data.format == "csv" or not may_not_quote else data.format

    for number, cells, size in _records(source, header, path, quoting):
        place = f"line {number}"
        if isinstance(cells, str):
            keep(source.text())
            yield place, cells, 0
        elif fenced and cells == [FENCE]:
            continue
        elif len(names) > 1 and (cells == header.names or not any(map(str.strip, cells))):
            continue  # a spreadsheet's empty row, or the header of a second file joined on
        elif len(cells) < needed or any(cells[len(names) :]):
            hint = f"; quote a cell that holds {header.delimiter!r}" if len(cells) > needed else ""
            keep(source.text())
            what = "data.header" if data.header else "the header"
            yield place, f"{what} has {len(names)} columns, this row {len(cells)}{hint}", 0
        else:
            fields = TableCells(zip(names, cells, strict=False))
            for name in unnamed:
                if fields.get(name) == "":
                    del fields[name]
            yield place, fields, size


def _column_names(header: Header, path: DataFile) -> list[str]:
    names = [name or f"column {at}" for at, name in enumerate(header.names, 1)]
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise DataError(
            f"{path}, line {header.at + 1}: {times} columns are named {name!r}. If that line is a "
            "record, name the table's columns with data.header."
        )
    return names


class _Lines:
    """The lines of one record at a time, as csv.reader asks for them while a cell is open."""

    def __init__(self, chunks: Iterable[bytes], skip: int, crlf: bool, limit: int) -> None:
        self._source = islice(enumerate(lines(chunks, limit), 1), skip, None)
        self._crlf, self.limit = crlf, limit
        self.ahead: deque[Numbered] = deque()  # read, and put back
        self.taken: list[Numbered] = []  # by the current record
        self.size = 0

    def pull(self) -> Numbered | None:
        return self.ahead.popleft() if self.ahead else next(self._source, None)

    def text(self) -> bytes:
        """Of the current record. Empty if it is over the limit."""
        held = [line for _, line in self.taken if isinstance(line, bytes)]
        text = b"\n".join(held)
        return text if len(held) == len(self.taken) and len(text) <= self.limit else b""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if not (entry := self.pull()):
            raise StopIteration
        if not self.taken and isinstance(entry[1], bytes):  # a joined file's mark
            entry = entry[0], entry[1].removeprefix(codecs.BOM_UTF8)
        self.taken.append(entry)
        line = entry[1]
        if isinstance(line, Overlong) or self.size + len(line) > self.limit:
            raise BadRecord(too_large(self.limit))
        self.size += len(line) + 1
        try:
            # Where rows end in CRLF, so do the lines inside a cell.
            return (line.removesuffix(b"\r") if self._crlf else line).decode() + "\n"
        except UnicodeDecodeError as error:
            raise BadRecord(not_utf8(error)) from error


def _records(
    source: _Lines, header: Header, path: DataFile, quoting: str
) -> Iterator[tuple[int, list[str] | str, int]]:
    """Each record's first line, its cells or its fault, and its size.

    `quoting` says what to make of quotes around whole rows: a cell for "csv", and text for "tsv".
    """
    reader = csv.reader(
        source, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
    while True:
        source.taken, source.size = [], 0
        try:
            cells = next(reader, None)
        except BadRecord as error:
            # Only a caller that goes on pays for finding the end of an oversized record.
            has_ended = _skip_open_cell(source, header.delimiter) if source.text() else None
            yield source.taken[0][0], str(error), 0
            if not (_skip_open_cell(source, header.delimiter) if has_ended is None else has_ended):
                raise DataError(f"{path}, line {source.taken[0][0]}: {_BAD_QUOTES}.") from error
            continue
        except csv.Error as error:
            (number, _), *others = source.taken
            if header.delimiter == "\t":
                yield _first_line_unquoted(source)
            elif others:  # skipping it could lose good rows, or make rows of its pieces
                raise DataError(f"{path}, line {number}: {_BAD_QUOTES}.") from error
            else:
                yield number, _BARE_RETURN if "new-line" in str(error) else _BAD_QUOTES, 0
            continue
        if cells is None:
            return
        number, line = source.taken[0]
        if quoting != "csv" and _are_whole_rows(source.taken, header):
            if quoting != "tsv":
                raise DataError(
                    f"{path}, lines {number} to {source.taken[-1][0]}: these are rows with stray "
                    "quotes, or one row with a quoted cell. Set data.format=tsv to read them as "
                    "rows, or data.format=csv to read them as one."
                )
            yield _first_line_unquoted(source)
        elif isinstance(line, bytes) and line.strip():
            yield number, cells, source.size


def _first_line_unquoted(source: _Lines) -> tuple[int, list[str], int]:
    """The row whose quotes are text. The lines that its open quote took in are put back."""
    (number, line), *others = source.taken
    assert isinstance(line, bytes)
    source.ahead.extendleft(reversed(others))
    del source.taken[1:]
    return number, line.decode().removesuffix("\r").split("\t"), len(line)


def _are_whole_rows(taken: list[Numbered], header: Header) -> bool:
    """Whether each line of a record of several would be a row of the table by itself."""
    if len(taken) == 1:
        return False
    rows = [line.split(b"\t") for _, line in taken if isinstance(line, bytes) and line.strip()]
    # A line that starts with a tab is far more likely to be indented text inside a cell.
    return all(len(row) == len(header.names) and row[0] for row in rows)


def _skip_open_cell(source: _Lines, delimiter: str) -> bool:
    """Move past a refused record, which ends where its quotes are even. False if that is unsure."""
    entry = source.pull()  # first, since that completes the count of an overlong line
    quotes = sum(_quotes(line) for _, line in source.taken)
    while quotes % 2:
        if entry is None:
            return False
        if (
            source.size <= source.limit + 1
        ):  # so that `text` is the whole record, or is over the limit
            source.taken.append(entry)
            source.size += len(entry[1]) + 1 if isinstance(entry[1], bytes) else source.limit
        line, entry = entry[1], source.pull()
        quotes += _quotes(line)
        if isinstance(line, bytes) and quotes % 2 == 0:
            # If the odd quote was a stray one, this one opens a cell, and good rows lay between.
            after = line.replace(b'""', b"").partition(b'"')[2].decode(errors="replace")
            if after[:1] not in ("", "\r", delimiter):
                return False
    if entry:
        source.ahead.appendleft(entry)
    return True


def _quotes(line: bytes | Overlong) -> int:
    return line.quotes if isinstance(line, Overlong) else line.count(b'"')
