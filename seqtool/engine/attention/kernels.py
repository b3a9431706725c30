"""Two ways to attend over a packed row: SDPA span by span, and one FlexAttention call.

Both take queries [1, heads, n, D] and keys and values [1, kv heads, T, D], and return
[1, n, heads, D]. The n queries are the row's last: all T, unless a prefix is carried.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqtool.batching.layout import round_up
from seqtool.engine.attention import onednn
from seqtool.engine.attention.visibility import Span, Visibility
from seqtool.engine.devices import to_device
from seqtool.engine.failures import NotCompiled
from seqtool.private_api.torch import (
    allow_retained_graph,
    with_autograd_settings,
    with_dynamo_settings,
)

_CACHED_MASK_CELLS = 2**23  # beyond this, masks are rebuilt in each layer to keep memory linear
_FLEX_BLOCK = 128
_KERNEL_BLOCKS = (
    "fwd_BLOCK_M",
    "fwd_BLOCK_N",
    "bwd_BLOCK_M1",
    "bwd_BLOCK_N1",
    "bwd_BLOCK_M2",
    "bwd_BLOCK_N2",
)
# FlexAttention's `kernel_options`, fastest first. torch's own need more shared memory than some
# cards have: at head size 256 on an A10 or L4, and in fp32 on a T4.
FLEX_OPTIONS: tuple[dict[str, int], ...] = (
    {},
    dict.fromkeys(_KERNEL_BLOCKS, 32) | {"num_stages": 2},
    dict.fromkeys(_KERNEL_BLOCKS, 16) | {"num_stages": 1},
)


@dataclass(frozen=True)
class Softmax:
    """How a layer turns dot products into weights."""

    scale: float | None = None
    dropout: float = 0.0
    cap: float | None = None
    sinks: Tensor | None = None  # [heads] a logit that takes weight and has no value

    @property
    def is_plain(self) -> bool:
        return self.cap is None and self.sinks is None


class SpanKernel:
    """This kernel attends span by span with SDPA. It runs anywhere, and is fastest on a CPU."""

    def __init__(self, visibility: Visibility) -> None:
        self._visibility = visibility
        self._spans: dict[bool, list[Span]] = {}
        self._masks: dict[tuple[int, int, torch.dtype], tuple[Tensor | slice, Tensor]] = {}
        self._cached_cells = 0

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        if softmax.is_plain not in self._spans:
            fine = query.is_cpu and not torch.is_grad_enabled()
            self._spans[softmax.is_plain] = list(self._visibility.spans(not softmax.is_plain, fine))
        spans = self._spans[softmax.is_plain]
        attend = _sdpa if softmax.is_plain else _eager_attention
        outputs = []
        lengths = [span.end - span.start for span in spans]
        for span, queries in zip(spans, query.split(lengths, 2), strict=True):
            keys, mask = self.keys_and_mask(span, query)
            output = attend(queries, take_keys(key, keys), take_keys(value, keys), mask, softmax)
            outputs.append(output.transpose(1, 2))
        if len(outputs) > 1:
            return torch.cat(outputs, 1)
        return outputs[0].contiguous()

    def keys_and_mask(self, span: Span, like: Tensor) -> tuple[Tensor | slice, Tensor | None]:
        """Return a span's keys, and its additive mask [queries, keys] or None for a causal one."""
        if span.keys is None:
            return slice(span.start, span.end), None
        cache_key = (span.start, span.end, like.dtype)
        if cache_key in self._masks:
            return self._masks[cache_key]
        visible = torch.from_numpy(self._visibility.mask(span.start, span.end, span.keys))
        hidden = to_device(~visible, like.device)
        mask = like.new_zeros(visible.shape).masked_fill_(hidden, -torch.inf)
        # Keys without gaps are taken as a view.
        keys: Tensor | slice = slice(int(span.keys[0]), span.end)
        if len(span.keys) != span.end - span.keys[0]:
            keys = to_device(torch.from_numpy(span.keys), like.device)
        if self._cached_cells + mask.numel() <= _CACHED_MASK_CELLS:
            self._cached_cells += mask.numel()
            self._masks[cache_key] = keys, mask
        return keys, mask


