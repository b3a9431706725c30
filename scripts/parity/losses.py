"""The first steps' SFT and DPO losses against the real TRL's."""

from __future__ import annotations

from pathlib import Path

from scripts.bench.inputs import hh_pairs
from scripts.bench.trainers import LOSS_TOLERANCE, OBJECTIVES, Recipe, train
from scripts.parity.checks import Check

PAIRS, STEPS = 3, 3
# High enough that each update moves the loss by far more than the gap allowed.
RATES = {"sft": 5e-5, "dpo": 2e-6}


def first_losses(data: Path, scratch: Path) -> list[Check]:
    """Every step's batch is all of the rows, so their order cannot matter."""
    pairs = sorted(hh_pairs(data, 32), key=lambda pair: sum(map(len, pair.values())))[:PAIRS]
    checks = []
    for objective in OBJECTIVES:
        recipe = Recipe(objective, PAIRS, STEPS, RATES[objective], checkpointing=False)
        our_run = train("seqtool-train", recipe, pairs)
        peer_run = train("trl", recipe, pairs, micro_batch=1)
        for step, losses in enumerate(zip(our_run.losses, peer_run.losses, strict=True), 1):
            checks.append(Check(f"{objective.upper()}, step {step}", *losses, LOSS_TOLERANCE))
    return checks
