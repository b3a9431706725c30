"""Log-probs on oneDNN's CPU kernels, from the odds of all other tokens against the target.

A target's own logit is one dot product, so it is known before any tile. The product subtracts it
from the others, which leaves three passes over a tile and no maximum to carry between tiles.

The weight is the left operand, which oneDNN reads where it lies. Only the hidden states are packed
into oneDNN's layout, once for all tiles, so there is no second copy of the weight.
"""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from seqtool.engine.head import Request
from seqtool.engine.head.logits import LinearLogits
from seqtool.engine.task_sharing import share
from seqtool.private_api.torch import onednn_linear, onednn_packed
from seqtool.types import SCORE_COLUMNS

# This many ids for each thread fill oneDNN's blocks of six rows, and stay near a core's own cache.
_TILE_IDS = 252
_LEAST_TILE_CELLS = 2**17  # With fewer, the time would go to Python.
_MOST_TILE_IDS = 16 * _TILE_IDS  # A tile copies its rows of the weight, however many threads run.
_TIE = 1e-5  # of a logit's size; two nearer logits may differ only by rounding


def serves(logits: LinearLogits, request: Request) -> bool:
    """Say whether log-probs and `greedy` are all that is asked, of a plain product in oneDNN."""
    asks_more = request.top_k or request.entropy or request.token_sets is not None
    if asks_more or any(column.compute for column in SCORE_COLUMNS.values()):
        return False
    is_plain = logits.bias is None and logits.transform.cap is None
    rows, width = logits.hidden.shape
    return is_plain and logits.kernels.takes_onednn(rows, width, len(logits.weight))


def score_by_odds(
    logits: LinearLogits, rows: slice, targets: Tensor
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the "logprobs" and "greedy" [n] of a band of rows, and which [n] are unsettled.

    A row is unsettled if its odds are beyond fp32, or if another token ties with its target.
    """
    band = _Band(logits, rows, targets)
    width = _TILE_IDS * torch.get_num_threads()
    width *= min(max(_LEAST_TILE_CELLS // (_TILE_IDS * len(targets)), 1), 8)
    width = min(width, _MOST_TILE_IDS)
    tasks = []
    for start in range(0, len(logits.weight), width):
        tasks.append(partial(band.reduce_tile, start, start + width))
    maxima, sums = zip(*share(tasks), strict=True)
    lead = torch.stack(maxima).amax(0)  # of the best other token over the target
    odds = torch.stack(sums).sum(0, dtype=torch.float64)
    is_settled = odds.isfinite() & (lead.abs() > _TIE * (1 + band.shift.abs()))
    return {"logprobs": -odds.log1p(), "greedy": lead < 0}, ~is_settled


class _Band:
    """A band is n rows of logits, in bits and less each row's logit of its target."""

    def __init__(self, logits: LinearLogits, rows: slice, targets: Tensor) -> None:
        # exp2 is several times as fast as exp.
        to_bits = logits.transform.scale / logits.transform.temperature / math.log(2)
        hidden = logits.hidden[rows].float() * to_bits
        self._weight = logits.weight
        self._centre = logits.centre
        self._hidden = onednn_packed(hidden)
        self.shift = -(hidden * (self._weight[targets] - self._centre)).sum(1)
        ids, self._rows_by_target = targets.sort()
        self._sorted_targets = ids.numpy()

    def reduce_tile(self, start: int, end: int) -> tuple[Tensor, Tensor]:
        """Return the largest logit [n] and the odds [n] of these ids, without the target."""
        tile = onednn_linear(self._weight[start:end] - self._centre, self._hidden, self.shift)
        first, last = self._sorted_targets.searchsorted((start, end))
        if first < last:
            ids = self._sorted_targets[first:last] - start
            tile.numpy()[ids, self._rows_by_target.numpy()[first:last]] = -math.inf
        return tile.amax(0), tile.exp2_().sum(0)
