"""The tokenised training data, at four bytes a token.

An item is what `train.batch_size` counts: one example, or all the examples of one record.
Image tensors are not kept. A record with images goes to a temporary file as it was read, and is
encoded again by the rank that runs it.
"""

from __future__ import annotations

import os
import pickle
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import IO, Any

import numpy as np
import xxhash

from seqtool.data.blocks import in_blocks
from seqtool.data.tokenize.encoder import Encoder
from seqtool.errors import DataError
from seqtool.training.objectives import Objective
from seqtool.types import EncodedRecord, Example, GlobalBatch, Ints, Part, Row

_NOT_LOADED: Any = {"not loaded": True}  # tells the planner that an example has images


class TrainingSet:
    """The items of all data sets, numbered in the order in which they were added."""

    def __init__(self, encoders: Mapping[str, Encoder], objective: Objective) -> None:
        self.encoders, self.objective = encoders, objective
        self._names = list(encoders)
        self._tokens = array("i")  # a token that is no target is stored as ~id
        self._token_starts, self._sides = array("q", [0]), array("b")  # by example
        self._example_starts = array("q", [0])  # by item, as are the next two
        self._sets, self._rows = array("i"), array("q")
        self._hashes = array("Q")  # two for each pair, where there is a reference
        self._columns: dict[str, array[float]] = defaultdict(lambda: array("f"))  # by target
        self._target_starts = array("q", [0])  # by example, where there are columns
        self._with_images: dict[int, tuple[int, int]] = {}  # example -> file offset, its number
        self._encoded_again = lru_cache(maxsize=1)(self._encode_again)

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, name: str, record: EncodedRecord) -> None:
        """Add a record of the data set `name` that has something to learn from."""
        parts = self.objective.parts(record)
        together = self.objective.whole_records is not None
        examples = [(side, e) for side, part in enumerate(parts) for e in part.examples]
        offset = 0
        if any(example.images for _, example in examples):
            offset = self._image_rows.seek(0, os.SEEK_END)
            pickle.dump((name, record.row), self._image_rows)
        for number, (side, example) in enumerate(examples):
            if not example.targets.any():
                continue
            if example.images:
                self._with_images[len(self._sides)] = offset, number
            stored = np.where(example.targets, example.tokens, ~example.tokens)
            self._tokens.frombytes(stored.astype(np.int32).tobytes())
            self._token_starts.append(len(self._tokens))
            self._sides.append(side if together else 0)
            if len(self._sides) > 1 and (example.columns or {}).keys() != self._columns.keys():
                raise DataError(
                    f"{record.row.place}: its columns are not those of earlier records."
                )
            if example.columns:
                self._target_starts.append(self._target_starts[-1] + example.num_targets)
                for column, values in example.columns.items():
                    self._columns[column].frombytes(values.astype(np.float32).tobytes())
            if not together:
                self._end_item(name, record)
        if together:
            self._end_item(name, record)
        if self.objective.needs_reference:
            self._hashes.extend(int(part.tokens_hash(), 16) for part in parts)

    def _end_item(self, name: str, record: EncodedRecord) -> None:
        self._example_starts.append(len(self._sides))
        self._sets.append(self._names.index(name))
        self._rows.append(record.row.index)

    def origin(self, item: int) -> tuple[str, int]:
        """The name of an item's data set, and its record's index there."""
        return self._names[self._sets[item]], self._rows[item]

    def rows(self, name: str, among: Iterable[int]) -> Iterator[Row]:
        """Stand-ins for those pairs of `among` that are in the data set `name`.

        With `blocks` and `encode` they go through scoring as a file's rows go through an Encoder.
        """
        number = self._names.index(name)
        for item in (item for item in among if self._sets[item] == number):
            first, end = self._example_starts[item : item + 2]
            size = (self._token_starts[end] - self._token_starts[first]) * self._tokens.itemsize
            images = any(example in self._with_images for example in range(first, end))
            row = self._rows[item]
            yield Row(row, f"{name} row {row}", {"item": item, "images": images}, size=size)

    def blocks(self, rows: Iterable[Row], scale: int = 1) -> Iterator[list[Row]]:
        return in_blocks(rows, scale, lambda row: row.fields["images"])

    def encode(self, rows: Sequence[Row]) -> list[EncodedRecord]:
        records = [EncodedRecord(row, "pair", [Part([]), Part([])]) for row in rows]
        for record in records:
            item = record.row.fields["item"]
            for number in range(*self._example_starts[item : item + 2]):
                example = self.with_images(number, self._example(number))
                record.parts[self._sides[number]].examples.append(example)
        return records

    def tokens_hashes(self, item: int) -> list[str]:
        """Of a pair's two sides, as scores.jsonl has them."""
        return [f"{value:016x}" for value in self._hashes[2 * item : 2 * item + 2]]

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64()
        for values in (self._tokens, self._token_starts, self._sides, self._example_starts):
            digest.update(values)
        for name in sorted(self._columns):
            digest.update(self._columns[name])
        return digest.hexdigest()

    def batch(self, items: Ints) -> GlobalBatch:
        """Its examples can be planned. Before they run, each must go through `with_images`."""
        ranges = [range(*self._example_starts[item : item + 2]) for item in items.tolist()]
        numbers = [number for each in ranges for number in each]
        return GlobalBatch(
            items,
            [self._example(number) for number in numbers],
            np.array(numbers),
            np.repeat(np.arange(len(items)), [len(each) for each in ranges]),
            np.array([self._sides[number] for number in numbers]),
        )

    def _example(self, number: int) -> Example:
        start, end = self._token_starts[number : number + 2]
        stored = np.array(self._tokens[start:end], np.int64)
        targets = stored >= 0
        images = _NOT_LOADED if number in self._with_images else None
        columns = {
            name: np.array(values[slice(*self._target_starts[number : number + 2])], np.float32)
            for name, values in self._columns.items()
        }
        return Example(np.where(targets, stored, ~stored), targets, images, columns)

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
        return self.encoders[name].encode([row])[0]

    @cached_property
    def _image_rows(self) -> IO[bytes]:
        return tempfile.TemporaryFile()
