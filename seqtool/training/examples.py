"""The tokenised training data, at four bytes a token.

An item is what `train.batch_size` counts: one example, or all the examples of one record.
Image tensors are not kept. A record with images goes to a temporary file as it was read, and is
encoded again by the rank that runs it.
"""

from __future__ import annotations

import io
import os
import pickle
import sys
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from seqtool.config import DataConfig
from seqtool.data.loader import Loader, RowEncoder, in_blocks
from seqtool.errors import DataError
from seqtool.training.objectives import Objective
from seqtool.types import EncodedRecord, Example, GlobalBatch, Ints, Part, Row

_NOT_LOADED: Any = {"not loaded": True}  # tells the planner that an example has images
_TOKEN = np.dtype(np.int32)  # a token that is no target is stored as ~id


class TrainingSet(RowEncoder):
    """The items of all data sets, numbered in the order in which they were added.

    The tokens go to `storage`, by default in memory. As a RowEncoder it gives its own items back,
    so that a reference can score them without a second read of the data.
    """

    def __init__(
        self, loaders: Sequence[Loader], objective: Objective, storage: IO[bytes] | None = None
    ) -> None:
        self.loaders, self.objective = loaders, objective
        self.reference_sums: NDArray[np.float64] | None = None  # [pairs, 2]
        self.stop_ids: set[int] = set()  # the tokens that the model learns to stop with
        self.part_names: list[str] = []  # by example, such as ", rejected"
        self.windows = array("i")  # by example: its number within that part, if it has several
        self._names = [loader.name for loader in loaders]
        self._tokens, self._digest = storage or io.BytesIO(), xxhash.xxh3_64()
        self._token_starts, self._target_starts = array("q", [0]), array("q", [0])  # by example
        self._sides = array("i")  # by example
        self._example_starts = array("q", [0])  # by item, as are the next two
        self._sets, self._rows = array("i"), array("q")
        self._hashes = array("Q")  # two for each pair, where the reference's sums are needed
        self._columns: dict[str, Any] = defaultdict(lambda: array("f"))  # by target
        self._with_images: dict[int, tuple[int, int]] = {}  # example -> file offset, its number
        self._encoded_again = lru_cache(maxsize=1)(self._encode_again)

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, name: str, record: EncodedRecord) -> None:
        """Add a record of the data set `name` that has something to learn from."""
        parts = self.objective.parts(record)
        learnt = set(parts)
        self.stop_ids.update(record.stop_ids)
        together = self.objective.whole_records is not None
        offset = 0
        if any(example.images for example in record.examples()):
            offset = self._image_rows.seek(0, os.SEEK_END)
            pickle.dump((name, record.row), self._image_rows)
        for number, (example, side, window) in enumerate(record.placed_examples()):
            if record.parts[side] not in learnt or not example.num_targets:
                continue
            if example.images:
                self._with_images[len(self._sides)] = offset, number
            if self._sides and (example.columns or {}).keys() != self._columns.keys():
                place = record.row.place
                raise DataError(f"{place}: its columns are not those of earlier records.")
            self._store(example)
            self._sides.append(side if together else 0)
            self.part_names.append(sys.intern(record.part_name(side)))
            self.windows.append(window)
            if not together:
                self._end_item(name, record)
        if together:
            self._end_item(name, record)
        if self.objective.reference == "pair sums":
            self._hashes.extend(int(part.tokens_hash(), 16) for part in parts)

    def _store(self, example: Example) -> None:
        stored = np.where(example.targets, example.tokens, ~example.tokens).astype(_TOKEN).tobytes()
        self._tokens.write(stored)
        self._digest.update(stored)
        self._token_starts.append(self._token_starts[-1] + len(example.tokens))
        self._target_starts.append(self._target_starts[-1] + example.num_targets)
        for column, values in (example.columns or {}).items():
            self._columns[column].frombytes(values.astype(np.float32).tobytes())

    def _end_item(self, name: str, record: EncodedRecord) -> None:
        self._example_starts.append(len(self._sides))
        self._sets.append(self._names.index(name))
        self._rows.append(record.row.index)

    def fingerprint(self) -> str:
        """Of all that was added. Stored in files: never change it."""
        digest = self._digest.copy()
        sides = np.array(self._sides).astype(np.int8).tobytes()
        for values in (self._token_starts, sides, self._example_starts):
            digest.update(values)
        for name in sorted(self._columns):
            digest.update(self._columns[name])
        return digest.hexdigest()

    def origin(self, item: int) -> tuple[str, int]:
        """The name of an item's data set, and its record's index there."""
        return self._names[self._sets[item]], self._rows[item]

    def tokens_hashes(self, item: int) -> list[str]:
        """Of a pair's two sides, as scores.jsonl has them."""
        return [f"{value:016x}" for value in self._hashes[2 * item : 2 * item + 2]]

    def targets_of(self, item: int) -> slice:
        """Where an item's values lie in a column."""
        return slice(*(self._target_starts[n] for n in self._example_starts[item : item + 2]))

    def empty_reference(self) -> NDArray[Any]:
        """NaN for each log-prob that the objective needs of its reference."""
        if self.objective.reference == "pair sums":
            return np.full((len(self), 2), np.nan)
        return np.full(self._target_starts[-1], np.nan, np.float32)

    def set_reference(self, logprobs: NDArray[Any]) -> None:
        if self.objective.reference == "pair sums":
            self.reference_sums = logprobs
        else:
            self._columns["reference_logprobs"] = logprobs

    def batch(self, items: Ints) -> GlobalBatch:
        """Its examples can be planned. Before they run, each must go through `with_images`."""
        ranges = [range(*self._example_starts[item : item + 2]) for item in items.tolist()]
        numbers = [number for each in ranges for number in each]
        owners = np.repeat(np.arange(len(items)), [len(each) for each in ranges])
        return GlobalBatch(
            items,
            [self._example(number) for number in numbers],
            np.array(numbers),
            owners,
            np.array([self._sides[number] for number in numbers]),
            owners,
        )

    def _example(self, number: int) -> Example:
        start, end = (at * _TOKEN.itemsize for at in self._token_starts[number : number + 2])
        self._tokens.seek(start)
        stored = np.frombuffer(self._tokens.read(end - start), _TOKEN).astype(np.int64)
        targets = stored >= 0
        images = _NOT_LOADED if number in self._with_images else None
        columns = {
            name: np.array(values[slice(*self._target_starts[number : number + 2])], np.float32)
            for name, values in self._columns.items()
        }
        return Example(np.where(targets, stored, ~stored), targets, images, columns)

    def stored_loaders(self, items: Sequence[int]) -> list[Loader]:
        """For each data set, a loader of those of `items` that came from it."""
        return [
            Loader(DataConfig(name=name), partial(self._stand_ins, number, items), self)
            for number, name in enumerate(self._names)
        ]

    def _stand_ins(self, data_set: int, among: Iterable[int]) -> Iterator[Row]:
        for item in (item for item in among if self._sets[item] == data_set):
            first, end = self._example_starts[item : item + 2]
            size = (self._token_starts[end] - self._token_starts[first]) * _TOKEN.itemsize
            images = any(example in self._with_images for example in range(first, end))
            name, row = self.origin(item)
            index = row if self.objective.whole_records else item  # the journal needs a unique one
            yield Row(index, f"{name} row {row}", {"item": item, "images": images}, size=size)

    def blocks(self, rows: Iterable[Row], scale: int = 1) -> Iterator[list[Row]]:
        return in_blocks(rows, scale, lambda row: row.fields["images"])

    def encode(self, rows: Sequence[Row]) -> list[EncodedRecord]:
        records = [EncodedRecord(row, parts=[Part([]), Part([])]) for row in rows]
        for record in records:
            item = record.row.fields["item"]
            for number in range(*self._example_starts[item : item + 2]):
                side, example = self._sides[number], self._example(number)
                record.parts += [Part([]) for _ in range(len(record.parts), side + 1)]
                record.parts[side].examples.append(self.with_images(number, example))
        return records

    @property
    def has_images(self) -> bool:
        return bool(self._with_images)

    def with_images(self, number: int, example: Example) -> Example:
        if not example.images:
            return example
        offset, place = self._with_images[number]
        record = self._encoded_again(offset)
        again = list(record.examples())[place : place + 1]
        if not again or not np.array_equal(again[0].tokens, example.tokens):
            cause = record.error or "its images have changed since the run began"
            raise DataError(f"{record.row.place}: {cause}")
        return again[0]

    def _encode_again(self, offset: int) -> EncodedRecord:
        self._image_rows.seek(offset)
        name, row = pickle.load(self._image_rows)
        return self.loaders[self._names.index(name)].encoder.encode([row])[0]

    @cached_property
    def _image_rows(self) -> IO[bytes]:
        return tempfile.TemporaryFile()
