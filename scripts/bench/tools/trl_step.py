"""One real step of a TRL trainer on a given batch. Only generation is replaced; no loss is."""

from __future__ import annotations

import tempfile
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import (
    DistillationConfig,
    DistillationTrainer,
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
)
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.trainer.utils import add_fused_lm_head

from scripts.bench.gradients import gradient_norm
from scripts.bench.records import Ids

Row = dict[str, Any]


class NormReader(TrainerCallback):  # type: ignore[misc]
    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        self.norm = gradient_norm(model)


class OffPolicyGRPO(GRPOTrainer):  # type: ignore[misc]
    """TRL takes the old log-probs from its own model, so its first step could never clip."""

    def _generate_and_score_completions(self, inputs: list[Row]) -> dict[str, Any]:
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs)
        if "sampling_per_token_logps" in batch:
            batch["old_per_token_logps"] = batch["sampling_per_token_logps"]
        return batch


class OfflineDistillation(DistillationTrainer):  # type: ignore[misc]
    """The student learns on the given rows, in place of its own samples."""

    rows: list[Row]

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[Ids], None]:
        self._asked = [self.rows[int(prompt)] for prompt in prompts]
        return [row["prompt_ids"] for row in self._asked], None

    def _generate_single_turn(self, *_: Any, **__: Any) -> list[Ids]:
        return [row["completion_ids"] for row in self._asked]


def load(model: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def numbered_prompts(count: int) -> Dataset:
    """A prompt's text only names its row, whose token ids are then handed over as they are."""
    return Dataset.from_dict({"prompt": [str(index) for index in range(count)]})


def given_rewards(rewards: list[float], **_: Any) -> list[float]:
    return rewards


class Tool:
    """Each method takes the trainer's own settings, and returns what the trainer logs."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()

    def grpo(self, model: str, reference: str | None, rows: list[Row], settings: Row) -> Row:
        """A row is a group, with `rewards` and perhaps the sampler's `logprobs`."""
        size = len(rows[0]["rewards"])

        def rollouts(prompts: list[str], _: GRPOTrainer) -> Row:
            groups = [rows[int(prompt)] for prompt in prompts[::size]]
            sampled: Row = {"logprobs": None}
            sampled["prompt_ids"] = [group["prompt_ids"] for group in groups for _ in range(size)]
            for key in groups[0].keys() - {"prompt_ids"}:
                sampled[key] = [value for group in groups for value in group[key]]
            return sampled

        trainer = OffPolicyGRPO(
            load(model),
            reward_funcs=given_rewards,
            args=GRPOConfig(**self._settings(size * len(rows)), num_generations=size, **settings),
            train_dataset=numbered_prompts(len(rows)),
            rollout_func=rollouts,
        )
        if reference:
            # The trainer has no argument for a reference, so this one is prepared as its own is.
            trainer.ref_model = load(reference).eval()
            add_fused_lm_head(trainer.ref_model, temperature=trainer.temperature)
        return _step(trainer)

    def dpo(self, model: str, reference: str, rows: list[Row], settings: Row) -> Row:
        config = DPOConfig(**self._settings(len(rows)), **settings)
        data = Dataset.from_list(rows)
        return _step(DPOTrainer(load(model), load(reference), args=config, train_dataset=data))

    def simpo(self, model: str, reference: None, rows: list[Row], settings: Row) -> Row:
        config = CPOConfig(**self._settings(len(rows)), loss_type="simpo", **settings)
        tokenizer, data = AutoTokenizer.from_pretrained(model), Dataset.from_list(rows)
        tokenizer.pad_token = tokenizer.eos_token
        return _step(
            CPOTrainer(load(model), args=config, train_dataset=data, processing_class=tokenizer)
        )

    def distill(self, model: str, reference: str, rows: list[Row], settings: Row) -> Row:
        config = DistillationConfig(**self._settings(len(rows)), **settings)
        data = numbered_prompts(len(rows))
        trainer = OfflineDistillation(load(model), load(reference), config, train_dataset=data)
        trainer.rows = rows
        return _step(trainer)

    def _settings(self, batch_size: int) -> Row:
        return step_settings(self._folder.name, batch_size)


def step_settings(folder: str, batch_size: int) -> Row:
    """The batch goes through at once, because TRL takes some means within a micro-batch."""
    return {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "disable_dropout": True,
        "activation_checkpointing": False,
        "per_device_train_batch_size": batch_size,
        "max_steps": 1,
        "optim": "sgd",
        "max_grad_norm": 0,  # no clipping, so the gradients can be read before the update
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _step(trainer: Any) -> Row:
    reader = NormReader()
    trainer.add_callback(reader)
    trainer.train()
    return {**trainer.state.log_history[0], "grad_norm": reader.norm}
