"""Work out the `data.columns` setting that would read a record whose keys make no shape.

Guesses come from the columns' names and from what they hold. Each is tried before it is offered.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any

from seqtool.config import Columns
from seqtool.data.cells import holds_ids, spells_messages
from seqtool.data.columns import (
    BOUND_KEYS,
    KNOWN_KEYS,
    MASK_KEYS,
    fold,
    lookup,
    misspelt,
    named_columns,
    opened,
    setting,
)
from seqtool.types import NotRead

# The words that give away a column's role, the surest first.
_WORDS = {
    "text": "text sentence content document body article passage story review code",
    "prompt": "prompt question query instruction problem input source src ctx context goal "
    "premise prefix user human document article",
    "completion": "completion response answer output target tgt solution reply continuation "
    "suffix summary highlight assistant generation generated",
    "completions": "completion choice ending option candidate response answer",
    "label": "label gold answer correct target",
    "chosen": "chosen preferred good accepted winner better positive pos",
    "rejected": "rejected non dispreferred bad loser worse negative neg",
    "messages": "message conversation dialog dialogue chat turn utterance",
    "input_ids": "token input id",
    "loss_mask": "mask",
}
# What each key can hold.
_KINDS = {
    "text": {"text"},
    "prompt": {"text", "messages", "ids"},
    **{key: {"text", "messages", "ids"} for key in ("completion", "chosen", "rejected")},
    "completions": {"texts"},
    "label": {"number"},
    "messages": {"messages", "texts"},
    "input_ids": {"ids", "ids as text"},
    "loss_mask": {"mask"},
}
# The keys of each shape, and the further keys that it takes if they are there.
_SHAPES = (
    (("chosen", "rejected"), ("prompt",)),
    (("completions", "prompt"), ("label",)),
    (("messages",), ()),
    (("completion", "prompt"), ()),
    (("input_ids",), ("loss_mask",)),
    (("text",), ()),
)
_METADATA = re.compile(r"(^|[\W_])(id|idx|uid|url|type|name|lang|language|length|count|score)$")
_OTHER_MASKS = re.compile(r"attention|attn|pad|special|prompt|tool|env")  # These mark no targets.
_SURE_PROMPT = re.compile(r"prompt|question|query|instruction|problem", re.IGNORECASE)
_MOST_COLUMNS = 100
_SHAPELESS = (
    " A record needs text, prompt with completion or completions, chosen with rejected, messages, "
    "or input_ids, and no data.columns setting would make one of this record."
)


def advice(
    fields: Mapping[str, Any], columns: Columns, would_read: Callable[[Columns], bool]
) -> str:
    """A sentence or two for the error message, with the setting that would read the record."""
    named = named_columns(columns)
    # A name that the record lacks is to be replaced. The others stand.
    kept = {key: name for key, name in named.items() if lookup(fields, name) is not None}
    cells = dict(islice(_cells(fields), _MOST_COLUMNS))
    for guess in _guesses(cells, kept):
        if {"prompt", "chosen"} <= guess.keys():
            prompt, chosen = (lookup(fields, guess[key]) for key in ("prompt", "chosen"))
            if isinstance(prompt, str) and isinstance(chosen, str) and chosen.startswith(prompt):
                del guess["prompt"]  # the sides have it already, as in minimal pairs
        # A standard name needs no setting, unless the record is not read without one.
        needed = {k: name for k, name in guess.items() if k in named or not _is_standard(k, name)}
        for changes in (needed, guess):
            if changes and would_read(replace(columns, **changes)):
                slips = (misspelt(fold(name), {key} - {name}) for key, name in changes.items())
                settings = " ".join(setting(key, changes[key]) for key in _WORDS if key in changes)
                slip = next(filter(None, slips), "")
                if "input_ids" in changes:
                    doubt = _doubt_about_ids(cells, {**kept, **guess})
                    if doubt:
                        return doubt
                # A record with half of a shape has most likely lost the other half, so the advice
                # says that it reads only that half.
                is_half = fold(changes.get("text")) in KNOWN_KEYS
                texts = sum(kind in ("text", "texts") for kind, _ in cells.values())
                is_half = is_half or ("text" in changes and texts > 1)
                what = f"{changes['text']!r} alone" if is_half else "it"
                if "loss_mask" in changes:  # Trainers disagree on what a mask's 1 means.
                    what += f", if a 1 in {changes['loss_mask']!r} marks a token to score"
                return f"{slip} To read {what}, set {settings}"
    return _SHAPELESS


def _doubt_about_ids(cells: dict[str, tuple[str, int]], guess: dict[str, str]) -> str:
    """The advice in place of a guess that could score a prompt or a completion alone, or ""."""
    name = guess["input_ids"]
    others = {other: cell for other, cell in cells.items() if other not in guess.values()}
    for other, (kind, _) in others.items():
        if kind in ("ids", "ids as text") and fold(other) not in (*BOUND_KEYS, *MASK_KEYS):
            return (
                f" Both {name!r} and {other!r} may hold token ids. Name a prompt's ids with "
                "data.columns.prompt and its completion's with data.columns.completion, or the "
                "ids of a whole sequence with data.columns.input_ids."
            )
    if _SURE_PROMPT.search(name) and "loss_mask" not in guess:
        return (
            f" If {name!r} has only a prompt's ids, name it with data.columns.prompt, and the ids "
            "that follow with data.columns.completion or, for several, data.columns.completions. "
            "If it has the whole sequence, name it with data.columns.input_ids."
        )
    prompt = next(filter(_SURE_PROMPT.search, _names_of_texts(others)), None)
    if prompt is not None and "loss_mask" not in guess:
        return (
            f" If {name!r} has only a completion's ids, it needs the ids of {prompt!r} beside it, "
            "as 'prompt_ids'. If it has the whole sequence, name it with data.columns.input_ids."
        )
    return ""


def _names_of_texts(cells: dict[str, tuple[str, int]]) -> list[str]:
    names = [name for name, (kind, _) in cells.items() if kind in ("text", "messages", "unknown")]
    return [name for name in names if not _METADATA.search(fold(name))]


def _is_standard(key: str, name: str) -> bool:
    return fold(name) == key or (key == "prompt" and fold(name) in ("instruction", "prompt_ids"))


def _cells(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, tuple[str, int]]]:
    """Each cell's dotted name, its kind and its size."""
    for key, cell in fields.items():
        name, value = f"{prefix}{key}", opened(cell)
        first = value[0] if isinstance(value, list) and value else None
        if any(isinstance(each, Mapping) and _is_message(each) for each in (value, first)):
            yield name, ("messages", len(value))
        elif isinstance(value, Mapping) and name.count(".") < 2:
            yield from _cells(value, f"{name}.")
        elif isinstance(first, Mapping):
            texts = (inner for inner, text in first.items() if isinstance(text, str))
            yield from ((f"{name}.{inner}", ("texts", len(first[inner]))) for inner in texts)
        elif kind := _kind(cell, value, first):
            sized = first if kind == "texts" else value
            yield name, (kind, len(sized) if isinstance(sized, str | list) else 0)


