"""Fused norms, RoPE and activations give plain transformers' numbers and gradients, on the CPU."""

import copy
import sys

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

import seqtool
from seqtool.engine import fused_layers, row_kernels
from seqtool.engine.fused_layers import FusedLayers
from seqtool.engine.model_info import ModelInfo
from tests import fusing, models, reference

IDS = torch.from_numpy(np.random.default_rng(0).integers(3, 97, (2, 21)))


def tiny(name, **settings):
    """Norms start with equal weights, which would hide one that is swapped or left out."""
    model = models.tiny(name, **settings)
    with torch.no_grad():
        for path, weight in model.named_parameters():
            if "norm" in path:
                weight += torch.randn_like(weight) / 4
    return model


def plain_log_probs(model, ids):
    logits = model(ids).logits[:, :-1].float()
    return logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]


def with_gradients(model, log_probs):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return log_probs.detach(), torch.autograd.grad(log_probs.square().mean(), weights)


def assert_fused_equals_plain(model, layers, ids=IDS, tolerance=2e-5):
    expected = with_gradients(model, plain_log_probs(model, ids))
    with layers.swapped_in():
        measured = with_gradients(model, plain_log_probs(model, ids))
    assert layers.failure is None
    torch.testing.assert_close(measured, expected, atol=tolerance, rtol=tolerance)


@pytest.fixture
def launches(monkeypatch):
    """Runs the kernels uncompiled, and lists the formula of each launch."""
    formulas = []

    def uncompiled(kernel):
        def launch(*by_row, **shared):
            formulas.append(shared["formula"].__name__)
            return kernel(*by_row, **shared)

        return launch

    monkeypatch.setattr(fused_layers, "compiled_by_rows", uncompiled)
    return formulas


@pytest.mark.parametrize(
    "name, settings, formulas",
    [
        ("qwen3", {"head_dim": 8}, {"_norm", "_rotation", "_gating"}),
        ("gemma3_text", {"head_dim": 8}, {"_norm", "_rotation", "_gating"}),
        ("olmo2", {}, {"_norm", "_rotation", "_gating"}),
        ("cohere", {}, {"_rotation", "_gating"}),  # Its RoPE is interleaved.
        ("phi3", {}, {"_norm", "_rotation"}),
        ("gpt_neox", {}, {"_rotation"}),  # It rotates a part of each head.
    ],
)
def test_each_architecture_keeps_its_own_formulas(name, settings, formulas, launches):
    model = tiny(name, **settings)
    assert_fused_equals_plain(model, FusedLayers(ModelInfo(model)))
    assert set(launches) == formulas


def test_inductors_kernels_serve_every_layer_and_batch_size():
    model = tiny("llama")
    layers = FusedLayers(ModelInfo(model))
    assert_fused_equals_plain(model, layers)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_fused_equals_plain(model, layers, IDS[:1, :9])
        with layers.swapped_in(), torch.no_grad():
            scores = plain_log_probs(model, IDS[:1])
    assert layers.failure is None
    torch.testing.assert_close(scores, plain_log_probs(model, IDS[:1]), atol=2e-5, rtol=0)


def test_lora_under_autocast_with_checkpointing_and_a_late_backward(monkeypatch, caplog):
    fusing.offer(monkeypatch, "fused_layers")
    fusing.trace_row_kernels(monkeypatch)
    lora = LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = get_peft_model(tiny("gemma2", head_dim=8), lora)
    plain = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    scorer = seqtool.Scorer(model.train())
    with torch.autocast("cpu", torch.bfloat16):
        log_probs = scorer.log_probs(IDS)[:, 1:]
    measured = with_gradients(model, log_probs)
    assert "is off" not in caplog.text
    expected = with_gradients(plain, plain_log_probs(plain, IDS))
    for ours, exact in zip([measured[0], *measured[1]], [expected[0], *expected[1]], strict=True):
        assert (ours - exact).norm() < 0.1 * exact.norm()
    (_, engine) = scorer._padded._engines.values()
    assert "fused_layers" in engine.paths_taken


