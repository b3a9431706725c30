"""The names of all that seqtool writes, and how it tells those files from a user's.

seqtool deletes or replaces a file only if it can show that it wrote that file, as it now is. The
proof is a checksum: a record and a page hold their own, and a record lists those of the others.
Any other file stays where it is, or is renamed where the user has asked for its place.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import xxhash

from seqtool.config.fields import Command
from seqtool.errors import DataError
from seqtool.messages import warn
from seqtool.runtime.files import atomic_write, file_checksum, file_start, read_json, remove_folder

# A record is the JSON file that describes the folder that it lies in.
CHECK_RECORD = "check.json"
EVAL_RECORD = "results.json"
SCORE_RECORD = "run.json"
TRAIN_RECORD = "train.json"
EXPORT_RECORD = "export.json"
CHECKPOINT_RECORD = "progress.json"  # in each checkpoint
MODEL_RECORD = "seqtool.json"  # in MODEL
KEPT_RECORD = "kept.json"  # in STARTING_MODELS
REFERENCE_RECORD = "reference.json"  # in DISTRIBUTIONS

DOCUMENTS = "documents.jsonl"
ITEMS = "items.jsonl"
SCORES = "scores.jsonl"
METRICS = "metrics.jsonl"
TABLES = {"csv": "scores.csv", "parquet": "scores.parquet"}  # by `output.table`
REFERENCE_SCORES = "reference.npy"

FEATURES = "features"
DISTRIBUTIONS = "distributions"  # of `output.as_reference`. Its own record shows that it is ours.
# This holds a finished run's new table, lines and record until all are whole. It is deleted
# unseen, so its name must be none that a user would choose.
REWRITTEN = ".seqtool-rewrite.partial"
MODEL = "model"
CHECKPOINTS = "checkpoints"
BEST = "best"  # a link to one of the checkpoints
STARTING_MODELS = "starting-models"
DECAY = "decay-"  # With a step after it, this holds the end of a `wsd` run that was made longer.

# The token store is these two folders inside `data.cache`, which may hold a user's files too.
TOKEN_FILES = "seqtool-tokens"
TOKEN_INDEXES = "seqtool-indexes"
USUAL_CACHE = "tokens"

REPORT_PAGE = "report.html"
COMPARE_PAGE = "compare.html"
# score-logprobs' page has this in its head, so that a later command knows to move it.
SCORE_PAGE_MARK = '<meta name="generator" content="seqtool score-logprobs">'
_COMPARE_PAGE_MARK = b'<meta name="generator" content="seqtool compare">'


@dataclass(frozen=True)
class Outputs:
    """Outputs lists the names that one command writes in its folder."""

    record: str  # has the provenance and, once the run has finished, its result
    journal: str | None = None  # has the scores so far of a pass that is under way
    lines: str | None = None  # a JSONL file with a line for each record, item or step
    line_starts: tuple[bytes, ...] = ()  # each of those lines begins with one of these
    others: tuple[str, ...] = ()  # the rest that the data walker could take for data
    second_page: str | None = None  # the page's name where REPORT_PAGE is another command's
    yields_page_to: tuple[str, ...] = ()  # any of these files shows that it is another's


# A new output goes into its command's entry, so that it is never read as data. The record must list
# its checksum, so that a later run may replace it.
OUTPUTS = {
    Command.COLLATE_CHECK: Outputs(
        record=CHECK_RECORD,
        second_page="check.html",
        yields_page_to=(EVAL_RECORD, METRICS),
    ),
    Command.EVAL_PPL: Outputs(
        record=EVAL_RECORD,
        journal="progress-eval.sqlite",
        lines=DOCUMENTS,
        line_starts=(b'{"dataset":',),
        second_page="eval.html",
        yields_page_to=(METRICS,),
    ),
    Command.EVAL_TASKS: Outputs(
        record=EVAL_RECORD,
        journal="progress-tasks.sqlite",
        lines=ITEMS,
        line_starts=(b'{"task":',),
        second_page="tasks.html",
        yields_page_to=(METRICS,),
    ),
    Command.SCORE_LOGPROBS: Outputs(
        record=SCORE_RECORD,
        journal="progress-score.sqlite",
        lines=SCORES,
        line_starts=(b'{"index":', b'{"dataset":'),
        others=(FEATURES,),
        second_page="scores.html",
    ),
    Command.TRAIN: Outputs(
        record=TRAIN_RECORD,
        journal="progress-reference.sqlite",
        lines=METRICS,
        line_starts=(b'{"step":',),
        others=(f"{METRICS}.lock", REFERENCE_SCORES, MODEL, CHECKPOINTS, BEST, STARTING_MODELS),
    ),
    Command.EXPORT: Outputs(record=EXPORT_RECORD),
}

# What a record says of the files that were written with it, by their paths from its folder. A
# number is a file's size, which stands in for the checksum of weights that take long to read.
Checksums = Mapping[str, str | int | None]

_RECORD_START = b'{\n  "format_version": '
_STARTS_BY_SUFFIX = {".json": _RECORD_START, ".sqlite": b"SQLite format 3", ".npy": b"\x93NUMPY"}
_LEFT_OUT_START = b'{"row": '
_PAGE_TITLE = " · seqtool</title>".encode()
_ASIDE_NAME = re.compile(r"(.+?)(\.\d+)?\.(old|damaged|weights)")
_DECAY_NAME = re.compile(rf"{DECAY}\d{{6,}}")
_CLEAN_NAME = re.compile(r"(?:clean|left-out)(-.+)?\.jsonl(?:\.images)?")


# Which files are seqtool's


def is_record(path: Path) -> bool:
    """Tell whether seqtool wrote this JSON file, which may have been changed since."""
    return file_start(path, len(_RECORD_START)) == _RECORD_START


def is_page(path: Path) -> bool:
    """Tell whether seqtool wrote this page, which may have been changed since."""
    return _PAGE_TITLE in file_start(path, 2**16)


def is_comparison_page(path: Path) -> bool:
    """Tell whether compare wrote this page. A link to one is the user's doing."""
    return path.is_file() and not path.is_symlink() and _COMPARE_PAGE_MARK in file_start(path, 1024)


