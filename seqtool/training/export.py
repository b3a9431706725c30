"""Write the weights of a model or adapter for transformers or peft, and find its stop tokens."""

from __future__ import annotations

import copy
import re
import tempfile
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import load, save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from seqtool.engine.adapters import replaced_weights
from seqtool.engine.engine import Engine
from seqtool.runtime.world import World
from seqtool.training.model import is_named
from seqtool.types import TokenizerInfo

Warn = Callable[..., None]  # takes what a logger takes

_MARKER = re.compile(r"<.+>|\[.+\]")  # a token such as <|end|>, which is in no ordinary text


def base_of(model: Any) -> Any:
    """The transformers model inside any peft wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def whole_state(engine: Engine, scratch: Path, world: World) -> dict[str, Tensor] | None:
    """Every rank calls this. Under FSDP, rank 0 gets the gathered tensors. Otherwise it is None."""
    if not engine.sharded:
        return None
    model = engine.backbone.model
    state = model.state_dict(keep_vars=True)
    if base_of(model) is not model:
        # An adapter's weights carry its name, also those that `train.freeze` has stopped.
        own, replaced = [model.active_adapter], replaced_weights(model)
        state = {
            name: weight
            for name, weight in state.items()
            if weight.requires_grad or is_named(name, own) or name in replaced
        }
    return _gathered(state, scratch, world)


def write_weights(model: Any, folder: Path, state: dict[str, Tensor] | None = None) -> None:
    """Write the weights and config of a model or adapter. `state` replaces its own tensors."""
    inner, replaced = base_of(model), replaced_weights(model)
    options: dict[str, Any] = {} if model is inner else {"save_embedding_layers": False}
    _save_weights(model, inner, folder, options | ({"state_dict": state} if state else {}))
    if replaced:
        state = state or model.state_dict()
        _add_to_adapter(folder, {name: state[name] for name in replaced})


def learnt_generation(
    model: Any, vocabulary: TokenizerInfo, stop_ids: Collection[int], warn: Warn
) -> Any:
    """The model's generation config, with the learnt end tokens. config.json gets them too."""
    inner = base_of(model)
    return _stopping_at(
        _markers(stop_ids, vocabulary.tokenizer, warn), inner, model is not inner, warn
    )


def _markers(stop_ids: Collection[int], tokenizer: Any, warn: Warn) -> list[int]:
    """The `stop_ids` that can end generation. Stopping at `>` or `###` would cut replies short."""
    ids = sorted({int(id_) for id_ in stop_ids})
    if tokenizer is None:
        return ids
    added = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
    words = {id_: tokenizer.decode([id_]) for id_ in ids if id_ not in added}
    ordinary = {id_: word for id_, word in words.items() if not _MARKER.fullmatch(word.strip())}
    if ordinary:
        warn(
            "Replies end in %s, which ordinary text has too, so the saved model does not stop "
            "there by itself. Generate with the template's end of turn as a stop string.",
            " or ".join(map(repr, ordinary.values())),
        )
    return [id_ for id_ in ids if id_ not in ordinary]


def _stopping_at(stop_ids: list[int], model: Any, is_adapter: bool, warn: Warn) -> Any:
    """The model's generation config, with `stop_ids` after the end tokens that it had."""
    generation = copy.deepcopy(getattr(model, "generation_config", None))
    if generation is None:
        return None
    known = end_ids(generation)
    if not (learnt := [id_ for id_ in stop_ids if id_ not in known]):
        return generation
    generation.eos_token_id = ends = known + learnt
    generation._from_model_config = False
    if is_adapter:
        warn(
            "The adapter learnt to stop at a token that its base does not stop at. peft and "
            "servers read only the base's settings, so generate with eos_token_id=%s, which vLLM "
            "calls stop_token_ids. The adapter's generation_config.json lists them.",
            ends,
        )
        return generation
    name_end_ids(model, ends)
    return generation


def end_ids(settings: Any) -> list[int]:
    known = getattr(settings, "eos_token_id", None)
    return [known] if isinstance(known, int) else list(known or ())


def name_end_ids(model: Any, ends: list[int]) -> None:
    for config in (model.config, model.config.get_text_config()):  # some servers read only these
        if hasattr(config, "eos_token_id"):
            with suppress(StrictDataclassError):  # a few architectures take only a single id
                config.eos_token_id = ends


def _save_weights(model: Any, inner: Any, folder: Path, options: dict[str, Any]) -> None:
    """Save without the generation config, which `SourceFiles` writes instead.

    transformers loads settings that it refuses to save, such as a `top_p` without sampling.
    """
    from transformers import GenerationConfig

    generation, inner.generation_config = (
        getattr(inner, "generation_config", None),
        GenerationConfig(),
    )
    try:
        model.save_pretrained(folder, **options)
    finally:
        inner.generation_config = generation


def _add_to_adapter(folder: Path, weights: dict[str, Tensor]) -> None:
    """Add base weights that the adapter replaced, such as resized embeddings. peft omits them."""
    file = folder / "adapter_model.safetensors"
    copies = {name: weight.cpu().clone() for name, weight in weights.items()}  # some are tied
    save_file(load(file.read_bytes()) | copies, file, {"format": "pt"})


@torch.no_grad()
def _gathered(state: dict[str, Tensor], folder: Path, world: World) -> dict[str, Tensor]:
    """On rank 0, the whole tensors. They are mapped from a file, so they need not fit in memory."""
    distinct = dict.fromkeys(state.values())  # by identity, so that tied weights stay tied
    with ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile(dir=folder)) if world.is_main else None
        starts = []
        for value in distinct:
            whole = value.full_tensor() if isinstance(value, DTensor) else value
            starts.append(world.on_main(partial(_append, file, whole)))
        if file is None:
            return {}
        mapped = np.memmap(file, np.uint8, "c")
    wholes = {}
    for value, start in zip(distinct, starts, strict=True):
        stored = mapped[start : start + value.numel() * value.element_size()]
        wholes[value] = torch.from_numpy(stored).view(value.dtype).view(value.shape)
    return {name: wholes[value] for name, value in state.items()}


def _append(file: IO[bytes] | None, tensor: Tensor) -> int:
    """Returns where the tensor starts, which is aligned for any dtype."""
    assert file is not None
    file.write(bytes(-file.tell() % 16))
    start = file.tell()
    file.write(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    file.flush()
    return start
