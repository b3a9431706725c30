"""CTranslate2's `score_batch`, which sorts by length and makes its own batches."""

from __future__ import annotations

import json
import math
from pathlib import Path

import ctranslate2

from scripts.bench.records import Record, requests_of


class Tool:
    def __init__(self, model: str, threads: int, streams: int) -> None:
        """The streams share the threads, and each stream runs one batch at a time."""
        self._generator = ctranslate2.Generator(
            model, compute_type="float32", inter_threads=streams, intra_threads=threads // streams
        )
        self._tokens = json.loads(Path(model, "vocabulary.json").read_text(encoding="utf-8"))

    def score(self, records: list[Record], batch_size: int) -> list[float]:
        requests = requests_of(records)
        rows = []
        for context, targets in requests:
            rows.append([self._tokens[token] for token in context + targets])
        # By default it cuts each row at 1,024 tokens.
        results = self._generator.score_batch(rows, max_batch_size=batch_size, max_input_length=0)
        sums = []
        for (_, targets), result in zip(requests, results, strict=True):
            sums.append(math.fsum(result.log_probs[-len(targets) :]))
        return sums
