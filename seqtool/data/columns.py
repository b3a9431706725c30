"""Find a record's columns by name, and its shape by its columns."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from functools import lru_cache
from itertools import chain
from typing import Any

from seqtool.config import Columns
from seqtool.errors import BadRecord, did_you_mean

# Each way to spell a record, and the keys that it cannot do without.
FORMS = {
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
REQUIRED = tuple(dict.fromkeys(key for keys in FORMS.values() for key in keys))
# The ways to say where the documents of a packed row begin, besides `position_ids`.
LENGTH_KEYS = ("seq_lengths", "seq_lens", "seqlens", "doc_lens")
OFFSET_KEYS = ("cu_seqlens", "cu_seq_lens", "cu_seq_lens_q", "cu_seq_lens_k", "cu_doc_lens")
SEGMENT_KEYS = ("segment_ids", "sequence_ids", "document_ids", "doc_ids", "seq_idx")
BOUND_KEYS = ("position_ids", *LENGTH_KEYS, *OFFSET_KEYS, *SEGMENT_KEYS)
MASK_KEYS = ("masks", "loss_mask", "labels", "attention_mask")
# TRL's masks, which are 0 on what a tool or an environment wrote. They narrow any other mask.
TOOL_MASK_KEYS = ("tool_mask", "env_mask")
# Beside a prompt's ids, the first of these that a row has is read.
SAMPLER_KEYS = (
    *("action_log_probs", "sampling_per_token_logps", "old_per_token_logps"),
    *("rollout_log_probs", "logprobs"),
)
_OPTIONAL = (
    *("input", "context", "history", "label", "kto_tag"),
    *("system", "tools", "images", "chat_template_kwargs"),
    *("loss_mask", "labels", "attention_mask", "prompt_mask", "action_mask"),
    *TOOL_MASK_KEYS,
    *SAMPLER_KEYS,
    *BOUND_KEYS,
)
# Other trainers' names for these. Passing them over would change what is scored. A bare `mask`
# is not among them, since some trainers mark with it what is scored, and others what is not.
_SYNONYMS = {
    "images": ("image",),
    "tools": ("functions",),
    "kto_tag": ("desirable",),
    "action_mask": ("response_mask",),
    "loss_mask": (
        *("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask"),
        *("loss_masks", "label_mask", "labels_mask", "target_mask", "train_mask"),
    ),
}
# Dolly's, OpenAI's and vLLM's names. They count only in a record that has no shape without them.
_FALLBACKS = {
    "output": "response",
    "chosen": "preferred_output",
    "rejected": "non_preferred_output",
    "prompt_ids": "prompt_token_ids",
    "completion_ids": "token_ids",
}
# Every top-level key that can be read without being named in `data.columns`.
KNOWN_KEYS = (
    *(*REQUIRED, *_OPTIONAL, *chain(*_SYNONYMS.values()), *_FALLBACKS.values()),
    *("regions", "id"),
)
_TOKEN_KEYS = ("input_ids", "tokens", *MASK_KEYS, *TOOL_MASK_KEYS, *BOUND_KEYS)
# A row may lack these even where `data.columns` names them.
MAY_BE_ABSENT = ("label", "system", "tools", "images")
# Names of columns by which other trainers switch a row off, weigh it, or mark where its prompt
# ends. A name such as `in_gsm8k_train` only says where else the row occurs.
ROW_SWITCH = re.compile(r"(?!in_\w+_train)(\w+_)?(train|weight|mask)|train_\w+|trainable")
PROMPT_LENGTH = re.compile(r"(prompt|prefix|context|source)_(len|length)|\w+_start(_idx|_index)?")
# Names of columns that judge a reply, or say whether to use its row.
GRADE = re.compile(r"(is_)?(correct|passed|success|accepted|approved|good|safe)")
KEEP_SWITCH = re.compile(r"(is_)?(keep|valid|include)")
DROP_SWITCH = re.compile(r"(is_)?(skip|drop|exclude|masked)")
# Beside `chosen` and `rejected`, these most likely hold a prompt that would be left out.
PROMPT_LIKE = ("question", "query", "input", "context")
PAIR_PROMPTS = ("prompt", "messages", "conversations", "instruction")  # the first one found is read
_REQUEST = "input.messages"  # where OpenAI's preference files have the prompt
_MOST_KEYS_SHOWN = 12


class NoShape(BadRecord):
    """The record's keys make no shape, or several, whatever its cells hold."""


