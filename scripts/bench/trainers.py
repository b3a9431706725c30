"""One training run by seqtool or by TRL, each in a fresh process."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from scripts.bench.inputs import MODELS, fetch_model
from scripts.bench.processes import Worker

MODEL = MODELS["SmolLM2-135M"]
OBJECTIVES = ("sft", "dpo")
LOSS_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Recipe:
    """Both tools also use fp32, AdamW with no decay, a constant rate and the rows' own order."""

    objective: str
    batch_size: int
    steps: int
    lr: float
    checkpointing: bool
    beta: float = 0.1
    max_grad_norm: float = 1.0
    max_length: int = 1024


@dataclass(frozen=True)
class Run:
    losses: list[float]
    seconds: float  # of the steps and DPO's reference pass: no start-up, and no saving
    whole_seconds: float
    peak_gb: float


def train(
    tool: str, recipe: Recipe, pairs: list[dict[str, str]], model: str = MODEL, **options: Any
) -> Run:
    """`tool` is seqtool-train, or trl with its `micro_batch`."""
    fetch_model(model)
    with Worker(tool, model=model, recipe=asdict(recipe)) as worker:
        (losses, seconds), _ = worker.call("train", pairs=pairs, **options)
        usage = worker.finish()
    return Run(losses, seconds, usage.seconds, usage.peak_gb)
