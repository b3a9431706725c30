"""Audit region captions, in batches of consecutive images."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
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
    """Each block that it makes for the loader is one batch."""

    def __init__(
        self, config: Config, data: DataConfig, vocabulary: TokenizerInfo, tallies: dict[str, Tally]
    ) -> None:
        self.check, self.batch_size = config.check, config.collator.batch_size
        self.vocabulary_size, self.tallies = vocabulary.size, tallies
        self.encoder = RegionEncoder(vocabulary, data, config.collator.virtual_bos)
        self.collator = RegionCollator(
            sp_degree=config.parallel.sp_degree,
            regions="min" if config.collator.regions == "min" else "pad",
            virtual_bos=config.collator.virtual_bos,
        )

    def blocks(self, rows: Iterable[Row], scale: int = 1) -> Iterator[list[Row]]:
        stream = iter(rows)
        return iter(lambda: list(islice(stream, self.batch_size)), [])

    def encode(self, rows: Sequence[Row]) -> list[EncodedRecord]:
        return [
            _RegionRecord(r.row, parts=r.parts, flags=r.flags, error=r.error, sample=sample)
            for r, sample in map(self.encoder.encode, rows)
        ]

    def settings(self) -> dict[str, Any]:
        return self.encoder.settings()

    def audit_block(self, dataset: str, records: Sequence[EncodedRecord]) -> None:
        tally, samples, images = self.tallies[dataset], [], []
        for record in records:
            assert isinstance(record, _RegionRecord)
            sample = record.sample
            pictured = [(sample or {}).get(key) for key in ("pixel_values", "input_boxes")]
            seen = b"".join(value.numpy().tobytes() for value in pictured if value is not None)
            if members := tally.note_record(record, seen):
                images.append(members)
            if sample is not None:
                samples.append(sample)
        batch = self.collator(samples) if samples else None
        if batch is None:
            return

        fewest = min(map(len, images))
        for members in images:
            lost = len(members) - fewest
            tally.counts.update(regions=len(members), regions_lost_under_min=lost)
            if lost and self.collator.regions == "min":
                detail = f"{lost} of its {len(members)} regions, as its batch is cut to {fewest}"
                tally.flag("dropped-regions", members[0].record.row, detail)
        size = fewest if self.collator.regions == "min" else max(map(len, images))
        self._audit_batch(batch, [members[:size] for members in images], size, tally)

    def _audit_batch(
        self, batch: dict[str, Any], images: list[list[Member]], size: int, tally: Tally
    ) -> None:
        members = [member for image in images for member in image]
        ids, labels, lead = batch["input_ids"], batch["labels"], int(self.collator.virtual_bos)
        for each in (tally, self.tallies[OVERALL]):
            each.counts["batches"] += 1
            each.positions["regions"] += ids.numel()
            each.padding["regions"] += ids.numel() - sum(len(m.example.tokens) for m in members)

        shape = (len(images), size, ids.shape[-1])
        expected = (shape, (*shape[:2], shape[2] + lead), (*shape[:2], 4))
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
            grid.targets[:, : 1 - lead] = False  # a real BOS has a label, which the shift drops
            shown = show_grid((members[0].record.row.index,), members, grid)
            axes = map(counted, shape, ("image", "region", "position"))
            shown.title = f"A batch of {' × '.join(axes)}"
            tally.shown.append(shown)
