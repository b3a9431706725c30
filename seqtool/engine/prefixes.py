"""Carry a long shared prefix from batch to batch, so that the model computes it once.

A batch is always laid out whole. Its *stem* is the run of leading positions that all its examples
share. Where an earlier batch has left the stem's keys, values and scores here, the model is fed
only the positions after them.

Keys and values serve any part of a prefix, but a hybrid's recurrent state serves only the length at
which it was taken. So a prefix has *snapshots* of that state, and a batch resumes at the last one
that it shares.

Prefixes may be nested, as a system prompt and then a document are. They may also alternate, as in a
shuffled mix of tasks. Up to eight of those are usually computed once each. With more, each may be
computed three times before it stays. Each rank has its own cache, which budget.py sizes.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from seqtool.batching.layout import shared_length
from seqtool.batching.plan import LONG_PREFIX
from seqtool.engine.devices import to_device
from seqtool.types import Batch, Ints

_WORTH_STORING = 32  # a prefix is stored only if it adds this many positions to what is held
# These say how sure it is that a prefix will be needed again, after batches with other prefixes.
_LIKELY = 1
_SURELY = 2
_MOST_LIKELY = 8  # prefixes that are held though they are only likely to recur
_MOST_HELD = 256  # prefixes in all
# Where later batches part from a prefix is not known yet, but mostly near its end. Snapshots lie
# this far before the end, so that no batch repeats much more than it does not share. The last
# position is always fed, as it predicts what follows.
_SNAPSHOT_DISTANCES = (1, 4, 16, 64, 128, 256, *(int(512 * 1.5**step) for step in range(10)))
_MOST_SNAPSHOTS = len(_SNAPSHOT_DISTANCES)  # of one prefix
_FEWEST_SNAPSHOTS = 2  # A prefix is thinned to this many before any prefix is dropped.
_MOST_REMEMBERED = 2**16  # checksums of what was computed


@dataclass(eq=False)
class Prefix:
    """What a batch found out about its first n positions."""

    tokens: Ints  # [n]
    predictions: Ints  # [k] ascending, as from `_predictions`
    scores: dict[str, Tensor] = field(default_factory=dict)  # each [k, ...]
    # Keys and values [1, kv heads, n, D], for each attention call in turn, a reference's included.
    states: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    # By length, the state of each convolution and scan in turn after that many positions.
    snapshots: dict[int, list[Tensor]] = field(default_factory=dict)

    @property
    def snapshot_bytes(self) -> int:
        return sum(state.nbytes for states in self.snapshots.values() for state in states)

    def drop_snapshot(self) -> None:
        """Drop the snapshot that saves least, beside the tokens that follow it in the prefix."""
        lengths = sorted(self.snapshots)
        savings = {}
        for before, length in pairwise([0, *lengths]):
            savings[length] = (length - before) / max(len(self.tokens) - length, 1)
        del self.snapshots[min(lengths, key=lambda length: savings[length])]


class Carry:
    """One batch takes `length` positions over from `source`, and leaves its first `keep` behind."""

    def __init__(
        self,
        batch: Batch,
        source: Prefix | None = None,
        keep: int = 0,
        multiple: int = 1,
        is_recurrent: bool = False,
    ) -> None:
        """`multiple` is the number of ranks between which the rest of the row must divide."""
        stem = _stem(batch)
        predictions = _predictions(batch)
        positions = predictions >> 32
        self._source = source
        self._calls = 0  # of attention so far, which is the index into the source's states
        self._recurrent_calls = 0
        self._snapshots: dict[int, list[Tensor]] = {}  # those that this batch takes
        self.missed = 0  # the length at which the source should have had a snapshot
        self.length = 0
        if source is not None:
            length = min(shared_length(source.tokens, stem), len(stem) - 1)
            # The hidden states are gone, so the model resumes at the first score that is not held.
            unknown = positions[~np.isin(predictions, source.predictions)]
            if len(unknown):
                length = min(length, int(unknown[0]))
            self.length = length // multiple * multiple
            if is_recurrent:
                self.length = max((held for held in source.snapshots if held <= length), default=0)
                if length - self.length >= _WORTH_STORING:
                    self.missed = length
            taken = predictions[positions < self.length]
            self._rows = torch.from_numpy(np.searchsorted(source.predictions, taken))
        # Attention has a faster kernel for the positions after the stem. A lone example has no such
        # positions.
        last_position = max(path[-1] for path in batch.paths)
        self.stem = len(stem) if len(stem) <= last_position else self.length
        self.kept = None
        kept_length = min(keep, len(stem))
        if kept_length:
            self.kept = Prefix(stem[:kept_length].copy(), predictions[positions < kept_length])

    def whole_states(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Put the carried keys and values before the fed positions' [1, kv heads, n, D]."""
        if self._source is not None and self.length:
            held_key, held_value = self._source.states[self._calls]
            key = torch.cat([held_key[:, :, : self.length], key], 2)
            value = torch.cat([held_value[:, :, : self.length], value], 2)
        self._calls += 1
        if self.kept is not None:
            prefix = slice(len(self.kept.tokens))
            self.kept.states.append((key[:, :, prefix].clone(), value[:, :, prefix].clone()))
        return key, value

    def snapshot_lengths(self) -> list[int]:
        """Return the lengths, all within the fed part of the stem, at which states are wanted."""
        lengths = {self.missed}
        if self.kept is not None:
            for distance in _SNAPSHOT_DISTANCES:
                lengths.add(len(self.kept.tokens) - distance)
        return sorted(length for length in lengths if length > self.length)

    def next_recurrent_state(self) -> Tensor | None:
        """Return the state that the next convolution or scan starts from, if any is carried."""
        self._recurrent_calls += 1
        if self._source is None or not self.length:
            return None
        return self._source.snapshots[self.length][self._recurrent_calls - 1]

    def leave_recurrent_states(self, states: list[Tensor]) -> None:
        """Keep one convolution's or scan's state at each of `snapshot_lengths`."""
        for length, state in zip(self.snapshot_lengths(), states, strict=True):
            self._snapshots.setdefault(length, []).append(state.clone())

    def store_snapshots(self) -> None:
        """Give the snapshots to their prefixes. Call this once the whole batch has succeeded."""
        known = dict(self._snapshots)
        if self._source is not None and self.missed:
            self._source.snapshots[self.missed] = known[self.missed]
        if self.kept is None:
            return
        if self._source is not None:
            for length, states in self._source.snapshots.items():
                if length <= self.length:
                    known[length] = states
        for length, states in known.items():
            if length < len(self.kept.tokens):
                self.kept.snapshots[length] = states

    def whole_scores(self, name: str, values: Tensor) -> Tensor:
        """Put the carried scores before `values`, which has a row for each prediction just made."""
        if self._source is not None and self.length:
            rows = to_device(self._rows, values.device)
            values = torch.cat([self._source.scores[name].index_select(0, rows), values])
        if self.kept is not None:
            self.kept.scores[name] = values[: len(self.kept.predictions)].clone()
        return values


