"""seqtool's Scorer, with its default settings."""

from __future__ import annotations

from scripts.bench.floor import matmul_rate, multiply_adds
from scripts.bench.records import Record, logprobs_of, requests_of
from seqtool import Scorer


class Tool:
    def __init__(self, model: str) -> None:
        self._scorer = Scorer.from_pretrained(model, device="cpu", precision="fp32")

    def score(self, records: list[Record]) -> list[float]:
        return logprobs_of(self._scorer.score(records))

    def multiply_adds(self, records: list[Record]) -> int:
        return multiply_adds(self._scorer.model, requests_of(records))

    def matmul_rate(self) -> float:
        return matmul_rate(self._scorer.model.device, self._scorer.model.dtype)
