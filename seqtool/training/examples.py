"""The tokenised training data, at four bytes a token.

An item is what `train.batch_size` counts: one example, a chat's replies, or a whole record.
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
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from seqtool.config import DataConfig, ObjectiveConfig
from seqtool.data.loader import Loader, RowEncoder, in_blocks
from seqtool.errors import DataError
from seqtool.training.columns import learnt_parts
from seqtool.training.objective_config import load_objective, objective_name
from seqtool.types import EncodedRecord, Example, GlobalBatch, Ints, Part, Row

_NOT_LOADED: Any = {"not loaded": True}  # tells the planner that an example has images
_TOKEN = np.dtype(np.int32)  # a token that is no target is stored as ~id


class StoredPart(NamedTuple):
    item: int  # the item that holds its first example
    number: int  # among its record's parts
    tokens_hash: str  # as scores.jsonl has it
    targets: slice  # where its values lie in a column


class TrainingSet(RowEncoder):
    """The items of all data sets, numbered in the order in which they were added.

    The tokens go to `storage`, by default in memory. As a RowEncoder it gives its own items back,
    so that a reference can score them without a second read of the data.
    """

    def __init__(
        self, loaders: Sequence[Loader], config: ObjectiveConfig, storage: IO[bytes] | None = None
    ) -> None:
        self.loaders, self.objective = loaders, load_objective(config)
        self.objective_name = objective_name(config)
        self.reference_sums: NDArray[np.float64] | None = None  # [pairs, 2]
        self.counts: dict[str, int] = {}  # what the objective has to say of the data
        self.stop_ids: set[int] = set()  # the tokens that the model learns to stop with
        self.part_names: list[str] = []  # by example, such as ", rejected"
        self.windows = array("i")  # by example: the number that `example_name` puts into words
        self._names = [loader.name for loader in loaders]
        self._tokens, self._digest = storage or io.BytesIO(), xxhash.xxh3_64()
        self._token_starts, self._target_starts = array("q", [0]), array("q", [0])  # by example
        self._sides = array("i")  # by example
        self._example_starts = array("q", [0])  # by item, as are the next two
        self._sets, self._rows = array("i"), array("q")
        # With `objective.reference_scores`, each part's StoredPart as five numbers.
        self._parts = None if config.reference_scores is None else array("Q")
        self._columns: dict[str, Any] = {}  # by target
        # For each example with images: its row's offset in the temporary file, and its number in
        # the record
        self._with_images: dict[int, tuple[int, int]] = {}
        self._encoded_again = lru_cache(maxsize=1)(self._encode_again)

    def __len__(self) -> int:
        return len(self._rows)

    def example_lengths(self) -> Ints:
        """The number of tokens in each example."""
        return np.diff(self._token_starts)

    def add(self, name: str, record: EncodedRecord) -> None:
        """Add a record of the data set `name` that has something to learn from."""
        self.stop_ids.update(record.stop_ids)
        whole, offset, number = self.objective.unit != "example", 0, 0
        if any(example.images for example in record.examples()):
            offset = self._image_rows.seek(0, os.SEEK_END)
            pickle.dump((name, record.row), self._image_rows)
        learnt = set(learnt_parts(self.objective, record))
        for side, part in enumerate(record.parts):
            if part not in learnt:
                number += len(part.examples)
                continue
            item, first_target = len(self), self._target_starts[-1]
            for window, example in enumerate(part.examples, len(part.examples) > 1):
                number += 1
                if not example.num_targets:
                    continue
                if example.images:
                    self._with_images[len(self._sides)] = offset, number - 1
                self._store_columns(example, record.row.place)
                self._store_tokens(example)
                self._sides.append(side if whole else 0)
                self.part_names.append(sys.intern(record.part_name(side)))
                self.windows.append(-part.replies[window - 1] if part.replies else window)
                if not (whole or part.by_reply):
                    self._end_item(name, record)
            if not whole and part.by_reply and part.num_targets:  # they share their history
                self._end_item(name, record)
            if self._parts is not None and part.num_targets:
                tokens_hash = int(part.tokens_hash(), 16)
                self._parts.extend([item, side, tokens_hash, first_target, self._target_starts[-1]])
        if whole:
            self._end_item(name, record)

    def _store_tokens(self, example: Example) -> None:
        stored = np.where(example.targets, example.tokens, ~example.tokens).astype(_TOKEN).tobytes()
        self._tokens.write(stored)
        self._digest.update(stored)
        self._token_starts.append(self._token_starts[-1] + len(example.tokens))
        self._target_starts.append(self._target_starts[-1] + example.num_targets)

    def _store_columns(self, example: Example, place: str) -> None:
        """A column is created by the first record that has it, and is filled back with defaults."""
        given, defaults = example.columns or {}, self.objective.column_defaults
        for name in given.keys() ^ self._columns.keys():
            if self._sides and name not in defaults:
                raise DataError(f"{place}: only some records have the column '{name}'.")
            if name not in self._columns:
                self._columns[name] = array("f", [defaults.get(name, 0)]) * self._target_starts[-1]
        for name, stored in self._columns.items():
            values = given[name] if name in given else np.full(example.num_targets, defaults[name])
            stored.frombytes(values.astype(np.float32).tobytes())

    def _end_item(self, name: str, record: EncodedRecord) -> None:
        self._example_starts.append(len(self._sides))
        self._sets.append(self._names.index(name))
        self._rows.append(record.row.index)

    def fingerprint(self) -> str:
        """A hash of all that was added. train.json stores it, so its definition must not change."""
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

    def stored_parts(self, items: Sequence[int]) -> Iterator[StoredPart]:
        """The parts that have a target in any of `items`."""
        reached = np.zeros(self._target_starts[-1], np.bool_)
        for item in items:
            reached[self.targets_of(item)] = True
        for row in np.array(self._parts, np.uint64).reshape(-1, 5):
            item, number, tokens_hash, start, end = row.tolist()
            if reached[start:end].any():
                yield StoredPart(item, number, f"{tokens_hash:016x}", slice(start, end))

    def has_column(self, name: str) -> bool:
        return name in self._columns

    def column(self, name: str) -> NDArray[np.float32]:
        """A writable view of a column. No record can be added while the view is alive."""
        return np.frombuffer(self._columns[name], np.float32)

    def targets_of(self, item: int) -> slice:
        """Where an item's values lie in a column."""
        return slice(*(self._target_starts[n] for n in self._example_starts[item : item + 2]))

    def empty_reference(self, top_k: int = 0) -> NDArray[Any]:
        """NaN for each log-prob that the objective needs of its reference."""
        targets = self._target_starts[-1]
        if self.objective.reference == "pair sums":
            return np.full((len(self), 2), np.nan)
        if self.objective.reference == "top-k":
            fields = [("top_ids", np.int32, (top_k,)), ("top_logprobs", np.float32, (top_k,))]
            return np.full(targets, np.array((0, np.nan), fields))
        return np.full(targets, np.nan, np.float32)

    def is_covered(self, logprobs: NDArray[Any], items: Ints) -> bool:
        """Whether a reference pass has reached all of `items`."""
        starts = np.array(self._target_starts)[np.array(self._example_starts)[items]]
        by_pair = self.objective.reference == "pair sums"
        return not np.isnan(logprobs[items if by_pair else starts]).any()

    def set_reference(self, logprobs: NDArray[Any]) -> None:
        if self.objective.reference == "pair sums":
            self.reference_sums = logprobs
        elif self.objective.reference == "top-k":
            self._columns |= {name: logprobs[name] for name in ("top_ids", "top_logprobs")}
        else:
            self._columns["reference_logprobs"] = logprobs

    def batch(self, items: Ints) -> GlobalBatch:
        """The examples of `items`, without image tensors. `with_images` loads those."""
        ranges = [range(*self._example_starts[item : item + 2]) for item in items.tolist()]
        numbers = [number for each in ranges for number in each]
        owners = np.repeat(np.arange(len(items)), [len(each) for each in ranges])
        sides = np.array([self._sides[number] for number in numbers])
        begins = np.diff(owners, prepend=-1) > 0
        if self.objective.unit != "record":
            begins |= (np.diff(sides, prepend=-1) != 0) | (self.objective.unit == "example")
        examples = [self._example(number) for number in numbers]
        return GlobalBatch(items, examples, np.array(numbers), owners, sides, begins.cumsum() - 1)

    def _example(self, number: int) -> Example:
        start, end = (at * _TOKEN.itemsize for at in self._token_starts[number : number + 2])
        self._tokens.seek(start)
        stored = np.frombuffer(self._tokens.read(end - start), _TOKEN).astype(np.int64)
        targets = stored >= 0
        images = _NOT_LOADED if number in self._with_images else None
        columns = {
            name: np.array(values[slice(*self._target_starts[number : number + 2])])
            for name, values in self._columns.items()
        }
        return Example(np.where(targets, stored, ~stored), targets, images, columns)

    def stored_loaders(self, waves: Sequence[Ints]) -> list[Loader]:
        """A loader for each data set over its items in `waves`, which are `Schedule.waves`."""
        return [
            Loader(DataConfig(name=name), partial(self._stand_ins, number, waves), self)
            for number, name in enumerate(self._names)
        ]

    def _stand_ins(self, data_set: int, waves: Sequence[Ints]) -> Iterator[Row]:
        placed = ((wave, item) for wave, items in enumerate(waves) for item in items.tolist())
        for wave, item in (each for each in placed if self._sets[each[1]] == data_set):
            first, end = self._example_starts[item : item + 2]
            size = (self._token_starts[end] - self._token_starts[first]) * _TOKEN.itemsize
            images = any(example in self._with_images for example in range(first, end))
            name, row = self.origin(item)
            index = item if self.objective.unit == "example" else row  # unique, for the journal
            fields = {"item": item, "wave": wave, "images": images}
            yield Row(index, f"{name} row {row}", fields, size=size)

    def blocks(self, rows: Iterable[Row], scale: int = 1) -> Iterator[list[Row]]:
        for _, wave in groupby(rows, lambda row: row.fields["wave"]):
            yield from in_blocks(wave, scale, lambda row: row.fields["images"])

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