def _is_message(value: Mapping[str, Any]) -> bool:
    return spells_messages(str(dict.fromkeys(map(str, value))))


def _kind(cell: Any, value: Any, first: Any) -> str | None:
    if value is NotRead.CELL:
        return "unknown"
    if isinstance(value, int) or (isinstance(value, str) and value.strip().isdecimal()):
        return "number"
    if isinstance(value, str):
        return "text" if value.strip() else None
    if holds_ids(value):
        if all(entry in (0, 1) for entry in value):
            return "mask"
        return "ids as text" if isinstance(cell, str) else "ids"
    return "texts" if isinstance(first, str) else None


def _guesses(cells: dict[str, tuple[str, int]], kept: dict[str, str]) -> Iterator[dict[str, str]]:
    """Settings to add to those that are `kept`, the likeliest first."""
    cells = {name: cell for name, cell in cells.items() if name not in kept.values()}
    for required, further in _SHAPES:
        guess: dict[str, str] = {}
        for key in (key for key in (*required, *further) if key not in kept):
            free = {name: cell for name, cell in cells.items() if name not in guess.values()}
            if (name := _by_name(key, free)) is not None:
                guess[key] = name
        if all(key in guess or key in kept for key in required):
            yield guess
            yield {key: name for key, name in guess.items() if key in required}

    # No name gives it away, so go by what the cells hold: the largest first.
    by_size = sorted(cells, key=lambda name: (bool(_METADATA.search(fold(name))), -cells[name][1]))
    given = {*kept, *map(fold, cells)}
    halves = {"prompt": "completion", "instruction": "completion", "completion": "prompt"}
    halves |= {"completions": "prompt", "chosen": "rejected", "rejected": "chosen"}
    wanted = [(lacking, "text") for half, lacking in halves.items() if half in given]
    wanted = [("messages", "messages"), *wanted, ("input_ids", "ids"), ("input_ids", "ids as text")]
    for key, kind in (*wanted, ("text", "text"), ("text", "unknown")):
        names = (name for name in by_size if cells[name][0] == kind and key not in kept)
        for name in islice((n for n in names if key == "text" or fold(n) not in KNOWN_KEYS), 1):
            yield {key: name}


def _by_name(key: str, cells: dict[str, tuple[str, int]]) -> str | None:
    """The column of a fitting kind whose name suggests `key` most strongly."""
    ranked = [
        (rank, -size, name)
        for name, (kind, size) in cells.items()
        if (rank := _rank(key, name, kind)) is not None
    ]
    return min(ranked)[-1] if ranked else None


@lru_cache(maxsize=4096)  # a file may have a million such rows, and they share their names
def _rank(key: str, name: str, kind: str) -> int | None:
    """0 for the surest of `key`'s words in the name. None if the column cannot be `key`."""
    fits = kind in _KINDS[key] or (kind, key) == ("number", "completion")
    if kind == "unknown":  # only the name can tell a list from a text
        fits = key not in ("completions", "input_ids") or name.endswith("s")
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if not fits or _METADATA.search(fold(name)) or (key == "chosen" and "non" in words):
        return None
    if key == "loss_mask" and _OTHER_MASKS.search(fold(name)):
        return None
    if misspelt(fold(name), [key]):
        return 0
    ranks = enumerate(_WORDS[key].split())
    return next((rank for rank, word in ranks if word in words or f"{word}s" in words), None)
