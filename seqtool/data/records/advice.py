"""Work out the `data.columns` setting that would read a record whose keys make no shape.

Guesses come from the columns' names and from what they hold. Each is tried before it is offered.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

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
    "completion": {"text", "messages", "ids"},
    "chosen": {"text", "messages", "ids"},
    "rejected": {"text", "messages", "ids"},
    "completions": {"texts"},
    "label": {"number"},
    "messages": {"messages", "texts"},
    "input_ids": {"ids", "ids as text"},
    "loss_mask": {"mask"},
}
# The keys of each shape, and the further keys that it takes if they are there.
_SHAPES: tuple[tuple[tuple[str, ...], tuple[str, ...]], ...] = (
    (("chosen", "rejected"), ("prompt",)),
    (("completions", "prompt"), ("label",)),
    (("messages",), ()),
    (("completion", "prompt"), ()),
    (("input_ids",), ("loss_mask",)),
    (("text",), ()),
)
# For each half of a shape, the key of the other half.
_OTHER_HALF = {
    "prompt": "completion",
    "instruction": "completion",
    "completion": "prompt",
    "completions": "prompt",
    "chosen": "rejected",
    "rejected": "chosen",
}
_METADATA = re.compile(r"(^|[\W_])(id|idx|uid|url|type|name|lang|language|length|count|score)$")
_OTHER_MASKS = re.compile(r"attention|attn|pad|special|prompt|tool|env")  # These mark no targets.
_SURE_PROMPT = re.compile(r"prompt|question|query|instruction|problem", re.IGNORECASE)
_MOST_COLUMNS = 100
_SHAPELESS = (
    " A record needs text, prompt with completion or completions, chosen with rejected, messages, "
    "or input_ids, and no data.columns setting would make one of this record."
)


class _Cell(NamedTuple):
    """What a cell holds, as far as the guesses care."""

    kind: str
    size: int


def advice(
    fields: Mapping[str, Any], columns: Columns, would_read: Callable[[Columns], bool]
) -> str:
    """Return a sentence or two for the error message, with a setting that reads the record."""
    named = named_columns(columns)
    # A name that the record lacks is to be replaced. The others stand.
    kept = {key: name for key, name in named.items() if lookup(fields, name) is not None}
    cells = dict(islice(_cells(fields), _MOST_COLUMNS))
    for guess in _guesses(cells, kept):
        if _chosen_repeats_prompt(fields, guess):
            del guess["prompt"]  # The sides have it already, as in minimal pairs.
        # A standard name needs no setting, unless the record is not read without one.
        needed = {}
        for key, name in guess.items():
            if key in named or not _is_standard(key, name):
                needed[key] = name
        for changes in (needed, guess):
            if not changes or not would_read(replace(columns, **changes)):
                continue
            if "input_ids" in changes:
                doubt = _doubt_about_ids(cells, {**kept, **guess})
                if doubt:
                    return doubt
            return _recommendation(changes, cells)
    return _SHAPELESS


def _chosen_repeats_prompt(fields: Mapping[str, Any], guess: dict[str, str]) -> bool:
    if "prompt" not in guess or "chosen" not in guess:
        return False
    prompt = lookup(fields, guess["prompt"])
    chosen = lookup(fields, guess["chosen"])
    return isinstance(prompt, str) and isinstance(chosen, str) and chosen.startswith(prompt)


def _recommendation(changes: dict[str, str], cells: dict[str, _Cell]) -> str:
    """Put settings that are known to read the record into words."""
    spelling_hint = ""
    for key, name in changes.items():
        spelling_hint = misspelt(fold(name), {key} - {name})
        if spelling_hint:
            break

    what = "it"
    if "text" in changes:
        # A record with half of a shape has most likely lost the other half, so the advice says
        # that it reads only that half.
        num_texts = sum(cell.kind in ("text", "texts") for cell in cells.values())
        if fold(changes["text"]) in KNOWN_KEYS or num_texts > 1:
            what = f"{changes['text']!r} alone"
    if "loss_mask" in changes:  # Trainers disagree on what a mask's 1 means.
        what += f", if a 1 in {changes['loss_mask']!r} marks a token to score"

    settings = " ".join(setting(key, changes[key]) for key in _WORDS if key in changes)
    return f"{spelling_hint} To read {what}, set {settings}"


def _doubt_about_ids(cells: dict[str, _Cell], guess: dict[str, str]) -> str:
    """Return the advice for a guess that could score a prompt or a completion alone, or ""."""
    name = guess["input_ids"]
    others = {other: cell for other, cell in cells.items() if other not in guess.values()}
    for other, cell in others.items():
        if cell.kind in ("ids", "ids as text") and fold(other) not in BOUND_KEYS + MASK_KEYS:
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
    prompt = _prompt_column(others)
    if prompt is not None and "loss_mask" not in guess:
        return (
            f" If {name!r} has only a completion's ids, it needs the ids of {prompt!r} beside it, "
            "as 'prompt_ids'. If it has the whole sequence, name it with data.columns.input_ids."
        )
    return ""


def _prompt_column(cells: dict[str, _Cell]) -> str | None:
    """Return the first column whose name and content make it a prompt, if there is one."""
    for name, cell in cells.items():
        may_be_text = cell.kind in ("text", "messages", "unknown")
        if may_be_text and _SURE_PROMPT.search(name) and not _is_metadata(name):
            return name
    return None


def _is_metadata(name: str) -> bool:
    return bool(_METADATA.search(fold(name)))


def _is_standard(key: str, name: str) -> bool:
    return fold(name) == key or (key == "prompt" and fold(name) in ("instruction", "prompt_ids"))


def _cells(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, _Cell]]:
    """Yield each cell that could be read, under its dotted name."""
    for key, cell in fields.items():
        name = f"{prefix}{key}"
        value = opened(cell)
        first = value[0] if isinstance(value, list) and value else None
        if _is_message(value) or _is_message(first):
            yield name, _Cell("messages", len(value))
        elif isinstance(value, Mapping) and name.count(".") < 2:
            yield from _cells(value, f"{name}.")
        elif isinstance(first, Mapping):
            for inner_key, text in first.items():
                if isinstance(text, str):
                    yield f"{name}.{inner_key}", _Cell("texts", len(text))
        else:
            kind = _kind(cell, value, first)
            if kind is not None:
                sized = first if kind == "texts" else value
                size = len(sized) if isinstance(sized, str | list) else 0
                yield name, _Cell(kind, size)


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    # The values are dropped, so that the text inside them cannot pass for a message's keys.
    keys_only = dict.fromkeys(map(str, value))
    return spells_messages(str(keys_only))


def _kind(cell: Any, value: Any, first: Any) -> str | None:
    """Name what a cell holds. `value` is the opened cell, and `first` a list's first entry."""
    if value is NotRead.CELL:
        return "unknown"
    if isinstance(value, int) or (isinstance(value, str) and value.strip().isdecimal()):
        return "number"
    if isinstance(value, str):
        if value.strip():
            return "text"
        return None
    if holds_ids(value):
        if all(entry in (0, 1) for entry in value):
            return "mask"
        if isinstance(cell, str):
            return "ids as text"
        return "ids"
    if isinstance(first, str):
        return "texts"
    return None


