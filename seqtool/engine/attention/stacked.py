"""Attention through oneDNN, with the query heads that share a key head stacked.

oneDNN is fast only on tall products, so spans are taller here than SpanKernel's. The states are
laid out once for each layer, and a span then takes its queries, and often its keys, without a copy.
stacked_backward.py has the gradients.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from seqtool.engine.attention import onednn
from seqtool.engine.attention.kernels import Softmax
from seqtool.engine.attention.visibility import Visibility
from seqtool.engine.matmul import current_kernels, onednn_product

_MOST_QUERIES = 256
_MOST_ROWS = 768  # stacked queries, whose scores are held at one time
# Scores of one key head for each thread. A span with fewer goes to SDPA, in one call for all heads.
_LEAST_SCORES = 2**15


@dataclass(frozen=True)
class StackedSpan:
    queries: slice
    keys: Tensor | slice
    is_large: bool
    # The mask is added to the scores. A small span's is [queries * group, keys]. A large one's is
    # [queries, 1, the last keys], and leaves out the leading keys that every query sees.
    mask: Tensor

    def take_keys(self, states: Tensor) -> Tensor:
        """Take this span's [kv heads, m, D] from the row's [kv heads, T, D]."""
        if isinstance(self.keys, slice):
            return states[:, self.keys]
        return states.index_select(1, self.keys)


class StackedKernel:
    """This kernel takes and returns what SpanKernel does, without gradients."""

    def __init__(self, visibility: Visibility) -> None:
        self._visibility = visibility
        self._spans: dict[int, list[StackedSpan]] = {}  # by the number of heads in a group
        deepest = int(visibility.positions.max()) + 1
        self._most_seen = min(deepest, visibility.window or deepest)  # keys, by any one query

    def serves(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> bool:
        # In scoring, a long row is left to the kernel that can take its stem apart.
        num_keys = self._most_seen if torch.is_grad_enabled() else key.shape[2]
        if torch.is_autocast_enabled("cpu") or not onednn.takes(num_keys):
            return False
        is_fp32 = query.dtype == key.dtype == value.dtype == torch.float32
        return query.is_cpu and is_fp32 and softmax.is_plain and not softmax.dropout

    def spans(self, group: int) -> list[StackedSpan]:
        """Return the row's spans, for `group` query heads to each key head."""
        if group not in self._spans:
            self._spans[group] = _plan_spans(self._visibility, group)
        return self._spans[group]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        _, heads, count, size = query.shape
        key_heads = key.shape[1]
        group = heads // key_heads
        scale = size**-0.5 if softmax.scale is None else softmax.scale
        scaled = query.new_empty(key_heads, count, group, size)
        torch.mul(torch.unflatten(query[0], 0, (-1, group)).transpose(1, 2), scale, out=scaled)
        all_keys = key[0].contiguous()
        all_values = value[0].contiguous()
        output = query.new_empty(count, key_heads, group, value.shape[-1])
        for span in self.spans(group):
            queries = scaled[:, span.queries].flatten(1, 2)
            keys = span.take_keys(all_keys)
            values = span.take_keys(all_values)
            out = output[span.queries].transpose(0, 1)  # [kv heads, queries, group, D]
            if span.is_large:
                for head in range(key_heads):
                    _attend(queries[head], keys[head], values[head], span.mask, out[head])
            else:
                mixed = F.scaled_dot_product_attention(
                    queries[None], keys[None], values[None], span.mask, scale=1.0
                )
                out.copy_(torch.unflatten(mixed[0], 1, (-1, group)))
        return output.view(1, count, heads, -1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, out: Tensor) -> None:
    """Attend from [n * group, D] to keys and values [m, D], and write to `out` [n, group, D]."""
    scores = onednn_product(queries, keys.T)
    scores.view(len(mask), -1, len(keys))[:, :, -mask.shape[2] :].add_(mask)
    weights = torch.softmax(scores, 1, out=scores)
    out.copy_(onednn_product(weights, values).view(out.shape))


def _plan_spans(visibility: Visibility, group: int) -> list[StackedSpan]:
    least_scores = _LEAST_SCORES * torch.get_num_threads()
    tallest = max(1, min(_MOST_QUERIES, _MOST_ROWS // group))
    spans: list[StackedSpan] = []
    for start, end, indices in visibility.tall_spans(tallest):
        visible = visibility.mask(start, end, indices)
        is_large = current_kernels().every_size or visible.size * group >= least_scores
        if is_large:
            first_masked = visible.all(0).argmin()
            visible = visible[:, None, first_masked:]
        else:
            visible = visible.repeat(group, 0)
        mask = torch.full(visible.shape, -torch.inf, dtype=torch.float32, device="cpu")
        mask.masked_fill_(torch.from_numpy(visible), 0)
        keys: Tensor | slice = slice(int(indices[0]), end)
        if len(indices) != end - indices[0]:
            keys = torch.from_numpy(indices)
        queries = slice(start - visibility.carried, end - visibility.carried)
        spans.append(StackedSpan(queries, keys, is_large, mask))
    return spans
