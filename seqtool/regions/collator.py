"""The collator for region captions: B images, each with R regions and a caption for each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from seqtool.batching.layout import pad_rows, real_positions
from seqtool.collate.collators import PaddingSettings
from seqtool.collate.samples import (
    Named,
    Sample,
    alike,
    as_ids,
    as_mask,
    as_tensor,
    check_fields,
    loosely_named,
)
from seqtool.types import IGNORE_INDEX

# A per-region field -> its axes without a batch axis, and what fills it out. SAM ignores label -10.
_PER_REGION = {
    "input_boxes": (2, 0),
    "input_points": (3, 0),
    "input_labels": (2, -10),
    "metadata_input_boxes": (2, 0),
    "metadata_image_id": (1, 0),
    "metadata_region_id": (1, 0),
    "metadata_captions": (1, 0),
}
_TEXT_FIELDS = ("input_ids", "attention_mask", "labels")


@dataclass(eq=False)
class RegionCollator(PaddingSettings):
    """This collator right-pads captions to `input_ids`, `attention_mask`, `labels` [B, R, T].

    `regions="pad"` fills R out and adds `region_mask` [B, R]; `"min"` cuts to the smallest R.
    `virtual_bos` puts one -100 before the labels, which makes them [B, R, T + 1].

    Samples without captions are skipped, and a batch of nothing else is None. The two counters
    add up over calls; as a DataLoader's workers count on their own copies, a batch also carries
    its own counts under the same names.
    """

    regions: Literal["pad", "min"] = "pad"
    virtual_bos: bool = False
    skipped_samples: int = field(default=0, init=False)
    dropped_regions: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.regions not in ("pad", "min"):
            raise ValueError(f"regions is 'pad' or 'min', not {self.regions!r}.")

    def __call__(self, samples: Sequence[Sample]) -> dict[str, Any] | None:
        return self.collate_batch(samples)

    def collate_batch(self, samples: Sequence[Sample]) -> dict[str, Any] | None:
        by_name = loosely_named(samples)
        kept = {}
        counts = {}
        for name, sample in by_name.items():
            count = _count_captions(name, sample)
            if count:
                kept[name] = sample
                counts[name] = count
        skipped = len(by_name) - len(kept)
        if not kept:
            self.skipped_samples += skipped
            return None
        check_fields(kept)
        if self.regions == "min":
            size = min(counts.values())
        else:
            size = max(counts.values())

        batch = self._captions(kept, size)
        if self.regions == "pad":
            batch["region_mask"] = real_positions(list(counts.values()), size)
        first_sample = next(iter(kept.values()))
        for key in first_sample:
            if key not in _TEXT_FIELDS:
                values = {name: sample[key] for name, sample in kept.items()}
                batch[key] = _collate_field(values, key, counts, size)

        dropped = sum(max(count - size, 0) for count in counts.values())
        self.skipped_samples += skipped
        self.dropped_regions += dropped
        return batch | {"skipped_samples": skipped, "dropped_regions": dropped}

    def _captions(self, samples: Named, size: int) -> dict[str, Any]:
        """Collate the text fields, with `size` regions for each image."""
        ids_by_image = []
        masks_by_image = []
        for name, sample in samples.items():
            captions = _read_captions(name, sample)[:size]
            ids_by_image.append([caption_ids for caption_ids, _ in captions])
            masks_by_image.append([caption_mask for _, caption_mask in captions])
        width = max(self._width(rows) for rows in ids_by_image)

        def padded(images: list[list[Tensor]], value: int) -> Tensor:
            return pad_rows([pad_rows(rows, width, value) for rows in images], size, value)

        ids = padded(ids_by_image, self.pad_id)
        mask = padded(masks_by_image, False)
        labels = ids.where(mask, IGNORE_INDEX)
        if self.virtual_bos:
            labels = torch.nn.functional.pad(labels, (1, 0), value=IGNORE_INDEX)
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def _count_captions(name: str, sample: Sample) -> int:
    if "input_ids" not in sample:
        raise ValueError(f"{name} has no 'input_ids'. Use None for an image without captions.")
    if sample["input_ids"] is None:
        return 0
    return len(sample["input_ids"])


def _read_captions(name: str, sample: Sample) -> list[tuple[Tensor, Tensor]]:
    """Read each caption's ids and mask, and move a tokenizer's left padding to the right."""
    masks = sample.get("attention_mask")
    if masks is None or len(masks) != len(sample["input_ids"]):
        raise ValueError(f"{name} needs an 'attention_mask' for each caption in 'input_ids'.")
    captions = []
    for index, (raw_ids, raw_mask) in enumerate(zip(sample["input_ids"], masks, strict=True)):
        place = f"{name}, region {index}"
        ids = as_ids(raw_ids, place, "input_ids")
        mask = as_mask(raw_mask, place, "attention_mask", len(ids))
        padding = int((mask.cumsum(0) == 0).sum())
        captions.append((ids.roll(-padding), mask.roll(-padding)))
    return captions


def _collate_field(values: dict[str, Any], key: str, counts: dict[str, int], size: int) -> Any:
    """Make one field of a batch from its value in each sample."""
    if all(value is None for value in values.values()):
        return None
    if key in _PER_REGION:
        return _collate_per_region(values, key, counts, size)
    if not any(isinstance(value, Tensor | np.ndarray) for value in values.values()):
        return list(values.values())
    tensors = {name: as_tensor(value, name, key) for name, value in values.items()}
    return torch.stack(alike(tensors, key, from_axis=0))


def _collate_per_region(values: dict[str, Any], key: str, counts: dict[str, int], size: int) -> Any:
    """Cut or pad a field to `size` regions: numbers into [B, size, ...], and text into lists."""
    ndim, filler = _PER_REGION[key]
    is_text = key == "metadata_captions" or any(map(_holds_text, values.values()))
    rows = {}
    for name, row in values.items():
        if not is_text:
            row = as_tensor(row, name, key)
            if row.ndim == ndim + 1 and len(row) == 1:
                row = row[0]
        sized = isinstance(row, list | tuple) or getattr(row, "ndim", 0) > 0
        if not sized or len(row) != counts[name]:
            raise ValueError(f"{name}: '{key}' needs an entry for each of {counts[name]} captions.")
        rows[name] = row[:size]
    if is_text:
        return [list(row) + [None] * (size - len(row)) for row in rows.values()]
    return pad_rows(alike(rows, key, from_axis=1), size, filler)


def _holds_text(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(entry, str) for entry in value)
