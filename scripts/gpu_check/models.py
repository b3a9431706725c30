"""Random models in the shapes of real ones."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from scripts.bench.random_models import lengthen_memory

_SMALL = {
    "vocab_size": 50257,
    "hidden_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
}
_GATED = _SMALL | {"intermediate_size": 2048, "num_key_value_heads": 2}
_HYBRID = _GATED | {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
_SHAPES: dict[str, dict[str, Any]] = {
    "llama": _GATED | {"model_type": "llama", "head_dim": 64},
    "qwen3": _GATED | {"model_type": "qwen3", "head_dim": 128},
    # The window and the caps are tighter than Gemma's, so that they act on these rows.
    "gemma": _GATED
    | {
        "model_type": "gemma2",
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 96,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 8.0,
    },
    "gpt2": _SMALL
    | {
        "model_type": "gpt2",
        "num_attention_heads": 16,
        "attn_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "resid_pdrop": 0.0,
    },
    "deltanet": _HYBRID
    | {
        "model_type": "qwen3_5_text",
        "head_dim": 128,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "mamba2": _HYBRID
    | {
        "model_type": "granitemoehybrid",
        "num_local_experts": 0,
        "shared_intermediate_size": 2048,
        "attention_multiplier": 128**-0.5,
        "mamba_n_heads": 32,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "mamba_chunk_size": 256,
    },
    "bench-0.5b": {  # Qwen2.5-0.5B
        "model_type": "qwen2",
        "vocab_size": 151936,
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    },
    "bench-8b": {  # Llama-3-8B
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
}
_TINY = {
    "vocab_size": 512,
    "hidden_size": 32,
    "head_dim": 16,
    "query_pre_attn_scalar": 16,
    "sliding_window": 24,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "shared_intermediate_size": 48,
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
}
# The weights' deviation, times the root of the width. Far below this, attention is nearly uniform
# and faults hide. Far above it, rounding errors grow with depth until they hide faults too.
_GAIN = 1.25


def make_config(name: str, *, tiny: bool) -> Any:
    shape = _SHAPES[name]
    if tiny:
        shape = {key: _TINY.get(key, value) for key, value in shape.items()}
    return AutoConfig.for_model(
        **shape,
        initializer_range=_GAIN / shape["hidden_size"] ** 0.5,
        max_position_embeddings=2048,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=None,
    )


def random_model(config: Any, device: str | torch.device) -> Any:
    """In bf16, and made on the device: the host never holds the weights."""
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    lengthen_memory(model)
    return model
