"""One JSON record, parsed with the checks that the json module leaves out."""

from __future__ import annotations

import json
from collections import Counter
from itertools import accumulate
from typing import Any

from seqtool.data.cells import kind_of
from seqtool.data.sources.found import MAX_DEPTH
from seqtool.errors import BadRecord

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise BadRecord(f"the key {key[:80]!r} appears more than once")
    return fields


# Not strict: a raw tab inside a string can only mean a tab.
DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicates, strict=False)


def too_deep(raw: bytes) -> bool:
    """Whether JSON text nests beyond the limit, found without parsing it."""
    if len(raw) <= MAX_DEPTH or raw.count(b"[") + raw.count(b"{") <= MAX_DEPTH:
        return False
    marks = raw.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    return MAX_DEPTH + 1 in accumulate(map(_STEPS.__getitem__, brackets))


def as_fields(value: Any) -> dict[str, Any] | str:
    if isinstance(value, dict):
        return value
    return f'a record is a JSON object, such as {{"text": "..."}}, but this is {kind_of(value)}'


def syntax_fault(error: ValueError) -> str:
    if isinstance(error, BadRecord):
        return str(error)
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return "a number has too many digits"
