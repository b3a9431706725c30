"""The index of the training data: where each example lies in the token files, and its columns.

An item is what `train.batch_size` counts: one example, a chat's replies, or a whole record. An
index is built in memory for some records at a time, and those pieces are appended to NumPy files.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqtool.data.token_files import lazy_windows
from seqtool.data.tokenize.windows import Window
from seqtool.errors import DataError
from seqtool.runtime.array_file import GrowingArray, mapped
from seqtool.training.columns import learnt_parts
from seqtool.training.objectives import Objective
from seqtool.types import EncodedRecord, Example, Part

NO_IMAGES = -1
_WINDOWS_AT_A_TIME = 2**14

EXAMPLE = np.dtype(
    [
        ("address", "<i8"),  # of its first stored token, over all token files end to end
        ("length", "<i4"),  # with its head
        ("head", "<i4"),  # which of `Index.heads` goes before the stored tokens
        ("context", "<i4"),  # so many stored tokens are no targets here, as in an overlap
        ("first_target", "<i8"),  # where its values lie in a column
        ("targets", "<i4"),
        ("side", "<i4"),  # its part of the item
        ("part_name", "<i4"),  # which of `Index.part_names` it has
        ("window", "<i4"),  # the number that `example_name` puts into words
        ("images", "<i4"),  # if it has any, its number among its record's examples
    ]
)
ITEM = np.dtype(
    [
        ("first_example", "<i8"),
        ("examples", "<i4"),
        ("first_target", "<i8"),
        ("targets", "<i8"),
        ("set", "<i4"),
        ("row", "<i8"),
    ]
)
# Stored reference scores are matched to these. `number` counts within the part's record.
PART = np.dtype(
    [
        ("item", "<i8"),
        ("number", "<i4"),
        ("tokens_hash", "<u8"),
        ("first_target", "<i8"),
        ("targets", "<i8"),
    ]
)
_TABLES = {"examples": EXAMPLE, "items": ITEM, "parts": PART}


@dataclass
class Index:
    """An index has E examples with K targets, which make up I items."""

    examples: NDArray[Any]  # [E] of EXAMPLE
    items: NDArray[Any]  # [I] of ITEM
    parts: NDArray[Any]  # of PART, only under `objective.reference_scores`
    columns: dict[str, NDArray[Any]]  # [K] each
    heads: list[tuple[int, ...]]
    part_names: list[str]  # such as ", rejected"
    stop_ids: set[int]  # the tokens that the model learns to stop with
    first_place: str = ""  # of its first record, for messages

    @property
    def num_targets(self) -> int:
        if not len(self.items):
            return 0
        return int(self.items[-1]["first_target"] + self.items[-1]["targets"])


@dataclass
class _Codes:
    """Codes number the few distinct values that very many examples have."""

    numbers: dict[Any, int] = field(default_factory=dict)

    def of(self, value: Any) -> int:
        return self.numbers.setdefault(value, len(self.numbers))


class _Place(NamedTuple):
    """A place says how an example is made from the stored tokens, as in EXAMPLE."""

    address: int
    length: int
    head: tuple[int, ...] = ()
    context: int = 0


class IndexBuilder:
    """The builder follows the records of one token file in their order, and indexes some."""

    def __init__(self, objective: Objective, set_number: int, with_parts: bool) -> None:
        self._objective = objective
        self._set_number = set_number
        self._with_parts = with_parts
        self.num_tokens = 0  # of all records so far, and so the address of the next
        self._num_targets = 0
        self._examples: list[tuple[int, ...]] = []
        self._items: list[tuple[int, ...]] = []
        self._parts: list[tuple[int, ...]] = []
        self._item_start = (0, 0)  # the first example and the first target of the open item
        self._columns: dict[str, list[NDArray[Any]]] = {}
        self._heads = _Codes()
        self._part_names = _Codes()
        self._stop_ids: set[int] = set()
        self._first_place = ""

    def pass_over(self, record: EncodedRecord) -> None:
        """Leave a record out. Its tokens are in the file all the same."""
        for part in record.parts:
            self.num_tokens += _stored_length(part)

    def add(self, record: EncodedRecord) -> None:
        """Add a record that has something to learn from."""
        self._stop_ids.update(record.stop_ids)
        self._first_place = self._first_place or record.row.place
        learnt = set(learnt_parts(self._objective, record))
        first_number = 0  # of the part's first example, among all of the record's
        for side, part in enumerate(record.parts):
            if part in learnt:
                self._add_part(record, side, first_number)
            first_number += len(part.examples)
            self.num_tokens += _stored_length(part)
        if self._objective.unit != "example":
            self._end_item(record)

    def _add_part(self, record: EncodedRecord, side: int, first_number: int) -> None:
        """Add the examples of the record's part `side` that have targets."""
        part = record.parts[side]
        by_example = self._objective.unit == "example"  # Otherwise the whole record is one item.
        item = len(self._items)
        first_target = self._num_targets
        part_name = self._part_names.of(record.part_name(side))
        first_window = 1 if len(part.examples) > 1 else 0  # `example_name` gives 0 no name.
        places = _places(part, self.num_tokens)
        for index, (example, place) in enumerate(zip(part.examples, places, strict=True)):
            targets = example.num_targets
            if not targets:
                continue
            self._add_columns(example, record.row.place)
            window = first_window + index
            self._examples.append(
                (
                    place.address,
                    place.length,
                    self._heads.of(place.head),
                    place.context,
                    self._num_targets,
                    targets,
                    0 if by_example else side,
                    part_name,
                    -part.replies[window - 1] if part.replies else window,
                    first_number + index if example.images else NO_IMAGES,
                )
            )
            self._num_targets += targets
            if by_example and not part.by_reply:
                self._end_item(record)
        part_targets = self._num_targets - first_target
        # A chat's replies make one item, because they share their history.
        if by_example and part.by_reply and part_targets:
            self._end_item(record)
        if self._with_parts and part_targets:
            tokens_hash = int(part.tokens_hash(), 16)
            self._parts.append((item, side, tokens_hash, first_target, part_targets))

    def _add_columns(self, example: Example, place: str) -> None:
        """A column is created by the first record that has it, and is filled back with defaults."""
        columns = example.columns or {}
        # These are the columns that are new with this example, or missing from it.
        for name in columns.keys() ^ self._columns.keys():
            if self._examples:
                _require_default(self._objective, name, place)
            if name not in self._columns:
                self._columns[name] = [_defaults(self._objective, name, self._num_targets)]
        for name, pieces in self._columns.items():
            if name in columns:
                pieces.append(columns[name])
            else:
                pieces.append(_defaults(self._objective, name, example.num_targets))

    def _end_item(self, record: EncodedRecord) -> None:
        first_example, first_target = self._item_start
        examples = len(self._examples) - first_example
        targets = self._num_targets - first_target
        row = record.row.index
        self._items.append((first_example, examples, first_target, targets, self._set_number, row))
        self._item_start = len(self._examples), self._num_targets

    def finish(self) -> Index:
        columns = {}
        for name, pieces in self._columns.items():
            columns[name] = np.concatenate(pieces, dtype=np.float32)
        return Index(
            np.array(self._examples, EXAMPLE),
            np.array(self._items, ITEM),
            np.array(self._parts, PART),
            columns,
            list(self._heads.numbers),
            list(self._part_names.numbers),
            self._stop_ids,
            self._first_place,
        )


