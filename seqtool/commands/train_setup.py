"""What `seqtool train` settles before it reads data or weights: checks, encoders and settings."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from seqtool.audit.rules import Rules
from seqtool.commands.inputs import Inputs
from seqtool.commands.scoring_run import checked_sets
from seqtool.config import Config, DataConfig
from seqtool.config.train import LoraConfig
from seqtool.data.sources import check_source, data_sets
from seqtool.errors import ConfigError
from seqtool.runtime.hub import split_adapter
from seqtool.runtime.world import World

Sets = dict[str, DataConfig]

# They change no update, so a resumed run may differ in them.
_FREE = ("activation_checkpointing", "valid", "valid_every", "save_every", "keep_checkpoints")


def checked(config: Config, world: World, folder: Path) -> tuple[Sets, Sets]:
    """The training and validation sets, once all is checked that can be without torch."""
    sets = checked_sets(config, world)
    Rules(config.check)
    _check_settings(config)
    model = split_adapter(config.model)
    for path in filter(None, (model.path, model.adapter, model.tokenizer, config.reference.path)):
        if Path(path).is_dir() and Path(path).resolve() == (folder / "model").resolve():
            raise ConfigError(f"The run would replace {path}, which it needs. Change output.dir.")
    return sets, _validation_sets(config)


def _check_settings(config: Config) -> None:
    train, objective = config.train, config.objective
    references = [bool(config.reference.path), objective.reference_scores is not None]
    if objective.name != "dpo" and any(references):
        raise ConfigError("Only objective=dpo has a reference. Add it, or remove the reference.")
    if all(references):
        raise ConfigError("Give either reference= or objective.reference_scores=, not both.")
    if config.score.temperature != 1:
        raise ConfigError("score.temperature is for scoring. Training works at temperature 1.")
    if len(train.betas) != 2 or not all(0 <= beta < 1 for beta in train.betas):
        raise ConfigError(f"train.betas is two numbers from 0 to below 1, not {train.betas}.")
    if train.lora.dropout >= 1:
        raise ConfigError(f"train.lora.dropout must be below 1, not {train.lora.dropout}.")
    if train.lora.rank is None and train.lora != LoraConfig():
        raise ConfigError("LoRA is off until train.lora.rank is set. Add train.lora.rank=16.")
    if train.lora.rank is not None and split_adapter(config.model).adapter:
        raise ConfigError(
            "This model has an adapter already. Remove train.lora.rank to train it further."
        )


def _validation_sets(config: Config) -> Sets:
    """They share the `data` keys, but for those that choose which rows to train on."""
    if not config.train.valid:
        return {}
    shared = replace(config.data, path=None, limit=None, split=None, sets=config.train.valid)
    try:
        sets = data_sets(shared)
    except ConfigError as error:
        raise ConfigError(str(error).replace("data.sets", "train.valid")) from error
    for data in sets.values():
        check_source(data)
    return sets


class Setup(Inputs):
    def __init__(self, config: Config, world: World, sets: Sets, valid_sets: Sets) -> None:
        from seqtool.data.encoder import Encoder
        from seqtool.training.model import training_precision, trains_adapter
        from seqtool.training.schedule import peak_lr

        super().__init__(config, world, sets, "train")
        self.precision = training_precision(config, self.device)
        if not config.reference.precision:  # it rounds as the model does
            self.reference_precision = self.precision
        self.adapter = trains_adapter(config)
        self.lr = peak_lr(config.train, config.objective.name, self.adapter)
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
    def sources(self) -> dict[str, Any]:
        """The fingerprints, which rank 0 works out for all."""
        from seqtool.training.reference import scores_fingerprint

        scores = self.config.objective.reference_scores
        return self.world.on_main(
            lambda: {
                **self.fingerprints,
                "reference_scores": None if scores is None else scores_fingerprint(scores),
            }
        )

    def token_settings(self) -> dict[str, dict[str, Any]]:
        """For each data set, all that decides its tokens."""
        tokenizer = {"model.tokenizer": self.sources["model"]["tokenizer_fingerprint"]}
        return {
            name: json.loads(json.dumps({"data": data["fingerprint"], **data["settings"]}))
            | tokenizer
            for name, data in self.sources["data"].items()
        }

    def settings(self) -> dict[str, Any]:
        """All that the trained weights depend on, by a name that a user knows."""
        config, sources = self.config, self.sources
        train = {key: value for key, value in asdict(config.train).items() if key not in _FREE}
        train |= {f"lora.{key}": value for key, value in train.pop("lora").items()}
        train |= {"lr": self.lr, "epochs": None if config.train.steps else config.train.epochs}
        settings = {
            "model": sources["model"]["revision"],
            "precision": self.precision.name,
            "seed": config.seed,
            "objective": config.objective.name,
            **{f"train.{key}": value for key, value in train.items()},
        }
        if config.objective.name == "dpo":
            settings["objective.beta"] = config.objective.beta
            settings["objective.reference_scores"] = sources["reference_scores"]
        if sources["reference"]:
            settings["reference"] = sources["reference"]["revision"]
            settings["reference.precision"] = config.reference.precision
        for name, own in self.token_settings().items():
            where = f" of {name}" if len(self.sets) > 1 else ""
            settings |= {key + where: value for key, value in own.items()}
        return settings
