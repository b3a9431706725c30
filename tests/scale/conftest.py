from functools import cache

import pytest

from tests import models

SETTINGS = {
    # SmolLM2's head counts, which neither 2 nor 4 divides.
    "llama": {
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "hidden_size": 36,
        "num_hidden_layers": 3,
        "tie_word_embeddings": True,
    },
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 24,
        "head_dim": 8,
    },
}


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Makes a tiny model without a tokenizer. Returns it, and its folder."""

    @cache
    def save(model_type="llama", seed=0):
        model = models.tiny(model_type, seed, **SETTINGS.get(model_type, {}))
        folder = tmp_path_factory.mktemp(model_type)
        model.save_pretrained(folder)
        return model, folder

    return save
