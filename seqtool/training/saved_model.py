"""Save the model that a run trains: in each checkpoint, and at the end as `model/`."""

from __future__ import annotations

import copy
import re
import tempfile
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from seqtool.config import Config
from seqtool.data.tokenize.vocabulary import load_vocabulary
from seqtool.engine.adapters import replaced_weights
from seqtool.engine.engine import Engine
from seqtool.messages import warn
from seqtool.models.checkpoint import ADAPTER, CONFIG
from seqtool.models.hub import Hub
from seqtool.models.model_folder import carry_over
from seqtool.models.model_record import folder_checksums
from seqtool.models.source import ModelSource
from seqtool.models.starting_models import AdapterBase, kept_copy
from seqtool.prepare.source_files import SourceFiles
from seqtool.private_api.transformers import mark_customised
from seqtool.runs.outputs import MODEL_RECORD
from seqtool.runtime.files import atomic_folder, unwritable, write_json
from seqtool.runtime.world import World
from seqtool.training.examples import TrainingSet
from seqtool.training.model import is_named
from seqtool.training.model_files import base_of, eos_ids, has_adapter, set_eos_ids, write_model
from seqtool.types import TokenizerInfo

_MARKER = re.compile(r"<.+>|\[.+\]")  # a token such as <|end|>, which is in no ordinary text


class SavedModel:
    """A full model is saved with all that it needs. An adapter names its base model."""

    def __init__(
        self,
        engine: Engine,
        source: ModelSource,
        vocabulary: TokenizerInfo,
        data: TrainingSet,
        config: Config,
        run: Path,
        world: World,
        hub: Hub,
    ) -> None:
        """Every rank calls this, after `keep_starting_models` has seen to the folder `run`."""
        self._engine = engine
        self._world = world
        self._model = engine.backbone.model
        self._tokenizer = vocabulary.tokenizer
        self._stop_ids = data.stop_ids
        self._window = _window_after(config, vocabulary, data)

        kept = world.on_main(partial(kept_copy, source, run, config.seed, hub))
        if kept is not None:  # The original, with its tokenizer's files, may be gone by now.
            source = kept
            vocabulary = load_vocabulary(kept)
        self._source_files = SourceFiles(source, vocabulary)

        self._base: AdapterBase | None = None
        self.frozen = {}  # A checkpoint of a whole model holds these too.
        if has_adapter(self._model):
            self._base = world.on_main(partial(AdapterBase.of, source, run))
            self._base.name_in(self._model)
        else:
            for name, weight in self._model.named_parameters():
                if not weight.requires_grad:
                    self.frozen[name] = weight.detach()
        self._peft_can_read_base = source.peft_can_read_base

    def write(self, checkpoint: Path) -> dict[str, Any]:
        """Every rank calls this, to make a checkpoint a model. Returns progress.json's "model"."""
        state = None
        if self._base:
            state = _whole_state(self._engine, checkpoint, self._world)
        self._world.on_main(partial(self._write_beside_weights, checkpoint, state))
        return self._record(checkpoint)

    def write_folder(self, folder: Path) -> None:
        """Every rank calls this. `folder` appears atomically, for transformers or peft to load."""
        state = _whole_state(self._engine, folder.parent, self._world)
        self._world.on_main(partial(self._replace_folder, folder, state))

    def _replace_folder(self, folder: Path, state: dict[str, Tensor] | None) -> None:
        generation = _add_stop_tokens(self._model, self._tokenizer, self._stop_ids)
        for warning in generation.warnings:
            warn(warning)
        with atomic_folder(folder, World()) as hidden:
            write_model(self._model, self._source_files, generation.config, hidden, state)
            record = self._record(hidden) | {"checksums": folder_checksums(hidden)}
            write_json(hidden / MODEL_RECORD, record)
            carry_over(folder, hidden)
        if self._base and not self._peft_can_read_base:
            warn(
                "The adapter's base is a checkpoint, which peft cannot read. For other "
                "tools, run `seqtool export` on the result with export.merge=true."
            )

    def _write_beside_weights(self, checkpoint: Path, state: dict[str, Tensor] | None) -> None:
        folder = checkpoint / (ADAPTER if self._base else CONFIG)
        # The warnings are given only once, when model/ is written.
        generation = _add_stop_tokens(self._model, self._tokenizer, self._stop_ids).config
        try:
            folder.mkdir()
            if self._base:
                write_model(self._model, self._source_files, generation, folder, state)
            else:
                _write_config(self._model, self._source_files, folder)
                self._source_files.write_companions(generation, folder)
        except Exception as error:  # On a full disk, safetensors raises no OSError.
            if not isinstance(error, OSError) and "os error" not in str(error):
                raise
            raise unwritable(checkpoint, error) from error

    def _record(self, folder: Path) -> dict[str, Any]:
        base = self._base.described(folder) if self._base else None
        return {"base": base, "window": self._window}


