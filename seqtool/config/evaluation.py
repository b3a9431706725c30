"""The optional bootstraps, and the `logger` group."""

from __future__ import annotations

from dataclasses import dataclass

from seqtool.config.schema import at_least


@dataclass
class IntervalConfig:
    """open_lm's two percentile bootstraps. The default interval has no settings."""

    sequences: bool = False
    tokens: bool = False
    iterations: int = at_least(100, 1000)
    max_population: int = at_least(100, 100_000)  # values kept to resample from


@dataclass
class LoggerConfig:
    wandb: bool = False
    tensorboard: bool = False
    name: str | None = None  # runs with one name form one curve
    dir: str | None = None  # where the trackers write; None: the run's folder
    project: str | None = None  # wandb's; None: WANDB_PROJECT, else "seqtool"
    # Where the evaluated checkpoint lies on the curve.
    step: int | None = at_least(0, None)
    epoch: float | None = at_least(0, None)
    train_tokens: int | None = at_least(0, None)
