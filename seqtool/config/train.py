"""The `objective` group, and the training loop's settings."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from seqtool.config.schema import at_least, one_of, positive


@dataclass
class ObjectiveConfig:
    name: str = "sft"  # a module of training/objectives/
    beta: float = positive(0.1)
    reference_scores: str | None = None  # an output of score-logprobs, instead of a reference pass


@dataclass
class LoraConfig:
    rank: int | None = at_least(1, None)  # None: train all the weights
    alpha: float | None = positive(None)  # None: twice the rank
    dropout: float = at_least(0, 0.0)
    modules: list[str] | None = None  # None: every linear layer but the head


@dataclass
class TrainConfig:
    epochs: int = at_least(1, 1)
    steps: int | None = at_least(1, None)  # overrides epochs, cycling the data
    batch_size: int = at_least(1, 8)  # over all ranks, in the objective's items
    shuffle: bool = True

    optimizer: str = one_of("adamw", "sgd")
    lr: float | None = at_least(0, None)  # None: by the objective, and higher for LoRA
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    weight_decay: float = at_least(0, 0.0)
    warmup_steps: int = at_least(0, 0)
    schedule: str = one_of("linear", "cosine", "constant")
    max_grad_norm: float | None = positive(1.0)  # None: no clipping

    lora: LoraConfig = field(default_factory=LoraConfig)
    activation_checkpointing: bool = False

    valid: dict[str, Any] = field(default_factory=dict)  # as data.sets
    valid_every: int = at_least(1, 100)  # steps; the last step is always validated
    save_every: int = at_least(1, 500)  # steps
    keep_checkpoints: int = at_least(1, 2)

    freeze: list[str] | None = None  # modules or weights that do not learn
