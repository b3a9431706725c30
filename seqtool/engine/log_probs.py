"""The tiled head with gradients. Backward recomputes each tile rather than storing it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqtool.engine.head import RowSummary
from seqtool.engine.logits import LinearLogits, Logits, LogitTransform, ReadyLogits, Tiling, locate
from seqtool.types import IGNORE_INDEX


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
    values = differentiable_log_probs(logits, ids.long(), chunk_size)
    return values.new_zeros(targets.shape).masked_scatter(scored, values)


def differentiable_log_probs(logits: Logits, targets: Tensor, chunk_size: int | None) -> Tensor:
    """[U] log-probs of valid `targets` [U]."""
    if isinstance(logits, ReadyLogits):
        scaled = logits.values.float() / logits.temperature
        return scaled.log_softmax(1).gather(1, targets[:, None])[:, 0]
    assert isinstance(logits, LinearLogits)
    values: Tensor = _TiledHead.apply(  # type: ignore[no-untyped-call]
        logits.hidden, logits.weight, logits.bias, targets, logits.tail, chunk_size
    )
    return values


class _TiledHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        tail: LogitTransform,
        chunk_size: int | None,
    ) -> Tensor:
        logits = LinearLogits(hidden, weight, bias, tail)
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
        ctx.tail, ctx.tiling = tail, tiling
        return torch.cat([summary.logprobs for summary in summaries]).to(buffer.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, log_total = ctx.saved_tensors
        logits = LinearLogits(hidden, weight, bias, ctx.tail)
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
                slope = ctx.tail.slope(tile)
                local, inside = locate(targets[rows], columns, tile.shape[1])
                tile.sub_(shift[rows, None]).exp_().mul_(factor[rows, None])
                tile.scatter_add_(1, local, upstream[rows].where(inside, 0)[:, None])
                if isinstance(slope, Tensor) or slope != 1:
                    tile.mul_(slope)
                if to_hidden is not None:
                    _add_product(to_hidden[rows], tile, weight[columns], hidden.dtype)
                if to_weight is not None:
                    _add_product(to_weight[columns], tile.T, hidden[rows], hidden.dtype)
                if to_bias is not None:
                    to_bias[columns] += tile.sum(0)
        return to_hidden, to_weight, to_bias, None, None, None  # autograd casts them back


def _add_product(total: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype) -> None:
    if total.is_cuda and dtype != total.dtype:
        total += torch.mm(left.to(dtype), right.to(dtype), out_dtype=total.dtype)
    else:
        total.addmm_(left, right.to(total.dtype))
