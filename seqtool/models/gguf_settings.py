"""Account for every setting of a GGUF file. One that is passed over would change the scores."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from seqtool.models.gguf_file import GgufHeader

# The tensors' shapes confirm these, or no score depends on them.
_IDLE = re.compile(
    r"(context_length|block_count|embedding_length|vocab_size|expert_count|\w*feed_forward_length"
    r"|attention\.(key|value)_length\w*|attention\.head_count_kv|shortconv\.l_cache|ssm\.\w+_size"
    r"|ssm\.conv_kernel|ssm\.time_step_rank|rope\.scaling\.finetuned|pooling_type"
    r"|tensor_data_layout|nextn_predict_layers)"
)
# What configs call a file's setting, where that is not the last part of its key.
_CONFIG_NAMES = {
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "norm_epsilon", "norm_eps"),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "norm_eps", "layer_norm_epsilon"),
    "attention.scale": ("attention_multiplier",),
    "attention.shared_kv_layers": ("num_kv_shared_layers",),
    "embedding_length_per_layer_input": ("hidden_size_per_layer_input",),
    "expert_used_count": ("num_experts_per_tok", "top_k_experts"),
    "expert_weights_norm": ("norm_topk_prob",),
    "rope.dimension_count": ("rotary_dim",),
    "rope.dimension_count_swa": ("rotary_dim",),
    "rope.freq_base": ("rope_theta",),
    "rope.freq_base_swa": ("rope_theta",),
    "rope.scaling.type": ("rope_type",),
    "rope.scaling.original_context_length": ("original_max_position_embeddings",),
    "rope.scaling.attn_factor": ("attention_factor",),
    "rope.scaling.yarn_attn_factor": ("attention_factor",),
    "rope.scaling.yarn_beta_fast": ("beta_fast",),
    "rope.scaling.yarn_beta_slow": ("beta_slow",),
}
# What llama.cpp takes where a file has no such key. For any other key, that is zero.
_NEUTRAL = {
    "attention.causal": True,
    "rope.scaling.type": "none",
    "rope.scaling.factor": 1.0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_attn_factor": 1.0,
}


def file_settings(header: GgufHeader) -> dict[str, Any]:
    """The settings of the file's architecture, by their keys without its name."""
    prefix = f"{header.architecture}."
    settings = {}
    for key, value in header.metadata.items():
        if key.startswith(prefix):
            settings[key.removeprefix(prefix)] = value
    return settings


def read_by_transformers(header: GgufHeader, model_type: str) -> set[str]:
    """The keys of `file_settings` that transformers puts into the config."""
    from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
    from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, get_gguf_config

    if header.architecture not in GGUF_CONFIG_ARCHS:
        names = GGUF_CONFIG_MAPPING.get(model_type.removesuffix("_text"), {})
        return {key for key, name in names.items() if name is not None}
    # Its newer reader has no table, so the keys that it looks up are noted.
    metadata = _Watched(header.metadata)
    get_gguf_config(metadata, header.tensors)
    return {key.removeprefix(f"{header.architecture}.") for key in metadata.looked_up}


def lacking_settings(header: GgufHeader, keys: Iterable[str], config: Any) -> list[str]:
    """Those of the file's `keys` whose value a transformers config lacks, as `key=value`."""
    settings, held = file_settings(header), list(_config_values(config))
    lacking = []
    for key in sorted(keys):
        if _IDLE.fullmatch(key):
            continue
        names = (key.rpartition(".")[2], *_CONFIG_NAMES.get(key, ()))
        candidates = [value for name, value in held if name in names and value is not None]
        if key == "rope.scaling.type" or not candidates:
            candidates.append(_NEUTRAL.get(key, 0))
        if not any(_is_equal(settings[key], candidate) for candidate in candidates):
            lacking.append(f"{header.architecture}.{key}={settings[key]}")
    return lacking


class _Watched(dict[str, Any]):
    """A mapping that notes the keys that are looked up in it."""

    def __init__(self, content: dict[str, Any]) -> None:
        super().__init__(content)
        self.looked_up: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.looked_up.add(key)
        return super().__getitem__(key)


def _config_values(config: Any) -> Iterator[tuple[str, Any]]:
    """Each setting's name and value, with those that a file states and a config only implies."""
    values = list(_flattened(config.to_dict()))
    yield from values
    named = dict(values)
    if named.get("layer_types"):
        yield (
            "sliding_window_pattern",
            [kind == "sliding_attention" for kind in named["layer_types"]],
        )
    widths = [value for name, value in values if name.endswith("head_dim") and value]
    if not widths and named.get("num_attention_heads"):
        widths = [named["hidden_size"] // named["num_attention_heads"]]
    for width in widths:
        yield "rotary_dim", int(width * (named.get("partial_rotary_factor") or 1))


def _flattened(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value)
        else:
            yield str(name), value


def _is_equal(in_file: Any, in_config: Any) -> bool:
    if isinstance(in_file, int | float) and isinstance(in_config, int | float):
        return math.isclose(in_file, in_config, rel_tol=1e-6)  # A file's floats have 32 bits.
    return bool(in_file == in_config)
