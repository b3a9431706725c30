"""Add a config and a tokenizer to each checkpoint, so that it loads as a model from anywhere."""

from __future__ import annotations

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

from seqtool.config import ModelConfig
from seqtool.engine.engine import Engine
from seqtool.runtime.checkpoint_folder import ADAPTER, CONFIG, describe_base
from seqtool.runtime.files import unwritable
from seqtool.runtime.hub import split_adapter
from seqtool.runtime.world import World
from seqtool.training.export import (
    base_of,
    learnt_generation,
    whole_state,
    write_companions,
    write_weights,
)
from seqtool.types import TokenizerInfo


class CheckpointModel:
    """A full model's checkpoint is self-contained. An adapter's names its base model."""

    def __init__(
        self,
        engine: Engine,
        vocabulary: TokenizerInfo,
        stop_ids: Collection[int],
        source: ModelConfig,
        fingerprint: str,
        world: World,
    ) -> None:
        """`fingerprint` is that of `source` in the provenance: `<base>` or `<base>+<adapter>`."""
        self._engine, self._world = engine, world
        self._vocabulary, self._stop_ids = vocabulary, stop_ids
        self._model = model = engine.backbone.model
        self._is_adapter = base_of(model) is not model
        self._base = str(split_adapter(source).path), fingerprint.partition("+")[0]
        weights = () if self._is_adapter else model.named_parameters()
        self.frozen = {name: w.detach() for name, w in weights if not w.requires_grad}

    def write(self, checkpoint: Path) -> dict[str, Any]:
        """Every rank calls this. Returns what progress.json says of the model."""
        state = whole_state(self._engine, checkpoint, self._world) if self._is_adapter else None
        self._world.on_main(lambda: self._write(checkpoint, state))
        return {"base": describe_base(checkpoint, *self._base) if self._is_adapter else None}

    def _write(self, checkpoint: Path, state: dict[str, Any] | None) -> None:
        model, folder = self._model, checkpoint / (ADAPTER if self._is_adapter else CONFIG)
        # Any warning is given once, when model/ is written.
        generation = learnt_generation(model, self._vocabulary, self._stop_ids, lambda *_: None)
        try:
            folder.mkdir()
            if self._is_adapter:
                write_weights(model, folder, state)
            else:
                _write_config(model, folder)
            write_companions(self._vocabulary, generation, folder)
        except Exception as error:  # on a full disk, safetensors and tokenizers raise no OSError
            if not isinstance(error, OSError) and "os error" not in str(error):
                raise
            raise unwritable(checkpoint, error) from error


def _write_config(model: Any, folder: Path) -> None:
    """Write config.json as `save_pretrained` does, with the source files of any remote code."""
    from transformers.dynamic_module_utils import custom_object_save

    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
