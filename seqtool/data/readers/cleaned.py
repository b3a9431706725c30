"""The names of the files that `check.write_clean` writes, by which the readers know them again."""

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
    """One data set's."""

    clean: Path
    left_out: Path  # always written, so it also tells a `clean` of seqtool's from a user's own
    images: Path  # names the folder that relative image paths start from, if that is another


def clean_files(folder: Path, data_set: str | None = None) -> CleanFiles:
    """Among several data sets, the files carry each one's name."""
    safe = re.sub(r"[^\w.-]", lambda found: quote(found[0], safe=""), data_set or "")
    return _files(folder, safe and f"-{safe}")


def _files(folder: Path, suffix: str) -> CleanFiles:
    names = f"clean{suffix}.jsonl", f"left-out{suffix}.jsonl", f"clean{suffix}.jsonl.images"
    return CleanFiles(*(folder / name for name in names))


def is_cleaned(path: Path) -> bool:
    """Whether collate-check wrote it, as it may have into a folder of data."""
    if not (named := _NAME.fullmatch(path.name)):
        return False
    left_out = _files(path.parent, named[1] or "").left_out
    if not (left_out.is_file() and path.with_name("check.json").is_file()):
        return False
    return file_start(left_out, len(_OPENING)) in (_OPENING, b"")


def image_folder(file: Path) -> Path:
    """Where a file's relative image paths start from. A clean file's are still its source's."""
    note = file.with_name(f"{file.name}.images")
    if _NAME.fullmatch(file.name) and note.is_file():
        return file.absolute().parent / os.fsdecode(note.read_bytes().rstrip(b"\r\n"))
    return file.absolute().parent
