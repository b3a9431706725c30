"""A GGUF file's transformers config, with the settings that transformers itself passes over.

It reads a file's sizes, but not its RoPE scaling, soft caps or attention scale. Without them the
model still runs, and what they change would be taken for the damage of quantisation.
"""

from __future__ import annotations

import copy
import math
from functools import lru_cache
from typing import Any

import numpy as np

from seqtool.config import ModelConfig
from seqtool.errors import ConfigError, either
from seqtool.models.gguf_file import GgufHeader, file_stamp, gguf_alone, gguf_file, read_header
from seqtool.models.gguf_settings import file_settings, lacking_settings, read_by_transformers
from seqtool.models.hub import explained

# `make parity` holds each of these to llama.cpp's own scores.
CHECKED = ("llama", "qwen2", "qwen3", "qwen3moe", "gemma2", "gemma3", "phi3", "gpt2")
# The sizes that transformers reads itself, or that the tensors' shapes confirm.
_NEEDED = ("context_length", "block_count", "embedding_length", "attention.head_count")
_SIZES = {
    *_NEEDED,
    *("feed_forward_length", "vocab_size", "attention.head_count_kv", "attention.value_length"),
    *("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon", "rope.freq_base"),
    *("expert_count", "expert_used_count", "rope.scaling.finetuned"),
}
_SOFT_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")
# What a file calls a setting, and what the config does.
_RENAMED = {
    "gpt2": {"context_length": "n_positions", "feed_forward_length": "n_inner"},
    "qwen3moe": {"expert_feed_forward_length": "moe_intermediate_size"},
    "gemma2": {"attention.sliding_window": "sliding_window", **{cap: cap for cap in _SOFT_CAPS}},
    "gemma3": {
        "attention.sliding_window": "sliding_window",
        "rope.freq_base_swa": "rope_local_base_freq",
        "final_logit_softcapping": "final_logit_softcapping",
    },
}
# No file states Gemma's attention scale. As llama.cpp does, tell the 27B models by their depth.
_GEMMA_27B = {("gemma2", 46), ("gemma3", 62)}
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}

Settings = dict[str, Any]


def gguf_config(model: ModelConfig) -> Any:
    from transformers import AutoConfig

    with explained(str(model.path)):
        return AutoConfig.for_model(**copy.deepcopy(_read(model)[0]))


def unread_settings(model: ModelConfig, config: Any) -> list[str]:
    """The file's settings that nothing reads, and that its `config` does not have by default."""
    return lacking_settings(read_header(model), _read(model)[1], config)


def gguf_doubt(model: ModelConfig) -> str | None:
    """Why this model may compute something other than its file describes."""
    architecture = read_header(model).architecture
    if architecture in CHECKED:
        return None
    return (
        f"{model.path} has the architecture {architecture}, which seqtool has not checked against "
        "llama.cpp, so its scores may be wrong. To find out, score an unquantised GGUF file of "
        "this model with the original as the reference: its KL must be near 0."
    )


def _read(model: ModelConfig) -> tuple[Settings, list[str]]:
    return _values(str(model.path), model.revision, file_stamp(gguf_file(model)))


@lru_cache(maxsize=4)
def _values(path: str, revision: str | None, stamp: tuple[int, ...]) -> tuple[Settings, list[str]]:
    """The config's values, and the file's keys that went unread. `stamp` renews the cache."""
    from transformers import PreTrainedConfig

    model = ModelConfig(path, revision)
    header = read_header(model)
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise ConfigError(f"{path} is a GGUF file of the type '{kind}', and no whole model.")
    with gguf_alone(model) as (folder, name):
        try:
            values, _ = PreTrainedConfig.get_config_dict(folder, gguf_file=name)
        except ValueError as error:
            if "is not supported" not in str(error):
                raise
            raise ConfigError(
                f"{path} has the architecture {header.architecture}, which transformers cannot "
                f"load from a GGUF file. It can load {either(list(CHECKED))}, among others."
            ) from error
    left = file_settings(header)
    if header.architecture not in CHECKED:
        return values, sorted(left.keys() - read_by_transformers(header, values["model_type"]))
    prefix = f"{header.architecture}."
    if missing := [key for key in _NEEDED if key not in left]:
        raise ConfigError(f"{path} is damaged: it lacks the setting {prefix}{missing[0]}.")
    values.setdefault("pad_token_id", None)  # the class's default is some other model's
    context = left["context_length"]
    values |= _layers(header.architecture, left)
    if scaling := _rope_scaling(header, left, context, path):
        values["rope_scaling"] = scaling
    return values, sorted(left.keys() - _SIZES)


