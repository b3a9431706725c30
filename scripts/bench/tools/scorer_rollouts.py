"""Rollouts' log-probs by `Scorer.log_probs`, with its default settings.

The name does not begin with seqtool, so the worker leaves the allocator as a user's loop has it.
"""

from __future__ import annotations

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from scripts.bench.rollout_pass import RolloutPass
from seqtool import Scorer


class Tool(RolloutPass):
    def __init__(self, model: str) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._scorer = Scorer(self.model, AutoTokenizer.from_pretrained(model))

    def log_probs(self, ids: Tensor, mask: Tensor, prompt: int) -> Tensor:
        loss_mask = mask.clone()
        loss_mask[:, :prompt] = 0
        return self._scorer.log_probs(ids, mask, loss_mask)[:, prompt:]
