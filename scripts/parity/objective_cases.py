"""The objectives' settings that are checked, in seqtool's words and in TRL's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from scripts.bench.inputs import GPT2, MODELS

SMOL, SMOL_INSTRUCT = MODELS["SmolLM2-135M"], "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Case:
    name: str
    objective: str
    ours: dict[str, Any]  # the keys under `objective.`
    theirs: dict[str, Any]  # the arguments of the trainer's config
    reference: str | None = None
    model: str = MODELS["distilgpt2"]
    off_policy: bool = False  # whether GRPO's rollouts come with a sampler's log-probs


CASES = [
    Case("GRPO, on-policy", "grpo", {}, {}),
    Case("GRPO, dapo", "grpo", {}, {}, off_policy=True),
    Case("GRPO, grpo", "grpo", {"reduction": "grpo"}, {"loss_type": "grpo"}, off_policy=True),
    Case(
        "GRPO, dr_grpo, unscaled rewards",
        "grpo",
        {"reduction": "dr_grpo", "max_completion_length": 20, "scale_rewards": False},
        {"loss_type": "dr_grpo", "max_completion_length": 20, "scale_rewards": "none"},
        off_policy=True,
    ),
    Case(
        "GRPO, sequence ratio, uneven clips",
        "grpo",
        {"ratio": "sequence", "clip_low": 0.1, "clip_high": 0.28},
        {"importance_sampling_level": "sequence", "epsilon": 0.1, "epsilon_high": 0.28},
        off_policy=True,
    ),
    Case("GRPO, on-policy, KL", "grpo", {"beta": 0.1}, {"beta": 0.1}, GPT2),
    Case(
        "GRPO, KL, temperature 0.7",
        "grpo",
        {"beta": 0.04, "temperature": 0.7},
        {"beta": 0.04, "temperature": 0.7},
        GPT2,
        off_policy=True,
    ),
    Case(
        "GRPO, grpo, sequence ratio, KL, SmolLM2",
        "grpo",
        {"reduction": "grpo", "ratio": "sequence", "beta": 0.1},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "beta": 0.1},
        SMOL_INSTRUCT,
        SMOL,
        off_policy=True,
    ),
    Case("IPO", "dpo", {"loss": "ipo", "beta": 0.3}, {"loss_type": ["ipo"], "beta": 0.3}, GPT2),
    Case(
        "DPO with SFT",
        "dpo",
        {"beta": 0.2, "sft_weight": 0.5},
        {"beta": 0.2, "loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]},
        GPT2,
    ),
    Case(
        "SimPO",
        "simpo",
        {"beta": 2.5, "gamma": 1.4},
        {"beta": 2.5, "simpo_gamma": 1.4, "cpo_alpha": 0},
    ),
    Case(
        "SimPO with SFT",
        "simpo",
        {"beta": 2.0, "gamma": 0.5, "sft_weight": 0.3},
        {"beta": 2.0, "simpo_gamma": 0.5, "cpo_alpha": 0.3},
    ),
    Case("Distillation, forward", "distill", {"reverse": False}, {"beta": 0}, GPT2),
    Case("Distillation, reverse", "distill", {"reverse": True}, {"beta": 1}, GPT2),
    Case(
        "Distillation, forward, temperature 2",
        "distill",
        {"reverse": False, "temperature": 2.0},
        {"beta": 0, "temperature": 2.0},
        GPT2,
    ),
    Case(
        "Distillation, reverse, temperature 0.7",
        "distill",
        {"reverse": True, "temperature": 0.7},
        {"beta": 1, "temperature": 0.7},
        GPT2,
    ),
]
