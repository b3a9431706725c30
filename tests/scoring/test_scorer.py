"""The Python API, and with it the pipeline, against the plain forward."""

import copy
import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import seqtool
from seqtool.errors import ConfigError
from tests import models, reference

LONG = " ".join(f"Bell {n} rang." for n in range(50))


@pytest.fixture(scope="module")
def small():
    return models.tiny("llama")


@pytest.fixture(scope="module")
def gpt2():
    return models.tiny("gpt2", vocab_size=50257, hidden_size=16), models.tokenizer(models.GPT2)


def assert_scores(score, expected):
    np.testing.assert_allclose(score["token_logprobs"], expected, atol=1e-4, rtol=0)
    assert score["num_tokens"] == len(expected)
    assert score["logprob"] == pytest.approx(math.fsum(score["token_logprobs"]), rel=1e-12)


ids = st.lists(st.integers(0, 3), min_size=1, max_size=12)  # few ids, so that prefixes meet


@given(
    groups=st.lists(st.tuples(ids, st.lists(ids, min_size=1, max_size=3)), min_size=1, max_size=5),
    max_tokens=st.none() | st.integers(1, 60),
    chunk_size=st.none() | st.integers(1, 20),
    collator=st.sampled_from(["auto", "packed", "training", "padded", "serving", "vlm"]),
    random=st.randoms(),
)
def test_budget_chunk_order_and_grouping_change_no_score(
    small, groups, max_tokens, chunk_size, collator, random
):
    scorer = seqtool.Scorer(small, collator=collator, max_tokens=max_tokens, chunk_size=chunk_size)
    rows = [(prompt, ending) for prompt, endings in groups for ending in endings]
    lines = scorer.score({"prompt_ids": p, "completion_ids": endings} for p, endings in groups)
    found = list(zip(rows, [s for line in lines for s in line["completions"]], strict=True))
    random.shuffle(rows)
    lines = scorer.score({"prompt_ids": p, "completion_ids": ending} for p, ending in rows)
    for (prompt, ending), score in [*found, *zip(rows, lines, strict=True)]:
        assert_scores(score, reference.log_probs(small, prompt + ending)[len(prompt) - 1 :])


def test_a_short_and_a_long_document_together_and_apart(gpt2):
    model, tokenizer = gpt2
    left = copy.deepcopy(tokenizer)
    left.padding_side, left.pad_token = "left", left.eos_token
    texts = ["One two three four five", LONG]
    expected = [reference.log_probs(model, [50256, *tokenizer.encode(text)]) for text in texts]
    assert [len(values) for values in expected] == [5, 200]
    for scorer in (seqtool.Scorer(model, left), seqtool.Scorer(model, left, collator="serving")):
        together = list(scorer.score({"text": text} for text in texts))
        for text, line, values in zip(texts, together, expected, strict=True):
            assert_scores(line, values)
            assert_scores(next(scorer.score([{"text": text}])), values)
    result = scorer.perplexity({"text": text} for text in texts)
    total = -sum(values.sum() for values in expected)
    assert (result["tokens"], result["documents"]) == (205, 2)
    assert result["loss"] == pytest.approx(total / 205, rel=1e-6)
    assert result["bits_per_byte"] == pytest.approx(total / math.log(2) / len("".join(texts)))
    assert result["word_perplexity"] == pytest.approx(math.exp(total / 155), rel=1e-4)


@pytest.mark.parametrize(
    "stride, windows",
    [(4, [(0, 1, 5), (4, 5, 9), (8, 9, 11)]), (3, [(0, 1, 5), (3, 5, 8), (6, 8, 11)])],
)
def test_ten_tokens_in_windows_of_four(gpt2, stride, windows):
    model, tokenizer = gpt2
    records = [{"text": "a b c d e f g h i j"}]
    tokens = [50256, *tokenizer.encode(records[0]["text"])]
    expected = np.concatenate(
        [reference.log_probs(model, tokens[a:end])[first - a - 1 :] for a, first, end in windows]
    )
    scorer = seqtool.Scorer(model, tokenizer)
    assert_scores(next(scorer.score(records, window=4, stride=stride)), expected)
    result = scorer.perplexity(records, window=4, stride=stride)
    assert (result["tokens"], result["loss"]) == (10, pytest.approx(-expected.mean(), rel=1e-6))


