"""Attention over one span on the CPU, without gradients, in oneDNN where SDPA would call MKL.

oneDNN multiplies one pair of matrices at a time, so the query heads that share a key head are
stacked into one. Scores exist for a block of queries at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from seqtool.batching.layout import ceil_div, round_up
from seqtool.engine.matmul import current_kernels, onednn_product

# Scores of one key head for each thread. With fewer, the calls cost more than oneDNN saves.
_LEAST_SCORES = 2**16
_MOST_KEYS = 4096  # with more, packing them for each small block costs what oneDNN would save
_BLOCK_SCORES = 2**19
_LEAST_ROWS = 128  # each block packs all its keys anew
_CAUSAL_STEPS = 16  # the lengths of keys that a causal span's blocks take, each a kernel to compile


class PlainSoftmax(Protocol):
    @property
    def scale(self) -> float | None: ...

    @property
    def dropout(self) -> float: ...


def takes(num_keys: int) -> bool:
    """Say whether oneDNN may get attention over so many keys."""
    return current_kernels().onednn and num_keys <= _MOST_KEYS


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, softmax: PlainSoftmax
) -> Tensor:
    """Attend on the CPU from queries [1, heads, n, D] to keys and values [1, kv heads, m, D].

    `mask` [n, m] is added to the scores and leaves each query a key. None means causal, with
    n == m. SDPA does the work unless the current kernels are oneDNN's and the span is large.
    """
    group = query.shape[1] // key.shape[1]
    kernels = current_kernels()
    scores = group * query.shape[2] * key.shape[2]
    if mask is None:
        scores //= 2
    is_large = kernels.every_size or scores >= _LEAST_SCORES * torch.get_num_threads()
    is_fp32 = {query.dtype, key.dtype, value.dtype} == {torch.float32}
    suits_onednn = takes(key.shape[2]) and is_large and is_fp32 and not torch.is_grad_enabled()
    if not suits_onednn or softmax.dropout or torch.is_autocast_enabled("cpu"):
        return F.scaled_dot_product_attention(
            query,
            key,
            value,
            mask,
            softmax.dropout,
            mask is None,
            scale=softmax.scale,
            enable_gqa=group > 1,
        )
    if softmax.scale is None:
        scale = query.shape[-1] ** -0.5
    else:
        scale = softmax.scale
    return _attend_by_blocks(query, key, value, mask, scale)


@dataclass(frozen=True)
class _Block:
    """Neighbouring queries whose scores are held at one time."""

    queries: slice
    keys: slice  # from the first, and they include all that these queries see
    mask: Tensor  # [queries, the last of those keys]; it would add nothing to the others

    def stacked(self, states: Tensor) -> Tensor:
        """Stack these queries of one key head's [group, n, D] into [group * queries, D]."""
        return states[:, self.queries].flatten(0, 1)

    def weights(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return the weights [group * queries, keys] of the stacked, scaled queries."""
        scores = onednn_product(queries, keys.T)
        count, masked = self.mask.shape
        scores.view(-1, count, len(keys))[:, :, len(keys) - masked :].add_(self.mask)
        return torch.softmax(scores, 1, out=scores)


def _blocks(count: int, length: int, group: int, mask: Tensor | None) -> Iterator[_Block]:
    """Cut `count` queries over `length` keys into blocks of about equal height."""
    rows = max(_LEAST_ROWS, _BLOCK_SCORES * torch.get_num_threads() // length)
    height = max(1, rows // group)
    if mask is None:
        return _causal_blocks(count, height)
    return _masked_blocks(count, length, height, mask)


def _even_height(count: int, tallest: int) -> int:
    """Return the height that cuts `count` rows evenly into the fewest blocks up to `tallest`."""
    return ceil_div(count, ceil_div(count, tallest))


def _causal_blocks(count: int, tallest: int) -> Iterator[_Block]:
    # The keys of a block grow in steps, since oneDNN compiles a kernel for each length.
    step = max(_LEAST_ROWS, ceil_div(count, _CAUSAL_STEPS))
    height = _even_height(step, tallest)
    step = round_up(step, height)
    hidden = torch.full((height, step), -torch.inf, dtype=torch.float32).triu_(1)
    for start in range(0, count, height):
        end = min(start + height, count)
        seen = min(round_up(end, step), count)
        yield _Block(slice(start, end), slice(seen), hidden[: end - start, : seen - start])


def _masked_blocks(count: int, length: int, tallest: int, mask: Tensor) -> Iterator[_Block]:
    height = _even_height(count, tallest)
    for start in range(0, count, height):
        part = mask[start : start + height]
        # Every query sees a shared prefix, which is most of the keys when there are many.
        touched = part.abs().sum(0).nonzero()
        first = int(touched[0]) if len(touched) else length
        yield _Block(slice(start, start + height), slice(length), part[:, first:])


def _by_key_head(states: Tensor, key: Tensor) -> Tensor:
    """View [1, heads, n, D] as [kv heads, group, n, D]."""
    return torch.unflatten(states[0], 0, (key.shape[1], -1))


def _attend_by_blocks(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    _, heads, count, _ = query.shape
    group = heads // key.shape[1]
    # Positions come before heads in memory, as the layer wants them next.
    output = query.new_empty(1, count, heads, value.shape[-1]).transpose(1, 2)
    blocks = list(_blocks(count, key.shape[2], group, mask))
    scaled = _by_key_head(query * scale, key)
    outputs = _by_key_head(output, key)
    for head in range(key.shape[1]):
        keys, values = key[0, head].contiguous(), value[0, head].contiguous()
        for block in blocks:
            weights = block.weights(block.stacked(scaled[head]), keys[block.keys])
            mixed = onednn_product(weights, values[block.keys])
            outputs[head, :, block.queries] = mixed.unflatten(0, (group, -1))
    return output
