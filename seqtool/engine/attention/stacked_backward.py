"""The gradients of stacked attention, as one step of autograd for the whole row.

Only queries, keys and values are saved, and backward computes each span's weights again. SDPA span
by span would multiply in MKL, and give each span a copy of its keys and a gradient for all of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqtool.engine.attention.kernels import Softmax
from seqtool.engine.attention.stacked import StackedKernel, StackedSpan
from seqtool.engine.matmul import onednn_product
from seqtool.private_api.torch import softmax_backward


def attend_with_gradients(
    kernel: StackedKernel, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax
) -> Tensor:
    """Return what `kernel` does, with gradients. The row carries no prefix."""
    output: Tensor = _Attention.apply(kernel, query, key, value, softmax)  # type: ignore[no-untyped-call]
    return output


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: StackedKernel, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.scale = query.shape[-1] ** -0.5 if softmax.scale is None else softmax.scale
        ctx.spans = kernel.spans(query.shape[1] // key.shape[1])
        # The output is a view, and autograd forbids changing a Function's view in place.
        return kernel(query, key, value, softmax).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        key_heads = key.shape[1]
        query = query.transpose(1, 2)
        scaled = _by_key_head(query, key_heads).contiguous() * ctx.scale
        all_upstreams = _by_key_head(upstream, key_heads).contiguous()
        all_keys = key[0].contiguous()
        all_values = value[0].contiguous()
        # Positions come before heads in its memory, as the projection wants them.
        grad_query = query.new_empty(query.shape)
        grad_key = torch.zeros_like(all_keys)
        grad_value = torch.zeros_like(all_values)
        for span in ctx.spans:
            queries = scaled[:, span.queries].flatten(1, 2)
            upstreams = all_upstreams[:, span.queries].flatten(1, 2)
            keys = span.take_keys(all_keys)
            values = span.take_keys(all_values)
            out = _by_key_head(grad_query, key_heads)[:, span.queries]
            # oneDNN takes the key heads one at a time, and torch all at once.
            selections: Sequence[int | slice]
            if span.is_large:
                gradients = _of_one_head
                selections = range(key_heads)
            else:
                gradients = _of_all_heads
                selections = [slice(None)]
            for heads in selections:
                of_queries, of_keys, of_values = gradients(
                    queries[heads], keys[heads], values[heads], upstreams[heads], span.mask
                )
                torch.mul(of_queries.view_as(out[heads]), ctx.scale, out=out[heads])
                _add_at_keys(grad_key[heads], span, of_keys)
                _add_at_keys(grad_value[heads], span, of_values)
        return None, grad_query.transpose(1, 2), grad_key[None], grad_value[None], None


def _of_one_head(
    queries: Tensor, keys: Tensor, values: Tensor, upstream: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of a large span's queries [n * group, D], keys and values [m, D]."""
    scores = onednn_product(queries, keys.T)
    scores.view(len(mask), -1, len(keys))[:, :, -mask.shape[2] :].add_(mask)
    weights = torch.softmax(scores, 1, out=scores)
    grad_scores = softmax_backward(onednn_product(upstream, values.T), weights)
    # A transposed left operand is copied, so it is never the matrix of scores.
    grad_keys = onednn_product(queries.T, grad_scores).T
    grad_values = onednn_product(upstream.T, weights).T
    return onednn_product(grad_scores, keys), grad_keys, grad_values


def _of_all_heads(
    queries: Tensor, keys: Tensor, values: Tensor, upstream: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Do the same for a small span. All but the mask have a leading axis of key heads."""
    with torch.autocast("cpu", enabled=False):  # A caller may run backward under autocast.
        scores = (queries @ keys.mT).add_(mask)
        weights = torch.softmax(scores, 2, out=scores)
        grad_scores = softmax_backward(upstream @ values.mT, weights)
        return grad_scores @ keys, grad_scores.mT @ queries, weights.mT @ upstream


def _add_at_keys(total: Tensor, span: StackedSpan, part: Tensor) -> None:
    """Add a span's [..., m, D] to the row's [..., T, D]."""
    if isinstance(span.keys, slice):
        total[..., span.keys, :].add_(part)
    else:
        total.index_add_(total.ndim - 2, span.keys, part.contiguous())


def _by_key_head(states: Tensor, key_heads: int) -> Tensor:
    """View [1, n, heads, D] as [kv heads, n, group, D]."""
    return torch.unflatten(states[0], 1, (key_heads, -1)).transpose(0, 1)