@dataclass(eq=False)
class _CacheEntry:
    prefix: Prefix
    records: range  # from the first to the last that has used it
    recurs: int  # 0, _LIKELY or _SURELY


class PrefixCache:
    """The cache holds the latest prefix and any that recur, each up to `longest` positions.

    In all it holds twice `longest`, since a batch may read one prefix while it stores another. It
    serves one pass with one request: its contents are wrong once the weights change.
    """

    def __init__(self, longest: int, multiple: int = 1, snapshot_bytes: int = 0) -> None:
        """`snapshot_bytes` is the room for recurrent states. It is 0 for a model without any."""
        self._snapshot_bytes = snapshot_bytes
        self._longest = longest
        self._multiple = multiple
        self._held: list[_CacheEntry] = []  # the least recently used first
        self._computed: Counter[int] = Counter()  # how often each prefix was, by its checksum

    @property
    def latest(self) -> Prefix | None:
        if self._held:
            return self._held[-1].prefix
        return None

    def takes_memory(self, keep: int) -> bool:
        return bool(self._longest and (keep or self._held))

    @contextmanager
    def carry(self, batch: Batch, keep: int, records: Collection[int]) -> Iterator[Carry | None]:
        """Yield one batch's Carry. `keep` is how much of its stem the next is known to share.

        `records` are the indices of the records that its examples come from.
        """
        stem = self._long_stem(batch)
        if stem is None:
            yield None
            return
        span = range(min(records), max(records) + 1)
        source, shared = self._find_source(stem, span)
        recurs = self._times_computed(stem, shared)
        if recurs or len(span) > len(set(records)):  # other records come between these
            keep = len(stem)
        keep = min(keep, self._longest)
        prefix = source.prefix if source else None
        carry = Carry(batch, prefix, keep, self._multiple, self._snapshot_bytes > 0)
        held_length = max(carry.length, carry.missed)
        if carry.kept is None or keep < max(held_length + _WORTH_STORING, LONG_PREFIX):
            carry.kept = None
            yield carry
            self._store_snapshots(carry)
            return
        new = _CacheEntry(carry.kept, span, recurs)
        self._make_room(new, source)
        yield carry
        # The new prefix takes the source's place if one of them is little more than their overlap.
        if source is not None and shared + LONG_PREFIX > min(keep, len(source.prefix.tokens)):
            new.records = source.records
            new.recurs = max(new.recurs, source.recurs)
            self._held.remove(source)
        self._held.append(new)
        self._store_snapshots(carry)

    def _store_snapshots(self, carry: Carry) -> None:
        """Store a batch's snapshots, and drop snapshots or the oldest prefixes until all fit."""
        if not self._snapshot_bytes or not self._held:
            return
        carry.store_snapshots()
        for held in self._held[-2:]:  # These are the source and the new prefix.
            while len(held.prefix.snapshots) > _MOST_SNAPSHOTS:
                held.prefix.drop_snapshot()
        self._thin_snapshots()
        sizes = [held.prefix.snapshot_bytes for held in self._held]
        while len(sizes) > 1 and sum(sizes) > self._snapshot_bytes:
            del self._held[0], sizes[0]
        latest = self._held[-1].prefix
        while latest.snapshot_bytes > self._snapshot_bytes:
            latest.drop_snapshot()

    def _thin_snapshots(self) -> None:
        """Drop snapshots, from the oldest prefixes first, while they take more than their room."""
        excess = sum(held.prefix.snapshot_bytes for held in self._held) - self._snapshot_bytes
        for held in self._held:
            prefix = held.prefix
            while excess > 0 and len(prefix.snapshots) > _FEWEST_SNAPSHOTS:
                excess -= prefix.snapshot_bytes // len(prefix.snapshots)
                prefix.drop_snapshot()

    def _long_stem(self, batch: Batch) -> Ints | None:
        """Return the batch's stem, or None if it is not worth carrying."""
        is_short = min(map(len, batch.paths)) < LONG_PREFIX  # a quicker test than the stem's
        if is_short or not self._longest:
            return None
        stem = _stem(batch)
        if len(stem) >= LONG_PREFIX:
            return stem
        return None

    def _find_source(self, stem: Ints, span: range) -> tuple[_CacheEntry | None, int]:
        """Return the prefix that shares most with `stem`, and how much, and mark it as used."""
        lengths = [shared_length(held.prefix.tokens, stem) for held in reversed(self._held)]
        shared = max(lengths, default=0)
        if shared < LONG_PREFIX:
            return None, 0
        age = lengths.index(shared)
        source = self._held.pop(-1 - age)
        self._held.append(source)
        if age:  # It has come back after another prefix.
            source.recurs = _SURELY
        if shared + LONG_PREFIX > len(source.prefix.tokens):
            before = source.records
            source.records = range(min(before.start, span.start), max(before.stop, span.stop))
        return source, shared

    def _times_computed(self, stem: Ints, shared: int) -> int:
        """Count how often, up to _SURELY, the stem's tokens just after `shared` were computed."""
        checksums = _checksums(stem)[shared // LONG_PREFIX :]
        times = self._computed[checksums[0]] if checksums else 0
        if len(self._computed) >= _MOST_REMEMBERED:
            self._computed.clear()
        self._computed.update(checksums)
        return min(times, _SURELY)

    def _make_room(self, new: _CacheEntry, source: _CacheEntry | None) -> None:
        """Drop the prefixes that are unlikely to recur, and then the oldest until `new` fits."""
        for held in self._held:
            if _interleave(new.records, held.records):
                held.recurs = max(held.recurs, _LIKELY)
                new.recurs = max(new.recurs, _LIKELY)
        likely = [held for held in self._held if held.recurs == _LIKELY][-_MOST_LIKELY:]
        self._held = [
            held
            for held in self._held
            if held.recurs == _SURELY or held in likely or held is source
        ]
        self._held = self._held[-_MOST_HELD:]
        room = 2 * self._longest - len(new.prefix.tokens)
        while sum(len(held.prefix.tokens) for held in self._held) > room:
            del self._held[0]  # never the source, which is last and fits


def _interleave(first: range, second: range) -> bool:
    """Say whether each of two ranges of records starts before the other's last."""
    return first.start < second[-1] and second.start < first[-1]


def _stem(batch: Batch) -> Ints:
    """Return the tokens of the leading positions that every later position of the row sees."""
    tokens = batch.input_ids[0].numpy()
    until = batch.visible_until
    end = max(int(path[-1]) for path in batch.paths) + 1
    if until is None or until[0] < end:
        return tokens[:0]
    # The appended 0 ends the stem of a lone example, all of whose positions are seen to the end.
    length = int(np.argmax(np.append(until[:end], 0) < end))
    stem: Ints = tokens[:length]
    return stem


def _checksums(tokens: Ints) -> list[int]:
    """Return a checksum of the first LONG_PREFIX tokens, one of twice as many, and so on."""
    checksums = [0]
    for end in range(LONG_PREFIX, len(tokens) + 1, LONG_PREFIX):
        checksums.append(zlib.crc32(tokens[end - LONG_PREFIX : end].tobytes(), checksums[-1]))
    return checksums[1:]


def _predictions(batch: Batch) -> Ints:
    """Write each of the head's U rows as one number: its position, then 32 bits of its target."""
    numbers: Ints = batch.sources.numpy() << 32 | batch.target_ids.numpy()
    return numbers
