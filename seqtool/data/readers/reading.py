"""A data set as numbered Rows; the check that comes before, and the hash that identifies it."""

from __future__ import annotations

import codecs
import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from seqtool.config import DataConfig
from seqtool.data.loader import in_blocks
from seqtool.data.readers.csv_header import stated_delimiter
from seqtool.data.readers.csv_rows import read_table
from seqtool.data.readers.formats import format_of
from seqtool.data.readers.json_records import read_json
from seqtool.data.readers.paths import check_hub_id, data_files, hub_id, needs_datasets
from seqtool.data.readers.sets import data_sets
from seqtool.data.readers.shards import read_shard
from seqtool.data.readers.streams import RawRow
from seqtool.data.readers.text import read_text
from seqtool.errors import ConfigError, DataError
from seqtool.runtime.world import World
from seqtool.types import Row

_IMAGE_SUFFIXES = ("png", "jpg", "jpeg", "webp", "gif", "bmp", "tif", "tiff", "avif", "ppm")
_ENDS_AS_IMAGE = re.compile(rf'\.(?:{"|".join(_IMAGE_SUFFIXES)})"', re.IGNORECASE)  # in JSON


def check_source(data: DataConfig) -> None:
    """Raise for a source that is missing, empty or of no known format. Reads only first bytes."""
    for each in data_sets(data).values():
        _check_encoding(each.encoding)
        stated_delimiter(each)
        if needs_datasets(each):
            check_hub_id(each)
            continue
        for file in data_files(each):
            format_of(file, each)


def pin_source(data: DataConfig, world: World, commit: str | None = None) -> None:
    """Every rank calls this before it reads, so that a Hub data set stays at one commit."""
    if _is_on_hub(data):
        from seqtool.data.readers.hub_datasets import pin_commit

        pin_commit(data, world, commit)


def source_commit(data: DataConfig) -> str | None:
    """What `pin_source` settled on; None for local data."""
    if not _is_on_hub(data):
        return None
    from seqtool.data.readers.hub_datasets import pinned_commit

    return pinned_commit(data)


def _is_on_hub(data: DataConfig) -> bool:
    return needs_datasets(data) and not os.path.isdir(hub_id(data))


def read_rows(data: DataConfig) -> Iterator[Row]:
    """Stream the records of `data.path`. One that is bad comes as a Row with its `error` set."""
    index = 0
    for name, folder, records in _sources(data):
        first = index
        for where, content, size in records:
            place = f"{name}, {where}" if where else name
            if isinstance(content, str):
                yield Row(index, place, {}, content, folder, size)
            else:
                yield Row(index, place, content, None, folder, size)
            index += 1
            if index == data.limit:
                return
        if index == first:
            raise DataError(f"{name} is empty: it holds no records.")


def fingerprint(data: DataConfig) -> str:
    """A hash of the records that `read_rows` gives, their image files and the chosen columns.

    Hashing records, not files, covers every setting that selects rows, stops at the limit, and
    lets data be moved, compressed or converted. Stored in files: never change it.
    """
    encode = json.JSONEncoder(sort_keys=True, check_circular=False, default=_hashable).encode
    columns = {key: name for key, name in asdict(data.columns).items() if name is not None}
    digest = hashlib.sha256(encode(columns).encode())
    images = 0
    for block in in_blocks(read_rows(data)):
        # Without its brackets, so that the hash does not depend on where blocks end.
        records = encode([None if row.error else row.fields for row in block])[1:-1]
        digest.update(f", {records}".encode())
        for row in block if _ENDS_AS_IMAGE.search(records) else ():
            for file in _image_files(row.fields, row.folder or Path()):
                with file.open("rb") as stream:
                    content = hashlib.file_digest(stream, "sha256").hexdigest()
                # A sum, which the order of a record's keys cannot change.
                images += int(hashlib.sha256(f"{file.name} {content}".encode()).hexdigest(), 16)
    if images:
        digest.update(str(images).encode())
    return digest.hexdigest()[:16]


def _image_files(value: Any, folder: Path) -> Iterator[Path]:
    """The existing image files that any string inside `value` names."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _image_files(item, folder)
    elif isinstance(value, str) and value.rpartition(".")[2].lower() in _IMAGE_SUFFIXES:
        file = folder / value.removeprefix("file://")
        if os.path.isfile(file):  # unlike Path's, False for a text too long to be a name
            yield file


def _hashable(value: Any) -> str:
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)


def _sources(data: DataConfig) -> Iterator[tuple[str, Path | None, Iterator[RawRow]]]:
    """For each file: its name in messages, the folder of its images, and its records."""
    if not data.path:
        raise ConfigError("data.path is not set.")
    _check_encoding(data.encoding)
    if needs_datasets(data):
        check_hub_id(data)
        from seqtool.data.readers.hub_datasets import read_hub

        folder = Path(hub_id(data))
        yield data.path, folder.absolute() if folder.is_dir() else None, read_hub(data)
        return
    for file in data_files(data):
        yield str(file), file.absolute().parent, _read_file(file, data)


def _read_file(path: Path, data: DataConfig) -> Iterator[RawRow]:
    kind = format_of(path, data)
    if kind == "json":
        return read_json(path, data)
    if kind == "text":
        return read_text(path, data)
    if kind in ("csv", "tsv"):
        return read_table(path, data, "," if kind == "csv" else "\t")
    if kind == "shards":
        return read_shard(path, data)
    from seqtool.data.readers.arrow import read_arrow, read_parquet

    return read_parquet(path, data) if kind == "parquet" else read_arrow(path, data)


def _check_encoding(encoding: str | None) -> None:
    try:
        if encoding is not None:
            "a".encode(codecs.lookup(encoding).name)  # refuses codecs such as zip and hex, too
    except (LookupError, ValueError) as error:
        raise ConfigError(
            f"data.encoding '{encoding}' is not a text encoding, such as cp1252 or shift_jis."
        ) from error
