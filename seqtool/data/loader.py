"""The one loader, under scoring, training and collate-check.

    rows -> bounded blocks -> this rank's share, tokenised -> the whole block on every rank

Only the last step is a collective. The steps before it touch no process group, so they are free to
run ahead of the model.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from seqtool.config import CollatorConfig, DataConfig
from seqtool.errors import ConfigError
from seqtool.runtime.world import World
from seqtool.types import EncodedRecord, Progress, Row

_MOST_ROWS = 1024
_MOST_BYTES = 2**19
_MOST_IMAGE_ROWS = 16  # a processed image can take 50 MB


def in_blocks(
    rows: Iterable[Row], scale: int = 1, has_images: Callable[[Row], bool] = lambda row: False
) -> Iterator[list[Row]]:
    """Consecutive rows. `scale` enlarges a block, so that it can fill more or larger devices."""
    block: list[Row] = []
    size = image_rows = 0
    for row in rows:
        block.append(row)
        size += row.size
        image_rows += has_images(row)
        if max(len(block) / _MOST_ROWS, size / _MOST_BYTES, image_rows / _MOST_IMAGE_ROWS) >= scale:
            yield block
            block, size, image_rows = [], 0, 0
    if block:
        yield block


class RowEncoder(ABC):
    """Turns one kind of row into tokens: records, region captions, features or stored examples."""

    @abstractmethod
    def encode(self, rows: Sequence[Row]) -> list[EncodedRecord]:
        """One result for each row, in order. A bad record has `error` set."""

    def blocks(self, rows: Iterable[Row], scale: int = 1) -> Iterator[list[Row]]:
        return in_blocks(rows, scale)

    def settings(self) -> dict[str, Any]:
        """Every resolved setting that affects tokens or targets, by its config name."""
        return {}

    def protocol(self) -> dict[str, Any] | None:
        return None


@dataclass(frozen=True)
class Loader:
    """One data set as blocks of tokenised records. Each iteration reads it anew."""

    data: DataConfig
    rows: Callable[[], Iterable[Row]]
    encoder: RowEncoder
    collator: CollatorConfig = field(default_factory=CollatorConfig)
    sp_degree: int = 1

    @property
    def name(self) -> str:
        return str(self.data.name)

    def blocks(self, world: World, scale: int = 1) -> Iterator[list[EncodedRecord]]:
        """Every block on every rank, in input order. The ranks divide the tokenising."""
        shares = (
            (rows, self.encoder.encode(rows[world.rank :: world.size]))
            for rows in self.encoder.blocks(self.rows(), scale)
        )
        for rows, share in world.patiently(shares):
            yield self._validated(share if world.size == 1 else _exchanged(rows, share, world))

    def own_blocks(self, world: World, progress: Progress) -> Iterator[list[EncodedRecord]]:
        """The ranks take whole blocks in turn, for work in which none needs another's records."""
        for number, rows in enumerate(self.encoder.blocks(self.rows())):
            if number % world.size == world.rank:
                yield self._validated(self.encoder.encode(rows))
            progress.advance({"records": len(rows)})

    def _validated(self, records: list[EncodedRecord]) -> list[EncodedRecord]:
        """Refuse a collator, or a way to split batches, that has no place for some record."""
        name = self.collator.name
        for record in (record for record in records if record.error is None):
            place, has_images = record.row.place, any(e.images for e in record.examples())
            if has_images and self.sp_degree > 1:
                raise ConfigError(
                    f"{place}: images cannot run sequence-parallel. "
                    "Use parallel=data or parallel=fsdp."
                )
            if name == "preference" and record.shape != "pair":
                cause = f"takes pairs, and this is a {record.shape} record"
            elif has_images and name not in ("auto", "vlm"):
                cause = "has no place for this record's images"
            else:
                continue
            raise ConfigError(f"{place}: collator={name} {cause}. Use collator=auto.")
        return records


def _exchanged(rows: list[Row], share: list[EncodedRecord], world: World) -> list[EncodedRecord]:
    # Every rank has read the rows, so only their tokens travel.
    shares = world.gather([replace(record, row=Row(0, "", {})) for record in share])
    return [
        replace(shares[place % world.size][place // world.size], row=row)
        for place, row in enumerate(rows)
    ]
