"""Read whether a record says that its reply was cut off, so that no end token was sampled."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from seqtool.data.columns import fold, opened
from seqtool.errors import BadRecord

# The names under which servers and trainers give the reason why sampling ended, or say yes or no.
# A pair may have one for each side.
CUT_KEY = re.compile(
    r"((chosen|rejected|completion|response)_)?"
    r"((finish|stop|done)_?reasons?|((is|was)_)?truncated)|status|meta_info"
)
_REASONS = (
    *("length", "max_tokens", "max_new_tokens", "max_output_tokens", "max_length", "model_length"),
    *("model_context_window_exceeded", "truncated", "abort", "aborted", "content_filter"),
)
_YES = ("true", "1", "1.0", "yes")
_PAIR_SIDES = ("chosen", "rejected")


@lru_cache(maxsize=256)  # the rows of a file have few different sets of keys
def cut_keys(keys: tuple[str, ...]) -> tuple[str, ...]:
    """The keys that tell whether a reply was cut off."""
    return tuple(key for key in keys if CUT_KEY.fullmatch(fold(key)))


def says_cut(key: str, value: Any) -> bool:
    """Whether one reply's value under one of the `cut_keys` says that it was cut off."""
    if fold(key) == "status":  # The name is so common that only this one value counts.
        return fold(value) == "truncated"
    if fold(key).endswith("truncated"):
        return fold(value) in _YES
    if fold(key) == "meta_info":  # SGLang's response has the reason in here.
        value = value.get("finish_reason") if isinstance(value, Mapping) else None
    if isinstance(value, Mapping):  # SGLang writes {"type": "length", "length": 512}.
        value = value.get("type")
    return fold(value) in _REASONS


def cut_sides(fields: Mapping[str, Any], count: int, is_pair: bool) -> set[int]:
    """The indices of the replies that were cut off, among a record's `count`. Raises BadRecord."""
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
        elif count == 1:  # A chat may have a value for each turn, and the last ends the record.
            cut |= {0} if len(values) - 1 in indices else set()
        else:
            raise BadRecord(
                f"{key!r} says that a reply was cut off, but not which of the {count}. Give it a "
                "list with a value for each."
            )
    return cut
