"""Prepare a loaded fp32 model for `export`: merge any adapter, then round to the chosen dtype."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from seqtool.config import ModelConfig
from seqtool.engine.accounting import some_tensors
from seqtool.engine.adapters import replaced_weights
from seqtool.engine.assembly import skeleton
from seqtool.engine.hub_kernels import downloads_refused
from seqtool.errors import ConfigError
from seqtool.training.export import base_of, end_ids, name_end_ids

_PROBE_TOKENS = 16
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
    before = _probe(model)
    _untie_adapted_head(base)
    try:
        whole = model.merge_and_unload()
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        raise ConfigError(f"{cannot}: {error} {advice}") from error
    if (gap := float((_probe(whole) - before).abs().mean())) > _MERGE_TOLERANCE:
        raise ConfigError(f"{cannot}: log-probs would move by {gap:.2g} on average. {advice}")
    ends = end_ids(getattr(whole, "generation_config", None))
    if set(ends) > set(end_ids(whole.config.get_text_config())):
        name_end_ids(whole, ends)
    return whole


def _probe(model: Any) -> Tensor:
    size = model.config.get_text_config().vocab_size
    ids = torch.arange(1, _PROBE_TOKENS + 1)[None] * size // (2 * _PROBE_TOKENS)
    logprobs: Tensor = model(input_ids=ids, use_cache=False).logits.log_softmax(-1)
    return logprobs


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


@torch.no_grad()
def narrow(model: Any, source: ModelConfig, dtype: torch.dtype) -> None:
    """Round the weights to `dtype` in place, except those that the architecture keeps in fp32.

    If the model has an adapter, only the tensors that go into the adapter's file are rounded.
    """
    tensors = model.state_dict(keep_vars=True)
    if base_of(model) is model:
        with downloads_refused(source):
            design = skeleton(model.config, source, dtype).state_dict()
        parts = (getattr(model.config, key, None) for key in model.config.sub_configs)
        for part in filter(None, parts):
            part.dtype = dtype  # saving updates only the outer config's
        dtypes = {name: design[name].dtype if name in design else dtype for name in tensors}
    else:
        own = set(replaced_weights(model))
        own |= {name for name in tensors if model.active_adapter in name.split(".")}
        dtypes = dict.fromkeys(own, dtype)
    weights = {name for name in dtypes if isinstance(tensors[name], nn.Parameter)}
    if broken := [name for name in weights if not tensors[name].isfinite().all()]:
        raise ConfigError(f"The model has NaN or infinity in {some_tensors(broken)}.")
    overflows = {}
    for name, wanted in dtypes.items():
        if (tensor := tensors[name]).is_floating_point() and tensor.dtype != wanted:
            rounded = tensor.to(wanted)
            if (lost := rounded.isinf() & tensor.isfinite()).any():
                overflows[name] = float(tensor[lost].abs().max())
            tensor.data = rounded
    if overflows:
        raise ConfigError(
            f"export.dtype holds numbers up to {torch.finfo(dtype).max:,.0f}, and there is one of "
            f"{max(overflows.values()):,.0f} in {some_tensors(overflows)}. "
            "Use export.dtype=bf16 or fp32."
        )
