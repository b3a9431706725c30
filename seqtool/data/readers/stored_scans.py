"""Keep a data set's scan in the token store, so that a later job need not parse it again."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import xxhash

from seqtool.config import DataConfig
from seqtool.config.fields import Binds, bound_settings
from seqtool.data.readers.fingerprints import CheckedRows, Scan
from seqtool.data.readers.paths import data_files, needs_datasets
from seqtool.data.readers.resolved import source_commit
from seqtool.data.token_store import TokenStore, store_key
from seqtool.errors import DataError
from seqtool.runs.outputs import image_folder
from seqtool.runtime.files import read_json, write_json

# Under `data.limit`, files are hashed only if they are small, or small beside what is read.
_ALWAYS_HASHED_BYTES = 2**28
_HASHED_BYTES_PER_ROW = 2**16


def stored_scan(
    store: TokenStore,
    data: DataConfig,
    columns: Sequence[str],
    rows: CheckedRows,
    scan: Callable[[], Scan],
) -> tuple[Scan, str | None]:
    """Return the scan of `rows`, from the store or else from `scan`, and a key to their source.

    `columns` are all those that are read or looked for by name. The key is None where the source's
    bytes do not settle what the rows are. Either way, later passes are held to the scanned rows.
    """
    stamps = _stamps(data)
    key = _source_key(data, columns)
    if key is None:
        return scan(), None
    path = store.indexes / f"scan-{key}.json"
    with suppress(DataError):  # It is absent or damaged.
        content = read_json(path)
        stored = content["scan"]
        if not any(map(os.path.isfile, stored["absent_images"])):
            rows.restore(content["checksums_of_blocks"], content["size"])
            return Scan(**stored | {"absent_columns": frozenset(stored["absent_columns"])}), key

    result = scan()
    if result.absent_images is None or _stamps(data) != stamps:
        return result, None
    checksums, size = rows.state()
    stored = asdict(result) | {"absent_columns": sorted(result.absent_columns)}
    with suppress(OSError):  # It only saves time.
        write_json(path, {"scan": stored, "checksums_of_blocks": checksums, "size": size})
    return result, key


def file_bytes(data: DataConfig) -> int:
    """Return the size of a data set's files, leaving out pipes and what `datasets` reads."""
    return sum(size for _, size, _ in _stamps(data))


def _source_key(data: DataConfig, columns: Sequence[str]) -> str | None:
    """Hash the source's bytes, and all that decides which rows are read from them."""
    content: object
    if needs_datasets(data):
        content = source_commit(data)
        if content is None:  # It is a local folder, of which `datasets` chooses the files.
            return None
    elif _is_mostly_unread(data):
        return None
    else:
        hashes = []
        for file in data_files(data):
            with file.open("rb") if isinstance(file, Path) else file.open() as stream:
                digest = hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
            folder = image_folder(file) if isinstance(file, Path) else Path.cwd()
            hashes.append((str(file), digest, str(folder)))
        content = hashes
    settings = bound_settings(data, Binds.ROWS | Binds.TOKENS | Binds.FILES)
    reading = data.max_record_bytes, data.streaming, list(columns)
    return store_key(data.path, data.text, content, settings, reading)


def _is_mostly_unread(data: DataConfig) -> bool:
    """Say whether `data.limit` may leave far more bytes than it takes. A pipe may have no end."""
    if not data.limit:
        return False
    if not all(isinstance(file, Path) for file in data_files(data)):
        return True
    return file_bytes(data) > _ALWAYS_HASHED_BYTES + data.limit * _HASHED_BYTES_PER_ROW


def _stamps(data: DataConfig) -> list[tuple[Path, int, int]]:
    """Return each file with its size and its time of change, which show a write to it."""
    if needs_datasets(data):
        return []
    stamps = []
    for file in data_files(data):
        if isinstance(file, Path):
            status = file.stat()
            stamps.append((file, status.st_size, status.st_mtime_ns))
    return stamps
