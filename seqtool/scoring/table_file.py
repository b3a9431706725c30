"""Write a table as CSV or Parquet, in memory that does not grow with its rows.

A file's header needs every column and its type, and the last record may bring a new one. So the
rows wait in a temporary file, a chunk at a time, and the table is written once all are known.
"""

from __future__ import annotations

import codecs
import json
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from seqtool.runtime.files import atomic_write

_CHUNK_BYTES = 2**22
_CELL_BYTES = 16
_EXACT_IN_FLOAT = 2**53
# A spreadsheet would run such a cell. One that already has the guard gets another, so that
# removing one apostrophe always gives the text back.
_FORMULA = r"^(['\s]*[=+\-@])"
_NEGATIVE_NUMBER = r"^-(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?$"

Cells = Mapping[str, Any]


@contextmanager
def table_file(path: Path, first: Sequence[str], last: Sequence[str]) -> Iterator[Table]:
    """Yield a table, whose .csv or .parquet file appears atomically when the block ends.

    Of the columns that some row has, `first` and `last` stand around the others.
    """
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        table = Table(spool)
        yield table
        with atomic_write(path, "wb") as file:
            table.write(file, path.suffix, first, last)


class Table:
    """A table's cells are JSON values. A list, an object or a mixed column is written as text."""

    def __init__(self, spool: IO[bytes]) -> None:
        self.rows = 0
        self._spool = spool
        self._chunks = 0
        # Each entry is some rows: the cells that they share, their columns, and their count.
        self._pending: list[tuple[Cells, Cells, int]] = []
        self._pending_bytes = 0
        self._types: dict[str, set[type]] = defaultdict(set)
        self._largest: dict[str, int] = defaultdict(int)  # of each column's integers

    def add(self, shared: Cells, columns: Mapping[str, Sequence[Any]] | None = None) -> None:
        """Add a row for each value of `columns`, all with the `shared` cells, or else one row."""
        columns = columns or {}
        count = max(map(len, columns.values()), default=1)  # The columns are equally long.
        shared = {name: _flat(value) for name, value in shared.items()}
        row_bytes = _CELL_BYTES * (len(shared) + len(columns))
        row_bytes += sum(len(value) for value in shared.values() if type(value) is str)
        step = max(1, _CHUNK_BYTES // row_bytes)
        for start in range(0, count, step):
            piece = {name: values[start : start + step] for name, values in columns.items()}
            size = min(step, count - start)
            self._pending.append((shared, piece, size))
            self._pending_bytes += size * row_bytes
            if self._pending_bytes >= _CHUNK_BYTES:
                self._flush()
        self.rows += count

    def _flush(self) -> None:
        """Move the pending rows to the temporary file, as one chunk of whole columns."""
        names: dict[str, None] = {}  # A dict keeps the order in which they first appear.
        for shared, columns, _ in self._pending:
            names.update(dict.fromkeys(chain(shared, columns)))
        chunk = {}
        for name in names:
            chunk[name] = self._pending_column(name)
            self._note_types(name, chunk[name])
        num_rows = sum(size for _, _, size in self._pending)
        pickle.dump((num_rows, chunk), self._spool)
        self._pending = []
        self._pending_bytes = 0
        self._chunks += 1

    def _pending_column(self, name: str) -> list[Any]:
        values: list[Any] = []
        for shared, columns, size in self._pending:
            if name in columns:
                values.extend(columns[name])
            else:
                values.extend(repeat(shared.get(name), size))
        return values

    def _note_types(self, name: str, values: list[Any]) -> None:
        types = set(map(type, values)) - {type(None)}
        self._types[name] |= types
        if int in types:
            largest = max(abs(value) for value in values if type(value) is int)
            self._largest[name] = max(self._largest[name], largest)

    def write(
        self, file: IO[bytes], suffix: str, first: Sequence[str], last: Sequence[str]
    ) -> None:
        self._flush()
        others = [name for name in self._types if name not in (*first, *last)]
        names = [name for name in (*first, *others, *last) if name in self._types]
        if not names:  # A table without rows still gets a header.
            names = list(first[:1])
        schema = pa.schema((name, self._arrow_type(name)) for name in names)
        is_csv = suffix == ".csv"
        if is_csv:
            file.write(codecs.BOM_UTF8)  # Without it Excel garbles accents.
            header = _guarded(pa.array(names)).to_pylist()
            schema = pa.schema(zip(header, schema.types, strict=True))
        self._spool.seek(0)
        writer_class = pa.csv.CSVWriter if is_csv else pa.parquet.ParquetWriter
        with writer_class(file, schema) as writer:
            for _ in range(self._chunks):
                # Unpickling is safe, as no other process can reach this file.
                size, chunk = pickle.load(self._spool)
                if not size:
                    continue
                arrays = []
                for name, kind in zip(names, schema.types, strict=True):
                    array = _array(chunk.get(name) or [None] * size, kind)
                    if is_csv:
                        array = _guarded(array)
                    arrays.append(array)
                writer.write_batch(pa.record_batch(arrays, schema=schema))

    def _arrow_type(self, name: str) -> Any:
        """Return the type that holds every value of a column exactly. Text is the last resort."""
        types = self._types[name]
        largest = self._largest[name]
        if types == {bool}:
            return pa.bool_()
        if types == {int} and largest < 2**63:
            return pa.int64()
        if float in types and types <= {int, float} and largest <= _EXACT_IN_FLOAT:
            return pa.float64()
        return pa.string()


def _flat(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return value


def _array(values: list[Any], kind: Any) -> Any:
    if kind == pa.string():
        values = [_utf8(value) for value in values]
    return pa.array(values, kind)


def _utf8(value: Any) -> bytes | None:
    if value is None:
        return None
    text = value if type(value) is str else json.dumps(value)
    # A lone surrogate has no UTF-8, and is spelled as its escape.
    return text.encode(errors="backslashreplace")


def _guarded(array: Any) -> Any:
    """Put an apostrophe before each text that a spreadsheet would run as a formula."""
    if array.type != pa.string():
        return array
    guarded = pc.replace_substring_regex(array, _FORMULA, r"'\1")
    # Every cell of a CSV input is text, and its negative numbers must stay numbers to R or pandas.
    return pc.if_else(pc.match_substring_regex(array, _NEGATIVE_NUMBER), array, guarded)
