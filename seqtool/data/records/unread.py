"""Tell which of a row's columns are read, and flag the unread ones that look as if they matter.

One that looks like a mask, a bound, a weight or a verdict is an `unread-column`, which stops
training. Any other list that lines up with the tokens or the turns is only an `extra-column`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal

from seqtool.config import Columns
from seqtool.data.cells import TableCells, holds_ids, is_nested, optional, spells_messages
from seqtool.data.columns import (
    BOUND_KEYS,
    DROP_SWITCH,
    FORMS,
    GRADE,
    KEEP_SWITCH,
    MASK_KEYS,
    PAIR_PROMPTS,
    PROMPT_LENGTH,
    PROMPT_LIKE,
    REQUIRED,
    ROW_SWITCH,
    SERVER_KEYS,
    TOOL_MASK_KEYS,
    ColumnMap,
    KeyMap,
    fold,
    lookup,
    opened,
    setting,
    token_cells,
)
from seqtool.data.cuts import cut_keys
from seqtool.data.records import (
    ChatRecord,
    PromptRecord,
    Record,
    TextRecord,
    TokenRecord,
    UnreadList,
)
from seqtool.data.records.sampler import sampler_key
from seqtool.data.records.token_rows import ROLLOUT_KEYS, holds_batch, is_token_side
from seqtool.data.records.verdicts import VERDICT_KEYS, flag_unread_verdicts, has_reply, has_rewards
from seqtool.data.responses import logprobs_key
from seqtool.data.weights import cell_number
from seqtool.errors import BadRecord
from seqtool.types import IGNORE_INDEX, NotRead, TokenizedSequence

# What a record's cells turn out to hold, which its keys alone do not tell.
Content = Literal["text", "messages", "ids", "rollout", "shifted"]
Names = tuple[str, ...]

_CHAT_KEYS = ("system", "tools", "images", "chat_template_kwargs")
# Numbers under such a name are meant to steer the loss, however many of them there are.
_STEERS = re.compile(rf"mask|weight|(?<![a-z])(loss|train)(?![a-z])|^({'|'.join(BOUND_KEYS)})$")
_BOUNDS = re.compile(r"bound|span|(starts|ends|lens|lengths)$|^(doc|seq)")  # beside token ids
# Lists under such a name measure the tokens, even where they hold only zeros and ones.
_MEASURES = re.compile(r"reward|score|advantage|value|return|log_?p|entrop|(?<![a-z])kl(?![a-z])")
_SAMPLERS = re.compile(r"(?!.*(ref|teacher|prompt)).*log_?p")
_SCALARS = frozenset({int, float, bool, NotRead})
_MOST_TAGS = 8


def column_use(
    fields: Mapping[str, Any], columns: Columns, also_read: Iterable[str] = ()
) -> tuple[Names, Names]:
    """Return the names of the columns that are read, and of those that are not. Null is neither.

    `also_read` are the columns that something other than the record's shape reads.
    """
    read, unread = _shapes_use(fields, columns)
    for path in also_read:
        overlapping = [name for name in unread if _overlaps(name, (path,))]
        if overlapping and lookup(fields, path) is not None:
            # Of a cell that holds the path, only the path itself is read.
            for name in overlapping:
                if _lies_in(name, path):
                    read += (name,)
                else:
                    read += (path,)
            unread = tuple(name for name in unread if name not in overlapping)
    return read, unread


def _lies_in(name: str, path: str) -> bool:
    """Tell whether the dotted `name` is `path` or lies inside it."""
    return f"{fold(name)}.".startswith(f"{fold(path)}.")


def _overlaps(name: str, paths: Names) -> bool:
    """Tell whether the cell `name` is one of `paths`, lies inside one, or holds one."""
    return any(_lies_in(name, path) or _lies_in(path, name) for path in paths)


def _shapes_use(fields: Mapping[str, Any], columns: Columns) -> tuple[Names, Names]:
    """Return the columns that the record's shape alone reads, and the others."""
    column_map = _column_map(tuple(vars(columns).values()))
    try:
        key_map, cells, _ = column_map.read(fields)
    except BadRecord:
        return (), tuple(str(key) for key, value in fields.items() if value is not None)
    if key_map.form == "batch":
        return tuple(key_map.names), tuple(key for key in key_map.keys if key not in key_map.names)
    content = _content(key_map, cells, isinstance(fields, TableCells))
    return _use(key_map, content, columns.loss_mask is not None, columns.id)


