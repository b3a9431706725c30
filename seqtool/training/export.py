"""Write the trained model as a folder for transformers or peft to load."""

from __future__ import annotations

import copy
import logging
import re
import tempfile
from collections.abc import Collection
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
from seqtool.runtime.files import atomic_folder
from seqtool.runtime.world import World
from seqtool.training.model import is_named
from seqtool.types import TokenizerInfo

_MARKER = re.compile(r"<.+>|\[.+\]")  # a token such as <|end|>, which is in no ordinary text


def export(
    engine: Engine,
    vocabulary: TokenizerInfo,
    folder: Path,
    world: World,
    stop_ids: Collection[int] = (),
) -> None:
    """Every rank calls this. `folder` appears atomically, with the tokenizer and processor.

    `stop_ids` are the tokens that ended a reply or a document in training.
    """
    model, inner = engine.backbone.model, engine.backbone.model_info.inner
    is_adapter, replaced = model is not inner, replaced_weights(model)
    options: dict[str, Any] = {"save_embedding_layers": False} if is_adapter else {}

    def write() -> None:
        generation = _stopping_at(_markers(stop_ids, vocabulary.tokenizer), inner, is_adapter)
        with atomic_folder(folder, World()) as partial_folder:
            _save_weights(model, inner, partial_folder, options)
            if replaced:
                state = options.get("state_dict") or model.state_dict()
                _add_to_adapter(partial_folder, {name: state[name] for name in replaced})
            if generation is not None:
                generation.to_json_file(partial_folder / "generation_config.json")
            if vocabulary.processor is not None:
                # The tokenizer's template is the one that the data went through.
                vocabulary.processor.chat_template = vocabulary.tokenizer.chat_template
                vocabulary.processor.save_pretrained(partial_folder)
            if vocabulary.tokenizer is not None:
                vocabulary.tokenizer.save_pretrained(partial_folder)

    if engine.sharded:
        state = model.state_dict(keep_vars=True)
        if is_adapter:  # its weights carry its name, also those that `train.freeze` has stopped
            own = [model.active_adapter]
            state = {
                name: weight
                for name, weight in state.items()
                if weight.requires_grad or is_named(name, own) or name in replaced
            }
        options["state_dict"] = _gathered(state, folder.parent, world)
    world.on_main(write)


def _markers(stop_ids: Collection[int], tokenizer: Any) -> list[int]:
    """Those that can serve as end tokens. Stopping at a `>` or a `###` would cut replies short."""
    ids = sorted({int(id_) for id_ in stop_ids})
    if tokenizer is None:
        return ids
    added = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
    words = {id_: tokenizer.decode([id_]) for id_ in ids if id_ not in added}
    ordinary = {id_: word for id_, word in words.items() if not _MARKER.fullmatch(word.strip())}
    if ordinary:
        logging.getLogger("seqtool").warning(
            "Replies end in %s, which ordinary text has too, so the saved model does not stop "
            "there by itself. Generate with the template's end of turn as a stop string.",
            " or ".join(map(repr, ordinary.values())),
        )
    return [id_ for id_ in ids if id_ not in ordinary]


def _stopping_at(stop_ids: list[int], model: Any, is_adapter: bool) -> Any:
    """The model's generation config, with `stop_ids` after the end tokens that it had."""
    generation = copy.deepcopy(getattr(model, "generation_config", None))
    if generation is None:
        return None
    known = generation.eos_token_id
    known = [known] if isinstance(known, int) else list(known or ())
    if not (learnt := [id_ for id_ in stop_ids if id_ not in known]):
        return generation
    generation.eos_token_id = ends = known + learnt
    generation._from_model_config = False
    if is_adapter:
        logging.getLogger("seqtool").warning(
            "The adapter learnt to stop at a token that its base does not stop at. peft and "
            "servers read only the base's settings, so generate with eos_token_id=%s, which vLLM "
            "calls stop_token_ids. The adapter's generation_config.json lists them.",
            ends,
        )
        return generation
    for config in (model.config, model.config.get_text_config()):  # some servers read only these
        if hasattr(config, "eos_token_id"):
            with suppress(StrictDataclassError):  # a few architectures take only a single id
                config.eos_token_id = ends
    return generation


def _save_weights(model: Any, inner: Any, folder: Path, options: dict[str, Any]) -> None:
    """transformers loads generation settings that it refuses to save, such as an idle `top_p`."""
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
    """peft saves only what learns, and the base's own files do not have these."""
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
