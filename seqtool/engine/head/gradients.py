"""Log-probs, entropy and the KL to a teacher, with gradients. Backward recomputes each tile.

With `p` the softmax of a row's logits and `q` the teacher's, the logits' gradient is

    log p[id]       onehot(id) - p
    entropy H       -p (log p + H)
    KL(q | p)       p - q
    KL(p | q)       p (log p - log q - KL)
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqtool.engine.head import LossInputs
from seqtool.engine.head.logits import LinearLogits, Logits, ReadyLogits, locate
from seqtool.engine.head.summary import RowSummary, Summariser
from seqtool.engine.matmul import DEFAULT_KERNELS, CpuKernels


def differentiable(
    logits: Logits,
    targets: Tensor,
    wanted: LossInputs,
    teacher: Logits | None,
    chunk_size: int | None,
) -> dict[str, Tensor]:
    """As `HeadBackend.loss_inputs`."""
    ids = targets if targets.ndim > 1 else targets[:, None]
    if isinstance(logits, ReadyLogits):
        logprobs, entropy, kl = _from_whole_logits(logits, ids, wanted, teacher)
    else:
        assert isinstance(logits, LinearLogits)
        logprobs, entropy, kl = _Tiled.apply(  # type: ignore[no-untyped-call]
            logits.hidden, logits.weight, logits.bias, ids, logits, wanted, teacher, chunk_size
        )
    found = {"logprobs": logprobs if targets.ndim > 1 else logprobs[:, 0]}
    others = {"entropy": entropy, "kl": kl}
    return found | {name: values for name, values in others.items() if values is not None}


def _from_whole_logits(
    logits: ReadyLogits, ids: Tensor, wanted: LossInputs, teacher: Logits | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    ours = (logits.values.float() / logits.temperature).log_softmax(1)
    logprobs, entropy, kl = ours.gather(1, ids), None, None
    if wanted.entropy or teacher is not None:
        ours = ours.clamp(min=torch.finfo(ours.dtype).min)  # 0 times -inf would be NaN
    if wanted.entropy:
        entropy = -(ours.exp() * ours).sum(1)
    if teacher is not None:
        everything = slice(0, None)
        with torch.no_grad():
            theirs = teacher.tile(everything, everything, teacher.buffer(ours.numel()))
        first, second = ours, theirs.log_softmax(1)
        first, second = (first, second) if wanted.reverse_kl else (second, first)
        kl = (first.exp() * (first - second)).sum(1)
    return logprobs, entropy, kl


class _Tiled(torch.autograd.Function):
    """Gives [U, K] log-probs at `ids`, and [U] entropy and KL, or None where they are not asked."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ids: Tensor,
        logits: LinearLogits,
        wanted: LossInputs,
        teacher: Logits | None,
        chunk_size: int | None,
    ) -> tuple[Tensor | None, ...]:
        # A Summariser gives the KL from its second logits to its first.
        swapped = teacher is not None and wanted.reverse_kl
        if teacher is not None and swapped:
            tiles = Summariser(teacher, logits, False, chunk_size)
        else:
            tiles = Summariser(logits, teacher, wanted.entropy, chunk_size)
        bands = []
        for rows in tiles.tiling.rows():
            candidates = ids[rows] if ids.shape[1] > 1 else None
            ours, theirs = RowSummary(ids[rows, 0], candidates=candidates), RowSummary(ids[rows, 0])
            first, second = (theirs, ours) if swapped else (ours, theirs)
            tiles.fill(rows, first, second)
            band = {"log_total": ours.log_total, "logprobs": ours.logprobs[:, None]}
            if candidates is not None:
                band["logprobs"] = ours.candidate_logits - ours.log_total[:, None]
            if wanted.entropy:
                band["entropy"] = ours.entropy
            if teacher is not None:
                band |= {"kl": second.kl, "teacher_total": theirs.log_total}
            bands.append(band)
        ctx.by_row = {name: torch.cat([band[name] for band in bands]) for name in bands[0]}
        ctx.save_for_backward(hidden, weight, bias, ids)
        ctx.transform, ctx.kernels = logits.transform, logits.kernels
        ctx.tiling, ctx.teacher, ctx.reverse_kl = tiles.tiling, teacher, swapped
        dtype = logits.buffer(0).dtype
        outputs = map(ctx.by_row.get, ("logprobs", "entropy", "kl"))
        return tuple(None if values is None else values.to(dtype, copy=True) for values in outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, ids = ctx.saved_tensors
        logits = LinearLogits(hidden, weight, bias, ctx.transform, ctx.kernels)
        buffer = logits.buffer(ctx.tiling.area)
        to_hidden, to_weight, to_bias = (
            buffer.new_zeros(value.shape) if needed else None
            for value, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        gradient = _LogitGradient(ctx, buffer, ids, *upstream)
        for rows in ctx.tiling.rows():
            for columns in ctx.tiling.columns():
                tile = logits.tile(rows, columns, buffer)
                slope = ctx.transform.slope(tile)
                gradient.overwrite(tile, rows, columns)
                if isinstance(slope, Tensor) or slope != 1:
                    tile.mul_(slope)
                if to_hidden is not None:
                    add_product(to_hidden[rows], tile, weight[columns], hidden.dtype, ctx.kernels)
                if to_weight is not None:
                    add_product(to_weight[columns], tile.T, hidden[rows], hidden.dtype, ctx.kernels)
                if to_bias is not None:
                    to_bias[columns] += tile.sum(0)
        return to_hidden, to_weight, to_bias, *[None] * 5  # autograd casts them back


class _LogitGradient:
    """The sum of the formulas above, each times its output's upstream gradient.

    With `x` and `y` our logits and the teacher's, less their log-totals, it has the form
    `exp(x) (constant + by_ours x + by_theirs y) + of_theirs exp(y) + onehot`, with a row's own
    coefficients. A large log-total loses digits in fp32, so what rounding took goes into those.
    """

    def __init__(
        self,
        ctx: Any,
        buffer: Tensor,
        ids: Tensor,
        of_logprobs: Any,
        of_entropy: Tensor | None,
        of_kl: Tensor | None,
    ) -> None:
        by_row, dtype = ctx.by_row, buffer.dtype
        self._ids, self._of_logprobs, self._teacher = ids, of_logprobs, ctx.teacher
        self._shift = by_row["log_total"].to(dtype)
        lost = self._shift - by_row["log_total"]
        terms = {"constant": -of_logprobs.sum(1)}
        if of_entropy is not None:
            terms["constant"] = terms["constant"] - of_entropy * (lost + by_row["entropy"])
            terms["by_ours"] = -of_entropy
        if of_kl is not None:
            self._their_shift = by_row["teacher_total"].to(dtype)
            self._their_buffer = torch.empty_like(buffer)
            their_lost = self._their_shift - by_row["teacher_total"]
            if ctx.reverse_kl:
                terms["constant"] = terms["constant"] + of_kl * (lost - their_lost - by_row["kl"])
                terms |= {"by_ours": terms.get("by_ours", 0) + of_kl, "by_theirs": -of_kl}
            else:
                terms["constant"] = terms["constant"] + of_kl
                terms["of_theirs"] = -of_kl * (their_lost - lost).exp()
        self._terms = {name: (v * lost.exp()).to(dtype)[:, None] for name, v in terms.items()}
        self._factors = torch.empty_like(buffer) if "by_ours" in terms else None

    def overwrite(self, tile: Tensor, rows: slice, columns: slice) -> None:
        """Replace a tile of logits by their gradient."""
        terms = {name: values[rows] for name, values in self._terms.items()}
        tile.sub_(self._shift[rows, None])
        factor = terms["constant"]
        if self._factors is not None:
            out = self._factors[: tile.numel()].view_as(tile)
            factor = torch.addcmul(factor, tile, terms["by_ours"], out=out)
        if self._teacher is not None:
            theirs = self._teacher.tile(rows, columns, self._their_buffer)
            theirs.sub_(self._their_shift[rows, None])
        if "by_theirs" in terms:
            factor.addcmul_(theirs, terms["by_theirs"])
        tile.exp_().mul_(factor)
        if "of_theirs" in terms:
            tile.addcmul_(theirs.exp_(), terms["of_theirs"])
        local, inside = locate(self._ids[rows], columns, tile.shape[1])
        tile.scatter_add_(1, local, self._of_logprobs[rows].where(inside, 0))


def add_product(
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
