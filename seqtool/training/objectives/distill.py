"""Distillation: the mean over a step's targets of the KL between a teacher and the model.

Both are taken at `objective.temperature`, and the loss has no factor of its square. A stored
teacher is renormalised over its top k, while the model stays normalised over all tokens.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from seqtool.config import ObjectiveConfig
from seqtool.errors import ConfigError
from seqtool.figures import OBJECTIVE_FIGURES
from seqtool.training.objectives import Targets
from seqtool.training.objectives.sft import SFT, weighted_sum

if TYPE_CHECKING:
    from seqtool.training.objectives import Sums


class Distill(SFT):
    keys = ("temperature", "reverse", "sft_weight")
    is_likelihood = False
    # The teacher runs without dropout, so with it a model could not match even its own copy.
    dropout = False

    def __init__(self, config: ObjectiveConfig) -> None:
        super().__init__(config)
        self.reference = "live" if config.reference_scores is None else "top-k"
        if config.reverse and self.reference == "top-k":
            raise ConfigError(
                "objective.reverse needs the teacher's log-probs of all tokens, and stored scores "
                "have only the top k. Name the teacher with reference=."
            )
        self.kl_temperature = config.temperature
        self.reverse_kl = config.reverse
        # The SFT term needs log-probs at temperature 1. Without that term, one pass over the logits
        # gives both the KL and the log-probs.
        self.temperature = 1.0 if config.sft_weight else config.temperature
        if config.sft_weight:
            self.figures = OBJECTIVE_FIGURES["distill"]

    def loss(self, targets: Targets) -> Sums:
        divergence = targets.kl
        if divergence is None:  # The teacher is stored, so the KL is taken over its top k.
            assert targets.top_logprobs is not None
            teacher = (targets.columns["top_logprobs"] / self.kl_temperature).log_softmax(1)
            divergence = (teacher.exp() * (teacher - targets.top_logprobs)).sum(1)
        kl = weighted_sum(divergence, targets)
        if not self.config.sft_weight:
            return {"loss": kl}
        sft = -weighted_sum(targets.logprobs, targets)
        return {"loss": kl + self.config.sft_weight * sft, "kl": kl, "sft_loss": sft}


OBJECTIVE = Distill
