"""Read JSON files. The content, not the name, says whether a record is a line or spans lines.

The json module parses the records, and orjson the lines of numbers that it is sure to read alike.
The code here only finds where each record ends. ijson cannot do that: it refuses NaN, has no size
limit, and its C back end silently changes lone surrogates.
"""

from __future__ import annotations

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, count
from typing import Any

import orjson

from seqtool.config import DataConfig
from seqtool.data.cells import MAX_DEPTH, kind_of
from seqtool.data.readers.pipes import DataFile
from seqtool.data.readers.selection import has_shape
from seqtool.data.readers.streams import (
    CHUNK,
    TOO_DEEP,
    KeepText,
    Overlong,
    RawRow,
    as_utf8,
    has_unquoted_return,
    lines,
    not_utf8,
    peek,
    returns_as_newlines,
    too_large,
)
from seqtool.errors import BadRecord, DataError

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_NOT_LIST_OR_COLON = bytes(set(range(256)) - set(b"[:"))
_DEPTH_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_PADDING = " \t\r\ufeff\x1a"  # with the marks that joining Windows files leaves between lines
_OPENS_RECORDS = re.compile(r'\[\s*([{"]|\[\s*([{\d]|$)|$)')
_OPENS_IDS = re.compile(r"\[\s*-?\d")
_OPENS_OBJECTS = re.compile(r"\[\s*\{")
_SPEAKER_KEYS = ("role", "from")
_SPEECH_KEYS = ("content", "value", "parts", "tool_calls")
_BETWEEN = re.compile(r"[ \t\r\n,\x1a]*")
_IN_STRING = re.compile(r'[^"\\]*(?:\\.[^"\\]*)*', re.DOTALL)
_STRUCTURE = re.compile(r'[\[\]{}"]')
_END_OF_SCALAR = re.compile(r'[\[\]{}",\s]')
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19  # orjson turns an integer beyond 64 bits into a float.


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise BadRecord(f"the key {key[:80]!r} appears more than once")
    return fields


# The decoder is not strict, since a raw tab inside a string can only mean a tab.
DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicates, strict=False)


def _without_escapes(raw: bytes) -> bytes:
    """Drop escaped backslashes and quotes, so that every quote left opens or closes a string."""
    return raw.replace(b"\\\\", b"").replace(b'\\"', b"")


def too_deep(raw: bytes) -> bool:
    """Tell whether JSON text nests beyond the limit, without parsing it."""
    if len(raw) <= MAX_DEPTH or raw.count(b"[") + raw.count(b"{") <= MAX_DEPTH:
        return False
    # This may run over every byte of a long record, so no step of it is a loop in Python.
    marks = _without_escapes(raw).translate(None, _NOT_STRUCTURE)
    outside_strings = marks.replace(b'""', b"").split(b'"')[::2]
    depths = accumulate(map(_DEPTH_STEPS.__getitem__, b"".join(outside_strings)))
    return MAX_DEPTH + 1 in depths


