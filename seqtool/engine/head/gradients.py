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
from seqtool.engine.head.summary import RowSummary, Summariser, join_bands
from seqtool.engine.matmul import DEFAULT_KERNELS, CpuKernels


def differentiable(
    logits: Logits,
    targets: Tensor,
    wanted: LossInputs,
    teacher: Logits | None,
    chunk_size: int | None,
) -> dict[str, Tensor]:
    """Compute what `HeadBackend.loss_inputs` returns, for the tiled head."""
    ids = targets if targets.ndim > 1 else targets[:, None]
    if isinstance(logits, ReadyLogits):
        logprobs, entropy, kl = _from_whole_logits(logits, ids, wanted, teacher)
    else:
        assert isinstance(logits, LinearLogits)
        logprobs, entropy, kl = _Tiled.apply(  # type: ignore[no-untyped-call]
            logits.hidden, logits.weight, logits.bias, ids, logits, wanted, teacher, chunk_size
        )
    outputs = {"logprobs": logprobs if targets.ndim > 1 else logprobs[:, 0]}
    if entropy is not None:
        outputs["entropy"] = entropy
    if kl is not None:
        outputs["kl"] = kl
    return outputs


def _from_whole_logits(
    logits: ReadyLogits, ids: Tensor, wanted: LossInputs, teacher: Logits | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return what `_Tiled` does, by plain autograd, for logits that exist whole already."""
    student = (logits.values.float() / logits.temperature).log_softmax(1)
    logprobs = student.gather(1, ids)
    entropy = kl = None
    if wanted.entropy or teacher is not None:
        student = student.clamp(min=torch.finfo(student.dtype).min)  # 0 times -inf would be NaN
    if wanted.entropy:
        entropy = -(student.exp() * student).sum(1)
    if teacher is not None:
        everything = slice(0, None)
        with torch.no_grad():
            teacher_logits = teacher.tile(everything, everything, teacher.buffer(student.numel()))
        teacher_logprobs = teacher_logits.log_softmax(1)
        if wanted.reverse_kl:
            kl = (student.exp() * (student - teacher_logprobs)).sum(1)
        else:
            kl = (teacher_logprobs.exp() * (teacher_logprobs - student)).sum(1)
    return logprobs, entropy, kl


class _Tiled(torch.autograd.Function):
    """This function gives log-probs [U, K] at `ids`, and entropy and KL [U] or else None."""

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
            summary = RowSummary(ids[rows, 0], candidates=candidates)
            teacher_summary = RowSummary(ids[rows, 0])
            first, second = (teacher_summary, summary) if swapped else (summary, teacher_summary)
            tiles.fill(rows, first, second)
            band = {"log_total": summary.log_total, "logprobs": summary.logprobs[:, None]}
            if candidates is not None:
                band["logprobs"] = summary.candidate_logits - summary.log_total[:, None]
            if wanted.entropy:
                band["entropy"] = summary.entropy
            if teacher is not None:
                band |= {"kl": second.kl, "teacher_total": teacher_summary.log_total}
            bands.append(band)
        ctx.by_row = join_bands(bands)
        ctx.save_for_backward(hidden, weight, bias, ids)
        ctx.transform = logits.transform
        ctx.kernels = logits.kernels
        ctx.tiling = tiles.tiling
        ctx.teacher = teacher
        ctx.reverse_kl = swapped
        ctx.adds_to_grad = wanted.adds_to_grad
        dtype = logits.buffer(0).dtype
        outputs: list[Tensor | None] = []
        for name in ("logprobs", "entropy", "kl"):
            values = ctx.by_row.get(name)
            outputs.append(None if values is None else values.to(dtype, copy=True))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, ids = ctx.saved_tensors
        logits = LinearLogits(hidden, weight, bias, ctx.transform, ctx.kernels)
        buffer = logits.buffer(ctx.tiling.area)
        grad_hidden = buffer.new_zeros(hidden.shape) if ctx.needs_input_grad[0] else None
        is_in_place = ctx.adds_to_grad and _has_grad(weight, buffer.dtype)
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = weight.grad if is_in_place else buffer.new_zeros(weight.shape)
        grad_bias = buffer.new_zeros(bias.shape) if ctx.needs_input_grad[2] else None
        gradient = _LogitGradient(ctx, buffer, ids, *upstream)
        for rows in ctx.tiling.rows():
            for columns in ctx.tiling.columns():
                tile = logits.tile(rows, columns, buffer)
                slope = ctx.transform.slope(tile)
                gradient.overwrite(tile, rows, columns)
                if isinstance(slope, Tensor) or slope != 1:
                    tile.mul_(slope)
                if grad_hidden is not None:
                    add_product(grad_hidden[rows], tile, weight[columns], hidden.dtype, ctx.kernels)
                if grad_weight is not None:
                    add_product(
                        grad_weight[columns], tile.T, hidden[rows], hidden.dtype, ctx.kernels
                    )
                if grad_bias is not None:
                    grad_bias[columns] += tile.sum(0)
        if is_in_place:
            grad_weight = None
        # Autograd casts the gradients back to their inputs' dtypes.
        return grad_hidden, grad_weight, grad_bias, None, None, None, None, None


def _has_grad(weight: Tensor, dtype: torch.dtype) -> bool:
    return weight.is_leaf and weight.grad is not None and weight.grad.dtype == dtype


class _LogitGradient:
    """The sum of the formulas above, each times its output's upstream gradient.

    With `x` and `y` the student's logits and the teacher's, less their log-totals, it has the form

        exp(x) (constant + times_x x + times_y y) + times_exp_y exp(y) + onehot

    Each row has its own coefficients. A large log-total loses digits in fp32, so what rounding
    took goes into those.
    """

    def __init__(
        self,
        ctx: Any,
        buffer: Tensor,
        ids: Tensor,
        grad_logprobs: Any,
        grad_entropy: Tensor | None,
        grad_kl: Tensor | None,
    ) -> None:
        by_row = ctx.by_row
        dtype = buffer.dtype
        self._ids = ids
        self._grad_logprobs = grad_logprobs
        self._teacher = ctx.teacher
        self._shift = by_row["log_total"].to(dtype)
        lost = self._shift - by_row["log_total"]
        terms = {"constant": -grad_logprobs.sum(1)}
        if grad_entropy is not None:
            terms["constant"] = terms["constant"] - grad_entropy * (lost + by_row["entropy"])
            terms["times_x"] = -grad_entropy
        if grad_kl is not None:
            self._teacher_shift = by_row["teacher_total"].to(dtype)
            self._teacher_buffer = torch.empty_like(buffer)
            teacher_lost = self._teacher_shift - by_row["teacher_total"]
            if ctx.reverse_kl:
                offset = lost - teacher_lost - by_row["kl"]
                terms["constant"] = terms["constant"] + grad_kl * offset
                terms["times_x"] = terms.get("times_x", 0) + grad_kl
                terms["times_y"] = -grad_kl
            else:
                terms["constant"] = terms["constant"] + grad_kl
                terms["times_exp_y"] = -grad_kl * (teacher_lost - lost).exp()
        self._terms = {name: (term * lost.exp()).to(dtype)[:, None] for name, term in terms.items()}
        self._factors = torch.empty_like(buffer) if "times_x" in terms else None

    def overwrite(self, tile: Tensor, rows: slice, columns: slice) -> None:
        """Replace a tile of logits by their gradient."""
        terms = {name: values[rows] for name, values in self._terms.items()}
        tile.sub_(self._shift[rows, None])
        factor = terms["constant"]
        if self._factors is not None:
            out = self._factors[: tile.numel()].view_as(tile)
            factor = torch.addcmul(factor, tile, terms["times_x"], out=out)
        if self._teacher is not None:
            teacher_tile = self._teacher.tile(rows, columns, self._teacher_buffer)
            teacher_tile.sub_(self._teacher_shift[rows, None])
        if "times_y" in terms:
            factor.addcmul_(teacher_tile, terms["times_y"])
        tile.exp_().mul_(factor)
        if "times_exp_y" in terms:
            tile.addcmul_(teacher_tile.exp_(), terms["times_exp_y"])
        local, inside = locate(self._ids[rows], columns, tile.shape[1])
        tile.scatter_add_(1, local, self._grad_logprobs[rows].where(inside, 0))


def add_product(
    total: Tensor,
    left: Tensor,
    right: Tensor,
    dtype: torch.dtype,
    kernels: CpuKernels = DEFAULT_KERNELS,
) -> None:
    """Add `left @ right` to `total` in place. `dtype` is that of the model's hidden states."""
    if total.is_cuda and dtype != total.dtype:
        total += torch.mm(left.to(dtype), right.to(dtype), out_dtype=total.dtype)
    elif kernels.bf16_head:  # a gradient may be rounded, unlike a logit
        total += left.bfloat16() @ right.bfloat16()
    elif kernels.takes_onednn(len(left), *right.shape):
        total += kernels.product(left, right)
    else:
        total.addmm_(left, right.to(total.dtype))
