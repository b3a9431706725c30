"""Finished work, saved as it is done.

The journal holds each example's scores under its place in the data. A resumed run reads and
tokenises everything again and looks the scores up, so nothing downstream knows of the break, and
the rank count is free to change.
"""

from __future__ import annotations

import errno
import json
import sqlite3
import threading
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from seqtool.errors import Damaged, DataError, RunError
from seqtool.messages import warn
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
_COLUMNS = {"run": "?, ?", "scores": "?, ?, ?, ?, ?, ?, ?"}
# Rows are inserted in groups, since each statement releases the GIL and must wait to get it back.
# Old versions of SQLite take at most 999 values in a statement.
_ROWS_PER_INSERT = 128
_DAMAGE = (sqlite3.Error, ValueError, TypeError, MemoryError)  # what a damaged file can raise


class Journal:
    """An SQLite file of scores. To write to it, give the `settings` that the scores depend on."""

    def __init__(self, path: Path, settings: dict[str, Any] | None = None) -> None:
        self.path = path
        self._has_warned = False
        self._lock = threading.Lock()  # One thread saves while another restores.
        with self._explained():
            self._database = _connect(path)
            if settings is not None:
                self._salvage_if_damaged()
                self._database.executescript(_SCHEMA)
                with self._database:
                    self._database.execute("DELETE FROM run")
                    row = (FORMAT_VERSION, json.dumps(settings))
                    self._database.execute("INSERT INTO run VALUES (?, ?)", row)

    def settings(self) -> dict[str, Any] | None:
        """Return the settings that the saved scores depend on, or None while none are saved."""
        with self._explained():
            if not self._database.execute("SELECT 1 FROM sqlite_master").fetchone():
                return None
            row = self._database.execute("SELECT * FROM run").fetchone()
            with suppress(sqlite3.DatabaseError):  # Damaged scores still have their settings.
                if not self._database.execute("SELECT 1 FROM scores").fetchone():
                    return None
            if row is None:
                return None
            version, settings = row
            if version > FORMAT_VERSION:
                raise DataError(f"{self.path} has format version {version}. Upgrade seqtool.")
            return dict(json.loads(settings))

    def _salvage_if_damaged(self) -> None:
        """Move the rows that can be read into a sound file. `restore` checks each of them."""
        with suppress(*_DAMAGE):
            if self._database.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",):
                return
        mended = self.path.with_name(f".{self.path.name}.partial")
        discard_journal(mended)
        with closing(_connect(mended)) as target:
            target.executescript(_SCHEMA)
            with target:
                for table, columns in _COLUMNS.items():
                    insert = f"REPLACE INTO {table} VALUES ({columns})"
                    with suppress(*_DAMAGE):  # The rows before the damage are kept.
                        target.executemany(insert, self._database.execute(f"SELECT * FROM {table}"))
        self._database.close()
        discard_journal(self.path)
        self._database = _connect(mended.rename(self.path))
        warn(f"{self.path} is damaged: some rows are scored again.")

    def save(
        self,
        data_set: str,
        keys: Sequence[Key],
        examples: Sequence[Example],
        columns: Mapping[str, NDArray[Any]],
        spans: Collection[slice],
    ) -> None:
        """Save each example under its key. Its scores are its span of `columns`, each [N, ...]."""
        fields, top_k, packed = _pack(columns, spans)
        values: list[object] = []  # four for each row
        for (record, number), example, value in zip(keys, examples, packed, strict=True):
            values += (record, number, _checksum(example, fields, top_k, value), value)
        step = 4 * _ROWS_PER_INSERT
        with self._explained(), self._database:
            for start in range(0, len(values), step):
                group = values[start : start + step]
                rows = ", ".join(["(?, ?, ?, ?)"] * (len(group) // 4))
                self._database.execute(
                    "REPLACE INTO scores SELECT ?, column1, column2, column3, ?, ?, column4"
                    f" FROM (VALUES {rows})",
                    [data_set, fields, top_k, *group],
                )

    def last_record(self, data_set: str) -> int:
        """Return the highest index of a record that has saved scores, or -1."""
        with self._explained():
            (last,) = self._database.execute(
                "SELECT max(record) FROM scores WHERE data_set = ? AND typeof(record) = 'integer'",
                (data_set,),
            ).fetchone()
        return -1 if last is None else int(last)

    def restore(self, data_set: str, examples: dict[Key, Example]) -> dict[Key, TokenScores]:
        """Return the saved scores of `examples`, leaving out any that are absent or damaged."""
        if not examples:
            return {}
        numbers = [number for _, number in examples]
        # A reference pass takes its records in shuffled order, so their range may hold all others.
        records = ", ".join(map(str, {int(record) for record, _ in examples}))
        with self._explained():
            rows = self._database.execute(
                "SELECT record, example, checksum, fields, top_k, value FROM scores"
                f" WHERE data_set = ? AND record IN ({records}) AND example BETWEEN ? AND ?",
                (data_set, min(numbers), max(numbers)),
            ).fetchall()
        restored = {}
        for record, number, *stored in rows:
            example = examples.get((record, number))
            if example is None:
                continue
            scores = _verified(example, *stored)
            if scores is None:
                self._warn_of_unsound_scores()
            else:
                restored[record, number] = scores
        return restored

    def _warn_of_unsound_scores(self) -> None:
        if not self._has_warned:
            warn(
                f"Some scores in {self.path} are of other tokens than today's, or are damaged. "
                "The run goes on with today's tokens, and scores those records again."
            )
        self._has_warned = True

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except DataError:
            raise
        except _DAMAGE as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # This drops the finer codes.
            if code == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, "No space left on device", str(self.path)) from error
            if code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
                raise RunError(
                    f"{self.path} cannot be written: {error}. Check the disk's space and quota. "
                    "What was saved before is kept, and the same command resumes."
                ) from error
            raise Damaged(
                f"{self.path} is damaged: {error}. Add output.overwrite=true to start over."
            ) from error


def _connect(path: Path) -> sqlite3.Connection:
    # The folder's lock keeps others out, and SQLite's own fails on some network disks.
    address = f"{path.absolute().as_uri()}?nolock=1"
    database = sqlite3.connect(address, uri=True, check_same_thread=False)
    database.execute("PRAGMA writable_schema = ON")  # A file that was cut short then still opens.
    return database


def discard_journal(path: Path) -> None:
    for file in (path, path.with_name(f"{path.name}-journal")):
        file.unlink(missing_ok=True)


def _checksum(example: Example, fields: int, top_k: int, value: bytes | bytearray) -> int:
    """Checksum an example's tokens and scores. It is negative, so it is never a CRC of tokens."""
    header = b"%d %d %d " % (_tokens_checksum(example), fields, top_k)
    return ~(xxhash.xxh3_64_intdigest(header + value) >> 1)


def _tokens_checksum(example: Example) -> int:
    return zlib.crc32(example.targets.tobytes(), zlib.crc32(example.tokens.tobytes()))


def _verified(example: Example, checksum: int, *packed: Any) -> TokenScores | None:
    """Return the scores, unless they are damaged or of other tokens, as after an upgrade."""
    with suppress(TypeError, ValueError):  # A damaged row may hold any type in any column.
        scores = _unpack(example.num_targets, *packed)
        if checksum == _checksum(example, *packed):
            return scores
        # An old journal's checksum covers only the tokens, so its log-probs can only be checked
        # for being plausible.
        is_plausible = ((scores.logprobs > -1e4) & (scores.logprobs < 1e-3)).all()
        if checksum == _tokens_checksum(example) and is_plausible:
            return scores
    return None


def _pack(
    columns: Mapping[str, NDArray[Any]], spans: Collection[slice]
) -> tuple[int, int, Iterator[bytearray]]:
    """Return the `fields` and `top_k` of the table's rows, and the `value` of each span's row."""
    fields = top_k = 0
    pieces = []  # for each column, the bytes of each span
    for bit, (name, column) in enumerate(SCORE_COLUMNS.items()):
        if name not in columns:
            continue
        fields |= 1 << bit
        if column.top_k:
            top_k = columns[name].shape[1]
        content = np.asarray(columns[name], column.dtype).tobytes()
        size = len(content) // len(columns[name])  # of one target's values
        pieces.append([content[span.start * size : span.stop * size] for span in spans])
    # sqlite3 binds a bytearray at once, but first looks for an adapter for bytes.
    return fields, top_k, map(bytearray().join, zip(*pieces, strict=True))


def _unpack(count: int, fields: int, top_k: int, value: bytes) -> TokenScores:
    arrays = {}
    offset = 0
    for bit, (name, column) in enumerate(SCORE_COLUMNS.items()):
        if fields >> bit & 1:
            shape = (count, top_k) if column.top_k else (count,)
            arrays[name] = np.ndarray(shape, column.dtype, value, offset)
            offset += arrays[name].nbytes
    return TokenScores(**arrays)
