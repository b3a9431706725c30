"""A hybrid model on a prefix tree gives what it gives on plain separate rows."""

import sys
import threading
from collections import deque

import numpy as np
import pytest
import torch

import seqtool
from scripts.parity.tiny_models import tiny_model
from seqtool.batching.batches import build_batch
from seqtool.batching.plan import Batching, plan_batches
from seqtool.config import CollatorConfig
from seqtool.engine.engine import Engine
from seqtool.engine.head import LossInputs, Request
from seqtool.engine.model_info import ModelInfo
from seqtool.engine.precision import Precision
from seqtool.engine.prefixes import PrefixCache
from seqtool.engine.recurrent import missing_kernel_packages
from seqtool.scoring.runner import Runner, fetch
from seqtool.types import Example
from tests import hybrids, reference
from tests.engine.test_architectures import largest_error
from tests.engine.test_prefixes import assert_plain, ids, positions_fed, rows, tree_size

SHARING = {"packed", "shared_prefixes", "carried_prefixes"}


def engine_of(model, collator="auto"):
    return Engine(model, Precision.of_weights(model.dtype), model.device, CollatorConfig(collator))


def random_tree(seed):
    """Each sequence goes on from a random point of an earlier one, or is a root of its own."""
    random = np.random.default_rng(seed)
    sequences = []
    for _ in range(9):
        start = []
        if sequences and random.random() < 0.8:
            parent = sequences[random.integers(len(sequences))]
            start = parent[: random.integers(1, len(parent) + 1)]
        length = random.choice([2, 2, 3, 5, 20, 70, 90])
        sequences.append(start + random.integers(3, 97, length).tolist())
    return [Example(np.array(row), np.arange(len(row)) > 0) for row in sorted(sequences)]


def plain_log_probs(model, examples):
    values = []
    for example in examples:
        tokens = torch.from_numpy(example.tokens)
        logits = model(input_ids=tokens[None, :-1], use_cache=False).logits[0]
        values.append(logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0])
    return torch.cat(values)


def gradients(model, logprobs):
    factors = torch.linspace(-1, 2, len(logprobs)) / len(logprobs)
    model.zero_grad()
    (logprobs * factors).sum().backward()
    return {name: w.grad.clone() for name, w in model.named_parameters() if w.grad is not None}


def assert_same_gradients(measured, expected):
    assert measured.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (measured[name] - gradient).norm() <= 1e-4 * gradient.norm(), name


@pytest.mark.parametrize("name", hybrids.SETTINGS)
def test_scores_and_gradients_on_random_trees(name):
    model = hybrids.tiny(name)
    engine = engine_of(model)
    engine.prove_gradients()
    assert engine.switched_off == {}
    assert set(engine.fast_paths) >= SHARING
    for seed in range(3):
        examples = random_tree(seed)
        expected = plain_log_probs(model, examples)
        expected_gradients = gradients(model, expected)
        batch = build_batch(examples, engine.batching)
        assert batch.input_ids.numel() < len(expected)
        with engine.backbone.log_probs(batch) as logprobs:
            assert_same_gradients(gradients(model, logprobs), expected_gradients)
        torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
def test_the_models_own_convolution_as_a_gpu_runs_it(name):
    model, examples = hybrids.tiny(name), random_tree(0)
    engine, expected = engine_of(model), plain_log_probs(model, examples)
    with engine.backbone.prepared(build_batch(examples, engine.batching)) as work:
        work.recurrence.sums_shifts = False
        logprobs = work.loss_inputs(LossInputs())["logprobs"]
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_5_text", "granitemoehybrid"])
def test_a_long_text_is_scanned_in_parts(name):
    tokens = np.array(ids(2100, 0))
    error, _ = largest_error(hybrids.tiny(name), examples=[Example(tokens, np.arange(2100) > 0)])
    assert error < 1e-4


@pytest.mark.parametrize("name", ["kimi_linear", "zamba2", "mamba2", "olmo_hybrid", "lfm2_moe"])
def test_other_members_of_the_family(name):
    error, engine = largest_error(hybrids.with_long_memory(tiny_model(name)))
    assert set(engine.fast_paths) >= SHARING
    assert error < 1e-4


@pytest.mark.parametrize("name", ["gemma4_text", "gemma4", "gemma4_unified_text"])
def test_gemma4_with_layers_that_share_keys_and_values(name):
    model = tiny_model(name)
    assert model.config.get_text_config().num_kv_shared_layers
    error, engine = largest_error(model)
    engine.prove_gradients()
    assert set(engine.fast_paths) >= SHARING
    assert error < 1e-4
    records = rows(150, 8, own=20)
    scorer = seqtool.Scorer(model, max_tokens=64)
    with positions_fed(model) as counts:
        lines = list(scorer.score(records))
    assert sum(counts) <= 1.3 * tree_size(records)
    assert_plain(model, records, lines)


