"""Command lines for one random model, and how each one's files are judged."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM

from scripts.bench.inputs import read_jsonl
from scripts.gpu_check.agreement import Figures, PlainGradients, PlainScores, judge_paths
from scripts.gpu_check.findings import require
from scripts.gpu_check.models import make_config, random_model
from scripts.gpu_check.plain import mean_loss
from scripts.gpu_check.samples import BATCH, Data, Samples
from scripts.gpu_check.settings import Settings

# After one such step, a weight has moved by exactly its gradient.
_ONE_STEP = ("train.steps=1", "train.optimizer=sgd", "train.lr=1", "train.max_grad_norm=null")
_BETA = 0.1


@dataclass(frozen=True)
class Command:
    name: str
    arguments: list[str]
    judge: Callable[[Figures], None]


class Commands:
    def __init__(self, shape: str, settings: Settings, folder: Path) -> None:
        self._settings, self._folder = settings, folder
        self.samples = Samples(folder, tiny=settings.tiny)
        self.model = random_model(make_config(shape, tiny=settings.tiny), settings.device)
        self.saved = self._save("model")

    def collate_check(self) -> Command:
        chats = self.samples.chats

        def judge(output: Path, figures: Figures) -> None:
            stats = _read(output / "check.json")["stats"]
            counts = stats["tokens"], stats["target_tokens"]
            expected = sum(len(context) for context, _ in chats.requests) + chats.targets
            require(
                counts == (expected, chats.targets),
                f"It counts {counts} tokens and targets, not {expected, chats.targets}.",
            )

        return self._command("collate-check", chats, judge)

    def score(self) -> Command:
        pairs = self.samples.pairs

        def judge(output: Path, figures: Figures) -> None:
            lines = read_jsonl(output / "scores.jsonl")
            sides = [line[side] for line in lines for side in ("chosen", "rejected")]
            self._pair_scores.judge_tokens([side["token_logprobs"] for side in sides], figures)
            self._judge_paths(output / "run.json", figures)

        return self._command("score-logprobs", pairs, judge)

    def evaluate(self, name: str = "eval-ppl", model: Path | None = None) -> Command:
        texts = self.samples.texts

        def judge(output: Path, figures: Figures) -> None:
            plain = PlainScores(self._load(model) if model else self.model, texts.requests)
            documents = read_jsonl(output / "documents.jsonl")
            plain.judge_sums([-document["nll"] for document in documents], figures)
            measured_loss = _read(output / "results.json")["overall"]["loss"]
            expected = sum(document["nll"] for document in documents) / texts.targets
            require(
                math.isclose(measured_loss, expected),
                f"The loss is {measured_loss}, not {expected}.",
            )
            self._judge_paths(output / "results.json", figures)

        return self._command(name, texts, judge, model=model)

    def sft(self) -> Command:
        def judge(output: Path, figures: Figures) -> None:
            trained = self._load(output / "model", torch.float32).state_dict()
            start = self.model.state_dict()
            moved = {name: start[name] - trained[name] for name in start}
            self._sft_gradients.judge(moved, figures)
            self._judge_paths(output / "train.json", figures)

        return self._command("train SFT", self.samples.chats, judge, *_ONE_STEP)

    def dpo(self) -> Command:
        pairs = self.samples.pairs

        def loss(rows: list[Tensor]) -> Tensor:
            sides = zip(rows, self._pair_scores.exact, strict=True)
            gains = torch.stack([row.sum() - reference.sum().item() for row, reference in sides])
            return -logsigmoid(_BETA * (gains[0::2] - gains[1::2])).mean()

        def judge(output: Path, figures: Figures) -> None:
            # LoRA's B starts at zero, so the first step leaves A as it was and moves B alone.
            model = PeftModel.from_pretrained(deepcopy(self.model), output / "model")
            measured = {}
            for name, weight in model.named_parameters():
                if weight.requires_grad_("lora_B" in name).requires_grad:
                    measured[name] = -weight.detach()
                    torch.nn.init.zeros_(weight)
            PlainGradients(model, pairs.requests, loss).judge(measured, figures)
            self._judge_paths(output / "train.json", figures)

        lora = ("objective=dpo", f"objective.beta={_BETA}", "train.lora.rank=8")
        options = (*lora, *_ONE_STEP, "data.append_eos=false")
        return self._command("train DPO with LoRA", pairs, judge, *options)

    def adamw(self) -> Command:
        """Several steps as users take them: with checkpoints, and with GPT-2's usual dropout."""
        texts, dropout = self.samples.texts, self.model.config.model_type == "gpt2"

        def judge(output: Path, figures: Figures) -> None:
            models = (self.model, self._load(output / "model"))
            before, after = (mean_loss(model, texts.requests) for model in models)
            require(after < before - 0.1, f"The loss went from {before:.3f} to {after:.3f}.")
            self._judge_paths(output / "train.json", figures, dropout)

        options = ["train.steps=3", "train.save_every=2", "train.activation_checkpointing=true"]
        options.append(f"train.lr={self.model.config.initializer_range / 100}")
        model = self._save("model-with-dropout", attn_pdrop=0.1) if dropout else None
        return self._command("train AdamW", texts, judge, *options, model=model)

    def output(self, name: str) -> Path:
        return self._folder / "runs" / name.replace(" ", "-")

    def _command(
        self,
        name: str,
        data: Data,
        judge: Callable[[Path, Figures], None],
        *options: str,
        model: Path | None = None,
    ) -> Command:
        """The first word of `name` is the subcommand."""
        output = self.output(name)
        arguments = [name.split()[0], f"+data={data.path}", f"model={model or self.saved}"]
        arguments += [f"output.dir={output}", f"device={self._settings.device}", "precision=bf16"]
        arguments += [f"train.batch_size={BATCH}", *options]
        return Command(name, arguments, lambda figures: judge(output, figures))

    @cached_property
    def _pair_scores(self) -> PlainScores:
        return PlainScores(self.model, self.samples.pairs.requests)

    @cached_property
    def _sft_gradients(self) -> PlainGradients:
        requests = self.samples.chats.requests
        return PlainGradients(self.model, requests, lambda rows: -torch.cat(rows).mean())

    def _judge_paths(self, result: Path, figures: Figures, dropout: bool = False) -> None:
        provenance = _read(result)["provenance"]
        off = [f"{name}: {why}" for name, why in provenance["switched_off"].items()]
        has_layers_to_fuse = self.model.config.model_type != "gpt2"
        on_gpu = self._settings.on_gpu
        judge_paths(provenance["fast_paths"], off, on_gpu, figures, dropout, has_layers_to_fuse)

    def _save(self, name: str, **settings: Any) -> Path:
        folder, config = self._folder / name, deepcopy(self.model.config)
        config.update(settings)
        for piece in (self.model, config, self.samples.tokenizer):
            piece.save_pretrained(folder)
        return folder

    def _load(self, folder: Path, dtype: torch.dtype = torch.bfloat16) -> Any:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_kernels=False)
        return model.to(self._settings.device)


def _read(path: Path) -> Any:
    return json.loads(path.read_text("utf-8"))
