"""Name the files that `check.write_clean` writes, so that the readers know them again."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from seqtool.runtime.files import file_start

_NAME = re.compile(r"(?:clean|left-out)(-.+)?\.jsonl(?:\.images)?")
_OPENING = b'{"row": '  # of each line of the records left out


class CleanFiles(NamedTuple):
    """These are the files that are written for one data set."""

    clean: Path
    left_out: Path  # always written, so it also tells a `clean` of seqtool's from a user's own
    images: Path  # names the folder that relative image paths start from, if that is another


def clean_files(folder: Path, data_set: str | None = None) -> CleanFiles:
    """Return the files to write. Among several data sets, they carry each one's name."""
    if not data_set:
        return _files(folder, "")
    safe_name = re.sub(r"[^\w.-]", lambda match: quote(match[0], safe=""), data_set)
    return _files(folder, f"-{safe_name}")


def _files(folder: Path, suffix: str) -> CleanFiles:
    return CleanFiles(
        clean=folder / f"clean{suffix}.jsonl",
        left_out=folder / f"left-out{suffix}.jsonl",
        images=folder / f"clean{suffix}.jsonl.images",
    )


def is_cleaned(path: Path) -> bool:
    """Tell whether collate-check wrote the file, as it may have into a folder of data."""
    match = _NAME.fullmatch(path.name)
    if not match:
        return False
    left_out = _files(path.parent, match[1] or "").left_out
    if not (left_out.is_file() and path.with_name("check.json").is_file()):
        return False
    return file_start(left_out, len(_OPENING)) in (_OPENING, b"")


def image_folder(file: Path) -> Path:
    """Return where a file's relative image paths start. A clean file's are still its source's."""
    note = file.with_name(f"{file.name}.images")
    if _NAME.fullmatch(file.name) and note.is_file():
        return file.absolute().parent / os.fsdecode(note.read_bytes().rstrip(b"\r\n"))
    return file.absolute().parent