def _guesses(cells: dict[str, _Cell], kept: dict[str, str]) -> Iterator[dict[str, str]]:
    """Yield settings to add to those that are `kept`, the likeliest first."""
    cells = {name: cell for name, cell in cells.items() if name not in kept.values()}
    yield from _guesses_by_name(cells, kept)
    yield from _guesses_by_content(cells, kept)


def _guesses_by_name(cells: dict[str, _Cell], kept: dict[str, str]) -> Iterator[dict[str, str]]:
    """Yield each shape that the columns' names suggest: with its further keys, then without."""
    for required, further in _SHAPES:
        guess: dict[str, str] = {}
        for key in required + further:
            if key in kept:
                continue
            free = {name: cell for name, cell in cells.items() if name not in guess.values()}
            column = _best_column(key, free)
            if column is not None:
                guess[key] = column
        if all(key in guess or key in kept for key in required):
            yield guess
            yield {key: name for key, name in guess.items() if key in required}


def _guesses_by_content(cells: dict[str, _Cell], kept: dict[str, str]) -> Iterator[dict[str, str]]:
    """Yield, for each key that could make a shape, the largest column of the kind that it takes."""
    by_size = sorted(cells, key=lambda name: (_is_metadata(name), -cells[name].size))
    present = set(kept) | {fold(name) for name in cells}

    wanted = [("messages", "messages")]
    for half, other_half in _OTHER_HALF.items():
        if half in present:
            wanted.append((other_half, "text"))
    wanted += [("input_ids", "ids"), ("input_ids", "ids as text")]
    wanted += [("text", "text"), ("text", "unknown")]

    for key, kind in wanted:
        if key in kept:
            continue
        for name in by_size:
            if cells[name].kind == kind and (key == "text" or fold(name) not in KNOWN_KEYS):
                yield {key: name}
                break


def _best_column(key: str, cells: dict[str, _Cell]) -> str | None:
    """Return the column of a fitting kind whose name suggests `key` most strongly."""
    ranked: list[tuple[int, int, str]] = []
    for name, cell in cells.items():
        rank = _rank(key, name, cell.kind)
        if rank is not None:
            ranked.append((rank, -cell.size, name))
    if not ranked:
        return None
    _, _, best = min(ranked)
    return best


@lru_cache(maxsize=4096)  # A file may have a million such rows, and they share their names.
def _rank(key: str, name: str, kind: str) -> int | None:
    """Rank a column as `key`, from 0 for the surest word. None means that it cannot be `key`."""
    if kind == "unknown":  # Only the name can tell a list from a text.
        fits = key not in ("completions", "input_ids") or name.endswith("s")
    else:
        fits = kind in _KINDS[key] or (kind == "number" and key == "completion")
    camel_case_split = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    words = re.findall(r"[a-z]+", camel_case_split.lower())
    if not fits or _is_metadata(name) or (key == "chosen" and "non" in words):
        return None
    if key == "loss_mask" and _OTHER_MASKS.search(fold(name)):
        return None
    if misspelt(fold(name), [key]):
        return 0
    for rank, word in enumerate(_WORDS[key].split()):
        if word in words or f"{word}s" in words:
            return rank
    return None
