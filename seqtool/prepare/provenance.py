"""What a record says of how its run was made."""

from __future__ import annotations

import json
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from seqtool.config import DataConfig
from seqtool.config.fields import Binds, bound_settings
from seqtool.data.loader import Loader
from seqtool.data.readers.fingerprints import Scan, scan_rows
from seqtool.data.readers.resolved import source_commit
from seqtool.data.tokenize.vocabulary import tokenizer_fingerprint
from seqtool.drafts import features_folder
from seqtool.models.source import ModelSource
from seqtool.prepare.inputs import Inputs
from seqtool.types import TokenizerInfo

if TYPE_CHECKING:
    from seqtool.engine.engine import Engine

_LIBRARIES = ("seqtool", "torch", "transformers", "tokenizers", "datasets")


def describe_inputs(
    inputs: Inputs, vocabulary: TokenizerInfo, loaders: Sequence[Loader]
) -> dict[str, Any]:
    """Describe a run's identified models and scanned data sets, and the libraries' versions."""
    models = inputs.models
    tokenizer = tokenizer_fingerprint(vocabulary)  # A reference is given the model's tokens.
    model = _describe_model(models.model, tokenizer)
    place = models.model.training
    model["training"] = asdict(place) if place else None
    model |= _quantisation(models.model)
    reference = None
    if models.reference is not None:
        reference = _describe_model(models.reference, tokenizer) | _quantisation(models.reference)
    elif models.stored is not None:
        reference = models.stored.described(inputs.config.reference.path)
    data = {}
    for data_set, loader in zip(inputs.data_sets, loaders, strict=True):
        data[loader.name] = _describe_data(loader, data_set.scan)
    versions = _versions()
    if any(source.quantize for source in models):
        versions["bitsandbytes"] = version("bitsandbytes")
    return {"model": model, "reference": reference, "data": data, "versions": versions}


def describe_checked_inputs(
    model: ModelSource,
    vocabulary: TokenizerInfo,
    loaders: Sequence[Loader],
    scans: Mapping[str, Scan | None],
) -> dict[str, Any]:
    """On rank 0: describe the inputs of collate-check. This reads the data that `scans` lack."""
    data = {}
    for loader in loaders:
        scan = scans.get(loader.name)
        if scan is None and not features_folder(loader.data.path):
            scan = scan_rows(loader.data, loader.rows())
        data[loader.name] = _describe_data(loader, scan)
    described_model = _describe_model(model, tokenizer_fingerprint(vocabulary))
    return {"model": described_model, "data": data, "versions": _versions()}


def describe_engine(engine: Engine) -> dict[str, Any]:
    """Describe the fast paths and kernels that have run so far. Every rank calls this."""
    from seqtool.engine.hub_kernels import loaded_kernels

    engine.pool_paths()
    return {
        "fast_paths": engine.paths_taken,
        "switched_off": engine.switched_off,
        "hub_kernels": loaded_kernels(),
        "cpu_kernels": engine.cpu_kernels(),
    }


def token_settings(provenance: dict[str, Any], name: str) -> dict[str, Any]:
    """Return all that decides one data set's tokens, beside the tokenizer."""
    data = provenance["data"][name]
    return {"data": data["fingerprint"], **data["settings"]}


def settings_with_tokenizer(provenance: dict[str, Any], name: str) -> dict[str, Any]:
    """Return all that decides one data set's tokens, to compare with a reference's."""
    tokenizer = {"model.tokenizer": provenance["model"]["tokenizer_fingerprint"]}
    return tokenizer | token_settings(provenance, name)


def given_settings(data: DataConfig, binds: Binds) -> dict[str, Any]:
    """Return the data set's settings that decide any of `binds`, without those that are unset."""
    settings = bound_settings(data, binds, prefix="data.")
    if not data.joins_words:  # `none` reads the same rows as no setting does.
        settings.pop("data.join_by", None)
    return {key: value for key, value in settings.items() if value is not None}


def as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings as they read back from a file, so that they equal stored ones."""
    return dict(json.loads(json.dumps(settings)))


def _describe_model(model: ModelSource, tokenizer: str | None) -> dict[str, Any]:
    return {
        "path": model.settings.path,
        "adapter": model.named_adapter,
        "revision": model.fingerprint,
        "tokenizer_fingerprint": tokenizer,
    }


def _quantisation(model: ModelSource) -> dict[str, str]:
    """Return the entry that says how a model is quantised on loading, if it is."""
    if not model.quantize:
        return {}
    return {"quantize": model.quantize}


def _describe_data(loader: Loader, scan: Scan | None) -> dict[str, Any]:
    settings = given_settings(loader.data, Binds.ROWS | Binds.TOKENS) | loader.encoder.settings()
    return {
        "path": loader.data.source,
        "revision": source_commit(loader.data),
        "fingerprint": scan.fingerprint if scan else None,
        "fingerprint_without_id": scan.fingerprint_without_id if scan else None,
        "protocol": loader.encoder.protocol(),
        "settings": as_stored(settings),
    }


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        versions[library] = _version(library)
    return versions


@cache
def _version(library: str) -> str:
    """Look a version up once. A sweep's later jobs run the code that its first has imported."""
    return version(library)
