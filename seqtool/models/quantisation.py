"""Refuse a `model.quantize` that cannot work, as far as that can be told without torch."""

from __future__ import annotations

import json
from importlib.util import find_spec

from seqtool.config import QUANTISATIONS
from seqtool.errors import ConfigError
from seqtool.models.hub import explained
from seqtool.models.source import ModelSource


def check_quantisable(source: ModelSource, role: str = "model") -> None:
    """Call this for a model that is to run. Exporting one needs no bitsandbytes."""
    if source.quantize is None:
        return
    subject = f"{role}.quantize={source.quantize}"
    way_out = f"leave {role}.quantize out"
    if source.settings.quantize is None:
        subject = f"{source.explicit.adapter} was trained with {subject}, which"
    if source.adapter is not None:
        way_out = f"write {role}.quantize=none for the base as it is stored"

    if source.quantize not in QUANTISATIONS:
        raise ConfigError(f"{subject} this release does not know. Upgrade seqtool, or {way_out}.")
    if source.is_random:
        raise ConfigError(
            f"{subject} rounds stored weights, and {role}.init=random has none. Leave one out."
        )
    obstacle = source.kind.why_not_quantisable()
    if obstacle is None and _is_quantised_already(source):
        obstacle = "it is quantised already. Name the model that it was made from"
    if obstacle is not None:
        raise ConfigError(f"{subject} cannot apply to {source.path}: {obstacle}, or {way_out}.")
    if find_spec("bitsandbytes") is None:
        raise ConfigError(
            f"{subject} needs bitsandbytes, which the extra seqtool[bnb] has. "
            f"Run `pip install '.[bnb]'` in seqtool's folder, or {way_out}."
        )


def _is_quantised_already(source: ModelSource) -> bool:
    file = source.config_file()
    if file is None:
        return False
    with explained(source.path):
        config = json.loads(file.read_bytes())
        parts = [config, config.get("text_config") or {}]
        return any(part.get("quantization_config") for part in parts)
