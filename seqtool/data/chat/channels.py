"""Cut an assistant's turn into Harmony's channels, under any template."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from seqtool.data.chat.harmony import HEADER, TERMINATOR, read_header
from seqtool.data.chat.slots import SlotMap
from seqtool.data.chat.turns import Turn


class Stretch(NamedTuple):
    """A stretch is a range of characters in the render, all on one channel and of one weight."""

    start: int
    end: int
    channel: str
    said: str  # its text without headers and end-of-turn token: what bytes and words count
    weight: float = 1


def harmony_stretches(text: str, turn: Turn) -> list[Stretch]:
    """Cut a turn into its Harmony messages, each from its header through its terminator."""
    # The turn starts inside its first header, after the role.
    opening = max(text.rfind("<|start|>", 0, turn.start), 0)
    headers = list(HEADER.finditer(text, opening, turn.end))
    if not headers:
        return [Stretch(turn.start, turn.end, "final", text[turn.start : turn.stop])]
    edges = [turn.start, *(header.start() for header in headers[1:]), turn.end]
    stretches = []
    for header, (start, end) in zip(headers, pairwise(edges), strict=True):
        channel = read_header(header)["channel"]
        said = TERMINATOR.sub("", text[header.end() : end])
        stretches.append(Stretch(start, end, channel, said))
    return stretches


def plain_stretches(text: str, turn: Turn, slot_map: SlotMap, calls: bool) -> list[Stretch]:
    """Cut a turn that is not Harmony into its reasoning, if it has any, and its answer.

    Reasoning is analysis. The answer is commentary in a turn that `calls` tools, and else final.
    """
    thought_ends = []
    for number, _, end in slot_map.slots:
        piece = slot_map.fields[number]
        if piece.message == turn.message and piece.kind == "thought":
            thought_ends.append(end)
    answer_start = max(thought_ends, default=turn.start)
    if thought_ends or text[turn.start : turn.stop].lstrip().startswith("<think>"):
        tag_start = text.find("</think>", answer_start, turn.stop)
        if tag_start >= 0:
            rest = text[tag_start + len("</think>") : turn.stop]
            answer_start = turn.stop - len(rest.lstrip("\n"))
    channel = "commentary" if calls else "final"
    answer = Stretch(answer_start, turn.end, channel, text[answer_start : turn.stop])
    if answer_start == turn.start:
        return [answer]
    return [Stretch(turn.start, answer_start, "analysis", text[turn.start : answer_start]), answer]
