"""Finished work, saved as it is done.

The journal holds each example's scores under its place in the data. A resumed run reads and
tokenises everything again and looks the scores up, so nothing downstream knows of the break, and
the rank count is free to change.
"""

from __future__ import annotations

import errno
import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from seqtool.errors import DataError, RunError
from seqtool.runtime.files import FORMAT_VERSION
from seqtool.types import SCORE_COLUMNS, Example, TokenScores

Key = tuple[int, int]  # a record's index, and the example's number within the record

# `value` is the score columns that are filled, in their table's order; `fields` has a bit for each.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS run (format_version INTEGER, settings TEXT);
CREATE TABLE IF NOT EXISTS scores (
    data_set TEXT, record INTEGER, example INTEGER,
    checksum INTEGER, fields INTEGER, top_k INTEGER, value BLOB,
    PRIMARY KEY (data_set, record, example)
);
"""


class Journal:
    """An SQLite file of scores. To write to it, give the `settings` that the scores depend on."""

    def __init__(self, path: Path, settings: dict[str, Any] | None = None) -> None:
        self.path = path
        with self._explained():
            # The folder's lock keeps others out, and SQLite's own fails on some network disks.
            self._database = sqlite3.connect(f"{path.absolute().as_uri()}?nolock=1", uri=True)
            self._database.executescript(_SCHEMA)
            if settings is not None:
                with self._database:
                    self._database.execute("DELETE FROM run")
                    row = (FORMAT_VERSION, json.dumps(settings))
                    self._database.execute("INSERT INTO run VALUES (?, ?)", row)

    def settings(self) -> dict[str, Any] | None:
        """What the saved scores depend on; None while none are saved."""
        with self._explained():
            row = self._database.execute(
                "SELECT * FROM run WHERE EXISTS (SELECT 1 FROM scores)"
            ).fetchone()
        if row is not None and row[0] > FORMAT_VERSION:
            raise DataError(f"{self.path} has format version {row[0]}. Upgrade seqtool to resume.")
        return None if row is None else dict(json.loads(row[1]))

    def save(self, data_set: str, done: Iterable[tuple[Key, Example, TokenScores]]) -> None:
        rows = [(data_set, *key, _checksum(example), *_pack(s)) for key, example, s in done]
        with self._explained(), self._database:
            self._database.executemany("REPLACE INTO scores VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def restore(self, data_set: str, examples: dict[Key, Example]) -> dict[Key, TokenScores]:
        """The saved scores of those of `examples` that have any."""
        if not examples:
            return {}
        with self._explained():
            rows = self._database.execute(
                "SELECT record, example, checksum, fields, top_k, value FROM scores"
                " WHERE data_set = ? AND record BETWEEN ? AND ?",
                (data_set, min(examples)[0], max(examples)[0]),
            ).fetchall()
        # Tokens can differ under equal settings, as after a tokenizer's upgrade: score those anew.
        return {
            (record, number): _unpack(example.num_targets, *stored)
            for record, number, checksum, *stored in rows
            if (example := examples.get((record, number))) and checksum == _checksum(example)
        }

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, "No space left on device", str(self.path)) from error
            if isinstance(error, sqlite3.OperationalError):
                raise RunError(
                    f"{self.path} cannot be written: {error}. Check the disk's space and quota. "
                    "What was saved before is kept, and the same command resumes."
                ) from error
            raise DataError(
                f"{self.path} is damaged: {error}. Add output.overwrite=true to start over."
            ) from error


def discard_journal(path: Path) -> None:
    for file in (path, path.with_name(f"{path.name}-journal")):
        file.unlink(missing_ok=True)


def _checksum(example: Example) -> int:
    return zlib.crc32(example.targets.tobytes(), zlib.crc32(example.tokens.tobytes()))


def _pack(scores: TokenScores) -> tuple[int, int, bytes]:
    fields, pieces = 0, []
    for bit, (name, column) in enumerate(SCORE_COLUMNS.items()):
        if (array := getattr(scores, name)) is not None:
            fields |= 1 << bit
            pieces.append(array.astype(column.dtype, copy=False).tobytes())
    return fields, 0 if scores.top_ids is None else scores.top_ids.shape[1], b"".join(pieces)


def _unpack(count: int, fields: int, top_k: int, value: bytes) -> TokenScores:
    arrays, offset = {}, 0
    for bit, (name, column) in enumerate(SCORE_COLUMNS.items()):
        if fields >> bit & 1:
            shape = (count, top_k) if column.top_k else (count,)
            arrays[name] = np.ndarray(shape, column.dtype, value, offset)
            offset += arrays[name].nbytes
    return TokenScores(**arrays)
