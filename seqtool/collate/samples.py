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


def named(samples: Iterable[Sample], optional: Iterable[str] = ()) -> Named:
    """The samples by name. Each must have the same fields, apart from the `optional` ones."""
    by_name = loosely_named(samples)
    check_fields(by_name, optional)
    return by_name


def loosely_named(samples: Iterable[Sample]) -> Named:
    """The samples by name, whatever fields each has."""
    by_name = {f"sample {index}": sample for index, sample in enumerate(samples)}
    if not by_name:
        raise ValueError("The batch is empty: a collator needs at least one sample.")
    for name, sample in by_name.items():
        if not isinstance(sample, Mapping):
            raise ValueError(f"{name} is a {type(sample).__name__}, not a dict.")
    return by_name


def check_fields(samples: Named, optional: Iterable[str] = ()) -> None:
    owners: dict[str, str] = {}
    for name, sample in samples.items():
        owners = dict.fromkeys(sample, name) | owners
    for key in optional:
        owners.pop(key, None)
    for name, sample in samples.items():
        for key, owner in owners.items():
            if key not in sample:
                raise ValueError(f"{name} has no '{key}', though {owner} has.")


def any_has(samples: Named, *keys: str) -> bool:
    return any(sample.get(key) is not None for sample in samples.values() for key in keys)


def as_tensor(value: Any, name: str, key: str) -> Tensor:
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
    python_floats = tensor.is_floating_point() and not isinstance(value, np.ndarray)
    return tensor.float() if python_floats else tensor


def as_row(value: Any, name: str, key: str, ndim: int = 1, length: int | None = None) -> Tensor:
    """[n, ...] with `ndim` axes, from that or [1, n, ...]. With `length`, n must equal it."""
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
    """[n] int64."""
    row = as_row(value, name, key)
    if row.is_floating_point() and (row != row.round()).any():
        raise ValueError(f"{name}: '{key}' must hold whole numbers.")
    return row.long()


def as_mask(value: Any, name: str, key: str, length: int) -> Tensor:
    """[length] bool. Weights and labels are refused, since they would pass for all ones."""
    row = as_row(value, name, key, length=length)
    mask = row.bool()
    if row.dtype != torch.bool and (row != mask.to(row.dtype)).any():
        raise ValueError(f"{name}: '{key}' must hold only 0 and 1.")
    return mask


def ids_of(samples: Named, key: str) -> list[Tensor]:
    return [as_ids(sample.get(key), name, key) for name, sample in samples.items()]


def masks_of(samples: Named, key: str, ids: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(samples.items(), ids, strict=True)
    return [as_mask(sample.get(key), name, key, len(row)) for (name, sample), row in pairs]


def alike(tensors: Mapping[str, Tensor], key: str, from_axis: int) -> list[Tensor]:
    """The tensors in one dtype that holds them all, once they agree in shape from an axis on."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if tensor.shape[from_axis:] != first.shape[from_axis:]:
            raise ValueError(
                f"{name}: '{key}' has the shape {tuple(tensor.shape)}, which does not go with "
                f"{tuple(first.shape)} in {first_name}."
            )
    dtype = reduce(torch.promote_types, {tensor.dtype for tensor in tensors.values()})
    return [tensor.to(dtype) for tensor in tensors.values()]


_TEXT_FIELDS = (
    *("input_ids", "attention_mask", "loss_mask", "labels", "position_ids"),
    *("hidden_state", "target"),
)


def image_fields(sample: Sample, name: str, length: int) -> dict[str, Tensor]:
    """A sample's image fields: any array that is not a text field, as processors' names vary."""
    fields = {}
    for key, value in sample.items():
        leaf = value
        while isinstance(leaf, list | tuple) and leaf:
            leaf = leaf[0]
        numbers = isinstance(leaf, Tensor | np.ndarray | np.number | int | float)
        if key in _TEXT_FIELDS or not numbers:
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
    marks = ("pixel", "image")
    pictured = {
        name: fields
        for name, fields in images.items()
        if any(mark in key for key in fields for mark in marks)
    }
    check_fields(pictured)
    for key in ("pixel_values", "image_grid_thw"):
        given = {name: fields[key] for name, fields in pictured.items() if key in fields}
        if given and all(tensor.ndim < 5 for tensor in given.values()):
            for name, tensor in zip(given, alike(given, key, from_axis=1), strict=True):
                images[name][key] = tensor
    for name, fields in pictured.items():
        if "image_grid_thw" in fields and "pixel_values" not in fields:
            raise ValueError(f"{name} has 'image_grid_thw' but no 'pixel_values'.")
