"""Read Parquet and Arrow, a few rows of the selected columns at a time.

Images stay as stored: {"bytes", "path"}.

A batch's size is bounded in bytes, but the libraries still unpack some things whole: a Parquet
page, a record batch of an Arrow file, and a row group that `data.streaming=false` caches.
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

Converter = Callable[[Any], Any]


def selected(schema: pa.Schema, selection: Selection) -> list[str]:
    """Name the columns to read: at least one, since the libraries take none to mean all."""
    names = [
        field.name
        for field in schema
        if selection.takes(field.name, _is_list_of_numbers(field.type))
    ]
    return names or schema.names[:1]


def _is_list_of_numbers(kind: pa.DataType) -> bool:
    if not hasattr(kind, "value_field"):
        return False
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null)
    return any(test(kind.value_type) for test in tests)


def read_parquet(path: DataFile, data: DataConfig, selection: Selection) -> Iterator[RawRow]:
    with _opened(path, "Parquet") as source:
        names = pq.read_schema(source).names
        batches = parquet_batches(source, str(path), data, selection)
        yield from read_batches(batches, str(path), data.max_record_bytes, names)


def parquet_batches(
    source: Any, name: str, data: DataConfig, selection: Selection
) -> Iterator[pa.RecordBatch | int]:
    """Yield the selected columns of an open file. A number stands for so many oversized rows."""
    limit = data.max_record_bytes
    file = pq.ParquetFile(source)
    names = set(selected(file.schema_arrow, selection))
    metadata = file.metadata
    # Columns are chosen by number, since pyarrow would take a dot in a name for nesting.
    leaves = [leaf for leaf, path in enumerate(file.reader.column_paths) if path[0] in names]
    reopen = partial(
        pq.ParquetFile, source, metadata=metadata, buffer_size=USUAL_BYTES, pre_buffer=False
    )
    coded = reopen(read_dictionary=leaves)
    end = 0
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        rows = group.num_rows
        end += rows
        stored = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
        # pyarrow unpacks a page whole, so an enormous cell is best known by the footer.
        enormous = rows > 0 and stored > 2 * limit * rows + USUAL_BYTES
        if enormous and (rows == 1 or selection.inverted):  # No good record is lost with them.
            yield rows
        elif enormous and data.on_error != "skip":
            raise DataError(f"{name}, one of rows {end - rows} to {end - 1}: {too_large(limit)}.")
        else:
            batch_rows, dictionary_leaves = plan_row_group(coded, index, leaves, limit)
            reader = reopen(read_dictionary=dictionary_leaves).reader
            yield from reader.iter_batches(batch_rows, [index], leaves, use_threads=False)


def read_arrow(path: DataFile, data: DataConfig, selection: Selection) -> Iterator[RawRow]:
    with _opened(path, "Arrow") as source:
        is_file = first_bytes(path).startswith(b"ARROW1")
        open_ipc = pa.ipc.open_file if is_file else pa.ipc.open_stream
        schema = open_ipc(source).schema
        names = set(selected(schema, selection))
        fields = [index for index, name in enumerate(schema.names) if name in names]
        source.seek(0)
        batches = open_ipc(source, options=pa.ipc.IpcReadOptions(included_fields=fields))
        if is_file:
            batches = map(batches.get_batch, range(batches.num_record_batches))
        batches = map(_validated, batches)
        yield from read_batches(batches, str(path), data.max_record_bytes, schema.names)


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate(full=True)  # pyarrow trusts a file's offsets, and crashes on damaged ones.
    return batch


@contextmanager
def _opened(path: DataFile, kind: str) -> Iterator[Any]:
    """Open the file so that it can seek, and turn pyarrow's errors into DataError."""
    try:
        with opened(path) as file:
            # `first_bytes` unpacks, so the two are equal only if the file is not compressed.
            if file.peek(8)[:8] == first_bytes(path, 8):
                yield file
                return
        with tempfile.TemporaryFile() as copy:  # These formats are read from their end.
            copy.writelines(unpacked(path))
            copy.seek(0)
            yield copy
    except (pa.ArrowException, OSError, UnicodeError, MemoryError) as error:
        raise DataError(f"{path} is truncated, corrupt or not {kind}: {error}") from error


def read_batches(
    batches: Iterable[Any], source: str, limit: int, names: list[str] | None
) -> Iterator[RawRow]:
    """Yield the rows of Arrow tables or record batches, as the values that JSON would give.

    `names` are all of the source's columns, if the batches may lack some.
    """
    numbers = count()
    for batch in batches:
        if isinstance(batch, int):
            for _ in range(batch):
                yield f"row {next(numbers)}", too_large(limit), 0
            continue
        columns = names or batch.schema.names
        if len(set(columns)) < len(columns):
            name, times = Counter(columns).most_common(1)[0]
            raise DataError(f"{source}: {times} columns are named {name!r}.")
        sizes = row_sizes(batch)
        for start, end in slices(sizes):
            for content, size in _records(batch[start:end], columns, sizes[start:end], limit):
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
    """Return the rows as dicts, with `NotRead.CELL` under those `names` that the batch lacks."""
    columns: dict[str, Iterable[Any]] = {
        name: repeat(NotRead.CELL, batch.num_rows) for name in names
    }
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        # Asking for maps as dicts is slower, so it is done only for a column that has maps.
        maps = "strict" if "map<" in str(column.type) else None
        values = column.to_pylist(maps_as_pydicts=maps)
        convert = _converter(column.type)
        columns[name] = list(map(convert, values)) if convert else values
    return [dict(zip(names, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _converter(kind: pa.DataType) -> Converter | None:
    """Return the function that makes a value of this type plain JSON, or None if it already is."""
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind) or kind == pa.uuid():
        return _as_text
    if isinstance(kind, pa.JsonType):  # This is how `datasets` stores objects whose keys vary.
        return _parse_json
    if pa.types.is_struct(kind):
        return _struct_converter(kind)
    if pa.types.is_dictionary(kind):
        return _converter(kind.value_type)
    if pa.types.is_map(kind):
        return _map_converter(kind)
    if hasattr(kind, "value_field"):
        return _list_converter(kind)
    return None


def _struct_converter(kind: pa.DataType) -> Converter | None:
    converters: dict[str, Converter] = {}
    for field in kind:
        converter = _converter(field.type)
        if converter is not None:
            converters[field.name] = converter
    if not converters:
        return None

    def convert_struct(value: Any) -> Any:
        if not value:
            return value
        return value | {name: convert(value[name]) for name, convert in converters.items()}

    return convert_struct


def _map_converter(kind: pa.DataType) -> Converter:
    convert_key = _converter(kind.key_type) or _same
    convert_item = _converter(kind.item_type) or _same

    def convert_map(value: Any) -> Any:
        if not value:
            return value
        return {convert_key(key): convert_item(item) for key, item in value.items()}

    return convert_map


def _list_converter(kind: pa.DataType) -> Converter | None:
    convert_item = _converter(kind.value_type)
    if convert_item is None:
        return None

    def convert_list(values: Any) -> Any:
        if not values:
            return values
        return list(map(convert_item, values))

    return convert_list


def _same(value: Any) -> Any:
    return value


def _as_text(value: Any) -> str | None:
    if value is None:
        return None
    return str(value)


def _parse_json(text: str | None) -> Any:
    if text is None:
        return None
    if too_deep(text.encode()):
        raise BadRecord(TOO_DEEP)
    return DECODER.decode(text)
