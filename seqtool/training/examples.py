"""The training data as every rank reads it: an index, and the token files that it points into.

Image tensors are not stored. A record with images is encoded again by the rank that runs it.
"""

from __future__ import annotations

import pickle
import tempfile
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate, chain, groupby
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from seqtool.config import DataConfig, ObjectiveConfig
from seqtool.data.loader import Loader, RowEncoder, in_blocks
from seqtool.data.readers.image_hashes import hash_of_row_images
from seqtool.data.token_files import Tokens
from seqtool.errors import DataError
from seqtool.runs.matching import images_hash
from seqtool.runtime.array_file import running_starts, slices
from seqtool.training.index import NO_IMAGES, Index
from seqtool.training.objective_config import objective_name
from seqtool.training.objectives import Objective
from seqtool.training.orders import SetItems
from seqtool.types import EncodedRecord, Example, GlobalBatch, Ints, Part, Row

_NOT_LOADED: Any = {"not loaded": True}  # tells the planner that an example has images
_TOKEN_BYTES = 4


class StoredPart(NamedTuple):
    """StoredPart says where a part of a record lies in a TrainingSet."""

    item: int  # the item that holds its first example
    number: int  # among its record's parts
    tokens_hash: str  # as scores.jsonl has it
    targets: slice  # where its values lie in a column


