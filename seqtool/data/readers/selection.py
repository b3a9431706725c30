"""Which columns a run uses, so that a columnar format can leave the others unread."""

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
    ColumnMap,
    fold,
)
from seqtool.data.cuts import CUT_KEY
from seqtool.errors import BadRecord

# Region captions are found by the first. The others may hold the prompt that a pair lacks.
_ALSO_LOOKED_AT = ("image_id", "question", "query", "context")
_STEERING = (ROW_SWITCH, PROMPT_LENGTH, CUT_KEY, GRADE, KEEP_SWITCH, DROP_SWITCH)


def named_by_user(data: DataConfig, also: Sequence[str] = ()) -> set[str]:
    """Folded. `choices.text` is a column of that name, or lies inside the column `choices`."""
    paths = [name.split(".") for name in (*astuple(data.columns), data.group_by, *also) if name]
    return {fold(".".join(path[: end + 1])) for path in paths for end in range(len(path))}


@dataclass(frozen=True)
class Selection:
    """The columns in use or, if `inverted`, all the others."""

    names: frozenset[str]
    inverted: bool = False
    whole: bool = False  # every column is taken, and `names` only help to find a table's header

    @classmethod
    def of(cls, data: DataConfig, also: Sequence[str] = (), inverted: bool = False) -> Selection:
        return cls(frozenset((*KNOWN_KEYS, *_ALSO_LOOKED_AT, *named_by_user(data, also))), inverted)

    def takes(self, name: str, is_list_of_numbers: bool) -> bool:
        """A list of numbers may line up with the tokens, and must then be flagged as unread."""
        key = fold(name)
        steers = is_list_of_numbers or any(pattern.fullmatch(key) for pattern in _STEERING)
        return self.whole or bool(steers or key in self.names) != self.inverted


def has_shape(fields: Mapping[str, Any], data: DataConfig) -> bool:
    try:
        ColumnMap(data.columns).read(fields)
    except BadRecord:
        return False
    return True
