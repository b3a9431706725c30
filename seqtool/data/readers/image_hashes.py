"""Hash the image files that rows name, for a data set's fingerprint.

Files store two sums, so neither may change. The sum by name covers any text that ends as an image's
name does, by the file's last name and its content. That misses an image with another ending, and
cannot tell which of two files with one name is which. The sum by row covers each image that a
record loads, and a fingerprint has it only where the first falls short.
"""

from __future__ import annotations

import hashlib
import os
import re
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seqtool.config import Columns
from seqtool.data.readers.image_paths import LONGEST_PATH, image_paths, may_name_images
from seqtool.types import Row

_SUFFIXES = ("png", "jpg", "jpeg", "webp", "gif", "bmp", "tif", "tiff", "avif", "ppm")
_HAS_A_SUFFIX = re.compile(rf"\.(?:{'|'.join(_SUFFIXES)})".encode(), re.IGNORECASE)
_URL = re.compile(r"https?:[/\\]")
_MOST_ABSENT_FILES = 1000


class ImageHashes:
    """The hashes are summed, so that the order of a record's keys does not matter."""

    def __init__(self, columns: Columns) -> None:
        self.by_name = 0
        self.by_row = 0
        self._columns = columns
        self._absent: set[str] = set()
        self._has_unusual_name = False
        # These hold Python's hashes, which take less memory than the texts. The first two have an
        # entry for each file, and the last one for each file that a record loads.
        self._names = array("q")
        self._contents = array("q")
        self._loaded_names = array("q")

    def add(self, rows: Sequence[Row], records: bytes) -> None:
        """`records` is `rows` serialised, in which it is quick to see that they name no image."""
        has_suffixes = _HAS_A_SUFFIX.search(records) is not None
        has_images = may_name_images(rows, records, self._columns)
        if not has_suffixes and not has_images:
            return
        for row in rows:
            folder = row.folder or Path()
            contents: dict[Path, str | None] = {}
            if has_suffixes:
                for path in _paths_with_a_suffix(row.fields):
                    file = folder / path
                    contents[file] = _content_hash(file)
                    self._add_by_name(file, contents[file])
            if has_images:
                for path in image_paths(row.fields, self._columns, folder):
                    self._add_by_row(row.index, path, folder / path, contents)

    def suffice_by_name(self) -> bool:
        """Say whether any change to an image that a record loads would change the sum by name."""
        if self._has_unusual_name:
            return False
        if not self._loaded_names:
            return True
        names = np.unique(np.stack([self._names, self._contents], 1), axis=0)[:, 0]
        with_several_contents = names[1:][names[1:] == names[:-1]]
        return not np.isin(with_several_contents, self._loaded_names).any()

    def absent_files(self) -> list[str] | None:
        """Return the paths at which a new file would count, or None if any does or many would."""
        if self.by_name or self.by_row or len(self._absent) > _MOST_ABSENT_FILES:
            return None
        return sorted(self._absent)

    def _add_by_name(self, file: Path, content: str | None) -> None:
        if content is None:
            self._note_absent(file)
            return
        self.by_name += _number(f"{file.name} {content}")
        self._names.append(hash(file.name))
        self._contents.append(hash(content))

    def _add_by_row(
        self, index: int, path: str, file: Path, hashed_by_name: dict[Path, str | None]
    ) -> None:
        if file in hashed_by_name:
            content = hashed_by_name[file]
        else:
            content = _content_hash(file)
            self._has_unusual_name |= content is not None
        self._loaded_names.append(hash(file.name))
        if content is not None:
            self.by_row += _number(f"{index} {path!a} {content}")
            return
        self._note_absent(file)
        # A file of this name in another folder could move here, and the sum by name would stay.
        self._names.append(hash(file.name))
        self._contents.append(0)

    def _note_absent(self, file: Path) -> None:
        path = str(file)
        may_appear = len(path) <= LONGEST_PATH and not _URL.search(path)
        if may_appear and len(self._absent) <= _MOST_ABSENT_FILES:
            self._absent.add(path)


def hash_of_row_images(row: Row, columns: Columns) -> int:
    """Hash the files that a row's record loads, to tell later whether they have changed."""
    folder = row.folder or Path()
    paths = image_paths(row.fields, columns, folder)
    return _number(repr([_content_hash(folder / path) for path in paths])) % 2**64


def _paths_with_a_suffix(value: Any) -> Iterator[str]:
    """Yield each string inside `value` that ends as an image file's name does."""
    if isinstance(value, list) and set(map(type, value)) <= {int, float}:
        return  # Pickled ids can spell an image's suffix by chance, and walking them is slow.
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from _paths_with_a_suffix(item)
    elif isinstance(value, str) and value.rpartition(".")[2].lower() in _SUFFIXES:
        yield value.removeprefix("file://")


def _content_hash(file: Path) -> str | None:
    """Return None for a file that is absent or unreadable. Loading it then names the cause."""
    if not os.path.isfile(file) or not os.access(file, os.R_OK):
        return None
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _number(text: str) -> int:
    return int(hashlib.sha256(text.encode()).hexdigest(), 16)