class GpuSpanKernel(SpanKernel):
    """This kernel serves a GPU where FlexAttention is not compiled. It makes fewer, larger calls.

    Backward computes each masked span again. Otherwise every span would keep its own copy of the
    keys, or all its scores, and memory would grow with the square of a sequence's length.
    """

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        if softmax.is_plain not in self._spans:
            cut = self._visibility.spans(not softmax.is_plain, coarse=True)
            self._spans[softmax.is_plain] = list(cut)
        spans = self._spans[softmax.is_plain]
        outputs = []
        lengths = [span.end - span.start for span in spans]
        for span, queries in zip(spans, query.split(lengths, 2), strict=True):
            arguments = (span, queries, key, value, softmax)
            if span.keys is not None and torch.is_grad_enabled():
                output = checkpoint(
                    self._attend_to_span,
                    *arguments,
                    use_reentrant=False,
                    preserve_rng_state=softmax.dropout > 0,
                )
            else:
                output = self._attend_to_span(*arguments)
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, 1)

    def _attend_to_span(
        self, span: Span, queries: Tensor, key: Tensor, value: Tensor, softmax: Softmax
    ) -> Tensor:
        attend = _sdpa if softmax.is_plain else _eager_attention
        keys, mask = self.keys_and_mask(span, queries)
        return attend(queries, take_keys(key, keys), take_keys(value, keys), mask, softmax)


def take_keys(states: Tensor, keys: Tensor | slice) -> Tensor:
    if isinstance(keys, slice):
        return states[:, :, keys]
    return states[0].transpose(0, 1).index_select(0, keys).transpose(0, 1)[None]


def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, softmax: Softmax
) -> Tensor:
    if query.is_cpu:
        return onednn.attend(query, key, value, mask, softmax)
    group = query.shape[1] // key.shape[1]
    if group > 1:
        # CUDA's efficient kernel, the only one for masks and fp32, takes no grouped heads. SDPA
        # would fall back on its math kernel, which holds all the scores.
        key, value = (states.repeat_interleave(group, 1) for states in (key, value))
    return F.scaled_dot_product_attention(
        query, key, value, mask, softmax.dropout, mask is None, scale=softmax.scale
    )


def _eager_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, softmax: Softmax
) -> Tensor:
    """Compute attention step by step, for the soft caps and sinks that SDPA lacks."""
    grouped = query.unflatten(1, (key.shape[1], -1))  # [1, kv heads, group, n, D]
    scores = (grouped @ key[:, :, None].mT).flatten(1, 2).float()
    scale = softmax.scale
    if scale is None:
        scale = query.shape[-1] ** -0.5
    scores = scores * scale
    if softmax.cap is not None:
        scores = torch.tanh(scores / softmax.cap) * softmax.cap
    scores = scores + mask
    if softmax.sinks is not None:
        sinks = softmax.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], -1)
    weights = F.dropout(scores.softmax(-1)[..., : key.shape[2]], softmax.dropout).to(value.dtype)
    output: Tensor = weights.unflatten(1, (key.shape[1], -1)) @ value[:, :, None]
    return output.flatten(1, 2)


