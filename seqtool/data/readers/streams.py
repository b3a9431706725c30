"""The readers get a file from here as bounded chunks or lines, and the limits on a record."""

from __future__ import annotations

import codecs
import io
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any

from xopen import xopen

from seqtool.data.cells import MAX_DEPTH
from seqtool.data.readers.pipes import DataFile, Pipe
from seqtool.errors import DataError, SeqtoolError

# A raw row holds its place in its file (empty for the whole file), its fields or why it has none,
# and roughly its size in bytes.
RawRow = tuple[str, dict[str, Any] | str, int]
# A reader gives it a record's own text just before it yields the record: of JSON always, and of
# other formats where the record cannot be read. A record over the size limit is never held.
KeepText = Callable[[bytes], object]

TOO_DEEP = f"the record is nested more than {MAX_DEPTH} deep"


def too_large(limit: int) -> str:
    if limit % 2**20 == 0:
        size = f"{limit // 2**20} MiB"
    else:
        size = f"{limit:,} bytes"
    return f"the record is larger than {size} (data.max_record_bytes raises the limit)"


def not_utf8(error: UnicodeDecodeError) -> str:
    return (
        f"byte 0x{error.object[error.start]:02x} is not valid UTF-8; "
        "if the file has another encoding, name it, such as data.encoding=cp1252"
    )


CHUNK = 2**16

# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_MARKED = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")


def opened(path: DataFile) -> io.BufferedReader[Any]:
    """Open a file without a name, so that xopen goes by its content.

    A download that was unpacked on the way keeps its `.gz`.
    """
    if isinstance(path, Pipe):
        return path.open()
    return open(os.open(path, os.O_RDONLY), "rb")


def unpacked(path: DataFile) -> Generator[bytes]:
    """Yield the file's unpacked content, in chunks that are all full but the last."""
    try:
        with opened(path) as file:
            # xopen does not know the skippable frame that pzstd puts first.
            stated = "zst" if file.peek(4)[1:4] == b"\x2a\x4d\x18" else None
            with xopen(file, "rb", threads=0, format=stated) as stream:
                while chunk := stream.read(CHUNK):
                    yield chunk
    except SeqtoolError:  # A pipe raises errors of its own.
        raise
    except EOFError as error:
        raise DataError(f"{path} is truncated: it ends inside its compressed data.") from error
    except Exception as error:  # Each of xopen's back ends has an error class of its own.
        if isinstance(error, OSError) and error.strerror:
            raise DataError(f"{path} cannot be read: {error.strerror}.") from error
        raise DataError(f"{path} is corrupt: {error}.") from error


def peek(chunks: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """Return at least the first `size` bytes, if there are so many, and all the chunks again."""
    head = b""
    while len(head) < size:
        chunk = next(chunks, None)
        if chunk is None:
            break
        head += chunk
    return head, chain([head], chunks)


def first_bytes(path: DataFile, size: int = 512) -> bytes:
    with closing(unpacked(path)) as chunks:
        return next(chunks, b"")[:size]


def as_utf8(path: DataFile, stated: str | None) -> Iterator[bytes]:
    """Return a file's text as UTF-8 without a byte-order mark. UTF-8 itself passes unchecked."""
    chunks = unpacked(path)
    head = next(chunks, b"")
    encoding = codecs.lookup(stated or "utf-8").name.removesuffix("-sig")
    marked = [name for name in _MARKED if head.startswith("\ufeff".encode(name))]
    if marked:
        encoding = marked[0]
        head = head.removeprefix("\ufeff".encode(encoding))
    elif not stated and head[:512].count(0) > len(head[:512]) / 20:
        # UTF-16 and UTF-32 may be valid UTF-8, so decoding them would raise nothing.
        raise DataError(
            f"{path} is full of zero bytes: it is not text, or is UTF-16 or UTF-32 without a "
            "byte-order mark. Name its encoding, such as data.encoding=utf-16-le."
        )
    chunks_again = chain([head], chunks)
    if encoding == "utf-8":
        return chunks_again
    return _transcode(chunks_again, encoding, path)


def returns_as_newlines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Translate the line ends of a file whose lines end in a lone `\\r`, as old Macs wrote them."""
    decoder = io.IncrementalNewlineDecoder(None, translate=True)
    for chunk in chunks:  # Latin-1 carries any bytes through unchanged.
        yield decoder.decode(chunk.decode("latin-1")).encode("latin-1")
    yield decoder.decode("", final=True).encode("latin-1")


def has_unquoted_return(line: bytes) -> bool:
    """Tell whether a `\\r` lies inside the line, and outside its double quotes."""
    unquoted = line.removesuffix(b"\r").split(b'"')[::2]
    return any(b"\r" in piece for piece in unquoted)


def _transcode(chunks: Iterable[bytes], encoding: str, path: DataFile) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for chunk in chain(chunks, [b""]):
            text = decoder.decode(chunk, final=not chunk)
            line += text.count("\n")
            yield text.encode()
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise DataError(
            f"{path}, line {line}: not valid {encoding} ({getattr(error, 'reason', error)}). "
            "The file is damaged, or needs another data.encoding."
        ) from error


class ChunkFile(io.RawIOBase):
    """This makes a file of an iterator of chunks."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)  # An empty read would mean the end of the file.
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size


@dataclass(slots=True)
class Overlong:
    """This stands for a line over the limit, which is never held whole."""

    quotes: int  # how many `"` it has, known once the next line is read: CSV needs that to go on


def lines(chunks: Iterable[bytes], limit: int) -> Iterator[bytes | Overlong]:
    """Yield lines without their `\\n`. One over `limit` bytes is reported as soon as that shows."""
    file = io.BufferedReader(ChunkFile(chunks), CHUNK)
    most_bytes = min(limit + 1, sys.maxsize)
    while line := file.readline(most_bytes):
        if len(line) <= limit or line.endswith(b"\n"):
            yield line.removesuffix(b"\n")
            continue
        overlong = Overlong(line.count(b'"'))
        yield overlong
        # The rest of the line is read only now, so a caller that stops here does not pay for it.
        while line and not line.endswith(b"\n"):
            line = file.readline(CHUNK)
            overlong.quotes += line.count(b'"')