def _stored_length(part: Part) -> int:
    windows = lazy_windows(part)
    if windows is not None:
        return len(windows.prompt) + len(windows.tokens)
    return sum(len(example.tokens) for example in part.examples)


def _places(part: Part, address: int) -> Iterator[_Place]:
    """Yield the place of each of a part's examples, given that of the part's stored tokens."""
    windows = lazy_windows(part)
    if windows is None:
        for example in part.examples:
            yield _Place(address, len(example.tokens))
            address += len(example.tokens)
        return
    reopening = tuple(windows.head.tolist())
    for number in range(len(windows)):
        start, first, end = windows.bounds_of(number)
        head = reopening if start else ()
        yield _Place(address + start, len(head) + end - start, head, max(first - start, 0))


def _defaults(objective: Objective, name: str, count: int) -> NDArray[np.float32]:
    return np.full(count, objective.column_defaults.get(name, 0), np.float32)


def _require_default(objective: Objective, name: str, place: str) -> None:
    if name not in objective.column_defaults:
        raise DataError(f"{place}: only some records have the column '{name}'.")


def index_windows(
    windows: Iterator[Window], reopening: Sequence[int], first_target: int, item: NDArray[Any]
) -> Iterator[Index]:
    """Index the windows of a joined text, some at a time. Each window is an item.

    Every token of the text from `first_target` on is a target. `item` has its set and its row.
    """
    done = 0
    while True:
        bounds = np.array(list(islice(windows, _WINDOWS_AT_A_TIME)), np.int64)
        if not len(bounds):
            return
        bounds[:, 1] = np.maximum(bounds[:, 1], first_target)
        start, first, end = bounds[bounds[:, 1] < bounds[:, 2]].T
        examples = np.zeros(len(start), EXAMPLE)
        examples["address"] = start
        examples["head"] = start > 0
        examples["length"] = end - start + (start > 0) * len(reopening)
        examples["context"] = first - start
        examples["targets"] = end - first
        examples["first_target"] = np.cumsum(end - first) - (end - first)
        examples["window"] = np.arange(done, done + len(start)) + 1
        examples["images"] = NO_IMAGES
        items = np.full(len(start), item, ITEM)
        items["first_example"] = np.arange(len(start))
        items["examples"] = 1
        items["first_target"] = examples["first_target"]
        items["targets"] = examples["targets"]
        done += len(start)
        yield Index(examples, items, np.empty(0, PART), {}, [(), tuple(reopening)], [""], set())


