"""Turn a row into a typed Record."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from seqtool.config import Columns, DataConfig
from seqtool.data import chat
from seqtool.data.cells import (
    TableCells,
    as_label,
    as_list,
    as_mask,
    as_object,
    as_text,
    has_entries,
    holds_ids,
    optional,
    spells_messages,
)
from seqtool.data.chat import Message
from seqtool.data.columns import (
    FORMS,
    KNOWN_KEYS,
    ColumnMap,
    MissingColumn,
    NoShape,
    fold,
)
from seqtool.data.cuts import cut_sides, nested_reasons, says_why_it_ended
from seqtool.data.records import (
    ChatRecord,
    PromptRecord,
    Record,
    TextRecord,
    TokenRecord,
    pairs,
    token_rows,
)
from seqtool.data.records.advice import advice
from seqtool.data.records.unread import flag_unread
from seqtool.data.records.verdicts import flag_undesirable, has_rewards
from seqtool.data.records.weight_column import read_weight, weight_column
from seqtool.errors import BadRecord, DataError
from seqtool.types import NotRead, Row, Shape

# Messages may be spelt as JSON, or as Python prints them, which is what pandas writes.
_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value)["']\s*:""")
# Other JSON has keys such as "from" and "value" too, but no chat's roles under them.
_NAMES_A_ROLE = re.compile(
    r"""(role|from)\\?["']\s*:\s*\\?["'](system|developer|user|human|assistant|gpt|model)\\?["']""",
    re.IGNORECASE,
)
_NO_HEADER = "If those are the cells of a record, name the table's columns with data.header."
_FIRST_ROWS = 1000
_FIRST_BYTES = 2**23
_ADVISING_ROWS = 15


def check_shapes(rows: Iterable[Row], data: DataConfig) -> None:
    """Raise DataError if the keys of the first rows make no shape. It stops at a row that has one.

    Other faults, such as a line that is not JSON or a cell of the wrong type, are left to the run.
    """
    columns = ColumnMap(data.columns)
    shapeless: list[Row] = []
    for row in _first_rows(rows):
        if row.error is None:
            try:
                columns.read(row.fields)
                return
            except NoShape:
                shapeless.append(row)
            except BadRecord:
                return
    # The advice depends on what a row holds, so several rows have a say in it.
    places: dict[str, list[str]] = {}
    for row in shapeless[:_ADVISING_ROWS]:
        try:
            RecordReader(data).read(row)
        except NoShape as error:
            places.setdefault(str(error), []).append(row.place)
    if places:
        cause = max(places, key=lambda message: len(places[message]))
        raise DataError(f"{places[cause][0]}: {cause}")


def _first_rows(rows: Iterable[Row]) -> Iterator[Row]:
    size = 0
    for row in islice(rows, _FIRST_ROWS):
        yield row
        size += row.size
        if size > _FIRST_BYTES:
            return