def _as_fields(value: Any) -> dict[str, Any] | str:
    """Return a JSON value as a row's fields, or the reason why it is no record."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list) and value:
        if type(value[0]) in (int, float):
            return {"input_ids": value}
        if isinstance(value[0], dict) and value[0].keys() & _SPEAKER_KEYS:
            return {"messages": value}
        return "a record that is a list holds messages or token ids, and this one holds neither"
    return f'a record is a JSON object, such as {{"text": "..."}}, but this is {kind_of(value)}'


def syntax_fault(error: ValueError) -> str:
    if isinstance(error, BadRecord):
        return str(error)
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return "a number has too many digits"


def read_json(path: DataFile, data: DataConfig, keep: KeepText) -> Iterator[RawRow]:
    head, chunks = _opened(path, data)
    in_array = head.startswith("[") and not _opens_a_record(head, path, data)
    if _spans_lines(head, in_array):
        return _read_values(chunks, path, data.max_record_bytes, in_array, keep)
    return _read_lines(chunks, data.max_record_bytes, keep)


def _opened(path: DataFile, data: DataConfig) -> tuple[str, Iterator[bytes]]:
    """Return how the file starts, and all of its chunks."""
    head, chunks = peek(as_utf8(path, data.encoding), CHUNK)
    if b"\n" not in head and has_unquoted_return(_without_escapes(head)):
        head, chunks = peek(returns_as_newlines(chunks), CHUNK)
    return head.decode(errors="replace").strip(), chunks


def _opens_a_record(head: str, path: DataFile, data: DataConfig) -> bool:
    """Tell whether the file's first list holds one record's ids or messages, and not records."""
    if not _OPENS_OBJECTS.match(head):
        return bool(_OPENS_IDS.match(head))
    with suppress(DataError):  # Reading the file will meet this fault again, and report it.
        _, chunks = _opened(path, data)
        items = _read_values(
            chunks, path, data.max_record_bytes, in_array=True, keep=lambda _: None
        )
        _, item, _ = next(items)
        if isinstance(item, dict) and item.keys() & _SPEAKER_KEYS and item.keys() & _SPEECH_KEYS:
            # A message is a record by itself under a setting such as data.columns.text=content.
            return not has_shape(item, data)
    return False


def _spans_lines(head: str, in_array: bool) -> bool:
    """Tell whether a file that starts so is an array of records, or has them over several lines."""
    first, _, rest = head.partition("\n")
    try:
        end = DECODER.raw_decode(head)[1]
    except (ValueError, RecursionError):  # The first value is broken, or longer than the head.
        if in_array:
            return bool(_OPENS_RECORDS.match(first))
        if head.startswith("["):
            return bool(rest) and first.rstrip().endswith(("[", "{", ","))
        return first.strip() == "{"
    return head.startswith(("[", "{")) and (end > len(first) or (in_array and not rest))


def _flat_object(line: bytes) -> dict[str, Any] | None:
    """Quickly read an object with lists in it and no other object. None leaves it to `json`."""
    if line[:1] != b"{" or line.find(b"[") < 0 or line.find(b"{", 1) > 0:
        return None
    marks = line.translate(None, _NOT_LIST_OR_COLON)
    if len(marks) >= MAX_DEPTH:  # With fewer, it cannot nest too deeply.
        return None
    if _LONG_NUMBER in line.translate(_DIGITS_AS_ZEROS):
        return None
    try:
        fields: dict[str, Any] = orjson.loads(line)
    except orjson.JSONDecodeError:
        return None
    if marks.count(b":") != len(fields):  # A key may be there twice, which orjson lets pass.
        return None
    return fields


def _read_lines(chunks: Iterable[bytes], limit: int, keep: KeepText) -> Iterator[RawRow]:
    decode = DECODER.raw_decode
    for number, line in enumerate(lines(chunks, limit), 1):
        place = f"line {number}"
        if isinstance(line, Overlong):
            keep(b"")  # Otherwise a blank line before it would pass for its text.
            yield place, too_large(limit), 0
            continue
        keep(line)
        fields = _flat_object(line)
        if fields is not None:
            yield place, fields, len(line)
            continue
        if too_deep(line):
            yield place, TOO_DEEP, 0
            continue
        try:
            text = line.decode().strip(_PADDING)
            if not text:
                continue
            value, end = decode(text)
        except UnicodeDecodeError as error:
            yield place, not_utf8(error), 0
        except ValueError as error:
            yield place, syntax_fault(error), 0
        else:
            if end == len(text) or text[end:] == ",":
                yield place, _as_fields(value), len(line)
            else:
                yield place, f"not valid JSON: more follows the record at column {end + 1}", 0


def _read_values(
    chunks: Iterable[bytes], path: DataFile, limit: int, in_array: bool, keep: KeepText
) -> Iterator[RawRow]:
    """Read an array, or records that span lines. Most records lie whole in the buffer.

    Of one that does not, only brackets and quotes are followed, so the limits apply before its end.
    """
    cursor = _Cursor(chunks, path)
    if in_array and cursor.next_character():
        cursor.advance(cursor.position + 1)
    for row in count():
        character = cursor.next_character()
        if in_array and character == "]":
            cursor.advance(cursor.position + 1)
            if cursor.next_character():
                raise cursor.fault("more follows the end of the JSON array")
            return
        if not character:
            if in_array:
                raise cursor.fault("the file is truncated: its JSON array is never closed")
            return
        place = f"line {cursor.line}, row {row}"
        buffered = _in_buffer(cursor, limit)
        if buffered is not None:
            content, text = buffered
            keep(text)
            yield place, content, len(text)
        else:
            yield from _across_buffers(cursor, place, limit, keep)


class _Cursor:
    """A cursor is a position in the decoded file, of which one chunk is held."""

    def __init__(self, chunks: Iterable[bytes], path: DataFile) -> None:
        self._texts = codecs.iterdecode(chunks, "utf-8")
        self.path = path
        self.buffer = ""
        self.position = 0
        self.line = 1

    def advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.position, to)
        self.position = to

    def refill(self) -> bool:
        """Drop what is behind, and add a chunk. Return False at the end of the file."""
        try:
            text = next(self._texts, "")
        except UnicodeDecodeError as error:
            self.line += error.object.count(b"\n", 0, error.start)
            raise self.fault(not_utf8(error)) from error
        self.buffer = self.buffer[self.position :] + text
        self.position = 0
        return bool(text)

    def next_character(self) -> str:
        """Move to the next value or closing bracket, and return its first character, if any."""
        while True:
            self.advance(_end_of(_BETWEEN, self.buffer, self.position))
            if self.position < len(self.buffer) or not self.refill():
                return self.buffer[self.position : self.position + 1]

    def fault(self, cause: str, line: int | None = None) -> DataError:
        return DataError(f"{self.path}, line {line or self.line}: {cause}.")


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    if match:
        return match.end()
    return start


def _in_buffer(cursor: _Cursor, limit: int) -> tuple[dict[str, Any] | str, bytes] | None:
    """Read the next record and its text, if it is sound and all in the buffer."""
    try:
        value, end = DECODER.raw_decode(cursor.buffer, cursor.position)
    except (ValueError, RecursionError):
        return None
    raw = cursor.buffer[cursor.position : end].encode()
    if not isinstance(value, dict | list) or len(raw) > limit or too_deep(raw):
        return None
    cursor.advance(end)
    return _as_fields(value), raw


def _across_buffers(cursor: _Cursor, place: str, limit: int, keep: KeepText) -> Iterator[RawRow]:
    """Read the next record piece by piece, since it is broken or runs past the buffer."""
    first_line = cursor.line
    held: list[str] = []
    size = 0
    pieces = _pieces_of_value(cursor)
    for piece, depth in pieces:
        held.append(piece)
        size += len(piece.encode())
        if size > limit or depth > MAX_DEPTH:
            held.clear()
            yield place, TOO_DEEP if depth > MAX_DEPTH else too_large(limit), 0
            # Only a caller that goes on pays for finding the record's end.
            for _ in pieces:
                pass
            return
    text = "".join(held)
    keep(text.encode())
    try:
        value = DECODER.decode(text)
    except json.JSONDecodeError as error:
        # Where the next record starts is now a guess, so skipping this one could lose others.
        cause = f"not valid JSON: {error.msg.removesuffix(' at')}"
        raise cursor.fault(cause, first_line + error.lineno - 1) from error
    except ValueError as error:
        yield place, syntax_fault(error), 0
    else:
        yield place, _as_fields(value), size


def _pieces_of_value(cursor: _Cursor) -> Iterator[tuple[str, int]]:
    """Move past one value. Yields its text a buffer at a time, with the deepest nesting so far."""
    line = cursor.line
    depth = deepest = 0
    in_string = done = False
    is_scalar = cursor.buffer[cursor.position] not in '[{"'
    while True:
        text = cursor.buffer
        end = cursor.position
        while end < len(text) and not done:
            if is_scalar:
                mark = _END_OF_SCALAR.search(text, end)
                end = mark.start() if mark else len(text)
                done = mark is not None
            elif in_string:
                end = _end_of(_IN_STRING, text, end)
                if text[end : end + 1] != '"':
                    break  # A last backslash stays in the buffer, to meet what it escapes.
                end += 1
                in_string = False
                done = depth == 0
            else:
                mark = _STRUCTURE.search(text, end)
                if mark is None:
                    end = len(text)
                    break
                end = mark.end()
                if mark[0] == '"':
                    in_string = True
                elif mark[0] in "[{":
                    depth += 1
                    deepest = max(deepest, depth)
                else:
                    depth -= 1
                done = depth == 0 and not in_string
        piece = text[cursor.position : end]
        cursor.advance(end)
        yield piece, deepest
        if done:
            return
        if not cursor.refill():
            raise cursor.fault("the file is truncated, or a quote or bracket is never closed", line)
