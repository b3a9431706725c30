"""Every architecture gets the plain forward's numbers, on the path that it should take."""

import numpy as np
import pytest
import torch

from seqtool.batching.batches import build_batch
from seqtool.batching.plan import plan_batches
from seqtool.config import CollatorConfig
from seqtool.engine.engine import Engine
from seqtool.engine.head import Request
from seqtool.engine.precision import Precision
from seqtool.types import Example
from tests import models, reference

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 40,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
WINDOWED = {"sliding_window": 24, "head_dim": 8}  # longer than the self-check's probe

PACKED = {
    "llama": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1, **WINDOWED},
    "qwen3": {"head_dim": 8},
    "mistral": WINDOWED,
    "mixtral": {**EXPERTS, **WINDOWED},
    "phimoe": {**EXPERTS, **WINDOWED},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **WINDOWED},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], **WINDOWED},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "cohere": {"logit_scale": 0.3},
    "gpt_oss": {**EXPERTS, **WINDOWED},
    "phi": {},
    "gptj": {"rotary_dim": 4},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 40},
    "olmo2": {},
    "stablelm": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
PADDED = {
    "bloom": {},
    "doge": {"keep_window_size": 24},
    "mamba": {"state_size": 4},
    "llama4_text": {"attention_chunk_size": 24, "intermediate_size_mlp": 48, "head_dim": 8},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 32},
}


def mixed_examples(seed=0):
    """Strangers of many lengths, and a family with nested prefixes."""
    random = np.random.default_rng(seed)

    def ids(count):
        return random.integers(3, 97, count)

    header, prompt = ids(30), ids(9)
    rows = [(ids(length), 1) for length in (2, 5, 33, 41, 200)]
    rows += [(np.concatenate([header, prompt, ids(n)]), 39) for n in (1, 4, 110)]
    rows += [(np.concatenate([header, ids(7)]), 1), (header, 12)]
    return [Example(tokens, np.arange(len(tokens)) >= first) for tokens, first in rows]


def largest_error(model, collator="auto", examples=None):
    engine = Engine(
        model, Precision.of_weights(model.dtype), model.device, CollatorConfig(collator)
    )
    examples = examples or mixed_examples()
    errors = []
    for plan in plan_batches(examples, engine.batching):
        members = [examples[index] for index in plan.members]
        batch = build_batch(members, engine.batching)
        scores = engine.score(batch, Request())["logprobs"].cpu().split(batch.target_counts)
        for example, found in zip(members, scores, strict=True):
            expected = reference.log_probs(model, example.tokens)[example.targets[1:]]
            errors.append(np.abs(found.numpy() - expected).max())
    assert len(errors) == len(examples)
    return max(errors), engine


def tiny(name):
    model = models.tiny(name, **{**PACKED, **PADDED}[name])
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):  # they start at 0, where forgetting one would not show
            torch.nn.init.normal_(parameter, std=0.2)
    return model


@pytest.mark.parametrize("name", PACKED)
def test_packed_architectures(name):
    error, engine = largest_error(tiny(name))
    assert engine.switched_off == {}
    assert {"packed", "shared_prefixes", "tiled_head"} <= set(engine.fast_paths)
    assert error < 1e-4


@pytest.mark.parametrize("name", PADDED)
def test_architectures_that_must_fall_back(name):
    error, engine = largest_error(tiny(name))
    assert "packed" in engine.switched_off
    assert "packed" not in engine.fast_paths
    assert {"right_padding", "tiled_head"} <= set(engine.fast_paths)
    assert error < 1e-4


@pytest.mark.parametrize("name", ["gpt2", "llama", "phi3", "bloom", "mamba", "recurrent_gemma"])
@pytest.mark.parametrize("collator", ["training", "serving"])
def test_padding_side_has_no_effect(name, collator):
    error, engine = largest_error(tiny(name), collator)
    if name in PACKED:
        assert {"training": "right_padding", "serving": "left_padding"}[
            collator
        ] in engine.fast_paths
    assert error < 1e-4
