"""Append to a JSONL file that other processes append to as well."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from io import FileIO
from pathlib import Path
from typing import Any

from filelock import FileLock

from seqtool.runtime.files import json_line

_SEARCH_BYTES = 2**16  # The last newline is looked for backwards, this much at a time.


def append_jsonl(path: str | Path, rows: Iterable[Any]) -> None:
    """Append all of `rows` as strict JSON lines, or none of them. The lock is `<path>.lock`."""
    if isinstance(rows, Mapping | str):
        raise TypeError("append_jsonl takes a list of rows. Put a single row in a list.")
    # A lone surrogate is written as its \u escape, which JSON reads back unchanged.
    lines = memoryview("".join(map(json_line, rows)).encode("utf-8", "backslashreplace"))
    path = Path(path).resolve()  # Every name of the file must lead to one lock.
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"), open(path, "a+b", buffering=0) as file:
        _mend_last_line(file)
        size = file.seek(0, os.SEEK_END)
        try:
            while lines:  # An unbuffered write may take only some of the bytes.
                written = file.write(lines)
                lines = lines[written:]
            os.fsync(file.fileno())
        except BaseException:
            file.truncate(size)
            raise


def _mend_last_line(file: FileIO) -> None:
    """End a whole last line that lacks its newline, and remove one that a crash cut short."""
    size = file.seek(0, os.SEEK_END)
    start = _after_last_newline(file, size)
    if start == size:
        return
    file.seek(start)
    try:
        json.loads(file.readall())
    except ValueError:
        warnings.warn(
            f"{file.name}: removed a torn last line of {size - start} bytes.", stacklevel=3
        )
        file.truncate(start)
    else:
        file.write(b"\n")


def _after_last_newline(file: FileIO, size: int) -> int:
    """Return the offset just after the file's last newline, or 0 if it has none."""
    end = size
    while end:
        start = file.seek(max(end - _SEARCH_BYTES, 0))
        newline = file.read(end - start).rfind(b"\n")
        if newline >= 0:
            return start + newline + 1
        end = start
    return 0
