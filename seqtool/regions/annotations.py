"""Region captions on disk, as RegionCollator's samples. SAM's processor scales image and boxes.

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
from seqtool.data.images import load_image
from seqtool.data.tokenizer import TextTokenizer
from seqtool.errors import BadRecord, ConfigError
from seqtool.types import EncodedRecord, Example, Ints, Part, Row, TokenizerInfo

_GENOME_BOX = ("x", "y", "width", "height")
_GENOME_FOLDERS = ("", "VG_100K", "VG_100K_2", "images", "images/VG_100K", "images2/VG_100K_2")
_LARGEST_COORDINATE = 1e9


class _Region(NamedTuple):
    number: int  # its place in the row
    id: Any
    corners: list[float]  # x1, y1, x2, y2
    caption: str


class RegionEncoder:
    def __init__(self, vocabulary: TokenizerInfo, data: DataConfig, virtual_bos: bool) -> None:
        from transformers.models.sam.image_processing_pil_sam import SamImageProcessorPil
        from transformers.models.sam.processing_sam import SamProcessor

        if getattr(vocabulary.tokenizer, "eos_token_id", None) is None:
            raise ConfigError("Captions need a tokenizer with an EOS token. Set model.tokenizer.")
        self.tokenizer = TextTokenizer(vocabulary.tokenizer)
        self.data, self.vocabulary_size = data, vocabulary.size
        self.processor = SamProcessor(SamImageProcessorPil())
        self.limit = data.max_length or vocabulary.context
        # Without a virtual BOS, a real start token predicts the caption's first.
        self.start = [] if virtual_bos else [self.tokenizer.start]

    def settings(self) -> dict[str, Any]:
        return {"data.max_length": self.limit, "start_token": next(iter(self.start), None)}

    def encode(self, row: Row) -> tuple[EncodedRecord, dict[str, Any] | None]:
        """The record, with a part for each caption, and the collator's sample unless it is bad."""
        record = EncodedRecord(row, error=row.error)
        try:
            return record, None if row.error else self._sample(record)
        except BadRecord as error:
            record.error = str(error)
            return record, None

    def _sample(self, record: EncodedRecord) -> dict[str, Any]:
        row, flags = record.row, record.flags
        regions = _read_regions(lookup(row.fields, "regions"), flags)
        if (image_id := lookup(row.fields, "image_id")) is None:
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
            record.parts.append(Part([Example(ids, np.arange(len(ids)) >= len(self.start))]))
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
            "metadata_image_id": [_whole(image_id, row.index)] * len(regions),
            "metadata_region_id": [_whole(region.id, region.number) for region in regions],
            "metadata_captions": [region.caption for region in regions],
        }

    def _tokenise(self, regions: list[_Region], flags: dict[str, str]) -> list[Ints]:
        encoded = [each.ids for each in self.tokenizer.encode([r.caption for r in regions])]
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
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise BadRecord("collator=regions needs 'regions', a list of objects with bbox and caption")
    regions = []
    lacking: dict[str, list[int]] = {"missing-box": [], "missing-caption": []}
    for number, entry in enumerate(entries):
        caption = lookup(entry, "caption") or lookup(entry, "phrase") or ""
        caption = as_text(caption, f"regions[{number}].caption")
        box = lookup(entry, "bbox")
        if box is None and any(lookup(entry, key) is not None for key in _GENOME_BOX):
            box = [lookup(entry, key) for key in _GENOME_BOX]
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
    flags.update({rule: _listed(numbers) for rule, numbers in lacking.items() if numbers})
    return regions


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
            f"{_listed(numbers[outside].tolist())}: from ({x1:g}, {y1:g}) to ({x2:g}, {y2:g}) "
            f"in an image of {width} × {height}"
        )
    if empty.any():
        flags["empty-box"] = _listed(numbers[empty].tolist())


def _listed(numbers: list[int]) -> str:
    return f"region {numbers[0]}" + (f" and {len(numbers) - 1} more" if numbers[1:] else "")


def _genome_image(image_id: Any, folder: Path) -> str:
    if type(image_id) is not int:
        raise BadRecord("it has neither an 'image' nor a Visual Genome image 'id'")
    for name in _GENOME_FOLDERS:
        path = Path(name, f"{image_id}.jpg")
        if (folder / path).is_file():
            return str(path)
    raise BadRecord(
        f"{image_id}.jpg is not beside the data file, nor in VG_100K or VG_100K_2 there"
    )


def _whole(value: Any, otherwise: int) -> int:
    """An id that fits a tensor."""
    return value if type(value) is int and abs(value) < 2**63 else otherwise
