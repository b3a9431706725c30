"""seqtool's Scorer, with its default settings."""

from __future__ import annotations

from typing import Any

from scripts.bench.floor import matmul_rate, multiply_adds
from scripts.bench.records import Record, logprobs_of, requests_of
from seqtool import Scorer


class Tool:
    def __init__(self, model: str, device: str = "cpu", precision: str = "fp32") -> None:
        self._scorer = Scorer.from_pretrained(model, device=device, precision=precision)

    def score(self, records: list[Record]) -> list[float]:
        return logprobs_of(self._scorer.score(records))

    def floor(self, records: list[Record]) -> dict[str, Any]:
        model = self._scorer.model
        rate = matmul_rate(model.device, model.dtype)
        return {"seconds": multiply_adds(model, requests_of(records)) / rate, "rate": rate}
