"""Parquet and Arrow, a few rows of the selected columns at a time.

Images stay as stored: {"bytes", "path"}.
"""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, repeat
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from seqtool.config import DataConfig
from seqtool.data.readers.arrow_sizes import USUAL_BYTES, plan_row_group, row_sizes, slices
from seqtool.data.readers.json_records import DECODER, too_deep
from seqtool.data.readers.pipes import DataFile
from seqtool.data.readers.selection import Selection
from seqtool.data.readers.streams import TOO_DEEP, RawRow, first_bytes, opened, too_large, unpacked
from seqtool.errors import BadRecord, DataError
from seqtool.types import Ints, NotRead


def selected(schema: pa.Schema, selection: Selection) -> list[str]:
    """The names of the columns to read. Never none, which the libraries take to mean all."""

    def is_list_of_numbers(kind: pa.DataType) -> bool:
        tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null)
        return hasattr(kind, "value_field") and any(test(kind.value_type) for test in tests)

    names = [
        each.name for each in schema if selection.takes(each.name, is_list_of_numbers(each.type))
    ]
    return names or schema.names[:1]


def read_parquet(path: DataFile, data: DataConfig, selection: Selection) -> Iterator[RawRow]:
    with _opened(path, "Parquet") as source:
        names, limit = pq.read_schema(source).names, data.max_record_bytes
        batches = parquet_batches(source, str(path), data, selection)
        yield from read_batches(batches, str(path), limit, names)


def parquet_batches(
    source: Any, name: str, data: DataConfig, selection: Selection
) -> Iterator[pa.RecordBatch | int]:
    """The selected columns of an open file. A number stands for so many oversized rows."""
    file, limit = pq.ParquetFile(source), data.max_record_bytes
    names, metadata = set(selected(file.schema_arrow, selection)), file.metadata
    # By number, since pyarrow would take a dot in a column's name for nesting.
    leaves = [at for at, (column, *_) in enumerate(file.reader.column_paths) if column in names]
    reopen = partial(
        pq.ParquetFile, source, metadata=metadata, buffer_size=USUAL_BYTES, pre_buffer=False
    )
    coded, end = reopen(read_dictionary=leaves), 0
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        rows, end = group.num_rows, end + group.num_rows
        stored = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
        # pyarrow unpacks a page whole, so an enormous cell is best known by the footer.
        enormous = rows and stored > 2 * limit * rows + USUAL_BYTES
        if enormous and (rows == 1 or selection.inverted):  # no good record is lost with them
            yield rows
        elif enormous and data.on_error != "skip":
            raise DataError(f"{name}, one of rows {end - rows} to {end - 1}: {too_large(limit)}.")
        else:
            step, kept = plan_row_group(coded, index, leaves, limit)
            reader = reopen(read_dictionary=kept).reader
            yield from reader.iter_batches(step, [index], leaves, use_threads=False)


def read_arrow(path: DataFile, data: DataConfig, selection: Selection) -> Iterator[RawRow]:
    with _opened(path, "Arrow") as source:
        is_file = first_bytes(path).startswith(b"ARROW1")
        open_ipc = pa.ipc.open_file if is_file else pa.ipc.open_stream
        schema = open_ipc(source).schema
        names = set(selected(schema, selection))
        fields = [at for at, name in enumerate(schema.names) if name in names]
        source.seek(0)
        batches = open_ipc(source, options=pa.ipc.IpcReadOptions(included_fields=fields))
        if is_file:
            batches = map(batches.get_batch, range(batches.num_record_batches))
        batches = map(_validated, batches)
        yield from read_batches(batches, str(path), data.max_record_bytes, schema.names)


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate(full=True)  # pyarrow trusts a file's offsets, and crashes on damaged ones
    return batch


@contextmanager
def _opened(path: DataFile, kind: str) -> Iterator[Any]:
    try:
        with opened(path) as file:
            if file.peek(8)[:8] == first_bytes(path, 8):
                yield file
                return
        with tempfile.TemporaryFile() as copy:  # these formats are read from their end
            copy.writelines(unpacked(path))
            copy.seek(0)
            yield copy
    except (pa.ArrowException, OSError, UnicodeError, MemoryError) as error:
        raise DataError(f"{path} is truncated, corrupt or not {kind}: {error}") from error


def read_batches(
    batches: Iterable[Any], source: str, limit: int, names: list[str] | None
) -> Iterator[RawRow]:
    """The rows of Arrow tables or record batches, as the values that JSON would give.

    `names` are all of the source's columns, if the batches may lack some.
    """
    numbers = count()
    for whole in batches:
        if isinstance(whole, int):
            yield from ((f"row {next(numbers)}", too_large(limit), 0) for _ in range(whole))
            continue
        columns = names or whole.schema.names
        for name, times in Counter(columns).most_common(1):
            if times > 1:
                raise DataError(f"{source}: {times} columns are named {name!r}.")
        sizes = row_sizes(whole)
        for start, end in slices(sizes):
            for content, size in _records(whole[start:end], columns, sizes[start:end], limit):
                yield f"row {next(numbers)}", content, size


def _records(
    batch: Any, names: list[str], sizes: Ints, limit: int
) -> Iterator[tuple[dict[str, Any] | str, int]]:
    """Convert all rows at once; where that fails, one by one, to name the row at fault."""
    try:
        if sizes.max() > limit:
            raise BadRecord(too_large(limit))
        records = _as_python(batch, names)
    except (ValueError, KeyError, OverflowError) as error:
        if batch.num_rows == 1:
            yield str(error), 0
        else:
            for row in range(batch.num_rows):
                yield from _records(batch.slice(row, 1), names, sizes[row : row + 1], limit)
    else:
        yield from zip(records, sizes.tolist(), strict=True)


def _as_python(batch: Any, names: list[str]) -> list[dict[str, Any]]:
    columns: dict[str, Iterable[Any]] = {
        name: repeat(NotRead.CELL, batch.num_rows) for name in names
    }
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        maps = "strict" if "map<" in str(column.type) else None  # asking is slower
        values = column.to_pylist(maps_as_pydicts=maps)
        convert = _converter(column.type)
        columns[name] = list(map(convert, values)) if convert else values
    return [dict(zip(names, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _converter(kind: pa.DataType) -> Callable[[Any], Any] | None:
    """What makes a value of this type plain JSON. None where it already is."""
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind) or kind == pa.uuid():
        return lambda value: None if value is None else str(value)
    if isinstance(kind, pa.JsonType):  # how `datasets` stores objects whose keys vary
        return _parse_json
    if pa.types.is_struct(kind):
        inner = {field.name: found for field in kind if (found := _converter(field.type))}
        if inner:
            return lambda value: value and value | {k: to(value[k]) for k, to in inner.items()}
    elif pa.types.is_dictionary(kind):
        return _converter(kind.value_type)
    elif pa.types.is_map(kind):
        to_key, to_item = (_converter(part) or _same for part in (kind.key_type, kind.item_type))
        return lambda value: value and {to_key(k): to_item(v) for k, v in value.items()}
    elif hasattr(kind, "value_field") and (convert := _converter(kind.value_type)):
        return lambda values: values and list(map(convert, values))
    return None


def _same(value: Any) -> Any:
    return value


def _parse_json(text: str | None) -> Any:
    if text is not None and too_deep(text.encode()):
        raise BadRecord(TOO_DEEP)
    return None if text is None else DECODER.decode(text)
