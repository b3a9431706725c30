"""Read CSV and TSV. Every cell stays the text that it is: `007` and `NA` are never retyped.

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
from seqtool.data.readers.word_rows import word_column
from seqtool.errors import BadRecord, DataError

Numbered = tuple[int, bytes | Overlong]

_NO_DELIMITER = "\udfff"  # No decoded text holds a lone surrogate.
_BARE_RETURN = "a cell holds a carriage return, and is not quoted"
_BAD_QUOTES = 'a quoted cell is not closed, or has a " inside that is not written as ""'


def read_table(
    path: DataFile, data: DataConfig, usual_delimiter: str, columns: Sequence[str], keep: KeepText
) -> Iterator[RawRow]:
    """Yield a table's rows. `columns` are expected in the header, besides those in `data`."""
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
    if len(head) >= CHUNK and header.index == head.count(b"\n"):
        raise DataError(
            f"{path}, line {header.number}: the header does not end within the file's first "
            f"{CHUNK // 1024} KiB. If the file is no table, set data.format."
        )
    if not data.header:
        refuse_record_as_header(header, stripped, data, path, columns)
    names = _column_names(header, path)
    # With one column, no delimiter was seen, and a comma in a row can only be part of its text.
    if len(names) == 1 and not data.delimiter:
        header.delimiter = _NO_DELIMITER
    crlf = first_lines[max(header.index, 0)].endswith("\r")
    source = _Lines(chunks, header.index + 1, crlf, data.max_record_bytes)
    # A row may stop short of columns that have no name, but must reach the last that has one.
    needed = max(number for number, name in enumerate(header.names, 1) if name)
    unnamed = [name for name, written in zip(names, header.names, strict=True) if not written]

    fenced = any(line.startswith(FENCE) for line in first_lines[: header.index + 1])
    quoting = _quoting(header, first_lines, data)

    words_at = None
    if data.joins_words and quoting != "csv":
        quoting = "tsv"  # No word spans lines, so quotes around whole rows are text.
        column = word_column(names, data)
        if column in names:
            words_at = names.index(column)

    for number, cells, size in _records(source, header, path, quoting):
        place = f"line {number}"
        if words_at is not None and isinstance(cells, list):
            cells = _with_quoted_word(cells, source, names, words_at, data, f"{path}, {place}")
        if isinstance(cells, str):
            keep(source.text())
            yield place, cells, 0
        elif fenced and cells == [FENCE]:
            continue
        elif len(names) > 1 and (cells == header.names or not any(map(str.strip, cells))):
            continue  # This is a spreadsheet's empty row, or the header of a second file joined on.
        elif len(cells) < needed or any(cells[len(names) :]):
            if len(cells) > needed:
                hint = f"; quote a cell that holds {header.delimiter!r}"
            else:
                hint = ""
            keep(source.text())
            what = "data.header" if data.header else "the header"
            yield place, f"{what} has {len(names)} columns, this row {len(cells)}{hint}", 0
        else:
            fields = TableCells(zip(names, cells, strict=False))
            for name in unnamed:
                if fields.get(name) == "":
                    del fields[name]
            yield place, fields, size


def _quoting(header: Header, first_lines: list[str], data: DataConfig) -> str:
    """Return "csv" if quotes surely enclose cells, and otherwise leave it to `data.format`."""
    if header.delimiter != "\t":
        return "csv"
    # Many TSV files quote nothing. One with quotes in its header does quote.
    if header.index >= 0 and '"' in first_lines[header.index]:
        return "csv"
    return data.format


def _with_quoted_word(
    cells: list[str], source: _Lines, names: list[str], words_at: int, data: DataConfig, place: str
) -> list[str]:
    """Give a tab-separated row back the quotes that are its word's own, as in `"Yes,"`."""
    written = source.text().decode().removesuffix("\r").split("\t")
    if len(source.taken) > 1 or len(written) != len(names):
        return cells
    if len(cells) < len(names):  # Quotes in two cells have enclosed the tabs between them.
        return written
    if cells[words_at] and written[words_at] == f'"{cells[words_at]}"':
        if data.format != "tsv":
            raise DataError(
                f"{place}: the quotes in {written[words_at][:40]} may be part of the word, or only "
                "enclose its cell. Set data.format=tsv to keep them, or data.format=csv to drop "
                "them."
            )
        cells[words_at] = written[words_at]
    return cells


def _column_names(header: Header, path: DataFile) -> list[str]:
    names = [name or f"column {number}" for number, name in enumerate(header.names, 1)]
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise DataError(
            f"{path}, line {header.number}: {times} columns are named {name!r}. If that line is a "
            "record, name the table's columns with data.header."
        )
    return names