def _write_config(model: Any, source_files: SourceFiles, folder: Path) -> None:
    """Write config.json as `save_pretrained` does, with the source files of any remote code."""
    from transformers.dynamic_module_utils import custom_object_save

    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    source_files.restore_config(config, folder)


def _window_after(config: Config, vocabulary: TokenizerInfo, data: TrainingSet) -> int | None:
    """Return the longest input that the model has learnt on, if all its training was done here."""
    if config.model.init != "random" and vocabulary.trained_window is None:
        return None
    lengths = data.example_lengths()
    longest = int(lengths.max()) - 1  # An example's last token is only a target.
    if vocabulary.trained_window is not None:
        return max(vocabulary.trained_window, longest)
    # Token rows are often cut beforehand, and then no setting tells their window.
    is_precut = np.count_nonzero(lengths > longest) > max(1, len(lengths) / 2)
    if is_precut and config.protocol.window is None:
        return longest
    windows = [longest]
    for loader in data.loaders:
        protocol = loader.encoder.protocol()
        if protocol is not None:
            windows.append(int(protocol["window"]))
    return max(windows)


# Stop tokens


class _Generation(NamedTuple):
    config: Any  # None for a model that has no generation config
    warnings: list[str]  # They tell where the saved model will not stop by itself.


def _add_stop_tokens(model: Any, tokenizer: Any, stop_ids: Collection[int]) -> _Generation:
    """Return the model's generation config, with the tokens that replies ended in as end tokens.

    A whole model's own config gets them too.
    """
    warnings = []
    ids = sorted({int(stop_id) for stop_id in stop_ids})
    ordinary = ordinary_words(ids, tokenizer)
    if ordinary:
        words = " or ".join(map(repr, ordinary.values()))
        warnings.append(
            f"Replies end in {words}, which ordinary text has too, so the saved model does not "
            "stop there by itself. Generate with the template's end of turn as a stop string."
        )

    generation = copy.deepcopy(getattr(base_of(model), "generation_config", None))
    if generation is None:
        return _Generation(None, warnings)
    known = eos_ids(generation)
    learnt = [stop_id for stop_id in ids if stop_id not in ordinary and stop_id not in known]
    if not learnt:
        return _Generation(generation, warnings)
    ends = known + learnt
    generation.eos_token_id = ends
    mark_customised(generation)
    if has_adapter(model):
        warnings.append(
            "The adapter learnt to stop at a token that its base does not stop at. peft and "
            f"servers read only the base's settings, so generate with eos_token_id={ends}, which "
            "vLLM calls stop_token_ids. The adapter's generation_config.json lists them."
        )
    else:
        set_eos_ids(model, ends)
    return _Generation(generation, warnings)


def ordinary_words(ids: list[int], tokenizer: Any) -> dict[int, str]:
    """Return those tokens, such as `>` or `###`, at which stopping would cut replies short."""
    if tokenizer is None:
        return {}
    special = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
    words = {}
    for token in ids:
        if token in special:
            continue
        word = tokenizer.decode([token])
        if not _MARKER.fullmatch(word.strip()):
            words[token] = word
    return words


# Sharded weights


def _whole_state(engine: Engine, scratch: Path, world: World) -> dict[str, Tensor] | None:
    """Every rank calls this. Under FSDP, rank 0 gets the gathered tensors. Otherwise it is None."""
    if not engine.sharded:
        return None
    model = engine.backbone.model
    state = model.state_dict(keep_vars=True)
    if not has_adapter(model):
        return _gathered(state, scratch, world)
    replaced = replaced_weights(model)
    adapter_state = {}
    for name, weight in state.items():
        # An adapter's weights carry its name, also those that `train.freeze` has stopped.
        if weight.requires_grad or is_named(name, [model.active_adapter]) or name in replaced:
            adapter_state[name] = weight
    return _gathered(adapter_state, scratch, world)


@torch.no_grad()
def _gathered(state: dict[str, Tensor], folder: Path, world: World) -> dict[str, Tensor]:
    """Give rank 0 the whole tensors. They are mapped from a file, so need not fit in memory."""
    distinct = dict.fromkeys(state.values())  # Tensors hash by identity, so tied weights stay tied.
    with ExitStack() as stack:
        file = None
        if world.is_main:
            file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
        starts = []
        for tensor in distinct:
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            starts.append(world.on_main(partial(_append, file, whole)))
        if file is None:
            return {}
        mapped = np.memmap(file, np.uint8, "c")
    wholes = {}
    for tensor, start in zip(distinct, starts, strict=True):
        stored = mapped[start : start + tensor.numel() * tensor.element_size()]
        wholes[tensor] = torch.from_numpy(stored).view(tensor.dtype).view(tensor.shape)
    return {name: wholes[tensor] for name, tensor in state.items()}


def _append(file: IO[bytes] | None, tensor: Tensor) -> int:
    """Append a tensor's bytes, and return where they start, which is aligned for any dtype."""
    assert file is not None
    file.write(bytes(-file.tell() % 16))
    start = file.tell()
    file.write(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    file.flush()
    return start
