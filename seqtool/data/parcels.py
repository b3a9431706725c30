"""Pack a rank's tokenised records into a few flat arrays, in which they travel to other ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import islice, pairwise
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from seqtool.types import EncodedRecord, Example, Ints, Part, Row, Shape

_SHAPES = (None, *get_args(Shape))
_UNKNOWN = -1

Extras = dict[int, dict[str, Any]]


def _fields_besides(kind: Any, packed: tuple[str, ...]) -> list[str]:
    return [field.name for field in fields(kind) if field.name not in packed]


# The arrays do not hold these fields. One that is added to any of the types travels with them.
_RECORD_EXTRAS = _fields_besides(EncodedRecord, ("row", "shape", "parts", "label"))
_PART_EXTRAS = _fields_besides(Part, ("examples", "num_bytes", "num_words"))
_EXAMPLE_EXTRAS = _fields_besides(Example, ("tokens", "targets"))


@dataclass(slots=True, eq=False)
class Parcel:
    """A parcel holds R records of P parts, with E examples of N tokens in all.

    It holds no rows, since every rank has read those itself.
    """

    records: Ints  # [R, 3] shape, label and count of parts
    parts: Ints  # [P, 3] bytes, words and count of examples
    lengths: Ints  # [E]
    tokens: NDArray[np.int32]  # [N] each target as its id, and each other token as ~id
    # The fields that few have, such as flags or images, by the index of their record, part or
    # example.
    extras: tuple[Extras, Extras, Extras]
    # Parts that make their windows on demand. As arrays, overlapping windows would be far larger.
    lazy: dict[int, Part]

    @classmethod
    def of(cls, records: Sequence[EncodedRecord]) -> Parcel:
        """Pack the records. This runs over every record, so it keeps to comprehensions."""
        parts = [part for record in records for part in record.parts]
        lazy = {number: part for number, part in enumerate(parts) if type(part) is not Part}
        # An empty part holds each lazy one's place in the arrays.
        for number in lazy:
            parts[number] = Part([])
        examples = [example for part in parts for example in part.examples]
        # The empty arrays are there because `concatenate` refuses an empty list.
        tokens = np.concatenate([np.empty(0, np.int64)] + [example.tokens for example in examples])
        targets = np.concatenate(
            [np.empty(0, np.bool_)] + [example.targets for example in examples]
        )
        record_rows = [
            (_SHAPES.index(record.shape), record.label, len(record.parts)) for record in records
        ]
        part_rows = [(part.num_bytes, part.num_words, len(part.examples)) for part in parts]
        return cls(
            records=_table(record_rows),
            parts=_table(part_rows),
            lengths=np.array([len(example.tokens) for example in examples], np.int64),
            tokens=np.where(targets, tokens, ~tokens).astype(np.int32),
            extras=(
                _extras(records, _RECORD_EXTRAS),
                _extras(parts, _PART_EXTRAS),
                _extras(examples, _EXAMPLE_EXTRAS),
            ),
            lazy=lazy,
        )

    def opened(self, rows: Sequence[Row]) -> list[EncodedRecord]:
        """Unpack the records, given the rows that they were made from."""
        targets = self.tokens >= 0
        tokens = np.where(targets, self.tokens, ~self.tokens).astype(np.int64)
        bounds = pairwise([0, *np.cumsum(self.lengths).tolist()])
        examples = [Example(tokens[start:end], targets[start:end]) for start, end in bounds]
        next_examples = iter(examples)
        parts = []
        for num_bytes, num_words, count in self.parts.tolist():
            part_examples = list(islice(next_examples, count))
            parts.append(Part(part_examples, _known(num_bytes), _known(num_words)))
        for number, part in self.lazy.items():
            parts[number] = part
        next_parts = iter(parts)
        records = []
        for row, (shape, label, count) in zip(rows, self.records.tolist(), strict=True):
            record_parts = list(islice(next_parts, count))
            records.append(EncodedRecord(row, _SHAPES[shape], record_parts, _known(label)))
        record_extras, part_extras, example_extras = self.extras
        _restore_extras(records, record_extras)
        _restore_extras(parts, part_extras)
        _restore_extras(examples, example_extras)
        return records


def _table(rows: Sequence[tuple[int | None, ...]]) -> Ints:
    """Return the rows as an array, with _UNKNOWN in place of None."""
    return np.array([[_UNKNOWN if n is None else n for n in row] for row in rows], np.int64)


def _known(number: int) -> int | None:
    if number == _UNKNOWN:
        return None
    return number


def _extras(items: Sequence[Any], names: list[str]) -> Extras:
    """Collect the items' values of the fields `names`, but for those that are unset."""
    extras: Extras = {}
    for name in names:
        is_unset_when_empty = name in ("flags", "stop_ids")
        for number, item in enumerate(items):
            value = getattr(item, name)
            if value is None or (is_unset_when_empty and not value):
                continue
            extras.setdefault(number, {})[name] = value
    return extras


def _restore_extras(items: Sequence[Any], extras: Extras) -> None:
    for number, values in extras.items():
        for name, value in values.items():
            setattr(items[number], name, value)
