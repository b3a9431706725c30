"""Log-probs from logits that the user's own model made, whole or in vocabulary shards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqtool.types import IGNORE_INDEX

_CHUNK_SIZE = 2048


def log_probs_from_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the fp32 log-probs [...] of `labels` [...] under `logits` [..., V].

    Nothing is shifted, and a label of -100 gives 0.
    """
    if logits.shape[:-1] != labels.shape:
        raise ValueError(_shapes_differ(logits, labels, "labels"))
    flat = logits.reshape(1, labels.numel(), logits.shape[-1])
    return _log_probs(flat, labels.reshape(1, -1), _CHUNK_SIZE, None, None).view(labels.shape)


def action_log_probs(
    logits: Tensor,
    input_ids: Tensor,
    num_actions: int,
    chunk_size: int = _CHUNK_SIZE,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Return the fp32 log-probs [B, num_actions] of the last tokens of `input_ids` [B, S].

    `logits` are [B, S, V], of which `chunk_size` tokens at a time are held in fp32. Columns from
    `vocab_size` on are ignored. With `group`, each rank gives its own columns, in rank order and
    of any width; all ranks get the whole result, and are to compute the same loss from it.
    """
    if logits.ndim != 3 or logits.shape[:2] != input_ids.shape:
        raise ValueError(_shapes_differ(logits, input_ids, "input_ids"))
    length = input_ids.shape[1]
    if not 0 <= num_actions < length:
        raise ValueError(
            f"num_actions must be from 0 to {length - 1}, not {num_actions}: "
            "the first token has no logits before it."
        )
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}.")
    first = length - num_actions
    predicting = logits[:, first - 1 : length - 1]
    return _log_probs(predicting, input_ids[:, first:], chunk_size, vocab_size, group)


def _shapes_differ(logits: Tensor, ids: Tensor, name: str) -> str:
    return f"logits of shape {tuple(logits.shape)} do not go with {name} of {tuple(ids.shape)}."


def _log_probs(
    logits: Tensor,
    labels: Tensor,
    chunk_size: int,
    vocab_size: int | None,
    group: dist.ProcessGroup | None,
) -> Tensor:
    """Return the log-probs [B, N] of `labels` [B, N], from this rank's `logits` [B, N, columns]."""
    offset = 0  # the id of this rank's first column
    total = logits.shape[-1]  # the size of the vocabulary
    if group is not None:
        widths = torch.zeros(dist.get_world_size(group), dtype=torch.int64, device=logits.device)
        widths[dist.get_rank(group)] = total
        dist.all_reduce(widths, group=group)
        offset = int(widths[: dist.get_rank(group)].sum())
        total = int(widths.sum())
    if vocab_size is not None:
        if vocab_size < 1:
            raise ValueError(f"vocab_size must be at least 1, not {vocab_size}.")
        total = min(total, vocab_size)
        logits = logits[..., : max(total - offset, 0)]
    scored = labels != IGNORE_INDEX
    outside = labels[scored & ((labels < 0) | (labels >= total))]
    if len(outside):
        raise ValueError(f"Token id {int(outside[0])} is outside the vocabulary of {total}.")
    step = max(chunk_size // max(len(logits), 1), 1)
    apply: Callable[..., Tensor] = _ChunkedLogProbs.apply
    return apply(logits, labels.long() - offset, scored, step, group)


class _ChunkedLogProbs(torch.autograd.Function):
    """This function keeps two numbers a token for backward, where autograd keeps the softmax."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,  # [B, N, columns of this rank], which may be none
        columns: Tensor,  # [B, N] each label's column, out of range where another rank has it
        scored: Tensor,  # [B, N]
        step: int,
        group: dist.ProcessGroup | None,
    ) -> Tensor:
        width = logits.shape[-1]
        is_local = scored & (columns >= 0) & (columns < width)
        columns = columns.where(is_local, 0)[..., None]
        maximum = logits.new_full(is_local.shape, -torch.inf, dtype=torch.float32)
        if width:
            maximum = logits.amax(-1).float()
        if group is not None:
            dist.all_reduce(maximum, dist.ReduceOp.MAX, group)
        # The sum of the exponentials and the label's logit share a tensor, for one all-reduce.
        sums = maximum.new_zeros(2, *maximum.shape)
        for start in range(0, logits.shape[1], step):
            part = slice(start, start + step)
            sums[0, :, part] = (logits[:, part].float() - maximum[:, part, None]).exp_().sum(-1)
        if width:
            sums[1] = (logits.gather(-1, columns)[..., 0].float() - maximum).where(is_local, 0)
        if group is not None:
            dist.all_reduce(sums, group=group)
        ctx.save_for_backward(logits, columns, is_local, scored, maximum, sums[0])
        ctx.step = step
        return (sums[1] - sums[0].log()).where(scored, 0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, columns, is_local, scored, maximum, total = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        if not logits.shape[-1]:  # This rank has no columns.
            return gradient, None, None, None, None
        for start in range(0, logits.shape[1], ctx.step):
            part = slice(start, start + ctx.step)
            # A log-prob's gradient is onehot(label) - softmax(logits).
            chunk = (logits[:, part].float() - maximum[:, part, None]).exp_()
            chunk.div_(-total[:, part, None])
            chunk.scatter_add_(-1, columns[:, part], is_local[:, part, None].float())
            unused = ~scored[:, part] | (upstream[:, part] == 0)  # padding may hold NaN logits
            chunk.mul_(upstream[:, part, None]).masked_fill_(unused[..., None], 0)
            gradient[:, part] = chunk
        return gradient, None, None, None, None
