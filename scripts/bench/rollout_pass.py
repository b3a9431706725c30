"""The forward and backward pass over a group of rollouts, which every tool's worker shares."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from scripts.bench.gradients import gradient_norm
from scripts.bench.records import Ids, Record


class RolloutPass(ABC):
    model: Any

    @abstractmethod
    def log_probs(self, ids: Tensor, mask: Tensor, prompt: int) -> Tensor:
        """Of `ids[:, prompt:]`, with gradients. The rows are padded on the right."""

    def step(self, group: Record, batch_size: int) -> list[list[float]]:
        """The completions' log-probs. It leaves behind a policy gradient, as an RL step would."""
        prompt, completions = group["prompt_ids"], group["completion_ids"]
        advantages = torch.linspace(-1, 1, len(completions)) / sum(map(len, completions))
        logprobs = []
        for start in range(0, len(completions), batch_size):
            batch = completions[start : start + batch_size]
            ids, mask = _padded([prompt + completion for completion in batch])
            scores = self.log_probs(ids, mask, len(prompt)) * mask[:, len(prompt) :]
            (-scores.sum(1) @ advantages[start : start + batch_size]).backward()
            logprobs += [
                row[: len(reply)] for row, reply in zip(scores.tolist(), batch, strict=True)
            ]
        return logprobs

    def take_gradient_norm(self) -> float:
        """A call of its own, so that it is not timed. It clears the gradients."""
        norm = gradient_norm(self.model)
        self.model.zero_grad()
        return norm


def _padded(rows: list[Ids]) -> tuple[Tensor, Tensor]:
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    lengths = torch.tensor([len(row) for row in rows])
    return ids, (torch.arange(ids.shape[1]) < lengths[:, None]).long()
