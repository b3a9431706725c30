"""Read plain text. A file is one document, or one for each line or paragraph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain

from seqtool.config import DataConfig
from seqtool.data.readers.pipes import DataFile
from seqtool.data.readers.streams import (
    KeepText,
    Overlong,
    RawRow,
    as_utf8,
    lines,
    not_utf8,
    returns_as_newlines,
    too_large,
)


def read_text(path: DataFile, data: DataConfig, keep: KeepText) -> Iterator[RawRow]:
    limit = data.max_record_bytes
    chunks = as_utf8(path, data.encoding)
    if _lines_end_in_returns(as_utf8(path, data.encoding), limit):
        chunks = returns_as_newlines(chunks)
    if data.split_on == "line":
        return _by_line(chunks, limit, keep)
    if data.split_on == "blank_line":
        return _by_paragraph(chunks, limit, keep)
    return _whole(chunks, limit, keep)


def read_typed(text: str, limit: int) -> Iterator[RawRow]:
    """Yield `data.text` as it is: not even its line ends change."""
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:  # Python keeps an argument's stray bytes as surrogates.
        yield f"character {error.start + 1}", "the text is not valid UTF-8", 0
        return
    if size > limit:
        yield "", too_large(limit), size
    else:
        yield "", {"text": text}, size


def _lines_end_in_returns(chunks: Iterable[bytes], limit: int) -> bool:
    """Tell whether every line ends in a lone `\\r`, the last too. In any other file it is text."""
    size = returns = 0
    last = b""
    for chunk in chunks:
        if not chunk:
            continue
        if b"\n" in chunk:
            return False
        size += len(chunk)
        returns += chunk.count(b"\r")
        last = chunk
        if size > limit:  # As one line, the file would be refused.
            return returns > 0
    return last.endswith(b"\r")


def _whole(chunks: Iterable[bytes], limit: int, keep: KeepText) -> Iterator[RawRow]:
    content = bytearray()
    for chunk in chunks:
        content += chunk
        if len(content) > limit:
            hint = "; data.split_on=line or blank_line reads the file as many documents"
            yield "", too_large(limit) + hint, 0
            return
    if content.strip():
        yield _document(bytes(content), None, keep)


def _by_line(chunks: Iterable[bytes], limit: int, keep: KeepText) -> Iterator[RawRow]:
    for number, line in enumerate(lines(chunks, limit), 1):
        if isinstance(line, Overlong):
            yield f"line {number}", too_large(limit), 0
        elif line.strip():
            yield _document(line.removesuffix(b"\r"), number, keep)


def _by_paragraph(chunks: Iterable[bytes], limit: int, keep: KeepText) -> Iterator[RawRow]:
    paragraph: list[bytes] = []
    first_line = size = 0
    # A blank line is added to end the last paragraph.
    for number, line in enumerate(chain(lines(chunks, limit), [b""]), 1):
        if isinstance(line, bytes) and not line.strip():
            if paragraph:
                yield _document(b"\n".join(paragraph).removesuffix(b"\r"), first_line, keep)
            paragraph = []
            first_line = size = 0
            continue
        if size > limit:
            continue  # This is the rest of a paragraph that was refused.
        first_line = first_line or number
        if paragraph:
            size += 1  # for the newline before this line
        size += limit + 1 if isinstance(line, Overlong) else len(line)
        if isinstance(line, Overlong) or size > limit:
            paragraph = []
            yield f"line {first_line}", too_large(limit), 0
        else:
            paragraph.append(line)


def _document(content: bytes, line: int | None, keep: KeepText) -> RawRow:
    """Decode a document that starts at `line`, which is None for a whole file."""
    try:
        text = content.decode().replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        keep(content)
        line = (line or 1) + content.count(b"\n", 0, error.start)
        return f"line {line}", not_utf8(error), 0
    place = f"line {line}" if line else ""
    return place, {"text": text}, len(content)
