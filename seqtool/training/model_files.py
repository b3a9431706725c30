"""Write a model or an adapter as the files that transformers and peft load."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import load, save_file
from torch import Tensor

from seqtool.engine.adapters import replaced_weights
from seqtool.models.hub import ADAPTER_CONFIG_FILE
from seqtool.prepare.source_files import SourceFiles


def base_of(model: Any) -> Any:
    """Return the transformers model inside any peft wrapper."""
    return model.get_base_model() if has_adapter(model) else model


def has_adapter(model: Any) -> bool:
    """Tell whether peft wraps the model. Only the adapter of such a model is written."""
    return hasattr(model, "get_base_model")


def write_model(
    model: Any,
    source_files: SourceFiles,
    generation: Any,
    folder: Path,
    state: dict[str, Tensor] | None = None,
) -> None:
    """Write the weights, the config, the `generation` settings and the tokenizer into `folder`.

    `state`, if given, is written in place of the model's own tensors, which FSDP has sharded.
    """
    _write_weights(model, folder, state)
    if has_adapter(model):
        _sort_sets(model.active_peft_config, folder / ADAPTER_CONFIG_FILE)
    else:
        source_files.restore_config(model.config, folder)
    source_files.write_companions(generation, folder)


def _write_weights(model: Any, folder: Path, state: dict[str, Tensor] | None) -> None:
    from transformers import GenerationConfig

    options: dict[str, Any] = {}
    if has_adapter(model):
        options["save_embedding_layers"] = False
    if state:
        options["state_dict"] = state
    replaced = replaced_weights(model)

    # transformers loads generation settings that it refuses to save, such as a `top_p` without
    # sampling. So it saves the defaults, and `SourceFiles` writes the real ones over them.
    base = base_of(model)
    generation = getattr(base, "generation_config", None)
    base.generation_config = GenerationConfig()
    try:
        model.save_pretrained(folder, **options)
    finally:
        base.generation_config = generation

    if replaced:
        state = state or model.state_dict()
        _add_to_adapter(folder, {name: state[name] for name in replaced})


def _sort_sets(peft_config: Any, file: Path) -> None:
    """Sort the lists that peft has written of its sets, such as `target_modules`.

    Their order changes with each process, and would give equal adapters different fingerprints.
    """
    written = json.loads(file.read_bytes())
    for key, value in peft_config.to_dict().items():
        if isinstance(value, set):
            written[key] = sorted(value)
    file.write_text(json.dumps(written, indent=2), encoding="utf-8")


def _add_to_adapter(folder: Path, weights: dict[str, Tensor]) -> None:
    """Add base weights that the adapter replaced, such as resized embeddings. peft omits them."""
    file = folder / "adapter_model.safetensors"
    # safetensors refuses tensors that share memory, as tied weights do.
    copies = {name: weight.cpu().clone() for name, weight in weights.items()}
    save_file(load(file.read_bytes()) | copies, file, {"format": "pt"})


def eos_ids(settings: Any) -> list[int]:
    """Return a config's `eos_token_id` as a list. It may be one id, several or none."""
    ids = getattr(settings, "eos_token_id", None)
    if isinstance(ids, int):
        return [ids]
    return list(ids or ())


def set_eos_ids(model: Any, ids: list[int]) -> None:
    """Put the end tokens into config.json too, since some servers read only that."""
    for config in (model.config, model.config.get_text_config()):
        if hasattr(config, "eos_token_id"):
            with suppress(StrictDataclassError):  # A few architectures take only a single id.
                config.eos_token_id = ids
