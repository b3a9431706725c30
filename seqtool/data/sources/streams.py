"""A file as bounded chunks: unpacked, then as UTF-8, then as lines."""

from __future__ import annotations

import codecs
import io
import os
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from xopen import xopen

from seqtool.errors import DataError

CHUNK = 2**16

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


def unpacked(path: Path) -> Generator[bytes]:
    """The file's content, in chunks that are all full but the last."""
    try:
        # A descriptor has no name, so xopen goes by the content: browsers unpack a download and
        # leave its `.gz`. Only zstd needs its name, since pzstd starts with another magic number.
        with (
            open(os.open(path, os.O_RDONLY), "rb") as file,
            xopen(file, "rb", threads=0, format="zst" if path.suffix == ".zst" else None) as stream,
        ):
            yield from iter(partial(stream.read, CHUNK), b"")
    except EOFError as error:
        raise DataError(f"{path} is truncated: it ends inside its compressed data.") from error
    except Exception as error:  # each of xopen's back ends has an error class of its own
        if isinstance(error, OSError) and error.strerror:
            raise DataError(f"{path} cannot be read: {error.strerror}.") from error
        raise DataError(f"{path} is corrupt: {error}.") from error


def peek(chunks: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """At least the first `size` bytes, if there are so many, and all the chunks again."""
    head = b""
    while len(head) < size and (chunk := next(chunks, None)) is not None:
        head += chunk
    return head, chain([head], chunks)


def first_bytes(path: Path, size: int = 512) -> bytes:
    with closing(unpacked(path)) as chunks:
        return next(chunks, b"")[:size]


def as_utf8(path: Path, encoding: str | None, table: bool = False) -> Iterator[bytes]:
    """A text file's content as UTF-8 without a byte-order mark. UTF-8 itself passes unchecked."""
    head, chunks = peek(unpacked(path), 512)
    mark, encoding = detect_encoding(head, encoding)
    chunks = chain([next(chunks)[len(mark) :]], chunks)
    if encoding != "utf-8":
        chunks = _transcode(chunks, encoding, path)
    head, chunks = peek(chunks, 4096)
    # The line ends of old Macs. Their spreadsheets still break lines inside a cell with `\n`.
    first_line, newline, _ = head.partition(b"\n")
    if b"\r" in first_line[:-1] and (table or not newline):
        return _without_carriage_returns(chunks)
    return chunks


def detect_encoding(head: bytes, stated: str | None) -> tuple[bytes, str]:
    """The byte-order mark that `head` starts with, if any, and the file's encoding."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return mark, encoding
    if stated:
        return b"", codecs.lookup(stated).name.removesuffix("-sig")
    # Unmarked UTF-16 has a zero beside each ASCII character, always on the same side.
    even, odd = head[:512:2].count(0), head[1:512:2].count(0)
    if max(even, odd) > len(head[:512]) / 20 + 4 * min(even, odd):
        return b"", "utf-16-le" if odd > even else "utf-16-be"
    return b"", "utf-8"


def _transcode(chunks: Iterable[bytes], encoding: str, path: Path) -> Iterator[bytes]:
    line = 1
    try:
        for text in codecs.iterdecode(chunks, encoding):
            line += text.count("\n")
            yield text.encode()
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise DataError(
            f"{path}, line {line}: not valid {encoding} ({getattr(error, 'reason', error)}). "
            "The file is damaged, or needs another data.encoding."
        ) from error


def _without_carriage_returns(chunks: Iterable[bytes]) -> Iterator[bytes]:
    after_return = False
    for chunk in chunks:
        rest = chunk.removeprefix(b"\n") if after_return else chunk
        after_return = chunk.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


class ChunkFile(io.RawIOBase):
    """An iterator of chunks as a file."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)  # an empty read would mean the end of the file
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


@dataclass(slots=True)
class Overlong:
    """Stands for a line over the limit, which is never held whole."""

    quotes: int  # how many `"` it has, known once the next line is read: CSV needs that to go on


def lines(chunks: Iterable[bytes], limit: int) -> Iterator[bytes | Overlong]:
    """Lines without their `\\n`. One over `limit` bytes is reported as soon as that is known."""
    file = io.BufferedReader(ChunkFile(chunks), CHUNK)
    for line in iter(partial(file.readline, min(limit + 1, sys.maxsize)), b""):
        if len(line) <= limit or line.endswith(b"\n"):
            yield line.removesuffix(b"\n")
            continue
        yield (overlong := Overlong(line.count(b'"')))
        while not line.endswith(b"\n") and (line := file.readline(CHUNK)):
            overlong.quotes += line.count(b'"')
