"""This one loader serves scoring, training and collate-check.

    rows -> bounded blocks -> this rank's share, tokenised -> the whole block on every rank

Only the exchange of the shares is a collective, and it stays on the caller's thread. The steps
around it touch no process group, so they are free to run ahead of the model.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

from seqtool.config import CollatorConfig, DataConfig
from seqtool.data.parcels import Parcel
from seqtool.data.token_store import StoredTokens
from seqtool.errors import ConfigError, DataError, SeqtoolError
from seqtool.runtime.background import Worker
from seqtool.runtime.world import World
from seqtool.types import EncodedRecord, Progress, Row

T = TypeVar("T")

_MOST_ROWS = 1024
_MOST_BYTES = 2**19
_MOST_IMAGE_ROWS = 16  # A processed image can take 50 MB.

PendingBlock = Callable[[], list[EncodedRecord]]  # Any one thread may call it.
_Share = tuple[list[Row], list[EncodedRecord], Parcel]  # a block, and what this rank made of it


def in_blocks(
    rows: Iterable[T],
    scale: int = 1,
    has_images: Callable[[T], bool] = lambda row: False,
    size_of: Callable[[T], int] = attrgetter("size"),
) -> Iterator[list[T]]:
    """Group consecutive rows into blocks. `scale` enlarges them, to fill more or larger devices."""
    block: list[T] = []
    size = image_rows = 0
    most_rows = scale * _MOST_ROWS
    most_bytes = scale * _MOST_BYTES
    most_image_rows = scale * _MOST_IMAGE_ROWS
    for row in rows:
        block.append(row)
        size += size_of(row)
        image_rows += has_images(row)
        if len(block) >= most_rows or size >= most_bytes or image_rows >= most_image_rows:
            yield block
            block, size, image_rows = [], 0, 0
    if block:
        yield block


class RowEncoder(ABC):
    """An encoder tokenises one kind of row: records, region captions, a task's items and so on."""

    has_perplexity = True  # whether the perplexity of all its targets together means anything
    has_pieces = False  # whether `blocks` may give a long joined text as several rows

    @abstractmethod
    def encode(self, rows: Sequence[Row]) -> list[EncodedRecord]:
        """Return one result for each row, in order. A bad record has `error` set."""

    def blocks(self, rows: Iterable[Row], scale: int = 1) -> Iterator[list[Row]]:
        return in_blocks(rows, scale)

    def has_images(self, row: Row) -> bool:
        return False

    def rejoined(self, records: Iterable[EncodedRecord]) -> Iterator[EncodedRecord]:
        """Yield all of a data set's `records`, with one last record in place of any pieces'."""
        return iter(records)

    def identity(self) -> object:
        """Return a value whose repr has all that decides the records, but tokenizer and rows."""
        return self.settings()

    def settings(self) -> dict[str, Any]:
        """Return every resolved setting that affects tokens or targets, by its config name."""
        return {}

    def protocol(self) -> dict[str, Any] | None:
        return None


