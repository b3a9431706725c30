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
from itertools import chain, product
from typing import Any

from seqtool.config import Columns
from seqtool.data.responses import RESPONSE_KEYS, Incomplete, find_rollout, is_sglangs
from seqtool.errors import BadRecord, did_you_mean

# Each way to spell a record, and the keys that it cannot do without.
# A new form also needs a case in `RecordReader._record`, in records/shapes.py.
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
REQUIRED = tuple(dict.fromkeys(chain.from_iterable(FORMS.values())))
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
    "action_log_probs",
    "sampling_per_token_logps",
    "old_per_token_logps",
    "rollout_log_probs",
    "logprobs",
)
_OPTIONAL = (
    "input",
    "context",
    "history",
    "label",
    "kto_tag",
    "system",
    "tools",
    "images",
    "chat_template_kwargs",
    "loss_mask",
    "labels",
    "shift_labels",
    "attention_mask",
    "prompt_mask",
    "action_mask",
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
        "completion_mask",
        "assistant_masks",
        "assistant_mask",
        "assistant_tokens_mask",
        "loss_masks",
        "label_mask",
        "labels_mask",
        "target_mask",
        "train_mask",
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
# A row with all of these is a server's rollout, and its `text` is only the reply.
SERVER_KEYS = ("prompt_token_ids", "token_ids", "logprobs")
# Every top-level key that can be read without being named in `data.columns`.
KNOWN_KEYS = (
    *REQUIRED,
    *_OPTIONAL,
    *chain.from_iterable(_SYNONYMS.values()),
    *_FALLBACKS.values(),
    "regions",
    "id",
)
_TOKEN_KEYS = ("input_ids", "tokens", *MASK_KEYS, *TOOL_MASK_KEYS, *BOUND_KEYS)
# A trainer's batch of pairs may have the ids and masks of each side under a prefix.
SIDE_KEYS = tuple(map("_".join, product(("chosen", "rejected"), _TOKEN_KEYS)))
# A row may lack these even where `data.columns` names them.
MAY_BE_ABSENT = ("label", "system", "tools", "images", "action_log_probs")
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
# For each form, the settings that choose it, and the key whose column each of them names. Any other
# form is chosen by naming its first key.
_CHOOSING_SETTINGS = {
    "alpaca": {"completion": "output"},
    "completion": {"completion": "completion"},
    "group": {"completions": "completions"},
    "sharegpt": {"messages": "conversations"},
    "tokens": {"input_ids": "tokens", "loss_mask": "masks"},
    "prompt_ids": {"completion": "completion_ids"},
}
_MOST_KEYS_SHOWN = 12


class NoShape(BadRecord):
    """The record's keys make no shape, or several, whatever its cells hold."""


class MissingColumn(NoShape):
    """A required key is missing, and another of the record's columns may hold it."""


@dataclass(frozen=True, slots=True, eq=False)
class KeyMap:
    """A key map says how all the rows with one set of keys are read."""

    form: str  # one of FORMS, or "batch" for a trainer's batch of pairs
    names: dict[str, str]  # a standard key -> the row's name for it
    keys: tuple[str, ...]  # the row's keys that are not null, with an opened object's in its place


def lookup(fields: Mapping[str, Any], name: str) -> Any | None:
    """Return the value of a column, whatever its letter case. An exact match comes first.

    Dots reach inside a cell: `choices.text` is an object's key, or that key of each object in a
    list, and `answers.0` is a list's first entry.
    """
    value = fields.get(name)
    if value is not None:
        return value
    if not _may_hold(tuple(fields), name):
        return None
    folded = fold(name)
    for key, cell in fields.items():
        if cell is not None and fold(key) == folded:
            return cell
    if "." not in name:
        return None
    for key, cell in fields.items():
        if folded.startswith(f"{fold(key)}."):
            value = _lookup_inside(cell, _path_after(name, key))
            if value is not None:
                return value
    return None


@lru_cache(maxsize=256)  # Each row is asked for an id, and most have none.
def _may_hold(keys: tuple[str, ...], name: str) -> bool:
    return "." in name or fold(name) in map(fold, keys)


def _path_after(name: str, key: Any) -> str:
    """Return the rest of a dotted name that starts with `key`, which may have dots of its own."""
    num_parts = str(key).count(".") + 1
    return name.split(".", num_parts)[-1]


def _lookup_inside(cell: Any, name: str) -> Any | None:
    cell = opened(cell)
    if isinstance(cell, Mapping):
        return lookup(cell, name)
    if not isinstance(cell, list | tuple):
        return None
    index, _, rest = name.partition(".")
    if index.isdecimal():
        if int(index) >= len(cell):
            return None
        if rest:
            return _lookup_inside(cell[int(index)], rest)
        return cell[int(index)]
    values: list[Any] = []
    for entry in cell:
        if isinstance(entry, Mapping):
            values.append(lookup(entry, name))
        else:
            values.append(None)
    if all(value is None for value in values):
        return None
    return values


def opened(cell: Any) -> Any:
    """Return the list or object that a cell holds as JSON text or as an array, else the cell."""
    if isinstance(cell, str) and cell.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    if hasattr(cell, "tolist"):
        return cell.tolist()
    return cell


def setting(key: str, name: str) -> str:
    """Write `data.columns.key=name`, quoted where a shell or Hydra would misread the name."""
    is_plain = name.isascii() and name.replace(".", "_").replace("-", "_").isidentifier()
    if is_plain and name.lower() not in ("null", "true", "false", "inf", "nan"):
        return f"data.columns.{key}={name}"
    return shlex.quote(f"data.columns.{key}={json.dumps(name, ensure_ascii=False)}")


def misspelt(word: str, known: Iterable[str]) -> str:
    """Suggest a name as `did_you_mean` does, but only a near one, as columns often look alike."""
    return did_you_mean(word, get_close_matches(word, list(known), n=1, cutoff=0.8))


def token_cells(side: Mapping[str, Any]) -> dict[str, Any]:
    """Return the ids and masks that a pair's side holds, by standard key."""
    keys = tuple(key for key, value in side.items() if value is not None)
    cells: dict[str, Any] = {}
    for key in _TOKEN_KEYS:
        name = _find(key, keys) or _synonym(key, keys)
        if name:
            cells[key] = side[name]
    return cells


def named_columns(columns: Columns) -> dict[str, str]:
    """Return the names that the user gave, but for `id`, which changes no token."""
    return {key: name for key, name in asdict(columns).items() if name and key != "id"}


class ColumnMap:
    """The map renames a row's columns to the standard keys, and tells which form they make."""

    def __init__(self, columns: Columns) -> None:
        # A weight has no say in the shape, and only training looks for it.
        named = named_columns(columns)
        named.pop("weight", None)
        self._named = tuple(named.items())
        self._nested = tuple(name for _, name in self._named if "." in name)
        self._chooses_shape = not named.keys().isdisjoint(REQUIRED)

    def read(self, fields: Mapping[str, Any]) -> tuple[KeyMap, dict[str, Any], Mapping[str, Any]]:
        """Return the key map, the cells by standard key, and the fields by the map's names.

        A null cell counts as absent.
        """
        if "chosen_input_ids" in fields and not self._chooses_shape and _is_batch_of_pairs(fields):
            names = {key: key for key in SIDE_KEYS if fields.get(key) is not None}
            return KeyMap("batch", names, tuple(fields)), dict(fields), fields
        flat = self._flattened(fields) if self._nested or "input" in fields else fields
        named = self._named
        if not RESPONSE_KEYS.isdisjoint(fields) and not self._chooses_shape:
            flat, named = self._with_rollout(flat)
        filled = tuple([key for key, value in flat.items() if value is not None])
        key_map = _resolve(named, tuple(flat), filled)
        return key_map, {key: flat[name] for key, name in key_map.names.items()}, flat

    def _with_rollout(
        self, fields: Mapping[str, Any]
    ) -> tuple[Mapping[str, Any], tuple[tuple[str, str], ...]]:
        """Return the fields and names by which to read a row that may hold a server's response.

        A row that has a shape of its own keeps it, unless that is only the prompt or the reply. A
        `prompt` with its `completion` stays text, as the ids may be those of another tokenizer.
        """
        try:
            rollout = find_rollout(fields)
        except Incomplete as error:
            form = self._own_form(fields)
            # SGLang's `text` is a reply, whose score means nothing without its prompt.
            if form is None or (form == "text" and is_sglangs(fields)):
                raise NoShape(str(error)) from None
            return fields, self._named
        if rollout is None:
            return fields, self._named
        form = self._own_form(fields)
        is_sampled = "action_log_probs" in rollout.names or is_sglangs(fields)
        if form is None or (is_sampled and form in ("text", "input_ids")):
            return rollout.fields, tuple((rollout.names | dict(self._named)).items())
        return fields, self._named

    def _own_form(self, fields: Mapping[str, Any]) -> str | None:
        """Return the form of a row apart from any response, or None if it has only a request."""
        filled = tuple([key for key, value in fields.items() if value is not None])
        try:
            key_map = _resolve(self._named, tuple(fields), filled)
        except BadRecord:
            return None
        if key_map.form == "chat":
            match opened(fields[key_map.names["messages"]]):
                case [*_, {"role": "user" | "tool"}]:
                    return None
        return key_map.form

    def _flattened(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the fields, plus the nested cells in use and those beside them, by dotted name."""
        nested = self._nested
        request = opened(fields.get("input"))
        if isinstance(request, dict) and "messages" in request:
            nested = (*nested, _REQUEST)
        if not nested:
            return fields
        flat = dict(fields)
        for name in nested:
            if name in fields:
                continue
            parent = name.rpartition(".")[0]
            parent_cell = opened(lookup(fields, parent))
            if isinstance(parent_cell, Mapping):
                for key, value in parent_cell.items():
                    flat[f"{parent}.{key}"] = value
                continue
            value = lookup(fields, name)
            if value is None:
                continue
            flat[name] = value
            if _is_lists_of_ids(value):  # Masks and log-probs may stand beside them.
                for key in _keys_of_first(parent_cell):
                    flat.setdefault(f"{parent}.{key}", lookup(fields, f"{parent}.{key}"))
        return flat


def _is_batch_of_pairs(fields: Mapping[str, Any]) -> bool:
    """A batch may list its pairs' texts too. One pair that keeps its ids beside it is no batch."""
    match opened(fields.get("chosen")):
        case None | [str(), *_]:
            return _is_lists_of_ids(opened(fields["chosen_input_ids"]))
    return False


def _is_lists_of_ids(value: Any) -> bool:
    match value:
        case [[int(), *_], *_]:
            return True
    return False


def _keys_of_first(objects: Any) -> list[str]:
    """Return the keys of the first entry, if `objects` is a list of objects."""
    match objects:
        case [Mapping() as first, *_]:
            return list(first)
    return []


def fold(key: Any) -> str:
    """Normalise a name or a value, so that letter case and surrounding spaces do not count."""
    return str(key).strip().casefold()


@lru_cache(maxsize=256)  # The rows of a file have few different sets of keys.
def _resolve(
    named: tuple[tuple[str, str], ...], keys: tuple[str, ...], filled: tuple[str, ...]
) -> KeyMap:
    """Work out how to read the rows that have `keys`, of which `filled` are not null.

    Here and in the steps below, `mapped` holds the user's `data.columns` settings, `names` holds
    the row's name for each standard key so far, and `free` are the keys that no setting took.
    """
    mapped = dict(named)
    names = _named_cells(mapped, keys, filled)
    free = _free(names, filled)
    for key in REQUIRED + _OPTIONAL:
        if key in mapped or (key in SAMPLER_KEYS and "action_log_probs" in mapped):
            continue
        column = _find(key, free) or _synonym(key, free)
        if column is not None:
            names[key] = column
    _match_completion_to_prompt(names, mapped)

    forms = _forms(names, mapped)
    is_rollout = all(key in filled for key in SERVER_KEYS) and mapped.keys().isdisjoint(REQUIRED)
    if is_rollout and set(forms) <= {"text"}:
        names = {key: name for key, name in names.items() if key not in ("text", "prompt")}
        forms = []
    if not forms:
        with_fallbacks = _fallback_names(mapped, free) | names
        forms = _forms(with_fallbacks, mapped)
        if not forms:
            raise _no_shape(names, mapped, keys, filled)
        names = with_fallbacks
    if len(forms) > 1:
        raise NoShape(_ambiguous(forms, names))

    if forms == ["pair"] and names.keys().isdisjoint(PAIR_PROMPTS):
        if _REQUEST in free:
            names["prompt"] = _REQUEST
            names.pop("input", None)
        elif "chosen" not in mapped:
            _refuse_left_out_prompt(names, free)
    if _REQUEST in names.values() and "input.tools" in free and "tools" not in mapped:
        names.setdefault("tools", "input.tools")
    in_use = tuple(dict.fromkeys(names.values()))
    return KeyMap(forms[0], names, in_use + _free(names, filled))


def _match_completion_to_prompt(names: dict[str, str], mapped: dict[str, str]) -> None:
    """Rename a named completion to `output` or `completion_ids`, if its prompt is of that form."""
    if "completion" not in mapped or "completion" not in names or "prompt" in mapped:
        return
    for prompt_key, completion_key in (FORMS["alpaca"], FORMS["prompt_ids"]):
        if prompt_key not in names:
            continue
        if "prompt" not in names or fold(names["completion"]) == completion_key:
            names[completion_key] = names.pop("completion")
            mapped[completion_key] = mapped.pop("completion")
            return


def _fallback_names(mapped: dict[str, str], free: tuple[str, ...]) -> dict[str, str]:
    names: dict[str, str] = {}
    for key, fallback in _FALLBACKS.items():
        if key in mapped:
            continue
        column = _find(fallback, free)
        if column:
            names[key] = column
    return names


def _refuse_left_out_prompt(names: dict[str, str], free: tuple[str, ...]) -> None:
    """Raise NoShape if a pair without a prompt has a column that most likely is its prompt."""
    for key in PROMPT_LIKE:
        column = _find(key, free)
        if column:
            raise NoShape(
                f"the pair has no 'prompt', but it has {column!r}. If that is the prompt, set "
                f"{setting('prompt', column)}; if not, {setting('chosen', names['chosen'])}."
            )


def _named_cells(
    mapped: dict[str, str], keys: tuple[str, ...], filled: tuple[str, ...]
) -> dict[str, str]:
    """Return the row's own spelling of each column that the user named, unless it is null."""
    names = {}
    for key, name in mapped.items():
        column = _find(name, filled)
        if column is not None:
            is_request = column == "input" and key in ("prompt", "messages") and _REQUEST in filled
            names[key] = _REQUEST if is_request else column
        elif _find(name, keys) is None:
            cause = f"data.columns.{key} names {name!r}, but the record has {_listed(keys)}."
            hint = misspelt(name, map(str, keys))
            if key not in MAY_BE_ABSENT:
                if hint:
                    raise NoShape(cause + hint)
                raise MissingColumn(cause)
            # A row may lack these; a near miss, though, is a typing mistake.
            if name != "none" and did_you_mean(name, map(str, keys)):
                raise NoShape(cause + hint)
    return names


def _free(names: dict[str, str], filled: tuple[str, ...]) -> tuple[str, ...]:
    """Return the row's keys that are not in use, and do not contain a nested key that is."""
    taken = set(names.values())
    nested = [fold(name) for name in taken if "." in name]
    free: list[str] = []
    for key in filled:
        holds_taken = any(name.startswith(f"{fold(key)}.") for name in nested)
        if key not in taken and not holds_taken:
            free.append(key)
    return tuple(free)


def _find(name: str, keys: tuple[str, ...]) -> str | None:
    """Return the key that spells `name`, in any letter case. An exact match comes first."""
    if name in keys:
        return name
    matches = [key for key in keys if fold(key) == fold(name)]
    if len(matches) > 1:
        raise NoShape(f"the keys {_listed(tuple(matches))} could each be {name!r}. Rename one.")
    if matches:
        return matches[0]
    return None


def _synonym(key: str, keys: tuple[str, ...]) -> str | None:
    """Return the row's key that is another trainer's name for `key`, if it has one."""
    columns: list[str] = []
    for synonym in _SYNONYMS.get(key, ()):
        column = _find(synonym, keys)
        if column:
            columns.append(column)
    if len(columns) > 1:
        fixes = " or ".join(setting(key, name) for name in columns)
        raise NoShape(f"{_listed(tuple(columns))} could each be {key!r}. Choose with {fixes}.")
    if columns:
        return columns[0]
    return None


def _forms(names: dict[str, str], mapped: dict[str, str]) -> list[str]:
    """Return the forms whose keys the row has, less those that the settings rule out."""
    forms = [form for form, keys in FORMS.items() if names.keys() >= set(keys)]
    if not forms and "tokens" in names:
        return ["tokens"]  # Alone, the name is too common to count against another shape.
    # Naming a column chooses its shape. A prompt belongs to several, so it chooses none.
    choosing = {key for key in mapped if key in REQUIRED and key != "prompt"}
    if choosing:
        if choosing == {"messages"} and "pair" in forms and "prompt" not in names:
            return ["pair"]
        forms = [form for form in forms if choosing & set(FORMS[form])]
    elif "prompt" in mapped:
        forms = [form for form in forms if form in ("completion", "group", "pair")]
    if "pair" in forms and ("prompt" not in names or "messages" in mapped):
        # The messages are then the pair's prompt, and no chat of their own.
        forms = [form for form in forms if form not in ("chat", "sharegpt")]
    return forms


def _ambiguous(forms: list[str], names: dict[str, str]) -> str:
    """Write the error for a row that has several forms, with the settings that choose each."""
    readings: list[str] = []
    fixes: list[str] = []
    for form in forms:
        readings.append(" with ".join(repr(names[key]) for key in FORMS[form]))
        first_key = FORMS[form][0]
        choice = _CHOOSING_SETTINGS.get(form, {first_key: first_key})
        fixes.append(" ".join(setting(option, names[key]) for option, key in choice.items()))
    return (
        f"the record's shape is ambiguous: it has {', and also '.join(readings)}. "
        f"Choose with {' or '.join(fixes)}."
    )


def _no_shape(
    names: dict[str, str], mapped: dict[str, str], keys: tuple[str, ...], filled: tuple[str, ...]
) -> BadRecord:
    """Return the error for a row that has no form, with the likeliest cause."""
    wanted = [mapped.get(key, key) for key in REQUIRED if key not in names]
    nulls = tuple(name for name in wanted if _find(name, keys) and not _find(name, filled))
    if nulls:
        return BadRecord(f"the record has no known shape, as it has null under {_listed(nulls)}.")
    if _find("regions", filled):
        return NoShape(
            "the record has 'regions', which only `collate-check collator=regions` reads."
        )
    for needed in FORMS.values():
        present = [key for key in needed if key in names]
        missing = [key for key in needed if key not in names]
        if present and missing:
            return MissingColumn(
                f"the record has {names[present[0]]!r} but no {missing[0]!r}; "
                f"it has {_listed(keys)}."
            )
    return MissingColumn(f"no known shape has {_listed(keys)}.")


def _listed(keys: tuple[str, ...]) -> str:
    shown = ", ".join(repr(str(key)[:40]) for key in keys[:_MOST_KEYS_SHOWN])
    more = len(keys) - _MOST_KEYS_SHOWN
    if more > 0:
        return f"{shown} and {more} more"
    return shown or "no keys"
