"""Parquet and Arrow, a few rows at a time. Images stay as stored: {"bytes", "path"}."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from seqtool.config import DataConfig
from seqtool.data.readers.json_records import DECODER, too_deep
from seqtool.data.readers.streams import TOO_DEEP, RawRow, first_bytes, too_large, unpacked
from seqtool.errors import BadRecord, DataError

_MOST_ROWS = 1024
_MOST_BYTES = 2**20


def read_parquet(path: Path, data: DataConfig) -> Iterator[RawRow]:
    with _opened(path, "Parquet") as source:
        file = pq.ParquetFile(source, buffer_size=_MOST_BYTES, pre_buffer=False)
        yield from read_batches(_parquet_batches(file), str(path), data.max_record_bytes)


def _parquet_batches(file: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        rows = _rows_at_a_time(group.num_rows, group.total_byte_size)
        yield from file.iter_batches(rows, row_groups=[index], use_threads=False)


def read_arrow(path: Path, data: DataConfig) -> Iterator[RawRow]:
    with _opened(path, "Arrow") as source:
        if first_bytes(path).startswith(b"ARROW1"):
            file = pa.ipc.open_file(source)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pa.ipc.open_stream(source)
        yield from read_batches(map(_validated, batches), str(path), data.max_record_bytes)


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate(full=True)  # pyarrow trusts a file's offsets, and crashes on damaged ones
    return batch


@contextmanager
def _opened(path: Path, kind: str) -> Iterator[Any]:
    try:
        with open(path, "rb") as file:
            if file.peek(8)[:8] == first_bytes(path, 8):
                yield file
                return
        with tempfile.TemporaryFile() as copy:  # these formats are read from their end
            copy.writelines(unpacked(path))
            copy.seek(0)
            yield copy
    except (pa.ArrowException, OSError, UnicodeError, MemoryError) as error:
        raise DataError(f"{path} is truncated, corrupt or not {kind}: {error}") from error


def read_batches(batches: Iterable[Any], source: str, limit: int) -> Iterator[RawRow]:
    """The rows of Arrow tables or record batches, as the values that JSON would give."""
    row = 0
    for whole in batches:
        for name, times in Counter(whole.schema.names).most_common(1):
            if times > 1:
                raise DataError(f"{source}: {times} columns are named {name!r}.")
        step = _rows_at_a_time(whole.num_rows, whole.nbytes)
        for start in range(0, whole.num_rows, step):
            for content, size in _records(whole.slice(start, step), limit):
                yield f"row {row}", content, size
                row += 1


def _rows_at_a_time(rows: int, size: int) -> int:
    return max(1, min(_MOST_ROWS, rows * _MOST_BYTES // max(size, 1)))


def _records(batch: Any, limit: int) -> Iterator[tuple[dict[str, Any] | str, int]]:
    """Convert all rows at once; where that fails, one by one, to name the row at fault."""
    try:
        if (size := _size(batch)) > limit:
            raise BadRecord(too_large(limit))
        records = _as_python(batch)
    except (ValueError, KeyError, OverflowError) as error:
        if batch.num_rows == 1:
            yield str(error), 0
        else:
            for row in range(batch.num_rows):
                yield from _records(batch.slice(row, 1), limit)
    else:
        yield from zip(records, repeat(size // batch.num_rows))


def _size(batch: Any) -> int:
    # A slice of these types counts the buffers that it shares with all other rows.
    if any(word in str(kind) for kind in batch.schema.types for word in ("_view", "dictionary<")):
        return len(repr(batch.to_pylist()))
    return int(batch.nbytes)


def _as_python(batch: Any) -> list[dict[str, Any]]:
    columns = []
    for column in batch.columns:
        maps = "strict" if "map<" in str(column.type) else None  # asking is slower
        values = column.to_pylist(maps_as_pydicts=maps)
        convert = _converter(column.type)
        columns.append(list(map(convert, values)) if convert else values)
    names = batch.schema.names
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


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
