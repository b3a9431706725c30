"""The files in which a stored reference keeps its head's input at every target.

    inputs.safetensors   "inputs" [targets, H]: each example's rows, in the order of scoring
    index.safetensors    "index" [4, examples], by ascending key: an example's key, its first row,
                         its number of rows, and their checksum

The rows are appended as they are scored, so the safetensors header has a fixed size and is filled
in last. Until then, the index's entries are appended to a log. Rows are handled as bytes, since
NumPy has no bf16.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from seqtool.errors import Damaged
from seqtool.runs.matching import example_key
from seqtool.runtime.files import atomic_write
from seqtool.types import Example

INPUTS = "inputs.safetensors"
INDEX = "index.safetensors"
LOG = ".index.partial"

Rows = NDArray[np.uint8]  # [targets, the bytes of a row]
_Entries = NDArray[np.uint64]

_HEADER_BYTES = 256
_ENTRY_FIELDS = 4
ENTRY_BYTES = 8 * _ENTRY_FIELDS
# Each dtype of torch's has a name in safetensors, and a size.
_DTYPES = {"float32": ("F32", 4), "bfloat16": ("BF16", 2), "float16": ("F16", 2)}


@dataclass(frozen=True)
class RowFormat:
    """A row has `width` numbers of torch's `dtype`."""

    dtype: str
    width: int

    @property
    def size(self) -> int:
        """The bytes in a row."""
        return self.width * _DTYPES[self.dtype][1]


class HeadInputs:
    """HeadInputs reads the files of a finished reference, which it maps into memory."""

    def __init__(self, folder: Path, row_format: RowFormat, advice: str) -> None:
        """`advice` says how to mend a damaged file."""
        self._path = folder / INPUTS
        self._advice = advice
        self._rows = _mapped_rows(self._path, row_format)
        index = np.memmap(folder / INDEX, "<u8", "r", offset=_HEADER_BYTES)
        self._index = np.asarray(index).reshape(_ENTRY_FIELDS, -1)

    def holds(self, example: Example) -> bool:
        return _find(self._index[0], example_key(example)) is not None

    def rows_of(self, example: Example) -> Rows | None:
        """Return a view of the example's rows, once they have passed their checksum."""
        place = _find(self._index[0], example_key(example))
        if place is None:
            return None
        rows = _verified(self._rows, self._index[:, place].tolist())
        if rows is None:
            raise Damaged(f"{self._path} is damaged: it fails a checksum. {self._advice}")
        return rows

    def is_sound(self) -> bool:
        """Read all the rows, and say whether they pass their checksums."""
        # In the order of the file, a disk reads ahead.
        for place in np.argsort(self._index[1]):
            if _verified(self._rows, self._index[:, place].tolist()) is None:
                return False
        return True


class HeadInputWriter:
    """The writer appends examples' rows, after those that an earlier attempt left intact."""

    def __init__(self, folder: Path, row_format: RowFormat) -> None:
        self._folder = folder
        self._format = row_format
        entries = self._sound_entries()
        self._earlier_keys = np.sort(entries[:, 0])
        self._num_rows = int((entries[:, 1] + entries[:, 2]).max(initial=0))
        with atomic_write(folder / LOG, "wb") as log:
            log.write(entries.tobytes())
        with (folder / INPUTS).open("ab") as file:
            file.truncate(_HEADER_BYTES + self._num_rows * row_format.size)

    def _sound_entries(self) -> _Entries:
        """Return the logged entries [examples, 4] whose rows reached the disk as they were."""
        if not (self._folder / LOG).is_file() or not (self._folder / INPUTS).is_file():
            return np.empty((0, _ENTRY_FIELDS), "<u8")
        rows = _mapped_rows(self._folder / INPUTS, self._format)
        entries = self._logged_entries()
        is_sound = [_verified(rows, entry.tolist()) is not None for entry in entries]
        return entries[np.array(is_sound, np.bool_)]

    def _logged_entries(self) -> _Entries:
        log = self._folder / LOG
        count = log.stat().st_size // ENTRY_BYTES  # A kill may have cut the last one short.
        return np.fromfile(log, "<u8", count * _ENTRY_FIELDS).reshape(count, _ENTRY_FIELDS)

    def resumes(self, example: Example) -> bool:
        """Say whether an earlier attempt has stored all that there is to store of the example."""
        if example.is_word_end:
            return True
        return _find(self._earlier_keys, example_key(example)) is not None

    def append(self, examples: Sequence[Example], rows: Rows) -> None:
        """Store `rows`, which are those of the examples' targets in order."""
        entries = []
        start = 0
        with (self._folder / INPUTS).open("ab") as file:
            for example in examples:
                count = example.num_targets
                example_rows = rows[start : start + count]
                start += count
                key = example_key(example)
                if example.is_word_end or _find(self._earlier_keys, key) is not None:
                    continue
                file.write(example_rows.data)
                entries.append([key, self._num_rows, count, _checksum(key, example_rows)])
                self._num_rows += count
        with (self._folder / LOG).open("ab") as log:
            log.write(np.array(entries, "<u8").tobytes())

    def finish(self) -> None:
        """Complete both files."""
        dtype, _ = _DTYPES[self._format.dtype]
        size = self._num_rows * self._format.size
        with (self._folder / INPUTS).open("r+b") as file:
            file.write(_header("inputs", dtype, [self._num_rows, self._format.width], size))
            file.flush()
            os.fsync(file.fileno())

        entries = self._logged_entries()
        _, firsts = np.unique(entries[:, 0], return_index=True)  # The data may repeat an example.
        index = np.ascontiguousarray(entries[firsts].T)
        with atomic_write(self._folder / INDEX, "wb") as file:
            file.write(_header("index", "U64", list(index.shape), index.nbytes))
            file.write(index.data)


def _header(name: str, dtype: str, shape: list[int], size: int) -> bytes:
    """Return the start of a safetensors file of one tensor. The format allows trailing spaces."""
    tensors = {name: {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}}
    length = _HEADER_BYTES - 8
    return length.to_bytes(8, "little") + json.dumps(tensors).encode().ljust(length)


def _mapped_rows(path: Path, row_format: RowFormat) -> Rows:
    count = (path.stat().st_size - _HEADER_BYTES) // row_format.size
    if count <= 0:  # Nothing can be mapped.
        return np.empty((0, row_format.size), np.uint8)
    return np.asarray(np.memmap(path, np.uint8, "r", _HEADER_BYTES, (count, row_format.size)))


def _find(keys: _Entries, key: int) -> int | None:
    """Return the place of `key` among the ascending `keys`, if it is there."""
    place = int(keys.searchsorted(np.uint64(key)))
    if place < len(keys) and int(keys[place]) == key:
        return place
    return None


def _verified(all_rows: Rows, entry: list[int]) -> Rows | None:
    key, first, count, checksum = entry
    rows = all_rows[first : first + count]
    if len(rows) != count or _checksum(key, rows) != checksum:
        return None
    return rows


def _checksum(key: int, rows: Rows) -> int:
    """Hash the rows with their key, so that no damaged entry can give an example other rows."""
    return xxhash.xxh3_64_intdigest(rows.reshape(-1).data, seed=key)
