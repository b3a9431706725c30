"""What a result file records of how it was made, and which of that a rerun must repeat."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from seqtool.config import Config, DataConfig, ModelConfig
from seqtool.config.fields import Binds, Command, bound_settings
from seqtool.data.loader import Loader
from seqtool.data.readers import fingerprint, refuse_oversized, source_commit
from seqtool.data.tokenize.vocabulary import tokenizer_fingerprint
from seqtool.drafts import features_folder
from seqtool.models.source import named_adapter, weights_fingerprint
from seqtool.types import TokenizerInfo


def input_provenance(
    config: Config, vocabulary: TokenizerInfo, loaders: Sequence[Loader], weights: bool = True
) -> dict[str, Any]:
    """This reads all the data and any local `weights` once, so it is for rank 0 alone."""
    libraries = ("seqtool", "torch", "transformers", "tokenizers", "datasets")
    versions = {"python": platform.python_version(), **{name: version(name) for name in libraries}}
    models: dict[str, Any] = {"model": _model(config.model, vocabulary, weights, config.seed)}
    if weights:
        reference = config.reference
        models["reference"] = (
            _model(reference, vocabulary, True, config.seed) if reference.path else None
        )
    return models | {
        "data": {each.name: _data(each, weights) for each in loaders},
        "versions": versions,
    }


def _model(
    model: ModelConfig, vocabulary: TokenizerInfo, weights: bool, seed: int
) -> dict[str, Any]:
    """`revision` is the Hub's commit, or a hash of a folder's weights."""
    local = any(os.path.exists(path) for path in (model.path, named_adapter(model)) if path)
    return {
        "path": model.path,
        "adapter": named_adapter(model),
        "revision": weights_fingerprint(model, seed) if weights or not local else None,
        "tokenizer_fingerprint": tokenizer_fingerprint(vocabulary),
    }


def _data(loader: Loader, scored: bool) -> dict[str, Any]:
    data = loader.data
    given = bound_settings(data, Binds.ROWS | Binds.TOKENS, prefix="data.")
    settings = {key: value for key, value in given.items() if value is not None}
    return {
        "path": data.source,
        "revision": source_commit(data),
        **_fingerprints(loader, scored),
        "protocol": loader.encoder.protocol(),
        # As they read back from a file, so that they can be compared with stored ones.
        "settings": json.loads(json.dumps(settings | loader.encoder.settings())),
    }


def _fingerprints(loader: Loader, scored: bool) -> dict[str, str | None]:
    """`fingerprint` covers `data.columns.id`, which changes no score. compare takes the other."""
    data = loader.data

    def of(data: DataConfig) -> str | None:
        if not scored:  # collate-check goes past every bad record, to list them all
            return None if features_folder(data.path) else fingerprint(data, loader.rows())
        return fingerprint(data, refuse_oversized(loader.rows(), data))

    own, unnamed = of(data), replace(data, columns=replace(data.columns, id=None))
    return {"fingerprint": own, "fingerprint_without_id": own if unnamed == data else of(unnamed)}


def token_settings(provenance: dict[str, Any], name: str) -> dict[str, Any]:
    """All that decides one data set's tokens, beside the tokenizer."""
    data = provenance["data"][name]
    return {"data": data["fingerprint"], **data["settings"]}


def work_settings(
    config: Config, command: Command, loaders: Sequence[Loader], provenance: dict[str, Any]
) -> dict[str, Any]:
    """All that the scores or the trained weights depend on, by names that a user knows."""
    model, reference = provenance["model"], provenance["reference"]
    settings = {
        "model": model["revision"],
        "model.tokenizer": model["tokenizer_fingerprint"],
        "precision": provenance["precision"],
    }
    if "random" in (config.model.init, config.reference.init):
        settings["seed"] = config.seed  # the fingerprint has it too, but does not say so
    if reference:
        settings["reference"] = reference["revision"]
        settings["reference.precision"] = reference["precision"]
    settings |= _by_set(loaders, lambda loader: token_settings(provenance, loader.name))
    if command != Command.TRAIN:  # the journal and the results know a data set by its name
        settings |= _by_set(loaders, lambda loader: {"data name": loader.name})
    return settings | bound_settings(config, Binds.WORK, command)


def file_settings(config: Config, command: Command, loaders: Sequence[Loader]) -> dict[str, Any]:
    """Those that change a scoring run's files, but no score. Training writes no such files."""
    if command == Command.TRAIN:
        return {}
    bound = bound_settings(config, Binds.FILES, command)
    shared = {key: value for key, value in bound.items() if not key.startswith("data.")}
    return shared | _by_set(
        loaders, lambda x: bound_settings(x.data, Binds.FILES, command, "data.")
    )


def _by_set(loaders: Sequence[Loader], own: Callable[[Loader], dict[str, Any]]) -> dict[str, Any]:
    """Each data set's settings in one mapping. Among several sets, a key names its own."""
    return {
        f"{key} of {loader.name}" if len(loaders) > 1 else key: value
        for loader in loaders
        for key, value in own(loader).items()
    }
