"""Keep copies of Hub data, so that later passes, other ranks and offline runs need no Hub.

A copy holds the first rows of one split at one commit, as a series of Arrow streams. It lies in
`<HF_DATASETS_CACHE>/seqtool/<source>/<commit>/`, and is named for its number of rows, or `all`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import datasets
import pyarrow as pa
import xxhash
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from seqtool.config import DataConfig
from seqtool.data.readers.paths import hub_id
from seqtool.errors import DataError
from seqtool.runtime.files import atomic_write

_MOST_BYTES = 2**30  # of one copy


class TooLarge(Exception):
    """The rows get no copy, and are streamed on every pass instead."""


def cached_commit(data: DataConfig) -> str | None:
    """Return the commit that was last read, of those that have a copy of the rows."""
    commits = [folder for folder in _source_folder(data).glob("*/") if _find(folder, data.limit)]
    if not commits:
        return None
    return max(commits, key=lambda folder: folder.stat().st_mtime_ns).name


def find_copy(data: DataConfig, commit: str) -> Path | None:
    return _find(_source_folder(data) / commit, data.limit)


def note_use(copy: Path) -> None:
    """Make this copy's commit the one that `cached_commit` gives. The cache may be read-only."""
    with suppress(OSError):
        copy.parent.touch()


def make_copy(data: DataConfig, commit: str, tables: Iterator[pa.Table]) -> Path | None:
    """Copy the lazy `tables`, and return the copy. None if they are too large, or raise TooLarge.

    Processes that share the cache take turns, so only the first of them asks the Hub.
    """
    folder = _source_folder(data) / commit
    folder.mkdir(parents=True, exist_ok=True)
    # This empty file spares later runs the attempt.
    declined = folder / f"{data.limit or 'all'}.streamed"
    with WeakFileLock(folder / ".lock"):
        if _find(folder, data.limit) is None and not declined.exists():
            try:
                _write(folder, tables, data.limit)
            except TooLarge:
                declined.touch()
    return _find(folder, data.limit)


def read_copy(copy: Path) -> Iterator[pa.Table]:
    try:
        with pa.OSFile(str(copy)) as file:
            while file.tell() < file.size():
                table = pa.ipc.open_stream(file).read_all()
                table.validate(full=True)  # pyarrow crashes on damaged offsets.
                yield table
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"The cached copy {copy} is damaged: {error}\nDelete it.") from error


def _source_folder(data: DataConfig) -> Path:
    source = repr((hub_id(data), data.revision, data.config, data.split))
    name = f"{hub_id(data).replace('/', '--')}-{xxhash.xxh3_64_hexdigest(source.encode())}"
    return Path(datasets.config.HF_DATASETS_CACHE, "seqtool", name).expanduser()


def _find(folder: Path, limit: int | None) -> Path | None:
    """Return a copy in a commit's folder that has the first `limit` rows, or with None all."""
    for copy in sorted(folder.glob("*.arrows")):
        if copy.stem == "all" or (limit is not None and int(copy.stem) >= limit):
            return copy
    return None


def _write(folder: Path, tables: Iterator[pa.Table], limit: int | None) -> None:
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    unnamed = folder / "new"  # Its name is known only once the rows are counted.
    name = "all"
    rows = 0
    with atomic_write(unnamed, "wb") as file:
        for table in tables:
            if file.tell() > _MOST_BYTES:
                raise TooLarge
            # Each table is a stream of its own, since the columns of JSON rows may vary.
            with pa.ipc.new_stream(file, table.schema, options=options) as writer:
                writer.write_table(table)
            rows += table.num_rows
            if limit is not None and rows >= limit:
                name = str(rows)
                break
    unnamed.replace(folder / f"{name}.arrows")
