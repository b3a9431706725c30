"""minicons' causal scorer, on length-sorted batches in inference mode."""

from __future__ import annotations

import torch
from minicons.scorer import IncrementalLMScorer

from scripts.bench.records import Record, requests_of, sorted_batches


class Tool:
    def __init__(self, model: str) -> None:
        self._scorer = IncrementalLMScorer(model, "cpu", dtype=torch.float32)
        self._scorer.model.config.use_cache = False

    @torch.inference_mode()
    def score(self, records: list[Record], batch_size: int) -> list[float]:
        """Through the method that `conditional_score` calls once it has tokenised."""
        requests = requests_of(records)
        sums = [0.0] * len(requests)
        for batch in sorted_batches(requests, batch_size):
            rows = [requests[index][0] + requests[index][1] for index in batch]
            encoded = self._scorer.tokenizer.pad({"input_ids": rows}, return_tensors="pt")
            offsets = [len(requests[index][0]) - 1 for index in batch]
            scores = self._scorer.compute_stats((encoded, offsets), return_tensors=True)
            for index, score in zip(batch, scores, strict=True):
                sums[index] = score.sum(dtype=torch.float64).item()
        return sums
