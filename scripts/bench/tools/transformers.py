"""A plain transformers loop: length-sorted, right-padded batches, and the model's full logits."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from scripts.bench.records import Record, requests_of, sorted_batches


class Tool:
    def __init__(self, model: str) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()

    def score(self, records: list[Record], batch_size: int) -> list[float]:
        return score(self._model, records, batch_size)


@torch.inference_mode()
def score(model: Any, records: list[Record], batch_size: int) -> list[float]:
    requests, device = requests_of(records), model.device
    sums = torch.zeros(len(requests), dtype=torch.float64, device=device)
    for batch in sorted_batches(requests, batch_size):
        rows = [torch.tensor(requests[index][0] + requests[index][1]) for index in batch]
        ids = pad_sequence(rows, batch_first=True).to(device)
        # Padding on the right needs no mask, and attention is faster without one.
        logits = model(ids[:, :-1], use_cache=False).logits
        for row, index in enumerate(batch):
            first, end = len(requests[index][0]), len(rows[row])
            scored = logits[row, first - 1 : end - 1].float()
            losses = cross_entropy(scored, ids[row, first:end], reduction="none")
            sums[index] = -losses.sum(dtype=torch.float64)
        del logits  # or two batches' logits would count towards the peak
    return sums.tolist()
