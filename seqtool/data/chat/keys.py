"""The keys of a message beside its role and text: masks, metadata, and those that nothing reads."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from seqtool.data.weights import checked_weight
from seqtool.errors import BadRecord

# Holds what was left unread of a message. A file's keys are put in lower case, so none clashes.
UNREAD = "Unread"
# Is true on a reply whose sampling was cut off.
CUT = "Cut"
# Holds a ShareGPT function_call turn as its file spells it, for templates without tool calls.
CALL_TEXT = "call_text"

# Other trainers' names for whether a turn counts. `masked` is the reverse: true means it does not.
_SWITCHES = ("loss", "loss_mask", "step_loss_mask", "train", "training", "trainable", "masked")
_WEIGHTS = ("weight", "loss_weight", "loss_scale")  # their names for how much it counts
_METADATA = re.compile(
    r"(.+_)?(id|uuid|index|idx|time|timestamp|date|metadata|meta)|.+_at|created|name|author"
    r"|source|lang|language|model|type|status|finish_reason|stop_reason|usage"
    r"|annotations|cache_control|signature|detail|mime_type"
)


def is_harmless(key: str, value: Any) -> bool:
    """Tell whether a key holds nothing, or only plain metadata."""
    if isinstance(value, str | list | dict) and not value:
        return True
    return bool(_METADATA.fullmatch(key))


def unread_keys(fields: Mapping[str, Any], what: str, read: Iterable[str] = ()) -> list[str]:
    """Make a note for each key that is neither among `read` nor harmless."""
    notes = []
    for key, value in fields.items():
        if key not in read and not is_harmless(key, value):
            notes.append(unread_note(key, what))
    return notes


def unread_note(key: str, what: str) -> str:
    return f"the key {key[:40]!r} of {what} is not read"


def pop_weight(fields: dict[str, Any], role: str, notes: list[str]) -> float:
    """Take a turn's weight out of `fields`, in any spelling. It is 1 for all but a reply."""
    counts: dict[str, bool] = {}  # whether the turn counts, according to each key
    weights: dict[str, float] = {}  # those other than 1
    for key in _WEIGHTS + _SWITCHES:
        if key not in fields:
            continue
        value = fields.pop(key)
        if isinstance(value, list | tuple | Mapping):
            notes.append(unread_note(key, "a message") + ": it must be one value for the turn")
            continue
        is_valid = isinstance(value, int | float) and value >= 0
        if role != "assistant":
            if not is_valid or _says_it_counts(key, value):
                notes.append(f"a {role} message has {key}={value!r:.40}, but only replies count")
            continue
        if key in _WEIGHTS:
            if not isinstance(value, int | float):
                raise BadRecord(f"its {key} must be a number, not {value!r:.40}")
            weight = checked_weight(value, f"its {key}")
            if weight != 1:
                weights[key] = weight
        elif not is_valid:
            raise BadRecord(f"its {key} must be 0 or 1, not {value!r:.40}")
        elif value not in (0, 1):
            notes.append(f"a reply has {key}={value}, which is read as 1, not as a weight")
        counts[key] = _says_it_counts(key, value)
    if len(set(counts.values())) > 1:
        raise BadRecord(f"its keys {' and '.join(counts)} disagree on whether it counts")
    if len(set(weights.values())) > 1:
        notes.append(f"a reply's {' and '.join(weights)} differ, so it has a weight of 1")
        return 1
    if not all(counts.values()):
        return 0
    return next(iter(weights.values()), 1)


def _says_it_counts(key: str, value: Any) -> bool:
    if key == "masked":
        return not value
    return bool(value)
