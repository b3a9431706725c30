"""Tokenise rendered chats in batches, and turn their scored stretches into token masks."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from operator import itemgetter

import numpy as np

from seqtool.config import DataConfig
from seqtool.data.cells import check_unicode
from seqtool.data.chat.conversation import Conversation
from seqtool.data.chat.harmony import CHANNELS, NO_CHANNEL
from seqtool.data.chat.processor import ProcessedChat, check_placeholders, process
from seqtool.data.chat.rendering import Rendered, Renderer
from seqtool.data.chat.replies import ChatTokens, followed_by, resolved_turns
from seqtool.data.tokenizer import Spans, TextTokenizer, common_length
from seqtool.errors import BadRecord, ConfigError, did_you_mean
from seqtool.types import TokenizerInfo

_SLICE = 128
# Held at once under `data.turns=each`, where each reply's render repeats the history
_MOST_CHARACTERS = 2**19
_TOO_DEEP = "a tool or its call is nested too deeply"
_START, _END = itemgetter(0), itemgetter(1)


class ChatEncoder:
    """The encoder turns conversations into tokens whose targets are the assistant's turns.

    `trains` applies the turns' weights, and looks for reasoning that the template leaves out.
    """

    def __init__(
        self,
        vocabulary: TokenizerInfo,
        tokenizer: TextTokenizer,
        data: DataConfig,
        offsets: bool,
        trains: bool = False,
    ) -> None:
        for channel in data.channels or ():
            if channel not in CHANNELS:
                raise ConfigError(
                    f"data.channels takes {', '.join(CHANNELS)}, not '{channel}'."
                    + did_you_mean(str(channel), CHANNELS)
                )
        self._tokenizer = tokenizer
        self._processor = vocabulary.processor
        self._bos_text = vocabulary.tokenizer.bos_token
        self._added_ids: set[int] = set()
        if tokenizer.has_offsets:
            self._added_ids = set(vocabulary.tokenizer.added_tokens_decoder)
        self._renderer = Renderer(vocabulary, data, trains)
        self._offsets = offsets
        self._turns = resolved_turns(data, vocabulary, trains)

    def encode(self, conversations: Sequence[Conversation]) -> list[ChatTokens | BadRecord]:
        """Return a result for each conversation. A model without a template is a ConfigError."""
        records = self.encode_records([[conversation] for conversation in conversations])
        return [sides[0] for sides in records]

    def encode_records(
        self, records: Sequence[Sequence[Conversation]]
    ) -> list[list[ChatTokens | BadRecord]]:
        """Do as `encode` does, for records with several sides, such as pairs.

        `data.turns=auto` decides for a whole record, so that its sides are rendered alike.
        """
        if self._turns == "each":
            return _by_record(self._reply_by_reply, records)
        results = _by_record(self._whole_chats, records)
        if self._turns == "auto":
            losing = [index for index, sides in enumerate(results) if _loses_reasoning(sides)]
            again = _by_record(self._reply_by_reply, [records[index] for index in losing])
            for index, sides in zip(losing, again, strict=True):
                results[index] = sides
        return results

    def _whole_chats(self, conversations: Sequence[Conversation]) -> list[ChatTokens | BadRecord]:
        if self._processor is not None:
            with self._tokenizer.settings_kept():
                return [self._try_processor(self._render(chat)) for chat in conversations]
        results: list[ChatTokens | BadRecord] = []
        # The tokenizer lets go of the GIL, so it works on one slice while the next is rendered.
        with ThreadPoolExecutor(1) as worker:
            slices = []
            for start in range(0, len(conversations), _SLICE):
                renders = [self._render(chat) for chat in conversations[start : start + _SLICE]]
                job = worker.submit(self._tokenizer.encode_spanned, _texts_of(renders))
                slices.append((renders, job))
            for renders, job in slices:
                results += self._mask_all(renders, job.result())
        return results

    def _render(self, conversation: Conversation) -> Rendered | BadRecord:
        try:
            rendered = self._renderer.render(conversation)
            check_unicode(rendered.text, "the rendered chat")
        except BadRecord as error:
            return error
        except RecursionError:
            return BadRecord(_TOO_DEEP)
        return rendered

    def _reply_by_reply(
        self, conversations: Sequence[Conversation]
    ) -> list[ChatTokens | BadRecord]:
        """Render each reply on its own, and merge those of a chat. A chat's first error wins."""
        results: dict[int, ChatTokens | BadRecord] = {}
        for renders in self._reply_slices(conversations):
            numbers, rendered = zip(*renders, strict=True)
            for number, reply in zip(numbers, self._tokenised(rendered), strict=True):
                so_far = results.get(number)
                if isinstance(so_far, ChatTokens) and isinstance(reply, ChatTokens):
                    results[number] = followed_by(so_far, reply)
                elif not isinstance(so_far, BadRecord):
                    results[number] = reply
        return list(results.values())

    def _reply_slices(
        self, conversations: Sequence[Conversation]
    ) -> Iterator[list[tuple[int, Rendered | BadRecord]]]:
        """Yield slices of renders, with their conversations' numbers. Each has at least one."""
        renders: list[tuple[int, Rendered | BadRecord]] = []
        size = 0
        for number, conversation in enumerate(conversations):
            try:
                for rendered in self._renderer.render_replies(conversation):
                    check_unicode(rendered.text, "the rendered chat")
                    renders.append((number, rendered))
                    size += len(rendered.text)
                    if size > _MOST_CHARACTERS or len(renders) >= _SLICE or rendered.images:
                        yield renders
                        renders, size = [], 0
            except BadRecord as error:
                renders.append((number, error))
            except RecursionError:
                renders.append((number, BadRecord(_TOO_DEEP)))
        if renders:
            yield renders

    def _tokenised(self, renders: Sequence[Rendered | BadRecord]) -> list[ChatTokens | BadRecord]:
        if self._processor is not None:
            with self._tokenizer.settings_kept():
                return [self._try_processor(rendered) for rendered in renders]
        return self._mask_all(renders, self._tokenizer.encode_spanned(_texts_of(renders)))

    def _mask_all(
        self,
        renders: Sequence[Rendered | BadRecord],
        tokenised: Iterator[tuple[list[int], Spans | None]],
    ) -> list[ChatTokens | BadRecord]:
        """Mask each good render with the next ids of `tokenised`. Errors keep their places."""
        results: list[ChatTokens | BadRecord] = []
        for rendered in renders:
            if isinstance(rendered, Rendered):
                ids, offsets = next(tokenised)
                results.append(self._masked(rendered, ids, offsets))
            else:
                results.append(rendered)
        return results

    def _try_processor(self, rendered: Rendered | BadRecord) -> ChatTokens | BadRecord:
        if not isinstance(rendered, Rendered):
            return rendered
        try:
            return self._through_processor(rendered)
        except BadRecord as error:
            return error

    def _through_processor(self, rendered: Rendered) -> ChatTokens:
        check_placeholders(self._processor, rendered.text, len(rendered.images))
        # A processor lets the tokenizer add BOS where the template has none.
        add_special_tokens = not (self._bos_text and rendered.text.startswith(self._bos_text))
        processed = None
        if rendered.images:
            processed = process(self._processor, rendered.text, rendered.images, add_special_tokens)
            _move_to(processed, rendered)
        ((ids, offsets),) = self._tokenizer.encode_spanned([rendered.text])
        head: list[int] = []
        tail: list[int] = []
        if add_special_tokens:
            head = self._tokenizer.head
            tail = self._tokenizer.tail
        ids = head + ids + tail
        if offsets is None or (processed and ids != processed.ids):
            raise BadRecord("the processor's tokens cannot be matched with the chat's text")
        length = len(rendered.text)
        offsets = [(0, 0)] * len(head) + offsets + [(length, length)] * len(tail)
        chat = self._masked(rendered, ids, offsets)
        chat.added = len(head)
        if processed:
            chat.images = processed.tensors
            chat.image_tokens = np.zeros(len(ids), np.bool_)
            for start, end in processed.spans:
                first, last = _overlapping(offsets, start, end)
                chat.image_tokens[first:last] = True
            chat.targets &= ~chat.image_tokens
        return chat

    def _masked(self, rendered: Rendered, ids: list[int], offsets: Spans | None) -> ChatTokens:
        """Make targets of the tokens that overlap the render's scored stretches."""
        text, flags = rendered.text, rendered.flags
        targets = np.zeros(len(ids), np.bool_)
        channels = [NO_CHANNEL] * len(ids) if rendered.has_channels else None
        stops = []
        weights = None
        num_bytes = num_words = 0
        previous_end = -1
        for start, end, channel, said, weight in rendered.stretches:
            if start == end:
                continue
            if offsets is None:
                first, last, merged = self._by_prefixes(text, ids, start, end)
            else:
                first, last, merged = self._by_offsets(text, ids, offsets, start, end)
            # A token that holds only the template's text is no fault of the data.
            if (
                merged
                and start != previous_end
                and self._holds_reply(rendered, ids, offsets, first, start)
            ):
                flags["boundary-merge"] = f"the token {merged!r} spans the start of a reply"
            targets[first:last] = True
            if channels is not None:
                channels[first:last] = [channel] * (last - first)
            if weight != 1:
                if weights is None:
                    weights = np.ones(len(ids), np.float32)
                weights[first:last] = weight
            if end in rendered.turn_ends:
                stops.append(last - 1)
            num_bytes += len(said.encode())
            num_words += len(said.split())
            previous_end = end
        targets[:1] = False  # Nothing comes before the first token to predict it from.
        if len(ids) > 1 and ids[0] == ids[1] == self._tokenizer.bos:
            flags["double-bos"] = "the rendered chat starts with two BOS tokens"
        return ChatTokens(
            np.array(ids, np.int64),
            targets,
            text,
            size=(num_bytes, num_words),
            head=self._head_length(ids),
            stops=tuple(stops),
            offsets=np.array(offsets, np.int64) if self._offsets and offsets else None,
            channels=channels,
            weights=weights,
            flags=flags,
            reply=rendered.reply,
        )

    def _holds_reply(
        self, rendered: Rendered, ids: list[int], offsets: Spans | None, first: int, start: int
    ) -> bool:
        """Tell whether token `first` reaches the message's own text, in the turn from `start`."""
        own_text = start + rendered.own_texts.get(start, 0)
        if offsets is not None:
            return offsets[first][1] > own_text or own_text <= start
        ((before, _),) = self._tokenizer.encode_spanned([rendered.text[:own_text]])
        return common_length(before, ids) <= first

    def _head_length(self, ids: list[int]) -> int:
        """Count the leading tokens that are BOS. One that opens every turn is a header instead."""
        head, bos = self._tokenizer.head, self._tokenizer.bos
        if head and ids[: len(head)] == head:
            return len(head)
        if ids[:1] == [bos] and ids.count(ids[0]) == 1:
            return 1
        return 0

    def _by_offsets(
        self, text: str, ids: list[int], offsets: Spans, start: int, end: int
    ) -> tuple[int, int, str | None]:
        """Find the range of tokens that text[start:end] has.

        The third value is the text of the first token if that reaches into the header.
        """
        first, last = _overlapping(offsets, start, end)
        if first == last:
            return first, last, None
        token_start, token_end = offsets[first]
        if text[token_start:start] in ("", " "):
            return first, last, None  # A space goes with the word after it, in any text.
        token = text[token_start:token_end]
        # A header's own token can swallow the whitespace after it.
        if ids[first] in self._added_ids and token.strip() and not text[start:token_end].strip():
            return first + 1, last, None
        return first, last, token

    def _by_prefixes(
        self, text: str, ids: list[int], start: int, end: int
    ) -> tuple[int, int, str | None]:
        """Do as `_by_offsets` does, for a tokenizer that gives no offsets."""
        (before, _), (through, _) = self._tokenizer.encode_spanned([text[:start], text[:end]])
        first = common_length(before, ids)
        last = common_length(through, ids)
        if last < len(through):  # A token spans the end of the stretch, and counts as part of it.
            last += 1
        if first < len(before) and not text.endswith(" ", 0, start):
            return first, last, self._tokenizer.decode(ids[first : first + 1])
        return first, last, None


