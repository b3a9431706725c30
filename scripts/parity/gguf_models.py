"""A tiny random model of each architecture, and each RoPE scaling, that is read from GGUF."""

from __future__ import annotations

import json
from typing import Any

from scripts.bench.inputs import MODELS

TOKENS = 600
_SIZES = {
    "vocab_size": TOKENS + 8,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": TOKENS,
    "eos_token_id": TOKENS,
}
_LINEAR = {"rope_type": "linear", "factor": 8.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {
    "rope_type": "longrope",
    "attention_factor": 1.25,
    "factor": 8.0,
    "short_factor": [1.0, 1.5, 2.0, 2.5, 3.0, 3.5],
    "long_factor": [1.0, 2.0, 4.0, 6.0, 8.0, 9.0],
}
_GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 16}
# Wherever a setting has a default, these have another value, so that one that is lost shows.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"rope_theta": 500.0}),
    "llama, linear RoPE": ("llama", {"rope_scaling": _LINEAR}),
    "llama, Llama 3's RoPE": (
        "llama",
        {
            "rope_theta": 500000.0,
            "rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 8192},
            "max_position_embeddings": 131072,
        },
    ),
    "qwen2, YaRN": ("qwen2", {"rope_scaling": _YARN}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_theta": 1e6}),
    "qwen3moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        | {"norm_topk_prob": True, "head_dim": 32},
    ),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma2, as deep as 27B": (
        "gemma2",
        _GEMMA | {"num_hidden_layers": 46, "query_pre_attn_scalar": 16},
    ),
    "gemma3, linear RoPE": (
        "gemma3_text",
        _GEMMA | {"num_hidden_layers": 6, "rope_scaling": _LINEAR},
    ),
    "phi3, LongRoPE": (
        "phi3",
        {"rope_scaling": _LONGROPE, "partial_rotary_factor": 0.75}
        | {"original_max_position_embeddings": 32, "sliding_window": 256},
    ),
    "gpt2": ("gpt2", {"n_inner": 64}),
}


def tiny_model(case: str, seed: int = 0, **changes: Any) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, settings = CASES[case]
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(_SIZES | settings | changes)))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for weight in model.parameters():
        if weight.ndim == 1:  # norms and biases start as constants, which would hide a mix-up
            weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def tiny_tokenizer(tokens: int = TOKENS) -> Any:
    """GPT-2's first tokens, with their merges, and its end token."""
    from transformers import AutoTokenizer, GPT2Tokenizer

    whole = AutoTokenizer.from_pretrained(MODELS["distilgpt2"])
    model = json.loads(whole.backend_tokenizer.to_str())["model"]
    vocabulary = {token: index for token, index in model["vocab"].items() if index < tokens}
    merges = [tuple(pair) for pair in model["merges"][: tokens - 256]]
    return GPT2Tokenizer(vocab=vocabulary | {"<|endoftext|>": tokens}, merges=merges)


def sentencepiece(tokenizer: Any, size: int) -> dict[str, Any]:
    """A file's `tokenizer.ggml` entries for a SentencePiece vocabulary of `size` tokens."""
    special, raw = ["<unk>", "<s>", "</s>"], [f"<0x{byte:02X}>" for byte in range(256)]
    spelled = (
        token.replace("Ġ", "▁")
        for token in tokenizer.convert_ids_to_tokens(range(len(tokenizer) - 1))
    )
    words = [token for token in spelled if token.replace("▁", "").isascii()]
    words = words[: size - len(special) - len(raw)]
    return {
        "model": "llama",
        "pre": "default",
        "merges": None,
        "add_bos_token": None,
        "unknown_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "tokens": [*special, *raw, *words],
        "token_type": [2, 3, 3, *[6] * len(raw), *[1] * len(words)],
        "scores": [-float(rank) for rank in range(size)],
    }
