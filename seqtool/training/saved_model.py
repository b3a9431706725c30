"""Save the model that a run trains: in each checkpoint, and at the end as `model/`."""

from __future__ import annotations

import copy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from seqtool.config import Config, ModelConfig
from seqtool.data.tokenize.vocabulary import load_vocabulary
from seqtool.engine.engine import Engine
from seqtool.errors import RunError
from seqtool.messages import warn
from seqtool.models.checkpoint_folder import ADAPTER, CONFIG, is_checkpoint
from seqtool.models.model_folder import carry_over
from seqtool.models.model_record import MODEL_RECORD, STARTING_MODELS, folder_checksums
from seqtool.models.source import split_adapter, weights_fingerprint
from seqtool.runtime.files import atomic_folder, unwritable, write_json
from seqtool.runtime.world import World
from seqtool.training.adapter_base import AdapterBase
from seqtool.training.examples import TrainingSet
from seqtool.training.export import base_of, learnt_generation, whole_state, write_weights
from seqtool.training.source_files import SourceFiles
from seqtool.training.starting_models import kept_base, kept_model
from seqtool.types import TokenizerInfo


class SavedModel:
    """A full model is saved with all that it needs. An adapter names its base model."""

    def __init__(
        self,
        engine: Engine,
        vocabulary: TokenizerInfo,
        data: TrainingSet,
        config: Config,
        fingerprint: str,
        run: Path,
        world: World,
    ) -> None:
        """Every rank calls this, after `keep_starting_models` has seen to the folder `run`.

        `fingerprint` is the model's in the provenance: `<base>` or `<base>+<adapter>`.
        """
        self._engine, self._world = engine, world
        self._vocabulary, self._stop_ids = vocabulary, data.stop_ids
        self._model = model = engine.backbone.model
        self._window = _window_after(config, vocabulary, data)
        source = world.on_main(lambda: kept_model(config.model, run))
        if source is None:
            source = split_adapter(config.model)
            self._source = SourceFiles(source, vocabulary)
        else:  # The original, with its tokenizer's files, may be gone by now.
            world.on_main(partial(_check_copy, source, config, fingerprint))
            self._source = SourceFiles(source, load_vocabulary(source))
        self._base: AdapterBase | None = None
        self.frozen = {}
        if base_of(model) is model:
            for name, weight in model.named_parameters():
                if not weight.requires_grad:
                    self.frozen[name] = weight.detach()
        else:
            kept = world.on_main(lambda: kept_base(run / STARTING_MODELS))
            self._base = AdapterBase.of(source, fingerprint, run, kept)
            self._base.name_in(model)

    def write(self, checkpoint: Path) -> dict[str, Any]:
        """Every rank calls this, to make a checkpoint a model. Returns progress.json's "model"."""
        state = whole_state(self._engine, checkpoint, self._world) if self._base else None
        self._world.on_main(lambda: self._write_beside_weights(checkpoint, state))
        return self._record(checkpoint)

    def write_folder(self, folder: Path) -> None:
        """Every rank calls this. `folder` appears atomically, for transformers or peft to load."""
        state = whole_state(self._engine, folder.parent, self._world)

        def write() -> None:
            model = self._model
            generation = learnt_generation(model, self._vocabulary, self._stop_ids, warn)
            with atomic_folder(folder, World()) as hidden:
                write_weights(model, hidden, state)
                if self._base is None:
                    self._source.restore_config(model.config, hidden)
                self._source.write_companions(generation, hidden)
                record = self._record(hidden) | {"checksums": folder_checksums(hidden)}
                write_json(hidden / MODEL_RECORD, record)
                carry_over(folder, hidden)
            if self._base and is_checkpoint(self._base.path):
                warn(
                    "The adapter's base is a checkpoint, which peft cannot read. To use the "
                    "result in other tools, run `seqtool export` on it with export.merge=true."
                )

        self._world.on_main(write)

    def _record(self, folder: Path) -> dict[str, Any]:
        return {"base": self._base and self._base.described(folder), "window": self._window}

    def _write_beside_weights(self, checkpoint: Path, state: dict[str, Any] | None) -> None:
        model, folder = self._model, checkpoint / (ADAPTER if self._base else CONFIG)
        # Any warning is given once, when model/ is written.
        generation = learnt_generation(model, self._vocabulary, self._stop_ids, lambda *_: None)
        try:
            folder.mkdir()
            if self._base:
                write_weights(model, folder, state)
            else:
                _write_config(model, self._source, folder)
            self._source.write_companions(generation, folder)
        except Exception as error:  # On a full disk, safetensors raises no OSError.
            if not isinstance(error, OSError) and "os error" not in str(error):
                raise
            raise unwritable(checkpoint, error) from error


def _check_copy(copied: ModelConfig, config: Config, fingerprint: str) -> None:
    if weights_fingerprint(copied, config.seed) != fingerprint:
        raise RunError(
            f"{config.model.path} changed while this run was starting. To train on what is there "
            "now, add output.overwrite=true."
        )


def _write_config(model: Any, source: SourceFiles, folder: Path) -> None:
    """Write config.json as `save_pretrained` does, with the source files of any remote code."""
    from transformers.dynamic_module_utils import custom_object_save

    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    source.restore_config(config, folder)


def _window_after(config: Config, vocabulary: TokenizerInfo, data: TrainingSet) -> int | None:
    """The longest input that the model has learnt on, if all of its training was done here."""
    if config.model.init != "random" and vocabulary.trained_window is None:
        return None
    lengths = data.example_lengths() - 1  # An example's last token is only a target.
    longest = int(lengths.max())
    if vocabulary.trained_window is not None:
        return max(vocabulary.trained_window, longest)
    # Token rows are often cut beforehand, and then no setting tells their window.
    is_precut = np.count_nonzero(lengths == longest) > max(1, len(lengths) / 2)
    if is_precut and config.protocol.window is None:
        return longest
    windows = [longest]
    for loader in data.loaders:
        protocol = loader.encoder.protocol()
        if protocol is not None:
            windows.append(int(protocol["window"]))
    return max(windows)