@lru_cache(maxsize=16)
def _column_map(names: tuple[str | None, ...]) -> ColumnMap:
    return ColumnMap(Columns(*names))


def _content(key_map: KeyMap, cells: dict[str, Any], is_table: bool) -> Content:
    """Tell what reading the record would find, from a glance at its cells."""
    form = key_map.form
    if form in ("input_ids", "tokens"):
        if optional(cells, "action_mask") is not None:
            return "rollout"
        if "shift_labels" in cells and holds_batch(cells, form):
            return "shifted"
        return "ids"
    if form == "text":
        return "text"
    if form in ("chat", "sharegpt"):
        return "messages"
    if form == "pair" and _prompt_key(key_map) in ("messages", "conversations"):
        return "messages"

    prompt = cells.get("prompt")
    side = cells[FORMS[form][-1]]
    has_ids = not isinstance(prompt, str) and holds_ids(opened(prompt))
    if form == "prompt_ids" or has_ids or is_token_side(side):
        return "ids"
    if form == "group":
        sides = opened(side)
        if isinstance(sides, list) and sides:
            side = sides[0]
    is_plain = isinstance(prompt, str | None) and isinstance(side, str | None)
    is_spelt_out = is_table and (spells_messages(prompt) or spells_messages(side))
    if is_plain and not is_spelt_out:
        return "text"
    return "messages"


def _prompt_key(key_map: KeyMap) -> str | None:
    """Return the key that a pair's prompt is read from, or None if the prompt is implicit."""
    for key in PAIR_PROMPTS:
        if key in key_map.names:
            return key
    return None


@lru_cache(maxsize=256)
def _use(
    key_map: KeyMap, content: Content, names_mask: bool, id_name: str | None
) -> tuple[Names, Names]:
    """Split the row's keys into those that are read and those that are not."""
    keys = _standard_keys_read(key_map, content, names_mask)
    names_in_use = {name for key, name in key_map.names.items() if key in keys}
    names_in_use.update(cut_keys(key_map.keys))
    read = []
    unread = []
    for name in key_map.keys:
        if name in names_in_use or fold(name) == fold(id_name or "id"):
            read.append(name)
        else:
            unread.append(name)
    return tuple(read), tuple(unread)


def _standard_keys_read(key_map: KeyMap, content: Content, names_mask: bool) -> set[str | None]:
    """Return the standard keys that are read in a record of this form and content.

    `names_mask` says that `data.columns.loss_mask` is set, without which a chat reads no mask.
    """
    form = key_map.form
    keys: set[str | None] = {*FORMS[form]}
    if form == "pair":
        keys.add(_prompt_key(key_map))
    if "instruction" in keys:
        keys |= {"system", "input", "context"}
    if has_reply(key_map):
        keys |= {*VERDICT_KEYS}
    if form == "group":
        keys.add("label")
    if content == "messages":
        keys |= {*_CHAT_KEYS}
        if names_mask and form in ("chat", "sharegpt"):
            keys.add("loss_mask")
    elif content == "rollout":
        keys |= {*ROLLOUT_KEYS}
    elif form in ("input_ids", "tokens"):
        keys |= {*MASK_KEYS, *TOOL_MASK_KEYS, *BOUND_KEYS, "action_mask"}
        if content == "shifted":
            keys.add("shift_labels")
    elif content == "ids" and keys & {"prompt", "prompt_ids"}:
        keys |= {"loss_mask", "action_mask", "prompt_mask", "attention_mask", *TOOL_MASK_KEYS}
        keys.add(sampler_key(key_map.names))
    return keys


