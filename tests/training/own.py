"""Objectives as a user would write them, rightly and wrongly."""

from typing import ClassVar

import seqtool


class EntropyBonus(seqtool.Objective):
    entropy, temperature = True, 0.8

    def __init__(self, bonus):
        self.bonus = bonus

    def loss(self, targets):
        return {"loss": -(targets.logprobs + self.bonus * targets.entropy).sum()}


class Weighted(seqtool.Objective):
    default_lr = 0.05
    reads = ("weights",)
    figures: ClassVar = {"mean_weight": seqtool.Figure("mean weight", ".3f")}

    def columns(self, part):
        return {"weights": part.record["weights"]}

    def loss(self, targets):
        weights = targets.columns["weights"]
        return {"loss": -(weights * targets.logprobs).sum(), "mean_weight": weights.sum()}


class Normalised(Weighted):
    def __init__(self, by):
        self.by = by

    def normaliser(self, step):
        return 100 if self.by == "constant" else step.total("weights")

    def loss(self, targets):
        return {"loss": -targets.logprobs.sum()}


class Anchored(seqtool.Objective):
    reference = "tokens"

    def loss(self, targets):
        return {"loss": (targets.logprobs - targets.columns["reference_logprobs"]).square().sum()}


class Mistaken(seqtool.Objective):
    def __init__(self, how, unit="example"):
        self.how, self.unit = how, unit

    def loss(self, targets):
        loss = -targets.logprobs
        return {
            "mean": {"loss": loss.mean()},
            "bare": loss.sum(),
            "unsummed": {"loss": loss},
            "detached": {"loss": loss.sum().detach()},
            "taken": {"loss": loss.sum(), "tokens": loss.sum()},
        }[self.how]
