"""The models and data of a run that scores or trains, as settled before any weights load."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from seqtool.commands import provenance
from seqtool.config import Config, DataConfig, ModelConfig
from seqtool.data.readers import fingerprint, source_commit
from seqtool.data.tokenize.vocabulary import load_vocabulary, tokenizer_fingerprint
from seqtool.errors import ConfigError
from seqtool.runtime.world import World
from seqtool.types import Purpose, TokenizerInfo

if TYPE_CHECKING:
    from seqtool.engine.engine import Engine


class Inputs:
    def __init__(
        self, config: Config, world: World, sets: dict[str, DataConfig], purpose: Purpose
    ) -> None:
        from seqtool.data.tokenize.encoder import Encoder
        from seqtool.engine.devices import choose_device
        from seqtool.engine.precision import choose_precision

        self.config, self.world, self.sets, self.purpose = config, world, sets, purpose
        self.device = choose_device(config.device, world.size)
        self.precision = choose_precision(config.precision.name, self.device)
        _check_ranks_alike(f"{self.precision.name} on {self.device.type}", world)
        self.reference_precision = choose_precision(
            config.reference.precision or config.precision.name, self.device
        )
        with world.at_own_pace():
            self.vocabulary = _shared_vocabulary(config, purpose)
        offsets = purpose == "score" and config.score.offsets
        if offsets and self.vocabulary.tokenizer is None:
            raise ConfigError("score.offsets needs a tokenizer. Name one with model.tokenizer.")
        self.encoders = {
            name: Encoder(self.vocabulary, data, config.protocol, purpose, offsets)
            for name, data in sets.items()
        }

    def opening(self) -> dict[str, str]:
        config = self.config
        settings = next(iter(self.encoders.values())).settings()
        ranks = f", {self.world.size} ranks" if self.world.size > 1 else ""
        lines = {"model": _named(config.model)}
        if config.reference.path:
            lines["reference"] = f"{_named(config.reference)} in {self.reference_precision.name}"
        return lines | {
            "precision": f"{self.precision.name} on {self.device.type}{ranks}",
            "window": f"{settings['protocol.window']:,} (protocol {config.protocol.name})",
            "data": ", ".join(str(data.name or data.path) for data in self.sets.values()),
        }

    @cached_property
    def fingerprints(self) -> dict[str, Any]:
        """Of the models and the data. This reads them all once, so it is for rank 0 alone."""
        config, reference = self.config, None
        if config.reference.path:
            reference = provenance.model_provenance(config.reference, self.vocabulary)
            reference["precision"] = self.reference_precision.name
        return {
            "model": provenance.model_provenance(config.model, self.vocabulary),
            "reference": reference,
            "data": {
                name: {
                    "path": data.path,
                    "revision": source_commit(data),
                    "fingerprint": fingerprint(data),
                    "protocol": self.encoders[name].protocol(),
                    "settings": provenance.data_settings(data, self.encoders[name].settings()),
                }
                for name, data in self.sets.items()
            },
        }

    def settings(self) -> dict[str, Any]:
        """On rank 0: all that the models and data give to a result, by names that a user knows."""
        model, reference = self.fingerprints["model"], self.fingerprints["reference"]
        settings = {
            "model": model["revision"],
            "model.tokenizer": model["tokenizer_fingerprint"],
            "precision": self.precision.name,
        }
        if reference:
            settings["reference"] = reference["revision"]
            settings["reference.precision"] = reference["precision"]
        for key in ("model", "reference"):
            if getattr(
                self.config, key
            ).hub_kernels:  # they round otherwise than dequantised weights
                settings[f"{key}.hub_kernels"] = True
        return settings | by_set({name: self.data_settings(name) for name in self.sets})

    def data_settings(self, name: str) -> dict[str, Any]:
        """On rank 0: a data set's part in its tokens, as it reads back from a JSON file."""
        data = self.fingerprints["data"][name]
        return dict(json.loads(json.dumps({"data": data["fingerprint"], **data["settings"]})))

    def provenance(self, engine: Engine, settings: dict[str, Any]) -> dict[str, Any]:
        """On rank 0. `settings` are all that a rerun in the same folder must repeat."""
        from seqtool.engine.hub_kernels import loaded_kernels

        return {
            **self.fingerprints,
            "precision": self.precision.name,
            "device": self.device.type,
            "ranks": self.world.size,
            "fast_paths": engine.paths_taken,
            "switched_off": engine.switched_off,
            "hub_kernels": loaded_kernels(),
            "versions": provenance.library_versions(),
            "settings": settings,
        }


def by_set(settings: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Each data set's settings in one mapping. Among several sets, a key names its own."""
    return {
        f"{key} of {name}" if len(settings) > 1 else key: value
        for name, own in settings.items()
        for key, value in own.items()
    }


def _check_ranks_alike(placement: str, world: World) -> None:
    """`auto` can come out differently on a node with an older card, or a broken one."""
    placements = world.gather(placement)
    for rank, other in enumerate(placements):
        if other != placements[0]:
            raise ConfigError(
                f"Rank 0 would run in {placements[0]}, but rank {rank} in {other}. "
                "Set device and precision, so that all ranks run alike or say why they cannot."
            )


def _named(model: ModelConfig) -> str:
    return f"{model.path} with {model.adapter}" if model.adapter else str(model.path)


def _shared_vocabulary(config: Config, purpose: Purpose) -> TokenizerInfo:
    """The model's, with no more context than the reference has."""
    vocabulary = load_vocabulary(config.model)
    contexts = [vocabulary.context]
    if config.reference.path:
        other = load_vocabulary(config.reference)
        prints = {tokenizer_fingerprint(each) for each in (vocabulary, other)} - {None}
        if other.size != vocabulary.size or len(prints) > 1:
            advice = "" if purpose == "train" else " Run eval-ppl on each, then `seqtool compare`."
            raise ConfigError(
                f"The reference {config.reference.path} has another vocabulary than "
                f"{config.model.path}, so it cannot score the same tokens.{advice}"
            )
        contexts.append(other.context)
    context = min(filter(None, contexts), default=None)
    if context and purpose == "score" and config.score.hidden_states:
        context -= 1  # the last token is fed too
    return replace(vocabulary, context=context)
