"""Find the span of each assistant turn, from after its header through its end-of-turn token.

Both are looked for only in the template's own text, between the slots, so nothing that a message
says can pass for one.
"""

from __future__ import annotations

from typing import NamedTuple

from seqtool.data.chat.delimiters import Delimiters
from seqtool.data.chat.messages import Message
from seqtool.data.chat.slots import SlotMap
from seqtool.errors import BadRecord


class Turn(NamedTuple):
    """A turn is the range of characters that a reply has in the render, after its header."""

    message: int
    start: int
    stop: int  # where its end-of-turn token starts; `end` if it has none
    end: int
    own_text: int  # where the message's own text starts, after any that the template adds


class TurnFinder:
    def __init__(self, delimiters: Delimiters) -> None:
        self.delimiters = delimiters
        self._headers = delimiters.headers
        self._full_headers = tuple(header for header in self._headers if header.strip())

    def find(self, messages: list[Message], text: str, slot_map: SlotMap) -> list[Turn]:
        """Find the assistant's turns in order, but for those that the template leaves out.

        A reply has two if the template writes its text after the results of its calls.
        """
        fields, slots, unmarked = slot_map
        owners = [fields[number].message for number, _, _ in slots]
        slots_of: dict[int, list[int]] = {}  # a message -> the indices of its slots
        for slot_index, owner in enumerate(owners):
            slots_of.setdefault(owner, []).append(slot_index)
        hidden = set()  # the messages with a text whose place is unknown
        for number in unmarked:
            if fields[number].text and fields[number].kind != "call":
                hidden.add(fields[number].message)

        turns: list[Turn] = []
        cursor = 0  # the end of the last turn
        following = 0  # the first slot after all those of the messages so far
        for index, message in enumerate(messages):
            indices = slots_of.get(index)
            if message["role"] != "assistant":
                if indices:
                    following = max(following, indices[0] + 1)
                continue
            if index in hidden:
                raise _unsure(index)
            if indices:
                if len(indices) > 1 and _repeats_a_field(indices, slot_map):
                    raise _unsure(index, "the template writes its text twice")
                runs = _runs(indices, owners, messages)
            elif any(field.message == index and field.text for field in fields):
                continue  # The template leaves this reply out.
            elif hidden:
                raise _unsure(index)
            else:
                runs = [(following, following)]  # The reply is empty, and lies between two slots.

            for first, after in runs:
                # The turn lies between `floor` and `ceiling`, where other text ends and starts.
                floor = cursor
                before = None
                if first:
                    _, _, previous_end = slots[first - 1]
                    floor = max(cursor, previous_end)
                    before = owners[first - 1]
                ceiling = len(text)
                if after < len(slots):
                    _, ceiling, _ = slots[after]
                if indices:
                    number, text_start, _ = slots[first]
                    _, _, text_end = slots[after - 1]
                    start = self._start(text, floor, text_start, messages, before, index)
                    if fields[number].kind == "content":
                        text_start -= _leading_space(message, text, text_start)
                else:
                    start = self._start_of_empty(text, floor, ceiling, index)
                    text_start = text_end = start
                stop, cursor = self._end(text, max(text_end, start), ceiling, message, index)
                turns.append(Turn(index, start, stop, cursor, text_start))
                following = after
        return turns

    def _start(
        self,
        text: str,
        floor: int,
        slot: int,
        messages: list[Message],
        before: int | None,
        index: int,
    ) -> int:
        """Find where the turn starts. `before` is the message with the last text before `slot`."""
        role = messages[index - 1]["role"] if index else None
        if before is not None and before > index:
            role = "tool"
        # A header can come again within the turn, so the whole prompt counts first.
        if before == index - 1 and role in ("user", "tool"):
            prompt = self.delimiters.prompt if role == "user" else self.delimiters.result_prompt
            whole = prompt and prompt.endswith(self._full_headers)
            if prompt and whole and text.startswith(prompt, floor, slot):
                return floor + len(prompt)

        start = self._end_of_last_header(text, floor, slot)
        if start is not None:
            return start
        if role == "assistant" and not text[floor:slot].strip():
            return floor
        if role == "tool" and before is not None and messages[before]["role"] == "assistant":
            return floor  # it goes on from text that the template wrote after the results
        if role == "tool":
            for ending in self.delimiters.result_endings:
                # Without a tag, the ending can also occur in a call's syntax, which comes later.
                search = text.rfind if len(ending.strip()) > 3 else text.find
                position = search(ending, floor, slot)
                if position >= 0:
                    return position + len(ending)
        raise _unsure(index, "no assistant header comes before it")

    def _end_of_last_header(self, text: str, floor: int, slot: int) -> int | None:
        """Find the furthest end of a header that starts between `floor` and `slot`."""
        ends = []
        for header in self._headers:
            # Whitespace alone cannot be told from a message's own, unless it is all there is.
            if not header.strip() and text[floor:slot] != header:
                continue
            reach = slot
            if "<think>" in header:  # A reply may bring the <think> that the prompt ends with.
                reach += len(header) - header.rfind("<think>")
            position = text.rfind(header, floor, reach)
            latest = slot - 1 if header else slot  # Only an empty header can start at the slot.
            if 0 <= position <= latest:
                ends.append(position + len(header))
        return max(ends, default=None)

    def _start_of_empty(self, text: str, floor: int, ceiling: int, index: int) -> int:
        """Find where an empty reply starts: after the first header, and the longest of those."""
        for headers in (self._headers, self.delimiters.result_endings[:1]):
            ends_by_start: dict[int, list[int]] = {}
            for header in headers:
                start = text.find(header, floor, ceiling)
                if start >= 0:
                    ends_by_start.setdefault(start, []).append(start + len(header))
            if ends_by_start:
                return max(ends_by_start[min(ends_by_start)])
        raise _unsure(index, "it is empty, and the template gives it no header")

    def _end(
        self, text: str, written: int, ceiling: int, message: Message, index: int
    ) -> tuple[int, int]:
        """Find the span of the end-of-turn token after `written`. It is empty if there is none."""
        if ceiling == len(text):
            ceiling = len(text.removesuffix(self.delimiters.epilogue))
        stop = self.delimiters.stop.search(text, written, ceiling)
        if stop:
            return stop.span()
        if isinstance(message["content"], str):
            content = message["content"]
        else:
            content = ""
        if "tool_calls" in message:
            ending = self.delimiters.call_ending
            position = text.rfind(ending, written, ceiling)
            if ending and position >= 0:
                end = position + len(ending)
                return end, end
            if not (content.strip() and text.endswith(content.strip(), 0, written)):
                raise _unsure(index, "its tool call has no end that can be found")
        trailing = _trailing_space(message)
        end = written
        if text.startswith(trailing, written):
            end += len(trailing)
        return end, end


