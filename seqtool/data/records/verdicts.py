"""Read the label by which unpaired preference files (KTO) mark a reply as one not to learn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from seqtool.config import Columns
from seqtool.data.cells import optional
from seqtool.data.columns import DROP_SWITCH, GRADE, KEEP_SWITCH, KeyMap, fold, opened, setting
from seqtool.data.records import Record

VERDICT_KEYS = ("label", "kto_tag")
_FALSE = ("false", "undesirable")
_TRUE = ("true", "desirable")
# These may be verdicts too, but a column of classes has them as well.
_NO = ("0", "0.0", "-1", "-1.0", "no")
_YES = ("1", "1.0", "yes")


def has_reply(key_map: KeyMap) -> bool:
    """Tell whether there is one reply to judge. Beside a text or bare ids, a label is a class."""
    if key_map.form in ("input_ids", "tokens"):
        return not key_map.names.keys().isdisjoint(("loss_mask", "labels", "masks", "action_mask"))
    return key_map.form not in ("text", "group", "pair")


def flag_undesirable(
    record: Record,
    key_map: KeyMap,
    cells: dict[str, Any],
    columns: Columns,
    also_read: Sequence[str],
) -> None:
    """Flag a record whose label says not to learn its reply, or might say so.

    A label that the objective reads itself, as one of `also_read`, leaves no row out.
    """
    if not has_reply(key_map) or record.shape == "group":
        return
    for key in VERDICT_KEYS:
        cell = optional(cells, key)
        if cell is None:
            continue
        name = key_map.names[key]
        value = opened(cell)
        if fold(name) in map(fold, also_read):
            continue
        word = fold(value)
        # A `label` of 0 may as well be a class, so it counts only where the user names the column.
        is_verdict = key != "label" or columns.label is not None
        if word in _FALSE or (is_verdict and word in _NO):
            record.flags["undesirable"] = f"{name!r} is {word}"
        elif word in _NO and not has_rewards(also_read):
            record.flags["unread-column"] = (
                f"{name!r} is {word}. If that marks the row as undesirable, set "
                f"{setting('label', name)}; if not, data.columns.label=none"
            )
        elif isinstance(value, list) or (is_verdict and word not in _TRUE + _YES):
            has_verdicts = isinstance(value, list) and all(entry in (0, 1) for entry in value)
            if is_verdict or has_verdicts:
                rule = "unread-column"
            else:
                rule = "extra-column"
            record.flags[rule] = f"{name!r} is {word[:40]}, not true or false"


def has_rewards(also_read: Sequence[str]) -> bool:
    """Tell whether the objective learns from rollouts, where the rewards are the verdicts."""
    return "action_log_probs" in map(fold, also_read)


def flag_unread_verdicts(
    record: Record, fields: Mapping[str, Any], unread: tuple[str, ...], also_read: Sequence[str]
) -> None:
    """Flag an unread column, such as `correct: false`, that speaks against learning the reply."""
    for name in _verdict_names(unread):
        key = fold(name)
        word = fold(fields[name])
        if GRADE.fullmatch(key) and has_rewards(also_read):
            continue
        if DROP_SWITCH.fullmatch(key):
            if word in _TRUE + _YES:
                record.flags.setdefault("unread-column", f"{name!r} is {word}, and is not read")
        elif word in _FALSE + _NO:
            record.flags.setdefault(
                "unread-column",
                f"{name!r} is {word}, and is not read. To leave such rows out, set "
                + setting("label", name),
            )


@lru_cache(maxsize=256)
def _verdict_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """Pick the columns whose names suggest that they judge a reply, or say whether to use it."""
    verdicts: list[str] = []
    for name in names:
        key = fold(name)
        if GRADE.fullmatch(key) or KEEP_SWITCH.fullmatch(key) or DROP_SWITCH.fullmatch(key):
            verdicts.append(name)
    return tuple(verdicts)
