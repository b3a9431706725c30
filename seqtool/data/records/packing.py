"""Find a token row's padding, and where the documents that are packed into it begin."""

from __future__ import annotations

from typing import Any

import numpy as np

from seqtool.data.cells import as_ids, as_mask, as_numbers, optional
from seqtool.data.columns import BOUND_KEYS, LENGTH_KEYS, OFFSET_KEYS, SEGMENT_KEYS
from seqtool.errors import BadRecord
from seqtool.types import Bools, Ints

_BOUND_KEYS = frozenset(BOUND_KEYS)


def find_documents(
    cells: dict[str, Any], length: int, flags: dict[str, str]
) -> tuple[Bools, list[int]]:
    """[length] False on padding, and where each later document starts once the padding is gone."""
    real = np.ones(length, np.bool_)
    segments: dict[str, Ints] = {}  # by the key that says so: [length] each token's document
    if (mask := optional(cells, "attention_mask")) is not None:
        numbers = as_numbers(mask, "attention_mask")
        if len(numbers) == length and _numbers_documents(numbers):
            real, segments["attention_mask"] = numbers > 0, numbers.astype(np.int64)
        else:
            real = as_mask(mask, "attention_mask", length)
    if not segments and _BOUND_KEYS.isdisjoint(cells):
        return real, []

    given = {key: cells[key] for key in BOUND_KEYS if optional(cells, key) is not None}
    for key in (key for key in given if key in SEGMENT_KEYS):
        if (ids := _segment_ids(given[key], key, length)) is not None:
            segments[key] = ids
            # Padding has the id -1, or 0 after documents that are numbered from 1.
            real &= (ids > 0) if ids[0] > 0 == ids[-1] else (ids >= 0)
    for key in (key for key in given if key in LENGTH_KEYS + OFFSET_KEYS):
        segments[key] = _from_lengths(given[key], key, real)
    starts = {key: np.flatnonzero(np.diff(ids[real])) + 1 for key, ids in segments.items()}
    if "position_ids" in given:
        positions = as_ids(given["position_ids"], "position_ids")
        if len(positions) != length:
            raise BadRecord(f"'position_ids' has {len(positions)} entries for {length} tokens.")
        # Positions that never restart do not contradict the boundaries that another key gives.
        if len(restarts := np.flatnonzero(np.diff(positions[real]) <= 0) + 1):
            starts["position_ids"] = restarts

    first, *others = [each.tolist() for each in starts.values()] or [[]]
    if any(other != first for other in others):
        raise BadRecord(f"{' and '.join(map(repr, starts))} give different documents. Keep one.")
    if "position_ids" in given and not _count_from_zero(positions, real, first):
        flags["unread-column"] = (
            "'position_ids' do not count 0, 1, 2 through each document, as the model will"
        )
    return real, first


def _numbers_documents(mask: Any) -> bool:
    """Whether a mask numbers its documents, as in 1 1 2 2 3 0, rather than holding weights."""
    if not (mask > 1).any():
        return False
    return bool(np.isin(np.diff(mask[mask != 0], prepend=0), (0, 1)).all())


def _segment_ids(value: Any, key: str, length: int) -> Ints | None:
    """Each token's document. None if the cell holds something else, such as documents' names."""
    try:
        ids = as_ids(value, key)
    except BadRecord:
        return None
    return ids if 0 < length == len(ids) else None


def _from_lengths(value: Any, key: str, real: Bools) -> Ints:
    """[n] each token's document, from lengths or their running sums, with or without padding."""
    lengths = as_ids([value] if isinstance(value, int) else value, key)
    if key in OFFSET_KEYS:
        lengths = np.diff(lengths, prepend=0)
    if (lengths < 0).any():
        raise BadRecord(f"'{key}' gives a document a negative length.")
    total = sum(lengths.tolist())
    if total not in (len(real), real.sum()):
        raise BadRecord(f"'{key}' covers {total} tokens, and the row has {real.sum()}.")
    segments = np.zeros(len(real), np.int64)
    segments[slice(None) if total == len(real) else real] = np.arange(len(lengths)).repeat(lengths)
    return segments


def _count_from_zero(positions: Ints, real: Bools, starts: list[int]) -> bool:
    if not starts and np.array_equal(positions, np.arange(len(real))):
        return True  # the default of a padded batch, which counts the padding too
    documents = np.split(positions[real], starts)
    return all(np.array_equal(each, np.arange(len(each))) for each in documents)
