"""The one padding core, under the engine's padded batches and every public collator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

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
