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
from itertools import chain, groupby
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
    """StoredPart says where a part of a record lies in a TrainingSet."""

    item: int  # the item that holds its first example
    number: int  # among its record's parts
    tokens_hash: str  # as scores.jsonl has it
    targets: slice  # where its values lie in a column


class TrainingSet(RowEncoder):
    """A training set holds the items of all data sets, numbered in the order of adding.

    The tokens go to `storage`, by default in memory. As a RowEncoder it gives its own items back,
    so that a reference can score them without a second read of the data.
    """

    def __init__(
        self, loaders: Sequence[Loader], config: ObjectiveConfig, storage: IO[bytes] | None = None
    ) -> None:
        self.loaders = loaders
        self.objective = load_objective(config)
        self.objective_name = objective_name(config)
        self.reference_sums: NDArray[np.float64] | None = None  # [pairs, 2]
        self.counts: dict[str, int] = {}  # what the objective has to say of the data
        self.stop_ids: set[int] = set()  # the tokens that the model learns to stop with
        self.part_names: list[str] = []  # by example, such as ", rejected"
        self.windows = array("i")  # by example: the number that `example_name` puts into words
        self._names = [loader.name for loader in loaders]
        self._tokens = storage or io.BytesIO()
        self._digest = xxhash.xxh3_64()
        # These three are by example. Each array of starts ends with the total, so that entry n
        # spans starts[n] to starts[n + 1].
        self._token_starts = array("q", [0])
        self._target_starts = array("q", [0])
        self._sides = array("i")
        # These three are by item.
        self._example_starts = array("q", [0])
        self._sets = array("i")
        self._rows = array("q")
        # With `objective.reference_scores`, each part's StoredPart as five numbers.
        self._parts = None if config.reference_scores is None else array("Q")
        self._columns: dict[str, Any] = {}  # by target
        # This maps each example with images to its row's offset in the temporary file, and its
        # number in the record.
        self._with_images: dict[int, tuple[int, int]] = {}
        self._encoded_again = lru_cache(maxsize=1)(self._encode_again)

    def __len__(self) -> int:
        return len(self._rows)

    def example_lengths(self) -> Ints:
        """Return the number of tokens in each example."""
        return np.diff(self._token_starts)

    def add(self, name: str, record: EncodedRecord) -> None:
        """Add a record of the data set `name` that has something to learn from."""
        self.stop_ids.update(record.stop_ids)
        image_offset = self._store_row_if_images(name, record)
        learnt = set(learnt_parts(self.objective, record))
        first_number = 0  # of the part's first example, among all of the record's
        for side, part in enumerate(record.parts):
            if part in learnt:
                self._add_part(name, record, side, first_number, image_offset)
            first_number += len(part.examples)
        if self.objective.unit != "example":
            self._end_item(name, record)

    def _store_row_if_images(self, name: str, record: EncodedRecord) -> int:
        """Put a row with images in the temporary file, and return its offset. Others give 0."""
        if not any(example.images for example in record.examples()):
            return 0
        offset = self._image_rows.seek(0, os.SEEK_END)
        pickle.dump((name, record.row), self._image_rows)
        return offset

    def _add_part(
        self, name: str, record: EncodedRecord, side: int, first_number: int, image_offset: int
    ) -> None:
        """Store the examples of the record's part `side` that have targets."""
        part = record.parts[side]
        by_example = self.objective.unit == "example"  # Otherwise the whole record is one item.
        item = len(self)
        first_target = self._target_starts[-1]
        first_window = 1 if len(part.examples) > 1 else 0  # `example_name` gives 0 no name.
        for index, example in enumerate(part.examples):
            if not example.num_targets:
                continue
            if example.images:
                self._with_images[len(self._sides)] = image_offset, first_number + index
            self._store_columns(example, record.row.place)
            self._store_tokens(example)
            self._sides.append(0 if by_example else side)
            self.part_names.append(sys.intern(record.part_name(side)))
            window = first_window + index
            self.windows.append(-part.replies[window - 1] if part.replies else window)
            if by_example and not part.by_reply:
                self._end_item(name, record)
        # A chat's replies make one item, because they share their history.
        if by_example and part.by_reply and part.num_targets:
            self._end_item(name, record)
        if self._parts is not None and part.num_targets:
            tokens_hash = int(part.tokens_hash(), 16)
            self._parts.extend([item, side, tokens_hash, first_target, self._target_starts[-1]])

    def _store_tokens(self, example: Example) -> None:
        stored = np.where(example.targets, example.tokens, ~example.tokens).astype(_TOKEN).tobytes()
        self._tokens.write(stored)
        self._digest.update(stored)
        self._token_starts.append(self._token_starts[-1] + len(example.tokens))
        self._target_starts.append(self._target_starts[-1] + example.num_targets)

    def _store_columns(self, example: Example, place: str) -> None:
        """A column is created by the first record that has it, and is filled back with defaults."""
        columns = example.columns or {}
        defaults = self.objective.column_defaults
        # These are the columns that are new with this example, or missing from it.
        for name in columns.keys() ^ self._columns.keys():
            if self._sides and name not in defaults:
                raise DataError(f"{place}: only some records have the column '{name}'.")
            if name not in self._columns:
                self._columns[name] = array("f", [defaults.get(name, 0)]) * self._target_starts[-1]
        for name, stored in self._columns.items():
            if name in columns:
                values = columns[name]
            else:
                values = np.full(example.num_targets, defaults[name])
            stored.frombytes(values.astype(np.float32).tobytes())

    def _end_item(self, name: str, record: EncodedRecord) -> None:
        self._example_starts.append(len(self._sides))
        self._sets.append(self._names.index(name))
        self._rows.append(record.row.index)

    def fingerprint(self) -> str:
        """Hash all that was added. train.json stores this, so its definition must not change."""
        digest = self._digest.copy()
        sides = np.array(self._sides).astype(np.int8).tobytes()
        for values in (self._token_starts, sides, self._example_starts):
            digest.update(values)
        for name in sorted(self._columns):
            digest.update(self._columns[name])
        return digest.hexdigest()

    def origin(self, item: int) -> tuple[str, int]:
        """Return the name of an item's data set, and its record's index there."""
        return self._names[self._sets[item]], self._rows[item]

    def stored_parts(self, items: Sequence[int]) -> Iterator[StoredPart]:
        """Yield the parts that have a target in any of `items`."""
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
        """Return a writable view of a column. No record can be added while the view is alive."""
        return np.frombuffer(self._columns[name], np.float32)

    def targets_of(self, item: int) -> slice:
        """Return where an item's values lie in a column."""
        first, end = self._example_starts[item : item + 2]
        return slice(self._target_starts[first], self._target_starts[end])

    def _examples_of(self, item: int) -> range:
        """Return the numbers of an item's examples."""
        return range(self._example_starts[item], self._example_starts[item + 1])

    def empty_reference(self, top_k: int = 0) -> NDArray[Any]:
        """Return an array with NaN for each log-prob that the objective needs of its reference."""
        targets = self._target_starts[-1]
        if self.objective.reference == "pair sums":
            return np.full((len(self), 2), np.nan)
        if self.objective.reference == "top-k":
            fields = [("top_ids", np.int32, (top_k,)), ("top_logprobs", np.float32, (top_k,))]
            return np.full(targets, np.array((0, np.nan), fields))
        return np.full(targets, np.nan, np.float32)

    def is_covered(self, logprobs: NDArray[Any], items: Ints) -> bool:
        """Say whether a reference pass has reached all of `items`."""
        if self.objective.reference == "pair sums":
            return not np.isnan(logprobs[items]).any()
        first_examples = np.array(self._example_starts)[items]
        first_targets = np.array(self._target_starts)[first_examples]
        return not np.isnan(logprobs[first_targets]).any()

    def set_reference(self, logprobs: NDArray[Any]) -> None:
        if self.objective.reference == "pair sums":
            self.reference_sums = logprobs
        elif self.objective.reference == "top-k":
            self._columns |= {name: logprobs[name] for name in ("top_ids", "top_logprobs")}
        else:
            self._columns["reference_logprobs"] = logprobs

    def batch(self, items: Ints) -> GlobalBatch:
        """Return the examples of `items`, without image tensors. `with_images` loads those."""
        ranges = [self._examples_of(item) for item in items.tolist()]
        numbers = list(chain.from_iterable(ranges))
        owners = np.repeat(np.arange(len(items)), [len(examples) for examples in ranges])
        sides = np.array([self._sides[number] for number in numbers])
        # A bundle is the examples of one of the objective's units: a record, a part or an example.
        begins_bundle = np.diff(owners, prepend=-1) > 0
        if self.objective.unit == "example":
            begins_bundle[:] = True
        elif self.objective.unit != "record":
            begins_bundle |= np.diff(sides, prepend=-1) != 0
        bundles = begins_bundle.cumsum() - 1
        examples = [self._example(number) for number in numbers]
        return GlobalBatch(items, examples, np.array(numbers), owners, sides, bundles)

    def _example(self, number: int) -> Example:
        start, end = self._token_starts[number : number + 2]
        self._tokens.seek(start * _TOKEN.itemsize)
        content = self._tokens.read((end - start) * _TOKEN.itemsize)
        stored = np.frombuffer(content, _TOKEN).astype(np.int64)
        targets = stored >= 0
        images = _NOT_LOADED if number in self._with_images else None
        span = slice(self._target_starts[number], self._target_starts[number + 1])
        columns = {name: np.array(values[span]) for name, values in self._columns.items()}
        return Example(np.where(targets, stored, ~stored), targets, images, columns)

    def stored_loaders(self, waves: Sequence[Ints]) -> list[Loader]:
        """Make a loader for each data set over its items in `waves`, from `Schedule.waves`."""
        return [
            Loader(DataConfig(name=name), partial(self._stand_ins, number, waves), self)
            for number, name in enumerate(self._names)
        ]

    def _stand_ins(self, data_set: int, waves: Sequence[Ints]) -> Iterator[Row]:
        """Yield a row for each item of one data set, which `encode` turns into its examples."""
        for wave, items in enumerate(waves):
            for item in items.tolist():
                if self._sets[item] == data_set:
                    yield self._stand_in(item, wave)

    def _stand_in(self, item: int, wave: int) -> Row:
        numbers = self._examples_of(item)
        num_tokens = self._token_starts[numbers.stop] - self._token_starts[numbers.start]
        has_images = any(number in self._with_images for number in numbers)
        name, row = self.origin(item)
        # The journal needs a unique index, and a row may have made several items.
        index = item if self.objective.unit == "example" else row
        fields = {"item": item, "wave": wave, "images": has_images}
        return Row(index, f"{name} row {row}", fields, size=num_tokens * _TOKEN.itemsize)

    def blocks(self, rows: Iterable[Row], scale: int = 1) -> Iterator[list[Row]]:
        """No block spans two waves, so a wave's batches do not depend on those after it."""
        for _, wave in groupby(rows, lambda row: row.fields["wave"]):
            yield from in_blocks(wave, scale, lambda row: row.fields["images"])

    def encode(self, rows: Sequence[Row]) -> list[EncodedRecord]:
        records = [EncodedRecord(row, parts=[Part([]), Part([])]) for row in rows]
        for record in records:
            item = record.row.fields["item"]
            for number in self._examples_of(item):
                side = self._sides[number]
                example = self._example(number)
                while len(record.parts) <= side:
                    record.parts.append(Part([]))
                record.parts[side].examples.append(self.with_images(number, example))
        return records

    @property
    def has_images(self) -> bool:
        return bool(self._with_images)

    def with_images(self, number: int, example: Example) -> Example:
        """Return the stored example `number` with its image tensors, by encoding its row again."""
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
