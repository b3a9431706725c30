"""Masked sums, and the small changes to a dict of tensors that an RL loop makes between stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from seqtool.collate.samples import Sample, alike, as_tensor, named

_MASKS = ("attention_mask", "action_mask")


def masked_sum(x: Tensor, mask: Tensor, dim: int = 1) -> Tensor:
    """Sum `x` where `mask` is set, in at least fp32. Elsewhere `x` may be NaN or inf."""
    return x.where(mask.bool(), 0).sum(dim, dtype=torch.promote_types(x.dtype, torch.float32))


def masked_mean(x: Tensor, mask: Tensor, dim: int = 1) -> Tensor:
    """Average `x` where `mask` is set. The result is 0 where it is set nowhere."""
    x, mask = torch.broadcast_tensors(x, mask.bool())
    return masked_sum(x, mask, dim) / mask.sum(dim).clamp(min=1)


def bind_batch(samples: Sequence[Sample]) -> dict[str, Tensor]:
    """Stack dicts that have the same keys and shapes into one dict of [B, ...]."""
    by_name = named(samples)
    batch = {}
    for key in samples[0]:
        tensors = {name: as_tensor(sample[key], name, key) for name, sample in by_name.items()}
        batch[key] = torch.stack(alike(tensors, key, from_axis=0))
    return batch


def unbind_batch(batch: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """Split a dict of [B, ...] into B dicts of views."""
    lengths = {key: len(value) for key, value in batch.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The batch's fields differ in length: {lengths}.")
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def compress_masks(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the batch with `attention_mask` and `action_mask` as bool, an eighth of the bytes."""
    return _masks_as(batch, torch.bool)


def restore_masks(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the batch with `attention_mask` and `action_mask` as int64."""
    return _masks_as(batch, torch.int64)


def _masks_as(batch: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    converted = {**batch}
    for key in _MASKS:
        if batch.get(key) is not None:
            converted[key] = torch.as_tensor(batch[key]).to(dtype)
    return converted


def with_defaults(data: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Copy `data`, and fill its missing keys from `defaults`."""
    filled = {**data}
    for key, value in defaults.items():
        if key not in data:
            filled[key] = value
    return filled