def could_be_output(path: Path) -> bool:
    """Tell whether the file is empty, or begins as seqtool's file of that name does.

    This proves nothing, but a file that begins otherwise is certainly a user's.
    """
    if path.suffix == ".html":
        return is_page(path)
    if not path.is_file():
        return False
    start = file_start(path, 64)
    if not start:
        return True
    if path.suffix in _STARTS_BY_SUFFIX:
        return start.startswith(_STARTS_BY_SUFFIX[path.suffix])
    for outputs in OUTPUTS.values():
        if path.name == outputs.lines:
            return start.startswith(outputs.line_starts)
    return False


def stored_checksums(record: Path) -> dict[str, str | None]:
    """Return the checksums that a record lists. There are none if it is absent or damaged."""
    if not is_record(record):
        return {}
    try:
        content = read_json(record)
    except DataError:
        return {}
    return dict(content.get("provenance", content).get("checksums", {}))


def stored_tables(folder: Path) -> list[Path]:
    """Return the tables that score-logprobs wrote. Users have files of these names too."""
    checksums = stored_checksums(folder / SCORE_RECORD)
    return [folder / name for name in TABLES.values() if name in checksums]


def is_unchanged(path: Path, checksums: Checksums | None = None) -> bool:
    """Tell whether a file or a whole folder is as seqtool wrote it.

    `checksums` are from the record beside `path`. A page or a record needs none.
    """
    checksums = checksums or {}
    if path.is_dir():
        return is_listed_as_it_is(path, path.parent, checksums)
    if not path.is_file():
        return False
    if path.name in checksums:
        return _matches(path, checksums[path.name])
    if is_page(path):
        content = path.read_bytes()
        seal_length = len(_seal(b""))
        return content[-seal_length:] == _seal(content[:-seal_length])
    if not is_record(path):
        return False
    try:
        read_json(path)  # This verifies the record's own checksum.
    except DataError:
        return False
    return True


