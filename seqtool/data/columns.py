"""Find a record's columns by name, and its shape by its columns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from functools import lru_cache
from itertools import chain
from typing import Any

from seqtool.config import Columns
from seqtool.errors import BadRecord, did_you_mean

# Each way to spell a record, and the keys that it cannot do without.
_FORMS = {
    "text": ("text",),
    "completion": ("prompt", "completion"),
    "alpaca": ("instruction", "output"),
    "group": ("prompt", "completions"),
    "pair": ("chosen", "rejected"),
    "chat": ("messages",),
    "sharegpt": ("conversations",),
    "input_ids": ("input_ids",),
    "tokens": ("tokens", "masks"),
    "prompt_ids": ("prompt_ids", "completion_ids"),
}
_REQUIRED = tuple(dict.fromkeys(key for keys in _FORMS.values() for key in keys))
_OPTIONAL = (
    *("input", "history", "label", "system", "tools", "images"),
    *("loss_mask", "labels", "attention_mask", "prompt_mask"),
    *("action_mask", "action_log_probs"),
)
# LLaVA's, OpenAI's and TRL's names for these. Passing them over would change what is scored.
_SYNONYMS = {
    "images": ("image",),
    "tools": ("functions",),
    "loss_mask": ("completion_mask", "assistant_masks"),
}
KNOWN_KEYS = (*_REQUIRED, *_OPTIONAL, *chain(*_SYNONYMS.values()), "regions", "id")
_TOKEN_KEYS = ("input_ids", "tokens", "masks", "loss_mask", "labels", "attention_mask")
# Beside `chosen` and `rejected`, these most likely hold a prompt that would be left out.
_PROMPT_LIKE = ("question", "query", "input", "context")
_PAIR_PROMPTS = {"prompt", "messages", "conversations", "instruction"}
_MOST_KEYS_SHOWN = 12


def lookup(fields: Mapping[str, Any], name: str) -> Any | None:
    """The value of a column, whatever its letter case. An exact match comes first."""
    if (value := fields.get(name)) is not None:
        return value
    folded = _fold(name)
    return next((v for key, v in fields.items() if v is not None and _fold(key) == folded), None)


def token_cells(side: Mapping[str, Any]) -> dict[str, Any]:
    """The ids and masks that a pair's side holds, by standard key."""
    keys = tuple(key for key, value in side.items() if value is not None)
    names = ((key, _find(key, keys) or _synonym(key, keys)) for key in _TOKEN_KEYS)
    return {key: side[name] for key, name in names if name}


def named_columns(columns: Columns) -> dict[str, str]:
    """The names that the user gave, but for `id`, which changes no token."""
    return {key: name for key, name in asdict(columns).items() if name and key != "id"}


