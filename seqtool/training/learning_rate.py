"""A step's learning rate: a linear warm-up, and then the decay that `train.schedule` names."""

from __future__ import annotations

import math
from typing import NamedTuple

from seqtool.config import TrainConfig
from seqtool.errors import ConfigError, counted

_USUAL_DECAY_DIVISOR = 5  # By default, `wsd` decays over the last fifth of the run.


class Decay(NamedTuple):
    """A decay is the end of a `wsd` run. The steps before it are also those of any longer run."""

    after: int  # the last step before it, or 0
    end: int  # the run's last step


def decay_of(train: TrainConfig, steps: int) -> Decay | None:
    """Return the decay of a run of so many steps, or None unless its schedule is `wsd`."""
    if train.schedule != "wsd":
        return None
    length = train.decay_steps or math.ceil(steps / _USUAL_DECAY_DIVISOR)
    after = max(steps - length, train.warmup_steps)
    # The last step is validated, as it would not be in a longer run. So it counts as part of the
    # decay even in a run that ends within its warm-up.
    return Decay(min(after, steps - 1), steps)


def learning_rate(train: TrainConfig, peak: float, steps: int, step: int) -> float:
    """Return the rate of one of `steps` steps, which count from 1.

    As in transformers, a decay's first step still has the peak rate, and the floor is reached only
    after its last. So no step is wasted at a rate of 0.
    """
    warmup = train.warmup_steps
    if step <= warmup:
        return peak * step / (warmup + 1)
    decay = decay_of(train, steps) or Decay(warmup, steps)
    if train.schedule == "constant" or step <= decay.after:
        return peak
    done = (step - 1 - decay.after) / (steps - decay.after)
    share = 1 - done
    if train.schedule == "cosine":
        share = (1 + math.cos(math.pi * done)) / 2
    return train.min_lr + (peak - train.min_lr) * share


def check_rates(train: TrainConfig, peak: float, steps: int) -> None:
    """Refuse a floor above the peak, and a decay for which the run has no room."""
    if train.schedule != "constant" and train.min_lr > peak:
        raise ConfigError(
            f"train.min_lr={train.min_lr:g} is above train.lr={peak:g}, so the learning rate would "
            "rise instead of decay. Lower train.min_lr."
        )
    if train.schedule != "wsd" or train.decay_steps is None:
        return
    if train.warmup_steps + train.decay_steps > steps:
        warmup = ""
        if train.warmup_steps:
            warmup = f" after train.warmup_steps={train.warmup_steps}"
        raise ConfigError(
            f"train.decay_steps={train.decay_steps} does not fit{warmup} in a run of "
            f"{counted(steps, 'step')}. Lower it, or leave it out to decay over the last fifth."
        )
