"""A checkpoint's adapter in peft's format, so that it is loaded and checked like any other."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from seqtool.config import LoraConfig, ModelConfig
from seqtool.errors import ConfigError
from seqtool.models.checkpoint_folder import Checkpoint, read_checkpoint
from seqtool.models.hub import explained
from seqtool.models.source import start_of

ADAPTER_NAME = "default"  # peft's name for a model's only adapter


def lora_settings(lora: LoraConfig, rank: int) -> Any:
    from peft import LoraConfig as Settings

    return Settings(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=lora.alpha or 2 * rank,
        lora_dropout=lora.dropout,
        target_modules=lora.modules or "all-linear",
    )


def as_stored(name: str) -> str:
    """A live weight's name in the adapter's file."""
    return re.sub(rf"(\.modules_to_save)?\.{ADAPTER_NAME}(?=\.|$)", "", name)


@contextmanager
def in_peft_format(model: ModelConfig) -> Iterator[ModelConfig]:
    """The same model, after `split_adapter`, with an adapter that peft can read."""
    checkpoint = read_checkpoint(model.adapter)
    if checkpoint is None:
        yield model
    elif checkpoint.old is None:
        yield replace(model, adapter=str(checkpoint.files))
    else:
        with tempfile.TemporaryDirectory() as folder:
            _convert(checkpoint, checkpoint.old.lora, Path(folder))
            yield replace(model, adapter=folder)


def _convert(checkpoint: Checkpoint, lora: LoraConfig, folder: Path) -> None:
    """Write an old checkpoint's adapter as peft's files, taking frozen weights from its start."""
    import torch
    from peft import PeftConfig, load_peft_weights
    from safetensors.torch import save_file

    from seqtool.models.checkpoint_tensors import StoredTensors

    first, tensors = start_of(checkpoint).adapter, {}
    if first is None:
        settings = lora_settings(lora, lora.rank or 1)
    else:
        with explained(first):
            settings = PeftConfig.from_pretrained(first)
            tensors = {k: t.clone() for k, t in load_peft_weights(first, device="cpu").items()}
    settings.base_model_name_or_path = None  # the checkpoint's base has a check of its own
    stored = StoredTensors(checkpoint.path)
    for live in stored.weights:
        name = as_stored(live).replace("_vector.weight", "_vector")  # as peft stores DoRA's
        if first is not None and name not in tensors:
            raise ConfigError(f"{checkpoint.path} holds {name}, which {first} has no place for.")
        tensors[name] = stored.read(live, torch.float32)
    settings.save_pretrained(folder)
    if checkpoint.generation_config:
        shutil.copy(checkpoint.generation_config, folder)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
