"""The hash that identifies a data set, and the check that every pass reads that same data."""

from __future__ import annotations

import hashlib
import io
import json
import os
import pickle
import re
import threading
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from seqtool.config import DataConfig
from seqtool.data.loader import in_blocks
from seqtool.data.readers.reading import read_rows, with_unread_cells
from seqtool.errors import DataError
from seqtool.runtime.world import World
from seqtool.types import Row

_IMAGE_SUFFIXES = ("png", "jpg", "jpeg", "webp", "gif", "bmp", "tif", "tiff", "avif", "ppm")
_NAMES_AN_IMAGE = re.compile(rf"\.(?:{'|'.join(_IMAGE_SUFFIXES)})".encode(), re.IGNORECASE)
_END = -1  # stands after the last block's checksum, and is no CRC


def fingerprint(data: DataConfig, rows: Iterable[Row] | None = None) -> str:
    """A hash of the records with all their columns, their image files, and `data.columns`.

    Hashing records, not files, covers every setting that selects rows, stops at the limit, and
    lets data be moved, compressed or converted. Stored in files: never change it.
    """
    encode = json.JSONEncoder(sort_keys=True, check_circular=False, default=_hashable).encode
    columns = {key: name for key, name in asdict(data.columns).items() if name is not None}
    digest = hashlib.sha256(encode(columns).encode())
    images = 0
    for block in in_blocks(with_unread_cells(read_rows(data) if rows is None else rows, data)):
        # Without its brackets, so that the hash does not depend on where blocks end.
        records = encode([None if row.error else row.fields for row in block]).encode()
        digest.update(b", ")
        digest.update(memoryview(records)[1:-1])
        # A sum, which the order of a record's keys cannot change.
        images += sum(_image_hashes(block, records))
    if images:
        digest.update(str(images).encode())
    return digest.hexdigest()[:16]


class CheckedRows:
    """Stands in for a Loader's `rows`, and stops a pass that reads other rows than the first did.

    A block is handed on only once its checksum has matched, so no changed row is ever scored.
    """

    def __init__(self, read: Callable[[], Iterable[Row]], data: DataConfig) -> None:
        self._read, self._path = read, data.source
        self._checksums = array("q")  # one for each block
        self._lock = threading.Lock()  # the progress line reads in a thread of its own
        self.size: int | None = None  # of all the rows, once a pass has read them

    def share(self, world: World) -> None:
        """Every rank calls this once rank 0 has taken the fingerprint, to be held to its rows."""
        self._checksums = world.from_main(self._checksums)

    def __call__(self) -> Iterator[Row]:
        blocks = size = 0
        for block in in_blocks(self._read()):
            self._check(blocks, _checksum(block), f"at or after {block[0].place}")
            blocks, size = blocks + 1, size + sum(row.size for row in block)
            yield from block
        self._check(blocks, _END, "at its end")
        self.size = size

    def _check(self, number: int, checksum: int, where: str) -> None:
        with self._lock:
            if number == len(self._checksums):
                self._checksums.append(checksum)
        if self._checksums[number] != checksum:
            raise DataError(
                f"{self._path} changed during the run, {where}. No changed record was used.\n"
                "Put the data back as it was to resume, or add output.overwrite=true to start over."
            )


def _checksum(block: list[Row]) -> int:
    # Pickle is several times faster than JSON here. These bytes are only hashed, never loaded.
    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.fast = True  # or the bytes would depend on which equal values are one object
    pickler.dump([row.fields for row in block])
    records = buffer.getvalue()
    return zlib.crc32(str(sum(_image_hashes(block, records))).encode(), zlib.crc32(records))


def _image_hashes(block: list[Row], records: bytes) -> Iterator[int]:
    """`records` is the block serialised, in which it is quick to see that it names no image."""
    for row in block if _NAMES_AN_IMAGE.search(records) else ():
        for file in _image_files(row.fields, row.folder or Path()):
            with file.open("rb") as stream:
                content = hashlib.file_digest(stream, "sha256").hexdigest()
            yield int(hashlib.sha256(f"{file.name} {content}".encode()).hexdigest(), 16)


def _image_files(value: Any, folder: Path) -> Iterator[Path]:
    """The existing image files that any string inside `value` names."""
    if isinstance(value, list) and set(map(type, value)) <= {int, float}:
        return  # pickled ids can spell an image's suffix by chance
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _image_files(item, folder)
    elif isinstance(value, str) and value.rpartition(".")[2].lower() in _IMAGE_SUFFIXES:
        file = folder / value.removeprefix("file://")
        if os.path.isfile(file):  # unlike Path's, False for a text too long to be a name
            yield file


def _hashable(value: Any) -> str:
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)