def cut_off(turn: Turn, message: Message, text: str, slot_map: SlotMap) -> Turn:
    """Take the template's closing text off the turn of a reply whose sampling was cut off."""
    end = turn.stop
    if "tool_calls" not in message:  # a call that could be parsed was sampled to its end
        end = turn.start
        for number, _, slot_end in slot_map.slots:
            if slot_map.fields[number].text and turn.start < slot_end <= turn.stop:
                end = slot_end
        space = _trailing_space(message)
        if text.startswith(space, end, turn.stop):
            end += len(space)
    return turn._replace(stop=end, end=end)


def _repeats_a_field(indices: list[int], slot_map: SlotMap) -> bool:
    numbers = {slot_map.slots[slot_index][0] for slot_index in indices}
    return len(numbers) < len(indices)


def _runs(indices: list[int], owners: list[int], messages: list[Message]) -> list[tuple[int, int]]:
    """Group a reply's slots into ranges. Only the results of its calls may come between them."""
    first, last = indices[0], indices[-1]
    if _is_contiguous(indices):
        return [(first, last + 1)]
    reply = owners[first]
    between = []
    for slot_index in range(first, last):
        owner = owners[slot_index]
        if owner == reply:
            continue
        if owner < reply or messages[owner]["role"] != "tool":
            raise _unsure(reply)
        between.append(slot_index)
    if not _is_contiguous(between):
        raise _unsure(reply)
    return [(first, between[0]), (between[-1] + 1, last + 1)]


def _is_contiguous(ascending: list[int]) -> bool:
    return ascending[-1] - ascending[0] < len(ascending)


def _leading_space(message: Message, text: str, slot: int) -> int:
    """Measure the whitespace that the reply opens with, if the template kept it before `slot`."""
    content = message["content"]
    if isinstance(content, list):
        content = content[0].get("text", "")
    if not content or not content[0].isspace():
        return 0
    space = content[: len(content) - len(content.lstrip())]
    if text.endswith(space, 0, slot):
        return len(space)
    return 0


def _trailing_space(message: Message) -> str:
    content = message["content"]
    if not isinstance(content, str) or not content.strip():
        return ""
    return content.removeprefix(content.rstrip())


def _unsure(index: int, why: str = "the template rewrites or moves its text") -> BadRecord:
    return BadRecord(f"the assistant's turn in message {index} cannot be located: {why}")
