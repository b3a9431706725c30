"""Direct preference optimisation (Rafailov et al., 2023), as a mean over a step's pairs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from seqtool.training.objectives import Objective, Targets
from seqtool.types import Figure, GlobalBatch, Shape

if TYPE_CHECKING:
    from torch import Tensor


class DPO(Objective):
    shapes: ClassVar[Mapping[Shape, str]] = {"pair": "pairs (chosen and rejected)"}
    whole_records = "pair"
    reference = "pair sums"
    chosen_only = False
    default_lr = 1e-6
    dropout = False  # the reference is scored without it, so it would be noise in every reward
    figures: ClassVar[Mapping[str, Figure]] = {
        "reward_margin": Figure("reward margin", "+.4f"),
        "reward_accuracy": Figure("reward accuracy", ".0%"),
    }

    def loss(self, targets: Targets) -> dict[str, Tensor]:
        from torch.nn.functional import logsigmoid

        assert targets.reference is not None
        rewards = self.config.beta * (targets.part_sums(2) - targets.reference)
        margins = rewards[:, 0] - rewards[:, 1]
        return {
            "loss": -logsigmoid(margins).sum(),
            "reward_margin": margins.sum(),
            "reward_accuracy": (margins > 0).sum(),
            "chosen_reward": rewards[:, 0].sum(),
            "rejected_reward": rewards[:, 1].sum(),
        }

    def normaliser(self, batch: GlobalBatch) -> float:
        return len(batch.items)

    def settings(self) -> dict[str, Any]:
        return {"objective.beta": self.config.beta}


OBJECTIVE = DPO
