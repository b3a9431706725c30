"""The `objective` group, and the training loop's settings."""

from __future__ import annotations

from dataclasses import dataclass

from seqtool.config.schema import one_of, positive


@dataclass
class ObjectiveConfig:
    name: str = one_of("sft", "dpo")
    beta: float = positive(0.1)


@dataclass
class TrainConfig:
    pass
