"""Rollouts' log-probs by the routine that TRL's GRPO trainer calls for its loss."""

from __future__ import annotations

import tempfile

from torch import Tensor
from trl import GRPOConfig, GRPOTrainer

from scripts.bench.rollout_pass import RolloutPass
from scripts.bench.tools import trl_step


class Tool(RolloutPass):
    def __init__(self, model: str) -> None:
        with tempfile.TemporaryDirectory() as folder:  # nothing is ever written to it
            self._trainer = GRPOTrainer(
                trl_step.load(model),
                reward_funcs=trl_step.given_rewards,
                args=GRPOConfig(**trl_step.step_settings(folder, 8)),
                train_dataset=trl_step.numbered_prompts(1),
            )
        self.model = self._trainer.model

    def log_probs(self, ids: Tensor, mask: Tensor, prompt: int) -> Tensor:
        routine = self._trainer._get_per_token_logps_and_entropies
        return routine(self.model, ids, mask, ids.shape[1] - prompt)[0]
