"""A step's items, learning rate and random numbers, as functions of the seed and its number.

Nothing here has state or knows the rank count, so a step's number is all that a resume needs.
"""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from seqtool.config import TrainConfig
from seqtool.types import Ints

_LORA_LR_FACTOR = 10
_LARGEST_WAVE = 4096  # items


def peak_lr(train: TrainConfig, default: float, adapter: bool) -> float:
    """Return `train.lr`, or else the objective's `default`, which is raised for an adapter."""
    if train.lr is not None:
        return train.lr
    return round(default * (_LORA_LR_FACTOR if adapter else 1), 12)


class Schedule:
    """A schedule divides `size` items into steps, which count from 1."""

    def __init__(self, train: TrainConfig, size: int, seed: int, lr: float) -> None:
        self._train = train
        self._size = size
        self._seed = seed % 2**64  # numpy takes no negative seed.
        self.peak = lr
        self._steps_per_epoch = math.ceil(size / train.batch_size)
        self.steps = train.steps or train.epochs * self._steps_per_epoch
        self._order = lru_cache(maxsize=1)(self._order_of)

    def with_settings(self, train: TrainConfig) -> Schedule:
        return Schedule(train, self._size, self._seed, self.peak)

    def items(self, step: int) -> Ints:
        """Return a step's items. An epoch's last batch may be short."""
        epoch, place = divmod(step - 1, self._steps_per_epoch)
        start = place * self._train.batch_size
        return self._order(epoch)[start : start + self._train.batch_size]

    def used_items(self) -> Ints:
        """Return the items that the run will ever train on, in ascending order."""
        return np.sort(self._order(0)[: self.steps * self._train.batch_size])

    def waves(self) -> list[Ints]:
        """Split the first epoch, as far as the run reaches, into growing groups of whole steps.

        The reference is scored one group at a time. Its batches, and so its rounding, then stay the
        same when a rerun makes the run longer.
        """
        batch_size = self._train.batch_size
        order = self._order(0)
        waves = []
        start = 0
        while start < min(self.steps * batch_size, self._size):
            # A wave is as large as all those before it, up to a limit.
            steps = max(min(start, _LARGEST_WAVE) // batch_size, 1)
            end = start + steps * batch_size
            waves.append(np.sort(order[start:end]))
            start = end
        return waves

    def epochs(self, step: int) -> float:
        """Return how often the data has been seen after this step."""
        epoch, place = divmod(step, self._steps_per_epoch)
        return epoch + place * self._train.batch_size / self._size

    def lr(self, step: int) -> float:
        """The rate peaks on the step after the warm-up. It is never 0, which wastes a step."""
        warmup = self._train.warmup_steps
        if step <= warmup:
            return self.peak * step / (warmup + 1)
        done = (step - 1 - warmup) / (self.steps - warmup)
        shares = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}
        return self.peak * shares[self._train.schedule]

    def dropout_seed(self, step: int, rank: int) -> int:
        sequence = np.random.SeedSequence(self._seed, spawn_key=(step, rank))
        return int(sequence.generate_state(1, np.uint64)[0])

    def _order_of(self, epoch: int) -> Ints:
        if not self._train.shuffle:
            return np.arange(self._size)
        return np.random.default_rng([self._seed, epoch]).permutation(self._size)
