"""Encode rows of bare token ids a block at a time, which is several times faster than one by one.

Only rows that the Encoder would take whole and without a remark are done here. Any other row is
left to it, so every rule and message stays in one place.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, pairwise

import numpy as np

from seqtool.data.columns import PROMPT_LENGTH, ROW_SWITCH, ColumnMap, fold
from seqtool.data.cuts import CUT_KEY
from seqtool.errors import BadRecord
from seqtool.types import EncodedRecord, Example, Part, Row

_NUMBERS = (int, float, bool)


def encode_plain_ids(
    rows: Sequence[Row], columns: ColumnMap, vocabulary_size: int, longest: int, bos: int | None
) -> dict[int, EncodedRecord]:
    """By their place in `rows`. `longest` is the most tokens that need no cut and no window."""
    keys: dict[tuple[str, ...], str | None] = {}  # a row's keys -> the one that holds its ids
    found: dict[int, list[int]] = {}
    for place, row in enumerate(rows):
        fields = row.fields
        if (names := tuple(fields)) not in keys:
            keys[names] = _key_of_ids(names, columns)
        if (key := keys[names]) is None or row.error is not None:
            continue
        ids = fields[key]
        if type(ids) is not list or not 1 < len(ids) <= longest:
            continue
        if len(names) == 1 or all(name == key or _is_metadata(fields[name]) for name in names):
            found[place] = ids
    values = list(chain.from_iterable(found.values()))
    if set(map(type, values)) != {int}:
        return {}
    try:
        tokens = np.frombuffer(array("q", values), np.int64)
    except OverflowError:
        return {}
    bounds = np.cumsum([0, *map(len, found.values())])
    starts, targets = bounds[:-1], np.ones(len(tokens), np.bool_)
    targets[starts] = False
    # As unsigned numbers, negative ids are too large as well.
    remarkable = np.maximum.reduceat(tokens.view("u8"), starts) >= vocabulary_size
    if bos is not None:
        remarkable |= (tokens[starts] == bos) & (tokens[starts + 1] == bos)
    each = zip(found, pairwise(bounds.tolist()), remarkable.tolist(), strict=True)
    return {
        place: EncodedRecord(rows[place], "tokens", [Part([Example(tokens[a:b], targets[a:b])])])
        for place, (a, b), left_out in each
        if not left_out
    }


def _key_of_ids(names: tuple[str, ...], columns: ColumnMap) -> str | None:
    """None unless a row with these keys has ids, and no other column that is read or flagged."""
    for pattern in (ROW_SWITCH, PROMPT_LENGTH, CUT_KEY):
        if any(pattern.fullmatch(fold(name)) for name in names):
            return None
    with suppress(BadRecord):
        key_map = columns.read(dict.fromkeys(names, 0))[0]
        if list(key_map.names) in (["input_ids"], ["tokens"]):
            return next(iter(key_map.names.values()))
    return None


def _is_metadata(value: object) -> bool:
    """A word or a number. A list, even as JSON text, may line up with the tokens."""
    return not value.startswith(("[", "{")) if type(value) is str else type(value) in _NUMBERS
