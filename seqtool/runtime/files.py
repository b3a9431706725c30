"""Files and folders that are written atomically, as strict JSON, and checked when they are read."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import countOf
from pathlib import Path
from typing import IO, Any

import orjson
import xxhash

from seqtool.errors import Damaged, DataError, RunError
from seqtool.runtime.world import World

FORMAT_VERSION = 1


@contextmanager
def atomic_write(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Write to a hidden file, which replaces `path` once all is on disk. `mode` is "w" or "wb"."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    options: dict[str, Any] = {}
    if "b" not in mode:
        # A lone surrogate is written as its \u escape, which JSON reads back unchanged.
        options = {"encoding": "utf-8", "errors": "backslashreplace", "newline": "\n"}
    try:
        with open(partial, mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path, world: World) -> Iterator[Path]:
    """Yield a folder for the ranks to fill, which becomes `path` once all is on disk."""
    partial = path.with_name(f".{path.name}.partial")
    replaced = path.with_name(f".{path.name}.replaced")

    def begin() -> None:
        # A run may have been killed between the renames in `end`.
        if replaced.exists() and not path.exists():
            replaced.rename(path)
        discard(replaced)
        discard(partial)
        partial.mkdir(parents=True)

    def end() -> None:
        for written in (*partial.rglob("*"), partial):
            if not written.is_symlink():
                _sync(written)
        if path.exists():
            path.rename(replaced)
        partial.rename(path)
        _sync(path.parent)
        discard(replaced)

    world.on_main(begin)
    try:
        yield partial
        world.barrier()
        world.on_main(end)
    except Exception as error:
        if world.is_main:  # On a full disk, the space is needed.
            shutil.rmtree(partial, ignore_errors=True)
        if type(error).__name__ == "SafetensorError":
            raise unwritable(path, error) from error
        raise


def remove_folder(path: Path) -> None:
    """Remove a folder atomically: it is renamed first, so that nobody sees it half removed."""
    hidden = path.with_name(f".{path.name}.removed")
    discard(hidden)
    if path.is_symlink():  # The user may have moved the folder to another disk, and it stays there.
        path.unlink()
    elif path.exists():
        shutil.rmtree(path.rename(hidden))


def discard(path: Path) -> None:
    """Delete a hidden leftover, if it exists. For a symbolic link, what it points to is kept."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def unwritable(path: Path, cause: BaseException) -> RunError:
    return RunError(
        f"{path} cannot be written: {cause}\nCheck the disk's space and quota. What was saved "
        "before is kept, and the same command resumes."
    )


def json_line(value: Any) -> str:
    """Return `value` as one line of strict JSON. NaN and infinity raise ValueError."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False) + "\n"


def compact_line(value: dict[str, Any]) -> str:
    """Do as `json_line`, without spaces, and ten times faster on floats."""
    try:
        line = orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE)
    except orjson.JSONEncodeError:  # It refuses a lone surrogate, and an integer beyond 64 bits.
        pass
    else:
        # It also writes NaN as null, so a line with further nulls must read back the same.
        if line.count(b"null") == countOf(value.values(), None) or orjson.loads(line) == value:
            return line.decode()
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")) + "\n"


def write_json(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """Write a result file, with its format version first, and a checksum of all that it holds.

    Returns what `read_json` will give for it.
    """
    # The checksum must be of what a reader will get, such as text in place of a numeric key.
    stored = json.loads(json.dumps({"format_version": FORMAT_VERSION, **content}, allow_nan=False))
    holder = stored.get("provenance", stored)
    holder["checksum"] = _content_checksum(stored)
    with atomic_write(path) as file:
        file.write(json.dumps(stored, ensure_ascii=False, indent=2) + "\n")
    del holder["checksum"]
    return dict(stored)


def read_json(path: Path) -> dict[str, Any]:
    """Read back what `write_json` wrote, and refuse it if it is damaged."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise Damaged(f"{path} cannot be read: {error}") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise Damaged(f"{path} has no format_version, so seqtool did not write it.")
    if version > FORMAT_VERSION:
        raise DataError(f"{path} has format version {version}. Upgrade seqtool to read it.")
    if not _pop_and_verify_checksum(content):
        raise Damaged(
            f"{path} is damaged: it does not match its checksum. If you edited it on purpose, "
            'set its "checksum" to null.'
        )
    return dict(content)


def _pop_and_verify_checksum(content: dict[str, Any]) -> bool:
    """Take the checksum out of a result file's content, and say whether the rest is intact."""
    holder = content["provenance"] if isinstance(content.get("provenance"), dict) else content
    if "checksum" in holder:
        stored = holder.pop("checksum")
        return stored in (None, _content_checksum(content))
    # A file from before there were checksums has neither key, so "checksums" alone is damage.
    sections = [value for value in content.values() if isinstance(value, dict)]
    return not any("checksums" in section for section in (content, *sections))


def _content_checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def file_start(path: Path, size: int) -> bytes:
    """Return a file's first bytes, by which seqtool knows its own. A missing file has none."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size)


def file_checksum(path: Path) -> str | None:
    """Return the checksum of a file's bytes, or None if it is not there."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def checksums(folder: Path, files: Iterable[Path]) -> dict[str, str | None]:
    """Return the checksum of each file, by its path relative to `folder`."""
    return {file.relative_to(folder).as_posix(): file_checksum(file) for file in files}


def damaged_files(folder: Path, stored: Mapping[str, str | None]) -> list[Path]:
    """Return the files whose checksums are `stored`, but which are missing or have changed."""
    return [folder / name for name in stored if file_checksum(folder / name) != stored[name]]