# On disk


class IndexWriter:
    """The writer appends pieces of an index to the files in a folder, and keeps none in memory."""

    def __init__(self, folder: Path, objective: Objective) -> None:
        self._folder = folder
        self._objective = objective
        self._tables = {}
        for name, dtype in _TABLES.items():
            self._tables[name] = GrowingArray(folder / f"{name}.npy", dtype)
        self._columns: dict[str, GrowingArray] = {}
        self._num_targets = 0
        self._heads = _Codes()
        self._part_names = _Codes()
        self.stop_ids: set[int] = set()

    @property
    def num_items(self) -> int:
        return self._tables["items"].length

    def append(self, piece: Index, address: int) -> None:
        """Add a piece whose token file starts at `address`. This changes the piece's arrays."""
        if not len(piece.items):
            return
        self.stop_ids |= piece.stop_ids
        self._append_columns(piece)
        num_targets = piece.num_targets
        examples = piece.examples
        examples["address"] += address
        heads = np.array([self._heads.of(head) for head in piece.heads])
        examples["head"] = heads[examples["head"]]
        part_names = np.array([self._part_names.of(name) for name in piece.part_names])
        examples["part_name"] = part_names[examples["part_name"]]
        piece.items["first_example"] += self._tables["examples"].length
        piece.parts["item"] += self.num_items
        for name, table in self._tables.items():
            values = getattr(piece, name)
            values["first_target"] += self._num_targets
            table.append(values)
        self._num_targets += num_targets

    def _append_columns(self, piece: Index) -> None:
        defaults = self._objective.column_defaults
        for name in sorted(piece.columns.keys() ^ self._columns.keys()):
            if self._num_targets:
                _require_default(self._objective, name, piece.first_place)
            if name not in self._columns:
                path = _column_path(self._folder, len(self._columns))
                self._columns[name] = GrowingArray(path, np.dtype(np.float32))
                self._columns[name].repeat(defaults.get(name, 0), self._num_targets)
        for name, column in self._columns.items():
            if name in piece.columns:
                column.append(piece.columns[name])
            else:
                column.repeat(defaults[name], piece.num_targets)

    def finish(self) -> dict[str, Any]:
        """Complete the files, and return what `open_index` needs beside them."""
        for array in (*self._tables.values(), *self._columns.values()):
            array.finish()
        return {
            "columns": list(self._columns),
            "heads": list(self._heads.numbers),
            "part_names": list(self._part_names.numbers),
            "stop_ids": sorted(self.stop_ids),
        }


def open_index(folder: Path, description: dict[str, Any], writable_columns: bool = False) -> Index:
    """Map the files that an IndexWriter has written."""
    columns = {}
    for number, name in enumerate(description["columns"]):
        columns[name] = mapped(_column_path(folder, number), writable_columns)
    return Index(
        examples=mapped(folder / "examples.npy"),
        items=mapped(folder / "items.npy"),
        parts=mapped(folder / "parts.npy"),
        columns=columns,
        heads=[tuple(head) for head in description["heads"]],
        part_names=description["part_names"],
        stop_ids=set(description["stop_ids"]),
    )


def _column_path(folder: Path, number: int) -> Path:
    return folder / f"column-{number}.npy"  # A user's objective may give a column any name.
