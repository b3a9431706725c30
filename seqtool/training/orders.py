"""The order in which a run meets its items: by epochs over all the data, or in a mix of its sets.

Both are functions of the seed and a step's number, and need no state. Nothing that grows with the
data is held in memory.
"""

from __future__ import annotations

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqtool.config import TrainConfig
from seqtool.errors import ConfigError, did_you_mean
from seqtool.runtime.array_file import running_starts, scratch_array, slices
from seqtool.types import Ints

_LARGEST_WAVE = 4096  # items
_FEW_ITEMS = 32  # Stepping through these is quicker than halving a range further.


class SetItems(NamedTuple):
    """A data set's items are numbered from `first` on."""

    name: str
    first: int
    targets: NDArray[Any]  # [items] how many each has


class Order(ABC):
    """An order divides a run's items into steps, which count from 1."""

    @abstractmethod
    def items(self, step: int) -> Ints:
        """Return a step's items."""

    @abstractmethod
    def targets_by_set(self, steps: int) -> list[int]:
        """Count each data set's targets in the first `steps` steps."""

    @abstractmethod
    def steps_for_targets(self, targets: int) -> int:
        """Return the fewest steps that have this many targets."""

    @abstractmethod
    def steps_for_epochs(self, epochs: int) -> int: ...

    @abstractmethod
    def epochs(self, step: int) -> float:
        """Return how often the data has been seen after this step."""

    @abstractmethod
    def first_visits(self, steps: int) -> list[tuple[Ints, int]]:
        """Return runs of items as they first come, each with how many of them `steps` reach."""


class _Epochs:
    """Epochs are some items in a new order each time, which depends on the epoch's number."""

    def __init__(self, sets: Sequence[SetItems], seed: Sequence[int] | None) -> None:
        """`sets` follow each other. Without a `seed`, every epoch has the items in order."""
        self.sets = sets
        self.first = sets[0].first
        self.size = sum(len(items.targets) for items in sets)
        self.totals = [int(items.targets.sum()) for items in sets]
        self.total = sum(self.totals)
        self._seed = seed
        # A step may lie where one epoch ends and the next begins.
        self.order = lru_cache(maxsize=2)(self._order)
        self.starts = lru_cache(maxsize=2)(self._starts)

    def _order(self, epoch: int) -> Ints:
        numbers = (self.first + np.arange(part.start, part.stop) for part in slices(self.size))
        order = scratch_array(numbers, self.size)
        if self._seed is not None:
            np.random.default_rng([*self._seed, epoch]).shuffle(order)
        return order

    def _starts(self, epoch: int) -> Ints:
        """Return [size + 1] how many of the epoch's targets come before each item, and in all."""
        order = self.order(epoch)
        targets = (self._count_targets(order[part]) for part in slices(self.size))
        return scratch_array(running_starts(targets), self.size)

    def _count_targets(self, items: Ints) -> Ints:
        """Return how many targets each of `items` has."""
        targets = np.empty_like(items)
        for is_own, of_set in self.targets_of(items):
            targets[is_own] = of_set
        return targets

    def targets_of(self, items: Ints) -> Iterator[tuple[NDArray[np.bool_], Ints]]:
        """Yield for each set which of `items` are its own, and how many targets those have."""
        for of_set in self.sets:
            places = items - of_set.first
            is_own = (places >= 0) & (places < len(of_set.targets))
            yield is_own, of_set.targets[places[is_own]]


