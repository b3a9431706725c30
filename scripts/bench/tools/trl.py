"""TRL's trainers. DPO scores its reference first, so that no second model stays in memory."""

from __future__ import annotations

import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerFast, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from scripts.bench.stopwatch import time_calls
from scripts.bench.trainers import Recipe


class StepClock(TrainerCallback):  # type: ignore[misc]
    seconds = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds += time.perf_counter() - self._started


class Tool:
    def __init__(self, model: str, recipe: dict[str, Any]) -> None:
        self._model, self._recipe = model, Recipe(**recipe)

    def train(self, pairs: list[dict[str, str]], micro_batch: int) -> tuple[list[float], float]:
        """Each step's loss, and the seconds of the steps and the reference pass."""
        recipe, clock = self._recipe, StepClock()
        reference = time_calls(DPOTrainer, "_precompute_ref_logps")
        rows = pairs
        if recipe.objective == "sft":
            rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs]
        # Sorting within a step changes no update, and spares the micro-batches padding.
        steps = [
            rows[start : start + recipe.batch_size]
            for start in range(0, len(rows), recipe.batch_size)
        ]
        data = Dataset.from_list([row for step in steps for row in sorted(step, key=_characters)])
        # This follows tokenizer.json, as seqtool does. AutoTokenizer gives SmolLM2 the class of
        # GPT-2, which drops its rule for digits, and so splits the blank line before one.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(self._model)
        with tempfile.TemporaryDirectory() as folder:
            settings = self._settings(folder, micro_batch)
            if recipe.objective == "sft":
                kind, config = SFTTrainer, SFTConfig(**settings)
            else:
                kind = DPOTrainer
                config = DPOConfig(beta=recipe.beta, precompute_ref_log_probs=True, **settings)
            trainer = kind(
                self._model,
                args=config,
                train_dataset=data,
                processing_class=tokenizer,
                callbacks=[clock],
            )
            trainer.train()
        losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
        return losses, sum(reference) + clock.seconds

    def _settings(self, folder: str, micro_batch: int) -> dict[str, Any]:
        recipe = self._recipe
        return {
            "output_dir": folder,
            "use_cpu": True,
            "bf16": False,
            "model_init_kwargs": {"dtype": torch.float32},
            "max_length": recipe.max_length,
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": recipe.batch_size // micro_batch,
            "max_steps": recipe.steps,
            "learning_rate": recipe.lr,
            "lr_scheduler_type": "constant",
            "train_sampling_strategy": "sequential",
            "max_grad_norm": recipe.max_grad_norm,
            "activation_checkpointing": recipe.checkpointing,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }


def _characters(row: dict[str, str]) -> int:
    return sum(map(len, row.values()))
