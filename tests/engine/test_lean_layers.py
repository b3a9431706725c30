"""The CPU's lean norms, RoPE and activations give plain transformers' numbers and gradients."""

from collections import Counter

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import seqtool
from seqtool.engine import lean_layers
from seqtool.engine.lean_layers import LeanLayers
from seqtool.engine.model_info import ModelInfo
from tests.engine.test_fused_layers import IDS, plain_log_probs, tiny, with_gradients
from tests.engine.test_linear_layers import with_lora
from tests.engine.test_prefixes import assert_plain, rows

ALL_STEPS = {"_Norm", "_Gating", "_Rotation"}


def lean_steps(log_probs):
    """Count the lean steps in the graph of `log_probs`, by name."""
    seen = set()
    waiting = [log_probs.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    names = [node.name().removesuffix("Backward") for node in seen]
    return Counter(name for name in names if name in ALL_STEPS)


def assert_lean_equals_plain(model, steps):
    expected = with_gradients(model, plain_log_probs(model, IDS))
    before = [set(vars(module)) for module in model.modules()]
    with LeanLayers(ModelInfo(model)).swapped_in():
        log_probs = plain_log_probs(model, IDS)
        assert set(lean_steps(log_probs)) == steps
        measured = with_gradients(model, log_probs)
    torch.testing.assert_close(measured, expected, atol=2e-5, rtol=2e-5)
    assert [set(vars(module)) for module in model.modules()] == before


@pytest.mark.parametrize(
    "name, settings, steps",
    [
        ("llama", {}, ALL_STEPS),
        ("qwen3", {"head_dim": 8}, ALL_STEPS),  # It also normalises each head.
        ("gemma3_text", {"head_dim": 8}, {"_Rotation"}),  # It has GELU, and another norm.
        ("cohere", {}, {"_Gating"}),  # Its RoPE is interleaved.
        ("phi3", {"partial_rotary_factor": 0.5}, {"_Norm"}),
    ],
)
def test_only_llamas_own_formulas_are_replaced(name, settings, steps):
    assert_lean_equals_plain(tiny(name, **settings), steps)


def test_an_adapter_learns_through_layers_that_run_again():
    model = with_lora(tiny("llama"))
    for layer in model.get_base_model().model.layers:
        forward = layer.forward
        layer.forward = lambda *given, forward=forward, **named: checkpoint(
            forward, *given, use_reentrant=False, **named
        )
    model.config.use_cache = False
    assert_lean_equals_plain(model, ALL_STEPS)


def test_16_bits_keep_their_own_rounding():
    with torch.autocast("cpu", torch.bfloat16):
        assert_lean_equals_plain(tiny("llama"), set())
    assert_lean_equals_plain(tiny("llama").bfloat16(), set())


def test_the_norm_is_about_as_close_to_fp64_as_llamas():
    """The states are strided and have an outlier, and the gradient's mean is far from 0."""
    torch.manual_seed(0)
    norm = LlamaRMSNorm(2048)
    torch.nn.init.normal_(norm.weight, 1, 0.3)
    states = torch.randn(5, 7, 2048).transpose(0, 1)
    states[::2, :, 3] = 3e4
    upstream = torch.randn(5, 7, 2048).transpose(0, 1) + 1

    def results(formula, dtype=torch.float32):
        inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in (states, norm.weight)]
        output = formula(*inputs)
        return output, *torch.autograd.grad(output, inputs, upstream.to(dtype))

    def spelled_out(x, weight):
        return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    lean = results(lambda x, weight: lean_layers._Norm.apply(x, weight, 1e-6))
    exact = results(spelled_out, torch.float64)
    for ours, plain, truth in zip(lean, results(spelled_out), exact, strict=True):
        assert (ours - truth).norm() < 2 * (plain - truth).norm()


@pytest.fixture
def wide():
    return tiny("llama", hidden_size=256, initializer_range=0.05)


def test_a_wide_model_takes_the_path_and_a_narrow_one_does_not(wide):
    records = rows(20, 3)
    scorer = seqtool.Scorer(wide)
    assert_plain(wide, records, scorer.score(records))
    assert "lean_layers" in scorer._engine.paths_taken
    narrow = seqtool.Scorer(tiny("llama"))
    assert "lean_layers" not in [*narrow.fast_paths, *narrow._engine.switched_off]


def test_a_users_loop_may_checkpoint_the_layers(wide):
    expected = with_gradients(wide, plain_log_probs(wide, IDS))
    wide.train().gradient_checkpointing_enable()
    log_probs = seqtool.Scorer(wide).log_probs(IDS)[:, 1:]
    assert set(lean_steps(log_probs)) == ALL_STEPS
    torch.testing.assert_close(with_gradients(wide, log_probs), expected, atol=1e-4, rtol=1e-4)


def test_a_hook_on_the_activation_runs_and_may_be_gone_before_backward(wide):
    wide.train().gradient_checkpointing_enable()
    scorer = seqtool.Scorer(wide)
    scorer.log_probs(IDS)  # This proves the gradients, whose probes would call the hooks too.
    activation = wide.model.layers[0].mlp.act_fn
    calls = []
    with activation.register_forward_hook(lambda *_: calls.append("forward")):
        log_probs = scorer.log_probs(IDS)
    log_probs.sum().backward()
    with activation.register_full_backward_hook(lambda *_: calls.append("backward")):
        scorer.log_probs(IDS).sum().backward()
    assert calls == ["forward", "backward"]


def test_the_self_check_notices_a_wrong_gradient(wide, monkeypatch):
    usual = lean_layers._Gating.backward
    swapped = staticmethod(lambda ctx, upstream: usual(ctx, upstream)[::-1])
    monkeypatch.setattr(lean_layers._Gating, "backward", swapped)
    engine = seqtool.Scorer(wide)._engine
    assert "lean_layers" in engine.fast_paths
    engine.prove_gradients()
    assert [*engine.switched_off] == ["lean_layers"]
    assert "the gradient of" in engine.switched_off["lean_layers"]