def test_an_indexer_picks_the_keys_that_it_picks_for_a_row_alone():
    error, engine = largest_error(tiny_model("qwen4_text"))
    assert "packed" not in engine.fast_paths
    assert error < 1e-4


def test_a_recurrence_that_is_not_shared_is_padded_with_the_reason():
    error, engine = largest_error(tiny_model("falcon_mamba"))
    assert engine.switched_off["packed"] == "its FalconMambaMixer has a recurrence of its own"
    assert error < 1e-4


def test_a_hybrid_is_not_padded_on_the_left():
    error, engine = largest_error(hybrids.tiny("lfm2"), "serving")
    assert engine.switched_off == {"left_padding": "it has recurrent or convolutional layers"}
    assert error < 1e-4


def plant_leak(model, place):
    def add_previous_position(module, arguments, output):
        return output + 0.01 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    ModelInfo(model).mixers[place].register_forward_hook(add_previous_position)


def test_a_planted_leak_is_seen_among_experts_in_bf16():
    model = hybrids.tiny("qwen3_next").bfloat16()
    assert engine_of(model).switched_off == {}
    plant_leak(model, 0)
    assert "packed" in engine_of(model).switched_off


def test_a_last_layer_that_a_convolution_follows_stays_whole_in_bf16():
    model = tiny_model("inkling_text").bfloat16()
    reason = engine_of(model).switched_off["trimmed_last_layer"]
    assert reason == "it mixes positions after its last MLP"


@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next", "nemotron_h"])
def test_a_planted_leak_switches_packing_off(name, place):
    model = hybrids.tiny(name)
    plant_leak(model, place)
    error, engine = largest_error(model)
    assert "packed" in engine.switched_off
    assert "right_padding" in engine.fast_paths
    assert error < 1e-4


def test_a_scan_that_ignores_its_initial_state_is_caught(monkeypatch):
    model = hybrids.tiny("qwen3_5_text")
    module = sys.modules[type(model).__module__]
    scan = module.torch_chunk_gated_delta_rule

    def forgetful(*tensors, initial_state=None, **options):
        return scan(*tensors, **options)

    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", forgetful)
    error, engine = largest_error(model)
    assert "shared_prefixes" not in engine.fast_paths
    assert error < 1e-4


def test_a_fused_layer_takes_its_steps_one_by_one(monkeypatch):
    """mamba-ssm's kernel for a whole layer runs only in training, and knows nothing of trees."""
    model = hybrids.tiny("granitemoehybrid")
    engine, examples = engine_of(model), random_tree(0)
    expected = plain_log_probs(model, examples)
    module = sys.modules[type(model).__module__]
    monkeypatch.setattr(module, "mamba2_split_conv1d_scan_combined", lambda *_, **__: 1 / 0)
    model.train()
    with engine.backbone.log_probs(build_batch(examples, engine.batching)) as logprobs:
        torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)


def test_another_model_of_the_class_is_left_alone():
    model, other = hybrids.tiny("qwen3_5_text"), hybrids.tiny("qwen3_5_text", seed=1)
    module = sys.modules[type(model).__module__]
    functions = dict(vars(module))
    engine, tokens, seen = engine_of(model), ids(20, 0), []

    def run_other(*_):
        thread = threading.Thread(target=lambda: seen.append(reference.log_probs(other, tokens)))
        thread.start()
        thread.join()

    with engine.backbone.model_info.mixers[0].out_proj.register_forward_pre_hook(run_other):
        engine.score(build_batch(random_tree(0), engine.batching), Request())
    np.testing.assert_array_equal(seen[0], reference.log_probs(other, tokens))
    assert vars(module) == functions


def test_the_missing_kernel_packages_are_named():
    def missing(name):
        return missing_kernel_packages(engine_of(hybrids.tiny(name)).backbone.model_info)

    assert missing("qwen3_5_text") == ["causal-conv1d", "flash-linear-attention"]
    assert missing("nemotron_h") == ["causal-conv1d", "mamba-ssm"]


def workload(kind, header):
    if kind == "rows":
        return rows(header, 120)
    start, records = ids(header, 0), []
    for document in range(5):  # Later documents part from the first far before its end.
        prompt = start + ids(300, [1, document])
        for question in range(40):
            records.append({"prompt_ids": prompt, "completion_ids": ids(30, [document, question])})
    return records


@pytest.mark.parametrize("kind", ["rows", "documents"])
@pytest.mark.parametrize(
    ("name", "header"), [("qwen3_5_text", 1000), ("granitemoehybrid", 3000), ("lfm2", 8000)]
)
def test_a_header_goes_through_the_model_once(name, header, kind):
    model = hybrids.tiny(name, num_attention_heads=1, num_key_value_heads=1)
    records = workload(kind, header)
    scorer = seqtool.Scorer(model)
    with positions_fed(model) as counts:
        lines = list(scorer.score(records))
    assert len(counts) > 2
    assert sum(counts) <= 1.3 * tree_size(records)
    assert_plain(model, records, lines, every=len(records) - 1)


