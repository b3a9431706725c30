"""`check.write_clean` writes the records that pass, and beside them the others, with the reasons.

Only a whole audit knows which those are, so the data is read once more to write them.
"""

from __future__ import annotations

import codecs
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any

from seqtool.audit.rules import OF_BATCHES, RuleSet
from seqtool.audit.tally import Tally
from seqtool.config import DataConfig
from seqtool.data.cells import TableCells, spells_messages
from seqtool.data.columns import ColumnMap
from seqtool.data.loader import Loader
from seqtool.data.readers.formats import format_of
from seqtool.data.readers.paths import data_files, needs_datasets
from seqtool.data.readers.reading import read_originals
from seqtool.data.readers.streams import too_large
from seqtool.errors import BadRecord, ConfigError, DataError, RunError
from seqtool.runs.outputs import Checksums, CleanFiles, delete_or_rename
from seqtool.runtime.files import atomic_write, json_line
from seqtool.types import Progress, Row

_FIRST_ROWS = 100
_MAY_HOLD_MESSAGES = ("prompt", "completion", "chosen", "rejected")


@dataclass
class Cleaned:
    """Cleaned says what was written of one data set."""

    data: DataConfig
    files: CleanFiles
    kept: int = 0
    left_out: int = 0
    not_copied: int = 0  # of those left out: all that is known of them is their place
    image_folders: set[Path] = field(default_factory=set)  # empty for data without images


def check_writable(data: DataConfig) -> None:
    """Refuse before the audit what JSONL cannot hold."""
    if not needs_datasets(data):
        for file in data_files(data):
            if format_of(file, data) == "shards":
                raise ConfigError(
                    f"check.write_clean writes JSONL, and {file} is a WebDataset shard."
                )
    for row, _ in islice(read_originals(data), _FIRST_ROWS):
        _as_line(row, row.fields)  # This raises for binary data.


def check_findings(tallies: Iterable[Tally], rules: RuleSet) -> None:
    """Refuse to write clean files if the collate function is at fault.

    Without the rows of a faulty batch, other rows would make up the next faulty one.
    """
    broken: set[str] = set()
    for tally in tallies:
        broken.update(rule for rule, hits in tally.hits.items() if hits.rows)
    for rule in OF_BATCHES:
        if rule in broken and rules.severity(rule) == "error":
            raise RunError(
                f"No clean file was written: {rule} is a fault of the collate function, which "
                f"leaving out records cannot mend. Fix it, or add 'check.ignore=[{rule}]'."
            )


def write_clean(
    loader: Loader, tally: Tally, files: CleanFiles, earlier: Checksums, progress: Progress
) -> Cleaned:
    """Write one data set's files, in place of those that have the `earlier` checksums.

    `tally` is the data set's whole audit, with the details of its errors.
    """
    data = loader.data
    details_by_rule = tally.details()
    columns = ColumnMap(data.columns)
    cleaned = Cleaned(data, files)
    folders: set[Path] = set()
    # As ASCII, the file is not misread under the data.encoding that its source needs.
    in_ascii = codecs.lookup(data.encoding or "utf-8").name not in ("utf-8", "utf-8-sig")
    with atomic_write(files.clean, "wb") as clean, atomic_write(files.left_out) as left_out:
        for row, text in read_originals(data):
            why = _reasons_to_leave_out(row, details_by_rule)
            if not why:
                line = _clean_line(row, text, columns, in_ascii)
                if len(line) <= data.max_record_bytes:
                    clean.write(line + b"\n")
                    cleaned.kept += 1
                    folders.add(row.folder or Path.cwd())
                else:
                    why = {"bad-record": f"as JSON, {too_large(data.max_record_bytes)}"}
            if why:
                _leave_out(left_out, row, text, why)
                cleaned.left_out += 1
                if row.error is not None and text is None:
                    cleaned.not_copied += 1
            progress.advance({"records": 1})

        # Reading the loader's rows to their end raises if the data has changed since its audit.
        for _ in loader.rows():
            pass
        clean.flush()
        # A kill between the renames must not leave files of two runs side by side.
        for file in files:
            delete_or_rename(file, earlier)
        if tally.counts["image_sequences"] or tally.counts["regions"]:
            cleaned.image_folders = {folder.resolve() for folder in folders}
        _write_image_note(files, cleaned.image_folders)
    return cleaned


def _reasons_to_leave_out(row: Row, details_by_rule: dict[str, dict[int, str]]) -> dict[str, str]:
    """Return the errors that the audit found in a row, each rule with its detail."""
    reasons = {
        rule: details[row.index]
        for rule, details in details_by_rule.items()
        if row.index in details
    }
    # A row that cannot be read is left out even if `check.ignore` has switched its rule off.
    if not reasons and row.error is not None:
        return {"bad-record": row.error}
    return reasons


def _clean_line(row: Row, text: bytes | None, columns: ColumnMap, in_ascii: bool) -> bytes:
    """Return the row as a line of JSON, which is its original `text` wherever that will do."""
    if text and b"\n" not in text and not in_ascii:
        return text
    return _as_line(row, _with_parsed_messages(row, columns), in_ascii)


def _write_image_note(files: CleanFiles, image_folders: set[Path]) -> None:
    """Note the folder that relative image paths start from, if that is one other folder."""
    if len(image_folders) != 1:
        return
    (folder,) = image_folders
    if folder != files.clean.parent.resolve():
        with atomic_write(files.images, "wb") as note:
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


def _as_line(row: Row, fields: dict[str, Any], in_ascii: bool = False) -> bytes:
    """Encode the fields as JSON, or raise DataError for binary data.

    NaN stays NaN, which seqtool and Python read, since null would be another value.
    """
    try:
        return json.dumps(fields, ensure_ascii=in_ascii).encode("utf-8", "backslashreplace")
    except TypeError:
        name = next(name for name, cell in fields.items() if not _is_json(cell))
        raise DataError(
            f"{row.place}: check.write_clean writes JSONL, which cannot hold the binary data in "
            f"the column {name!r}. Filter the source by the `rows` of check.json instead."
        ) from None


def _is_json(cell: Any) -> bool:
    try:
        json.dumps(cell)
    except TypeError:
        return False
    return True


def _leave_out(file: IO[str], row: Row, text: bytes | None, why: dict[str, str]) -> None:
    """Write a row that is left out, with the reasons.

    A byte that is not UTF-8 becomes the escape that Python's `surrogateescape` reads back.
    """
    reasons = [{"rule": rule, "detail": detail} for rule, detail in why.items()]
    entry = {"row": row.index, "place": row.place, "reasons": reasons}
    raw = None if text is None else text.decode(errors="surrogateescape")
    try:
        line = json_line(entry | {"record": None if row.error else row.fields, "raw": raw})
    except (ValueError, TypeError):  # NaN is no strict JSON, so such a record stands as text.
        line = json_line(entry | {"record": None, "raw": raw or _as_line(row, row.fields).decode()})
    file.write(line)