class RecordReader:
    """The reader finds a row's shape by its columns, and checks its cells.

    `also_read` names the columns that an objective reads. With `weighs`, a row's weight is read.
    """

    def __init__(
        self, data: DataConfig, also_read: Sequence[str] = (), weighs: bool = False
    ) -> None:
        self._data = data
        self._weighs = weighs
        self._also_read: tuple[str, ...] = tuple(also_read)
        if weighs:
            self._also_read += (weight_column(data.columns),)
        self._needs_sampler = has_rewards(also_read)
        self._columns = ColumnMap(data.columns)

    def read(self, row: Row) -> Record:
        """Return the row's record, with its flags. Raises BadRecord."""
        if row.error is not None:
            raise BadRecord(row.error)
        columns = self._data.columns
        try:
            key_map, cells, fields = self._columns.read(row.fields)
        except MissingColumn as error:
            fix = advice(row.fields, columns, lambda other: self._would_read(row, other))
            if isinstance(row.fields, TableCells) and self._may_lack_header(row):
                fix = f" {_NO_HEADER}{fix}"
            raise NoShape(f"{error}{fix}") from None
        record = self._record(key_map.form, cells, row)
        if record.shape == "batch":  # Its other keys, such as KTO's verdicts, are the trainer's.
            return record
        # Most rows have only the keys that their shape needs. A pair's sides may have more inside.
        has_more = len(fields) > len(FORMS[key_map.form]) or key_map.form in ("pair", "tokens")
        if self._weighs and (has_more or columns.weight):
            read_weight(record, key_map, row.fields, columns)
        if self._needs_sampler and isinstance(record, TokenRecord):
            reasons = {**nested_reasons(row.fields, columns), **fields}
            record.may_be_cut = not says_why_it_ended(reasons)
        if has_more and row.words is None:  # A joined text has only columns that settings name.
            _mark_cut(record, {**nested_reasons(row.fields, columns), **fields})
            flag_undesirable(record, key_map, cells, columns, self._also_read)
            flag_unread(record, key_map, cells, fields, columns, self._also_read, self._weighs)
        return record

    def _may_lack_header(self, row: Row) -> bool:
        return not self._data.header and not any(fold(key) in KNOWN_KEYS for key in row.fields)

    def _would_read(self, row: Row, columns: Columns) -> bool:
        """Tell whether other column settings would read the row, so that advice can be tried."""
        reader = RecordReader(replace(self._data, columns=columns))
        try:
            key_map, cells, _ = reader._columns.read(row.fields)
            if not any(cell is NotRead.CELL for cell in cells.values()):
                reader._record(key_map.form, cells, row)
        except BadRecord:
            return False
        return True

    def _record(self, form: str, cells: dict[str, Any], row: Row) -> Record:
        match form:
            case "text" if self._data.format == "harmony":
                conversation = chat.conversation_from_harmony(as_text(cells["text"], "text"))
                return ChatRecord("chat", [conversation])
            case "text":
                text = as_text(cells["text"], "text")
                return TextRecord("text", text, flags=_literal_messages([text]))
            case "chat" | "sharegpt":
                return self._chat("messages" if form == "chat" else "conversations", cells, row)
            case "input_ids" | "tokens":
                return token_rows.read_ids(cells, form, self._data)
            case "batch":
                return token_rows.read_dumped_batch(cells)
            case "prompt_ids":
                return token_rows.read_prompt_ids(cells, self._data, self._needs_sampler)
            case "alpaca":
                output = as_text(cells["output"], "output")
                return self._continuation("completion", _alpaca_prompt(cells), [output], cells, row)
            case "completion":
                sides = [cells["completion"]]
                return self._continuation("completion", _prompt(cells), sides, cells, row)
            case "group":
                return self._group(cells, row)
            case _:
                sides = [cells["chosen"], cells["rejected"]]
                if all(map(token_rows.is_token_side, sides)):
                    return token_rows.read_token_pair(sides, self._data)
                return self._continuation("pair", _prompt(cells), sides, cells, row)

    def _chat(self, key: str, cells: dict[str, Any], row: Row) -> Record:
        columns = self._data.columns
        turns = as_list(cells[key], key)
        if columns.messages and all(isinstance(turn, str) for turn in turns):
            roles = cycle(("user", "assistant"))
            texts = turns
            turns = []
            for role, text in zip(roles, texts, strict=False):
                turns.append({"role": role, "content": as_text(text, key)})
        messages = chat.read_messages(turns)
        mask = optional(cells, "loss_mask")
        if columns.loss_mask and mask is not None:
            messages = _masked_turns(messages, mask, columns.loss_mask)
        unanswered = messages and messages[-1]["role"] != "assistant"
        has_reply = has_entries(cells, "completion") or has_entries(cells, "completions")
        if unanswered and has_reply and not columns.messages:
            raise BadRecord(
                f"{key!r} ends without a reply, and the record has a completion. If they are its "
                f"prompt, set data.columns.prompt={key}; if not, data.columns.messages={key}."
            )
        return ChatRecord("chat", [_conversation(messages, 0, cells, row)])

    def _group(self, cells: dict[str, Any], row: Row) -> Record:
        sides = as_list(cells["completions"], "completions")
        if not sides:
            raise BadRecord("'completions' is empty.")
        record = self._continuation("group", _prompt(cells), sides, cells, row)
        record.label = as_label(optional(cells, "label"), len(sides))
        return record

    def _continuation(
        self, shape: Shape, prompt: Any, sides: list[Any], cells: dict[str, Any], row: Row
    ) -> Record:
        """Read a prompt (None if implicit) and what follows it: strings, messages or ids."""
        prompt = _parsed(prompt, row)
        sides = [_parsed(side, row) for side in sides]
        if holds_ids(prompt):
            return token_rows.continue_ids(
                shape, prompt, sides, cells, self._data, self._needs_sampler
            )
        values = [prompt, *sides]
        if any(isinstance(value, list | dict) for value in values):
            record = _message_continuation(shape, prompt, sides, cells, row)
            record.flags |= _literal_messages(values)
            return record
        return self._text_continuation(shape, prompt, sides, cells)

    def _text_continuation(
        self, shape: Shape, prompt: Any, sides: list[Any], cells: dict[str, Any]
    ) -> PromptRecord:
        """Read a plain prompt and its sides, and flag what only a chat would have a place for."""
        if has_entries(cells, "images"):
            raise BadRecord("images need a prompt made of messages, and this one is plain text.")
        texts = [as_text(side, pairs.side_name(shape, i)) for i, side in enumerate(sides)]
        flags = _literal_messages([prompt, *texts])
        if prompt is None:
            length = pairs.implicit_prompt_length(*texts)
            prompt = texts[0][:length]
            texts = [text[length:] for text in texts]
        flags |= pairs.side_flags(shape, texts, [not text.strip() for text in texts])
        prompt = as_text(prompt, "prompt")
        if str(cells.get("system", "")).strip() not in prompt:
            rule = "unread-column" if self._weighs else "dropped-content"
            flags[rule] = (
                "a plain prompt has no place for the system prompt. To leave it out, set "
                "data.columns.system=none"
            )
        if has_entries(cells, "history"):
            flags["dropped-content"] = "a plain prompt has no place for 'history'"
        if has_entries(cells, "tools"):
            flags["dropped-tools"] = "a plain prompt has no place for tool definitions"
        return PromptRecord(shape, prompt, texts, flags=flags)


