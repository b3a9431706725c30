"""What a result file records of how it was made."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from seqtool.config import DataConfig, ModelConfig
from seqtool.data.tokenize.vocabulary import tokenizer_fingerprint
from seqtool.runtime.hub import weights_fingerprint
from seqtool.types import TokenizerInfo

# They change no record's tokens. A file's content counts through its fingerprint.
_NOT_ABOUT_TOKENS = (
    "path",
    "name",
    "sets",
    "streaming",
    "on_error",
    "group_by",
    "max_record_bytes",
)


def library_versions() -> dict[str, str]:
    names = ("seqtool", "torch", "transformers", "tokenizers", "datasets")
    return {"python": platform.python_version(), **{name: version(name) for name in names}}


def model_provenance(model: ModelConfig, vocabulary: TokenizerInfo) -> dict[str, Any]:
    """`revision` is the Hub's commit, or a hash of a folder's weights."""
    return {
        "path": model.path,
        "adapter": model.adapter,
        "revision": weights_fingerprint(model),
        "tokenizer_fingerprint": tokenizer_fingerprint(vocabulary),
    }


def data_settings(data: DataConfig, resolved: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides a data set's tokens, by config key. `resolved` is `Encoder.settings()`."""
    given = {k: v for k, v in asdict(data).items() if k not in _NOT_ABOUT_TOKENS}
    given |= {f"columns.{key}": name for key, name in given.pop("columns").items() if key != "id"}
    return {f"data.{key}": value for key, value in given.items() if value is not None} | {
        **resolved
    }
