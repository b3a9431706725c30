"""Tell which columns a run uses, so that a columnar format can leave the others unread."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from seqtool.config import DataConfig
from seqtool.data.columns import (
    DROP_SWITCH,
    GRADE,
    KEEP_SWITCH,
    KNOWN_KEYS,
    PROMPT_LENGTH,
    ROW_SWITCH,
    SIDE_KEYS,
    ColumnMap,
    fold,
)
from seqtool.data.cuts import CUT_KEY
from seqtool.data.responses import RESPONSE_KEYS
from seqtool.errors import BadRecord

# Region captions are found by the first. The next three may hold the prompt that a pair lacks, and
# the others a server's response.
_ALSO_LOOKED_AT = ("image_id", "question", "query", "context", "usage", *RESPONSE_KEYS)
_STEERING = (ROW_SWITCH, PROMPT_LENGTH, CUT_KEY, GRADE, KEEP_SWITCH, DROP_SWITCH)


def named_by_user(data: DataConfig, also: Sequence[str] = ()) -> set[str]:
    """Return the columns that the settings or `also` name, in folded form.

    `choices.text` is a column of that name, or lies inside the column `choices`, so both count.
    """
    columns: set[str] = set()
    if data.joins_words:
        also = (*also, *(data.join_by or ()), data.columns.text or "word")
    for name in (*astuple(data.columns), data.group_by, *also):
        if not name:
            continue
        path = name.split(".")
        for length in range(1, len(path) + 1):
            columns.add(fold(".".join(path[:length])))
    return columns


@dataclass(frozen=True)
class Selection:
    """A selection takes the columns in use or, if `inverted`, all the others."""

    names: frozenset[str]
    inverted: bool = False
    whole: bool = False  # Every column is taken, and `names` only help to find a table's header.

    @classmethod
    def of(cls, data: DataConfig, also: Sequence[str] = (), inverted: bool = False) -> Selection:
        names = (*KNOWN_KEYS, *SIDE_KEYS, *_ALSO_LOOKED_AT, *named_by_user(data, also))
        return cls(frozenset(names), inverted)

    def takes(self, name: str, is_list_of_numbers: bool) -> bool:
        """Tell whether to read a column.

        A list of numbers is in use, as it may line up with the tokens and must then be flagged.
        """
        if self.whole:
            return True
        key = fold(name)
        steers = is_list_of_numbers or any(pattern.fullmatch(key) for pattern in _STEERING)
        is_in_use = steers or key in self.names
        if self.inverted:
            return not is_in_use
        return is_in_use


def has_shape(fields: Mapping[str, Any], data: DataConfig) -> bool:
    try:
        ColumnMap(data.columns).read(fields)
    except BadRecord:
        return False
    return True
