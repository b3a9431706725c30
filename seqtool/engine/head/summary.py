"""What a row of logits comes to, gathered one tile at a time.

Each tile leaves a few numbers a row, taken relative to the tile's own maximum. They are combined
in fp64 once a row has been through the whole vocabulary.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from seqtool.engine.head import Request
from seqtool.engine.head.logits import Logits, Tiling, locate
from seqtool.types import SCORE_COLUMNS

_LOG2_E = math.log2(math.e)


class RowSummary:
    """What the tiles of some rows add up to. Feed each tile to `centre_`, then to `add_`."""

    # A Summariser sets these two [n], if it was asked for them.
    entropy: Tensor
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
            # The other rows get the id -1 once `columns.start` is added, which is no target's.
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
        """Add up each set's part of `add_`'s result. Autocast or TF32 would round a matmul."""
        if self.sets is not None:
            memberships = self.sets[:, columns][:, : exponential.shape[1]]
            sums = [(exponential * membership).sum(1) for membership in memberships]
            self._set_sums.append(torch.stack(sums))

    def set_logprobs(self) -> Tensor:
        """Return the log [S, n] of each set's probability, once the rows are finished."""
        sums = _stack_fp64(self._set_sums).transpose(1, 2)  # [S, n, tiles]
        return (self.maxima + sums.log()).logsumexp(2) - self.log_total

    def _keep_top(self, tile: Tensor, columns: slice) -> None:
        logits, ids = tile.topk(min(self.top_k, tile.shape[1]))
        ids = ids + columns.start
        if self.top is not None:
            top_logits, top_ids = self.top
            logits = torch.cat([top_logits, logits], 1)
            ids = torch.cat([top_ids, ids], 1)
            logits, order = logits.topk(min(self.top_k, logits.shape[1]))
            ids = ids.gather(1, order)
        self.top = logits, ids

    def finish(self) -> None:
        """Combine the tiles into `log_total`, `logprobs` and `argmax`, each [n]."""
        self.maxima = _stack_fp64(self._maxima)  # [n, tiles]
        self.sums = _stack_fp64(self._sums)  # [n, tiles]
        self.log_total = (self.maxima + self.sums.log()).logsumexp(1)  # [n]
        self.logprobs = _stack_fp64(self._picked).sum(1) - self.log_total
        best_tile = self.maxima.argmax(1, keepdim=True)
        self.argmax = torch.stack(self._argmaxima, 1).gather(1, best_tile)[:, 0]

    def cross_entropy(self, other: RowSummary, products: list[Tensor]) -> Tensor:
        """Return -E_self[log other], as [n].

        `products` has, for each tile, the sum of our exponentials times `other`'s centred logits.
        """
        offsets = other.maxima - other.log_total[:, None]
        weights = (self.maxima - self.log_total[:, None]).exp()
        return -(weights * (_stack_fp64(products) + self.sums * offsets)).sum(1)


def _pick(tile: Tensor, columns: slice, ids: Tensor) -> Tensor:
    """Return the logits [n, k] of those of `ids` that lie in the tile, and 0 for the others."""
    local, inside = locate(ids, columns, tile.shape[1])
    return tile.gather(1, local).where(inside, 0)


def _stack_fp64(tiles: list[Tensor]) -> Tensor:
    stacked = torch.stack(tiles, 1)
    if stacked.is_mps:  # Apple's GPUs have no fp64
        return stacked
    return stacked.double()


def computed_columns(summary: RowSummary, request: Request) -> dict[str, Tensor]:
    """Compute the score columns that say how to, and that `request` asks for."""
    scores = {}
    for name, column in SCORE_COLUMNS.items():
        if column.compute is not None:
            values = column.compute(summary, request)
            if values is not None:
                scores[name] = values
    return scores


def join_bands(bands: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Concatenate the results of successive bands of rows, name by name."""
    joined = {}
    for name in bands[0]:
        joined[name] = torch.cat([band[name] for band in bands])
    return joined


def to_fp32(scores: dict[str, Tensor]) -> dict[str, Tensor]:
    """Round the floating-point columns, which were combined in fp64, to fp32."""
    rounded = dict(scores)
    for name, values in scores.items():
        if values.is_floating_point():
            rounded[name] = values.float()
    return rounded


class Summariser:
    """A summariser goes through the tiles of `logits`, and in step those of `reference`."""

    def __init__(
        self, logits: Logits, reference: Logits | None, entropy: bool, chunk_size: int | None
    ) -> None:
        self._logits = logits
        self._reference = reference
        self._entropy = entropy
        self.tiling = Tiling.of(logits, chunk_size)
        # One buffer holds a tile, another the reference's, and the last their exponentials.
        if reference is not None:
            count = 3
        elif entropy:
            count = 2
        else:
            count = 1
        self._buffers = [logits.buffer(self.tiling.area) for _ in range(count)]

    def fill(self, rows: slice, summary: RowSummary, reference_summary: RowSummary) -> None:
        """Finish `summary`, and `reference_summary` if there is a reference.

        The latter gets its entropy too, and the KL(reference | logits).
        """
        logits, reference, buffers = self._logits, self._reference, self._buffers
        # These hold each tile's `products` for `RowSummary.cross_entropy`.
        entropy_terms = []
        reference_entropy_terms = []
        cross_entropy_terms = []
        for columns in self.tiling.columns():
            centred = summary.centre_(logits.tile(rows, columns, buffers[0]), columns)
            # With a single buffer nothing else needs the centred logits, and this works in place.
            scratch = centred
            if len(buffers) > 1:
                scratch = buffers[-1][: centred.numel()].view_as(centred)
            exponential = summary.add_(centred, scratch)
            summary.add_sets(exponential, columns)
            if self._entropy:
                entropy_terms.append(exponential.mul_(centred).sum(1))
            if reference is not None:
                reference_centred = reference_summary.centre_(
                    reference.tile(rows, columns, buffers[1]), columns
                )
                exponential = reference_summary.add_(reference_centred, scratch)
                reference_entropy_terms.append(reference_centred.mul_(exponential).sum(1))
                cross_entropy_terms.append(centred.mul_(exponential).sum(1))

        summary.finish()
        if self._entropy:
            summary.entropy = summary.cross_entropy(summary, entropy_terms)
        if reference is not None:
            reference_summary.finish()
            entropy = reference_summary.cross_entropy(reference_summary, reference_entropy_terms)
            cross_entropy = reference_summary.cross_entropy(summary, cross_entropy_terms)
            reference_summary.entropy = entropy
            reference_summary.kl = (cross_entropy - entropy).clamp(min=0)
