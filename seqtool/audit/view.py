"""Batches and records cut into segments of targets, context and padding, for people to look at."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from seqtool.types import Batch, Bools, EncodedRecord, Example, Ints, Row, example_name

ROLES = ("context", "target", "padding", "scored padding", "shared")
_PADDING, _SHARED = ROLES.index("padding"), ROLES.index("shared")
_LONG_REPEAT = 4
_MOST_SHOWN_TOKENS = 2**20  # of a record; at stride 1 it has a whole window for each of its tokens


class Member(NamedTuple):
    """An example, and where it came from."""

    example: Example
    record: EncodedRecord
    dataset: str
    part: str  # such as "row 3, rejected"; a part's windows share this one string
    window: int  # its number within the part, as `placed_examples` gives it

    @property
    def name(self) -> str:
        return self.part + example_name(self.window)


def members_of(record: EncodedRecord, dataset: str) -> list[Member]:
    names = [f"row {record.row.index}{record.part_name(n)}" for n in range(len(record.parts))]
    return [Member(e, record, dataset, names[part], n) for e, part, n in record.placed_examples()]


@dataclass(slots=True)
class Grid:
    """A collator's batch, whatever its field names."""

    ids: Ints  # [B, T]
    targets: Bools  # [B, T] unshifted
    paths: list[Ints]  # for each member, the flat positions of its tokens


@dataclass(slots=True)
class Segment:
    """Neighbouring tokens that have one role."""

    role: str
    tokens: list[int]
    before: list[int]  # some tokenizers decode a leading space only after another token

    def text(self, tokenizer: Any, most: int | None = None) -> list[str | int]:
        """The text in pieces, between which a number stands for that many tokens left out."""
        if most is not None and len(self.tokens) > most + most // 2:
            head, tail = self.tokens[: most // 2], self.tokens[-(most // 2) :]
            left_out = len(self.tokens) - len(head) - len(tail)
            before_tail = [self.tokens[-len(tail) - 1]]
            return [
                *_pieces(tokenizer, self.before, head),
                left_out,
                *_pieces(tokenizer, before_tail, tail),
            ]
        return _pieces(tokenizer, self.before, self.tokens)


def _pieces(tokenizer: Any, before: list[int], tokens: list[int]) -> list[str | int]:
    """Decode `tokens`, with a long repeat (padding, an image) as one token and a count."""
    pieces: list[str | int] = []
    pending: list[int] = []
    for token, same in groupby(tokens):
        count = len(list(same))
        pending += [token] * (count if count < _LONG_REPEAT else 1)
        if count >= _LONG_REPEAT:
            pieces += [_decode(tokenizer, before, pending), count - 1]
            before, pending = [token], []
    return [*pieces, _decode(tokenizer, before, pending)] if pending else pieces


def _decode(tokenizer: Any, before: list[int], tokens: list[int]) -> str:
    both = before + tokens
    if tokenizer is None or min(both) < 0 or max(both) >= len(tokenizer):
        return " ".join(map(str, tokens))
    lead, whole, alone = (
        str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        for ids in (before, both, tokens)
    )
    return whole.removeprefix(lead) if whole.startswith(lead) else alone


@dataclass(slots=True)
class SequenceView:
    """One sequence."""

    row: int
    name: str
    segments: list[Segment]

    def count(self, *roles: str) -> int:
        return sum(len(segment.tokens) for segment in self.segments if segment.role in roles)


@dataclass(slots=True)
class View:
    """A batch, or a record that was asked for."""

    order: tuple[int, ...]
    title: str
    lines: list[SequenceView]
    whole: bool = False  # asked for, so no sequence of it is shortened


def show_record(record: EncodedRecord) -> View:
    members, lines, shown = members_of(record, ""), [], 0
    for member in members:
        if shown >= _MOST_SHOWN_TOKENS:
            break
        targets = member.example.targets
        lines.append(_line(member, member.example.tokens, targets.astype(np.int64)))
        shown += len(targets)
    title = _named(record.row) + ("" if record.error is None else f": {record.error}")
    if len(lines) < len(members):
        title += f", the first {len(lines):,} of its {len(members):,} sequences"
    return View((record.row.index,), title, lines, whole=True)


def _named(row: Row) -> str:
    return f"Row {row.index} ({row.place})"


def show_batch(order: tuple[int, ...], members: Sequence[Member], batch: Batch) -> View:
    """The engine's batch. Tokens from a sequence's last target on are shown, though not fed."""
    ids = batch.input_ids.numpy().ravel()
    rows, width = batch.input_ids.shape
    packed = batch.visible_until is not None
    lines, end = [], 0
    for index, (member, path) in enumerate(zip(members, batch.paths, strict=True)):
        roles = member.example.targets.astype(np.int64)
        roles[: len(path)][(path < end) & (roles[: len(path)] == 0)] = _SHARED
        end = max(end, int(path[-1]) + 1)
        if packed:
            left, right = ids[:0], ids[end if index == len(members) - 1 else width :]
        else:
            left, right = ids[index * width : path[0]], ids[end : (index + 1) * width]
        tokens = np.concatenate([left, member.example.tokens, right])
        roles = np.pad(roles, (len(left), len(right)), constant_values=_PADDING)
        lines.append(_line(member, tokens, roles))
    return View(order, _title(packed, rows, width, len(lines)), lines)


def show_grid(order: tuple[int, ...], members: Sequence[Member], grid: Grid) -> View:
    """A collator's own batch, as it came out."""
    rows, width = grid.ids.shape
    packed = rows < len(members)
    roles = grid.targets.ravel() + _PADDING
    roles[np.concatenate(grid.paths)] -= _PADDING
    lines = []
    for member, path in zip(members, grid.paths, strict=True):
        start = path[0] if packed else path[0] - path[0] % width
        end = path[-1] + 1 if packed and path is not grid.paths[-1] else start + width
        lines.append(_line(member, grid.ids.ravel()[start:end], roles[start:end]))
    return View(order, _title(packed, rows, width, len(lines)), lines)


def _title(packed: bool, rows: int, width: int, sequences: int) -> str:
    if packed:
        return f"A packed batch: {sequences:,} sequence{'s' * (sequences > 1)}, {width:,} positions"
    return f"A padded batch: {rows:,} × {width:,} positions"


def _line(member: Member, tokens: Ints, roles: Ints) -> SequenceView:
    cuts = [0, *(np.flatnonzero(np.diff(roles)) + 1), len(tokens)] if len(tokens) else []
    segments = [
        Segment(ROLES[roles[start]], tokens[start:end].tolist(), tokens[:start][-1:].tolist())
        for start, end in pairwise(cuts)
    ]
    return SequenceView(member.record.row.index, member.name, segments)
