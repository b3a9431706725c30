"""The base model that a trained adapter names, and needs in order to load."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from seqtool.config import ModelConfig
from seqtool.runtime.checkpoint_folder import is_checkpoint
from seqtool.runtime.hub import split_adapter
from seqtool.runtime.world import World


def secure_base(model: Any, source: ModelConfig, run_folder: Path, world: World) -> None:
    """Every rank calls this before the first step of a run that trains an adapter."""
    base = split_adapter(source)
    name_base(model, base)
    if is_checkpoint(base.path) and world.is_main:
        logging.getLogger("seqtool").warning(
            "The adapter's base is a checkpoint, which peft cannot read, so keep %s. To use "
            "the result elsewhere, run `seqtool export` on it with export.merge=true.",
            base.path,
        )


def name_base(model: Any, source: ModelConfig) -> None:
    """Record the base model in the adapter's config, by an absolute path if it is a folder."""
    settings, base = model.active_peft_config, Path(str(source.path))
    settings.base_model_name_or_path = str(base.resolve()) if base.is_dir() else source.path
    settings.revision = source.revision
