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
    if not length or before[0] != sequence[0]:
        return 0
    differs = before[:length] != sequence[:length]
    common = int(differs.argmax()) or length
    return common if common >= len(sequence) * _SMALLEST_SHARE else 0


def pack(
    sequences: Sequence[Ints], share: bool = False, multiple: int = 1, pad_id: int = 0
) -> PackedRow:
    """Pack in the given order. Padding, up to a multiple of `multiple`, sees only itself."""
    shares = [0] * len(sequences)
    if share:
        shares[1:] = starmap(shared_length, pairwise(sequences))
    pieces = [
        each[shared:] if shared else each for each, shared in zip(sequences, shares, strict=True)
    ]
    sizes = np.array([len(piece) for piece in pieces], np.int64)
    ends, real = sizes.cumsum(), sum(map(len, pieces))
    places = np.arange(round_up(real, multiple))
    tokens = np.concatenate([*pieces, np.full(len(places) - real, pad_id)], dtype=np.int64)
    positions, visible_until = np.zeros(len(places), np.int64), places + 1
    positions[:real] = places[:real] - (ends - sizes - np.array(shares, np.int64)).repeat(sizes)
    visible_until[:real] = ends.repeat(sizes)
    paths: list[Ints] = []
    for (start, end), shared in zip(pairwise([0, *ends.tolist()]), shares, strict=True):
        path = places[start:end]
        if shared:
            visible_until[paths[-1][:shared]] = end
            path = np.concatenate([paths[-1][:shared], path])
        paths.append(path)
    return PackedRow(tokens, positions, visible_until, paths)
