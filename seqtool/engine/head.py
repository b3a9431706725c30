"""Reduce logits to per-token scores, tile by tile.

Each tile leaves a few numbers a row, taken relative to the tile's own maximum. They are combined
in fp64 once a row has been through the whole vocabulary.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from seqtool.engine.logits import Logits, Tiling, locate
from seqtool.types import SCORE_COLUMNS

_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Request:
    """What to compute beside log-probs."""

    temperature: float = 1.0
    top_k: int = 0
    entropy: bool = False


class RowSummary:
    """What the tiles of some rows add up to. Feed each tile to `centre_`, then to `add_`."""

    def __init__(self, targets: Tensor, top_k: int = 0, full_argmax: bool = False) -> None:
        self.targets = targets
        self.top_k = top_k
        self.full_argmax = full_argmax
        self.top: tuple[Tensor, Tensor] | None = None  # logits and ids, [n, top_k]
        self._maxima: list[Tensor] = []  # each of these lists holds an [n] for every tile
        self._argmaxima: list[Tensor] = []
        self._picked: list[Tensor] = []
        self._sums: list[Tensor] = []

    def centre_(self, tile: Tensor, columns: slice) -> Tensor:
        """Read what needs the raw logits, then subtract each row's maximum in place."""
        local, inside = locate(self.targets, columns, tile.shape[1])
        picked = tile.gather(1, local)[:, 0]
        if self.full_argmax or not tile.is_cpu:
            maximum, argmax = tile.max(1)
        else:  # on CPU an argmax costs ten maxima, and `greedy` needs it only to break ties
            maximum = tile.amax(1)
            candidates = (inside & (picked == maximum)).nonzero()[:, 0]
            argmax = torch.full_like(self.targets, -1 - columns.start)
            if len(candidates):
                argmax[candidates] = tile[candidates].argmax(1)
        self._maxima.append(maximum)
        self._argmaxima.append(argmax + columns.start)
        self._picked.append(picked.where(inside, 0))
        if self.top_k:
            self._keep_top(tile, columns)
        return tile.sub_(maximum[:, None])

    def add_(self, centred: Tensor, out: Tensor) -> Tensor:
        """Add the tile to the softmax's denominator. Returns its exponential, written to `out`."""
        if centred.is_cpu:  # there exp2 is twice as fast, and as exact for what matters to a sum
            exponential = torch.mul(centred, _LOG2_E, out=out).exp2_()
        else:
            exponential = torch.exp(centred, out=out)
        self._sums.append(exponential.sum(1))
        return exponential

    def _keep_top(self, tile: Tensor, columns: slice) -> None:
        logits, ids = tile.topk(min(self.top_k, tile.shape[1]))
        ids = ids + columns.start
        if self.top is not None:
            logits, ids = torch.cat([self.top[0], logits], 1), torch.cat([self.top[1], ids], 1)
            logits, order = logits.topk(min(self.top_k, logits.shape[1]))
            ids = ids.gather(1, order)
        self.top = logits, ids

    def finish(self) -> None:
        self.maxima, self.sums = _wide(self._maxima), _wide(self._sums)  # [n, tiles]
        self.log_total = (self.maxima + self.sums.log()).logsumexp(1)  # [n]
        self.logprobs = _wide(self._picked).sum(1) - self.log_total
        best_tile = self.maxima.argmax(1, keepdim=True)
        self.argmax = torch.stack(self._argmaxima, 1).gather(1, best_tile)[:, 0]

    def cross_entropy(self, other: RowSummary, products: list[Tensor]) -> Tensor:
        """[n] -E_self[log other], from each tile's sum of our exp times its centred logits."""
        offsets = other.maxima - other.log_total[:, None]
        weights = (self.maxima - self.log_total[:, None]).exp()
        return -(weights * (_wide(products) + self.sums * offsets)).sum(1)


def _wide(tiles: list[Tensor]) -> Tensor:
    stacked = torch.stack(tiles, 1)
    return stacked if stacked.is_mps else stacked.double()  # Apple's GPUs have no fp64


@torch.no_grad()
def score_targets(
    logits: Logits,
    targets: Tensor,
    request: Request,
    chunk_size: int | None = None,
    reference: Logits | None = None,
) -> dict[str, Tensor]:
    """The fields of TokenScores for `targets` [U]. A reference gets the same temperature."""
    logits = logits.at_temperature(request.temperature)
    reference = reference and reference.at_temperature(request.temperature)
    tiling = Tiling.of(logits, chunk_size)
    buffers = [logits.buffer(tiling.area) for _ in range(3 if reference else 1 + request.entropy)]
    pieces = [
        _score_rows(logits, reference, rows, targets[rows], request, tiling, buffers)
        for rows in tiling.rows()
    ]
    scores = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
    return {name: v.float() if v.is_floating_point() else v for name, v in scores.items()}


def _score_rows(
    logits: Logits,
    reference: Logits | None,
    rows: slice,
    targets: Tensor,
    request: Request,
    tiling: Tiling,
    buffers: list[Tensor],
) -> dict[str, Tensor]:
    ours = RowSummary(targets, request.top_k, full_argmax=reference is not None)
    theirs = RowSummary(targets, full_argmax=True)
    ours_by_ours, theirs_by_theirs, theirs_by_ours = [], [], []
    for columns in tiling.columns():
        centred = ours.centre_(logits.tile(rows, columns, buffers[0]), columns)
        # With a single buffer nothing else needs the centred logits, and this works in place.
        scratch = buffers[-1][: centred.numel()].view_as(centred)
        exponential = ours.add_(centred, scratch)
        if request.entropy:
            ours_by_ours.append(exponential.mul_(centred).sum(1))
        if reference is not None:
            other = theirs.centre_(reference.tile(rows, columns, buffers[1]), columns)
            exponential = theirs.add_(other, scratch)
            theirs_by_theirs.append(other.mul_(exponential).sum(1))
            theirs_by_ours.append(centred.mul_(exponential).sum(1))

    ours.finish()
    scores = {"logprobs": ours.logprobs, "greedy": ours.argmax == targets}
    if request.entropy:
        scores["entropy"] = ours.cross_entropy(ours, ours_by_ours)
    if ours.top is not None:
        scores["top_logprobs"] = ours.top[0] - ours.log_total[:, None]
        scores["top_ids"] = ours.top[1]
    if reference is not None:
        theirs.finish()
        entropy = theirs.cross_entropy(theirs, theirs_by_theirs)
        scores["kl"] = (theirs.cross_entropy(ours, theirs_by_ours) - entropy).clamp(min=0)
        scores["reference_logprobs"] = theirs.logprobs
        scores["top1_agrees"] = ours.argmax == theirs.argmax
    for name, column in SCORE_COLUMNS.items():
        if column.compute and (values := column.compute(ours, request)) is not None:
            scores[name] = values
    return scores
