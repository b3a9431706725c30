"""`seqtool train`, through its command line."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from scripts.bench.inputs import read_jsonl, write_jsonl
from scripts.bench.stopwatch import time_calls
from scripts.bench.trainers import Recipe
from seqtool.cli.main import run
from seqtool.training.reference import ReferencePass


class Tool:
    def __init__(self, model: str, recipe: dict[str, Any]) -> None:
        self._model, self._recipe = model, Recipe(**recipe)

    def train(self, pairs: list[dict[str, str]]) -> tuple[list[float], float]:
        """Each step's loss, and the seconds of the steps and the reference pass."""
        recipe, reference = self._recipe, time_calls(ReferencePass, "score")
        with tempfile.TemporaryDirectory() as folder:
            settings = {
                "data": write_jsonl(Path(folder, "pairs.jsonl"), pairs),
                "output.dir": Path(folder, "run"),
                "model": self._model,
                "device": "cpu",
                "precision": "fp32",
                "objective": recipe.objective,
                "objective.beta": recipe.beta,
                "data.max_length": recipe.max_length,
                "train.batch_size": recipe.batch_size,
                "train.steps": recipe.steps,
                "train.lr": recipe.lr,
                "train.schedule": "constant",
                "train.shuffle": False,
                "train.max_grad_norm": recipe.max_grad_norm,
                "train.activation_checkpointing": recipe.checkpointing,
            }
            code = run(["train", *(f"{key}={value}" for key, value in settings.items())])
            if code:
                raise SystemExit(code)
            steps = read_jsonl(Path(folder, "run", "metrics.jsonl"))
        assert reference or recipe.objective != "dpo", "the reference pass was not timed"
        return [step["loss"] for step in steps], sum(reference) + sum(s["seconds"] for s in steps)
