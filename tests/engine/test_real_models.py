import numpy as np
import pytest

import seqtool
from tests import models, reference

FAST = {"packed", "shared_prefixes", "tiled_head", "trimmed_last_layer"}
PROMPT = "The lighthouse keeper counted the ships each night, and in the morning he wrote"
ENDINGS = [" their names in a green book.", " their number on the wall.", " nothing."]
TEXT = "Rivers carry silt to the sea, and in time the silt becomes a delta. " * 9


@pytest.mark.parametrize("name", [models.GPT2, models.SMOL])
def test_every_token_equals_the_plain_forward(name):
    scorer = seqtool.Scorer.from_pretrained(name, device="cpu")
    assert set(scorer.fast_paths) >= FAST
    group, text = scorer.score([{"prompt": PROMPT, "completions": ENDINGS}, {"text": TEXT}])
    tokenizer = scorer.tokenizer
    rows = [tokenizer.encode(PROMPT + ending) for ending in ENDINGS]
    rows.append([tokenizer.bos_token_id, *tokenizer.encode(TEXT)])
    firsts = [len(tokenizer.encode(PROMPT))] * 3 + [1]
    for ids, first, score in zip(rows, firsts, [*group["completions"], text], strict=True):
        assert score["token_ids"] == ids[first:]
        expected = reference.log_probs(scorer.model, ids)[first - 1 :]
        assert np.abs(score["token_logprobs"] - expected).max() < 1e-4


@pytest.mark.parametrize("name, precision", [(models.PYTHIA, "fp32"), (models.SMOL, "bf16")])
def test_noisy_models_stay_on_the_fast_path(name, precision):
    scorer = seqtool.Scorer.from_pretrained(name, precision=precision, device="cpu")
    assert set(scorer.fast_paths) >= FAST
