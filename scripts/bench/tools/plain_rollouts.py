"""Rollouts' log-probs by a plain transformers loop, with logits for the completions only."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from scripts.bench.rollout_pass import RolloutPass


class Tool(RolloutPass):
    def __init__(self, model: str, temperature: float = 1.0) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._temperature = temperature

    def log_probs(self, ids: Tensor, mask: Tensor, prompt: int) -> Tensor:
        targets = ids[:, prompt:]
        # Padding on the right needs no mask, and attention is faster without one.
        logits = self.model(ids[:, :-1], use_cache=False, logits_to_keep=targets.shape[1]).logits
        if self._temperature != 1:
            logits = logits / self._temperature
        losses = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return -losses.view_as(targets)