def test_the_model_and_its_class_keep_no_trace(launches):
    model, other = tiny("llama"), tiny("llama")
    source = sys.modules[type(model).__module__]
    rope = source.apply_rotary_pos_emb
    with FusedLayers(ModelInfo(model)).swapped_in():
        other(IDS)
    assert launches == [] and source.apply_rotary_pos_emb is rope
    assert not any("forward" in vars(module) for module in model.modules())


def test_an_mlp_with_another_formula_is_left_alone(launches):
    model = tiny("llama")

    class Clamping(type(model.model.layers[0].mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=99))

    for layer in model.model.layers:
        layer.mlp.__class__ = Clamping
    assert_fused_equals_plain(model, FusedLayers(ModelInfo(model)))
    assert set(launches) == {"_norm", "_rotation"}


def test_an_mlp_that_another_library_has_put_in_llamas_place_is_left_alone(launches, monkeypatch):
    class Replacement(torch.nn.Linear):
        def __init__(self, config):
            super().__init__(config.hidden_size, config.hidden_size)

    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP", Replacement)
    model = tiny("llama")
    assert_fused_equals_plain(model, FusedLayers(ModelInfo(model)))
    assert set(launches) == {"_norm", "_rotation"}


def faulty(monkeypatch, faulty_kernel, fault):
    def uncompiled(kernel):
        if kernel is not faulty_kernel:
            return kernel
        return lambda *by_row, **shared: fault(kernel(*by_row, **shared))

    fusing.offer(monkeypatch, "fused_layers")
    monkeypatch.setattr(fused_layers, "compiled_by_rows", uncompiled)


def scaled(tensors):
    return tuple(tensor * 1.01 for tensor in tensors)


@pytest.mark.parametrize(
    "kernel, fault, why",
    [
        (fused_layers._outputs, scaled, "scores are"),
        (fused_layers._outputs, fusing.too_large, "a kernel needs"),
        (fused_layers._gradients, scaled, "the gradient of"),
        (fused_layers._gradients, fusing.too_large, "a kernel needs"),
    ],
)
def test_the_plain_modules_run_if_the_proof_fails(kernel, fault, why, monkeypatch, caplog):
    faulty(monkeypatch, kernel, fault)
    model = tiny("llama")
    scorer = seqtool.Scorer(model)
    measured = with_gradients(model, scorer.log_probs(IDS)[:, 1:])
    expected = with_gradients(model, plain_log_probs(model, IDS))
    torch.testing.assert_close(measured, expected, atol=2e-5, rtol=2e-5)
    assert f"fused_layers is off for this model: {why}" in caplog.text
    assert "packed" in scorer.fast_paths and "fused_layers" not in scorer.fast_paths


def test_a_kernel_may_fail_between_forward_and_a_checkpoints_rerun(monkeypatch, caplog):
    broken = []
    faulty(monkeypatch, fused_layers._outputs, lambda found: 1 / 0 if broken else found)
    model = tiny("llama")
    expected = with_gradients(model, plain_log_probs(model, IDS))
    model.gradient_checkpointing_enable()
    log_probs = seqtool.Scorer(model.train()).log_probs(IDS)[:, 1:]
    broken.append(True)
    torch.testing.assert_close(with_gradients(model, log_probs), expected, atol=2e-5, rtol=2e-5)
    assert caplog.text.count("fused_layers is off from here on") == 1


def test_nothing_is_fused_where_compiling_is_disabled(monkeypatch, caplog):
    fusing.offer(monkeypatch, "fused_layers")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setattr(fused_layers, "compiled_by_rows", row_kernels.compiled_by_rows.__wrapped__)
    model = tiny("llama")
    (line,) = seqtool.Scorer(model).score([{"input_ids": IDS[0].tolist()}])
    expected = reference.log_probs(model, IDS[0].tolist())
    np.testing.assert_allclose(line["token_logprobs"], expected, atol=1e-4)
    assert "fused_layers is off for this model: torch.compile is disabled." in caplog.text
