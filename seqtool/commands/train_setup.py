"""What `seqtool train` settles before it reads data or weights: its encoders and settings."""

from __future__ import annotations

from dataclasses import asdict
from functools import cached_property
from typing import Any

from seqtool.commands.checks import Sets
from seqtool.commands.inputs import Inputs
from seqtool.config import Config
from seqtool.runtime.world import World
from seqtool.training.objectives import load_objective

# They change no update, so a resumed run may differ in them.
_FREE = ("activation_checkpointing", "valid", "valid_every", "save_every", "keep_checkpoints")


class Setup(Inputs):
    def __init__(self, config: Config, world: World, sets: Sets, valid_sets: Sets) -> None:
        from seqtool.data.tokenize.encoder import Encoder
        from seqtool.training.model import training_precision, trains_adapter
        from seqtool.training.schedule import peak_lr

        super().__init__(config, world, sets, "train")
        self.precision = training_precision(config, self.device)
        if not config.reference.precision:  # else rounding alone would make the two differ
            self.reference_precision = self.precision
        self.adapter = trains_adapter(config)
        self.objective = load_objective(config.objective)
        self.lr = peak_lr(config.train, self.objective.default_lr, self.adapter)
        self.valid_sets = valid_sets
        self.valid_encoders = {
            name: Encoder(self.vocabulary, data, config.protocol, "eval")
            for name, data in valid_sets.items()
        }

    def opening(self) -> dict[str, str]:
        objective = self.config.objective
        lines = {
            "validation": ", ".join(self.valid_sets),
            "objective": objective.name + (" with LoRA" if self.adapter else ""),
            "reference": objective.reference_scores,
        }
        return super().opening() | {label: text for label, text in lines.items() if text}

    @cached_property
    def fingerprints(self) -> dict[str, Any]:
        from seqtool.training.reference import scores_fingerprint

        scores = self.config.objective.reference_scores
        given = None if scores is None else scores_fingerprint(scores)
        return super().fingerprints | {"reference_scores": given}

    def token_settings(self) -> dict[str, dict[str, Any]]:
        """On rank 0: for each data set, all that decides its tokens."""
        tokenizer = {"model.tokenizer": self.fingerprints["model"]["tokenizer_fingerprint"]}
        return {name: self.data_settings(name) | tokenizer for name in self.sets}

    def settings(self) -> dict[str, Any]:
        """On rank 0: all that the trained weights depend on."""
        config = self.config
        train = {key: value for key, value in asdict(config.train).items() if key not in _FREE}
        train |= {f"lora.{key}": value for key, value in train.pop("lora").items()}
        train |= {"lr": self.lr, "epochs": None if config.train.steps else config.train.epochs}
        if not config.train.freeze:  # a run that was stored before this key existed must match
            del train["freeze"]
        settings = {
            **super().settings(),
            "seed": config.seed,
            "objective": config.objective.name,
            **{f"train.{key}": value for key, value in train.items()},
        }
        settings |= self.objective.settings()
        if self.objective.needs_reference:
            settings["objective.reference_scores"] = self.fingerprints["reference_scores"]
        return settings
