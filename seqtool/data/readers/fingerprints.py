"""Hash a data set to identify it, and check that every pass reads that same data."""

from __future__ import annotations

import hashlib
import json
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from seqtool.config import Columns, DataConfig
from seqtool.data.columns import lookup
from seqtool.data.loader import in_blocks
from seqtool.data.readers.image_hashes import ImageHashes
from seqtool.data.readers.reading import read_rows, with_unread_cells
from seqtool.data.token_store import bytes_to_hash
from seqtool.errors import DataError
from seqtool.runtime.world import World
from seqtool.types import Row

_END = -1  # This stands after the last block's checksum, and is no CRC.


@dataclass(frozen=True)
class Scan:
    """A scan is all that one pass over a data set shows, so that no question needs another."""

    fingerprint: str
    fingerprint_without_id: str  # `data.columns.id` changes no score, so `compare` takes this one.
    absent_columns: frozenset[str]  # those asked for that no record has a value in
    first_keys: list[str]  # the columns of the first readable record
    # The scan holds for the same records while none of these files appears. None: it rests on
    # image files that exist, which the fingerprint covers, or on too many that are absent.
    absent_images: list[str] | None


def scan_rows(data: DataConfig, rows: Iterable[Row], columns: Iterable[str] = ()) -> Scan:
    """Hash the records with all their columns, their image files, and `data.columns`.

    Hashing records, not files, covers every setting that selects rows, stops at the limit, and
    lets data be moved, compressed or converted. Files store the hash, so never change it. Where
    its first part could miss a change to an image, it has a second one after a hyphen.
    """
    encode = json.JSONEncoder(sort_keys=True, check_circular=False, default=_hashable).encode
    names = {key: name for key, name in asdict(data.columns).items() if name is not None}
    digests = [hashlib.sha256(encode(names).encode())]
    if "id" in names:
        del names["id"]
        digests.append(hashlib.sha256(encode(names).encode()))
    absent = set(columns)
    first_keys: list[str] = []
    images = ImageHashes(data.columns)
    for block in in_blocks(with_unread_cells(rows, data)):
        # The list is hashed without its brackets, so that it does not matter where blocks end.
        records = encode([_content(row) for row in block]).encode()
        for digest in digests:
            digest.update(b", ")
            digest.update(memoryview(records)[1:-1])
        images.add(block, records)
        absent = absent_columns(block, absent)
        first_keys = first_keys or _first_keys(block)
    if images.by_name:
        for digest in digests:
            digest.update(str(images.by_name).encode())
    ending = ""
    if not images.suffice_by_name():
        ending = "-" + hashlib.sha256(str(images.by_row).encode()).hexdigest()[:16]
    with_id = digests[0].hexdigest()[:16] + ending
    without_id = digests[-1].hexdigest()[:16] + ending
    return Scan(with_id, without_id, frozenset(absent), first_keys, images.absent_files())


def fingerprint(data: DataConfig, rows: Iterable[Row] | None = None) -> str:
    """Return the hash of `rows`, which are by default all those of `data`."""
    if rows is None:
        rows = read_rows(data)
    return scan_rows(data, rows).fingerprint


def absent_columns(rows: Iterable[Row], columns: Iterable[str]) -> set[str]:
    """Return the columns in which no row has a value. Reading stops once all have been seen."""
    absent = set(columns)
    for row in rows:
        absent = {column for column in absent if lookup(row.fields, column) is None}
        if not absent:
            break
    return absent


def _content(row: Row) -> object:
    """Return what is hashed of a row. Of a joined text, that is each row's word and cells."""
    if row.words:
        return [(word_row.word, word_row.cells) for word_row in row.words]
    return None if row.error else row.fields


def _first_keys(block: list[Row]) -> list[str]:
    for row in block:
        if row.fields:
            return [str(key) for key in row.fields]
    return []


class CheckedRows:
    """This stands in for a Loader's `rows`, and stops a pass whose rows differ from the first's.

    A block is handed on only once its checksum has matched, so no changed row is ever scored.
    """

    def __init__(self, read: Callable[[], Iterable[Row]], data: DataConfig) -> None:
        self._read = read
        self._path = data.source
        self._columns = data.columns
        self._checksums = array("q")  # one for each block
        self.size: int | None = None  # of all the rows, once a pass has read them

    def share(self, world: World) -> None:
        """Every rank calls this once rank 0 has taken the fingerprint, to be held to its rows."""
        self._checksums = world.from_main(self._checksums)

    def state(self) -> tuple[list[int], int | None]:
        """Return the checksums and the size that a whole pass has left, for `restore`."""
        return self._checksums.tolist(), self.size

    def restore(self, checksums: list[int], size: int | None) -> None:
        """Hold all passes to one that an earlier job has made."""
        self._checksums = array("q", checksums)
        self.size = size

    def __call__(self) -> Iterator[Row]:
        blocks = size = 0
        for block in in_blocks(self._read()):
            self._check(blocks, _checksum(block, self._columns), f"at or after {block[0].place}")
            blocks += 1
            size += sum(row.size for row in block)
            yield from block
        self._check(blocks, _END, "at its end")
        self.size = size

    def _check(self, number: int, checksum: int, where: str) -> None:
        if number == len(self._checksums):
            self._checksums.append(checksum)
        if self._checksums[number] != checksum:
            raise DataError(
                f"{self._path} changed during the run, {where}. No changed record was used.\n"
                "Put the data back as it was to resume, or add output.overwrite=true to start over."
            )


def _checksum(block: list[Row], columns: Columns) -> int:
    records = bytes_to_hash([row.words or row.fields for row in block])
    images = ImageHashes(columns)
    images.add(block, records)
    return zlib.crc32(f"{images.by_name} {images.by_row}".encode(), zlib.crc32(records))


def _hashable(value: Any) -> str:
    """Stand in for a value that JSON cannot encode."""
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)
