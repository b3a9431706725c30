"""Merge an adapter into the fp32 weights of its base, for `export`."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from seqtool.errors import ConfigError
from seqtool.training.export import base_of, end_ids, name_end_ids
from seqtool.training.rounding import probe_logprobs

# In nats a token. It is far above fp32's rounding, even in a noisy model.
_MERGE_TOLERANCE = 0.01


@torch.no_grad()
def merged(model: Any, adapter: str) -> Any:
    """The base with the adapter added into its weights. It must score as the two did."""
    cannot = f"The adapter {adapter} cannot be merged"
    advice = "Leave out export.merge to write it as an adapter."
    if model.active_peft_config.is_prompt_learning:
        raise ConfigError(f"{cannot}: it is a learnt prompt, and changes no weight. {advice}")
    base = base_of(model)
    layer = _layer_without_bias(model)
    if layer is not None:
        raise ConfigError(
            f"{cannot}: it has lora_bias=True, and the base's {layer} has no bias to add that to. "
            + advice
        )
    size = base.config.get_text_config().vocab_size
    before = probe_logprobs(model, size)
    _untie_adapted_head(base)
    try:
        whole = model.merge_and_unload()
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(f"{cannot}: {error} {advice}") from error
    gap = float((probe_logprobs(whole, size) - before).abs().mean())
    if gap > _MERGE_TOLERANCE:
        raise ConfigError(f"{cannot}: log-probs would move by {gap:.2g} on average. {advice}")
    ends = end_ids(getattr(whole, "generation_config", None))
    if set(ends) > set(end_ids(whole.config.get_text_config())):
        name_end_ids(whole, ends)
    return whole


def _layer_without_bias(model: Any) -> str | None:
    """The name of a layer that has no bias, though its LoRA has one."""
    if not getattr(model.active_peft_config, "lora_bias", False):
        return None
    for name, layer in base_of(model).named_modules():
        if hasattr(layer, "lora_B") and getattr(layer.get_base_layer(), "bias", None) is None:
            return str(name)
    return None


def _untie_adapted_head(base: Any) -> None:
    """Untie the head from the embedding, or peft would merge each one's adapter into both."""
    layers = base.get_input_embeddings(), base.get_output_embeddings()
    embedding, head = (_innermost(layer) for layer in layers)
    if (embedding, head) != layers and head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
        for config in (base.config, base.config.get_text_config()):
            config.tie_word_embeddings = False


def _innermost(layer: nn.Module) -> Any:
    """The base's own module, under peft's wrappers."""
    for name in ("token_adapter", "base_layer", "original_module"):
        if (inner := layer._modules.get(name)) is not None:
            return _innermost(inner)
    return layer
