"""Carry a long shared prefix from batch to batch, so that the model computes it once.

A batch is always laid out whole. Its *stem* is the run of leading positions that all its examples
share. Where an earlier batch has left the stem's keys, values and scores here, the model is fed
only the positions after them.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from seqtool.batching.layout import shared_length
from seqtool.batching.plan import LONG_PREFIX
from seqtool.engine.devices import to_device
from seqtool.types import Batch, Ints

_WORTH_STORING = 32  # a prefix is stored only if it adds this many positions to what is held
# How sure it is that a prefix will be needed again, after batches with other prefixes
_LIKELY, _SURELY = 1, 2
_MOST_LIKELY, _MOST_HELD = 8, 256  # prefixes
_MOST_REMEMBERED = 2**16


@dataclass(eq=False)
class Prefix:
    """What a batch found out about its first n positions."""

    tokens: Ints  # [n]
    predictions: Ints  # [k] ascending, as from `_predictions`
    scores: dict[str, Tensor] = field(default_factory=dict)  # each [k, ...]
    # Keys and values [1, kv heads, n, D], for each attention call in turn, a reference's included.
    states: list[tuple[Tensor, Tensor]] = field(default_factory=list)


class Carry:
    """One batch takes `length` positions over from `source`, and leaves its first `keep` behind."""

    def __init__(
        self, batch: Batch, source: Prefix | None = None, keep: int = 0, multiple: int = 1
    ) -> None:
        """`multiple` is the number of ranks between which the rest of the row must divide."""
        stem, predictions = _stem(batch), _predictions(batch)
        self._source, self._calls, self.length = source, 0, 0
        if source is not None:
            # The hidden states are gone, so the model resumes at the first score that is not held.
            unknown = predictions[~np.isin(predictions, source.predictions)]
            length = min(shared_length(source.tokens, stem), len(stem) - 1, *unknown[:1] >> 32)
            self.length = int(length) // multiple * multiple
            taken = predictions[predictions >> 32 < self.length]
            self._rows = torch.from_numpy(np.searchsorted(source.predictions, taken))
        # Attention has a faster kernel for the positions after the stem. A lone example has no such
        # positions.
        self.stem = len(stem) if len(stem) <= max(path[-1] for path in batch.paths) else self.length
        self.kept = None
        if kept := min(keep, len(stem)):
            self.kept = Prefix(stem[:kept].copy(), predictions[predictions >> 32 < kept])

    def whole_states(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """From the fed positions' [1, kv heads, T - length, D] to the whole row's."""
        if self._source is not None and self.length:
            held_key, held_value = self._source.states[self._calls]
            key = torch.cat([held_key[:, :, : self.length], key], 2)
            value = torch.cat([held_value[:, :, : self.length], value], 2)
        self._calls += 1
        if self.kept is not None:
            own = slice(len(self.kept.tokens))
            self.kept.states.append((key[:, :, own].clone(), value[:, :, own].clone()))
        return key, value

    def whole_scores(self, name: str, values: Tensor) -> Tensor:
        """From a row for each of the fed positions' predictions to one for each of the batch's."""
        if self._source is not None and self.length:
            rows = to_device(self._rows, values.device)
            values = torch.cat([self._source.scores[name].index_select(0, rows), values])
        if self.kept is not None:
            self.kept.scores[name] = values[: len(self.kept.predictions)].clone()
        return values


@dataclass(eq=False)
class _Held:
    prefix: Prefix
    records: range  # from the first to the last that has used it
    recurs: int  # 0, _LIKELY or _SURELY


class PrefixCache:
    """Holds the latest prefix and any that keep coming back, each up to `longest` positions.

    In all it holds twice `longest`, since a batch may read one prefix while it stores another. It
    serves one pass with one request: its contents are wrong once the weights change.
    """

    def __init__(self, longest: int, multiple: int = 1) -> None:
        self._longest, self._multiple = longest, multiple
        self._held: list[_Held] = []  # the least recently used first
        self._computed: Counter[int] = Counter()  # how often, by the checksums of `_marks`

    @property
    def latest(self) -> Prefix | None:
        return self._held[-1].prefix if self._held else None

    def takes_memory(self, keep: int) -> bool:
        return bool(self._longest and (keep or self._held))

    @contextmanager
    def carry(self, batch: Batch, keep: int, records: Collection[int]) -> Iterator[Carry | None]:
        """The Carry for one batch. `keep` is how much of its stem the next is known to share.

        `records` are the indices of the records that its examples come from.
        """
        is_short = min(map(len, batch.paths)) < LONG_PREFIX  # a quicker test than the stem's
        if is_short or not self._longest or len(stem := _stem(batch)) < LONG_PREFIX:
            yield None
            return
        span = range(min(records), max(records) + 1)
        source, shared = self._take_up(stem, span)
        recurs = self._times_computed(stem, shared)
        if recurs or len(span) > len(set(records)):  # other records come between these
            keep = len(stem)
        keep = min(keep, self._longest)
        carry = Carry(batch, source.prefix if source else None, keep, self._multiple)
        if carry.kept is None or keep < max(carry.length + _WORTH_STORING, LONG_PREFIX):
            carry.kept = None
            yield carry
            return
        new = _Held(carry.kept, span, recurs)
        self._make_room(new, source)
        yield carry
        if source is not None and shared + LONG_PREFIX > min(keep, len(source.prefix.tokens)):
            new.records, new.recurs = source.records, max(new.recurs, source.recurs)
            self._held.remove(source)
        self._held.append(new)

    def _take_up(self, stem: Ints, span: range) -> tuple[_Held | None, int]:
        """The prefix that has most in common with `stem`, and how many tokens that is."""
        lengths = [shared_length(held.prefix.tokens, stem) for held in reversed(self._held)]
        shared = max(lengths, default=0)
        if shared < LONG_PREFIX:
            return None, 0
        age = lengths.index(shared)
        source = self._held.pop(-1 - age)
        self._held.append(source)
        if age:
            source.recurs = _SURELY
        if shared + LONG_PREFIX > len(source.prefix.tokens):
            before = source.records
            source.records = range(min(before.start, span.start), max(before.stop, span.stop))
        return source, shared

    def _times_computed(self, stem: Ints, shared: int) -> int:
        """How often before, up to _SURELY, the stem's tokens just after `shared` were computed."""
        marks = _marks(stem)[shared // LONG_PREFIX :]
        times = self._computed[marks[0]] if marks else 0
        if len(self._computed) >= _MOST_REMEMBERED:
            self._computed.clear()
        self._computed.update(marks)
        return min(times, _SURELY)

    def _make_room(self, new: _Held, source: _Held | None) -> None:
        for held in self._held:
            ours, theirs = new.records, held.records
            if ours.start < theirs[-1] and theirs.start < ours[-1]:  # their records are interleaved
                held.recurs, new.recurs = max(held.recurs, _LIKELY), max(new.recurs, _LIKELY)
        likely = [held for held in self._held if held.recurs == _LIKELY][-_MOST_LIKELY:]
        self._held = [h for h in self._held if h.recurs == _SURELY or h in likely or h is source]
        self._held = self._held[-_MOST_HELD:]
        room = 2 * self._longest - len(new.prefix.tokens)
        while sum(len(held.prefix.tokens) for held in self._held) > room:
            del self._held[0]  # never the source, which is last and fits


def _stem(batch: Batch) -> Ints:
    """The tokens of the leading positions that every later position of the row sees."""
    tokens, until = batch.input_ids[0].numpy(), batch.visible_until
    end = max(int(path[-1]) for path in batch.paths) + 1
    if until is None or until[0] < end:
        return tokens[:0]
    stem: Ints = tokens[: int(np.argmax(np.append(until[:end], 0) < end))]
    return stem


def _marks(tokens: Ints) -> list[int]:
    """A checksum of the first LONG_PREFIX tokens, one of twice as many, and so on."""
    marks = [0]
    for end in range(LONG_PREFIX, len(tokens) + 1, LONG_PREFIX):
        marks.append(zlib.crc32(tokens[end - LONG_PREFIX : end].tobytes(), marks[-1]))
    return marks[1:]


def _predictions(batch: Batch) -> Ints:
    """[U] each of the head's rows as one number: its position, then its target."""
    numbers: Ints = batch.sources.numpy() << 32 | batch.target_ids.numpy()
    return numbers
