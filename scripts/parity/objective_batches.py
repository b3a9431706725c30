"""A short batch for each objective, as seqtool's records and as the rows for TRL's worker."""

from __future__ import annotations

import random
from functools import cache
from pathlib import Path
from typing import Any

from scripts.bench.inputs import hh_pairs
from scripts.bench.processes import Worker
from scripts.bench.records import Record
from scripts.bench.workloads import PublicText
from scripts.parity.objective_cases import SMOL, Case

Row = dict[str, Any]

LENGTHS = [(5, 14, 8, 11), (12, 3, 9, 6), (4, 7, 10, 5)]
# The last group's rewards are equal, so it has no advantage, and yet its tokens count.
REWARDS = [(1.0, 0.0, 0.25, 2.0), (-1.0, 0.5, 3.0, 0.0), (1.0, 1.0, 1.0, 1.0)]
# Each rollout's mean log ratio. With REWARDS, some are clipped above, some below and some not.
DRIFTS = [(0.45, -0.45, 0.4, 0.0), (-0.05, -0.5, -0.4, 0.1), (0.3, -0.3, 0.0, 0.1)]


def batch_of(case: Case, data: Path) -> tuple[list[Row], list[Row]]:
    if case.objective in ("dpo", "simpo"):
        rows = _pairs(data)
    elif case.objective == "distill":
        groups = _groups(data, case.model)
        rows = [
            {**group, "completion_ids": ids} for group in groups for ids in group["completion_ids"]
        ]
    elif case.off_policy:
        rows = _sampled(data, case.model, case.ours.get("temperature", 1.0))
        return [padded_rollouts(row) for row in rows], rows
    else:
        rows = _rewarded(data, case.model)
    return rows, rows


def padded_rollouts(group: Row) -> Row:
    """The action columns line up with the last tokens of each row."""
    prompt, completions = group["prompt_ids"], group["completion_ids"]
    width = max(map(len, completions))

    def pad(values: list[Any]) -> list[Any]:
        return values + [0] * (width - len(values))

    actions = [pad([1] * len(ids)) for ids in completions]
    return {
        "input_ids": [prompt + pad(ids) for ids in completions],
        "attention_mask": [[1] * len(prompt) + mask for mask in actions],
        "action_mask": actions,
        "action_log_probs": [pad(values) for values in group["logprobs"]],
        "rewards": group["rewards"],
    }


def _pairs(data: Path) -> list[Row]:
    pairs = sorted(hh_pairs(data, 32), key=lambda pair: sum(map(len, pair.values())))[:3]
    # TRL's SimPO adds a BOS that GPT-2's tokenizer does not, unless the prompt has it already.
    return [{**pair, "prompt": "<|endoftext|>" + pair["prompt"]} for pair in pairs]


@cache
def _groups(data: Path, model: str) -> list[Record]:
    # TRL pads prompts on the left and gives no position ids, which only rotary positions forgive.
    prompts = (16, 9, 12) if model == SMOL else (16, 16, 16)
    text = PublicText(data, model)
    return [
        {"prompt_ids": text.take(prompt), "completion_ids": [text.take(n) for n in lengths]}
        for prompt, lengths in zip(prompts, LENGTHS, strict=True)
    ]


def _rewarded(data: Path, model: str) -> list[Row]:
    groups = zip(_groups(data, model), REWARDS, strict=True)
    return [{**group, "rewards": rewards} for group, rewards in groups]


@cache
def _sampled(data: Path, model: str, temperature: float) -> list[Row]:
    """A stale sampler's log-probs: the model's own, moved for each rollout and for each token."""
    groups, noise = _rewarded(data, model), random.Random(0)
    with Worker("plain-rollouts", model=model, temperature=temperature) as plain:
        for group, drifts in zip(groups, DRIFTS, strict=True):
            scored, _ = plain.call("step", group=group, batch_size=len(drifts))
            group["logprobs"] = [
                [min(0.0, value - noise.gauss(drift, 0.2)) for value in values]
                for values, drift in zip(scored, drifts, strict=True)
            ]
    return groups
