"""Read the samples that users hand to a collator. Every refusal names its sample."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

Sample = Mapping[str, Any]
Named = Mapping[str, Sample]  # "sample 3" -> that sample

_TEXT_FIELDS = (
    "input_ids",
    "attention_mask",
    "loss_mask",
    "labels",
    "position_ids",
    "hidden_state",
    "target",
)


def named(samples: Iterable[Sample], optional: Iterable[str] = ()) -> Named:
    """Name the samples. Each must have the same fields, apart from the `optional` ones."""
    by_name = loosely_named(samples)
    check_fields(by_name, optional)
    return by_name


def loosely_named(samples: Iterable[Sample]) -> Named:
    """Name the samples, whatever fields each has."""
    by_name = {f"sample {index}": sample for index, sample in enumerate(samples)}
    if not by_name:
        raise ValueError("The batch is empty: a collator needs at least one sample.")
    for name, sample in by_name.items():
        if not isinstance(sample, Mapping):
            raise ValueError(f"{name} is a {type(sample).__name__}, not a dict.")
    return by_name


def check_fields(samples: Named, optional: Iterable[str] = ()) -> None:
    """Refuse a sample that lacks a field which another has, unless that field is `optional`."""
    owners: dict[str, str] = {}  # the first sample that has each field
    for name, sample in samples.items():
        owners = dict.fromkeys(sample, name) | owners
    for key in optional:
        owners.pop(key, None)
    for name, sample in samples.items():
        for key, owner in owners.items():
            if key not in sample:
                raise ValueError(f"{name} has no '{key}', though {owner} has.")


def any_has(samples: Named, *keys: str) -> bool:
    for sample in samples.values():
        for key in keys:
            if sample.get(key) is not None:
                return True
    return False


def as_tensor(value: Any, name: str, key: str) -> Tensor:
    """Read the field `key` of the sample `name` as a tensor."""
    if value is None:
        raise ValueError(f"{name} has no '{key}'.")
    if isinstance(value, Tensor):
        return value
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            return torch.stack(list(value))
        tensor = torch.from_numpy(np.array(value, order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name}: '{key}' is not an array of numbers.") from error
    # numpy reads Python's floats as fp64, where torch would make them fp32.
    python_floats = tensor.is_floating_point() and not isinstance(value, np.ndarray)
    if python_floats:
        return tensor.float()
    return tensor


def as_row(value: Any, name: str, key: str, ndim: int = 1, length: int | None = None) -> Tensor:
    """Read [n, ...] with `ndim` axes, from that or [1, n, ...]. With `length`, n must equal it."""
    row = as_tensor(value, name, key)
    if row.ndim == ndim + 1 and len(row) == 1:
        row = row[0]
    if row.ndim != ndim:
        expected = "(n,) or (1, n)" if ndim == 1 else "(n, H) or (1, n, H)"
        raise ValueError(f"{name}: '{key}' has the shape {tuple(row.shape)}, not {expected}.")
    if length is not None and len(row) != length:
        raise ValueError(f"{name}: '{key}' has length {len(row)}, but there are {length} tokens.")
    return row


def as_ids(value: Any, name: str, key: str) -> Tensor:
    """Read token ids as int64 [n]."""
    row = as_row(value, name, key)
    if row.is_floating_point() and (row != row.round()).any():
        raise ValueError(f"{name}: '{key}' must hold whole numbers.")
    return row.long()


def as_mask(value: Any, name: str, key: str, length: int) -> Tensor:
    """Read a bool mask [length]. Weights and labels are refused, as they would pass for ones."""
    row = as_row(value, name, key, length=length)
    mask = row.bool()
    if row.dtype != torch.bool and (row != mask.to(row.dtype)).any():
        raise ValueError(f"{name}: '{key}' must hold only 0 and 1.")
    return mask


def ids_of(samples: Named, key: str) -> list[Tensor]:
    return [as_ids(sample.get(key), name, key) for name, sample in samples.items()]


def masks_of(samples: Named, key: str, ids: Sequence[Tensor]) -> list[Tensor]:
    masks = []
    for (name, sample), row in zip(samples.items(), ids, strict=True):
        masks.append(as_mask(sample.get(key), name, key, len(row)))
    return masks


def alike(tensors: Mapping[str, Tensor], key: str, from_axis: int) -> list[Tensor]:
    """Cast the tensors to a dtype that holds them all. Shapes must agree from `from_axis` on."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if tensor.shape[from_axis:] != first.shape[from_axis:]:
            raise ValueError(
                f"{name}: '{key}' has the shape {tuple(tensor.shape)}, which does not go with "
                f"{tuple(first.shape)} in {first_name}."
            )
    dtype = reduce(torch.promote_types, {tensor.dtype for tensor in tensors.values()})
    return [tensor.to(dtype) for tensor in tensors.values()]


def _holds_numbers(value: Any) -> bool:
    """Say whether `value` is a number or an array of them. Nested lists go by their first entry."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, Tensor | np.ndarray | np.number | int | float)


def image_fields(sample: Sample, name: str, length: int) -> dict[str, Tensor]:
    """Take any array that is not a text field for an image field, as processors' names vary."""
    fields = {}
    for key, value in sample.items():
        if key in _TEXT_FIELDS or not _holds_numbers(value):
            continue
        tensor = as_tensor(value, name, key)
        if key.endswith("token_type_ids"):
            fields[key] = as_row(tensor, name, key, length=length)
        elif key.endswith("grid_thw"):
            if tensor.shape[-1:] != (3,):
                raise ValueError(f"{name}: '{key}' must have the shape (3,) or (images, 3).")
            fields[key] = tensor.reshape(-1, 3)
        elif tensor.ndim:
            fields[key] = tensor
    return fields


def match_images(images: Mapping[str, dict[str, Tensor]]) -> None:
    """Check that the samples' image fields can be joined, and give each field one dtype."""
    with_images = {}
    for name, fields in images.items():
        if any("pixel" in key or "image" in key for key in fields):
            with_images[name] = fields
    check_fields(with_images)
    for key in ("pixel_values", "image_grid_thw"):
        tensors = {name: fields[key] for name, fields in with_images.items() if key in fields}
        # Tensors with five axes may differ in shape, since `join_images` pads them.
        if tensors and all(tensor.ndim < 5 for tensor in tensors.values()):
            for name, tensor in zip(tensors, alike(tensors, key, from_axis=1), strict=True):
                images[name][key] = tensor
    for name, fields in with_images.items():
        if "image_grid_thw" in fields and "pixel_values" not in fields:
            raise ValueError(f"{name} has 'image_grid_thw' but no 'pixel_values'.")
