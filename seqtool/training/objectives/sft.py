"""Supervised fine-tuning: the mean negated log-prob over all of a step's targets."""

from __future__ import annotations

from typing import TYPE_CHECKING

from seqtool.training.objectives import Objective, Targets

if TYPE_CHECKING:
    from torch import Tensor


class SFT(Objective):
    def loss(self, targets: Targets) -> dict[str, Tensor]:
        return {"loss": -targets.logprobs.sum()}


OBJECTIVE = SFT
