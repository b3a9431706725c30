"""Tokenise an item and its shots into one sequence for each choice, as lm-eval does."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np

from seqtool.config import Config
from seqtool.config.fields import Binds, bound_settings
from seqtool.data.chat.delimiters import any_of
from seqtool.data.chat.rendering import template_source
from seqtool.data.chat.template import Template
from seqtool.data.loader import Loader, RowEncoder, in_blocks
from seqtool.data.readers import CheckedRows
from seqtool.data.tokenize.settings import check_max_length
from seqtool.data.tokenizer import TextTokenizer, common_length
from seqtool.errors import BadRecord, ConfigError
from seqtool.tasks.chats import ChatLayout
from seqtool.tasks.items import Item, ItemReader
from seqtool.tasks.shots import Shots, seeded_generators
from seqtool.types import EncodedRecord, Example, Ints, Part, Row, TokenizerInfo, lowest_limit

_BETWEEN_SHOTS = "\n\n"


@dataclass(slots=True)
class ItemRow(Row):
    """An item row has its item and shots, or else the `error` for which it has none."""

    item: Item | None = None
    shots: Sequence[Item] = ()


class OpenTask(NamedTuple):
    """An open task has its answer format settled and its shots read. It only needs a tokenizer."""

    reader: ItemReader
    shots: Shots

    def loader(self, vocabulary: TokenizerInfo, config: Config) -> Loader:
        data = self.reader.task.data
        rows = CheckedRows(partial(self.reader.rows, data), data)
        encoder = TaskEncoder(self.reader, self.shots, vocabulary)
        return Loader(data, rows, encoder, config.collator, config.parallel.sp_degree)


class TaskEncoder(RowEncoder):
    """The encoder makes a part for each choice. `mutual_info` adds each again, with no context."""

    has_perplexity = False

    def __init__(self, reader: ItemReader, shots: Shots, vocabulary: TokenizerInfo) -> None:
        self._reader = reader
        self._shots = shots
        self._vocabulary = vocabulary
        self._rules = reader.task.rules
        data = reader.task.data
        tokenizer = vocabulary.tokenizer
        if tokenizer is None:
            raise ConfigError("A task needs a tokenizer. Name one with model.tokenizer.")
        self._tokenizer = TextTokenizer(tokenizer)
        start = self._tokenizer.start
        self._start_text = None if start is None else self._tokenizer.decode([start])
        self._head = _head(self._tokenizer, self._rules.bos)
        if max(self._head, default=0) >= vocabulary.size:
            raise ConfigError(
                f"The tokenizer starts each text with the id {max(self._head)}, which the model "
                "lacks. Name the model's own tokenizer with model.tokenizer, or set task.bos=false."
            )
        self._special = any_of(sorted(token for token in tokenizer.all_special_tokens if token))
        self._chat: ChatLayout | None = None
        self._template_hash: str | None = None
        if self._rules.chat:
            source = template_source(tokenizer, "task.chat is on")
            self._chat = ChatLayout(Template(source, tokenizer, data))
            self._template_hash = hashlib.sha256(source.encode()).hexdigest()[:16]
        check_max_length(data, vocabulary.context)
        window = lowest_limit(vocabulary.context, vocabulary.trained_window)
        self._longest = data.max_length
        if window and not data.max_length:
            self._longest = window + 1  # The last token is only a target, and is not fed.

    def settings(self) -> dict[str, Any]:
        return bound_settings(self._rules, Binds.TOKENS, prefix="task.") | {
            "task.answer_is": self._reader.answer_is,
            "task.shot_data": self._shots.fingerprint(),
            "data.max_length": self._longest,
            "chat_template": self._template_hash,
        }

    def blocks(self, rows: Iterable[Row], scale: int = 1) -> Iterator[list[Row]]:
        """Every rank comes here with every row, so all draw the same shots."""
        return in_blocks(self._with_items(rows), scale, size_of=_spelled_size)

    def _with_items(self, rows: Iterable[Row]) -> Iterator[ItemRow]:
        generators = seeded_generators()
        for row in rows:
            item_row = ItemRow(row.index, row.place, row.fields, None, row.folder, row.size)
            try:
                item = self._reader.item(row)
                item_row.shots = self._shots.draw(row, item, generators)
                item_row.item = item  # It stays None if the shots cannot be drawn.
            except BadRecord as error:
                item_row.error = str(error)
            yield item_row

    def encode(self, rows: Sequence[Row]) -> list[EncodedRecord]:
        records = [EncodedRecord(row, "item", error=row.error) for row in rows]
        for record in records:
            if record.error is not None:
                continue
            try:
                self._fill(record, cast(ItemRow, record.row))
            except BadRecord as error:
                record.parts = []
                record.error = str(error)
        return records

    def _fill(self, record: EncodedRecord, row: ItemRow) -> None:
        item, rules = row.item, self._rules
        assert item is not None
        delimiter = "" if rules.chat else rules.delimiter
        pairs = [(question, f"{delimiter}{text}") for question, text in item.pairs()]
        placed = self._placed(row, pairs)
        # The choices that share a context are tokenised together, and then put back in order.
        by_context = {}
        for context, texts in _grouped(placed).items():
            by_context[context] = iter(self._parts(context, texts, record.flags))
        record.parts = [next(by_context[context]) for context, _ in placed]
        record.label = item.gold
        if rules.mutual_info:
            record.parts += self._parts("", [text for _, text in pairs], record.flags)
        if len(set(item.choices)) < len(item.choices):
            record.flags["duplicate-choice"] = "two choices have the same text"
        special = self._special.search("\n".join(chain.from_iterable(pairs)))
        if special:
            record.flags["special-token"] = f"{special[0]} in the item's text"

    def _placed(self, row: ItemRow, pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Give each question and scored text its whole context, and the text as it follows that."""
        assert row.item is not None
        description = row.item.description
        solved = [shot.pairs()[shot.gold] for shot in row.shots]
        if self._chat is None:
            delimiter = self._rules.shot_delimiter
            header = description
            for question, answer in solved:
                header += f"{question}{delimiter}{answer}{_BETWEEN_SHOTS}"
            return [(header + question, text) for question, text in pairs]
        by_question = {}
        for question, texts in _grouped(pairs).items():
            by_question[question] = iter(self._chat.placed(description, solved, question, texts))
        return [next(by_question[question]) for question, _ in pairs]

    def _parts(self, context: str, texts: list[str], flags: dict[str, str]) -> list[Part]:
        """Make a part for each text. As in lm-eval, context and text are tokenised together."""
        # As in lm-eval too, whitespace at the context's end moves to the start of each text.
        stripped = context.rstrip()
        texts = [context[len(stripped) :] + text for text in texts]
        if stripped:
            context_ids, rests = self._ids_after_context(context, texts, flags)
        else:
            context_ids, rests = self._ids_after_start_token(texts)
        parts = []
        for rest, text in zip(rests, texts, strict=True):
            parts.append(self._part(context_ids, rest, text, flags))
        return parts

    def _ids_after_start_token(self, texts: list[str]) -> tuple[Ints, list[Ints]]:
        """Return the start token as the context's ids, and each text's ids without that token."""
        start = self._tokenizer.start
        if start is None:
            raise BadRecord("the prompt is empty, and the tokenizer has no BOS or EOS for it.")
        rests = []
        for encoded in self._tokenizer.encode(texts):
            ids = encoded.ids
            if ids[0] == start:
                ids = ids[1:]
            rests.append(ids)
        return np.array([start]), rests

    def _ids_after_context(
        self, context: str, texts: list[str], flags: dict[str, str]
    ) -> tuple[Ints, list[Ints]]:
        """Return the ids of the context, less the whitespace at its end, and those of each text.

        A text's tokens are those that follow as many as the context has by itself.
        """
        stripped = context.rstrip()
        context_ids = self._tokenizer.encode([stripped])[0].ids
        wholes = [joined.all_ids() for joined in self._tokenizer.encode_group(stripped, texts)]
        merged = []
        for index, ids in enumerate(wholes):
            if not np.array_equal(ids[: len(context_ids)], context_ids):
                merged.append(index)
        if merged and self._chat is not None:
            context_ids = self._shared_context(context, wholes)
        elif merged:
            flags["merged-choice"] = f"a token spans the prompt's end and choice {merged[-1]}"
        rests = [ids[len(context_ids) :] for ids in wholes]
        if not (self._start_text and stripped.startswith(self._start_text)):
            context_ids = np.concatenate([np.array(self._head, np.int64), context_ids])
        return context_ids, rests

    def _shared_context(self, context: str, wholes: list[Ints]) -> Ints:
        """Return the tokens of a chat's context that the sequences of all choices start with.

        A header's end can merge with what follows it, as a colon does with a line break. Counting
        tokens as lm-eval does would then put a choice after text that the template never writes.
        """
        ids = self._tokenizer.encode([context])[0].ids
        shared = min(common_length(ids.tolist(), whole.tolist()) for whole in wholes)
        return ids[:shared]

    def _part(self, context: Ints, rest: Ints, text: str, flags: dict[str, str]) -> Part:
        if not len(rest) or not len(context):
            raise BadRecord(
                f"{text[:40]!r} has no token of its own. Set task.delimiter to a space."
            )
        tokens = np.concatenate([context, rest])
        longest = self._longest
        if longest and len(rest) >= longest:
            raise BadRecord(
                f"a choice has {len(rest):,} tokens, and at most {longest - 1:,} fit in "
                f"data.max_length={longest}."
            )
        if longest and len(tokens) > longest:
            flags["truncated"] = (
                f"the first {len(tokens) - longest:,} tokens of its context were cut"
            )
            tokens = tokens[-longest:]
        if tokens.max() >= self._vocabulary.size:
            raise ConfigError(
                f"The tokenizer gives the id {tokens.max()}, but the model's ids end at "
                f"{self._vocabulary.size - 1}. Name the model's own tokenizer with model.tokenizer."
            )
        targets = np.arange(len(tokens)) >= len(tokens) - len(rest)
        return Part([Example(tokens, targets)], num_bytes=len(text.encode()))


def _head(tokenizer: TextTokenizer, bos: bool | None) -> list[int]:
    """Return the tokens that go before every context, for that value of `task.bos`."""
    if bos is False:
        return []
    if bos is None or tokenizer.head:
        return tokenizer.head
    if tokenizer.start is None:
        raise ConfigError("task.bos is true, but the tokenizer has no BOS or EOS token.")
    return [tokenizer.start]


def _grouped(pairs: list[tuple[str, str]]) -> dict[str, list[str]]:
    """Group the second text of each pair under its first."""
    groups: dict[str, list[str]] = defaultdict(list)
    for first, second in pairs:
        groups[first].append(second)
    return groups


def _spelled_size(row: Row) -> int:
    """Estimate the characters of all a row's sequences, each of which repeats the shots."""
    row = cast(ItemRow, row)
    if row.item is None:
        return row.size
    header = len(row.item.description)
    for shot in row.shots:
        question, answer = shot.pairs()[shot.gold]
        header += len(question) + len(answer)
    size = row.size
    for question, text in row.item.pairs():
        size += header + len(question) + len(text)
    return size
