"""Find and check the processor's fields in the samples that VisionCollator gets."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from seqtool.collate.samples import Sample, alike, as_row, as_tensor, check_fields

_TEXT_FIELDS = (
    *("input_ids", "attention_mask", "loss_mask", "labels", "position_ids"),
    *("hidden_state", "target"),
)


def image_fields(sample: Sample, name: str, length: int) -> dict[str, Tensor]:
    """Every array of numbers that is not a text field. Processors name theirs as they like."""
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