@pytest.mark.parametrize(
    "prompt, completion, token", [("hello wor", "ld", " world"), ("The sky is ", "blue", " blue")]
)
def test_a_token_across_the_join_is_scored_and_flagged(gpt2, prompt, completion, token):
    model, tokenizer = gpt2
    record = {"prompt": prompt, "completion": completion}
    (line,) = seqtool.Scorer(model, tokenizer).score([record], offsets=True)
    assert (line["tokens"], line["flags"]) == ([token], ["boundary-merge"])
    assert (prompt + completion)[slice(*line["offsets"][0])] == token
    assert_scores(line, reference.log_probs(model, tokenizer.encode(prompt + completion))[-1:])


def test_temperature_entropy_top_k_and_greedy(small):
    prompt = torch.tensor([[5, 6, 7]])
    best = small.generate(prompt, max_new_tokens=4, do_sample=False, eos_token_id=None)[0].tolist()
    record = {"prompt_ids": best[:3], "completion_ids": [best[3:], [*best[3:-1], best[-1] - 1]]}
    (line,) = seqtool.Scorer(small).score([record], temperature=0.6, top_k=3, entropy=True)
    score, expected = line["completions"][0], reference.distributions(small, best, 0.6)[2:]
    assert_scores(score, reference.log_probs(small, best, 0.6)[2:])
    assert [each["greedy"] for each in line["completions"]] == [True, False]
    assert score["top_ids"] == expected.topk(3).indices.tolist()
    np.testing.assert_allclose(score["top_logprobs"], expected.topk(3).values, atol=1e-4)
    np.testing.assert_allclose(
        score["token_entropy"], -(expected.exp() * expected).sum(1), atol=1e-4
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16", "amp_bf16", "amp_fp16"])
def test_every_precision_runs_on_the_fast_path(small, precision, tmp_path):
    small.save_pretrained(tmp_path)
    scorer = seqtool.Scorer.from_pretrained(tmp_path, precision=precision, device="cpu")
    assert {"packed", "shared_prefixes", "tiled_head"} <= set(scorer.fast_paths)
    row = list(range(3, 90))
    (line,) = scorer.score([{"input_ids": row}])
    error = np.abs(line["token_logprobs"] - reference.log_probs(small, row)).mean()
    assert 1e-5 < error < (0.1 if "bf16" in precision else 0.01)
    # A softmax in 16 bits could only give numbers that 16 bits hold.
    found = torch.tensor(line["token_logprobs"])
    assert (found.half().float() != found).float().mean() > 0.9
    assert line["logprob"] == pytest.approx(math.fsum(line["token_logprobs"]), rel=1e-12)


def test_one_short_sentence_has_a_score_but_no_interval(gpt2):
    result = seqtool.Scorer(*gpt2).perplexity([{"text": "It rained."}])
    assert result["perplexity"] > 1 and result["perplexity_ci"] is None


def test_a_fully_masked_row_is_counted_and_skipped(small):
    records = [{"input_ids": [4, 5, 6], "loss_mask": [0, 0, 0]}, {"input_ids": [4, 5, 6]}]
    scorer = seqtool.Scorer(small)
    masked, scored = scorer.score(records)
    assert "no token to score" in masked["error"] and scored["index"] == 1
    result = scorer.perplexity(records)
    assert (result["tokens"], result["documents"], result["without_targets"]) == (2, 1, 1)
    with pytest.raises(seqtool.DataError, match="no token"):
        scorer.perplexity(records[:1])


def test_a_loss_too_large_for_a_perplexity():
    model = models.tiny("llama")
    model.lm_head.weight.data *= 1000
    result = seqtool.Scorer(model).perplexity([{"input_ids": list(range(3, 40))}])
    assert result["loss"] > 800 and result["perplexity"] is None
    json.dumps(result, allow_nan=False)


def test_a_nan_stops_the_run_and_names_the_record():
    model = models.tiny("llama")
    model.model.embed_tokens.weight.data[96] = torch.nan
    scorer = seqtool.Scorer(model, max_tokens=1)
    with pytest.raises(seqtool.RunError, match=r"record 1: .*NaN"):
        list(scorer.score([{"input_ids": [4, 5, 6]}, {"input_ids": [4, 96, 6]}]))


def test_out_of_memory_halves_the_batch_and_says_so(caplog):
    model = models.tiny("llama")
    scorer = seqtool.Scorer(model)

    def exhaust(module, arguments):
        if arguments[0].numel() > 60:
            torch.empty(2**60, dtype=torch.uint8)

    model.model.embed_tokens.register_forward_pre_hook(exhaust)
    rows = [np.random.default_rng(n).integers(3, 97, 20).tolist() for n in range(12)]
    for row, line in zip(rows, scorer.score({"input_ids": row} for row in rows), strict=True):
        assert_scores(line, reference.log_probs(model, row))
    assert caplog.text.count("Out of memory") == 2 and "batches of 57" in caplog.text
    with pytest.raises(seqtool.RunError, match="one example"):
        list(scorer.score([{"input_ids": [5] * 99}]))


def test_a_bad_record_stops_or_keeps_its_line(small):
    records = [{"input_ids": [4, 5], "id": "a"}, {"input_ids": [4, 500], "id": "b"}, "text"]
    scorer = seqtool.Scorer(small)
    with pytest.raises(seqtool.DataError, match=r"record 1: .*500"):
        list(scorer.score(records))
    lines = list(scorer.score(records, on_error="skip"))
    assert [(line["index"], line.get("id"), "error" in line) for line in lines] == [
        (0, "a", False),
        (1, "b", True),
        (2, None, True),
    ]


def test_kept_columns_are_strict_json_and_replace_no_score(small):
    record = {"input_ids": [4, 5], "logprob": "mine", "weight": math.nan, "tags": ("a",)}
    (line,) = seqtool.Scorer(small).score([record], keep=["logprob", "weight", "tags"])
    assert line["logprob"] < 0
    assert (line["input_logprob"], line["weight"], line["tags"]) == ("mine", None, ["a"])


def test_records_are_read_lazily(small):
    endless = iter(lambda: {"input_ids": [4, 5, 6]}, None)
    assert next(seqtool.Scorer(small).score(endless))["num_tokens"] == 2


def test_the_tokens_hash_is_stable_and_covers_context_and_targets(small):
    records = [
        {"prompt_ids": prompt, "completion_ids": ending}
        for prompt, ending in [([4, 5], [6]), ([3, 5], [6]), ([4], [5, 6])]
    ]
    hashes = [line["tokens_hash"] for line in seqtool.Scorer(small).score(records)]
    assert len(set(hashes)) == 3 and hashes[0] == "95ff0908d1d5a4c1"


def test_a_mistyped_setting_gets_the_nearest(small):
    with pytest.raises(seqtool.ConfigError, match="'max_length'"):
        seqtool.Scorer(small).score([], max_lenght=4)


def test_imports_are_lazy_and_the_api_needs_no_hydra():
    program = """
import sys, seqtool
assert "torch" not in sys.modules
for name in seqtool.__all__:
    getattr(seqtool, name)
assert not {"hydra", "omegaconf", "datasets", "wandb"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_what_is_no_language_model_is_refused():
    with pytest.raises(ConfigError, match="from_pretrained"):
        seqtool.Scorer("gpt2")
    with pytest.raises(ConfigError, match="LlamaModel has no language-model head"):
        seqtool.Scorer(models.tiny("llama").model)


def test_paths_as_objects_and_one_kept_column(quick_model):
    scorer = seqtool.Scorer.from_pretrained(quick_model, tokenizer=quick_model)
    (line,) = scorer.score([{"text": "Hello.", "source": "web"}], keep="source")
    assert line["source"] == "web" and "s" not in line
