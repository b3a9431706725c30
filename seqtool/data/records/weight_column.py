"""Read the column that says what a whole record counts for in training."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from seqtool.config import Columns
from seqtool.data.columns import KeyMap, fold, lookup, misspelt
from seqtool.data.records import Record
from seqtool.data.weights import cell_number, checked_weight
from seqtool.errors import BadRecord

_SWITCH_OFF = "If it is not a weight for the loss, set data.columns.weight=none."


def weight_column(columns: Columns) -> str:
    """Return the weight column's name.

    It has one even under `data.columns.weight=none`, so that the column is not flagged as unread.
    """
    if columns.weight in (None, "none"):
        return "weight"
    return str(columns.weight)


def read_weight(
    record: Record, key_map: KeyMap, fields: Mapping[str, Any], columns: Columns
) -> None:
    """Set `record.weight` if the row has one. An empty cell is a weight of 1."""
    if columns.weight == "none" or (columns.weight is None and not _has_spare_weight(key_map)):
        return
    name = weight_column(columns)
    value = lookup(fields, name)
    if value is None:
        if columns.weight is not None:
            _check_is_there(name, fields)
        return
    if isinstance(value, str) and not value.strip():
        record.weight = 1.0
        return
    try:
        number = value if isinstance(value, int) else cell_number(value)
    except BadRecord as error:
        raise BadRecord(f"the {name!r} {error}. {_SWITCH_OFF}") from None
    except (TypeError, ValueError):
        if columns.weight is not None:  # The user has said that this column is the weight.
            raise BadRecord(f"the weight {name!r} must be a number, not {value!r:.40}.") from None
        record.flags["extra-column"] = (
            f"{name!r} is {value!r:.40}, not a number, so the record has a weight of 1. "
            + _SWITCH_OFF
        )
        return
    try:
        record.weight = checked_weight(number, repr(name))
    except BadRecord as error:
        raise BadRecord(f"{error}. {_SWITCH_OFF}") from None


@lru_cache(maxsize=256)
def _has_spare_weight(key_map: KeyMap) -> bool:
    """Tell whether the row has a `weight` column that is not in use as, say, its text."""
    spare = set(key_map.keys) - set(key_map.names.values())
    return "weight" in map(fold, spare)


def _check_is_there(name: str, fields: Mapping[str, Any]) -> None:
    """Refuse a row without the named column, or a typo would give every record a weight of 1."""
    if not _has_key(fields, name):
        raise BadRecord(
            f"data.columns.weight names {name!r}, which the record lacks."
            + (misspelt(name, map(str, fields)) or " Give it 1, or null.")
        )


def _has_key(fields: Mapping[str, Any], name: str) -> bool:
    """Tell whether the row has the column, even as a null or inside a null."""
    for key, cell in fields.items():
        if fold(key) == fold(name):
            return True
        prefix = f"{fold(key)}."
        if fold(name).startswith(prefix):
            inner = fold(name).removeprefix(prefix)
            if cell is None or (isinstance(cell, Mapping) and _has_key(cell, inner)):
                return True
    return False
