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
from seqtool.private_api.torch import cpu_flash_attention


class StemKernel:
    """This kernel works as SpanKernel does, where each position after `stem` sees all of it."""

    def __init__(self, visibility: Visibility, stem: int) -> None:
        until, positions, carried = visibility.until, visibility.positions, visibility.carried
        self._stem = stem
        self._stem_queries = stem - carried  # Carried positions have keys, but no queries.
        self._stem_kernel = SpanKernel(
            Visibility(np.full(stem, stem), positions[:stem], carried=carried)
        )
        rest = Visibility(until[stem:] - stem, positions[stem:])
        self._rest_spans = list(rest.spans(always_masked=True, fine=True))
        self._rest_kernel = SpanKernel(rest)

    @staticmethod
    def serves(query: Tensor, value: Tensor, softmax: Softmax) -> bool:
        plain = softmax.is_plain and not softmax.dropout and query.shape[-1] == value.shape[-1]
        is_fp32 = query.dtype == value.dtype == torch.float32
        return plain and is_fp32 and query.is_cpu and not onednn.takes(value.shape[2])

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        stem_key, stem_value = key[:, :, : self._stem], value[:, :, : self._stem]
        later = query[:, :, self._stem_queries :]
        # Query heads that share their keys are stacked, which gives the kernel larger blocks.
        stacked = later.reshape(1, key.shape[1], -1, query.shape[-1])
        stem_output, stem_total = _attend(stacked, stem_key, stem_value, None, softmax)
        rest_output, rest_total = self._attend_to_rest(later, key, value, softmax)
        weight = torch.sigmoid(stem_total.reshape(rest_total.shape) - rest_total)
        rest_output.lerp_(stem_output.reshape(rest_output.shape), weight[..., None])
        output = rest_output.transpose(1, 2)
        if not self._stem_queries:
            return output.contiguous()
        inside = self._stem_kernel(query[:, :, : self._stem_queries], stem_key, stem_value, softmax)
        return torch.cat([inside, output], 1)

    def _attend_to_rest(
        self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax
    ) -> tuple[Tensor, Tensor]:
        """Attend from the queries after the stem to the keys after it. Returns as `_attend`."""
        group = query.shape[1] // key.shape[1]
        key = key[:, :, self._stem :].repeat_interleave(group, 1)
        value = value[:, :, self._stem :].repeat_interleave(group, 1)
        outputs = []
        totals = []
        for span in self._rest_spans:
            keys, mask = self._rest_kernel.keys_and_mask(span, query)
            queries = query[:, :, span.start : span.end]
            output, total = _attend(
                queries, take_keys(key, keys), take_keys(value, keys), mask, softmax
            )
            outputs.append(output)
            totals.append(total)
        return torch.cat(outputs, 2), torch.cat(totals, 2)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, softmax: Softmax
) -> tuple[Tensor, Tensor]:
    """Return the output, and the logsumexp [1, heads, n] that SDPA's public function drops."""
    return cpu_flash_attention(
        _dense_rows(query), _dense_rows(key), _dense_rows(value), mask, softmax.scale
    )


def _dense_rows(tensor: Tensor) -> Tensor:
    """Make a row's elements neighbours in memory. The kernel needs that, and does not check it."""
    if tensor.stride(-1) == 1:
        return tensor
    return tensor.contiguous()
