"""Which jobs of a sweep may tokenise alike, so that the others pay nothing for the sharing.

This is a forecast, made without loading a tokenizer. The store itself decides what is reused.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import orjson
import xxhash

from seqtool.config import Config, ModelConfig
from seqtool.errors import SeqtoolError
from seqtool.models.source import split_adapter
from seqtool.training.objective_config import load_objective


class TokenForecast:
    def __init__(self, configs: Sequence[Config]) -> None:
        self._settings = [_token_settings(config) for config in configs]
        self._models = [config.model for config in configs]
        self._vocabularies: dict[str, str | None] = {}

    def shares(self, job: int, others: range) -> bool:
        """Whether any of the `others` may make the same tokens as `job`."""
        alike = (other for other in others if self._settings[other] == self._settings[job])
        return any(len({*map(self._vocabulary, (job, other))} - {None}) < 2 for other in alike)

    def _vocabulary(self, job: int) -> str | None:
        model = self._models[job]
        if repr(model) not in self._vocabularies:
            self._vocabularies[repr(model)] = _vocabulary_hash(model)
        return self._vocabularies[repr(model)]


def _token_settings(config: Config) -> str:
    reading: object = config.objective._target_  # a user's code runs only in its job
    if reading is None:
        with suppress(SeqtoolError):
            objective = load_objective(config.objective)
            reading = objective.chosen_only, objective.reads
    score, template = config.score, config.model.chat_template
    return repr((config.data, config.task, config.protocol, score.offsets, template, reading))


def _vocabulary_hash(model: ModelConfig) -> str | None:
    """Of the tokenizer.json in a folder or in the Hub's cache. None if there is none to read."""
    with suppress(SeqtoolError, OSError, ValueError, KeyError, TypeError):
        model = split_adapter(model)
        place = str(model.tokenizer or model.path)
        file: object = os.path.join(place, "tokenizer.json")
        if not os.path.isdir(place):
            from huggingface_hub import try_to_load_from_cache

            revision = None if model.tokenizer else model.revision
            file = try_to_load_from_cache(place, "tokenizer.json", revision=revision)
        if isinstance(file, str):
            entries = orjson.loads(Path(file).read_bytes())["model"]["vocab"]
            return xxhash.xxh3_64_hexdigest(orjson.dumps(entries, option=orjson.OPT_SORT_KEYS))
    return None
