"""The views of `train.samples`: held-out prompts, with the replies before and after training."""

from __future__ import annotations

from collections.abc import Sequence

from seqtool.errors import counted
from seqtool.report.formats import capitalised, label, one_line
from seqtool.report.tables import Result
from seqtool.report.views import (
    Card,
    Cell,
    Column,
    Grid,
    Heading,
    Note,
    Quote,
    Row,
    Stack,
    Table,
    View,
)

_TIMES = ("before", "after")
# train.json has the whole texts. These are the most characters that each medium shows of one.
_MOST_PRINTED = 200
_MOST_ON_PAGE = 4000


def sample_views(samples: Sequence[Result]) -> list[View]:
    """Return a card for each of train.json's `result.samples`, and how many replies stopped."""
    if not samples:
        return []
    views: list[View] = [Heading("Replies", "greedy, to held-out prompts", only="page")]
    for sample in samples:
        heading = Heading(f"{label(sample['dataset'])}, record {sample['index']:,}")
        views.append(Card([heading, _printed(sample), *_on_page(sample)]))
    before = sum(sample["before"]["stopped"] for sample in samples)
    after = sum(sample["after"]["stopped"] for sample in samples)
    summary = f"Replies that stopped by themselves: {after} of {len(samples)}, and {before} before."
    return [*views, Note(summary, "plain")]


def _printed(sample: Result) -> Table:
    prompt = one_line(_end_of(_question(sample), _MOST_PRINTED).strip(" "))
    rows = []
    for when in _TIMES:
        reply = sample[when]
        text = one_line(_start_of(reply["text"], _MOST_PRINTED).strip(" "))
        rows.append(Row([when, Cell(text, aside=f"({_ending(reply)})")]))
    return Table([Column("prompt", "name"), Column(prompt, "quote")], rows, only="terminal")


def _on_page(sample: Result) -> list[View]:
    replies: list[View] = []
    for when in _TIMES:
        reply = sample[when]
        caption = Note(f"{capitalised(when)} training: {_ending(reply)}")
        replies.append(Stack([caption, Quote(_start_of(reply["text"], _MOST_ON_PAGE))]))
    prompt = Quote("", _end_of(_question(sample), _MOST_ON_PAGE))
    return [prompt, Grid(replies, only="page")]


def _question(sample: Result) -> str:
    return str(sample.get("last_message", sample["prompt"]))


def _ending(reply: Result) -> str:
    tokens = counted(reply["tokens"], "token")
    if reply["stopped"]:
        return f"stopped after {tokens}"
    return f"had not stopped after {tokens}"


def _start_of(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


def _end_of(text: str, most: int) -> str:
    return text if len(text) <= most else f"…{text[-most:]}"
