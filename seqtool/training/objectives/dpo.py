"""Direct preference optimisation (Rafailov et al., 2023), as a mean over a step's pairs.

`objective.loss=ipo` (Azar et al., 2023) takes each side's mean over its tokens, as TRL does.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from seqtool.config import ObjectiveConfig
from seqtool.errors import BadRecord, ConfigError
from seqtool.figures import OBJECTIVE_FIGURES
from seqtool.metrics.proportions import is_win
from seqtool.training.objectives import BuiltIn, PartInfo, Targets

if TYPE_CHECKING:
    from torch import Tensor

    from seqtool.training.objectives import Sums


class Preference(BuiltIn):
    """The losses on pairs share these rewards, their figures, and an optional SFT term."""

    shapes = ("pair",)
    unit = "record"
    noun = "pair"
    chosen_only = False
    default_lr = 1e-6
    by_length = False  # whether a side counts by its mean log-prob rather than its sum
    dropout = False  # Dropout would add noise to every reward.
    figures = OBJECTIVE_FIGURES["dpo"]

    def __init__(self, config: ObjectiveConfig) -> None:
        super().__init__(config)
        if not self.beta:
            raise ConfigError(f"objective.beta must be above 0, not {self.beta}.")

    def columns(self, part: PartInfo) -> Mapping[str, ArrayLike]:
        if self.by_length and not len(part.target_ids):
            side = ("chosen", "rejected")[part.index]
            raise BadRecord(f"the {side} side has no target, so it has no mean log-prob")
        return {}

    def lengths(self, targets: Targets) -> Tensor:
        """Return the number of targets on each side, as [P, 2]."""
        return targets.part_sums(targets.logprobs.new_ones(len(targets.logprobs)), 2)

    def sums(self, targets: Targets, losses: Tensor, rewards: Tensor) -> Sums:
        """Make the sums that `loss` returns, from each pair's loss [P] and rewards [P, 2]."""
        margins = rewards[:, 0] - rewards[:, 1]
        gains = margins / self.beta
        wins = is_win(gains, self.lengths(targets).sum(1)) if self.reference else gains > 0
        if targets.step.is_reference:  # Any margin is then only rounding.
            wins = wins.new_zeros(wins.shape)
        sums = {
            "loss": losses.sum(),
            "reward_margin": margins.sum(),
            "reward_accuracy": wins.sum(),
            "chosen_reward": rewards[:, 0].sum(),
            "rejected_reward": rewards[:, 1].sum(),
        }
        weight = self.config.sft_weight
        if weight:
            # It is a mean over the step's chosen tokens, and the normaliser counts pairs.
            per_pair = targets.step.num_units / max(targets.step.targets_of_part(0), 1)
            sums["sft_loss"] = -targets.part_sums(targets.logprobs, 2)[:, 0].sum() * per_pair
            sums["loss"] = sums["loss"] + weight * sums["sft_loss"]
        return sums


class DPO(Preference):
    keys = ("beta", "loss", "sft_weight")
    default_beta = 0.1
    reference = "pair sums"

    def __init__(self, config: ObjectiveConfig) -> None:
        super().__init__(config)
        self.by_length = config.loss == "ipo"

    def settings(self) -> dict[str, Any]:
        """`sigmoid` is stored as None, so that runs of the first release, which lack it, resume."""
        return super().settings() | {"loss": "ipo" if self.by_length else None}

    def loss(self, targets: Targets) -> Sums:
        from torch.nn.functional import logsigmoid

        assert targets.reference is not None
        gains = targets.part_sums(targets.logprobs, 2) - targets.reference
        rewards = self.beta * gains
        if self.by_length:
            means = gains / self.lengths(targets)
            losses = (means[:, 0] - means[:, 1] - 1 / (2 * self.beta)).square()
        else:
            losses = -logsigmoid(rewards[:, 0] - rewards[:, 1])
        return self.sums(targets, losses, rewards)


OBJECTIVE = DPO
