"""The span of each assistant turn: from after its header through its end-of-turn token.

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
    message: int
    start: int
    stop: int  # where its end-of-turn token starts; `end` if it has none
    end: int
    own_text: int  # where the message's own text starts, after any that the template adds


class TurnFinder:
    def __init__(self, delimiters: Delimiters) -> None:
        self.delimiters = delimiters
        self._headers = delimiters.headers
        self._full_headers = tuple(filter(str.strip, self._headers))

    def find(self, messages: list[Message], text: str, slot_map: SlotMap) -> list[Turn]:
        """The assistant's turns in order, but for those that the template leaves out.

        A reply has two if the template writes its text after the results of its calls.
        """
        fields, slots, unmarked = slot_map
        owners = [fields[number].message for number, _, _ in slots]
        owned: dict[int, list[int]] = {}  # a message -> the indices of its slots
        for at, owner in enumerate(owners):
            owned.setdefault(owner, []).append(at)
        hidden = unmarked and {
            fields[n].message for n in unmarked if fields[n].text and fields[n].kind != "call"
        }

        turns: list[Turn] = []
        cursor = 0  # the end of the last turn
        following = 0  # the first slot after all those of the messages so far
        for index, message in enumerate(messages):
            own = owned.get(index)
            if message["role"] != "assistant":
                following = max(following, own[0] + 1) if own else following
                continue
            if index in hidden:
                raise _unsure(index)
            if own and len(own) > 1 and len({slots[at][0] for at in own}) < len(own):
                raise _unsure(index, "the template writes its text twice")
            if not own and any(f.message == index and f.text for f in fields):
                continue
            if not own and hidden:
                raise _unsure(index)
            for first, after in _runs(own, owners, messages) if own else [(following, following)]:
                floor = max(cursor, slots[first - 1][2] if first else 0)
                ceiling = slots[after][1] if after < len(slots) else len(text)
                if own:
                    slot, written = slots[first][1], slots[after - 1][2]
                    before = owners[first - 1] if first else None
                    start = self._start(text, floor, slot, messages, before, index)
                    if fields[slots[first][0]].kind == "content":
                        slot -= _leading_space(message, text, slot)
                else:
                    start = slot = written = self._start_of_empty(text, floor, ceiling, index)
                stop, cursor = self._end(text, max(written, start), ceiling, message, index)
                turns.append(Turn(index, start, stop, cursor, slot))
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
        """Where the turn starts. `before` is the message whose text comes last before `slot`."""
        role = messages[index - 1]["role"] if index else None
        if before is not None and before > index:
            role = "tool"
        # A header can come again within the turn, so the whole prompt counts first.
        if before == index - 1 and role in ("user", "tool"):
            prompt = self.delimiters.prompt if role == "user" else self.delimiters.result_prompt
            whole = prompt and prompt.endswith(self._full_headers)
            if prompt and whole and text.startswith(prompt, floor, slot):
                return floor + len(prompt)

        start = -1
        for header in self._headers:
            # Whitespace alone cannot be told from a message's own, unless it is all there is.
            known = header.strip() or text[floor:slot] == header
            # A reply may bring the <think> that the prompt ends with.
            reach = slot + len(header) - header.rfind("<think>") if "<think>" in header else slot
            if known and 0 <= (at := text.rfind(header, floor, reach)) < slot + (not header):
                start = max(start, at + len(header))
        if start >= 0:
            return start
        if role == "assistant" and not text[floor:slot].strip():
            return floor
        if role == "tool" and before is not None and messages[before]["role"] == "assistant":
            return floor  # it goes on from text that the template wrote after the results
        for ending in self.delimiters.result_endings if role == "tool" else ():
            # Without a tag, the ending can also occur in a call's syntax, which comes later.
            search = text.rfind if len(ending.strip()) > 3 else text.find
            if (at := search(ending, floor, slot)) >= 0:
                return at + len(ending)
        raise _unsure(index, "no assistant header comes before it")

    def _start_of_empty(self, text: str, floor: int, ceiling: int, index: int) -> int:
        for headers in (self._headers, self.delimiters.result_endings[:1]):
            found = [(text.find(header, floor, ceiling), -len(header)) for header in headers]
            if found := [pair for pair in found if pair[0] >= 0]:
                at, minus_length = min(found)
                return at - minus_length
        raise _unsure(index, "it is empty, and the template gives it no header")

    def _end(
        self, text: str, written: int, ceiling: int, message: Message, index: int
    ) -> tuple[int, int]:
        if ceiling == len(text):
            ceiling = len(text.removesuffix(self.delimiters.epilogue))
        stop = self.delimiters.stop.search(text, written, ceiling)
        if stop:
            return stop.span()
        content = message["content"] if isinstance(message["content"], str) else ""
        if "tool_calls" in message:
            ending = self.delimiters.call_ending
            if ending and (at := text.rfind(ending, written, ceiling)) >= 0:
                return at + len(ending), at + len(ending)
            if not (content.strip() and text.endswith(content.strip(), 0, written)):
                raise _unsure(index, "its tool call has no end that can be found")
        trailing = _trailing_space(message)
        end = written + len(trailing) if text.startswith(trailing, written) else written
        return end, end


def cut_off(turn: Turn, message: Message, text: str, slot_map: SlotMap) -> Turn:
    """The turn of a reply whose sampling was cut off, without what the template closes it with."""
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


def _runs(own: list[int], owners: list[int], messages: list[Message]) -> list[tuple[int, int]]:
    """The ranges of a reply's slots. Only the results of its calls may come between them."""
    if own[-1] - own[0] < len(own):
        return [(own[0], own[-1] + 1)]
    index = owners[own[0]]
    between = [at for at in range(own[0], own[-1]) if owners[at] != index]
    results = all(owners[at] > index and messages[owners[at]]["role"] == "tool" for at in between)
    if not results or between[-1] - between[0] >= len(between):
        raise _unsure(index)
    return [(own[0], between[0]), (between[-1] + 1, own[-1] + 1)]


def _leading_space(message: Message, text: str, slot: int) -> int:
    """How much whitespace the reply opens with, if the template kept it before `slot`."""
    content = message["content"]
    if isinstance(content, list):
        content = content[0].get("text", "")
    if not content or not content[0].isspace():
        return 0
    space = content[: len(content) - len(content.lstrip())]
    return len(space) if text.endswith(space, 0, slot) else 0


def _trailing_space(message: Message) -> str:
    content = message["content"]
    if not isinstance(content, str) or not content.strip():
        return ""
    return content.removeprefix(content.rstrip())


def _unsure(index: int, why: str = "the template rewrites or moves its text") -> BadRecord:
    return BadRecord(f"the assistant's turn in message {index} cannot be located: {why}")
