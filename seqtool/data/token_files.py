"""The token store's files. Each is an Arrow table that has a row for each block of records.

The tokens of all its records lie end to end in one column, which training maps into memory. A
token that is no target is stored as ~id. A file's name ends in the checksum of its bytes.

Each rank maps every file, and Linux usually allows a process 65,530 maps (`vm.max_map_count`).
"""

from __future__ import annotations

import json
import os
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, cast
from uuid import uuid4

import numpy as np
import xxhash
from numpy.typing import NDArray

from seqtool.data.cut_parts import CutPart, Windows
from seqtool.data.parcels import Extras, Parcel
from seqtool.types import EncodedRecord, Example, Part, Row

Tokens = NDArray[np.int32]
StoredBlock = dict[str, Any]  # one row of a file, by its columns

_FLAT_COLUMNS = {"tokens": "int32", "lengths": "int64", "records": "int64", "parts": "int64"}
# Few records or parts have these arrays. Each is a column that maps their numbers to their values.
_ARRAY_FIELDS = {
    "prompt_ids": "int64",
    "spans": "int64",
    "sampler_logprobs": "float32",
    "kept": "bool",
    "weights": "float32",
    "bounds": "int64",
}
_PART_FIELDS = [field.name for field in fields(Part) if field.name != "examples"]


# Records to a block, and back


def pack(records: Sequence[EncodedRecord]) -> StoredBlock:
    """Return the records as they are now, without their rows and their image tensors."""
    plain_records, lazy = _without_lazy_parts(records)
    parcel = Parcel.of(plain_records)
    _, part_extras, _ = parcel.extras
    for number, windows in lazy.items():
        layout = {"bounds": np.array(windows.bounds), "head": windows.head.tolist()}
        part_extras.setdefault(number, {}).update(layout)

    # An array among the extras moves to a column of its own. The other extras stay as JSON.
    block: StoredBlock = {name: getattr(parcel, name).ravel() for name in _FLAT_COLUMNS}
    block |= {name: [] for name in _ARRAY_FIELDS}
    for extras in parcel.extras:
        for number, values in extras.items():
            values.pop("images", None)
            for name in values.keys() & _ARRAY_FIELDS.keys():
                block[name].append((number, values.pop(name).flatten()))
    block["extras"] = json.dumps(parcel.extras)
    return block


def lazy_windows(part: Part) -> Windows | None:
    """Return the windows of a part that is stored as one sequence, in which they overlap."""
    if isinstance(part, CutPart):
        return cast(Windows, part.examples)
    return None


def _without_lazy_parts(
    records: Sequence[EncodedRecord],
) -> tuple[list[EncodedRecord], dict[int, Windows]]:
    """Give each lazy part its whole sequence as one example. Return its windows by its number."""
    plain_records = list(records)
    lazy = {}
    number = 0
    for record_index, record in enumerate(records):
        for part_index, part in enumerate(record.parts):
            windows = lazy_windows(part)
            if windows is not None:
                lazy[number] = windows
                tokens = np.concatenate([windows.prompt, windows.tokens])
                targets = np.pad(windows.scored, (len(windows.prompt), 0))
                if plain_records[record_index] is record:
                    plain_records[record_index] = replace(record, parts=list(record.parts))
                plain = Part([Example(tokens, targets)])
                plain_records[record_index].parts[part_index] = _described_as(part, plain)
            number += 1
    return plain_records, lazy


def _described_as(source: Part, part: Part) -> Part:
    """Give `part` all the fields of `source` but its examples, and return it."""
    for name in _PART_FIELDS:
        setattr(part, name, getattr(source, name))
    return part


def _unpack(table: Any, number: int, rows: Sequence[Row]) -> list[EncodedRecord]:
    """Return the records of the block `number`, given the rows that they were made from."""
    flat = {name: table[name][number].values.to_numpy() for name in _FLAT_COLUMNS}
    record_extras, part_extras, example_extras = _extras_of(table, number)
    layouts = {}  # A lazy part has its windows' head and bounds among its extras.
    for part_number, values in part_extras.items():
        if "bounds" in values:
            layouts[part_number] = values.pop("head"), values.pop("bounds")
    parcel = Parcel(
        records=flat["records"].reshape(-1, 3),
        parts=flat["parts"].reshape(-1, 3),
        lengths=flat["lengths"],
        tokens=flat["tokens"],
        extras=(record_extras, part_extras, example_extras),
        lazy={},
    )
    records = parcel.opened(rows)
    if layouts:
        places = [(record, index) for record in records for index in range(len(record.parts))]
        for part_number, (head, bounds) in layouts.items():
            record, index = places[part_number]
            record.parts[index] = _made_lazy(record.parts[index], head, bounds)
    return records


