"""Convert a model's weights for `export`: merge its adapter, round them, and measure what is left.

A weight that began as a 16-bit number is rounded back to that number, unless it has moved by half
a step. So a short run can vanish whole, though each weight is off by less than 0.4%. After six DPO
steps of LoRA on a bf16 copy of distilgpt2, a merge to bf16 keeps 5% of the reward margin.
"""

from __future__ import annotations

import gc
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqtool.config import Config
from seqtool.engine.accounting import some_tensors
from seqtool.engine.adapters import replaced_weights
from seqtool.engine.assembly import skeleton
from seqtool.engine.hub_kernels import downloads_refused
from seqtool.engine.loading import load_model
from seqtool.engine.precision import choose_precision
from seqtool.errors import ConfigError, SeqtoolError
from seqtool.models.source import ModelSource
from seqtool.private_api.torch import child_module
from seqtool.training.model_files import base_of, eos_ids, has_adapter, set_eos_ids

_CPU = torch.device("cpu")
_PROBE_ROWS = 8
_PROBE_TOKENS = 16
_NO_EFFECT = 1e-5  # In nats. Below this, a change cannot be told from fp32's rounding.
_MERGE_TOLERANCE = 0.01  # In nats a token. It is far above fp32's rounding, even in a noisy model.


class Converted(NamedTuple):
    """Converted holds the model as it is to be stored."""

    model: Any
    # The share of training's effect on log-probs that rounding has left. It is None in fp32, and
    # where the model before training is not known.
    effect_left: float | None


class _Probe(NamedTuple):
    """A probe holds a model's log-probs on a fixed input, each as [rows, positions, vocabulary]."""

    exact: Tensor
    rounded: Tensor  # with the weights rounded, but computed in fp32 as well


def convert(
    config: Config, source: ModelSource, untrained: ModelSource | None, vocabulary_size: int
) -> Converted:
    """Load `source` and convert it as `config.export` asks.

    Its training's effect is measured against `untrained`, if that is given.
    """
    dtype = choose_precision(config.export.dtype, _CPU).weights
    # This comes first, so that the two models are never in memory together.
    before = None
    if untrained is not None:
        before = _probe_untrained(config, source, untrained, dtype, vocabulary_size)

    model = _load(source, config.seed, is_written=config.export.merge or not source.adapter)
    if source.adapter and config.export.merge:
        model = _merge(model, source.adapter.path)
    dtypes = _stored_dtypes(model, source, dtype)
    effect_left = None
    if before is None:
        _round_weights(model, dtypes)
    else:
        probed_ids = before.exact.shape[-1]
        exact = _probe_logprobs(model, probed_ids)
        _round_weights(model, dtypes)
        effect_left = _effect_left(before, _Probe(exact, _probe_logprobs(model, probed_ids)))
    _cast_weights(model, dtypes, dtype)
    return Converted(model, effect_left)


def _load(source: ModelSource, seed: int, is_written: bool) -> Any:
    """Load a model in fp32. `is_written` is false for the base of an adapter that stays one."""
    gc.collect()  # An earlier model's modules form reference cycles, which hold its weights.
    model = load_model(source.unquantised(), torch.float32, _CPU, seed=seed)
    if is_written and getattr(model, "is_quantized", False):
        raise ConfigError(
            f"{source.path} is quantised, so it has no fp32 weights to merge into or to convert. "
            "Use the model that it was made from."
        )
    return model


# Measuring the effect of training


def _probe_untrained(
    config: Config,
    source: ModelSource,
    untrained: ModelSource,
    dtype: torch.dtype,
    vocabulary_size: int,
) -> _Probe | None:
    """Probe the model that `source` was trained from. None if that cannot be run here."""
    is_written = config.export.merge or not source.adapter
    try:
        model = _load(untrained, config.seed, is_written)
    except SeqtoolError:
        if source.adapter:
            raise
        return None  # Whole weights can be exported without the model that they began as.
    if getattr(model, "is_quantized", False):  # It may not run on the CPU.
        return None
    # An adapter may have grown the vocabulary.
    probed_ids = min(vocabulary_size, model.config.get_text_config().vocab_size)
    exact = _probe_logprobs(model, probed_ids)
    if not is_written:  # A base that is not written is not rounded either.
        return _Probe(exact, exact)
    _round_weights(model, _stored_dtypes(model, untrained, dtype))
    return _Probe(exact, _probe_logprobs(model, probed_ids))


