"""Read the label by which unpaired preference files (KTO) mark a reply as one not to learn."""

from __future__ import annotations

from typing import Any

from seqtool.config import Columns
from seqtool.data.cells import optional
from seqtool.data.columns import KeyMap, fold, opened, setting
from seqtool.data.records import Record

VERDICT_KEYS = ("label", "kto_tag")
_FALSE, _TRUE = ("false", "undesirable"), ("true", "desirable")
_NO, _YES = ("0", "0.0", "-1", "-1.0", "no"), ("1", "1.0", "yes")


def has_reply(key_map: KeyMap) -> bool:
    """Whether there is one reply to judge. Beside a text or bare ids, a label is a class."""
    if key_map.form in ("input_ids", "tokens"):
        return not key_map.names.keys().isdisjoint(("loss_mask", "labels", "masks", "action_mask"))
    return key_map.form not in ("text", "group", "pair")


def flag_undesirable(
    record: Record, key_map: KeyMap, cells: dict[str, Any], columns: Columns
) -> None:
    if not has_reply(key_map) or record.shape == "group":
        return
    for key in VERDICT_KEYS:
        if (value := optional(cells, key)) is None:
            continue
        name, value = key_map.names[key], opened(value)
        word = fold(value)
        # A `label` of 0 may as well be a class, so it counts only where the user names the column.
        is_verdict = key != "label" or columns.label is not None
        if word in _FALSE or (is_verdict and word in _NO):
            record.flags["undesirable"] = f"{name!r} is {word}"
        elif word in _NO:
            record.flags["unread-column"] = (
                f"{name!r} is {word}, and the row is used. If that marks it as undesirable, "
                f"set {setting('label', name)}"
            )
        elif isinstance(value, list) or (is_verdict and word not in _TRUE + _YES):
            record.flags["unread-column"] = f"{name!r} is {word[:40]}, not true or false"
