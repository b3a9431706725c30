"""Carry a long shared prefix from batch to batch, so that the model computes it once.

A batch is always laid out whole. Its *stem* is the run of leading positions that all its examples
share. Where an earlier batch has left the stem's keys, values and scores here, the model is fed
only the positions after them.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from seqtool.batching.layout import shared_length
from seqtool.batching.plan import LONG_PREFIX
from seqtool.engine.devices import to_device
from seqtool.types import Batch, Ints

_WORTH_STORING = 32  # more positions than are held already
_MOST_REMEMBERED = 4096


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
        # Attention may treat these apart. A lone example is all stem, and has nothing after that.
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


class PrefixCache:
    """The latest prefix, and any that keep coming back, up to `most_tokens` in all.

    It serves one pass with one request: its contents are wrong once the weights change.
    """

    def __init__(self, most_tokens: int, multiple: int = 1) -> None:
        self._most_tokens, self._multiple = most_tokens, multiple
        self._held: dict[bytes, Prefix] = {}  # by their openings; the least recently used first
        self._met: dict[bytes, bool] = {}  # whether an opening has come back and found nothing held

    def carry(self, batch: Batch, keep: int) -> Carry | None:
        """`keep` is how much of the stem the planner knows a later batch to share."""
        is_short = min(map(len, batch.paths)) < LONG_PREFIX  # a quicker test than the stem's
        if is_short or not self._most_tokens or len(stem := _stem(batch)) < LONG_PREFIX:
            return None
        opening = _opening(stem)
        source = self._held.pop(opening, None)
        if source is not None:
            self._held[opening] = source
        elif opening in self._met:  # as when rows with different headers take turns
            self._met[opening], keep = True, len(stem)
        if len(self._met) >= _MOST_REMEMBERED:
            self._met.clear()
        self._met.setdefault(opening, False)
        keep = min(keep, self._most_tokens)
        carry = Carry(batch, source, keep, self._multiple)
        if keep < max(carry.length + _WORTH_STORING, LONG_PREFIX):
            carry.kept = None
        else:
            self._make_room(keep)
        return carry

    def takes_memory(self, keep: int) -> bool:
        return bool(self._most_tokens and (keep or self._held))

    def store(self, carry: Carry | None) -> None:
        """Call this once the batch has run to its end."""
        if carry is not None and carry.kept is not None:
            self._held[_opening(carry.kept.tokens)] = carry.kept

    def _make_room(self, tokens: int) -> None:
        self._held = {key: prefix for key, prefix in self._held.items() if self._met.get(key)}
        while sum(len(each.tokens) for each in self._held.values()) + tokens > self._most_tokens:
            del self._held[next(iter(self._held))]


def _stem(batch: Batch) -> Ints:
    """The tokens of the leading positions that every later position of the row sees."""
    tokens, until = batch.input_ids[0].numpy(), batch.visible_until
    end = max(int(path[-1]) for path in batch.paths) + 1
    if until is None or until[0] < end:
        return tokens[:0]
    stem: Ints = tokens[: int(np.argmax(np.append(until[:end], 0) < end))]
    return stem


def _opening(tokens: Ints) -> bytes:
    return tokens[:LONG_PREFIX].tobytes()


def _predictions(batch: Batch) -> Ints:
    """[U] each of the head's rows as one number: its position, then its target."""
    numbers: Ints = batch.sources.numpy() << 32 | batch.target_ids.numpy()
    return numbers