def flag_unread(
    record: Record,
    key_map: KeyMap,
    cells: dict[str, Any],
    fields: Mapping[str, Any],
    columns: Columns,
    also_read: Names,
    trains: bool,
) -> None:
    """Flag a context that is left out, a verdict, and a list that lines up with turns or ids."""
    content: Content
    if isinstance(record, TokenRecord):
        content = _content(key_map, cells, is_table=False)
    elif isinstance(record, ChatRecord):
        content = "messages"
    else:
        content = "text"
    _, unread = _use(key_map, content, columns.loss_mask is not None, columns.id)
    if also_read:
        unread = _outside(unread, also_read)

    if isinstance(record, PromptRecord | ChatRecord):
        for name in _contexts(key_map, unread):
            _note_context(record, name, fields[name], trains)
    if columns.action_log_probs and key_map.names.get("action_log_probs") in unread:
        detail = (
            f"{columns.action_log_probs!r} is not read, as it needs the ids that were sampled: "
            "'input_ids' with an 'action_mask', or 'prompt_ids' with 'completion_ids'"
        )
        _flag(record, detail, "unread-column" if has_rewards(also_read) else "extra-column")
    if key_map.form == "completion" and set(SERVER_KEYS) <= set(unread):
        fix = f"{setting('prompt', 'prompt_token_ids')} {setting('completion', 'token_ids')}"
        detail = f"'logprobs' is not read beside text. To read the ids that it is for, set {fix}"
        _flag(record, detail, "unread-column" if has_rewards(also_read) else "extra-column")
    elif key_map.form == "completion" and has_rewards(also_read):
        response = logprobs_key(fields)
        if response is not None:
            detail = (
                f"the log-probs in {response!r} are not read beside text. To train on the ids "
                "that were sampled, remove the completion's text"
            )
            _flag(record, detail, "unread-column")
    if trains and has_reply(key_map):
        flag_unread_verdicts(record, fields, unread, also_read)
    for name in _steering(unread):
        _note_value(record, name, fields[name])
    others = [(name, fields[name]) for name in unread if _may_be_list(fields[name])]
    if isinstance(record, TokenRecord) and key_map.form == "pair":
        others += _other_keys_of_sides(cells)
    for name, values in _lists(others):
        if not _overlaps(name, also_read):
            _note_list(record, cells, name, values, name == columns.loss_mask, also_read)


@lru_cache(maxsize=256)
def _outside(names: Names, paths: Names) -> Names:
    """Pick the names that lie in none of `paths`."""
    outside: list[str] = []
    for name in names:
        if not any(_lies_in(name, path) for path in paths):
            outside.append(name)
    return tuple(outside)


@lru_cache(maxsize=256)
def _steering(unread: Names) -> Names:
    """Pick the columns by which other trainers switch a row off, weigh it or end its prompt."""
    steering = []
    for name in unread:
        if ROW_SWITCH.fullmatch(fold(name)) or PROMPT_LENGTH.fullmatch(fold(name)):
            steering.append(name)
    return tuple(steering)