def _extras_of(table: Any, number: int) -> list[Extras]:
    """Read the extra fields of a block's records, of its parts and of its examples."""
    levels: list[Extras] = []
    for extras in json.loads(table["extras"][number].as_py()):
        levels.append({int(owner): values for owner, values in extras.items()})
    record_extras, part_extras, _ = levels
    for values in record_extras.values():
        if "stop_ids" in values:  # JSON has no tuples.
            values["stop_ids"] = tuple(values["stop_ids"])
    for name in _ARRAY_FIELDS:
        owners = record_extras if name == "prompt_ids" else part_extras
        for entry in table[name][number].values:
            owner = entry[0].as_py()
            values = entry[1].values.to_numpy(zero_copy_only=False, writable=True)
            if name == "spans":  # They were flattened.
                values = values.reshape(-1, 2)
            owners[owner][name] = values
    return levels


def _made_lazy(plain: Part, head: list[int], bounds: NDArray[np.int64]) -> Part:
    """Undo `_without_lazy_parts`: lay the windows over the one sequence that `plain` holds."""
    (whole,) = plain.examples
    no_prompt = whole.tokens[:0]
    windows = Windows(
        no_prompt,
        whole.tokens,
        whole.targets,
        np.array(head, np.int64),
        array("q", bounds.tobytes()),
    )
    return _described_as(plain, CutPart(windows))


# The files. pyarrow is imported late, so that a bad setting is refused at once.


class TokenFile:
    """A token file is mapped into memory. It stays readable if it is deleted meanwhile."""

    def __init__(self, path: Path) -> None:
        import pyarrow as pa

        self.path = path
        # Unlike Python's own, this map needs no open descriptor, of which a process has few.
        with pa.memory_map(os.fsencode(path)) as file:
            self._content = file.read_buffer()

    @classmethod
    def find(cls, stem: Path) -> TokenFile | None:
        """Return the sound file that was written for `stem`, if there is one."""
        for path in sorted(stem.parent.glob(f"{stem.name}.*.arrow")):
            with suppress(OSError):  # What cannot be read is tokenised again.
                file = cls(path)
                if file.is_sound():
                    return file
        return None

    def is_sound(self) -> bool:
        """Compare the bytes with their checksum. Nothing else may be asked of an unsound file."""
        return self.path.name.endswith(f".{_checksum(self._content)}.arrow")

    def tokens(self) -> Tokens:
        """Return the tokens of all blocks, without copying them."""
        tokens: Tokens = self._table().column("tokens").values.to_numpy()
        return tokens

    def records(self, number: int, rows: Sequence[Row]) -> list[EncodedRecord]:
        """Return the records of the block `number`, whose `rows` these are."""
        return _unpack(self._table(), number, rows)

    def _table(self) -> Any:
        import pyarrow as pa

        return pa.ipc.open_file(self._content).get_batch(0)


def write_token_file(stem: Path, blocks: Sequence[StoredBlock]) -> Path:
    """Write a file, and return its path. Any number of jobs may write the same one at once.

    It is not synced to the disk, since the checksum shows what a crash has lost.
    """
    content = _as_arrow(blocks)
    path = stem.with_name(f"{stem.name}.{_checksum(content)}.arrow")
    with suppress(OSError):
        # Over NFS, a job that has mapped this file would lose it if it were replaced.
        if TokenFile(path).is_sound():
            return path
    partial = stem.with_name(f".{uuid4().hex}.partial")
    stem.parent.mkdir(parents=True, exist_ok=True)
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def _as_arrow(blocks: Sequence[StoredBlock]) -> Any:
    """Return the bytes of the file that holds these blocks."""
    import pyarrow as pa

    columns = {}
    for name, kind in _FLAT_COLUMNS.items():
        columns[name] = pa.large_list(pa.type_for_alias(kind))
    for name, kind in _ARRAY_FIELDS.items():
        columns[name] = pa.map_(pa.int32(), pa.list_(pa.type_for_alias(kind)))
    columns["extras"] = pa.large_string()  # It has all the other fields, as JSON.
    table = pa.RecordBatch.from_pylist(blocks, pa.schema(columns))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_batch(table)
    return sink.getvalue()


def _checksum(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(content)
