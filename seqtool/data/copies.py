"""Copy records from their source into a JSONL file, as a clean file and a selection do."""

from __future__ import annotations

import codecs
import json
import os
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from seqtool.config import DataConfig
from seqtool.data.cells import TableCells, spells_messages
from seqtool.data.columns import ColumnMap
from seqtool.data.readers.formats import format_of
from seqtool.data.readers.paths import data_files, needs_datasets
from seqtool.data.readers.reading import read_originals
from seqtool.data.readers.word_rows import copied_cells
from seqtool.errors import BadRecord, ConfigError, DataError
from seqtool.runs.outputs import image_note
from seqtool.runtime.files import atomic_write
from seqtool.types import Row

_FIRST_ROWS = 100
_MAY_HOLD_MESSAGES = ("prompt", "completion", "chosen", "rejected")


class Copier:
    """A Copier makes lines of JSON of the rows that `read_originals` gives for one data set."""

    def __init__(self, data: DataConfig, writer: str, advice: str) -> None:
        """For data that JSONL cannot hold, messages name the `writer` and end with `advice`."""
        self._data = data
        self._writer = writer
        self._advice = advice
        self._columns = ColumnMap(data.columns)
        # As ASCII, the file is not misread under the data.encoding that its source needs.
        self._in_ascii = codecs.lookup(data.encoding or "utf-8").name not in ("utf-8", "utf-8-sig")

    def check(self) -> None:
        """Refuse what JSONL cannot hold, as far as the first rows show it."""
        data = self._data
        if not needs_datasets(data):
            for file in data_files(data):
                if format_of(file, data) == "shards":
                    raise ConfigError(
                        f"{self._writer} writes JSONL, and {file} is a WebDataset shard."
                    )
        for row, _ in islice(read_originals(data), _FIRST_ROWS):
            self.as_json(row, row.fields)  # This raises for binary data.

    def line(self, row: Row, text: bytes | None, previous: Row | None) -> bytes:
        """Return the row as a line of JSON, which is its original `text` wherever that will do.

        `previous` is the row that stands before it in the copy.
        """
        if row.words is not None:  # A joined text is copied as its rows, a line for each.
            rows = copied_cells(row, previous, self._data)
            return b"\n".join(self.as_json(row, cells, self._in_ascii) for cells in rows)
        if text and b"\n" not in text and not self._in_ascii:
            return text
        return self.as_json(row, _with_parsed_messages(row, self._columns), self._in_ascii)

    def as_json(self, row: Row, fields: dict[str, Any], in_ascii: bool = False) -> bytes:
        """Encode the fields as JSON, or raise DataError for binary data.

        NaN stays NaN, which seqtool and Python read, since null would be another value.
        """
        try:
            return json.dumps(fields, ensure_ascii=in_ascii).encode("utf-8", "backslashreplace")
        except TypeError:
            name = next(name for name, cell in fields.items() if not _is_json(cell))
            raise DataError(
                f"{row.place}: {self._writer} writes JSONL, which cannot hold the binary data in "
                f"the column {name!r}. {self._advice}"
            ) from None


def write_image_note(copy: Path, image_folders: set[Path]) -> None:
    """Note the folder that a copy's relative image paths start from, if that is one other."""
    if len(image_folders) != 1:
        return
    (folder,) = image_folders
    if folder != copy.parent.resolve():
        with atomic_write(image_note(copy), "wb") as note:
            note.write(os.fsencode(folder) + b"\n")


def _with_parsed_messages(row: Row, columns: ColumnMap) -> dict[str, Any]:
    """Return the row's fields, with the messages that a CSV cell spells out as lists.

    In JSONL, such text would be read as text.
    """
    if not isinstance(row.fields, TableCells):
        return row.fields
    fields = dict(row.fields)
    try:
        key_map, _, _ = columns.read(row.fields)
    except BadRecord:  # Region captions have no shape.
        return fields
    if key_map.form not in ("completion", "group", "pair"):
        return fields
    for key in _MAY_HOLD_MESSAGES:
        name = key_map.names.get(key)
        if name is not None and spells_messages(fields.get(name)):
            with suppress(ValueError, RecursionError):
                fields[name] = json.loads(fields[name])
    return fields


def _is_json(cell: Any) -> bool:
    try:
        json.dumps(cell)
    except TypeError:
        return False
    return True
