"""The reference head: plain PyTorch that reduces logits to per-token scores, tile by tile.

Each tile leaves a few numbers a row, taken relative to the tile's own maximum. They are combined
in fp64 once a row has been through the whole vocabulary. Backward recomputes each tile rather than
storing it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqtool.engine.head import Request
from seqtool.engine.head.logits import (
    LinearLogits,
    Logits,
    LogitTransform,
    ReadyLogits,
    Tiling,
    locate,
)
from seqtool.engine.matmul import DEFAULT_KERNELS, CpuKernels
from seqtool.types import IGNORE_INDEX, SCORE_COLUMNS

_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class TiledHead:
    """A HeadBackend. `chunk_size` is the tokens in a tile, by default as suits the device."""

    chunk_size: int | None = None

    @torch.no_grad()
    def score(
        self, logits: Logits, targets: Tensor, request: Request, reference: Logits | None = None
    ) -> dict[str, Tensor]:
        logits = logits.at_temperature(request.temperature)
        reference = reference and reference.at_temperature(request.temperature)
        tiling = Tiling.of(logits, self.chunk_size)
        count = 3 if reference else 1 + request.entropy
        buffers = [logits.buffer(tiling.area) for _ in range(count)]
        pieces = [
            _score_rows(logits, reference, rows, targets[rows], request, tiling, buffers)
            for rows in tiling.rows()
        ]
        scores = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
        return {name: v.float() if v.is_floating_point() else v for name, v in scores.items()}

    def log_probs(self, logits: Logits, targets: Tensor) -> Tensor:
        if isinstance(logits, ReadyLogits):
            scaled = logits.values.float() / logits.temperature
            return scaled.log_softmax(1).gather(1, targets[:, None])[:, 0]
        assert isinstance(logits, LinearLogits)
        values: Tensor = _TiledLogProbs.apply(  # type: ignore[no-untyped-call]
            logits.hidden,
            logits.weight,
            logits.bias,
            targets,
            logits.transform,
            self.chunk_size,
            logits.kernels,
        )
        return values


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
        scratch = buffers[-1][: centred.numel()].view_as(centred) if buffers[1:] else centred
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


def token_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """Each target's log-prob under `softmax(hidden @ weight.T + bias)`, without the full logits.

    `hidden` is [..., H], `weight` [V, H], and `targets` and the fp32 result are [...]. Nothing is
    shifted. A target of -100 costs no work and gives 0. Logits are multiplied by `scale`, capped
    to `softcap * tanh(x / softcap)`, then divided by `temperature`. `chunk_size` is the tokens in
    a tile. Gradients reach `hidden`, `weight` and `bias`.
    """
    if weight.ndim != 2 or hidden.shape != (*targets.shape, weight.shape[1]):
        raise ValueError(
            "Expected hidden [..., H], weight [V, H] and targets [...], not "
            f"{list(hidden.shape)}, {list(weight.shape)} and {list(targets.shape)}."
        )
    for name, value in [
        ("temperature", temperature),
        ("softcap", softcap),
        ("chunk_size", chunk_size),
    ]:
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be above 0, not {value}.")
    scored = targets != IGNORE_INDEX
    ids = targets[scored]
    if ids.is_floating_point() or bool(((ids < 0) | (ids >= len(weight))).any()):
        raise ValueError(f"Targets must be ids from 0 to {len(weight) - 1}, or {IGNORE_INDEX}.")
    logits = LinearLogits(hidden[scored], weight, bias, LogitTransform(scale, softcap, temperature))
    values = TiledHead(chunk_size).log_probs(logits, ids.long())
    return values.new_zeros(targets.shape).masked_scatter(scored, values)


class _TiledLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        chunk_size: int | None,
        kernels: CpuKernels,
    ) -> Tensor:
        logits = LinearLogits(hidden, weight, bias, transform, kernels)
        tiling = Tiling.of(logits, chunk_size)
        buffer = logits.buffer(tiling.area)
        summaries = [RowSummary(targets[rows]) for rows in tiling.rows()]
        for rows, summary in zip(tiling.rows(), summaries, strict=True):
            for columns in tiling.columns():
                centred = summary.centre_(logits.tile(rows, columns, buffer), columns)
                summary.add_(centred, centred)
            summary.finish()
        log_total = torch.cat([summary.log_total for summary in summaries])
        ctx.save_for_backward(hidden, weight, bias, targets, log_total)
        ctx.transform, ctx.tiling, ctx.kernels = transform, tiling, kernels
        return torch.cat([summary.logprobs for summary in summaries]).to(buffer.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, log_total = ctx.saved_tensors
        logits = LinearLogits(hidden, weight, bias, ctx.transform, ctx.kernels)
        buffer = logits.buffer(ctx.tiling.area)
        to_hidden, to_weight, to_bias = (
            buffer.new_zeros(value.shape) if needed else None
            for value, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        # A large log-total loses digits in fp32, so what rounding took goes into the row's factor.
        shift = log_total.to(buffer.dtype)
        factor = (-upstream * (shift - log_total).exp()).to(buffer.dtype)
        for rows in ctx.tiling.rows():
            for columns in ctx.tiling.columns():
                tile = logits.tile(rows, columns, buffer)
                slope = ctx.transform.slope(tile)
                local, inside = locate(targets[rows], columns, tile.shape[1])
                tile.sub_(shift[rows, None]).exp_().mul_(factor[rows, None])
                tile.scatter_add_(1, local, upstream[rows].where(inside, 0)[:, None])
                if isinstance(slope, Tensor) or slope != 1:
                    tile.mul_(slope)
                if to_hidden is not None:
                    _add_product(to_hidden[rows], tile, weight[columns], hidden.dtype, ctx.kernels)
                if to_weight is not None:
                    _add_product(
                        to_weight[columns], tile.T, hidden[rows], hidden.dtype, ctx.kernels
                    )
                if to_bias is not None:
                    to_bias[columns] += tile.sum(0)
        return to_hidden, to_weight, to_bias, None, None, None, None  # autograd casts them back


def _add_product(
    total: Tensor,
    left: Tensor,
    right: Tensor,
    dtype: torch.dtype,
    kernels: CpuKernels = DEFAULT_KERNELS,
) -> None:
    if total.is_cuda and dtype != total.dtype:
        total += torch.mm(left.to(dtype), right.to(dtype), out_dtype=total.dtype)
    elif kernels.bf16_head:  # a gradient may be rounded, unlike a logit
        total += left.bfloat16() @ right.bfloat16()
    elif kernels.takes_onednn(len(left), *right.shape):
        total += kernels.product(left, right)
    else:
        total.addmm_(left, right.to(total.dtype))