def _layers(architecture: str, left: Settings) -> Settings:
    """Takes the keys that it reads out of `left`."""
    width = left["embedding_length"] // left["attention.head_count"]
    head = left.pop("attention.key_length", width)
    values: Settings = {} if architecture == "gpt2" else {"head_dim": head}
    if architecture == "llama":  # transformers takes a file named "mistral" for another design
        values["model_type"] = "llama"
    if architecture in ("gemma2", "gemma3"):
        is_27b = (architecture, left["block_count"]) in _GEMMA_27B
        values["query_pre_attn_scalar"] = width if is_27b else head
    if architecture == "gemma3" and not left.get("attention.sliding_window"):
        values["layer_types"] = ["full_attention"] * left["block_count"]
    if architecture == "phi3":
        values["sliding_window"] = left.pop("attention.sliding_window", None) or None
        values["partial_rotary_factor"] = left.pop("rope.dimension_count", head) / head
        values["original_max_position_embeddings"] = left.get(
            "rope.scaling.original_context_length", left["context_length"]
        )
    if left.get("rope.dimension_count") == head:
        del left["rope.dimension_count"]
    renamed = _RENAMED.get(architecture, {})
    return values | {name: left.pop(key) for key, name in renamed.items() if key in left}


def _rope_scaling(header: GgufHeader, left: Settings, context: int, path: str) -> Settings | None:
    """Takes the keys that it reads out of `left`."""
    factors = header.rope_factors
    kind, factor = left.pop("rope.scaling.type", "linear"), left.pop("rope.scaling.factor", 1.0)
    original = left.pop("rope.scaling.original_context_length", context)
    is_scaled = kind != "none" and factor not in (0, 1)
    if not is_scaled and not factors:
        return None
    if kind == "linear" and not factors:
        return {"rope_type": kind, "factor": factor}
    if kind == "yarn" and not factors:
        betas = {beta: f"rope.scaling.yarn_{beta}" for beta in ("beta_fast", "beta_slow")}
        given = {beta: left.pop(key) for beta, key in betas.items() if key in left}
        given["original_max_position_embeddings"] = original
        return {"rope_type": kind, "factor": factor, **given}
    if not is_scaled and factors.keys() == {
        "rope_factors_short.weight",
        "rope_factors_long.weight",
    }:
        return {
            "rope_type": "longrope",
            "factor": context / original,
            "short_factor": factors["rope_factors_short.weight"],
            "long_factor": factors["rope_factors_long.weight"],
            "attention_factor": left.pop("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": original,
        }
    if not is_scaled and factors.keys() == {"rope_freqs.weight"}:
        divisors = factors["rope_freqs.weight"]
        if _are_llama3s(divisors, left.get("rope.freq_base", 10000.0)):
            return {"rope_type": "llama3", "factor": max(divisors), **_LLAMA3}
    raise ConfigError(
        f"{path} scales RoPE in a way that seqtool cannot give to transformers "
        f"({either(list(factors)) if factors else kind}), so its scores would be wrong."
    )


def _are_llama3s(divisors: list[float], base: float) -> bool:
    """A file has what each frequency is divided by, where a config has the rule behind that."""
    low, high, context = _LLAMA3.values()
    turns = context / (2 * math.pi * base ** (np.arange(len(divisors)) / len(divisors)))
    kept = ((turns - low) / (high - low)).clip(0, 1)
    return np.allclose(divisors, 1 / (kept + (1 - kept) / max(divisors)), rtol=1e-4)