class MissingColumn(NoShape):
    """A required key is missing, and another of the record's columns may hold it."""


@dataclass(frozen=True, slots=True, eq=False)
class KeyMap:
    """How all the rows with one set of keys are read."""

    form: str
    names: dict[str, str]  # a standard key -> the row's name for it
    keys: tuple[str, ...]  # the row's keys that are not null, with an opened object's in its place


def lookup(fields: Mapping[str, Any], name: str) -> Any | None:
    """The value of a column, whatever its letter case. An exact match comes first.

    Dots reach inside a cell: `choices.text` is an object's key, or that key of each object in a
    list, and `answers.0` is a list's first entry.
    """
    if (value := fields.get(name)) is not None:
        return value
    if not _may_hold(tuple(fields), name):
        return None
    folded = fold(name)
    value = next((v for key, v in fields.items() if v is not None and fold(key) == folded), None)
    if value is None and "." in name:
        for key, cell in fields.items():
            inside = folded.startswith(f"{fold(key)}.")
            if inside and (value := _inside(cell, _after(name, key))) is not None:
                break
    return value


@lru_cache(maxsize=256)  # each row is asked for an id, and most have none
def _may_hold(keys: tuple[str, ...], name: str) -> bool:
    return "." in name or fold(name) in map(fold, keys)


def _after(name: str, key: Any) -> str:
    return name.split(".", str(key).count(".") + 1)[-1]


def _inside(cell: Any, name: str) -> Any | None:
    cell = opened(cell)
    if isinstance(cell, Mapping):
        return lookup(cell, name)
    if not isinstance(cell, list | tuple):
        return None
    index, _, rest = name.partition(".")
    if index.isdecimal():
        entry = cell[int(index)] if int(index) < len(cell) else None
        return _inside(entry, rest) if rest else entry
    values = [lookup(entry, name) if isinstance(entry, Mapping) else None for entry in cell]
    return values if any(value is not None for value in values) else None


def opened(cell: Any) -> Any:
    """The list or object that a cell holds as JSON text or as an array; else the cell itself."""
    if isinstance(cell, str) and cell.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell.tolist() if hasattr(cell, "tolist") else cell


def setting(key: str, name: str) -> str:
    """`data.columns.key=name`, quoted where a shell or Hydra would misread the name."""
    is_plain = name.isascii() and name.replace(".", "_").replace("-", "_").isidentifier()
    if is_plain and name.lower() not in ("null", "true", "false", "inf", "nan"):
        return f"data.columns.{key}={name}"
    return shlex.quote(f"data.columns.{key}={json.dumps(name, ensure_ascii=False)}")


