"""Cut batches and records into segments of targets, context and padding, for people to look at."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from seqtool.data.records.trainer_batches import BatchRow
from seqtool.types import Batch, Bools, EncodedRecord, Example, Ints, example_name

# The order matters: a target's role is 1 more than that of the same position without a target.
ROLES = ("context", "target", "padding", "scored padding", "shared")
_PADDING = ROLES.index("padding")
_SHARED = ROLES.index("shared")
_LONG_REPEAT = 4
# A record needs this limit, since at stride 1 it has a whole window for each of its tokens.
_MOST_SHOWN_TOKENS = 2**20


class Member(NamedTuple):
    """A member of a batch is an example, and where it came from."""

    example: Example
    record: EncodedRecord
    dataset: str
    part: str  # such as "row 3, rejected"; a part's windows share this one string
    window: int  # its number within the part, as `placed_examples` gives it

    @property
    def name(self) -> str:
        return self.part + example_name(self.window)


def members_of(record: EncodedRecord, dataset: str) -> list[Member]:
    part_names = [
        f"row {record.row.index}{record.part_name(part)}" for part in range(len(record.parts))
    ]
    return [
        Member(example, record, dataset, part_names[part], window)
        for example, part, window in record.placed_examples()
    ]


@dataclass(slots=True)
class Grid:
    """A grid holds a collator's batch, whatever its field names."""

    ids: Ints  # [B, T]
    targets: Bools  # [B, T] unshifted
    paths: list[Ints]  # for each member, the flat positions of its tokens