def is_listed_as_it_is(path: Path, folder: Path, checksums: Checksums) -> bool:
    """Tell whether `folder`'s record lists this file, or all files in this folder, as they are.

    Nothing else counts here. A link is the user's doing, and so is another run's record.
    """
    if path.is_symlink():
        return False
    name = path.relative_to(folder).as_posix()
    if not path.is_dir():
        return name in checksums and _matches(path, checksums[name])
    if not any(listed.startswith(f"{name}/") for listed in checksums):
        return False
    return all(is_listed_as_it_is(entry, folder, checksums) for entry in path.iterdir())


def _matches(file: Path, listed: str | int | None) -> bool:
    if isinstance(listed, int):
        return listed == file.stat().st_size
    return listed == file_checksum(file)


def is_output(path: Path) -> bool:
    """Tell whether a command wrote this file or folder, as one may have into a folder of data."""
    aside = _ASIDE_NAME.fullmatch(path.name)
    if aside and is_output(path.with_name(aside[1])):
        return True
    if path.name in (TOKEN_FILES, TOKEN_INDEXES):
        return True
    if is_decay(path) or is_record(path / REFERENCE_RECORD):
        return True
    if path.name in TABLES.values():
        return path in stored_tables(path.parent)
    if path.suffix == ".html":
        return is_page(path)
    for outputs in OUTPUTS.values():
        if path.name == outputs.record and is_record(path):
            return True
        if path.name == outputs.journal:
            return True
        if path.name in outputs.others and _has_begun(path.parent, outputs):
            return True
        if path.name == outputs.lines and _has_begun(path.parent, outputs):
            # Two commands write results.json, so a user's items.jsonl may lie beside eval-ppl's.
            if could_be_output(path):
                return True
            return path.name in stored_checksums(path.parent / outputs.record)
    return _is_exported(path) or is_record(path / CHECKPOINT_RECORD)


def is_decay(path: Path) -> bool:
    """Tell whether this is the folder in which a training run keeps a decay that it has left."""
    is_named = _DECAY_NAME.fullmatch(path.name) is not None
    return is_named and _has_begun(path.parent, OUTPUTS[Command.TRAIN])


def _has_begun(folder: Path, outputs: Outputs) -> bool:
    if outputs.journal and (folder / outputs.journal).exists():
        return True
    return is_record(folder / outputs.record)


def _is_exported(path: Path) -> bool:
    record = path.parent / EXPORT_RECORD
    if not is_record(record):
        return False
    try:
        return path.name in read_json(record)["files"]
    except (DataError, KeyError):
        return False


# Deleting, and setting aside


def delete_if_unchanged(path: Path, checksums: Checksums | None = None) -> bool:
    """Delete a file or folder if it is as seqtool wrote it, and tell whether it was."""
    if not is_unchanged(path, checksums):
        return False
    if path.is_dir():
        remove_folder(path)
    else:
        path.unlink()
    return True


def delete_or_rename(path: Path, checksums: Checksums | None = None) -> None:
    """Free the name `path` for a new output. What may be the user's gets another name."""
    if not delete_if_unchanged(path, checksums) and os.path.lexists(path):
        warn_of_kept(path, set_aside(path))


def warn_of_kept(path: Path, aside: Path) -> None:
    """Tell the user the new name of what seqtool could not show to be its own."""
    warn(f"{path} may hold work of your own, so it is kept as {aside}.")


def set_aside(path: Path, label: str = "old") -> Path:
    """Rename a file or folder to its `free_name`, and return that."""
    return path.rename(free_name(path, label))


def copy_aside(path: Path, label: str, folder: Path) -> Path:
    """Copy a file to its `free_name` in `folder`, unless an equal copy is there already."""
    checksum = file_checksum(path)
    for earlier in folder.glob(f"{path.name}*.{label}"):
        if file_checksum(earlier) == checksum:
            return earlier
    return Path(shutil.copyfile(path, free_name(folder / path.name, label)))


def free_name(path: Path, label: str) -> Path:
    """Return `<path>.<label>`, or `<path>.2.<label>` and so on if that is taken."""
    aside = path.with_name(f"{path.name}.{label}")
    number = 1
    while os.path.lexists(aside):
        number += 1
        aside = path.with_name(f"{path.name}.{number}.{label}")
    return aside