def _mark_cut(record: Record, fields: Mapping[str, Any]) -> None:
    """Mark the sides whose sampling was cut off, according to the row's finish reasons."""
    if isinstance(record, TextRecord):
        record.cut = cut_sides(fields, 1, is_pair=False, turns=1)
    elif isinstance(record, TokenRecord) and record.is_document:
        # Of the documents in a packed row, a cut ends only the last.
        if cut_sides(fields, 1, is_pair=False, turns=None):
            record.cut = {len(record.sides) - 1}
    else:
        turns: int | None
        if isinstance(record, ChatRecord):
            turns = record.sides[0].num_replies
        elif isinstance(record, TokenRecord):
            turns = None
        else:
            turns = 1
        record.cut = cut_sides(fields, len(record.sides), record.shape == "pair", turns)
    if isinstance(record, ChatRecord):
        for index in record.cut:
            record.sides[index].cut = True


def _parsed(value: Any, row: Row) -> Any:
    """Turn tuples and arrays into lists, and parse messages that a CSV cell holds as JSON.

    In other files, text that looks like messages is text.
    """
    if isinstance(value, tuple):
        return list(value)
    if not isinstance(value, str):
        if hasattr(value, "tolist"):
            return value.tolist()
        return value
    if not isinstance(row.fields, TableCells):
        return value
    is_list = _OPENS_MESSAGES.match(value)
    if not is_list and not spells_messages(value):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        if is_list:
            raise BadRecord(
                f"the cell {value[:30]!r}... starts as a list of messages, but is not valid "
                "JSON. Write it with json.dumps, or save the data as JSONL."
            ) from None
        return value


def _literal_messages(cells: list[Any]) -> dict[str, str]:
    """Return a flag for the first text that spells out a message, if there is one."""
    for cell in cells:
        if spells_messages(cell) and _NAMES_A_ROLE.search(cell):
            return {"literal-messages": f"the text {cell[:40]!r}... spells out a message"}
    return {}


