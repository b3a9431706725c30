"""Read region captions as RegionCollator's samples. SAM's processor scales image and boxes.

A row is `{"image", "regions": [{"bbox": [x, y, w, h], "caption"}]}`, or an entry of Visual
Genome's region descriptions: `{"id", "regions": [{"x", "y", "width", "height", "phrase"}]}`.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from seqtool.config import DataConfig
from seqtool.data.cells import as_text
from seqtool.data.columns import lookup
from seqtool.data.image_sources import genome_paths
from seqtool.data.images import load_image
from seqtool.data.tokenizer import TextTokenizer
from seqtool.errors import BadRecord, ConfigError
from seqtool.types import EncodedRecord, Example, Ints, Part, Row, TokenizerInfo

_GENOME_BOX = ("x", "y", "width", "height")
_LARGEST_COORDINATE = 1e9


class _Region(NamedTuple):
    number: int  # its place in the row
    id: Any
    corners: list[float]  # x1, y1, x2, y2
    caption: str


class RegionEncoder:
    """The encoder turns a row of region captions into a record, and a RegionCollator sample."""

    def __init__(self, vocabulary: TokenizerInfo, data: DataConfig, virtual_bos: bool) -> None:
        from transformers.models.sam.image_processing_pil_sam import SamImageProcessorPil
        from transformers.models.sam.processing_sam import SamProcessor

        if getattr(vocabulary.tokenizer, "eos_token_id", None) is None:
            raise ConfigError("Captions need a tokenizer with an EOS token. Set model.tokenizer.")
        self.tokenizer = TextTokenizer(vocabulary.tokenizer)
        self.data = data
        self.vocabulary_size = vocabulary.size
        self.processor = SamProcessor(SamImageProcessorPil())
        self.limit = data.max_length or vocabulary.context
        # Without a virtual BOS, a real start token predicts the caption's first.
        self.start = [] if virtual_bos else [self.tokenizer.start]

    def settings(self) -> dict[str, Any]:
        start_token = self.start[0] if self.start else None
        return {"data.max_length": self.limit, "start_token": start_token}

    def encode(self, row: Row) -> tuple[EncodedRecord, dict[str, Any] | None]:
        """Return the record, with a part for each caption, and the sample unless the row is bad."""
        record = EncodedRecord(row, error=row.error)
        if row.error:
            return record, None
        try:
            return record, self._sample(record)
        except BadRecord as error:
            record.error = str(error)
            return record, None

    def _sample(self, record: EncodedRecord) -> dict[str, Any]:
        """Make the collator's sample, and fill in the record's parts and flags on the way."""
        row = record.row
        flags = record.flags
        regions = _read_regions(lookup(row.fields, "regions"), flags)
        image_id = lookup(row.fields, "image_id")
        if image_id is None:
            image_id = lookup(row.fields, "id")
        source = lookup(row.fields, self.data.columns.images or "image")
        if source is None:
            source = _genome_image(image_id, row.folder or Path())
        image = load_image(source, row.folder, self.data.max_image_pixels)
        if not regions:
            flags["no-targets"] = "no region has both a box and a caption"
            return {"input_ids": None, "attention_mask": None}
        _check_boxes(regions, image.width, image.height, flags)
        captions = self._tokenise(regions, flags)
        for ids in captions:
            targets = np.arange(len(ids)) >= len(self.start)
            record.parts.append(Part([Example(ids, targets)]))
        boxes = [region.corners for region in regions]
        try:
            scaled = self.processor(images=image, input_boxes=[boxes], return_tensors="pt")
        except ValueError as error:
            raise BadRecord(f"SAM's processor cannot take the image: {error}") from error
        return {
            "input_ids": captions,
            "attention_mask": [np.ones_like(ids) for ids in captions],
            **{name: value[0] for name, value in scaled.items()},
            "metadata_input_boxes": boxes,
            "metadata_image_id": [_integer_id(image_id, row.index)] * len(regions),
            "metadata_region_id": [_integer_id(region.id, region.number) for region in regions],
            "metadata_captions": [region.caption for region in regions],
        }

    def _tokenise(self, regions: list[_Region], flags: dict[str, str]) -> list[Ints]:
        texts = [region.caption for region in regions]
        encoded = [encoding.ids for encoding in self.tokenizer.encode(texts)]
        room = None if self.limit is None else self.limit - 2  # for a BOS, virtual or real, and EOS
        captions = []
        for region, ids in zip(regions, encoded, strict=True):
            if room is not None and len(ids) > room:
                cut = f"region {region.number}'s caption has {len(ids)} tokens, and {room} fit"
                if self.data.truncate == "error":
                    raise BadRecord(cut)
                flags.setdefault("truncated", cut)
            if self.tokenizer.is_special(ids).any():
                flags.setdefault("special-token", f"in region {region.number}'s caption")
            tokens = np.array([*self.start, *ids[:room], self.tokenizer.eos], np.int64)
            if tokens.max() >= self.vocabulary_size:
                flags["id-out-of-range"] = f"id {tokens.max()} in region {region.number}'s caption"
                raise BadRecord(flags["id-out-of-range"])
            captions.append(tokens)
        return captions


def _read_regions(entries: Any, flags: dict[str, str]) -> list[_Region]:
    """Return the regions that have a box and a caption, and flag those that lack one."""
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise BadRecord("collator=regions needs 'regions', a list of objects with bbox and caption")
    regions = []
    lacking: dict[str, list[int]] = {"missing-box": [], "missing-caption": []}
    for number, entry in enumerate(entries):
        caption = lookup(entry, "caption") or lookup(entry, "phrase") or ""
        caption = as_text(caption, f"regions[{number}].caption")
        box = lookup(entry, "bbox")
        if box is None:
            box = _genome_box(entry)
        if not caption.strip():
            lacking["missing-caption"].append(number)
        elif box is None or box == []:
            lacking["missing-box"].append(number)
        elif isinstance(box, list) and len(box) == 4 and all(map(_is_coordinate, box)):
            x, y, width, height = map(float, box)
            corners = [x, y, x + width, y + height]
            regions.append(_Region(number, lookup(entry, "region_id"), corners, caption))
        else:
            raise BadRecord(f"region {number}'s box is not four numbers: x, y, width and height")
    for rule, numbers in lacking.items():
        if numbers:
            flags[rule] = _name_regions(numbers)
    return regions


def _genome_box(entry: dict[str, Any]) -> list[Any] | None:
    """Return the box that Visual Genome writes under four keys, or None if it has none of them."""
    box = [lookup(entry, key) for key in _GENOME_BOX]
    if all(value is None for value in box):
        return None
    return box


def _is_coordinate(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST_COORDINATE


def _check_boxes(regions: list[_Region], width: int, height: int, flags: dict[str, str]) -> None:
    corners = np.array([region.corners for region in regions])
    numbers = np.array([region.number for region in regions])
    # x + w may pass the edge by a rounding error alone.
    outside = ((corners < 0) | (corners > np.array([width, height] * 2) + 1e-6)).any(1)
    empty = (corners[:, 2:] <= corners[:, :2]).any(1)
    if outside.any():
        x1, y1, x2, y2 = corners[outside][0]
        flags["box-outside"] = (
            f"{_name_regions(numbers[outside].tolist())}: "
            f"from ({x1:g}, {y1:g}) to ({x2:g}, {y2:g}) in an image of {width} × {height}"
        )
    if empty.any():
        flags["empty-box"] = _name_regions(numbers[empty].tolist())


def _name_regions(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"region {numbers[0]}"
    return f"region {numbers[0]} and {len(numbers) - 1} more"


def _genome_image(image_id: Any, folder: Path) -> str:
    """Find a Visual Genome image by its id, and return its path from `folder`."""
    if type(image_id) is not int:
        raise BadRecord("it has neither an 'image' nor a Visual Genome image 'id'")
    for path in genome_paths(image_id):
        if (folder / path).is_file():
            return path
    raise BadRecord(
        f"{image_id}.jpg is not beside the data file, nor in VG_100K or VG_100K_2 there"
    )


def _integer_id(value: Any, otherwise: int) -> int:
    """Return `value` if it is an id that fits an int64 tensor, and else `otherwise`."""
    if type(value) is int and abs(value) < 2**63:
        return value
    return otherwise
