"""Sequence parallelism as in DeepSpeed-Ulysses.

Outside attention a rank holds all the heads of 1/N of the row. Inside, after an all-to-all, it
holds 1/N of the heads of the whole row.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from seqtool.engine.attention.kernels import Softmax


def attend_across(
    group: dist.ProcessGroup,
    kernel: Callable[[Tensor, Tensor, Tensor, Softmax], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    softmax: Softmax,
) -> Tensor:
    """Shards [1, heads, T / N, D] in, [1, T / N, heads, D] out."""
    degree, heads = group.size(), query.shape[1]
    # Each rank's query heads. The last head fills out the last rank, and its copies are dropped.
    dealt = torch.arange(heads + -heads % degree, device=query.device).clamp_(max=heads - 1)
    dealt = dealt.view(degree, -1)
    straddles = key.shape[1] % degree != 0  # then each query head gets its own copy of its KV head
    if softmax.sinks is not None:
        softmax = replace(softmax, sinks=softmax.sinks[dealt[group.rank()]])

    def whole_row(states: Tensor) -> Tensor:
        by_position = states[0].transpose(0, 1)
        if straddles:  # one gather, as each further copy would cost as much memory again
            rows = torch.arange(len(by_position), device=states.device)
            by_rank = by_position[rows[:, None], dealt[:, None] // (heads // states.shape[1])]
        else:
            by_rank = by_position.unflatten(1, (degree, -1)).transpose(0, 1)
        received = _exchange(by_rank, group)  # [N, T / N, heads / N, D]
        return received.flatten(0, 1).transpose(0, 1)[None]

    output = kernel(whole_row(query), whole_row(key), whole_row(value), softmax)
    returned = _exchange(output[0].unflatten(0, (degree, -1)), group)
    return returned.transpose(0, 1).flatten(1, 2)[None, :, :heads].contiguous()


def join_shards(group: dist.ProcessGroup, values: Tensor, start: int, total: int) -> Tensor:
    """[total, ...] on every rank, of which this rank has the rows from `start`.

    Gradients flow to this rank's rows only, so when every rank differentiates the same loss, their
    weight gradients add up to its gradient.
    """
    dtype = torch.uint8 if values.dtype == torch.bool else values.dtype
    before, after = (
        values.new_zeros((count, *values.shape[1:]), dtype=dtype)
        for count in (start, total - start - len(values))
    )
    ours = values.to(dtype)
    everyone = torch.cat([before, ours.detach(), after])
    dist.all_reduce(everyone, group=group)
    return torch.cat([everyone[:start], ours, everyone[start + len(values) :]]).to(values.dtype)


def _exchange(states: Tensor, group: dist.ProcessGroup) -> Tensor:
    return cast(Tensor, cast(Any, _AllToAll).apply(states, group))


class _AllToAll(torch.autograd.Function):
    """Slice r of axis 0 goes to rank r. The exchange is its own transpose."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        sent = states.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _exchange(upstream, ctx.group), None
