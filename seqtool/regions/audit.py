"""Audit region captions, in batches of consecutive images."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from seqtool.audit.invariants import inspect_collated
from seqtool.audit.rules import Fault
from seqtool.audit.tally import OVERALL, Tally
from seqtool.audit.view import Member, show_grid
from seqtool.config import Config, DataConfig
from seqtool.data.loader import RowEncoder
from seqtool.errors import counted
from seqtool.regions.annotations import RegionEncoder
from seqtool.regions.collator import RegionCollator
from seqtool.types import IGNORE_INDEX, EncodedRecord, Row, TokenizerInfo


@dataclass(slots=True, eq=False)
class _RegionRecord(EncodedRecord):
    sample: dict[str, Any] | None = None  # RegionCollator's, unless the record is bad


class RegionAudit(RowEncoder):
    """The audit encodes and checks region captions. Each of its blocks of rows is one batch."""

    def __init__(
        self, config: Config, data: DataConfig, vocabulary: TokenizerInfo, tallies: dict[str, Tally]
    ) -> None:
        self.check = config.check
        self.batch_size = config.collator.batch_size
        self.vocabulary_size = vocabulary.size
        self.tallies = tallies
        self.encoder = RegionEncoder(vocabulary, data, config.collator.virtual_bos)
        self.collator = RegionCollator(
            sp_degree=config.parallel.sp_degree,
            regions="min" if config.collator.regions == "min" else "pad",
            virtual_bos=config.collator.virtual_bos,
        )

    def blocks(self, rows: Iterable[Row], scale: int = 1) -> Iterator[list[Row]]:
        stream = iter(rows)
        while block := list(islice(stream, self.batch_size)):
            yield block

    def encode(self, rows: Sequence[Row]) -> list[EncodedRecord]:
        records: list[EncodedRecord] = []
        for row in rows:
            record, sample = self.encoder.encode(row)
            records.append(
                _RegionRecord(
                    record.row,
                    parts=record.parts,
                    flags=record.flags,
                    error=record.error,
                    sample=sample,
                )
            )
        return records

    def settings(self) -> dict[str, Any]:
        return self.encoder.settings()

    def audit_block(self, dataset: str, records: Sequence[EncodedRecord]) -> None:
        tally = self.tallies[dataset]
        samples = []
        images = []  # for each image that has captions, a Member for each of them
        for record in records:
            assert isinstance(record, _RegionRecord)
            members = tally.note_record(record, _image_bytes(record.sample))
            if members:
                images.append(members)
            if record.sample is not None:
                samples.append(record.sample)
        if not samples:
            return
        batch = self.collator(samples)
        if batch is None:
            return

        fewest = min(map(len, images))
        for members in images:
            lost = len(members) - fewest
            tally.counts.update(regions=len(members), regions_lost_under_min=lost)
            if lost and self.collator.regions == "min":
                detail = f"{lost} of its {len(members)} regions, as its batch is cut to {fewest}"
                tally.flag("dropped-regions", members[0].record.row, detail)
        if self.collator.regions == "min":
            size = fewest
        else:
            size = max(map(len, images))
        self._audit_batch(batch, [members[:size] for members in images], size, tally)

    def _audit_batch(
        self, batch: dict[str, Any], images: list[list[Member]], size: int, tally: Tally
    ) -> None:
        """Check a batch of `size` regions an image against the captions that it was made of."""
        members = list(chain.from_iterable(images))
        ids = batch["input_ids"]
        labels = batch["labels"]
        lead = int(self.collator.virtual_bos)  # the labels that come before the first token's
        padding = ids.numel() - sum(len(member.example.tokens) for member in members)
        for counted_in in (tally, self.tallies[OVERALL]):
            counted_in.counts["batches"] += 1
            counted_in.positions["regions"] += ids.numel()
            counted_in.padding["regions"] += padding

        width = ids.shape[-1]
        expected = (
            (len(images), size, width),
            (len(images), size, width + lead),
            (len(images), size, 4),
        )
        if (ids.shape, labels.shape, batch["input_boxes"].shape) != expected:
            fault = Fault("batch-shape", "captions, labels and boxes do not line up")
            tally.blame(fault, members)
            return
        real = np.arange(size) < np.array([len(image) for image in images])[:, None]
        captions = {
            "input_ids": ids[real],
            "attention_mask": batch["attention_mask"][real],
            "labels": labels[real][:, lead:],
        }
        examples = [member.example for member in members]
        grid, faults = inspect_collated(
            captions, examples, self.collator.sp_degree, self.vocabulary_size
        )
        if (labels[~real] != IGNORE_INDEX).any() or (labels[..., :lead] != IGNORE_INDEX).any():
            faults.append(Fault("padding-target", "a filler region or the virtual BOS has a label"))
        for fault in faults:
            tally.blame(fault, members)
        if grid and not self.check.rows and len(tally.shown) < self.check.batches:
            if not lead:  # A real BOS has a label, which the shift drops.
                grid.targets[:, :1] = False
            shown = show_grid((members[0].record.row.index,), members, grid)
            axes = [
                counted(len(images), "image"),
                counted(size, "region"),
                counted(width, "position"),
            ]
            shown.title = f"A batch of {' × '.join(axes)}"
            tally.shown.append(shown)


def _image_bytes(sample: dict[str, Any] | None) -> bytes:
    """Return a sample's pixels and boxes, so that equal captions alone make no duplicate."""
    if sample is None:
        return b""
    values = [sample.get("pixel_values"), sample.get("input_boxes")]
    return b"".join(value.numpy().tobytes() for value in values if value is not None)
