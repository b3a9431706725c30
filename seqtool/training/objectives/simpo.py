"""SimPO (Meng et al., 2024): a side's reward is its mean log-prob, so there is no reference."""

from __future__ import annotations

from typing import TYPE_CHECKING

from seqtool.training.objectives import Targets
from seqtool.training.objectives.dpo import Preference

if TYPE_CHECKING:
    from seqtool.training.objectives import Sums


class SimPO(Preference):
    keys = ("beta", "gamma", "sft_weight")
    default_beta = 2.0
    by_length = True

    def loss(self, targets: Targets) -> Sums:
        from torch.nn.functional import logsigmoid

        rewards = self.beta * targets.part_sums(targets.logprobs, 2) / self.lengths(targets)
        losses = -logsigmoid(rewards[:, 0] - rewards[:, 1] - self.config.gamma)
        return self.sums(targets, losses, rewards)


OBJECTIVE = SimPO
