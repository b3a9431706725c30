"""Divide a step's examples among the ranks, and each rank's share into micro-batches."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from seqtool.batching.packing import pack
from seqtool.batching.plan import Batching, plan_batches
from seqtool.batching.ranks import deal
from seqtool.engine.engine import Engine
from seqtool.types import Example, GlobalBatch

# Backward keeps every layer's activations, so the budgets are smaller than for scoring.
_CPU_BUDGET = 512
_GPU_BUDGET = 16384
_LAYER_BYTES = 64  # that a layer keeps for a token and hidden unit, in 16 bits


@dataclass(slots=True)
class MicroBatches:
    """Micro-batches, as indices into the step's examples."""

    batches: list[list[int]] = field(default_factory=list)
    # Those that hold only part of a pair. They run once before, to give each other their scores.
    partial: list[list[int]] = field(default_factory=list)


def training_batching(engine: Engine, max_tokens: int | None, recomputes: bool) -> Batching:
    """`recomputes` says that activation checkpointing is on."""
    backbone, budget = engine.backbone, _CPU_BUDGET
    if backbone.device.type == "cuda":
        memory = torch.cuda.get_device_properties(backbone.device).total_memory // 4
        layers = len(backbone.model_info.layers) or 32
        kept = 2 + layers / 16 if recomputes else layers
        width = backbone.model_info.config.hidden_size * backbone.precision.compute.itemsize // 2
        budget = int(np.clip(memory / (kept * width * _LAYER_BYTES), _CPU_BUDGET, _GPU_BUDGET))
    return engine.batching.with_budget(max_tokens or budget * engine.sp_degree)


def divide(batch: GlobalBatch, batching: Batching, groups: int) -> list[list[list[int]]]:
    """For each group of ranks, its items as lists of examples. The groups get equal tokens."""
    items: list[list[int]] = [[] for _ in batch.items]
    for index, owner in enumerate(batch.owners.tolist()):
        items[owner].append(index)
    if groups == 1:
        return [items]

    def positions(item: list[int]) -> int:
        return len(_stand_in([batch.examples[index] for index in item], batching).tokens)

    return deal(items, positions, groups)


def plan_share(items: list[list[int]], examples: list[Example], batching: Batching) -> MicroBatches:
    """An item's examples stay side by side, unless the model must take them one at a time."""
    share = MicroBatches()
    packed: list[list[int]] = []
    padded: list[list[int]] = []
    limit = batching.alone_above
    for item in items:
        members = [examples[index] for index in item]
        if limit is not None and any(len(batching.fed(e)) > limit for e in members):
            share.batches += [[index] for index in item]
            share.partial += [[index] for index in item if len(item) > 1]
        else:
            (packed if _packs(members, batching) else padded).append(item)
    rows = max(map(len, padded), default=1)
    budgets = (batching.max_tokens, batching.max_tokens // rows)
    for kind, budget in zip((packed, padded), budgets, strict=True):
        stand_ins = [_stand_in([examples[index] for index in item], batching) for item in kind]
        for plan in plan_batches(
            stand_ins, replace(batching, alone_above=None).with_budget(budget)
        ):
            share.batches.append([index for member in plan.members for index in kind[member]])
    return share


def _packs(members: list[Example], batching: Batching) -> bool:
    return batching.layout == "packed" and not any(example.images for example in members)


def _stand_in(members: list[Example], batching: Batching) -> Example:
    """One example that takes as much of a row as these do, for the planner to place."""
    fed = [batching.fed(example) for example in members]
    if _packs(members, batching):
        tokens = np.append(pack(fed, batching.share_prefixes).tokens, 0)
    else:
        tokens = np.append(max(fed, key=len), 0)
    images = next((example.images for example in members if example.images), None)
    return Example(tokens, np.ones(len(tokens), np.bool_), images)
