"""Encode rows of bare token ids a block at a time, which is several times faster than one by one.

Only rows that the Encoder would take whole and without a remark are done here. Any other row is
left to it, so every rule and message stays in one place.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from operator import countOf

import numpy as np

from seqtool.data.columns import PROMPT_LENGTH, ROW_SWITCH, ColumnMap, fold
from seqtool.data.cuts import CUT_KEY
from seqtool.errors import BadRecord
from seqtool.types import EncodedRecord, Example, Ints, Part, Row

_NUMBERS = (int, float, bool)


def encode_plain_ids(
    rows: Sequence[Row], columns: ColumnMap, vocabulary_size: int, longest: int, bos: int | None
) -> dict[int, EncodedRecord]:
    """Encode the plain rows, and return them by their place in `rows`.

    `longest` is the most tokens that need no cut and no window.
    """
    id_lists = _id_lists(rows, columns, longest)
    tokens = _joined(id_lists.values())
    if not len(tokens):
        return {}
    bounds = np.cumsum([0, *map(len, id_lists.values())])
    starts = bounds[:-1]
    targets = np.ones(len(tokens), np.bool_)
    targets[starts] = False
    # As unsigned numbers, negative ids are too large as well.
    has_fault = np.maximum.reduceat(tokens.view("u8"), starts) >= vocabulary_size
    if bos is not None:
        has_fault |= (tokens[starts] == bos) & (tokens[starts + 1] == bos)

    encoded = {}
    spans = pairwise(bounds.tolist())
    for place, (start, end), left_out in zip(id_lists, spans, has_fault.tolist(), strict=True):
        if not left_out:
            example = Example(tokens[start:end], targets[start:end])
            encoded[place] = EncodedRecord(rows[place], "tokens", [Part([example])])
    return encoded


def _joined(id_lists: Iterable[list[int]]) -> Ints:
    """Join the lists into one array, which is empty if some value is no 64-bit integer."""
    packed = bytearray()
    for ids in id_lists:
        if countOf(map(type, ids), int) < len(ids):
            return np.empty(0, np.int64)
        try:
            packed += struct.pack(f"{len(ids)}q", *ids)
        except struct.error:
            return np.empty(0, np.int64)
    return np.frombuffer(packed, np.int64)


def _id_lists(rows: Sequence[Row], columns: ColumnMap, longest: int) -> dict[int, list[int]]:
    """Find the rows that hold only a list of fitting length and metadata, by their place."""
    keys: dict[tuple[str, ...], str | None] = {}  # a row's keys -> the one that holds its ids
    id_lists: dict[int, list[int]] = {}
    for place, row in enumerate(rows):
        fields = row.fields
        names = tuple(fields)
        if names not in keys:
            keys[names] = _key_of_ids(names, columns)
        key = keys[names]
        if key is None or row.error is not None:
            continue
        ids = fields[key]
        if type(ids) is not list or not 1 < len(ids) <= longest:
            continue
        if len(names) == 1 or all(name == key or _is_metadata(fields[name]) for name in names):
            id_lists[place] = ids
    return id_lists


def _key_of_ids(names: tuple[str, ...], columns: ColumnMap) -> str | None:
    """Find the key of a row's ids, or None if it has any other column that is read or flagged."""
    for pattern in (ROW_SWITCH, PROMPT_LENGTH, CUT_KEY):
        if any(pattern.fullmatch(fold(name)) for name in names):
            return None
    with suppress(BadRecord):
        key_map = columns.read(dict.fromkeys(names, 0))[0]
        if list(key_map.names) in (["input_ids"], ["tokens"]):
            return next(iter(key_map.names.values()))
    return None


def _is_metadata(value: object) -> bool:
    """Accept a word or a number. A list, even as JSON text, may line up with the tokens."""
    if type(value) is str:
        return not value.startswith(("[", "{"))
    return type(value) in _NUMBERS