@dataclass(slots=True)
class Segment:
    """A segment is a run of neighbouring tokens that have one role."""

    role: str
    tokens: list[int]
    before: list[int]  # Some tokenizers decode a leading space only after another token.

    def text(self, tokenizer: Any, most: int | None = None) -> list[str | int]:
        """Return the text in pieces, between which a number stands for so many tokens left out."""
        is_one_repeat = len(set(self.tokens)) == 1  # Padding needs no more than its count.
        if most is None or len(self.tokens) <= most + most // 2 or is_one_repeat:
            return _pieces(tokenizer, self.before, self.tokens)
        head = self.tokens[: most // 2]
        tail = self.tokens[-(most // 2) :]
        left_out = len(self.tokens) - len(head) - len(tail)
        before_tail = [self.tokens[-len(tail) - 1]]
        return [
            *_pieces(tokenizer, self.before, head),
            left_out,
            *_pieces(tokenizer, before_tail, tail),
        ]


def _pieces(tokenizer: Any, before: list[int], tokens: list[int]) -> list[str | int]:
    """Decode `tokens`, with a long repeat (padding, an image) as one token and a count."""
    pieces: list[str | int] = []
    pending: list[int] = []
    for token, repeats in groupby(tokens):
        count = len(list(repeats))
        if count < _LONG_REPEAT:
            pending += [token] * count
            continue
        pending.append(token)
        pieces += [_decode(tokenizer, before, pending), count - 1]
        before = [token]
        pending = []
    if pending:
        pieces.append(_decode(tokenizer, before, pending))
    return pieces


def _decode(tokenizer: Any, before: list[int], tokens: list[int]) -> str:
    """Decode `tokens` as they read after `before`. If that cannot be done, write out their ids."""
    both = before + tokens
    if tokenizer is None or min(both) < 0 or max(both) >= len(tokenizer):
        return " ".join(map(str, tokens))

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    lead = decode(before)
    whole = decode(both)
    return whole.removeprefix(lead) if whole.startswith(lead) else decode(tokens)


@dataclass(slots=True)
class SequenceView:
    """A sequence view shows one sequence, segment by segment."""

    row: int
    name: str
    segments: list[Segment]

    def count(self, *roles: str) -> int:
        return sum(len(segment.tokens) for segment in self.segments if segment.role in roles)


@dataclass(slots=True)
class View:
    """A view shows a batch, or a record that was asked for."""

    order: tuple[int, ...]
    title: str
    lines: list[SequenceView]
    whole: bool = False  # asked for, so no sequence of it is shortened


def show_record(record: EncodedRecord) -> View:
    members = members_of(record, "")
    lines: list[SequenceView] = []
    shown = 0
    for member in members:
        if shown >= _MOST_SHOWN_TOKENS:
            break
        targets = member.example.targets
        lines.append(_line(member, member.example.tokens, targets.astype(np.int64)))
        shown += len(targets)
    title = f"Row {record.row.index} ({record.row.place})"
    if record.error is not None:
        title += f": {record.error}"
    if len(lines) < len(members):
        title += f", the first {len(lines):,} of its {len(members):,} sequences"
    return View((record.row.index,), title, lines, whole=True)


def show_batch(order: tuple[int, ...], members: Sequence[Member], batch: Batch) -> View:
    """Show the engine's batch. Tokens from a sequence's last target on appear, though not fed."""
    ids = batch.input_ids.numpy().ravel()
    rows, width = batch.input_ids.shape
    packed = batch.visible_until is not None
    lines: list[SequenceView] = []
    end = 0  # the flat position after the last token so far
    for index, (member, path) in enumerate(zip(members, batch.paths, strict=True)):
        roles = member.example.targets.astype(np.int64)
        # A position before `end` belongs to an earlier member too, so it is a shared prefix.
        fed_roles = roles[: len(path)]
        fed_roles[(path < end) & (fed_roles == 0)] = _SHARED
        end = max(end, int(path[-1]) + 1)
        if packed:
            # A packed row has its padding after its last member.
            left = ids[:0]
            right = ids[end:] if index == len(members) - 1 else ids[width:]
        else:
            left = ids[index * width : path[0]]
            right = ids[end : (index + 1) * width]
        tokens = np.concatenate([left, member.example.tokens, right])
        roles = np.pad(roles, (len(left), len(right)), constant_values=_PADDING)
        lines.append(_line(member, tokens, roles))
    return View(order, _title(packed, rows, width, len(lines)), lines)


def show_grid(order: tuple[int, ...], members: Sequence[Member], grid: Grid) -> View:
    """Show a collator's own batch, as it came out."""
    rows, width = grid.ids.shape
    packed = rows < len(members)
    # Every position is padding, scored or not, unless it is on a member's path.
    roles = grid.targets.ravel() + _PADDING
    roles[np.concatenate(grid.paths)] -= _PADDING
    lines = []
    for member, path in zip(members, grid.paths, strict=True):
        start = path[0] if packed else path[0] - path[0] % width
        end = path[-1] + 1 if packed and path is not grid.paths[-1] else start + width
        lines.append(_line(member, grid.ids.ravel()[start:end], roles[start:end]))
    return View(order, _title(packed, rows, width, len(lines)), lines)


def show_rows(name: str, first_row: int, rows: Sequence[BatchRow]) -> View:
    """Show another trainer's batch, with a line for each document and the padding after it."""
    lines = []
    for number, row in enumerate(rows, first_row):
        roles = row.targets + _PADDING
        for positions in row.documents:
            roles[positions] -= _PADDING
        starts = [int(positions[0]) for positions in row.documents[1:]]
        for document, (start, end) in enumerate(pairwise([0, *starts, len(roles)])):
            line_name = f"row {number}"
            if row.side:
                line_name += f", {row.side}"
            if starts:
                line_name += f", document {document}"
            segments = _segments(row.tokens[start:end], roles[start:end])
            lines.append(SequenceView(number, line_name, segments))
    title = f"{name}: {len(rows):,} × {len(rows[0].tokens):,} positions"
    if len(lines) > len(rows):
        title += f", packed with {len(lines):,} documents"
    return View((first_row,), title, lines)


def _title(packed: bool, rows: int, width: int, sequences: int) -> str:
    if packed:
        noun = "sequences" if sequences > 1 else "sequence"
        return f"A packed batch: {sequences:,} {noun}, {width:,} positions"
    return f"A padded batch: {rows:,} × {width:,} positions"


def _line(member: Member, tokens: Ints, roles: Ints) -> SequenceView:
    return SequenceView(member.record.row.index, member.name, _segments(tokens, roles))


def _segments(tokens: Ints, roles: Ints) -> list[Segment]:
    """Cut `tokens` [n] wherever their `roles` [n], which index ROLES, change."""
    segments: list[Segment] = []
    if len(tokens):
        changes = np.flatnonzero(np.diff(roles)) + 1
        for start, end in pairwise([0, *changes, len(tokens)]):
            before = tokens[:start][-1:].tolist()
            segments.append(Segment(ROLES[roles[start]], tokens[start:end].tolist(), before))
    return segments
