"""Tiny random hybrids, whose state lasts long enough that a leak between examples shows."""

import torch

from tests import models

_TWO_KINDS = ["linear_attention", "full_attention", "linear_attention"]
_DELTA = {
    "layer_types": _TWO_KINDS,
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 32}
SETTINGS = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": {
        **_DELTA,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "conv_bias": True},
    "granitemoehybrid": {
        **_MAMBA,
        "layer_types": _TWO_KINDS,
        "num_local_experts": 0,
        "shared_intermediate_size": 48,
    },
    "nemotron_h": {
        "layers_block_type": [*_TWO_KINDS[:2], "mlp", "linear_attention"],
        "num_hidden_layers": 4,
        "head_dim": 8,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 32,
    },
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 64, "head_dim": 8, "num_hidden_layers": 2},
}


def settings(name):
    return {"num_hidden_layers": 3, "max_position_embeddings": 9000, **SETTINGS[name]}


def tiny(name, seed=0, **more):
    return with_long_memory(models.tiny(name, seed, **{**settings(name), **more}))


@torch.no_grad()
def with_long_memory(model):
    """As they are initialised, most heads forget within a token or two."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-6, 0, len(weight)))
        elif name.endswith("bias"):
            weight.normal_(std=0.2)
    return model
