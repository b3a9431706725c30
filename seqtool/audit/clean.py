"""`check.write_clean`: the records that pass, and beside them those left out, with the reasons.

Only a whole audit knows which those are, so the data is read once more to write them.
"""

from __future__ import annotations

import codecs
import json
import os
from collections import deque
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
from seqtool.data.readers.cleaned import CleanFiles, is_cleaned
from seqtool.data.readers.formats import format_of
from seqtool.data.readers.paths import data_files, needs_datasets
from seqtool.data.readers.reading import read_originals
from seqtool.data.readers.streams import too_large
from seqtool.errors import BadRecord, ConfigError, DataError, RunError
from seqtool.runtime.files import atomic_write, json_line
from seqtool.runtime.folder import in_the_way_of_check
from seqtool.types import Progress, Row

_FIRST_ROWS = 100
_MAY_HOLD_MESSAGES = ("prompt", "completion", "chosen", "rejected")


@dataclass
class Cleaned:
    """What was written of one data set."""

    data: DataConfig
    files: CleanFiles
    kept: int = 0
    left_out: int = 0
    not_copied: int = 0  # of those left out: all that is known of them is their place
    image_folders: set[Path] = field(default_factory=set)  # empty for data without images


def check_writable(data: DataConfig, files: CleanFiles) -> None:
    """Refuse before the audit what JSONL cannot hold, and a user's own file of the same name."""
    for file in [] if needs_datasets(data) else data_files(data):
        if format_of(file, data) == "shards":
            raise ConfigError(f"check.write_clean writes JSONL, and {file} is a WebDataset shard.")
    for row, _ in islice(read_originals(data), _FIRST_ROWS):
        _as_line(row, row.fields)
    for path in files:
        if os.path.lexists(path) and not is_cleaned(path):
            raise in_the_way_of_check(path)


def check_findings(tallies: Iterable[Tally], rules: RuleSet) -> None:
    """Without the rows of a faulty batch, other rows would make up the next faulty one."""
    broken = {rule for tally in tallies for rule, hits in tally.hits.items() if hits.rows}
    for rule in OF_BATCHES:
        if rule in broken and rules.severity(rule) == "error":
            raise RunError(
                f"No clean file was written: {rule} is a fault of the collate function, which "
                f"leaving out records cannot mend. Fix it, or add 'check.ignore=[{rule}]'."
            )


def write_clean(loader: Loader, tally: Tally, files: CleanFiles, progress: Progress) -> Cleaned:
    """`tally` is the whole audit of `loader`, with the details of its errors."""
    data, reasons = loader.data, tally.details().items()
    cleaned, folders, columns = Cleaned(data, files), set(), ColumnMap(data.columns)
    # As ASCII, the file is not misread under the data.encoding that its source needs.
    in_ascii = codecs.lookup(data.encoding or "utf-8").name not in ("utf-8", "utf-8-sig")
    with atomic_write(files.clean, "wb") as clean, atomic_write(files.left_out) as left_out:
        for row, text in read_originals(data):
            why = {rule: details[row.index] for rule, details in reasons if row.index in details}
            if not why and row.error is not None:  # under check.ignore
                why = {"bad-record": row.error}
            if not why:
                is_line = text is not None and b"\n" not in text and not in_ascii
                line = text if text and is_line else _as_line(row, _cells(row, columns), in_ascii)
                if len(line) <= data.max_record_bytes:
                    clean.write(line + b"\n")
                    cleaned.kept += 1
                    folders.add(row.folder or Path.cwd())
                else:
                    why = {"bad-record": f"as JSON, {too_large(data.max_record_bytes)}"}
            if why:
                _leave_out(left_out, row, text, why)
                cleaned.left_out += 1
                cleaned.not_copied += row.error is not None and text is None
            progress.advance({"records": 1})
        deque(loader.rows(), maxlen=0)  # which raises if the data has changed since its audit
        clean.flush()
        # A kill between the renames must not leave files of two runs side by side.
        files.clean.unlink(missing_ok=True)
        files.images.unlink(missing_ok=True)
        if tally.counts["image_sequences"] or tally.counts["regions"]:
            cleaned.image_folders = {folder.resolve() for folder in folders}
        if (
            len(folders := cleaned.image_folders) == 1
            and files.clean.parent.resolve() not in folders
        ):
            with atomic_write(files.images, "wb") as note:
                note.write(os.fsencode(*folders) + b"\n")
    return cleaned


def _cells(row: Row, columns: ColumnMap) -> dict[str, Any]:
    """Messages that a CSV cell spells out become lists, as JSONL's text would be read as text."""
    if not isinstance(row.fields, TableCells):
        return row.fields
    fields = dict(row.fields)
    with suppress(BadRecord):  # region captions have no shape
        key_map = columns.read(row.fields)[0]
        for key in _MAY_HOLD_MESSAGES if key_map.form in ("completion", "group", "pair") else ():
            if spells_messages(fields.get(name := key_map.names.get(key, ""))):
                with suppress(ValueError, RecursionError):
                    fields[name] = json.loads(fields[name])
    return fields


def _as_line(row: Row, fields: dict[str, Any], in_ascii: bool = False) -> bytes:
    """NaN stays NaN, which seqtool and Python read, since null would be another value."""
    try:
        return json.dumps(fields, ensure_ascii=in_ascii).encode("utf-8", "backslashreplace")
    except TypeError:
        name = next(name for name, cell in fields.items() if not _is_json(cell))
        raise DataError(
            f"{row.place}: check.write_clean writes JSONL, which cannot hold the binary data in "
            f"the column {name!r}. Filter the source by the `rows` of check.json instead."
        ) from None


def _is_json(cell: Any) -> bool:
    with suppress(TypeError):
        return bool(json.dumps(cell))
    return False


def _leave_out(file: IO[str], row: Row, text: bytes | None, why: dict[str, str]) -> None:
    """A byte that is not UTF-8 becomes the escape that Python's `surrogateescape` reads back."""
    reasons = [{"rule": rule, "detail": detail} for rule, detail in why.items()]
    entry = {"row": row.index, "place": row.place, "reasons": reasons}
    raw = None if text is None else text.decode(errors="surrogateescape")
    try:
        line = json_line(entry | {"record": None if row.error else row.fields, "raw": raw})
    except (ValueError, TypeError):  # NaN is no strict JSON, so such a record stands as text
        line = json_line(entry | {"record": None, "raw": raw or _as_line(row, row.fields).decode()})
    file.write(line)
