"""Attention on the CPU, without gradients, for a row whose examples share a long stem.

Span by span, the stem's keys would be gathered and masked anew for every few queries, at half the
speed. Here all the later queries meet them in one call with no mask, and meet the other keys span
by span. The two softmaxes are then joined by their log-totals.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from seqtool.engine.attention import onednn
from seqtool.engine.attention.kernels import Softmax, SpanKernel, take_keys
from seqtool.engine.attention.visibility import Visibility


class StemKernel:
    """Takes and returns what SpanKernel does. Every position after `stem` sees all before it."""

    def __init__(self, visibility: Visibility, stem: int) -> None:
        until, positions, carried = visibility.until, visibility.positions, visibility.carried
        self._stem, self._within = stem, stem - carried
        self._inside = SpanKernel(Visibility(np.full(stem, stem), positions[:stem], None, carried))
        after = Visibility(until[stem:] - stem, positions[stem:])
        self._spans, self._after = list(after.spans(True, fine=True)), SpanKernel(after)

    @staticmethod
    def serves(query: Tensor, value: Tensor, softmax: Softmax) -> bool:
        plain = softmax.is_plain and not softmax.dropout and query.shape[-1] == value.shape[-1]
        is_fp32 = query.dtype == value.dtype == torch.float32
        return plain and is_fp32 and query.is_cpu and not onednn.takes(value)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        stem_key, stem_value = key[:, :, : self._stem], value[:, :, : self._stem]
        later = query[:, :, self._within :]
        # Query heads that share their keys are stacked, which gives the kernel larger blocks.
        stacked = later.reshape(1, key.shape[1], -1, query.shape[-1])
        far, far_total = _attend(stacked, stem_key, stem_value, None, softmax)
        near, near_total = self._near(later, key, value, softmax)
        weight = torch.sigmoid(far_total.reshape(near_total.shape) - near_total)
        output = near.lerp_(far.reshape(near.shape), weight[..., None]).transpose(1, 2)
        if not self._within:
            return output.contiguous()
        inside = self._inside(query[:, :, : self._within], stem_key, stem_value, softmax)
        return torch.cat([inside, output], 1)

    def _near(
        self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax
    ) -> tuple[Tensor, Tensor]:
        group = query.shape[1] // key.shape[1]
        key, value = (each[:, :, self._stem :].repeat_interleave(group, 1) for each in (key, value))
        pieces = []
        for span in self._spans:
            keys, mask = self._after.keys_and_mask(span, query)
            own = query[:, :, span.start : span.end]
            pieces.append(_attend(own, take_keys(key, keys), take_keys(value, keys), mask, softmax))
        outputs, totals = zip(*pieces, strict=True)
        return torch.cat(outputs, 2), torch.cat(totals, 2)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, softmax: Softmax
) -> tuple[Tensor, Tensor]:
    """The output, and the softmax's logsumexp [1, heads, n], which SDPA's public function drops."""
    # The kernel does not check that a row's elements are neighbours in memory.
    states = (each if each.stride(-1) == 1 else each.contiguous() for each in (query, key, value))
    output, log_total = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *states, attn_mask=mask, scale=softmax.scale
    )
    return output, log_total
