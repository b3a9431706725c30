"""JSON files. The content, not the name, says whether a record is a line or spans lines."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from seqtool.config.data import DataConfig
from seqtool.data.sources.found import TOO_DEEP, Found, not_utf8, too_large
from seqtool.data.sources.json_arrays import read_json_values
from seqtool.data.sources.json_values import DECODER, as_fields, syntax_fault, too_deep
from seqtool.data.sources.streams import CHUNK, Overlong, as_utf8, lines, peek

_PADDING = " \t\r\ufeff\x1a"  # with the marks that joining Windows files leaves between lines
_OPENS_RECORDS = re.compile(r'\[\s*([{"]|$)')


def read_json(path: Path, data: DataConfig) -> Iterator[Found]:
    head, chunks = peek(as_utf8(path, data.encoding), CHUNK)
    if _spans_lines(head.decode(errors="replace").strip()):
        return read_json_values(chunks, path, data.max_record_bytes)
    return _read_lines(chunks, data.max_record_bytes)


def _spans_lines(head: str) -> bool:
    """Whether a file that starts so is an array, or objects printed over several lines."""
    first, _, rest = head.partition("\n")
    try:
        end = DECODER.raw_decode(head)[1]
    except (ValueError, RecursionError):  # broken, or longer than the head
        return first.strip() == "{" or bool(_OPENS_RECORDS.match(first))
    if head.startswith("["):
        return end > len(first) or not rest
    return head.startswith("{") and end > len(first)


def _read_lines(chunks: Iterable[bytes], limit: int) -> Iterator[Found]:
    decode = DECODER.raw_decode
    for number, line in enumerate(lines(chunks, limit), 1):
        place = f"line {number}"
        if isinstance(line, Overlong):
            yield place, too_large(limit), 0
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
                yield place, as_fields(value), len(line)
            else:
                yield place, f"not valid JSON: more follows the record at column {end + 1}", 0
