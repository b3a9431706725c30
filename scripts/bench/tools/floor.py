"""The floor's two factors. Measuring them here leaves the allocator of seqtool's process alone."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from scripts.bench.floor import matmul_rates, multiply_adds, training_multiply_adds
from scripts.bench.records import Record, requests_of

_CONTENDER = 0.8  # A kind of matmul that once reaches this share of the best is measured again.


class Tool:
    def __init__(self) -> None:
        self._kinds: list[str] | None = None

    def multiply_adds(self, model: str, records: list[Record]) -> int:
        return multiply_adds(_without_weights(model), requests_of(records))

    def training_multiply_adds(self, model: str, steps: list[list[Record]], reference: bool) -> int:
        batches = [requests_of(records) for records in steps]
        return training_multiply_adds(_without_weights(model), batches, reference)

    def matmul_rate(self) -> float:
        """Multiply-adds a second, by the fastest matmul that the machine has."""
        rates = matmul_rates(self._kinds)
        best = max(rates.values())
        if self._kinds is None:
            self._kinds = [kind for kind, rate in rates.items() if rate >= _CONTENDER * best]
        return best


def _without_weights(model: str) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
