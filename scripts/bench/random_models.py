"""Save seeded random models in the proportions of real ones, with SmolLM2's tokenizer.

python -m scripts.bench.random_models FOLDER deltanet mamba2
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

from scripts.bench.inputs import MODELS, fetch_model

_COMMON = {
    "vocab_size": 49152,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
SHAPES: dict[str, dict[str, Any]] = {
    # Qwen3.5-0.8B at half its width. transformers fixes its chunks at 64 tokens.
    "deltanet": {
        "model_type": "qwen3_5_text",
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_hidden_layers": 16,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    # One period of Granite 4.0-H Micro's layers, at about a third of its width.
    "mamba2": {
        "model_type": "granitemoehybrid",
        "hidden_size": 640,
        "shared_intermediate_size": 2560,
        "num_local_experts": 0,
        "num_hidden_layers": 10,
        "layer_types": ["linear_attention"] * 5 + ["full_attention"] + ["linear_attention"] * 4,
        "num_attention_heads": 10,
        "num_key_value_heads": 2,
        "attention_multiplier": 1 / 8,
        "mamba_n_heads": 20,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "mamba_n_groups": 1,
        "mamba_chunk_size": 256,
    },
    # Half of Qwen2.5-0.5B's layers.
    "dense": {
        "model_type": "qwen2",
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 12,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
    },
}
_TIME_STEPS = (0.001, 0.1)  # the range in which the papers on Mamba2 and gated DeltaNet start


def lengthen_memory(model: Any) -> None:
    """Give recurrent layers the papers' time steps. With transformers' own, a leak would hide."""
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):
            log_steps = weight.detach().float().clone().uniform_(*map(math.log, _TIME_STEPS))
            weight.data.copy_(log_steps.exp().expm1().log())  # This inverts the layer's softplus.


def save_model(name: str, folder: Path) -> None:
    """Save the model with bf16 weights, as its family is published."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    config = AutoConfig.for_model(**_COMMON, **SHAPES[name])
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    lengthen_memory(model)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(fetch_model(MODELS["SmolLM2-135M"])).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="each model gets a folder of its name in this")
    parser.add_argument("names", nargs="+", choices=list(SHAPES))
    arguments = parser.parse_args()
    for name in arguments.names:
        save_model(name, arguments.folder / name)


if __name__ == "__main__":
    main()
