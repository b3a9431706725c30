"""Lay sequences out in rows, for the engine's batches and every public collator: padded or packed.

A packed row stores each shared prefix once. Sequences in sorted order are the depth-first walk of
their prefix tree, so each one need only be compared with the one before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from seqtool.types import Ints

Side = Literal["left", "right"]


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def pad_rows(rows: Sequence[Tensor], width: int, value: float, side: Side = "right") -> Tensor:
    """Stack rows of shape [n, ...] into a new [B, width, ...], filled out with `value`."""
    padded = rows[0].new_full((len(rows), width, *rows[0].shape[1:]), value)
    for index, row in enumerate(rows):
        start = width - len(row) if side == "left" else 0
        padded[index, start : start + len(row)] = row
    return padded


def real_positions(lengths: Sequence[int], width: int, side: Side = "right") -> Tensor:
    """[B, width] True on real tokens. It comes from lengths, since a real token may be the pad."""
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    return mask.flip(1) if side == "left" else mask


def position_ids(real: Tensor) -> Tensor:
    """[B, T] positions that count from each row's first real token; 0 on padding."""
    return (real.cumsum(1) - 1).masked_fill(~real, 0)


# Sharing a lone BOS would save nothing, and cost a long document the mask-free attention kernel.
_SMALLEST_SHARE = 1 / 64


@dataclass(slots=True)
class PackedRow:
    tokens: Ints  # [T]
    positions: Ints  # [T]
    visible_until: Ints  # [T] position j is visible to i when j <= i < visible_until[j]
    paths: list[Ints]  # for each sequence, where its tokens lie in the row


def shared_length(before: Ints, sequence: Ints) -> int:
    """How many leading tokens `sequence` takes over from the sequence before it."""
    length = min(len(before), len(sequence))
    differs = before[:length] != sequence[:length]
    common = int(differs.argmax()) if differs.any() else length
    return common if common >= len(sequence) * _SMALLEST_SHARE else 0


def pack(
    sequences: Sequence[Ints], share: bool = False, multiple: int = 1, pad_id: int = 0
) -> PackedRow:
    """Pack in the given order. Padding, up to a multiple of `multiple`, sees only itself."""
    shares = [0] * len(sequences)
    if share:
        shares[1:] = starmap(shared_length, pairwise(sequences))
    width = round_up(sum(map(len, sequences)) - sum(shares), multiple)
    tokens = np.full(width, pad_id, np.int64)
    positions = np.zeros(width, np.int64)
    visible_until = np.arange(1, width + 1)
    paths: list[Ints] = []
    end = 0
    for sequence, shared in zip(sequences, shares, strict=True):
        start, end = end, end + len(sequence) - shared
        tokens[start:end] = sequence[shared:]
        positions[start:end] = np.arange(shared, len(sequence))
        path = np.arange(start, end)
        if shared:
            path = np.concatenate([paths[-1][:shared], path])
        visible_until[path] = end
        paths.append(path)
    return PackedRow(tokens, positions, visible_until, paths)
