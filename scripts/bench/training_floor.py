"""The matmul floor of a run of SFT or DPO on hh pairs."""

from __future__ import annotations

from scripts.bench.processes import Worker
from scripts.bench.records import Record
from scripts.bench.trainers import Recipe
from scripts.bench.workloads import PublicText


class TrainingFloor:
    def __init__(self, worker: Worker, model: str, recipe: Recipe, source: PublicText) -> None:
        self._worker = worker
        self.multiply_adds, _ = worker.call(
            "training_multiply_adds",
            model=model,
            steps=trained_records(recipe, source),
            reference=recipe.objective == "dpo",
        )
        self.rates: list[float] = []

    def measure(self) -> float:
        """Measure the matmul rate now, and return the floor in seconds."""
        self.rates.append(self._worker.call("matmul_rate")[0])
        return float(self.multiply_adds / self.rates[-1])


def trained_records(recipe: Recipe, source: PublicText) -> list[list[Record]]:
    """Each step's tokens. Both tools end a reply with EOS, and SFT takes the chosen reply alone."""
    records: list[Record] = []
    for pair in source.pairs(recipe.batch_size * recipe.steps):
        prompt, replies = pair["prompt_ids"], pair["completion_ids"]
        if recipe.objective == "sft":
            replies = replies[:1]
        room = max(recipe.max_length - len(prompt), 0)
        completions = [[*reply, source.end][:room] for reply in replies]
        records.append({"prompt_ids": prompt, "completion_ids": completions if room else []})
    size = recipe.batch_size
    return [records[start : start + size] for start in range(0, len(records), size)]
