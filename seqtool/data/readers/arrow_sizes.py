"""Find how many bytes Arrow and Parquet rows come to once decoded, without decoding them.

Both formats store a repeated value once, so a file of a few kilobytes can hold gigabytes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from seqtool.types import Ints

MOST_ROWS = 1024
USUAL_BYTES = 2**20  # of a batch
_MOST_BYTES = 2**24  # of a batch in which every cell is the longest of its dictionary
_OFFSET_BYTES = 4


def row_sizes(batch: Any) -> Ints:
    """Return the bytes [rows] of each row of a table or a record batch."""
    return _summed_sizes(batch.columns, batch.num_rows)


def _summed_sizes(arrays: Iterable[Any], count: int) -> Ints:
    """Return the bytes [count] of each row, over several arrays of that length."""
    total = np.zeros(count, np.int64)
    for array in arrays:
        total += _sizes(array)
    return total


def _sizes(array: Any) -> Ints:
    """Return the bytes [len(array)] of each value."""
    kind = array.type
    count = len(array)
    if not count or pa.types.is_null(kind):
        return np.zeros(count, np.int64)
    if isinstance(array, pa.ChunkedArray):
        return np.concatenate([_sizes(chunk) for chunk in array.chunks])
    if isinstance(array, pa.ExtensionArray):
        return _sizes(array.storage)
    if pa.types.is_dictionary(kind):
        return _numbers(pa.array(_sizes(array.dictionary)).take(array.indices))
    if pa.types.is_run_end_encoded(kind):
        runs = np.searchsorted(array.run_ends, array.offset + np.arange(count), "right")
        return np.asarray(_sizes(array.values)[runs])
    if pa.types.is_struct(kind):
        return _summed_sizes(array.flatten(), count)
    if hasattr(kind, "value_field") or pa.types.is_map(kind):
        return _list_sizes(array)
    if kind in (pa.string_view(), pa.binary_view()):
        # A view is four int32, of which the first is its length.
        lengths = np.frombuffer(array.buffers()[1], np.int32)[4 * array.offset :: 4][:count]
        return _OFFSET_BYTES + _numbers(pc.if_else(array.is_valid(), lengths, 0))
    if kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        return _OFFSET_BYTES + _numbers(pc.binary_length(array))
    mean_rounded_up = (array.nbytes + count - 1) // count
    return np.full(count, mean_rounded_up, np.int64)


def _list_sizes(array: Any) -> Ints:
    """Return the bytes [len(array)] of each list or map, with all of its entries."""
    if pa.types.is_fixed_size_list(array.type):
        lengths = np.full(len(array), array.type.list_size)
        starts = (array.offset + np.arange(len(array))) * lengths
    else:
        offsets = _numbers(array.offsets)
        starts = offsets[: len(array)]
        lengths = _numbers(array.sizes) if hasattr(array, "sizes") else np.diff(offsets)
    if pa.types.is_primitive(array.values.type):
        return np.asarray(_OFFSET_BYTES + lengths * array.values.type.bit_width // 8)
    # A slice of an array still has all of its values, so only the range in use is measured.
    ends = starts + lengths
    first, last = starts.min(), ends.max()
    sums = np.concatenate([[0], _sizes(array.values[first:last]).cumsum()])
    return np.asarray(_OFFSET_BYTES + sums[ends - first] - sums[starts - first])


def _numbers(array: Any) -> Ints:
    return np.asarray(array.cast(pa.int64()).fill_null(0))


def slices(sizes: Ints) -> Iterator[tuple[int, int]]:
    """Yield the start and end of runs of rows of the usual size. A larger row stands alone."""
    ends = sizes.cumsum()
    start = 0
    while start < len(sizes):
        fitting = int(np.searchsorted(ends, ends[start] - sizes[start] + USUAL_BYTES, "right"))
        end = min(max(fitting, start + 1), start + MOST_ROWS)
        yield start, end
        start = end


def plan_row_group(
    coded: pq.ParquetFile, index: int, leaves: list[int], limit: int
) -> tuple[int, list[int]]:
    """Return how many rows to decode at a time, and which `leaves` to keep as dictionaries.

    `coded` is the file, opened to read every column as a dictionary.
    """
    group = coded.metadata.row_group(index)
    # These count bytes over all of the group's rows. At worst, every value is the longest one.
    usual = worst = 0
    kept: list[int] = []
    for leaf in leaves:
        chunk = group.column(leaf)
        column = coded.schema.column(leaf)
        stored = chunk.total_uncompressed_size
        usual += stored + chunk.num_values * max(column.length, 8)
        if column.physical_type != "BYTE_ARRAY":
            continue
        longest, dictionary_bytes = stored, 0
        if stored * chunk.num_values > USUAL_BYTES and "DELTA_BYTE_ARRAY" not in chunk.encodings:
            measured = _dictionary(coded, index, leaf)
            if measured is not None:
                longest, dictionary_bytes = measured
        # One row's list may hold all of the repeats, and then no batch is small enough.
        is_in_list = column.max_repetition_level > 0
        if is_in_list and longest * chunk.num_values > limit and dictionary_bytes > stored / 2:
            kept.append(leaf)
            usual -= stored  # Every batch gets a copy of the dictionary, so few batches are best.
        else:
            worst += longest * chunk.num_values
    batches = max(usual / USUAL_BYTES, worst / _MOST_BYTES, 1)
    return max(1, min(MOST_ROWS, int(group.num_rows / batches))), kept


def _dictionary(coded: pq.ParquetFile, index: int, leaf: int) -> tuple[int, int] | None:
    """Return the bytes of a column dictionary's longest entry and of all, or None if unknown."""
    if not coded.metadata.row_group(index).column(leaf).has_dictionary_page:
        return 0, 0
    # The first value that is read brings the whole dictionary with it.
    batches = coded.reader.iter_batches(1, [index], column_indices=[leaf], use_threads=False)
    for batch in islice(batches, MOST_ROWS):
        array = batch.column(0)
        while pa.types.is_nested(array.type):
            if pa.types.is_struct(array.type):
                array = array.field(0)
            else:
                array = array.values
        if not pa.types.is_dictionary(array.type):
            return None
        sizes = _sizes(array.dictionary)
        if len(sizes):
            return int(sizes.max()), int(sizes.sum())
    return None