class _Lines:
    """This gives csv.reader one line at a time, and keeps the lines of the current record."""

    def __init__(self, chunks: Iterable[bytes], skip: int, crlf: bool, limit: int) -> None:
        self._source = islice(enumerate(lines(chunks, limit), 1), skip, None)
        self._crlf = crlf
        self.limit = limit
        self.ahead: deque[Numbered] = deque()  # read, and put back
        self.taken: list[Numbered] = []  # by the current record
        self.size = 0

    def pull(self) -> Numbered | None:
        if self.ahead:
            return self.ahead.popleft()
        return next(self._source, None)

    def text(self) -> bytes:
        """Return the text of the current record, or nothing if it is over the limit."""
        whole_lines = [line for _, line in self.taken if isinstance(line, bytes)]
        text = b"\n".join(whole_lines)
        if len(whole_lines) < len(self.taken) or len(text) > self.limit:
            return b""
        return text

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        entry = self.pull()
        if entry is None:
            raise StopIteration
        number, line = entry
        if not self.taken and isinstance(line, bytes):
            # A second file that was joined on may start with its own byte-order mark.
            line = line.removeprefix(codecs.BOM_UTF8)
        self.taken.append((number, line))
        if isinstance(line, Overlong) or self.size + len(line) > self.limit:
            raise BadRecord(too_large(self.limit))
        self.size += len(line) + 1
        if self._crlf:  # Where rows end in CRLF, so do the lines inside a cell.
            line = line.removesuffix(b"\r")
        try:
            return line.decode() + "\n"
        except UnicodeDecodeError as error:
            raise BadRecord(not_utf8(error)) from error


def _records(
    source: _Lines, header: Header, path: DataFile, quoting: str
) -> Iterator[tuple[int, list[str] | str, int]]:
    """Yield each record's first line number, its cells or its fault, and its size.

    `quoting` says what to make of quotes around whole rows: a cell for "csv", and text for "tsv".
    """
    reader = csv.reader(
        source, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
    while True:
        source.taken = []
        source.size = 0
        try:
            cells = next(reader, None)
        except BadRecord as error:
            number = source.taken[0][0]
            if source.text():
                # The record's end is found first, so that the caller can keep all of its text.
                has_ended = _skip_open_cell(source, header.delimiter)
                yield number, str(error), 0
            else:
                # Only a caller that goes on pays for finding the end of an oversized record.
                yield number, str(error), 0
                has_ended = _skip_open_cell(source, header.delimiter)
            if not has_ended:
                raise DataError(f"{path}, line {number}: {_BAD_QUOTES}.") from error
            continue
        except csv.Error as error:
            number = source.taken[0][0]
            if header.delimiter == "\t":
                yield _first_line_unquoted(source)
            elif len(source.taken) > 1:
                # Skipping the record could lose good rows, or make rows of its pieces.
                raise DataError(f"{path}, line {number}: {_BAD_QUOTES}.") from error
            else:
                cause = _BARE_RETURN if "new-line" in str(error) else _BAD_QUOTES
                yield number, cause, 0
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
    """Read a row whose quotes are text, and put back the lines that its open quote took in."""
    (number, line), *others = source.taken
    assert isinstance(line, bytes)
    source.ahead.extendleft(reversed(others))
    del source.taken[1:]
    return number, line.decode().removesuffix("\r").split("\t"), len(line)


def _are_whole_rows(taken: list[Numbered], header: Header) -> bool:
    """Tell whether each line of a record of several would be a row of the table by itself."""
    if len(taken) == 1:
        return False
    rows = [line.split(b"\t") for _, line in taken if isinstance(line, bytes) and line.strip()]
    # A line that starts with a tab is far more likely to be indented text inside a cell.
    return all(len(row) == len(header.names) and row[0] for row in rows)


def _skip_open_cell(source: _Lines, delimiter: str) -> bool:
    """Move past a refused record, to where its quotes are even. Return False if that is unsure."""
    # The next line is pulled first, since that completes an overlong line's count of quotes.
    entry = source.pull()
    quotes = sum(_quotes(line) for _, line in source.taken)
    while quotes % 2:
        if entry is None:
            return False
        line = entry[1]
        # Lines are kept up to the limit, so that `text` is the whole record or is over the limit.
        if source.size <= source.limit + 1:
            source.taken.append(entry)
            if isinstance(line, bytes):
                source.size += len(line) + 1
            else:
                source.size += source.limit
        entry = source.pull()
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
    if isinstance(line, Overlong):
        return line.quotes
    return line.count(b'"')
