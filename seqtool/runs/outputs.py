"""The files that each command writes, and how seqtool tells its own from a user's.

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
from itertools import count
from pathlib import Path

import xxhash

from seqtool.config.fields import Command
from seqtool.errors import DataError
from seqtool.messages import warn
from seqtool.runtime.files import file_checksum, file_start, read_json


@dataclass(frozen=True)
class Outputs:
    """The names that one command writes in its folder."""

    record: str  # JSON with the provenance and, once the run has finished, its result
    journal: str | None = None  # the scores so far of a pass that is under way
    others: tuple[str, ...] = ()  # all that the data walker could take for data


OUTPUTS = {
    Command.COLLATE_CHECK: Outputs("check.json"),
    Command.EVAL_PPL: Outputs("results.json", "progress-eval.sqlite", ("documents.jsonl",)),
    Command.EVAL_TASKS: Outputs("results.json", "progress-tasks.sqlite", ("items.jsonl",)),
    Command.SCORE_LOGPROBS: Outputs(
        "run.json", "progress-score.sqlite", ("scores.jsonl", "features")
    ),
    Command.TRAIN: Outputs(
        "train.json",
        "progress-reference.sqlite",
        (
            "metrics.jsonl",
            "metrics.jsonl.lock",
            "reference.npy",
            "model",
            "checkpoints",
            "best",
            "starting-models",
        ),
    ),
    Command.EXPORT: Outputs("export.json"),
}
TABLES = ("scores.csv", "scores.parquet")  # users have such files too, so only a checksum counts

_RECORD_OPENING = b'{\n  "format_version": '
_PAGE_TITLE = " · seqtool</title>".encode()
# How seqtool's files begin, by their suffix or name. This proves nothing, but a file that begins
# otherwise is certainly a user's.
_OPENINGS = {
    ".json": (_RECORD_OPENING,),
    ".sqlite": (b"SQLite format 3",),
    ".npy": (b"\x93NUMPY",),
    "documents.jsonl": (b'{"dataset":',),
    "items.jsonl": (b'{"task":',),
    "scores.jsonl": (b'{"index":', b'{"dataset":'),
    "metrics.jsonl": (b'{"step":',),
}
_ASIDE = re.compile(r"(.+?)(\.\d+)?\.(old|damaged|weights)")


def is_record(path: Path) -> bool:
    """Whether seqtool wrote this JSON file, which may have been changed since."""
    return file_start(path, len(_RECORD_OPENING)) == _RECORD_OPENING


def is_page(path: Path) -> bool:
    """Whether seqtool wrote this page, which may have been changed since."""
    return _PAGE_TITLE in file_start(path, 2**16)


def could_be_output(path: Path) -> bool:
    """Whether the file is empty, or begins as seqtool's file of that name does."""
    if path.suffix == ".html":
        return is_page(path)
    openings = _OPENINGS.get(path.name, _OPENINGS.get(path.suffix, ()))
    start = file_start(path, 64)
    return path.is_file() and (not start or start.startswith(openings))


def sealed(page: str) -> bytes:
    """The page as it is stored, with a checksum of itself in a last comment."""
    content = page.encode("utf-8", "backslashreplace")
    return content + _seal(content)


def _seal(content: bytes) -> bytes:
    return f"<!-- {xxhash.xxh3_64_hexdigest(content)} -->\n".encode()


def is_unchanged(path: Path, checksums: Mapping[str, str | None] | None = None) -> bool:
    """Whether the file is as seqtool wrote it. `checksums` are from the record beside it."""
    if not path.is_file():
        return False
    if checksums and path.name in checksums:
        return checksums[path.name] == file_checksum(path)
    if is_page(path):
        stored, length = path.read_bytes(), len(_seal(b""))
        return stored[-length:] == _seal(stored[:-length])
    if not is_record(path):
        return False
    try:
        read_json(path)
    except DataError:
        return False
    return True


def stored_checksums(record: Path) -> dict[str, str | None]:
    """The checksums that a record lists, by path. There are none if it is absent or damaged."""
    if not is_record(record):
        return {}
    try:
        content = read_json(record)
    except DataError:
        return {}
    return dict(content.get("provenance", content).get("checksums", {}))


def release_name(path: Path, checksums: Mapping[str, str | None] | None = None) -> None:
    """Make `path` free: delete it if it is as seqtool wrote it, and otherwise rename it."""
    if is_unchanged(path, checksums):
        path.unlink()
    elif os.path.lexists(path):
        aside = set_aside(path)
        warn(f"{path} may hold work of your own, so it is kept as {aside}.")


def set_aside(path: Path, label: str = "old") -> Path:
    """Rename a file or folder to `<name>.<label>`, with a number if that is taken. Returns it."""
    return path.rename(free_name(path, label))


def copy_aside(path: Path, label: str, folder: Path) -> Path:
    """Copy a file into `folder`, named as by `set_aside`. An equal earlier copy serves again."""
    checksum = file_checksum(path)
    for earlier in folder.glob(f"{path.name}*.{label}"):
        if file_checksum(earlier) == checksum:
            return earlier
    return Path(shutil.copyfile(path, free_name(folder / path.name, label)))


def is_set_aside(path: Path) -> bool:
    """Whether the name is one that `set_aside` gives."""
    return _ASIDE.fullmatch(path.name) is not None


def free_name(path: Path, label: str) -> Path:
    numbers = count(2)
    aside = path.with_name(f"{path.name}.{label}")
    while os.path.lexists(aside):
        aside = path.with_name(f"{path.name}.{next(numbers)}.{label}")
    return aside


def stored_tables(folder: Path) -> list[Path]:
    """The tables that score-logprobs wrote in this folder."""
    written = stored_checksums(folder / OUTPUTS[Command.SCORE_LOGPROBS].record)
    return [folder / name for name in TABLES if name in written]


def is_output(path: Path) -> bool:
    """Whether a command wrote this file or folder, as one may have into a folder of data."""
    aside = _ASIDE.fullmatch(path.name)
    if aside and is_output(path.with_name(aside[1])):
        return True
    if path.name in TABLES:
        return path in stored_tables(path.parent)
    if path.suffix == ".html":
        return is_page(path)
    for outputs in OUTPUTS.values():
        if path.name == outputs.record and is_record(path):
            return True
        if path.name == outputs.journal:
            return True
        if path.name in outputs.others and _has_begun(path.parent, outputs):
            # Two commands write results.json, so a user's items.jsonl may lie beside eval-ppl's.
            if path.suffix != ".jsonl" or could_be_output(path):
                return True
            return path.name in stored_checksums(path.parent / outputs.record)
    return _is_exported(path) or is_record(path / "progress.json")


def _has_begun(folder: Path, outputs: Outputs) -> bool:
    if outputs.journal and (folder / outputs.journal).exists():
        return True
    return is_record(folder / outputs.record)


def _is_exported(path: Path) -> bool:
    record = path.parent / OUTPUTS[Command.EXPORT].record
    if not is_record(record):
        return False
    try:
        return path.name in read_json(record)["files"]
    except (DataError, KeyError):
        return False
