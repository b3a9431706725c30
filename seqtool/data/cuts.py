"""Read whether a record says that its reply was cut off, so that no end token was sampled."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from seqtool.config import Columns
from seqtool.data.columns import fold, lookup, opened
from seqtool.errors import BadRecord

# The names under which servers and trainers give the reason why sampling ended, or say yes or no.
# A pair may have one for each side.
CUT_KEY = re.compile(
    r"((chosen|rejected|completion|response)_)?"
    r"((finish|stop|done)_?reasons?|((is|was)_)?truncated)|status|meta_info"
)
_REASONS = (
    "length",
    "max_tokens",
    "max_new_tokens",
    "max_output_tokens",
    "max_length",
    "model_length",
    "model_context_window_exceeded",
    "truncated",
    "abort",
    "aborted",
    "content_filter",
)
_YES = ("true", "1", "1.0", "yes")
_NESTED_KEYS = ("finish_reason", "stop_reason", "done_reason", "truncated")
_PAIR_SIDES = ("chosen", "rejected")


@lru_cache(maxsize=256)  # The rows of a file have few different sets of keys.
def cut_keys(keys: tuple[str, ...]) -> tuple[str, ...]:
    """Pick the keys that tell whether a reply was cut off."""
    return tuple(key for key in keys if CUT_KEY.fullmatch(fold(key)))


def says_cut(key: str, value: Any) -> bool:
    """Tell whether one reply's value under one of the `cut_keys` says that it was cut off."""
    if fold(key) == "status":  # The name is so common that only this one value counts.
        return fold(value) == "truncated"
    if fold(key).endswith("truncated"):
        return fold(value) in _YES
    if fold(key) == "meta_info":  # SGLang's response has the reason in here.
        value = value.get("finish_reason") if isinstance(value, Mapping) else None
    if isinstance(value, Mapping):  # SGLang writes {"type": "length", "length": 512}.
        value = value.get("type")
    return fold(value) in _REASONS


def says_why_it_ended(fields: Mapping[str, Any]) -> bool:
    """Tell whether a row has any value under its `cut_keys`, for a cut or against one."""
    for key in cut_keys(tuple(fields)):
        values = opened(fields[key])
        if not isinstance(values, list | tuple):
            values = [values]
        if any(value not in (None, "") for value in values):
            return True
    return False


def nested_reasons(fields: Mapping[str, Any], columns: Columns) -> dict[str, Any]:
    """Collect the finish reasons beside a reply that has a dotted name, such as `choices.0.text`.

    They are returned under top-level keys, such as `completion_finish_reason`.
    """
    replies = {
        "completion": columns.completion or columns.completions,
        "chosen": columns.chosen,
        "rejected": columns.rejected,
    }
    reasons: dict[str, Any] = {}
    for side, name in replies.items():
        path = name.split(".")[:-1] if name else []
        while path:
            for key in _NESTED_KEYS:
                value = lookup(fields, ".".join([*path, key]))
                if value is not None:
                    reasons.setdefault(f"{side}_{key}", value)
            if path.pop().isdecimal():  # The list's other entries are other replies.
                break
    return reasons


def cut_sides(fields: Mapping[str, Any], count: int, is_pair: bool, turns: int | None) -> set[int]:
    """Return which of a record's `count` sides were cut off. Raises BadRecord.

    `turns` is the number of replies in one side, or None if token ids do not tell it.
    """
    cut = set()
    for key in cut_keys(tuple(fields)):
        values = opened(fields[key])
        if not isinstance(values, list | tuple):
            values = [values]
        indices = {index for index, value in enumerate(values) if says_cut(key, value)}
        side = fold(key).partition("_")[0]
        if not indices or (side in _PAIR_SIDES and not is_pair):
            continue
        if side in _PAIR_SIDES:
            cut.add(_PAIR_SIDES.index(side))
        elif len(values) == count:
            cut |= indices
        elif count == 1:
            # A list with a value for each turn ends with the record's. Any other is about replies
            # that the record does not score, such as the samples that it was chosen from.
            if turns in (None, len(values)) and len(values) - 1 in indices:
                cut.add(0)
        else:
            raise BadRecord(
                f"{key!r} says that a reply was cut off, but not which of the {count}. Give it a "
                "list with a value for each."
            )
    return cut
