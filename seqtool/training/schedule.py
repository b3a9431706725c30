"""A step's items, learning rate and random numbers, as functions of the seed and its number.

Nothing here has state or knows the rank count, so a step's number is all that a resume needs.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from seqtool.config import TrainConfig
from seqtool.errors import ConfigError
from seqtool.training.learning_rate import learning_rate
from seqtool.training.orders import ByEpochs, Mix, Order, SetItems, in_waves, mix_shares
from seqtool.types import Ints

_LORA_LR_FACTOR = 10


class SetShare(NamedTuple):
    """A set's share is what one data set contributes to a whole run."""

    name: str
    tokens: int  # targets
    share: float  # of the run's targets
    epochs: float  # how often the set is repeated


def peak_lr(train: TrainConfig, default: float, adapter: bool) -> float:
    """Return `train.lr`, or else the objective's `default`, which is raised for an adapter."""
    if train.lr is not None:
        return train.lr
    return round(default * (_LORA_LR_FACTOR if adapter else 1), 12)


def check_length_and_mix(train: TrainConfig, names: Sequence[str]) -> dict[str, float] | None:
    """Refuse settings that give no schedule. Return the sets' shares, if there is a mix."""
    if train.steps is not None and train.tokens is not None:
        raise ConfigError("Give either train.steps or train.tokens, not both.")
    if not train.mix:
        return None
    return {name: float(share) for name, share in mix_shares(train.mix, names).items()}


class Schedule:
    """A schedule divides the items of some data sets into steps, which count from 1."""

    def __init__(self, train: TrainConfig, sets: Sequence[SetItems], seed: int, lr: float) -> None:
        self._train = train
        self._sets = sets
        self._seed = seed % 2**64  # numpy takes no negative seed.
        self.peak = lr
        kind = Mix if train.mix else ByEpochs
        self._order: Order = kind(train, sets, self._seed)
        self.steps = self._count_steps()

    def with_settings(self, train: TrainConfig) -> Schedule:
        """Return the schedule of the same items under another length or learning rate."""
        other = copy(self)
        other._train = train
        other.steps = other._count_steps()
        return other

    def _count_steps(self) -> int:
        train = self._train
        if train.steps is not None:
            return train.steps
        if train.tokens is not None:
            return self._order.steps_for_targets(train.tokens)
        return self._order.steps_for_epochs(train.epochs)

    def items(self, step: int) -> Ints:
        return self._order.items(step)

    def set_shares(self) -> list[SetShare]:
        targets = self._order.targets_by_set(self.steps)
        shares = []
        for items, tokens in zip(self._sets, targets, strict=True):
            epochs = tokens / max(int(items.targets.sum()), 1)
            shares.append(SetShare(items.name, tokens, tokens / sum(targets), epochs))
        return shares

    def describe_sets(self) -> dict[str, dict[str, float]]:
        """Return each data set's targets and epochs, as train.json and check.json have them."""
        sets: dict[str, dict[str, float]] = {}
        for share in self.set_shares():
            sets[share.name] = {"tokens": share.tokens, "epochs": share.epochs}
        return sets

    def used_items(self) -> Ints:
        """Return the items that the run will ever train on, in ascending order."""
        used = [order[:reached] for order, reached in self._order.first_visits(self.steps)]
        return np.sort(np.concatenate(used))

    def waves(self) -> list[Ints]:
        """Split the items, as far as the run reaches, into growing groups.

        The reference is scored one group at a time. Its batches, and so its rounding, then stay the
        same when a rerun makes the run longer.
        """
        waves: list[Ints] = []
        for order, reached in self._order.first_visits(self.steps):
            waves += in_waves(order, reached, self._train.batch_size)
        return waves

    def epochs(self, step: int) -> float:
        """Return how often the data has been seen after this step."""
        return self._order.epochs(step)

    def lr(self, step: int) -> float:
        return learning_rate(self._train, self.peak, self.steps, step)

    def dropout_seed(self, step: int, rank: int) -> int:
        sequence = np.random.SeedSequence(self._seed, spawn_key=(step, rank))
        return int(sequence.generate_state(1, np.uint64)[0])
