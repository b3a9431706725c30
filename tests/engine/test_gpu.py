"""Random weights and no network. Run them with `pytest -m gpu`."""

import numpy as np
import pytest
import torch

import seqtool
from seqtool.batching.batches import build_batch
from seqtool.engine.attention.kernels import FLEX_OPTIONS
from seqtool.engine.compiling import COMPILED_PATHS, OVERRIDE
from seqtool.engine.engine import Engine
from seqtool.engine.precision import Precision, choose_precision
from tests import models, reference
from tests.engine.test_architectures import mixed_examples

pytestmark = pytest.mark.gpu

WIDE = {"hidden_size": 64, "head_dim": 16, "max_position_embeddings": 1024}
ARCHITECTURES = {
    "llama": {},
    "gemma2": {"sliding_window": 24, "attn_logit_softcapping": 2.0},
    "gpt_oss": {"sliding_window": 24, "num_local_experts": 4, "num_experts_per_tok": 2},
}
FAST = {"packed", "shared_prefixes", "tiled_head", *COMPILED_PATHS}


@pytest.fixture(autouse=True)
def everything_compiled(monkeypatch):
    monkeypatch.setenv(OVERRIDE, "all")


def test_a_short_job_compiles_nothing(monkeypatch):
    monkeypatch.delenv(OVERRIDE)
    model = models.tiny("gemma2", **WIDE, **ARCHITECTURES["gemma2"]).cuda()
    ids = np.random.default_rng(0).integers(3, 97, 900).tolist()
    scorer = seqtool.Scorer(model)
    (line,) = scorer.score([{"input_ids": ids}])
    np.testing.assert_allclose(line["token_logprobs"], reference.log_probs(model, ids), atol=1e-4)
    scorer.log_probs(torch.tensor([ids])).sum().backward()
    assert FAST - set(scorer.fast_paths) == set(COMPILED_PATHS)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_fused_attention_equals_the_plain_forward(name):
    model = models.tiny(name, **WIDE, **ARCHITECTURES[name]).cuda()
    scorer = seqtool.Scorer(model)
    assert set(scorer.fast_paths) >= FAST
    random = np.random.default_rng(0)
    header = random.integers(3, 97, 300).tolist()
    rows = [header[:shared] + random.integers(3, 97, 150).tolist() for shared in (0, 140, 300, 300)]
    for ids, line in zip(rows, scorer.score({"input_ids": ids} for ids in rows), strict=True):
        np.testing.assert_allclose(
            line["token_logprobs"], reference.log_probs(model, ids), atol=1e-4
        )


@pytest.mark.parametrize("precision", ["bf16", "fp16", "amp_bf16", "amp_fp16"])
def test_half_precision_stays_on_the_fast_path(precision, tmp_path):
    models.tiny("llama", **WIDE).save_pretrained(tmp_path)
    assert set(seqtool.Scorer.from_pretrained(tmp_path, precision=precision).fast_paths) >= FAST


def test_the_tiled_head_in_bf16():
    torch.manual_seed(0)
    inputs = [torch.randn(n, 64).cuda().bfloat16().requires_grad_() for n in (300, 40_000)]
    targets = torch.randint(40_000, (300,)).cuda()
    found = seqtool.token_log_probs(*inputs, targets, chunk_size=128)
    logits = inputs[0].double() @ inputs[1].double().T
    expected = logits.log_softmax(1).gather(1, targets[:, None])[:, 0]
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=0)
    gradients = (torch.autograd.grad(values.sum(), inputs) for values in (found, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() < 2**-6 * theirs.norm()  # two roundings to bf16


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gradients_through_fused_attention(name):
    model = models.tiny(name, **WIDE, **ARCHITECTURES[name]).cuda()
    engine = Engine(model, Precision.of_weights(model.dtype), model.device)
    examples = mixed_examples()
    with engine.backbone.log_probs(build_batch(examples, engine.batching)) as values:
        found = torch.autograd.grad(values.sum(), list(model.parameters()))
    assert "fused_attention" in engine.fast_paths
    for example in examples:
        ids = torch.tensor(example.tokens).cuda()
        plain = model(ids[None, :-1]).logits[0].log_softmax(1).gather(1, ids[1:, None])[:, 0]
        plain[torch.tensor(example.targets[1:])].sum().backward()
    for ours, weight in zip(found, model.parameters(), strict=True):
        torch.testing.assert_close(ours, weight.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("level", range(len(FLEX_OPTIONS)))
def test_training_keeps_fused_attention_at_head_size_256(level):
    """At level 0, a card with little shared memory must find the smaller blocks itself."""
    model = models.tiny("llama", **WIDE | {"head_dim": 256}).cuda()
    engine = Engine(model, choose_precision("amp_fp16", model.device), model.device)
    engine.backbone.fusion.level = max(level, engine.backbone.fusion.level)
    assert engine.prove_gradients().cut_off == []
    assert set(engine.fast_paths) >= FAST, engine.switched_off


def test_a_retained_graph_runs_backward_twice():
    scorer = seqtool.Scorer(models.tiny("llama", **WIDE).cuda())
    weight = scorer.model.model.layers[0].self_attn.q_proj.weight
    loss = scorer.log_probs(torch.arange(3, 83).view(2, 40)).sum()
    assert set(scorer.fast_paths) >= FAST
    loss.backward(retain_graph=True)
    once = weight.grad.clone()
    loss.backward()
    assert once.norm() > 0
    torch.testing.assert_close(weight.grad, 2 * once, atol=1e-4, rtol=1e-4)


def test_nothing_fused_runs_where_compiling_is_disabled():
    with torch.compiler.set_stance("force_eager"):
        scorer = seqtool.Scorer(models.tiny("llama", **WIDE).cuda())
    assert FAST - set(scorer.fast_paths) == set(COMPILED_PATHS)