def is_set_aside(path: Path) -> bool:
    """Tell whether the name is one that `set_aside` gives, or that of a decay that a run left."""
    return any(name.fullmatch(path.name) for name in (_ASIDE_NAME, _DECAY_NAME))


# Pages


def page_path(folder: Path, command: Command) -> Path:
    """Return where a command's page goes, in a folder that other commands may share."""
    outputs = OUTPUTS[command]
    report = folder / REPORT_PAGE
    if outputs.second_page is None:
        return report
    second = folder / outputs.second_page
    if any((folder / name).exists() for name in outputs.yields_page_to):
        return second
    # collate-check has no `output.overwrite` with which to get past a user's file.
    if command == Command.COLLATE_CHECK and os.path.lexists(report) and not is_page(report):
        return second
    # score-logprobs yields to any other page, and stays where it has once been moved.
    if command == Command.SCORE_LOGPROBS:
        is_taken = report.exists() and not _is_score_page(report)
        if is_taken or _is_score_page(second):
            return second
    return report


def save_page(path: Path, html: str) -> None:
    """Store a page, with a checksum of itself in a last comment. An edited page there is kept."""
    if _is_score_page(path) and SCORE_PAGE_MARK not in html:
        second = path.with_name(str(OUTPUTS[Command.SCORE_LOGPROBS].second_page))
        if os.path.lexists(second):
            set_aside(path)
        else:
            path.rename(second)
    # An unchanged page stays until the new one replaces it, so that a kill leaves one of them.
    if not is_unchanged(path):
        delete_or_rename(path)
    content = html.encode("utf-8", "backslashreplace")
    with atomic_write(path, "wb") as file:
        file.write(content + _seal(content))


def _is_score_page(path: Path) -> bool:
    return SCORE_PAGE_MARK.encode() in file_start(path, 1024)


def _seal(content: bytes) -> bytes:
    return f"<!-- {xxhash.xxh3_64_hexdigest(content)} -->\n".encode()


# The files of `check.write_clean`. Unlike other outputs, they are meant to be read as data.


class CleanFiles(NamedTuple):
    """CleanFiles names what `check.write_clean` writes for one data set."""

    clean: Path
    left_out: Path  # always written, so it also tells a `clean` of seqtool's from a user's own
    images: Path  # names the folder that relative image paths start from, if that is another


def clean_files(folder: Path, data_set: str | None = None) -> CleanFiles:
    """Return the files to write. Among several data sets, they carry each one's name."""
    if not data_set:
        return _clean_files(folder, "")
    safe_name = re.sub(r"[^\w.-]", lambda match: quote(match[0], safe=""), data_set)
    return _clean_files(folder, f"-{safe_name}")


def _clean_files(folder: Path, suffix: str) -> CleanFiles:
    clean = folder / f"clean{suffix}.jsonl"
    return CleanFiles(
        clean=clean, left_out=folder / f"left-out{suffix}.jsonl", images=image_note(clean)
    )


def is_cleaned(path: Path) -> bool:
    """Tell whether `check.write_clean` wrote the file, as it may have into a folder of data."""
    match = _CLEAN_NAME.fullmatch(path.name)
    if not match:
        return False
    left_out = _clean_files(path.parent, match[1] or "").left_out
    if not left_out.is_file() or not path.with_name(CHECK_RECORD).is_file():
        return False
    return file_start(left_out, len(_LEFT_OUT_START)) in (_LEFT_OUT_START, b"")


def image_note(file: Path) -> Path:
    """Return the note that names the folder of a clean file's images, or of a selection's."""
    return file.with_name(f"{file.name}.images")


def image_folder(file: Path) -> Path:
    """Return where a file's relative image paths start. A copy's are still its source's."""
    note = image_note(file)
    if file.suffix.lower() == ".jsonl" and note.is_file():
        return file.absolute().parent / os.fsdecode(note.read_bytes().rstrip(b"\r\n"))
    return file.absolute().parent
