"""`check.write_clean` writes the records that pass, and beside them the others, with the reasons.

Only a whole audit knows which those are, so the data is read once more to write them.

The clean file passes the same audit, and the two files together hold every record that was checked.
The first of duplicates stays. Of a GRPO group whose completions are records, only the faulty one
is left out.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from seqtool.audit.rules import OF_BATCHES, RuleSet
from seqtool.audit.tally import Tally
from seqtool.config import DataConfig
from seqtool.data.copies import Copier, write_image_note
from seqtool.data.loader import Loader
from seqtool.data.readers.reading import read_originals
from seqtool.data.readers.streams import too_large
from seqtool.errors import RunError
from seqtool.runs.outputs import Checksums, CleanFiles, delete_or_rename
from seqtool.runtime.files import atomic_write, json_line
from seqtool.types import Progress, Row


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
    _copier(data).check()


def _copier(data: DataConfig) -> Copier:
    advice = "Filter the source by the `rows` of check.json instead."
    return Copier(data, "check.write_clean", advice)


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
    copier = _copier(data)
    cleaned = Cleaned(data, files)
    folders: set[Path] = set()
    last_kept = None
    with atomic_write(files.clean, "wb") as clean, atomic_write(files.left_out) as left_out:
        for row, text in read_originals(data):
            why = _reasons_to_leave_out(row, details_by_rule)
            if not why:
                line = copier.line(row, text, last_kept)
                if len(line) <= data.max_record_bytes:
                    clean.write(line + b"\n")
                    cleaned.kept += 1
                    last_kept = row
                    folders.add(row.folder or Path.cwd())
                else:
                    why = {"bad-record": f"as JSON, {too_large(data.max_record_bytes)}"}
            if why:
                _leave_out(left_out, copier, row, text, why)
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
        write_image_note(files.clean, cleaned.image_folders)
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


def _leave_out(
    file: IO[str], copier: Copier, row: Row, text: bytes | None, why: dict[str, str]
) -> None:
    """Write a row that is left out, with the reasons.

    A byte that is not UTF-8 becomes the escape that Python's `surrogateescape` reads back.
    """
    reasons = [{"rule": rule, "detail": detail} for rule, detail in why.items()]
    entry = {"row": row.index, "place": row.place, "reasons": reasons}
    raw = None if text is None else text.decode(errors="surrogateescape")
    try:
        line = json_line(entry | {"record": None if row.error else row.fields, "raw": raw})
    except (ValueError, TypeError):  # NaN is no strict JSON, so such a record stands as text.
        raw = raw or copier.as_json(row, row.fields).decode()
        line = json_line(entry | {"record": None, "raw": raw})
    file.write(line)
