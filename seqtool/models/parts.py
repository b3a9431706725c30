"""Name a model part by part. A path alone may stand for a base, an adapter and a tokenizer.

This reads only local files, and never asks the Hub.
"""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

from seqtool.config import ModelConfig
from seqtool.errors import ConfigError
from seqtool.models.checkpoint import ADAPTER, Checkpoint, commit_in, locate_base, read_checkpoint
from seqtool.models.hub import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    TOKENIZER_CONFIG_FILE,
    explained,
    has_any_file,
)
from seqtool.models.model_record import recorded_base

NO_ADAPTER = "none"  # This value of `model.adapter` passes over an adapter beside the weights.
UNQUANTISED = "none"  # This value of `model.quantize` passes over the one that an adapter records.
BASE_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def explicit_settings(settings: ModelConfig) -> ModelConfig:
    """Return settings for the same model, with whole weights as `path` and any adapter named.

    An adapter that lies beside a model's weights is not applied unless it is named: resolving
    the model has the user choose.
    """
    if settings.adapter == NO_ADAPTER:
        explicit = explicit_settings(replace(settings, adapter=None))
        if explicit.adapter:
            raise ConfigError(
                f"{settings.path} holds only an adapter, so adapter={NO_ADAPTER} leaves no "
                f"weights. For its base alone, name {explicit.path} instead."
            )
        return explicit

    checkpoint = read_checkpoint(settings.path)
    if checkpoint is None:
        settings = _split_adapter_folder(settings)
    elif checkpoint.is_adapter:
        _refuse_second_adapter(settings)
        settings = replace(settings, path=start_of(checkpoint).path, adapter=settings.path)

    adapter_checkpoint = read_checkpoint(settings.adapter)
    if adapter_checkpoint is None:
        return _follow_recorded_base(_inherit_quantisation(settings))
    return _inherit_from_checkpoint(settings, adapter_checkpoint)


def start_of(checkpoint: Checkpoint) -> ModelConfig:
    """Return the explicit settings of the model that a checkpoint needs, unless that is gone."""
    start = _explicit_start(checkpoint)
    if start.revision is None and not Path(str(start.path)).is_dir():
        raise ConfigError(
            f"{checkpoint.path} holds only what was trained, and needs the model that it was "
            f"trained from. There is no folder {start.path}. {checkpoint.base_advice()}"
        )
    return start


def _explicit_start(checkpoint: Checkpoint) -> ModelConfig:
    assert checkpoint.start is not None
    start = _split_adapter_folder(checkpoint.start)
    has_adapter_beside = Path(str(start.path), ADAPTER_CONFIG_FILE).is_file()
    if checkpoint.old and not start.adapter and has_adapter_beside:
        # The release that wrote this checkpoint applied an adapter that lay beside the weights.
        return replace(start, adapter=start.path)
    return start


def _split_adapter_folder(settings: ModelConfig) -> ModelConfig:
    """Read a path that is a peft adapter's folder as its base with that adapter."""
    folder = Path(settings.path or "")
    if not (folder / ADAPTER_CONFIG_FILE).is_file():
        return settings
    # Some trainers put the base's config beside an adapter, so it takes weights to make a base.
    if (folder / CONFIG_FILE).is_file() and has_any_file(folder, BASE_WEIGHTS):
        return settings
    _refuse_second_adapter(settings)
    with explained(str(folder)):
        peft_config = json.loads((folder / ADAPTER_CONFIG_FILE).read_text(encoding="utf-8"))
        base = peft_config.get("base_model_name_or_path")
    if not base:
        raise ConfigError(
            f"The adapter {folder} names no base model. Write model=<base> model.adapter={folder}"
        )
    tokenizer = settings.tokenizer
    if not tokenizer and (folder / TOKENIZER_CONFIG_FILE).is_file():
        tokenizer = str(folder)
    revision = settings.revision or peft_config.get("revision")
    return replace(settings, path=base, revision=revision, adapter=str(folder), tokenizer=tokenizer)


def _refuse_second_adapter(settings: ModelConfig) -> None:
    if settings.adapter:
        raise ConfigError(
            f"{settings.path} is an adapter already, so model.adapter cannot be set too."
        )


def _inherit_quantisation(settings: ModelConfig) -> ModelConfig:
    """Quantise the base of an adapter that seqtool wrote as its run did, wherever that base is."""
    if settings.quantize or not settings.adapter:
        return settings
    base = recorded_base(settings.adapter)
    if base is not None:
        return replace(settings, quantize=base.get("quantize"))
    folder = Path(settings.adapter).resolve()
    if folder.name == ADAPTER:  # It may be the one in a checkpoint, which has the record.
        checkpoint = read_checkpoint(str(folder.parent))
        if checkpoint is not None and checkpoint.start is not None:
            return replace(settings, quantize=checkpoint.start.quantize)
    return settings


def _follow_recorded_base(settings: ModelConfig) -> ModelConfig:
    """Follow the base of an adapter that seqtool wrote to its present folder, or to its commit."""
    base = recorded_base(settings.adapter)
    if base is None or settings.path != base["path"]:
        return settings
    path = locate_base(Path(str(settings.adapter)), base)
    revision = settings.revision or commit_in(base["fingerprint"])
    return replace(settings, path=path, revision=revision)


def _inherit_from_checkpoint(settings: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """Fill in the settings that a checkpoint's adapter was trained with, and the user left out."""
    if not checkpoint.is_adapter or checkpoint.start is None:
        raise ConfigError(
            f"{settings.adapter} is a checkpoint of a whole model, and no adapter. "
            f"Write model={settings.adapter}"
        )
    start = checkpoint.start
    if checkpoint.old:
        start = _explicit_start(checkpoint)
    elif (checkpoint.files / TOKENIZER_CONFIG_FILE).is_file():
        start = replace(start, tokenizer=str(checkpoint.files))
    revision = settings.revision
    if not revision and settings.path == start.path:
        revision = start.revision
    return replace(
        settings,
        revision=revision,
        tokenizer=settings.tokenizer or start.tokenizer,
        chat_template=settings.chat_template or start.chat_template,
        quantize=settings.quantize or start.quantize,
    )