class TrainingSet(RowEncoder):
    """A training set has the items of all data sets, numbered in the order of their rows.

    As a RowEncoder it gives its own items back, so that a reference can score them without a second
    read of the data.
    """

    def __init__(
        self,
        loaders: Sequence[Loader],
        config: ObjectiveConfig,
        objective: Objective,
        index: Index,
        tokens: Sequence[Tokens],
    ) -> None:
        """`tokens` are those of each token file, in the order that the index's addresses assume."""
        self.loaders = loaders
        self.objective = objective
        self.objective_name = objective_name(config)
        self.reference_sums: NDArray[np.float64] | None = None  # [pairs, 2]
        self.counts: dict[str, int] = {}  # what the objective has to say of the data
        self.stop_ids = index.stop_ids
        self._names = [loader.name for loader in loaders]
        self._index = index
        self._examples = index.examples
        self._items = index.items
        self._columns = dict(index.columns)
        self._heads = [~np.array(head, np.int32) for head in index.heads]
        self._tokens = tokens
        self._addresses = [0, *accumulate(map(len, tokens))]  # where each file starts
        self._image_rows: _ImageRows | None = None

    def __len__(self) -> int:
        return len(self._items)

    def sets(self) -> list[SetItems]:
        """Return the items of each data set, for a Schedule."""
        sets = []
        for number, name in enumerate(self._names):
            start = bisect_left(self._items["set"], number)
            end = bisect_right(self._items["set"], number)
            sets.append(SetItems(name, start, self._items["targets"][start:end]))
        return sets

    def example_lengths(self) -> NDArray[np.int32]:
        """Return the number of tokens in each example."""
        return self._examples["length"]

    def name_of(self, number: int) -> tuple[str, int]:
        """Return the name of an example's part, and the number that `example_name` takes."""
        example = self._examples[number]
        return self._index.part_names[example["part_name"]], int(example["window"])

    def origin(self, item: int) -> tuple[str, int]:
        """Return the name of an item's data set, and its record's index there."""
        entry = self._items[item]
        return self._names[entry["set"]], int(entry["row"])

    def fingerprint(self) -> str:
        """Hash the whole data. train.json stores this, so its definition must not change."""
        digest = xxhash.xxh3_64()
        for part in slices(len(self._examples)):
            for tokens in self._tokens_in_runs(part):
                digest.update(tokens.data)
        for starts in _starts(self._examples["length"]):
            digest.update(starts.data)
        for part in slices(len(self._examples)):
            digest.update(self._examples["side"][part].astype(np.int8).data)
        for starts in _starts(self._items["examples"]):
            digest.update(starts.data)
        for name in sorted(self._columns):
            digest.update(self._columns[name].data)
        return digest.hexdigest()

    def _tokens_in_runs(self, part: slice) -> Iterator[Tokens]:
        """Yield some examples' tokens in order. Those that lie end to end are read together."""
        examples = self._examples[part]
        addresses = examples["address"]
        ends = addresses + examples["length"]
        head_lengths = np.array([len(head) for head in self._heads])[examples["head"]]
        if head_lengths.any() or examples["context"].any():
            yield from map(self._tokens_of, range(part.start, part.stop))
            return
        breaks = np.flatnonzero(addresses[1:] != ends[:-1])
        for start, end in zip(
            addresses[np.r_[0, breaks + 1]], ends[np.r_[breaks, -1]], strict=True
        ):
            yield from self._stored(int(start), int(end))

    # Examples

    def batch(self, items: Ints) -> GlobalBatch:
        """Return the examples of `items`, without image tensors. `with_images` loads those."""
        ranges = [self._examples_of(item) for item in items.tolist()]
        numbers = list(chain.from_iterable(ranges))
        owners = np.repeat(np.arange(len(items)), [len(examples) for examples in ranges])
        sides = self._examples["side"][numbers].astype(np.int64)
        # A bundle is the examples of one of the objective's units: a record, a part or an example.
        begins_bundle = np.diff(owners, prepend=-1) > 0
        if self.objective.unit == "example":
            begins_bundle[:] = True
        elif self.objective.unit != "record":
            begins_bundle |= np.diff(sides, prepend=-1) != 0
        bundles = begins_bundle.cumsum() - 1
        examples = [self._example(number) for number in numbers]
        return GlobalBatch(items, examples, np.array(numbers), owners, sides, bundles)

    def _examples_of(self, item: int) -> range:
        """Return the numbers of an item's examples."""
        entry = self._items[item]
        first = int(entry["first_example"])
        return range(first, first + int(entry["examples"]))

    def _example(self, number: int) -> Example:
        entry = self._examples[number]
        stored = self._tokens_of(number).astype(np.int64)
        targets = stored >= 0
        images = None if entry["images"] == NO_IMAGES else _NOT_LOADED
        span = _targets_of(entry)
        columns = {name: np.array(values[span]) for name, values in self._columns.items()}
        return Example(np.where(targets, stored, ~stored), targets, images, columns)

    def _tokens_of(self, number: int) -> Tokens:
        """Return an example's tokens, with ~id for each that is no target."""
        address, length, head_number, context, *_ = self._examples[number].item()
        head = self._heads[head_number]
        tokens = np.concatenate([head, *self._stored(address, address + length - len(head))])
        if context:
            leading = tokens[: len(head) + context]
            np.minimum(leading, ~leading, out=leading)  # Of an id and ~id, the lower is ~id.
        return tokens

    def _stored(self, start: int, end: int) -> Iterator[Tokens]:
        """Yield the tokens between two addresses. A joined text's window may span several files."""
        number = bisect_right(self._addresses, start) - 1
        while start < end:
            first = self._addresses[number]
            yield self._tokens[number][start - first : end - first]
            number += 1
            start = self._addresses[number]

    # Images

    def read_image_rows(self) -> None:
        """Keep the rows that have images, for `with_images`. This reads all the data."""
        self._image_rows = _ImageRows(self.loaders)

    @property
    def holds_images(self) -> bool:
        if self._image_rows is None:
            return False
        return bool((self._examples["images"] != NO_IMAGES).any())

    def with_images(self, number: int, example: Example) -> Example:
        """Return the stored example `number` with its image tensors, by encoding its row again."""
        if not example.images:
            return example
        assert self._image_rows is not None
        item = self._items[bisect_right(self._items["first_example"], number) - 1]
        record = self._image_rows.encoded(int(item["set"]), int(item["row"]))
        place = self._examples[number]["images"]
        again = list(record.examples())[place : place + 1]
        if not again or not np.array_equal(again[0].tokens, example.tokens):
            cause = record.error or "its images have changed since the run began"
            raise DataError(f"{record.row.place}: {cause}")
        return again[0]

    def images_hash_of(self, part: StoredPart) -> str | None:
        """Return a part's hash as scores.jsonl has it, by encoding a row with images again."""
        item = self._items[part.item]
        place = int(item["set"]), int(item["row"])
        if self._image_rows is None or not self._image_rows.has(*place):
            return None
        record = self._image_rows.encoded(*place)
        if record.error is not None:
            raise DataError(f"{record.row.place}: {record.error}")
        return images_hash(record.parts[part.number])

    # Columns

    def has_column(self, name: str) -> bool:
        return name in self._columns

    def column(self, name: str) -> NDArray[np.float32]:
        """Return a column, which is writable only while the index is being built."""
        return self._columns[name]

    def targets_of(self, item: int) -> slice:
        """Return where an item's values lie in a column."""
        return _targets_of(self._items[item])

    # The reference

    def stored_parts(self, items: Sequence[int]) -> Iterator[StoredPart]:
        """Yield the parts that have a target in any of `items`."""
        reached = np.zeros(self._index.num_targets, np.bool_)
        for item in items:
            reached[self.targets_of(item)] = True
        for entry in self._index.parts:
            targets = _targets_of(entry)
            if reached[targets].any():
                item, number, tokens_hash, *_ = entry.item()
                yield StoredPart(item, number, f"{tokens_hash:016x}", targets)

    def empty_reference(self, top_k: int = 0) -> NDArray[Any]:
        """Return an array with NaN for each log-prob that the objective needs of its reference."""
        shape = self.reference_shape()
        if self.objective.reference == "pair sums":
            return np.full(shape, np.nan)
        if self.objective.reference == "top-k":
            fields = [("top_ids", np.int32, (top_k,)), ("top_logprobs", np.float32, (top_k,))]
            return np.full(shape, np.array((0, np.nan), fields))
        return np.full(shape, np.nan, np.float32)

    def reference_shape(self) -> tuple[int, ...]:
        if self.objective.reference == "pair sums":
            return len(self), 2
        return (self._index.num_targets,)

    def is_covered(self, logprobs: NDArray[Any], items: Ints) -> bool:
        """Say whether a reference pass has reached all of `items`."""
        if self.objective.reference == "pair sums":
            return not np.isnan(logprobs[items]).any()
        return not np.isnan(logprobs[self._items["first_target"][items]]).any()

    def set_reference(self, logprobs: NDArray[Any]) -> None:
        if self.objective.reference == "pair sums":
            self.reference_sums = logprobs
        elif self.objective.reference == "top-k":
            self._columns |= {name: logprobs[name] for name in ("top_ids", "top_logprobs")}
        else:
            self._columns["reference_logprobs"] = logprobs

    def stored_loaders(self, waves: Sequence[Ints]) -> list[Loader]:
        """Make a loader for each data set over its items in `waves`, from `Schedule.waves`."""
        return [
            Loader(DataConfig(name=name), partial(self._stand_ins, number, waves), self)
            for number, name in enumerate(self._names)
        ]

    def _stand_ins(self, data_set: int, waves: Sequence[Ints]) -> Iterator[Row]:
        """Yield a row for each item of one data set, which `encode` turns into its examples."""
        for wave, items in enumerate(waves):
            for item in items[self._items["set"][items] == data_set].tolist():
                yield self._stand_in(item, wave)

    def _stand_in(self, item: int, wave: int) -> Row:
        numbers = self._examples_of(item)
        examples = self._examples[numbers.start : numbers.stop]
        has_images = bool((examples["images"] != NO_IMAGES).any())
        name, row = self.origin(item)
        # The journal needs a unique index, and a row may have made several items.
        index = item if self.objective.unit == "example" else row
        fields = {"item": item, "wave": wave, "images": has_images}
        size = int(examples["length"].sum()) * _TOKEN_BYTES
        return Row(index, f"{name} row {row}", fields, size=size)

    def blocks(self, rows: Iterable[Row], scale: int = 1) -> Iterator[list[Row]]:
        """No block spans two waves, so a wave's batches do not depend on those after it."""
        for _, wave in groupby(rows, lambda row: row.fields["wave"]):
            yield from in_blocks(wave, scale, lambda row: row.fields["images"])

    def encode(self, rows: Sequence[Row]) -> list[EncodedRecord]:
        records = [EncodedRecord(row, parts=[Part([]), Part([])]) for row in rows]
        for record in records:
            item = record.row.fields["item"]
            for number in self._examples_of(item):
                side = self._examples[number]["side"]
                example = self._example(number)
                while len(record.parts) <= side:
                    record.parts.append(Part([]))
                record.parts[side].examples.append(self.with_images(number, example))
        return records


