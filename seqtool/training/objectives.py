"""An objective turns a step's log-probs into its loss, and any further figures to log.

It sees the whole global batch: `logprobs` [E] is each example's sum over its targets. A micro-batch
differentiates it for its own examples alone, so how a step is divided cannot change the update.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from seqtool.training.examples import GlobalBatch

Objective = Callable[[GlobalBatch, Tensor], dict[str, Tensor]]
PairScores = NDArray[np.float64]  # [pairs, 2] summed log-probs, the chosen side first


def sft(batch: GlobalBatch, logprobs: Tensor) -> dict[str, Tensor]:
    return {"loss": -logprobs.sum() / batch.num_targets}


def dpo(
    batch: GlobalBatch, logprobs: Tensor, *, reference: PairScores, beta: float
) -> dict[str, Tensor]:
    queued = logprobs.is_cuda  # a blocking copy would wait for the whole forward pass
    slots = torch.from_numpy(2 * batch.owners + batch.sides)
    slots = slots.to(logprobs.device, non_blocking=queued)
    policy = logprobs.new_zeros(2 * len(batch.items)).index_add(0, slots, logprobs).view(-1, 2)
    before = torch.from_numpy(reference[batch.items]).to(policy, non_blocking=queued)
    rewards = beta * (policy - before)
    margins = rewards[:, 0] - rewards[:, 1]
    return {
        "loss": -F.logsigmoid(margins).mean(),
        "reward_margin": margins.mean(),
        "reward_accuracy": (margins > 0).to(margins.dtype).mean(),
        "chosen_reward": rewards[:, 0].mean(),
        "rejected_reward": rewards[:, 1].mean(),
    }
