"""A step of distillation by a plain transformers loop, with both models' full logits."""

from __future__ import annotations

import torch
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM

from scripts.bench.gradients import gradient_norm
from scripts.bench.records import Ids


class Tool:
    def __init__(self, student: str, teacher: str) -> None:
        self._student = AutoModelForCausalLM.from_pretrained(student, dtype=torch.float32).eval()
        self._teacher = AutoModelForCausalLM.from_pretrained(teacher, dtype=torch.float32).eval()

    def step(self, rows: list[Ids], batch_size: int) -> tuple[float, float]:
        """The loss, and the gradient's norm. The rows have one length, so none is padded."""
        fed, loss = torch.tensor(rows)[:, :-1], 0.0
        for ids in fed.split(batch_size):
            share = self._divergence(ids) / fed.numel()
            share.backward()
            loss += share.item()
        norm = gradient_norm(self._student)
        torch.optim.AdamW(self._student.parameters(), fused=True).step()
        return loss, norm

    def _divergence(self, ids: torch.Tensor) -> torch.Tensor:
        """No logits are given a name, so each tensor is freed as early as it can be."""
        with torch.no_grad():
            teacher = self._teacher(ids, use_cache=False).logits.log_softmax(-1)
        student = self._student(ids, use_cache=False).logits.log_softmax(-1)
        return kl_div(student, teacher, reduction="sum", log_target=True)