class ByEpochs(Order):
    """All the sets are shuffled together. An epoch's last step may be short."""

    def __init__(self, train: TrainConfig, sets: Sequence[SetItems], seed: int) -> None:
        self._epochs = _Epochs(sets, [seed] if train.shuffle else None)
        self._batch_size = train.batch_size
        self._steps_per_epoch = math.ceil(self._epochs.size / train.batch_size)

    def items(self, step: int) -> Ints:
        epoch, place = divmod(step - 1, self._steps_per_epoch)
        start = place * self._batch_size
        return np.array(self._epochs.order(epoch)[start : start + self._batch_size])

    def targets_by_set(self, steps: int) -> list[int]:
        epoch, place = divmod(steps, self._steps_per_epoch)
        targets = [epoch * total for total in self._epochs.totals]
        for part in slices(place * self._batch_size):
            items = self._epochs.order(epoch)[part]
            for number, (_, of_set) in enumerate(self._epochs.targets_of(items)):
                targets[number] += int(of_set.sum())
        return targets

    def steps_for_targets(self, targets: int) -> int:
        epoch = (targets - 1) // self._epochs.total
        items = np.searchsorted(self._epochs.starts(epoch), targets - epoch * self._epochs.total)
        return epoch * self._steps_per_epoch + math.ceil(items / self._batch_size)

    def steps_for_epochs(self, epochs: int) -> int:
        return epochs * self._steps_per_epoch

    def epochs(self, step: int) -> float:
        epoch, place = divmod(step, self._steps_per_epoch)
        return epoch + place * self._batch_size / self._epochs.size

    def first_visits(self, steps: int) -> list[tuple[Ints, int]]:
        return [(self._epochs.order(0), steps * self._batch_size)]