def _targets_of(entry: Any) -> slice:
    """Return where the values of an example, an item or a part lie in a column."""
    first = int(entry["first_target"])
    return slice(first, first + int(entry["targets"]))


def _starts(sizes: NDArray[Any]) -> Iterator[Ints]:
    """Yield in pieces where each of `sizes` starts when they lie end to end, and then their sum."""
    return running_starts(sizes[part] for part in slices(len(sizes)))


class _ImageRows:
    """These rows lie in a temporary file as they were read, since they may hold images' bytes."""

    def __init__(self, loaders: Sequence[Loader]) -> None:
        self._loaders = loaders
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  # It lives as long as this object.
        weakref.finalize(self, self._file.close)
        self._offsets: dict[tuple[int, int], int] = {}  # by data set and row
        for number, loader in enumerate(loaders):
            for row in filter(loader.encoder.has_images, loader.rows()):
                self._offsets[number, row.index] = self._file.tell()
                pickle.dump((row, hash_of_row_images(row, loader.data.columns)), self._file)
        self.encoded = lru_cache(maxsize=1)(self._encode)

    def has(self, data_set: int, row: int) -> bool:
        return (data_set, row) in self._offsets

    def _encode(self, data_set: int, index: int) -> EncodedRecord:
        loader = self._loaders[data_set]
        self._file.seek(self._offsets[data_set, index])
        # Unpickling is safe, as no other process can reach the file.
        row, first_hash = pickle.load(self._file)
        record = loader.encoder.encode([row])[0]
        # Another image of the same size would give the same tokens.
        if record.error is None and hash_of_row_images(row, loader.data.columns) != first_hash:
            raise DataError(
                f"{row.place}: its images have changed since the run began. Put them back to "
                "resume, or add output.overwrite=true to start over."
            )
        return record