def _note_value(record: Record, name: str, value: Any) -> None:
    """Flag one value that would switch the row off, weigh it, or end a prompt that is scored."""
    try:
        # Spreadsheets in many countries write a decimal comma.
        number = cell_number(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return
    key = fold(name)
    if PROMPT_LENGTH.fullmatch(key):
        if not isinstance(record, TokenRecord):
            return
        steers = number > 1 and any(side.targets[1:].all() for side in record.sides)
    else:  # A plain `weight` other than 0 may be unrelated to the loss, such as a weight in kg.
        steers = number == 0 or (number != 1 and key.startswith(("loss", "sample", "train_w")))
    if steers:
        _flag(record, f"{name!r} is {value}, and is not read")


@lru_cache(maxsize=256)
def _contexts(key_map: KeyMap, unread: Names) -> Names:
    """Pick the columns that read like a part of the prompt."""
    if key_map.form == "text":
        return ()
    is_implicit = key_map.form == "pair" and _prompt_key(key_map) is None
    wanted = PROMPT_LIKE if is_implicit else ("input", "context")
    names = [name for name in unread if fold(name) == "history" or fold(name) in wanted]
    # Alpaca's context is read only if it is text, so it is looked for in the prompt all the same.
    context = key_map.names.get("context")
    if context:
        names.append(context)
    return tuple(dict.fromkeys(names))


def _note_context(record: PromptRecord | ChatRecord, name: str, value: Any, trains: bool) -> None:
    """Flag a column that reads like a part of the prompt, if the prompt does not hold it."""
    if not _is_left_out(value, record):
        return
    # Only of a text is it certain that the prompt does not hold it in another form.
    is_certain = isinstance(value, str) and opened(value) is value
    rule = "unread-column" if trains and is_certain else "dropped-content"
    _flag(record, f"{name!r} is not in the prompt", rule)


def _is_left_out(value: Any, record: PromptRecord | ChatRecord) -> bool:
    if not isinstance(value, str):
        return value is NotRead.CELL or (isinstance(value, list | dict) and bool(value))
    if isinstance(record, PromptRecord):
        texts = [record.prompt + record.sides[0]]
    else:
        side = record.sides[0]
        texts = [str(side.system)]
        for message in side.messages:
            texts.append(str(message["content"]))
    # A prompt may hold the text with its lines wrapped or joined.
    words = " ".join(value.split())
    return value != "[]" and not any(words in " ".join(text.split()) for text in texts)


def _may_be_list(value: Any) -> bool:
    """Rule out most cells quickly, since nearly all metadata is a word or a number."""
    if isinstance(value, str):
        return value.startswith(("[", "{"))
    return type(value) not in _SCALARS


def _other_keys_of_sides(cells: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the unread cells inside the sides of a pair of ids, under dotted names."""
    for key in FORMS["pair"]:
        side = cells[key]
        if not is_token_side(side):
            continue
        read = token_cells(side).values()
        for name, value in side.items():
            if not any(value is cell for cell in read):
                yield f"{key}.{name}", value


def _lists(cells: Iterable[tuple[str, Any]], depth: int = 2) -> Iterator[tuple[str, Any]]:
    """Yield the lists among `cells` and inside their objects."""
    for name, cell in cells:
        # Python's own spelling of a list of booleans is JSON once it is in lower case.
        if isinstance(cell, str) and cell.startswith("["):
            cell = cell.lower()
        value = opened(cell)
        if isinstance(value, list | tuple) and value:
            yield str(name), value
        elif isinstance(value, Mapping) and depth:
            inner_cells = ((f"{name}.{key}", item) for key, item in value.items())
            yield from _lists(inner_cells, depth - 1)


def _note_list(
    record: Record, cells: dict[str, Any], name: str, values: Any, named: bool, also_read: Names
) -> None:
    """Flag an unread list that lines up with the record, and keep its lengths for later.

    `named` says that the user gave the list as `data.columns.loss_mask`.
    """
    key = fold(name).rpartition(".")[2]
    numeric = _is_numeric(values)
    if _is_harmless(record, cells, key, values) or not (numeric or _is_annotation(values)):
        return
    rule = "extra-column"
    if numeric and (named or _would_steer(record, key, values)):
        rule = "unread-column"
    if numeric and has_rewards(also_read) and _are_lost_logprobs(record, key):
        fix = setting("action_log_probs", name)
        _flag(record, f"{name!r} is not read. If it is the sampler's, set {fix}")

    lengths: set[int] = set()
    if numeric and is_nested(values):
        lengths.add(len(values[0]))
    num_sides = 1 if isinstance(record, TextRecord) else len(record.sides)
    if record.shape in ("group", "pair") and num_sides == len(values):
        # A reward for each completion is metadata, but a verdict on each is a label.
        is_label = (key == "labels" and numeric) or isinstance(values[0], bool)
        if is_label and not (has_rewards(also_read) and GRADE.fullmatch(key)):
            _flag(record, f"{name!r} has a label for each completion, and is not read")
    else:
        lengths.add(len(values))

    for what, count in _counts(record, cells):
        if count > 1 and count in lengths:
            detail = f"{name!r} has an entry for each of {count} {what}, and is not read"
            _flag(record, detail, rule)
    has_bounds = isinstance(record, TokenRecord) and _BOUNDS.search(key)
    if numeric and (named or has_bounds or _STEERS.search(key)):
        _flag(record, f"{name!r} is not read in a {record.shape} record", rule)
    if record.unread is None:
        record.unread = {}
    record.unread[name] = UnreadList(lengths, rule)


def _would_steer(record: Record, key: str, values: Any) -> bool:
    """Tell whether a list of numbers looks like a mask, weights or bounds, by name or by values."""
    if "mask" in key or "weight" in key:
        return True
    if _MEASURES.search(key):
        return False
    if _STEERS.search(key) or (isinstance(record, TokenRecord) and _BOUNDS.search(key)):
        return all(number % 1 == 0 for number in _numbers(values))
    if all(number in (0, 1) for number in _numbers(values)):
        return 0 in _numbers(values) and _may_be_mask(record, key)
    return IGNORE_INDEX in _numbers(values)


def _may_be_mask(record: Record, key: str) -> bool:
    """Tell whether zeros and ones may choose among the record's tokens or replies.

    Beside text they are mostly class labels or test results, and in a large file some of those
    have as many entries as the text has tokens.
    """
    if isinstance(record, TokenRecord) or KEEP_SWITCH.fullmatch(key) or DROP_SWITCH.fullmatch(key):
        return True
    return isinstance(record, ChatRecord) and record.sides[0].num_replies > 1


def _are_lost_logprobs(record: Record, key: str) -> bool:
    """Tell whether a list may hold the sampler's log-probs, without which each ratio would be 1."""
    if not (isinstance(record, TokenRecord) and _SAMPLERS.match(key)):
        return False
    return all(side.sampler_logprobs is None for side in record.sides)


def _numbers(value: Any, depth: int = 3) -> Iterator[float]:
    """Yield the numbers and booleans inside lists and objects."""
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, list | tuple | Mapping) and depth:
        for entry in _entries(value):
            yield from _numbers(entry, depth - 1)


def _entries(container: Any) -> Iterable[Any]:
    """Return a list's entries, or an object's values."""
    if isinstance(container, Mapping):
        return container.values()
    entries: Iterable[Any] = container
    return entries


def flag_token_lists(record: Record, parts: Iterable[TokenizedSequence]) -> None:
    """Once a record is tokenised, flag an unread list with an entry for each token or target."""
    for part in parts:
        num_tokens = len(part.tokens)
        num_targets = int(part.targets.sum())
        # Another tool's tokens may lack the start and stop tokens that were added here.
        counts = {
            num_tokens,
            num_tokens - part.added,
            num_tokens - part.added - len(part.stops),
            num_targets,
            num_targets - len(part.stops),
        }
        for name, (lengths, rule) in (record.unread or {}).items():
            count = max(counts & lengths, default=0)
            if count > 2:
                detail = f"{name!r} has an entry for each of {count} tokens, and is not read"
                _flag(record, detail, rule)


def _flag(record: Record, detail: str, rule: str = "unread-column") -> None:
    record.flags.setdefault(rule, detail)


def _counts(record: Record, cells: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """Yield what a list could have an entry for each of, and how many of those the record has."""
    if isinstance(record, ChatRecord):
        for side in record.sides:
            roles = [message["role"] for message in side.messages]
            yield "messages", len(roles)
            yield "messages", len(roles) - roles.count("system")
            yield "replies", roles.count("assistant")
    elif isinstance(record, TokenRecord):
        # The ids are counted as the file has them, with their padding.
        for key in ("input_ids", "tokens", "action_mask", "completion_ids", "completion"):
            ids = opened(cells.get(key))
            if isinstance(ids, list) and ids:
                yield "tokens", len(ids[0] if is_nested(ids) else ids)


def _is_numeric(value: Any, depth: int = 3) -> bool:
    """Tell whether a value holds numbers or booleans, perhaps in lists or objects.

    The first entry that is not null speaks for the others.
    """
    if not isinstance(value, list | tuple | Mapping):
        return isinstance(value, int | float)
    for entry in _entries(value):
        if entry is not None:
            return depth > 0 and _is_numeric(entry, depth - 1)
    return False


def _is_annotation(values: list[Any]) -> bool:
    """Tell whether strings may label each turn or token. A few distinct ones are just tags."""
    return len(values) > _MOST_TAGS or len(set(map(str, values))) < len(values)


def _is_harmless(record: Record, cells: dict[str, Any], key: str, values: list[Any]) -> bool:
    """Tell whether an unread list only repeats the record in another shape, or masks nothing."""
    if key == "special_tokens_mask":  # Tokenizers return it, and it has no say in a loss.
        return True
    if key == "attention_mask" and not isinstance(record, TokenRecord):  # A text has no padding.
        return True
    if key == "token_type_ids":
        return values.count(0) == len(values)
    if key == "attention_mask":
        return values.count(1) == len(values)
    if isinstance(record, TokenRecord):
        if key != "loss_mask" and values == opened(cells.get("loss_mask")):
            return True
        if key == "completion_mask" and all(number == 1 for number in _numbers(values)):
            return record.prompt_ids is not None
        if record.prompt_ids is not None and key.endswith(("lens", "lengths")):
            return values == [len(side.targets) - len(record.prompt_ids) for side in record.sides]
    return key in REQUIRED and key != "masks"
