"""Whole models on each CPU kernel, forward and backward, against fp64."""

import copy
import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from seqtool.engine.head.logits import LinearLogits
from seqtool.engine.head.tiled import TiledHead
from seqtool.engine.linear_layers import cpu_kernels
from seqtool.engine.matmul import CpuKernels
from tests import models

ONEDNN = CpuKernels(onednn=True, every_size=True)
TEXT = (
    "The lighthouse keeper counted the ships each night, and in the morning he wrote their names "
    "in a green book. Rivers carry silt to the sea, where in time it becomes a delta; farmers "
    "settle there because the soil is rich, although floods may take a whole year's harvest."
)


def ids_of(count=300):
    return torch.randint(97, (count,), generator=torch.Generator().manual_seed(0))


def run(model, ids, kernels=None, autocast=None, backward=True):
    """The log-probs, then each weight's gradient. Without kernels, it is plain torch."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    head = inner.get_output_embeddings()
    with nullcontext() if kernels is None else cpu_kernels(model, kernels):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            hidden = inner.base_model(ids[None, :-1], use_cache=False).last_hidden_state[0]
        if kernels is None:
            wide = torch.promote_types(hidden.dtype, torch.float32)
            logits = hidden.to(wide) @ head.weight.to(wide).T
            values = logits.log_softmax(1).gather(1, ids[1:, None])[:, 0]
        else:
            values = TiledHead().log_probs(LinearLogits(hidden, head.weight), ids[1:])
        if not backward:
            return (values.detach(),)
        gradients = torch.autograd.grad(values @ (ids[1:] % 3).to(values.dtype), weights)
    return values.detach(), *gradients


def errors(found, exact):
    """The norm of the log-probs' error, then that of all gradients' together, if there are any."""
    own, *gradients = ((a - b).norm().item() for a, b in zip(found, exact, strict=True))
    return [own, math.hypot(*gradients)] if gradients else [own]


def assert_as_close_as_plain(model, ids, *all_kernels, **how):
    exact = run(copy.deepcopy(model).double(), ids, backward=how.get("backward", True))
    plain = errors(run(model, ids, **how), exact)
    for kernels in all_kernels:
        for ours, theirs in zip(errors(run(model, ids, kernels, **how), exact), plain, strict=True):
            assert ours < 2 * theirs


def tiny(model_type, **settings):
    model = models.tiny(model_type, max_position_embeddings=512, **settings)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("bias"):  # they start at zero, where leaving one out would not show
                weight.normal_(std=0.2)
    return model


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    conv1d = model.config.model_type == "gpt2"
    config = LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=conv1d
    )
    return get_peft_model(model, config).eval()


def operators(work):
    with torch.profiler.profile() as profile:
        work()
    return [event.name for event in profile.events()]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_neox"])
@pytest.mark.parametrize(
    "kernels, dtype, autocast",
    [
        (ONEDNN, torch.float32, None),
        (CpuKernels(upcast=True), torch.bfloat16, None),
        (CpuKernels(upcast=True), torch.float32, torch.float16),
        (CpuKernels(onednn=True, upcast=True, every_size=True), torch.float32, torch.bfloat16),
        (CpuKernels(bf16_head=True), torch.bfloat16, None),
        (CpuKernels(bf16_head=True), torch.float32, torch.bfloat16),
    ],
)
def test_tiny_models_are_about_as_close_to_fp64(model_type, lora, kernels, dtype, autocast):
    model = tiny(model_type).to(dtype)
    model = with_lora(model) if lora else model
    assert_as_close_as_plain(model, ids_of(), kernels, autocast=autocast)


@pytest.mark.parametrize("name", [models.GPT2, models.SMOL])
def test_real_models_are_about_as_close_to_fp64(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.tensor(models.tokenizer(name).encode(TEXT))
    assert_as_close_as_plain(model, ids, ONEDNN)
    in_16_bits = CpuKernels(upcast=True), CpuKernels(bf16_head=True)
    assert_as_close_as_plain(model.bfloat16(), ids, *in_16_bits, backward=False)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_large_products_go_to_onednn_and_small_ones_do_not(model_type):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 512}
    model, kernels = tiny(model_type, **sizes), CpuKernels(onednn=True)
    large = operators(lambda: run(model, ids_of(), kernels))
    assert "mkldnn::_linear_pointwise" in large
    assert not {"aten::mm", "aten::addmm", "aten::addmm_"} & set(large)
    assert "mkldnn::_linear_pointwise" not in operators(lambda: run(model, ids_of(9), kernels))


def test_checkpointing_repeats_the_bits_and_skips_each_layers_last_product():
    model, name = tiny("llama"), "mkldnn::_linear_pointwise"
    work = partial(run, model, ids_of(), ONEDNN)
    kept, products = work(), operators(work).count(name)
    for layer in model.model.layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    assert all(map(torch.equal, work(), kept))
    assert operators(work).count(name) == products + 6 * len(model.model.layers)


def test_it_leaves_no_trace_and_respects_a_layers_own_forward():
    class Doubling(nn.Linear):
        def forward(self, states):
            return 2 * super().forward(states)

    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), Doubling(4, 4), nn.Linear(4, 4))
    model[3].forward = torch.neg
    states = torch.randn(2, 3, 4)
    before, expected = [dict(vars(layer)) for layer in model], model(states)
    with pytest.raises(RuntimeError, match="dtype"), cpu_kernels(model, ONEDNN):
        found = model(states)
        found.sum().backward()
        model(states.bfloat16())
    torch.testing.assert_close(found, expected)
    assert [vars(layer) for layer in model] == before


def test_logits_keep_the_kernels_of_the_block_that_made_them():
    with cpu_kernels(nn.Identity(), ONEDNN):
        outer = LinearLogits(torch.ones(1, 2), torch.ones(3, 2))
        with cpu_kernels(nn.Identity(), CpuKernels()):
            assert outer.at_temperature(2.0).kernels == ONEDNN
            assert LinearLogits(outer.hidden, outer.weight).kernels == CpuKernels()