@torch.no_grad()
def _probe_logprobs(model: Any, size: int) -> Tensor:
    """Return the log-probs [rows, positions, size] of the first `size` ids, on a fixed input."""
    # The special tokens, such as an image's placeholder, are mostly at the two ends.
    seeded = torch.Generator().manual_seed(0)
    ids = torch.randint(size // 32, size // 2, (_PROBE_ROWS, _PROBE_TOKENS), generator=seeded)
    logits = model(input_ids=ids, use_cache=False).logits
    # A learnt prompt puts positions of its own in front.
    logprobs: Tensor = logits[:, -_PROBE_TOKENS:, :size].log_softmax(-1)
    return logprobs


def _effect_left(untrained: _Probe, trained: _Probe) -> float | None:
    """Return the share of training's effect that rounding leaves, or None if there is no effect.

    It is the projection of the rounded models' difference on the exact models' difference, so
    rounding noise in other directions counts neither way.
    """
    effect = trained.exact - untrained.exact
    if effect.abs().mean() < _NO_EFFECT:
        return None
    left = trained.rounded - untrained.rounded
    return float(((left * effect).sum() / effect.square().sum()).clamp(0, 1))


# Merging


@torch.no_grad()
def _merge(model: Any, adapter: str) -> Any:
    """Return the base with the adapter added into its weights. It must score as the two did."""
    cannot = f"The adapter {adapter} cannot be merged"
    advice = "Leave out export.merge to write it as an adapter."
    if model.active_peft_config.is_prompt_learning:
        raise ConfigError(f"{cannot}: it is a learnt prompt, and changes no weight. {advice}")
    layer = _layer_without_bias(model)
    if layer is not None:
        raise ConfigError(
            f"{cannot}: it has lora_bias=True, and the base's {layer} has no bias to add that to. "
            + advice
        )

    base = base_of(model)
    vocabulary_size = base.config.get_text_config().vocab_size
    before = _probe_logprobs(model, vocabulary_size)
    _untie_adapted_head(base)
    try:
        merged = model.merge_and_unload()
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(f"{cannot}: {error} {advice}") from error
    gap = float((_probe_logprobs(merged, vocabulary_size) - before).abs().mean())
    if gap > _MERGE_TOLERANCE:
        raise ConfigError(f"{cannot}: log-probs would move by {gap:.2g} on average. {advice}")

    # An adapter has the end tokens that it learnt only in its generation settings.
    learnt_ends = eos_ids(getattr(merged, "generation_config", None))
    if set(learnt_ends) > set(eos_ids(merged.config.get_text_config())):
        set_eos_ids(merged, learnt_ends)
    return merged


def _layer_without_bias(model: Any) -> str | None:
    """Return the name of a layer that has no bias, though its LoRA has one."""
    if not getattr(model.active_peft_config, "lora_bias", False):
        return None
    for name, layer in base_of(model).named_modules():
        if hasattr(layer, "lora_B") and getattr(layer.get_base_layer(), "bias", None) is None:
            return str(name)
    return None


def _untie_adapted_head(base: Any) -> None:
    """Untie the head from the embedding, or peft would merge each one's adapter into both."""
    embedding = _unwrapped(base.get_input_embeddings())
    head = _unwrapped(base.get_output_embeddings())
    if embedding is base.get_input_embeddings() and head is base.get_output_embeddings():
        return  # Neither has an adapter.
    if head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
        for config in (base.config, base.config.get_text_config()):
            config.tie_word_embeddings = False


def _unwrapped(layer: nn.Module) -> Any:
    """Return the base's own module, from under any of peft's wrappers."""
    for name in ("token_adapter", "base_layer", "original_module"):
        inner = child_module(layer, name)
        if inner is not None:
            return _unwrapped(inner)
    return layer


# Rounding


def _stored_dtypes(model: Any, source: ModelSource, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Return each float tensor's dtype in a file of `dtype`. An architecture may keep some in fp32.

    If the model has an adapter, only the tensors that go into the adapter's file are listed.
    """
    floats = [name for name, tensor in model.state_dict().items() if tensor.is_floating_point()]
    dtypes = {}
    if has_adapter(model):
        replaced = replaced_weights(model)
        for name in floats:
            if name in replaced or model.active_adapter in name.split("."):
                dtypes[name] = dtype
        return dtypes
    with downloads_refused(source):
        designed = skeleton(model.config, source, dtype).state_dict()
    for name in floats:
        dtypes[name] = designed[name].dtype if name in designed else dtype
    return dtypes


@torch.no_grad()
def _round_weights(model: Any, dtypes: dict[str, torch.dtype]) -> None:
    """Give each tensor the values that it has in its dtype. It stays in fp32, so the model runs."""
    tensors = model.state_dict(keep_vars=True)
    # Only parameters are checked, since a buffer such as a mask may hold infinities by design.
    weights = [name for name in dtypes if isinstance(tensors[name], nn.Parameter)]
    broken = [name for name in weights if not tensors[name].isfinite().all()]
    if broken:
        raise ConfigError(f"The model has NaN or infinity in {some_tensors(broken)}.")
    overflows = {}
    for name, dtype in dtypes.items():
        tensor = tensors[name]
        rounded = tensor.to(dtype)
        is_lost = rounded.isinf() & tensor.isfinite()
        if is_lost.any():
            overflows[name] = float(tensor[is_lost].abs().max())
        tensor.data = rounded.to(tensor.dtype)
    if overflows:
        largest = torch.finfo(dtypes[next(iter(overflows))]).max
        raise ConfigError(
            f"export.dtype holds numbers up to {largest:,.0f}, and there is one of "
            f"{max(overflows.values()):,.0f} in {some_tensors(overflows)}. "
            "Use export.dtype=bf16 or fp32."
        )


def _cast_weights(model: Any, dtypes: dict[str, torch.dtype], dtype: torch.dtype) -> None:
    """Convert each tensor to its dtype. `dtype` is the one that the config states."""
    tensors = model.state_dict(keep_vars=True)
    for name in dtypes:
        tensors[name].data = tensors[name].data.to(dtypes[name])
    for key in model.config.sub_configs:
        part = getattr(model.config, key, None)
        if part is not None:
            part.dtype = dtype  # Saving updates only the outer config's.