class FlexKernel:
    """This kernel attends in one fused call for each layer, on CUDA. It has no dropout."""

    def __init__(self, visibility: Visibility, device: torch.device) -> None:
        # Whole blocks, and never just one, keep the compiled kernel the same for every row.
        length = len(visibility.until)
        self._spare = max(round_up(length, _FLEX_BLOCK), 2 * _FLEX_BLOCK) - length
        padded = Visibility(
            np.concatenate([visibility.until, np.arange(self._spare) + length + 1]),
            np.pad(visibility.positions, (0, self._spare)),
            visibility.window,
        )
        # Queries too begin at a whole block.
        skipped = min(visibility.carried, len(padded.until) - 2 * _FLEX_BLOCK) // _FLEX_BLOCK
        self._lead = visibility.carried - skipped * _FLEX_BLOCK
        offset = to_device(torch.tensor(skipped * _FLEX_BLOCK), device)
        until = to_device(torch.from_numpy(padded.until), device)
        positions = to_device(torch.from_numpy(padded.positions), device)
        oldest = positions - (padded.window or len(until))

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            query = query + offset
            return (key <= query) & (query < until[key]) & (positions[key] > oldest[query])

        # A BlockMask takes each row's count of key blocks and their indices: first of the blocks
        # that need the mask, and then of those that are wholly visible.
        tables: list[Any] = []
        for all_rows in padded.blocks(_FLEX_BLOCK):
            blocks = all_rows[skipped:]
            counts = blocks.sum(1)
            indices = np.argsort(~blocks, axis=1, kind="stable")
            for table in (counts, indices):
                on_host = torch.from_numpy(table.astype(np.int32))[None, None]
                tables.append(to_device(on_host, device))
        self._tables = tables
        self._visible = visible
        self._block_masks: dict[bool, Any] = {}  # by whether gradients are on

    def _block_mask(self) -> Any:
        """Return the BlockMask. Its lists of query blocks are slow, and only for backward."""
        from torch.nn.attention.flex_attention import BlockMask

        has_gradients = torch.is_grad_enabled()
        if has_gradients not in self._block_masks:
            masked_counts, masked_indices, full_counts, full_indices = self._tables
            self._block_masks[has_gradients] = BlockMask.from_kv_blocks(
                masked_counts,
                masked_indices,
                full_counts,
                full_indices,
                _FLEX_BLOCK,
                self._visible,
                compute_q_blocks=has_gradients,
            )
        return self._block_masks[has_gradients]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax, level: int = 0
    ) -> Tensor:
        """Attend with the kernel options `FLEX_OPTIONS[level]`."""
        from torch.nn.attention.flex_attention import AuxRequest

        length = query.shape[2]
        # Under autocast, RoPE can leave queries and keys wider than the values.
        states = [
            F.pad(tensor.to(value.dtype), (0, 0, lead, self._spare))
            for tensor, lead in ((query, self._lead), (key, 0), (value, 0))
        ]
        output, auxiliary = _flex_attention(query.is_cuda)(
            *(tensor.contiguous() for tensor in states),  # other strides would compile again
            score_mod=None if softmax.cap is None else _capping(softmax.cap),
            block_mask=self._block_mask(),
            scale=softmax.scale,
            enable_gqa=query.shape[1] != key.shape[1],
            # With a dynamic length, torch cannot see that every block is whole.
            kernel_options=FLEX_OPTIONS[level] | {"IS_DIVISIBLE": True},
            return_aux=AuxRequest(lse=softmax.sinks is not None),
        )
        if softmax.sinks is not None:
            # A sink only adds to the softmax's denominator, so it scales the output down.
            kept = torch.sigmoid(auxiliary.lse - softmax.sinks.view(1, -1, 1))
            output = output * kept[..., None].to(output.dtype)
        result: Tensor = output[:, :, self._lead : self._lead + length].transpose(1, 2).contiguous()
        return result


@cache
def _flex_attention(compiled: bool) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    if not compiled:
        return flex_attention

    # Uncompiled, FlexAttention builds all the [heads, T, T] scores. torch would silently go on so
    # if compiling is disabled, or if it fails without `fullgraph`.
    def never_eager(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        if not torch.compiler.is_compiling():
            raise NotCompiled
        return flex_attention(query, key, value, **options)

    kernel: Callable[..., Any] = torch.compile(never_eager, fullgraph=True, dynamic=True)
    # The scale and the cap are constants of the kernel, not inputs that live on the host.
    kernel = with_dynamo_settings(kernel, specialize_float=True, recompile_limit=64)
    # Backward is compiled with forward, where a rank can still fall back without the others.
    # It must leave its saved tensors intact, as `retain_graph=True` may run it a second time.
    kernel = with_autograd_settings(
        kernel, force_non_lazy_backward_lowering=True, donated_buffer=False
    )

    def attend(*states: Tensor, **options: Any) -> Any:
        output, auxiliary = kernel(*states, **options)
        if output.grad_fn is not None:
            allow_retained_graph(output.grad_fn)
        return output, auxiliary

    return attend


@cache
def _capping(cap: float) -> Callable[..., Tensor]:
    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.tanh(score / cap) * cap

    return capped
