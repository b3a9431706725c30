"""seqtool's Scorer, with its default settings, in a process that nothing has tuned."""

from __future__ import annotations

from scripts.bench.records import Record, logprobs_of
from seqtool import Scorer


class Tool:
    def __init__(self, model: str) -> None:
        self._scorer = Scorer.from_pretrained(model, device="cpu", precision="fp32")

    def score(self, records: list[Record]) -> list[float]:
        return logprobs_of(self._scorer.score(records))
