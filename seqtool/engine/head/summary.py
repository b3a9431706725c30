"""What a row of logits comes to, gathered one tile at a time.

Each tile leaves a few numbers a row, taken relative to the tile's own maximum. They are combined
in fp64 once a row has been through the whole vocabulary.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from seqtool.engine.head.logits import Logits, Tiling, locate

_LOG2_E = math.log2(math.e)


class RowSummary:
    """What the tiles of some rows add up to. Feed each tile to `centre_`, then to `add_`."""

    entropy: Tensor  # [n], if a Summariser was asked for it, as is the next
    kl: Tensor

    def __init__(
        self,
        targets: Tensor,
        top_k: int = 0,
        full_argmax: bool = False,
        candidates: Tensor | None = None,
        sets: Tensor | None = None,
    ) -> None:
        self.targets = targets
        self.candidates = candidates  # [n, k] further ids, whose logits are picked too
        self.candidate_logits: Tensor | float = 0.0
        self.sets = sets  # [S, V] with a 1 for each member of a set whose probability is wanted
        self._set_sums: list[Tensor] = []  # an [S, n] for every tile
        self.top_k = top_k
        self.full_argmax = full_argmax
        self.top: tuple[Tensor, Tensor] | None = None  # logits and ids, [n, top_k]
        self._maxima: list[Tensor] = []  # each of these lists holds an [n] for every tile
        self._argmaxima: list[Tensor] = []
        self._picked: list[Tensor] = []
        self._sums: list[Tensor] = []

    def centre_(self, tile: Tensor, columns: slice) -> Tensor:
        """Read what needs the raw logits, then subtract each row's maximum in place."""
        if self.candidates is not None:
            self.candidate_logits = self.candidate_logits + _pick(tile, columns, self.candidates)
        local, inside = locate(self.targets, columns, tile.shape[1])
        picked = tile.gather(1, local)[:, 0]
        if self.full_argmax or not tile.is_cpu:
            maximum, argmax = tile.max(1)
        else:  # on CPU an argmax costs ten maxima, and `greedy` needs it only to break ties
            maximum = tile.amax(1)
            tied = (inside & (picked == maximum)).nonzero()[:, 0]
            argmax = torch.full_like(self.targets, -1 - columns.start)
            if len(tied):
                argmax[tied] = tile[tied].argmax(1)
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

    def add_sets(self, exponential: Tensor, columns: slice) -> None:
        """After `add_`. This is no matmul, which autocast or TF32 would round."""
        if self.sets is not None:
            members = self.sets[:, columns][:, : exponential.shape[1]]
            self._set_sums.append(torch.stack([(exponential * each).sum(1) for each in members]))

    def set_logprobs(self) -> Tensor:
        """[S, n] the log of each set's probability, once the rows are finished."""
        sums = _wide(self._set_sums).transpose(1, 2)  # [S, n, tiles]
        return (self.maxima + sums.log()).logsumexp(2) - self.log_total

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


def _pick(tile: Tensor, columns: slice, ids: Tensor) -> Tensor:
    """[n, k] the logits of those of `ids` that lie in the tile, and 0 for the others."""
    local, inside = locate(ids, columns, tile.shape[1])
    return tile.gather(1, local).where(inside, 0)


def _wide(tiles: list[Tensor]) -> Tensor:
    stacked = torch.stack(tiles, 1)
    return stacked if stacked.is_mps else stacked.double()  # Apple's GPUs have no fp64


class Summariser:
    """Goes through the tiles of `logits`, and in step with them through those of `reference`."""

    def __init__(
        self, logits: Logits, reference: Logits | None, entropy: bool, chunk_size: int | None
    ) -> None:
        self._logits, self._reference, self._entropy = logits, reference, entropy
        self.tiling = Tiling.of(logits, chunk_size)
        count = 3 if reference else 1 + entropy
        self._buffers = [logits.buffer(self.tiling.area) for _ in range(count)]

    def fill(self, rows: slice, ours: RowSummary, theirs: RowSummary) -> None:
        """Finish `ours` and, given a reference, `theirs` with its entropy and KL(theirs | ours)."""
        logits, reference, buffers = self._logits, self._reference, self._buffers
        ours_by_ours, theirs_by_theirs, theirs_by_ours = [], [], []
        for columns in self.tiling.columns():
            centred = ours.centre_(logits.tile(rows, columns, buffers[0]), columns)
            # With a single buffer nothing else needs the centred logits, and this works in place.
            scratch = buffers[-1][: centred.numel()].view_as(centred) if buffers[1:] else centred
            exponential = ours.add_(centred, scratch)
            ours.add_sets(exponential, columns)
            if self._entropy:
                ours_by_ours.append(exponential.mul_(centred).sum(1))
            if reference is not None:
                other = theirs.centre_(reference.tile(rows, columns, buffers[1]), columns)
                exponential = theirs.add_(other, scratch)
                theirs_by_theirs.append(other.mul_(exponential).sum(1))
                theirs_by_ours.append(centred.mul_(exponential).sum(1))

        ours.finish()
        if self._entropy:
            ours.entropy = ours.cross_entropy(ours, ours_by_ours)
        if reference is not None:
            theirs.finish()
            theirs.entropy = theirs.cross_entropy(theirs, theirs_by_theirs)
            theirs.kl = (theirs.cross_entropy(ours, theirs_by_ours) - theirs.entropy).clamp(min=0)