def test_little_is_repeated_where_documents_part_just_before_a_snapshot():
    model = hybrids.tiny("lfm2", num_attention_heads=1, num_key_value_heads=1)
    records = []
    for document in (1, 2):
        prompt = ids(4000, 0) + ids(4110, document)
        records += [{"prompt_ids": prompt, "completion_ids": ids(5, seed)} for seed in range(3)]
    scorer = seqtool.Scorer(model, max_tokens=1024)
    with positions_fed(model) as counts:
        list(scorer.score(records, window=9000))
    assert sum(counts) <= 1.2 * tree_size(records)


def test_snapshots_are_thinned_before_a_prefix_is_dropped():
    engine = engine_of(hybrids.tiny("qwen3_5_text"))

    def carried_lengths(cache, headers):
        lengths = []
        for number, header in enumerate(headers):
            tokens = np.array(ids(300, header) + ids(9, [header, number]))
            batch = build_batch([Example(tokens, np.arange(309) >= 300)], Batching())
            with cache.carry(batch, 300, [number, number + 50]) as carry:
                engine.score(batch, Request(), carry=carry)
            lengths.append(carry.length)
        return lengths

    ample = PrefixCache(10_000, snapshot_bytes=2**30)
    carried_lengths(ample, [1])
    tight = PrefixCache(10_000, snapshot_bytes=2 * ample.latest.snapshot_bytes)
    assert min(carried_lengths(tight, [1, 2, 3, 4] * 2)[4:]) > 280


def test_a_missed_snapshot_is_taken_for_the_next_batch():
    model = hybrids.tiny("qwen3_5_text")
    engine, cache = engine_of(model), PrefixCache(10_000, snapshot_bytes=2**30)
    header, carried = ids(200, 0), []
    for number, (length, keep) in enumerate([(400, 600), (10, 0), (10, 0)]):
        tokens = np.array([*header, 3 + number, *ids(length, number + 1)])
        batch = build_batch([Example(tokens, np.arange(len(tokens)) > 0)], Batching())
        with cache.carry(batch, keep, [number]) as carry:
            scores = engine.score(batch, Request(), carry=carry)["logprobs"]
        carried.append(carry.length)
        np.testing.assert_allclose(scores, reference.log_probs(model, tokens), atol=1e-4)
    assert carried == [0, 600 - 512, 199]


def test_snapshots_stay_within_their_room():
    engine = engine_of(hybrids.tiny("qwen3_5_text"))
    tokens = np.array(ids(600, 0))
    batch = build_batch([Example(tokens, np.arange(600) > 0)], Batching())
    held = {}
    for room in (2**30, 6000):
        cache = PrefixCache(10_000, snapshot_bytes=room)
        with cache.carry(batch, 500, [0]) as carry:
            engine.score(batch, Request(), carry=carry)
        held[room] = cache.latest
    assert held[2**30].snapshot_bytes > 6000 >= held[6000].snapshot_bytes
    assert 499 in held[6000].snapshots


@pytest.mark.parametrize("reference_name", ["qwen3_5_text", "lfm2"])
def test_a_reference_has_states_of_its_own(reference_name):
    model, other = hybrids.tiny("qwen3_5_text"), hybrids.tiny(reference_name, seed=1)
    engine, other_engine = engine_of(model), engine_of(other)
    engine.pair_with(other_engine)
    runner = Runner(engine, reference=other_engine)
    sequences = [np.array(ids(200, 0) + ids(600, seed)) for seed in range(1, 5)]
    examples = [Example(tokens, np.arange(800) > 0) for tokens in sequences]
    plans = plan_batches(examples, runner.batching)
    assert any(plan.carried for plan in plans)
    fetched = fetch(runner.launch(plans, deque(), examples, range(4)))
    spans = fetched.spans()
    for index, scores in zip(spans, fetched.scores_at(spans.values()), strict=True):
        expected = reference.log_probs(other, sequences[index])
        np.testing.assert_allclose(scores.reference_logprobs, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h"])
def test_log_probs_under_activation_checkpointing(name):
    model, examples = hybrids.tiny(name), random_tree(1)
    expected_gradients = gradients(model, plain_log_probs(model, examples))
    model.gradient_checkpointing_enable()
    model.train()
    padded = torch.nn.utils.rnn.pad_sequence(
        [torch.from_numpy(example.tokens) for example in examples], batch_first=True
    )
    logprobs = seqtool.Scorer(model).log_probs(padded, padded > 0)
    assert_same_gradients(gradients(model, logprobs[:, 1:][padded[:, 1:] > 0]), expected_gradients)
