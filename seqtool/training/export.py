"""Write the trained model as a folder for transformers or peft to load."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from seqtool.engine.engine import Engine
from seqtool.runtime.files import atomic_folder
from seqtool.runtime.world import World
from seqtool.training.model import is_named
from seqtool.types import TokenizerInfo


def export(engine: Engine, vocabulary: TokenizerInfo, folder: Path, world: World) -> None:
    """Every rank calls this. `folder` appears atomically, with the tokenizer and processor."""
    model = engine.backbone.model
    is_adapter = model is not engine.backbone.model_info.inner
    options: dict[str, Any] = {"save_embedding_layers": False} if is_adapter else {}

    def write() -> None:
        with atomic_folder(folder, World()) as partial_folder:
            model.save_pretrained(partial_folder, **options)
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
            state = {name: w for name, w in state.items() if w.requires_grad or is_named(name, own)}
        options["state_dict"] = _gathered(state, folder.parent, world)
    world.on_main(write)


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
