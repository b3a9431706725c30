"""Supervised fine-tuning: the weighted mean of the negative log-probs of a step's targets."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from seqtool.training.objectives import BuiltIn, PartInfo, Step, Targets

if TYPE_CHECKING:
    from torch import Tensor

    from seqtool.training.objectives import Sums


class SFT(BuiltIn):
    weighs = True
    is_likelihood = True
    column_defaults = MappingProxyType({"weight": 1.0})

    def columns(self, part: PartInfo) -> Mapping[str, ArrayLike]:
        return {} if part.weights is None else {"weight": part.weights}

    def loss(self, targets: Targets) -> Sums:
        return {"loss": -weighted_sum(targets.logprobs, targets)}

    def normaliser(self, step: Step) -> float:
        """Divide by the weights' sum, so that a weight of 2 equals having the record twice."""
        return step.total("weight")


def weighted_sum(values: Tensor, targets: Targets) -> Tensor:
    return (values * targets.columns["weight"]).sum()


OBJECTIVE = SFT
