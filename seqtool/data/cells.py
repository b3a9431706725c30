"""Check one cell's value, and give it its type. Each function raises BadRecord, naming the key."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqtool.errors import BadRecord
from seqtool.types import Bools, Ints

MAX_DEPTH = 100  # of lists and objects inside each other
_KINDS = {
    str: "text",
    int: "a number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
    type(None): "null",
}
_OPENS_AN_OBJECT = re.compile(r"""\s*(?:\[\s*)?\{\s*\\?["']""")
_MESSAGE_KEY = re.compile(r"""["'](role|content|tool_calls|from|value)\\?["']\s*:""", re.IGNORECASE)
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"role", "value"}, {"from", "value"})


class IdOutOfRange(BadRecord):
    """A token id has no row in the model's embedding."""


class TableCells(dict[str, Any]):
    """The fields of a CSV row. Every cell is text, so a list can only be there as JSON."""


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), type(value).__name__)


def optional(cells: dict[str, Any], key: str) -> Any | None:
    """Return a cell that may be left out, or None. CSV has no null, so "" is None too."""
    value = cells.get(key)
    if isinstance(value, str) and not value:
        return None
    return value


def has_entries(cells: dict[str, Any], key: str) -> bool:
    """Tell whether a list is there, and is not empty."""
    value = optional(cells, key)
    if isinstance(value, str | list):
        return value not in ([], "[]")
    return value is not None


def as_text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"'{key}' must be text, not {kind_of(value)}.")
    check_unicode(value, repr(key))
    return value


def check_unicode(text: str, what: str) -> None:
    """Refuse text with a lone surrogate, which would fail the tokenizer's whole batch."""
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(
            f"{what} has a lone surrogate (U+{ord(text[error.start]):04X}) at character "
            f"{error.start}, which is not valid Unicode."
        ) from None


def as_list(value: Any, key: str) -> list[Any]:
    """Return a list, also from an array, a tensor, or the JSON text that a CSV cell holds."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadRecord(f"'{key}' must be a list, but it is text that is not JSON.") from None
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        raise BadRecord(f"'{key}' must be a list, not {kind_of(value)}.")
    if isinstance(value, list):
        return value
    return list(value)


def as_object(value: Any, key: str) -> dict[str, Any]:
    """Return an object, also from JSON text.

    Its nulls are dropped, since a table fills in other rows' keys with null.
    """
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadRecord(
                f"'{key}' must be an object, but it is text that is not JSON."
            ) from None
    if not isinstance(value, Mapping):
        raise BadRecord(f"'{key}' must be an object, not {kind_of(value)}.")
    return {str(name): item for name, item in value.items() if item is not None}


def is_too_deep(value: Any) -> bool:
    """Tell whether lists and objects nest deeper than MAX_DEPTH.

    Python's own recursion limit cannot serve for this, as torch increases it when it compiles.
    """
    level = [value]
    for _ in range(MAX_DEPTH):
        next_level: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                next_level.extend(item.values())
            elif isinstance(item, list):
                next_level.extend(item)
        if not next_level:
            return False
        level = next_level
    return any(isinstance(item, dict | list) for item in level)


def spells_messages(value: Any) -> bool:
    """Tell whether `value` is text that writes out messages, as JSON or as Python prints them."""
    if not (isinstance(value, str) and _OPENS_AN_OBJECT.match(value)):
        return False
    keys = {key.lower() for key in _MESSAGE_KEY.findall(value)}
    return any(needed <= keys for needed in _MESSAGE_KEYS)


def holds_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int)


def is_nested(values: list[Any]) -> bool:
    return bool(values) and (
        isinstance(values[0], list | tuple) or getattr(values[0], "ndim", 0) > 0
    )


def as_ids(value: Any, key: str) -> Ints:
    values = _flat(value, key, "token ids", (int, np.integer))
    if bool in map(type, values):
        raise BadRecord(f"'{key}' must hold token ids, not true or false.")
    try:
        return np.array(values, np.int64)
    except OverflowError:
        raise IdOutOfRange(f"'{key}' holds a number too large to be a token id.") from None


def as_numbers(value: Any, key: str) -> NDArray[np.float64]:
    """Return a flat array of numbers, in which null becomes NaN."""
    values = _flat(value, key, "numbers", (int, float, np.number, np.bool_, type(None)))
    try:
        return np.array(values, np.float64)
    except OverflowError:
        raise BadRecord(f"'{key}' holds a number that is too large.") from None


def as_mask(value: Any, key: str, length: int | None = None) -> Bools:
    numbers = as_numbers(value, key)
    if length is not None and len(numbers) != length:
        raise BadRecord(f"'{key}' has {len(numbers)} entries for {length} tokens.")
    mask: Bools = numbers == 1
    wrong = ~mask & (numbers != 0)
    if wrong.any():
        raise BadRecord(f"'{key}' must hold only 0 and 1, but has {numbers[wrong][0]:g}.")
    return mask


def as_label(value: Any, choices: int) -> int | None:
    """Return the index of a group's right completion."""
    if value is None:
        return None
    scalar = value.item() if hasattr(value, "item") else value
    digits = str(scalar).strip().removesuffix(".0")
    if not (digits.isdecimal() and len(digits) < 10 and int(digits) < choices):
        raise BadRecord(
            f"'label' must be the right completion's index, from 0 to {choices - 1}, "
            f"not {repr(value)[:40]}."
        )
    return int(digits)


def _flat(value: Any, key: str, what: str, types: tuple[type, ...]) -> list[Any]:
    """Return a list of scalars, from one shaped (n,) or (1, n)."""
    values = as_list(value, key)
    if len(values) == 1 and is_nested(values):
        values = as_list(values[0], key)
    # This runs over every token, so only the few distinct types are tested in Python.
    if not all(issubclass(kind, types) for kind in set(map(type, values))):
        wrong = next(item for item in values if not isinstance(item, types))
        raise BadRecord(f"'{key}' must hold {what}, not {repr(wrong)[:40]}.")
    return values
