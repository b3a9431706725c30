"""lm-eval's transformers backend. It sorts by length itself, and its logits cache is on."""

from __future__ import annotations

from pathlib import Path

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from scripts.bench.inputs import read_jsonl
from scripts.bench.records import Record, requests_of
from scripts.parity.lm_eval_tasks import logprobs_of, peer_samples


class Tool:
    def __init__(self, model: str, window: int | None = None) -> None:
        self._lm = HFLM(model, device="cpu", dtype="float32", max_length=window)

    def score(self, records: list[Record], batch_size: int) -> list[float]:
        """Through the method that `loglikelihood` calls once it has tokenised."""
        self._lm.batch_size_per_gpu = batch_size
        requests = [(None, context, targets) for context, targets in requests_of(records)]
        answers = self._lm._loglikelihood_tokens(requests, disable_tqdm=True)
        return [logprob for logprob, _ in answers]

    def arc_easy(
        self, file: str, shot_file: str, items: int, shots: int, batch_size: int
    ) -> list[float]:
        """Its own task of that name, with the first rows of `shot_file` as the shots."""
        self._lm.batch_size_per_gpu = batch_size
        rows, pool = read_jsonl(Path(file), items), read_jsonl(Path(shot_file))
        fixed = {"sampler": "first_n"}
        samples = peer_samples(
            self._lm, "arc_easy", rows, pool, shots, limit=items, fewshot_config=fixed
        )
        return [logprob for sample in samples for logprob in logprobs_of(sample)]

    def rolling(self, texts: list[str]) -> list[float]:
        requests = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in texts]
        return list(self._lm.loglikelihood_rolling(requests, disable_tqdm=True))
