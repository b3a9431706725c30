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

from seqtool.batching.layout import round_up
from seqtool.engine.attention.kernels import Softmax


def attend_across(
    group: dist.ProcessGroup,
    kernel: Callable[[Tensor, Tensor, Tensor, Softmax], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    softmax: Softmax,
) -> Tensor:
    """Attend over the whole row, from shards [1, heads, T / N, D] to [1, T / N, heads, D]."""
    degree = group.size()
    heads = query.shape[1]
    # This deals the query heads to the ranks. Copies of the last head fill out the last rank, and
    # are dropped afterwards.
    dealt = torch.arange(round_up(heads, degree), device=query.device).clamp_(max=heads - 1)
    dealt = dealt.view(degree, -1)
    # If the KV heads do not divide among the ranks, each query head gets a copy of its KV head.
    straddles = key.shape[1] % degree != 0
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
    """Join all ranks' `values` into [total, ...]. This rank has the rows from `start`.

    Gradients flow to this rank's rows only, so when every rank differentiates the same loss, their
    weight gradients add up to its gradient.
    """
    dtype = torch.uint8 if values.dtype == torch.bool else values.dtype
    end = start + len(values)
    before = values.new_zeros((start, *values.shape[1:]), dtype=dtype)
    after = values.new_zeros((total - end, *values.shape[1:]), dtype=dtype)
    local = values.to(dtype)
    joined = torch.cat([before, local.detach(), after])
    dist.all_reduce(joined, group=group)
    return torch.cat([joined[:start], local, joined[end:]]).to(values.dtype)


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