def misspelt(word: str, known: Iterable[str]) -> str:
    """As `did_you_mean`, but only for near misses, since unrelated columns often look alike."""
    return did_you_mean(word, get_close_matches(word, list(known), n=1, cutoff=0.8))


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
        # A weight has no say in the shape, and only training looks for it.
        self._named = tuple(each for each in named_columns(columns).items() if each[0] != "weight")
        self._nested = tuple(name for _, name in self._named if "." in name)

    def read(self, fields: Mapping[str, Any]) -> tuple[KeyMap, dict[str, Any], Mapping[str, Any]]:
        """The map, the cells by standard key, and the fields by the map's names.

        A null cell counts as absent.
        """
        flat = self._flattened(fields) if self._nested or "input" in fields else fields
        filled = tuple([key for key, value in flat.items() if value is not None])
        key_map = _resolve(self._named, tuple(flat), filled)
        return key_map, {key: flat[name] for key, name in key_map.names.items()}, flat

    def _flattened(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """The fields, and under dotted names the nested cells in use and those beside them."""
        nested = self._nested
        if isinstance(request := opened(fields.get("input")), dict) and "messages" in request:
            nested = (*nested, _REQUEST)
        if not nested:
            return fields
        flat = dict(fields)
        for name in (name for name in nested if name not in fields):
            parent = name.rpartition(".")[0]
            if isinstance(around := opened(lookup(fields, parent)), Mapping):
                flat |= {f"{parent}.{key}": value for key, value in around.items()}
            elif (value := lookup(fields, name)) is not None:
                flat[name] = value
                if _is_lists_of_ids(value):  # Masks and log-probs may stand beside them.
                    for key in _keys_of_first(around):
                        flat.setdefault(f"{parent}.{key}", lookup(fields, f"{parent}.{key}"))
        return flat


def _is_lists_of_ids(value: Any) -> bool:
    match value:
        case [[int(), *_], *_]:
            return True
    return False


def _keys_of_first(objects: Any) -> list[str]:
    """The keys of the first entry, if `objects` is a list of objects."""
    match objects:
        case [Mapping() as first, *_]:
            return list(first)
    return []


def fold(key: Any) -> str:
    return str(key).strip().casefold()


@lru_cache(maxsize=256)  # the rows of a file have few different sets of keys
def _resolve(
    named: tuple[tuple[str, str], ...], keys: tuple[str, ...], filled: tuple[str, ...]
) -> KeyMap:
    mapped = dict(named)
    names = _named_cells(mapped, keys, filled)
    free = _free(names, filled)
    for key in (*REQUIRED, *_OPTIONAL):
        if key not in mapped and (found := _find(key, free) or _synonym(key, free)) is not None:
            names[key] = found

    if "completion" in mapped and "completion" in names and "prompt" not in mapped:
        # The named completion may be one whose prompt has another key.
        for own, prompt in (("output", "instruction"), ("completion_ids", "prompt_ids")):
            if prompt in names and ("prompt" not in names or fold(names["completion"]) == own):
                names[own], mapped[own] = names.pop("completion"), mapped.pop("completion")
                break

    if not (forms := _forms(names, mapped)):
        others = {key: _find(name, free) for key, name in _FALLBACKS.items() if key not in mapped}
        wider = {key: name for key, name in others.items() if name} | names
        if not (forms := _forms(wider, mapped)):
            raise _no_shape(names, mapped, keys, filled)
        names = wider
    if len(forms) > 1:
        raise NoShape(_ambiguous(forms, names))
    if forms == ["pair"] and not names.keys() & PAIR_PROMPTS:
        if _REQUEST in free:
            names["prompt"] = _REQUEST
            names.pop("input", None)
        elif "chosen" not in mapped:
            for found in filter(None, (_find(key, free) for key in PROMPT_LIKE)):
                raise NoShape(
                    f"the pair has no 'prompt', but it has {found!r}. If that is the prompt, set "
                    f"{setting('prompt', found)}; if not, {setting('chosen', names['chosen'])}."
                )
    if _REQUEST in names.values() and "input.tools" in free and "tools" not in mapped:
        names.setdefault("tools", "input.tools")
    return KeyMap(forms[0], names, (*dict.fromkeys(names.values()), *_free(names, filled)))


def _named_cells(
    mapped: dict[str, str], keys: tuple[str, ...], filled: tuple[str, ...]
) -> dict[str, str]:
    names = {}
    for key, name in mapped.items():
        if (found := _find(name, filled)) is not None:
            is_request = found == "input" and key in ("prompt", "messages") and _REQUEST in filled
            names[key] = _REQUEST if is_request else found
        elif _find(name, keys) is None:
            cause = f"data.columns.{key} names {name!r}, but the record has {_listed(keys)}."
            hint = misspelt(name, map(str, keys))
            if key not in MAY_BE_ABSENT:
                raise NoShape(cause + hint) if hint else MissingColumn(cause)
            # A row may lack these; a near miss, though, is a typing mistake.
            if name != "none" and did_you_mean(name, map(str, keys)):
                raise NoShape(cause + hint)
    return names


def _free(names: dict[str, str], filled: tuple[str, ...]) -> tuple[str, ...]:
    """The row's keys that are not in use, and do not contain a nested key that is."""
    taken = set(names.values())
    inner = [fold(name) for name in taken if "." in name]
    return tuple(
        key
        for key in filled
        if key not in taken and not any(name.startswith(f"{fold(key)}.") for name in inner)
    )


def _find(name: str, keys: tuple[str, ...]) -> str | None:
    if name in keys:
        return name
    matches = [key for key in keys if fold(key) == fold(name)]
    if len(matches) > 1:
        raise NoShape(f"the keys {_listed(tuple(matches))} could each be {name!r}. Rename one.")
    return matches[0] if matches else None


def _synonym(key: str, keys: tuple[str, ...]) -> str | None:
    found = tuple(filter(None, (_find(name, keys) for name in _SYNONYMS.get(key, ()))))
    if len(found) > 1:
        fixes = " or ".join(setting(key, name) for name in found)
        raise NoShape(f"{_listed(found)} could each be {key!r}. Choose with {fixes}.")
    return found[0] if found else None


def _forms(names: dict[str, str], mapped: dict[str, str]) -> list[str]:
    forms = [form for form, keys in FORMS.items() if all(key in names for key in keys)]
    if not forms and "tokens" in names:
        return ["tokens"]  # alone, the name is too common to count against another shape
    # Naming a column chooses its shape. A prompt belongs to several, so it chooses none.
    if choosing := mapped.keys() & set(REQUIRED) - {"prompt"}:
        if choosing == {"messages"} and "pair" in forms and "prompt" not in names:
            return ["pair"]
        forms = [form for form in forms if choosing & set(FORMS[form])]
    elif "prompt" in mapped:
        forms = [form for form in forms if form in ("completion", "group", "pair")]
    if "pair" in forms and ("prompt" not in names or "messages" in mapped):
        forms = [form for form in forms if form not in ("chat", "sharegpt")]  # they are its prompt
    return forms


def _ambiguous(forms: list[str], names: dict[str, str]) -> str:
    readings = [" with ".join(repr(names[key]) for key in FORMS[form]) for form in forms]
    # For each form, the settings that choose it, and the key whose column each of them names.
    settings = {
        "alpaca": {"completion": "output"},
        "completion": {"completion": "completion"},
        "group": {"completions": "completions"},
        "sharegpt": {"messages": "conversations"},
        "tokens": {"input_ids": "tokens", "loss_mask": "masks"},
        "prompt_ids": {"completion": "completion_ids"},
    }
    choices = (settings.get(form, {FORMS[form][0]: FORMS[form][0]}) for form in forms)
    fixes = [" ".join(setting(key, names[own]) for key, own in each.items()) for each in choices]
    return (
        f"the record's shape is ambiguous: it has {', and also '.join(readings)}. "
        f"Choose with {' or '.join(fixes)}."
    )


def _no_shape(
    names: dict[str, str], mapped: dict[str, str], keys: tuple[str, ...], filled: tuple[str, ...]
) -> BadRecord:
    wanted = (mapped.get(key, key) for key in REQUIRED if key not in names)
    if nulls := tuple(name for name in wanted if _find(name, keys) and not _find(name, filled)):
        return BadRecord(f"the record has no known shape, as it has null under {_listed(nulls)}.")
    if _find("regions", filled):
        return NoShape(
            "the record has 'regions', which only `collate-check collator=regions` reads."
        )
    for needed in FORMS.values():
        have = [key for key in needed if key in names]
        if have and (lacks := next((key for key in needed if key not in names), None)):
            return MissingColumn(
                f"the record has {names[have[0]]!r} but no {lacks!r}; it has {_listed(keys)}."
            )
    return MissingColumn(f"no known shape has {_listed(keys)}.")


def _listed(keys: tuple[str, ...]) -> str:
    shown = ", ".join(repr(str(key)[:40]) for key in keys[:_MOST_KEYS_SHOWN])
    more = len(keys) - _MOST_KEYS_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown or "no keys"