def _masked_turns(messages: list[Message], mask: Any, name: str) -> list[Message]:
    """Give a weight of 0 to the replies that `mask` leaves out.

    The mask has an entry for each message, or for each reply.
    """
    scored = as_mask(mask, name)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if len(scored) == len(messages):
        scored = scored[replies]
    elif len(scored) != len(replies):
        raise BadRecord(
            f"'{name}' has {len(scored)} entries for {len(messages)} messages, "
            f"of which {len(replies)} are replies."
        )
    masked = list(messages)
    for index, is_scored in zip(replies, scored, strict=True):
        if not is_scored:
            masked[index] = {**messages[index], "weight": 0}
    return masked


def _prompt(cells: dict[str, Any]) -> Any:
    """Return the explicit prompt in any of its spellings, or None."""
    if "prompt" in cells:
        return cells["prompt"]
    for key in ("messages", "conversations"):
        if key in cells:
            return as_list(cells[key], key)
    if "instruction" in cells:
        return _alpaca_prompt(cells)
    return None


def _alpaca_prompt(cells: dict[str, Any]) -> str:
    if has_entries(cells, "history"):
        raise BadRecord("Alpaca's 'history' has no place in a plain prompt. Write it as messages.")
    pieces = [as_text(cells.get(key, ""), key) for key in ("system", "instruction", "input")]
    context = cells.get("context")
    if isinstance(context, str) and context not in pieces:
        pieces.append(as_text(context, "context"))
    return "".join(f"{piece}\n\n" for piece in pieces if piece)


def _message_continuation(
    shape: Shape, prompt: Any, sides: list[Any], cells: dict[str, Any], row: Row
) -> ChatRecord:
    """Read a prompt and its sides as conversations, each of which starts with the prompt."""
    replies = []
    for index, side in enumerate(sides):
        replies.append(_messages(side, "assistant", pairs.side_name(shape, index)))
    context: list[Message] = []
    if prompt is not None and prompt != "":
        context = _messages(prompt, "user", "prompt")
    if context and all(reply[: len(context)] == context for reply in replies):
        shared = len(context)  # The sides repeat the prompt.
    elif not context or (isinstance(prompt, str) and all(map(_is_whole_chat, replies))):
        shared = _prompt_turns(shape, context, replies)
        context = replies[0][:shared]
    else:
        shared = 0
        if context[-1]["role"] == "assistant" and "prompt" not in cells:
            raise BadRecord(
                "the record's shape is ambiguous: beside 'chosen' and 'rejected' it has messages "
                "that end with a reply, so they cannot be its prompt. Remove one or the other."
            )
    replies = [reply[shared:] for reply in replies]
    flags = pairs.side_flags(shape, replies, [pairs.says_nothing(reply) for reply in replies])
    chats = [_conversation(context + reply, len(context), cells, row) for reply in replies]
    return ChatRecord(shape, chats, flags=flags)


def _is_whole_chat(messages: list[Message]) -> bool:
    return bool(messages) and messages[0]["role"] in ("system", "developer", "user")


def _prompt_turns(shape: Shape, question: list[Message], chats: list[list[Message]]) -> int:
    """Count the prompt's turns in sides that are whole chats. `question` copies one of them."""
    # A single chat is compared with itself, which leaves its last turn as the reply.
    others = chats[1:] or chats
    shared = min(pairs.implicit_prompt_turns(chats[0], other) for other in others)
    if not question:
        if shape == "pair":
            return shared
        return 0
    asked = str(question[0]["content"]).strip()
    if not any(str(turn["content"]).strip() == asked for turn in chats[0][:shared]):
        raise BadRecord("'prompt' is not among the messages that its continuations start with.")
    return shared


def _messages(value: Any, role: str, key: str) -> list[Message]:
    if isinstance(value, str):
        return chat.read_messages([{"role": role, "content": as_text(value, key)}])
    if isinstance(value, dict):
        return chat.read_messages([value])
    return chat.read_messages(as_list(value, key))


def _conversation(
    messages: list[Message], first_scored: int, cells: dict[str, Any], row: Row
) -> chat.Conversation:
    system = optional(cells, "system")
    tools = optional(cells, "tools")
    images = optional(cells, "images")
    if isinstance(images, str) and images.startswith("["):
        images = as_list(images, "images")
    conversation = chat.Conversation(messages, system, tools, images, row.folder, first_scored)
    arguments = optional(cells, "chat_template_kwargs")
    if arguments is not None:
        conversation.template_args = as_object(arguments, "chat_template_kwargs") or None
    return conversation
