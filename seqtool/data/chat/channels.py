"""Cut an assistant's turn into Harmony's channels, under any template."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from seqtool.data.chat.harmony import HEADER, TERMINATOR, read_header
from seqtool.data.chat.slots import SlotMap
from seqtool.data.chat.turns import Turn


class Stretch(NamedTuple):
    start: int
    end: int
    channel: str
    said: str  # its text without headers and end-of-turn token: what bytes and words count
    weight: float = 1


def harmony_stretches(text: str, turn: Turn) -> list[Stretch]:
    """One for each Harmony message of the turn, from its header through its terminator."""
    # The turn starts inside its first header, after the role.
    opening = max(text.rfind("<|start|>", 0, turn.start), 0)
    headers = list(HEADER.finditer(text, opening, turn.end))
    if not headers:
        return [Stretch(turn.start, turn.end, "final", text[turn.start : turn.stop])]
    edges = [turn.start, *(header.start() for header in headers[1:]), turn.end]
    return [
        Stretch(start, end, read_header(h)["channel"], TERMINATOR.sub("", text[h.end() : end]))
        for h, (start, end) in zip(headers, pairwise(edges), strict=True)
    ]


def plain_stretches(text: str, turn: Turn, slot_map: SlotMap, calls: bool) -> list[Stretch]:
    """Reasoning is analysis. The rest is commentary in a turn that calls tools, else final."""
    thoughts = [
        end
        for number, _, end in slot_map.slots
        if slot_map.fields[number][:2] == (turn.message, "thought")
    ]
    edge = max(thoughts, default=turn.start)
    opened = thoughts or text[turn.start : turn.stop].lstrip().startswith("<think>")
    if opened and (tag := text.find("</think>", edge, turn.stop)) >= 0:
        rest = text[tag + len("</think>") : turn.stop]
        edge = turn.stop - len(rest.lstrip("\n"))
    answer = Stretch(edge, turn.end, "commentary" if calls else "final", text[edge : turn.stop])
    if edge == turn.start:
        return [answer]
    return [Stretch(turn.start, edge, "analysis", text[turn.start : edge]), answer]
