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
    """Return a mask [length] that is False on padding, and where each later document starts.

    The starts are counted once the padding is gone. Several keys may give them, and must agree.
    """
    real = np.ones(length, np.bool_)
    # For each key that marks documents, this holds each token's document, shaped [length].
    segments: dict[str, Ints] = {}
    mask = optional(cells, "attention_mask")
    if mask is not None:
        numbers = as_numbers(mask, "attention_mask")
        if len(numbers) == length and _numbers_documents(numbers):
            real = numbers > 0
            segments["attention_mask"] = numbers.astype(np.int64)
        else:
            real = as_mask(mask, "attention_mask", length)
    if not segments and _BOUND_KEYS.isdisjoint(cells):
        return real, []

    bounds = {key: cells[key] for key in BOUND_KEYS if optional(cells, key) is not None}
    # Segment ids come before lengths, since they mark padding that the lengths may leave out.
    for key, value in bounds.items():
        if key not in SEGMENT_KEYS:
            continue
        ids = _segment_ids(value, key, length)
        if ids is None:
            continue
        segments[key] = ids
        # Padding has the id -1, or 0 after documents that are numbered from 1.
        if ids[0] > 0 and ids[-1] == 0:
            real &= ids > 0
        else:
            real &= ids >= 0
    for key, value in bounds.items():
        if key in LENGTH_KEYS or key in OFFSET_KEYS:
            segments[key] = _from_lengths(value, key, real)

    starts_by_key = {}
    for key, document_ids in segments.items():
        starts_by_key[key] = np.flatnonzero(np.diff(document_ids[real])) + 1
    if "position_ids" in bounds:
        positions = as_ids(bounds["position_ids"], "position_ids")
        if len(positions) != length:
            raise BadRecord(f"'position_ids' has {len(positions)} entries for {length} tokens.")
        # Positions that never restart do not contradict the boundaries that another key gives.
        restarts = np.flatnonzero(np.diff(positions[real]) <= 0) + 1
        if len(restarts):
            starts_by_key["position_ids"] = restarts

    starts = _agreed_starts(starts_by_key)
    if "position_ids" in bounds and not _count_from_zero(positions, real, starts):
        flags["unread-column"] = (
            "'position_ids' do not count 0, 1, 2 through each document, as the model will"
        )
    return real, starts


def _agreed_starts(starts_by_key: dict[str, Any]) -> list[int]:
    """Return the documents' starts that every key gives. Raises BadRecord if they differ."""
    if not starts_by_key:
        return []
    readings: list[list[int]] = [starts.tolist() for starts in starts_by_key.values()]
    if any(reading != readings[0] for reading in readings[1:]):
        keys = " and ".join(map(repr, starts_by_key))
        raise BadRecord(f"{keys} give different documents. Keep one.")
    return readings[0]


def _numbers_documents(mask: Any) -> bool:
    """Tell whether a mask numbers its documents, as in 1 1 2 2 3 0, rather than holding weights."""
    if not (mask > 1).any():
        return False
    return bool(np.isin(np.diff(mask[mask != 0], prepend=0), (0, 1)).all())


def _segment_ids(value: Any, key: str, length: int) -> Ints | None:
    """Return each token's document [length], or None if the cell holds, say, documents' names."""
    try:
        ids = as_ids(value, key)
    except BadRecord:
        return None
    if not length or len(ids) != length:
        return None
    return ids


def _from_lengths(value: Any, key: str, real: Bools) -> Ints:
    """Return each token's document [n], from the documents' lengths or their running sums.

    The lengths may cover the row with its padding or without.
    """
    lengths = as_ids([value] if isinstance(value, int) else value, key)
    if key in OFFSET_KEYS:
        lengths = np.diff(lengths, prepend=0)
    if (lengths < 0).any():
        raise BadRecord(f"'{key}' gives a document a negative length.")
    total = sum(lengths.tolist())
    if total not in (len(real), real.sum()):
        raise BadRecord(f"'{key}' covers {total} tokens, and the row has {real.sum()}.")
    document_ids = np.arange(len(lengths)).repeat(lengths)
    segments = np.zeros(len(real), np.int64)
    if total == len(real):
        segments[:] = document_ids
    else:
        segments[real] = document_ids
    return segments


def _count_from_zero(positions: Ints, real: Bools, starts: list[int]) -> bool:
    """Tell whether the positions count 0, 1, 2 through each document."""
    if not starts and np.array_equal(positions, np.arange(len(real))):
        return True  # This is the default of a padded batch, which counts the padding too.
    documents = np.split(positions[real], starts)
    return all(np.array_equal(document, np.arange(len(document))) for document in documents)