@dataclass(frozen=True)
class Loader:
    """A loader gives one data set as blocks of tokenised records. Each iteration reads it anew."""

    data: DataConfig
    rows: Callable[[], Iterable[Row]]
    encoder: RowEncoder
    collator: CollatorConfig = field(default_factory=CollatorConfig)
    sp_degree: int = 1
    callers_rows: bool = False  # `rows` runs a user's code, which stays on the user's thread
    # A fast tokenizer raises "Already borrowed" when two threads use it, so they take turns.
    tokenizer_lock: threading.Lock = field(default_factory=threading.Lock, compare=False)
    stored: StoredTokens | None = None  # what the jobs of a sweep share

    @property
    def name(self) -> str:
        return str(self.data.name)

    def blocks(self, world: World, scale: int = 1) -> Iterator[list[EncodedRecord]]:
        """Yield every block on every rank, in input order. The ranks divide the tokenising."""
        return (block() for block in self.pending_blocks(world, scale))

    def pending_blocks(
        self, world: World, scale: int = 1, reader: Worker | None = None
    ) -> Iterator[PendingBlock]:
        """Yield the blocks as callables, leaving the work to `reader` and to whoever calls them.

        A fault in reading comes as a last block that raises it, so that it keeps its place.
        """
        pending = self._pending_blocks(world, scale, reader)
        if not self.encoder.has_pieces:
            yield from pending
            return
        # The model has nothing to do before the last piece, so the caller's thread does this work.
        try:
            for records in self._rejoined((block() for block in pending), scale):
                yield records.copy
        except Exception as error:
            yield partial(_fail, error)

    def _rejoined(
        self, blocks: Iterable[list[EncodedRecord]], scale: int = 1
    ) -> Iterator[list[EncodedRecord]]:
        """Yield the blocks that there would be if a joined text were always one row."""
        records = self.encoder.rejoined(chain.from_iterable(blocks))
        return in_blocks(records, scale, size_of=attrgetter("row.size"))

    def _pending_blocks(
        self, world: World, scale: int, reader: Worker | None
    ) -> Iterator[PendingBlock]:
        ahead = iter if reader is None or self.callers_rows else reader.ahead
        if world.size > 1:
            yield from self._exchanged(ahead(self._shares(world, scale)), world)
            return
        try:
            for rows in ahead(self._row_blocks(scale)):
                yield partial(self._encode_block, rows)
        except Exception as error:
            yield partial(_fail, error)

    def _row_blocks(self, scale: int = 1) -> Iterator[list[Row]]:
        blocks = self.encoder.blocks(self.rows(), scale)
        # A user's code may use the tokenizer while it makes rows, and cutting a text does.
        uses_tokenizer = self.callers_rows or self.encoder.has_pieces
        while True:
            with self.tokenizer_lock if uses_tokenizer else nullcontext():
                rows = next(blocks, None)
            if rows is None:
                return
            yield rows

    def _shares(self, world: World, scale: int) -> Iterator[_Share]:
        """Yield each block with this rank's share of it, tokenised and packed for the others."""
        for rows in self._row_blocks(scale):
            local_records = self._encode(rows[world.rank :: world.size])
            yield rows, local_records, Parcel.of(local_records)

    def _exchanged(self, shares: Iterator[_Share], world: World) -> Iterator[PendingBlock]:
        """Exchange the ranks' shares. Each rank needs all the tokens, to make the same plan."""
        while True:
            # A rank sends its parcel, its error, or None once its data has ended.
            outcome: Parcel | SeqtoolError | None
            with world.busy():  # A stream from the Hub may stall on one rank.
                try:
                    rows, local_records, outcome = next(shares, ([], [], None))
                except SeqtoolError as error:
                    # The error is held back, or the others would wait for this rank.
                    outcome = error
            outcomes = world.gather(outcome)
            parcels = [sent for sent in outcomes if isinstance(sent, Parcel)]
            if len(parcels) < world.size:
                break
            yield partial(self._joined, rows, local_records, parcels, world.rank)
        errors = [sent for sent in outcomes if isinstance(sent, SeqtoolError)]
        if errors:
            yield partial(_fail, errors[0])
        elif parcels:
            yield partial(_fail, DataError(f"{self.data.source} ends earlier on some ranks."))

    def _encode(self, rows: list[Row]) -> list[EncodedRecord]:
        with self.tokenizer_lock:
            if self.stored is None or not rows:
                return self.encoder.encode(rows)
            return self.stored.encode(rows, self.encoder)

    def _encode_block(self, rows: list[Row]) -> list[EncodedRecord]:
        return self.validated(self._encode(rows))

    def _joined(
        self, rows: list[Row], local_records: list[EncodedRecord], parcels: list[Parcel], rank: int
    ) -> list[EncodedRecord]:
        """Interleave the ranks' shares, which puts the block's records back in input order."""
        records: list[Any] = [None] * len(rows)
        for sender, parcel in enumerate(parcels):
            share = slice(sender, None, len(parcels))
            records[share] = local_records if sender == rank else parcel.opened(rows[share])
        return self.validated(records)

    def own_blocks(self, world: World, progress: Progress) -> Iterator[list[EncodedRecord]]:
        """Yield this rank's turns of whole blocks, for work that needs no other rank's records."""
        if self.encoder.has_pieces:  # A joined text is one record, which rank 0 takes.
            if world.is_main:
                encoded = map(self._encode, self._row_blocks())
                for records in self._rejoined(encoded):
                    yield self.validated(records)
                    progress.advance({"records": len(records)})
            return
        for number, rows in enumerate(self._row_blocks()):
            if number % world.size == world.rank:
                yield self._encode_block(rows)
            progress.advance({"records": len(rows)})

    def validated(self, records: list[EncodedRecord]) -> list[EncodedRecord]:
        """Refuse a collator, or a way to split batches, that has no place for some record."""
        name = self.collator.name
        if name == "auto" and self.sp_degree == 1:
            return records
        for record in records:
            if record.error is not None:
                continue
            place = record.row.place
            has_images = any(example.images for example in record.examples())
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


def _fail(error: Exception) -> list[EncodedRecord]:
    raise error