def _by_record(
    encode: Callable[[Sequence[Conversation]], list[ChatTokens | BadRecord]],
    records: Sequence[Sequence[Conversation]],
) -> list[list[ChatTokens | BadRecord]]:
    """Encode the sides of all records in one batch, and hand each record its results."""
    results = iter(encode(list(chain.from_iterable(records))))
    return [list(islice(results, len(sides))) for sides in records]


def _texts_of(renders: Sequence[Rendered | BadRecord]) -> list[str]:
    return [rendered.text for rendered in renders if isinstance(rendered, Rendered)]


def _loses_reasoning(sides: list[ChatTokens | BadRecord]) -> bool:
    return any(isinstance(side, ChatTokens) and "lost-reasoning" in side.flags for side in sides)


def _overlapping(offsets: Spans, start: int, end: int) -> tuple[int, int]:
    """Find the range of tokens that overlap the characters from `start` to `end`."""
    first = bisect_right(offsets, start, key=_END)
    return first, bisect_left(offsets, end, first, key=_START)


def _move_to(processed: ProcessedChat, rendered: Rendered) -> None:
    """Give `rendered` the processor's text, and shift all its positions to match."""
    rendered.text = processed.text
    rendered.own_texts = {
        processed.moved(start): count for start, count in rendered.own_texts.items()
    }
    rendered.turn_ends = [processed.moved(end) for end in rendered.turn_ends]
    rendered.stretches = [
        stretch._replace(start=processed.moved(stretch.start), end=processed.moved(stretch.end))
        for stretch in rendered.stretches
    ]