class ColumnMap:
    """Renames a row's columns to the standard keys, and tells which form they make."""

    def __init__(self, columns: Columns) -> None:
        self._named = tuple(named_columns(columns).items())

    def read(self, fields: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """The form's name, and the cells by standard key. A null cell counts as absent."""
        filled = tuple([key for key, value in fields.items() if value is not None])
        form, names = _resolve(self._named, tuple(fields), filled)
        return form, {key: fields[name] for key, name in names}


def _fold(key: Any) -> str:
    return str(key).strip().casefold()


@lru_cache(maxsize=256)  # the rows of a file have few different sets of keys
def _resolve(
    named: tuple[tuple[str, str], ...], keys: tuple[str, ...], filled: tuple[str, ...]
) -> tuple[str, tuple[tuple[str, str], ...]]:
    mapped = dict(named)
    names: dict[str, str] = {}
    for key, name in named:
        if (found := _find(name, filled)) is not None:
            names[key] = found
        elif _find(name, keys) is None:
            hint = did_you_mean(name, map(str, keys))
            # A row may lack these; a near miss, though, is a typing mistake.
            if hint or key not in ("label", "system", "tools", "images"):
                raise BadRecord(
                    f"data.columns.{key} names {name!r}, but the record has {_listed(keys)}.{hint}"
                )
    free = tuple(key for key in filled if key not in names.values())
    for key in (*_REQUIRED, *_OPTIONAL):
        if key not in mapped and (found := _find(key, free) or _synonym(key, free)) is not None:
            names[key] = found

    if "completion" in mapped and "completion" in names and "prompt" not in mapped:
        # The named completion may be one whose prompt has another key.
        for own, prompt in (("output", "instruction"), ("completion_ids", "prompt_ids")):
            if prompt in names and ("prompt" not in names or _fold(names["completion"]) == own):
                names[own], mapped[own] = names.pop("completion"), mapped.pop("completion")
                break

    forms = _forms(names, mapped)
    if not forms:
        raise BadRecord(_no_shape(names, mapped, keys, filled))
    if len(forms) > 1:
        raise BadRecord(_ambiguous(forms, names))
    if forms == ["pair"] and "chosen" not in mapped and not _PAIR_PROMPTS & names.keys():
        for key in _PROMPT_LIKE:
            if (found := _find(key, free)) is not None:
                raise BadRecord(
                    f"the pair has no 'prompt', but it has {found!r}. If that is the prompt, set "
                    f"data.columns.prompt={found}; if not, data.columns.chosen={names['chosen']}."
                )
    return forms[0], tuple(names.items())


def _find(name: str, keys: tuple[str, ...]) -> str | None:
    if name in keys:
        return name
    matches = [key for key in keys if _fold(key) == _fold(name)]
    if len(matches) > 1:
        raise BadRecord(f"the keys {_listed(tuple(matches))} could each be {name!r}. Rename one.")
    return matches[0] if matches else None


def _synonym(key: str, keys: tuple[str, ...]) -> str | None:
    found = tuple(filter(None, (_find(name, keys) for name in _SYNONYMS.get(key, ()))))
    if len(found) > 1:
        raise BadRecord(f"{_listed(found)} could each be {key!r}. Choose with data.columns.{key}.")
    return found[0] if found else None


def _forms(names: dict[str, str], mapped: dict[str, str]) -> list[str]:
    forms = [form for form, keys in _FORMS.items() if all(key in names for key in keys)]
    if not forms and "tokens" in names:
        return ["tokens"]  # alone, the name is too common to count against another shape
    # Naming a column chooses its shape. A prompt belongs to several, so it chooses none.
    if choosing := mapped.keys() & set(_REQUIRED) - {"prompt"}:
        if choosing == {"messages"} and "pair" in forms and "prompt" not in names:
            return ["pair"]
        forms = [form for form in forms if choosing & set(_FORMS[form])]
    elif "prompt" in mapped:
        forms = [form for form in forms if form in ("completion", "group", "pair")]
    if "pair" in forms and ("prompt" not in names or "messages" in mapped):
        forms = [form for form in forms if form not in ("chat", "sharegpt")]  # they are its prompt
    return forms


def _ambiguous(forms: list[str], names: dict[str, str]) -> str:
    readings = [" with ".join(repr(names[key]) for key in _FORMS[form]) for form in forms]
    settings = {
        "alpaca": "completion={output}",
        "completion": "completion={completion}",
        "group": "completions={completions}",
        "sharegpt": "messages={conversations}",
        "tokens": "input_ids={tokens} data.columns.loss_mask={masks}",
        "prompt_ids": "completion={completion_ids}",
    }
    fixes = [
        "data.columns." + settings.get(form, "{0}={{{0}}}".format(_FORMS[form][0])).format(**names)
        for form in forms
    ]
    return (
        f"the record's shape is ambiguous: it has {', and also '.join(readings)}. "
        f"Choose with {' or '.join(fixes)}."
    )


def _no_shape(
    names: dict[str, str], mapped: dict[str, str], keys: tuple[str, ...], filled: tuple[str, ...]
) -> str:
    unused = [str(key) for key in filled if key not in names.values()]
    wanted = (mapped.get(key, key) for key in _REQUIRED if key not in names)
    if nulls := tuple(name for name in wanted if _find(name, keys) and not _find(name, filled)):
        return f"the record has no known shape, as it has null under {_listed(nulls)}."
    if _find("regions", filled):
        return "the record has 'regions', which only `collate-check collator=regions` reads."
    for needed in _FORMS.values():
        have = [key for key in needed if key in names]
        if have and (lacks := next((key for key in needed if key not in names), None)):
            fix = f" Name it with data.columns.{lacks}=<key>." if hasattr(Columns, lacks) else ""
            return (
                f"the record has {names[have[0]]!r} but no {lacks!r}; it has {_listed(keys)}."
                f"{did_you_mean(lacks, unused)}{fix}"
            )
    hint = next(filter(None, (did_you_mean(_fold(key), _REQUIRED) for key in unused[:100])), "")
    return (
        f"no known shape has {_listed(keys)}.{hint} A record needs text, prompt with completion "
        "or completions, chosen with rejected, messages, or input_ids. Map other names with "
        "data.columns, such as data.columns.text=<key>."
    )


def _listed(keys: tuple[str, ...]) -> str:
    shown = ", ".join(repr(str(key)[:40]) for key in keys[:_MOST_KEYS_SHOWN])
    more = len(keys) - _MOST_KEYS_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown or "no keys"
