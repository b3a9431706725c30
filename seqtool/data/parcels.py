"""A rank's tokenised records as a few flat arrays, which is how they travel to the other ranks."""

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
# What the arrays do not hold. A field that is added to one of these types travels with them.
_RECORD_EXTRAS, _PART_EXTRAS, _EXAMPLE_EXTRAS = (
    [each.name for each in fields(kind) if each.name not in held]
    for kind, held in (
        (EncodedRecord, ("row", "shape", "parts", "label")),
        (Part, ("examples", "num_bytes", "num_words")),
        (Example, ("tokens", "targets")),
    )
)

Extras = dict[int, dict[str, Any]]


@dataclass(slots=True, eq=False)
class Parcel:
    """R records of P parts, with E examples of N tokens. Every rank has read the rows itself."""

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
        parts = [part for record in records for part in record.parts]
        lazy = {number: part for number, part in enumerate(parts) if type(part) is not Part}
        parts = [Part([]) if number in lazy else part for number, part in enumerate(parts)]
        examples = [example for part in parts for example in part.examples]
        tokens = np.concatenate([np.empty(0, np.int64), *(each.tokens for each in examples)])
        targets = np.concatenate([np.empty(0, np.bool_), *(each.targets for each in examples)])
        return cls(
            _table([(_SHAPES.index(r.shape), r.label, len(r.parts)) for r in records]),
            _table([(part.num_bytes, part.num_words, len(part.examples)) for part in parts]),
            np.array([len(example.tokens) for example in examples], np.int64),
            np.where(targets, tokens, ~tokens).astype(np.int32),
            (
                _extras(records, _RECORD_EXTRAS),
                _extras(parts, _PART_EXTRAS),
                _extras(examples, _EXAMPLE_EXTRAS),
            ),
            lazy,
        )

    def opened(self, rows: Sequence[Row]) -> list[EncodedRecord]:
        targets = self.tokens >= 0
        tokens = np.where(targets, self.tokens, ~self.tokens).astype(np.int64)
        bounds = pairwise([0, *np.cumsum(self.lengths).tolist()])
        examples = [Example(tokens[start:end], targets[start:end]) for start, end in bounds]
        next_examples = iter(examples)
        parts = [
            Part(list(islice(next_examples, count)), _known(num_bytes), _known(num_words))
            for num_bytes, num_words, count in self.parts.tolist()
        ]
        next_parts = (self.lazy.get(number, part) for number, part in enumerate(parts))
        records = [
            EncodedRecord(row, _SHAPES[shape], list(islice(next_parts, count)), _known(label))
            for row, (shape, label, count) in zip(rows, self.records.tolist(), strict=True)
        ]
        owners: tuple[Sequence[Any], ...] = (records, parts, examples)
        for items, extras in zip(owners, self.extras, strict=True):
            for number, values in extras.items():
                for name, value in values.items():
                    setattr(items[number], name, value)
        return records


def _table(rows: list[tuple[int | None, ...]]) -> Ints:
    return np.array([[_UNKNOWN if n is None else n for n in row] for row in rows], np.int64)


def _known(number: int) -> int | None:
    return None if number == _UNKNOWN else number


def _extras(items: Sequence[Any], names: list[str]) -> Extras:
    extras: Extras = {}
    for name in names:
        for number, item in enumerate(items):
            value = getattr(item, name)
            if value is not None and (name not in ("flags", "stop_ids") or value):
                extras.setdefault(number, {})[name] = value
    return extras
