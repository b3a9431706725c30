"""Real tokenizers, and tiny random models of real architectures."""

from functools import cache

GPT2 = "distilbert/distilgpt2"
PYTHIA = "EleutherAI/pythia-70m"
SMOL = "HuggingFaceTB/SmolLM2-135M"
SMOL_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"

TINY = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # at the usual 0.02, context barely moves a score and faults hide
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


@cache
def tokenizer(name):
    """Shared between tests: copy it before changing it."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def tiny(model_type, seed=0, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **{**TINY, **settings})
    return AutoModelForCausalLM.from_config(config).eval()


def source(path, **settings):
    """Resolve a model as a command would."""
    from seqtool.config import ModelConfig
    from seqtool.models.resolve import resolve_model

    return resolve_model(ModelConfig(str(path), **settings))


def fingerprint(path, **settings):
    from seqtool.models.resolve import identify_model

    return identify_model(source(path, **settings)).fingerprint