class _MixedSet:
    """A mixed set repeats without end. Its items are due at times that follow from its share.

    An item is due when the run's targets, times the share, reach the item's middle. Times are
    exact, and count in half targets, so that the same item comes next however a step is reached.
    """

    def __init__(self, epochs: _Epochs, share: Fraction) -> None:
        self.epochs = epochs
        self.share = share

    def count_due(self, time: int) -> int:
        """Count the items that are due by `time`, over all epochs."""
        epoch, halves = divmod(math.floor(time * self.share), 2 * self.epochs.total)
        starts = self.epochs.starts(epoch)
        ended = int(np.searchsorted(starts, halves // 2, "right")) - 1
        is_next_due = int(starts[ended] + starts[ended + 1]) <= halves
        return epoch * self.epochs.size + ended + is_next_due

    def targets_in(self, items: int) -> int:
        """Count the targets of the first `items` items."""
        epoch, place = divmod(items, self.epochs.size)
        return epoch * self.epochs.total + int(self.epochs.starts(epoch)[place])

    def following(self, done: int, number: int) -> Iterator[tuple[Fraction, int, int]]:
        """Yield the items after the first `done`, each as its time, this set's `number` and it."""
        for position in count(done):
            epoch, place = divmod(position, self.epochs.size)
            start, end = self.epochs.starts(epoch)[place : place + 2].tolist()
            halves = 2 * epoch * self.epochs.total + start + end
            yield halves / self.share, number, int(self.epochs.order(epoch)[place])


class Mix(Order):
    """The sets take turns, so that each has its share of the targets to within half an item.

    Each set is shuffled anew for each of its own epochs. An epoch of the mix has as many targets as
    its sets have together.
    """

    def __init__(self, train: TrainConfig, sets: Sequence[SetItems], seed: int) -> None:
        shares = mix_shares(train.mix, [items.name for items in sets])
        self._batch_size = train.batch_size
        self._num_sets = len(sets)
        self._sets: dict[int, _MixedSet] = {}  # by number, without those that have no turn
        for number, items in enumerate(sets):
            if shares[items.name] and len(items.targets):
                epochs = _Epochs([items], [seed, number + 1] if train.shuffle else None)
                self._sets[number] = _MixedSet(epochs, shares[items.name])
        self._total = sum(mixed.epochs.total for mixed in self._sets.values())

    def items(self, step: int) -> Ints:
        following = self._following(self._counts(step - 1))
        return np.array([item for _, _, item in islice(following, self._batch_size)])

    def targets_by_set(self, steps: int) -> list[int]:
        targets = [0] * self._num_sets
        for number, done in self._counts(steps).items():
            targets[number] = self._sets[number].targets_in(done)
        return targets

    def steps_for_targets(self, targets: int) -> int:
        if not self._sets:  # collate-check goes on where no set has an item.
            return 0
        # The shares of sets without items are missing from the sum.
        time = math.ceil(2 * targets / sum(mixed.share for mixed in self._sets.values()))
        steps = sum(self._due(time).values()) // self._batch_size
        while steps and sum(self.targets_by_set(steps - 1)) >= targets:
            steps -= 1
        while sum(self.targets_by_set(steps)) < targets:
            steps += 1
        return steps

    def steps_for_epochs(self, epochs: int) -> int:
        return self.steps_for_targets(epochs * self._total)

    def epochs(self, step: int) -> float:
        return sum(self.targets_by_set(step)) / self._total

    def first_visits(self, steps: int) -> list[tuple[Ints, int]]:
        counts = self._counts(steps)
        return [(mixed.epochs.order(0), counts[number]) for number, mixed in self._sets.items()]

    def _due(self, time: int) -> dict[int, int]:
        return {number: mixed.count_due(time) for number, mixed in self._sets.items()}

    def _following(self, counts: Mapping[int, int]) -> Iterator[tuple[Fraction, int, int]]:
        streams = [self._sets[number].following(done, number) for number, done in counts.items()]
        return heapq.merge(*streams)

    def _counts(self, steps: int) -> dict[int, int]:
        """Count each set's items in the first `steps` steps."""
        items = steps * self._batch_size
        counts = self._due(self._time_just_before(items))
        for _, number, _ in islice(self._following(counts), items - sum(counts.values())):
            counts[number] += 1
        return counts

    def _time_just_before(self, items: int) -> int:
        """Find a time by which nearly `items` items are due, and no more.

        The search starts from the sets' mean lengths and widens, so it shuffles no far epochs.
        """
        items_per_time = Fraction()
        for mixed in self._sets.values():
            items_per_time += mixed.share * mixed.epochs.size / (2 * mixed.epochs.total)
        low = high = math.floor(items / items_per_time)
        reach = math.ceil(_FEW_ITEMS / items_per_time)
        while sum(self._due(low).values()) > items:
            low = max(low - reach, 0)
            reach *= 2
        while sum(self._due(high).values()) <= items:
            high += reach
            reach *= 2
        while high - low > 1 and sum(self._due(low).values()) < items - _FEW_ITEMS:
            middle = (low + high) // 2
            if sum(self._due(middle).values()) <= items:
                low = middle
            else:
                high = middle
        return low


def mix_shares(mix: Mapping[str, Any], names: Sequence[str]) -> dict[str, Fraction]:
    """Check `train.mix` against the data sets' names, and return shares that add up to 1."""
    weights = {}
    for key, weight in mix.items():
        name = str(key)
        if name not in names:
            hint = did_you_mean(name, names) or f" The data sets are {', '.join(names)}."
            raise ConfigError(f"train.mix.{name}: there is no such data set.{hint}")
        if type(weight) not in (int, float) or not 0 <= weight < math.inf:
            raise ConfigError(
                f"train.mix.{name} is a number from 0 on, such as 0.7 or 70, not {weight!r}."
            )
        weights[name] = Fraction(str(weight))  # As text, 0.7 is exactly 7/10.
    for name in names:
        if name not in weights:
            raise ConfigError(
                f"train.mix gives {name} no share. Add train.mix.{name}=<share>, or 0 to leave "
                "it out."
            )
    total = sum(weights.values())
    if not total:
        raise ConfigError("All the shares in train.mix are 0, so there is nothing to train on.")
    return {name: weights[name] / total for name in names}


def in_waves(order: Ints, reached: int, batch_size: int) -> Iterator[Ints]:
    """Split `order`, as far as is `reached`, into growing groups of whole batches, each sorted."""
    start = 0
    while start < min(reached, len(order)):
        # A wave is as large as all those before it, up to a limit.
        batches = max(min(start, _LARGEST_WAVE) // batch_size, 1)
        end = start + batches * batch_size
        yield np.sort(order[start:end])
        start = end
