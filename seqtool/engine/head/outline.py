"""An outline is a row of logits in a few hundred numbers.

The row's softmax follows from it at any temperature, and under any top-k or top-p. The largest
logits are kept as they are. The others are counted in bins, which widen with their depth below
those, and each bin stands at the mean of its members.
"""

from __future__ import annotations

import torch
from torch import Tensor

from seqtool.engine.head.logits import Logits, Tiling
from seqtool.engine.head.summary import join_bands

_LARGEST = 128
_BINS = 192
_DEEPEST = 64.0  # nats. A lower logit, such as a forbidden token's, is taken to lie this deep.
_BAND_CELLS = 2**23  # A band holds its rows whole, in 32 MiB.


def outline_columns(logits: Logits, targets: Tensor) -> dict[str, Tensor]:
    """Return "target_logits" [U], "levels" [U, L] from the top down, and their "counts" [U, L]."""
    tiling = Tiling.of(logits, max(_BAND_CELLS // logits.shape[1], 1))
    buffer = logits.buffer(tiling.area)
    bands = []
    for rows in tiling.rows():
        tiles = [logits.tile(rows, columns, buffer).clone() for columns in tiling.columns()]
        bands.append(_outline(torch.cat(tiles, 1).float(), targets[rows]))
    return join_bands(bands)


def _outline(rows: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Outline `rows` [n, V], whose targets are `targets` [n]."""
    largest, ids = rows.topk(min(_LARGEST, rows.shape[1]))
    floor = largest[:, -1:]
    depths = (floor - rows).clamp_(0, _DEEPEST)
    bins = (depths / _DEEPEST).sqrt_().mul_(_BINS).long().clamp_(0, _BINS - 1)
    bins.scatter_(1, ids, _BINS)  # The largest logits go to a spare bin, which is dropped.
    empty = rows.new_zeros(len(rows), _BINS + 1)
    counts = empty.scatter_add(1, bins, torch.ones_like(rows))[:, :_BINS]
    depth_sums = empty.scatter_add(1, bins, depths)[:, :_BINS]
    return {
        "target_logits": rows.gather(1, targets[:, None])[:, 0],
        "levels": torch.cat([largest, floor - depth_sums / counts.clamp(min=1)], 1),
        "counts": torch.cat([torch.ones_like(largest), counts], 1),
    }
