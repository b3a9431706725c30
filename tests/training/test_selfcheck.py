"""Planted faults in backward: each is found, and the steps are still those of the plain loop."""

import json

import pytest
import torch
from safetensors.torch import load_file

from seqtool.engine.attention import kernels, stacked_backward
from seqtool.engine.head import gradients
from seqtool.training.trainer import Trainer
from tests import fusing, models, vision_models
from tests.cli import write_jsonl
from tests.fusing import too_large
from tests.training import plain
from tests.training.plain import FOUR_STEPS, assert_equals_plain, train


@pytest.fixture
def trained(llama, pairs, tmp_path):
    """Trains, checks the steps against the plain loop, and gives the provenance.

    Its `stderr` is that of the latest run.
    """

    def run(*more):
        run.stderr = train(llama, pairs, tmp_path, *FOUR_STEPS, *more).stderr
        assert_equals_plain(tmp_path, llama, "sft")
        return provenance(tmp_path)

    return run


def provenance(folder):
    return json.loads((folder / "train.json").read_text())["provenance"]


@pytest.fixture
def fused(monkeypatch, recwarn):
    fusing.offer(monkeypatch)


@pytest.fixture
def steps_begun(monkeypatch):
    begun, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *given: begun.append(1) or step(*given))
    return begun


def test_fused_attention_trains(fused, trained):
    found = trained("train.activation_checkpointing=true")
    assert "fused_attention" in found["fast_paths"] and found["switched_off"] == {}


@pytest.mark.parametrize("which", [0, 1], ids=["to the states", "to the weight"])
def test_a_wrong_gradient_in_the_head(trained, monkeypatch, which):
    backward = gradients._Tiled.backward

    def wrong(*given):
        found = list(backward(*given))
        found[which] = found[which] * 1.01
        return tuple(found)

    monkeypatch.setattr(gradients._Tiled, "backward", staticmethod(wrong))
    found = trained()
    assert list(found["switched_off"]) == ["tiled_head"]
    assert "the gradient of" in found["switched_off"]["tiled_head"]
    assert "packed" in found["fast_paths"] and "tiled_head" not in found["fast_paths"]


def test_a_wrong_gradient_in_packed_attention(trained, monkeypatch):
    monkeypatch.setenv("SEQTOOL_CPU_KERNELS", "default")  # oneDNN would not call SDPA.
    sdpa = kernels._sdpa
    monkeypatch.setattr(
        kernels, "_sdpa", lambda query, key, *rest: sdpa(query, key.detach(), *rest)
    )
    found = trained()
    assert list(found["switched_off"]) == ["packed"]
    assert "right_padding" in found["fast_paths"]


def test_a_wrong_gradient_in_onednns_attention(trained, monkeypatch):
    monkeypatch.setenv("SEQTOOL_CPU_KERNELS", "onednn")
    usual = stacked_backward._of_one_head

    def wrong(*given):
        of_queries, of_keys, of_values = usual(*given)
        return of_queries, of_keys * 1.02, of_values

    monkeypatch.setattr(stacked_backward, "_of_one_head", wrong)
    found = trained()
    assert list(found["switched_off"]) == ["cpu_kernels"]
    assert "the gradient of" in found["switched_off"]["cpu_kernels"]
    assert "packed" in found["fast_paths"]


@pytest.mark.parametrize("first", [0, 128], ids=["everywhere", "past the first block"])
def test_a_wrong_gradient_in_fused_attention(fused, trained, monkeypatch, first):
    def wrong(gradient, options):
        return torch.cat([gradient[:, :, :first], gradient[:, :, first:] * 1.05], 2)

    fusing.on_query_gradient(monkeypatch, wrong)
    found = trained()
    assert list(found["switched_off"]) == ["fused_attention"]
    assert "the gradient of" in found["switched_off"]["fused_attention"]
    assert "packed" in found["fast_paths"] and "fused_attention" not in found["fast_paths"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_hide_no_lost_gradient_and_raise_no_false_alarm(
    fused, llama, pairs, tmp_path, monkeypatch, precision
):
    more = [f"precision={precision}", "train.lora.rank=2"]
    train(llama, pairs, tmp_path / "sound", *more)
    assert provenance(tmp_path / "sound")["switched_off"] == {}
    fusing.on_query_gradient(monkeypatch, lambda gradient, options: gradient * 0)
    train(llama, pairs, tmp_path / "broken", *more)
    assert list(provenance(tmp_path / "broken")["switched_off"]) == ["fused_attention"]


def test_a_backward_that_never_compiles(fused, trained, monkeypatch):
    fusing.compile_with(monkeypatch, too_large)
    found = trained()
    why = "a kernel needs 114688 bytes of shared memory, and the card has 101376"
    assert found["switched_off"] == {"fused_attention": why}
    assert "packed" in found["fast_paths"] and "fused_attention" not in found["fast_paths"]


def test_a_backward_that_fits_in_smaller_blocks(fused, trained, monkeypatch):
    compiled = []
    fusing.compile_with(monkeypatch, lambda: compiled.append(1) or len(compiled) > 1 or too_large())
    found = trained()
    assert "fused_attention" in found["fast_paths"] and found["switched_off"] == {}
    assert trained.stderr.count("fused_attention uses smaller blocks: a kernel needs 114688") == 1


def test_a_backward_that_fails_as_it_runs(fused, trained, monkeypatch):
    fusing.on_query_gradient(monkeypatch, too_large)
    assert list(trained()["switched_off"]) == ["fused_attention"]


def test_a_backward_that_fails_after_the_self_check(fused, trained, monkeypatch, steps_begun):
    fusing.on_query_gradient(monkeypatch, lambda *_: too_large() if len(steps_begun) > 1 else None)
    found = trained()
    assert trained.stderr.count("fused_attention is off from here on") == 1
    assert "fused_attention" in found["fast_paths"] and "fused_attention" in found["switched_off"]


def test_a_later_layer_fails_to_compile_under_activation_checkpointing(
    fused, trained, monkeypatch, steps_begun
):
    attend, calls = kernels.FlexKernel.__call__, []

    def failing(*given):
        calls.extend(steps_begun[:1])
        # The first layer passes and the second fails at every size. Then the first runs again.
        return too_large() if 1 < len(calls) <= 1 + len(kernels.FLEX_OPTIONS) else attend(*given)

    monkeypatch.setattr(kernels.FlexKernel, "__call__", failing)
    assert "fused_attention" in trained("train.activation_checkpointing=true")["switched_off"]
    assert len(calls) == 2 + len(kernels.FLEX_OPTIONS)


def test_provenance_lists_only_the_paths_that_ran(fused, dropping, pairs, tmp_path):
    train(dropping, pairs, tmp_path / "dropout")
    train(dropping, pairs, tmp_path / "none", "objective=dpo")
    assert "fused_attention" not in provenance(tmp_path / "dropout")["fast_paths"]
    assert {"fused_attention", "shared_prefixes"} <= {*provenance(tmp_path / "none")["fast_paths"]}
    train(dropping, pairs, tmp_path / "alone", "train.batch_size=1", "train.steps=1")
    assert "shared_prefixes" not in provenance(tmp_path / "alone")["fast_paths"]


@pytest.mark.parametrize("more", [[], ["train.lora.rank=2"]])
def test_a_weight_that_gets_no_gradient_is_refused(llama, pairs, tmp_path, monkeypatch, more):
    from transformers.models.llama.modeling_llama import LlamaMLP

    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda *given: forward(*given).detach())
    stderr = train(llama, pairs, tmp_path, *more, code=2).stderr
    assert "layers.0.mlp.gate_proj" in stderr and "no gradient reaches" in stderr
    assert not (tmp_path / "train.json").exists()
    train(llama, pairs, tmp_path, *more, "train.freeze=[mlp,post_attention_layernorm]")


def test_frozen_weights_stay_as_they_were(llama, pairs, tmp_path):
    train(llama, pairs, tmp_path, *FOUR_STEPS, "train.freeze=[layers.0,lm_head]")
    model = plain.load(llama)
    for module in (model.model.layers[0], model.lm_head):
        module.requires_grad_(False)
    assert_equals_plain(tmp_path, llama, "sft", model)
    assert "train.freeze: was" in train(llama, pairs, tmp_path, *FOUR_STEPS, code=2).stderr
    for names, message in [
        ("[layer]", "no module or weight named 'layer'"),
        ("[model]", "no weight"),
    ]:
        assert (
            message in train(llama, pairs, tmp_path / "x", f"train.freeze={names}", code=2).stderr
        )


def changed(start, run):
    before, after = (load_file(each / "model.safetensors") for each in (start, run / "model"))
    return {name for name in after if not torch.equal(before[name], after[name])}


def test_a_tower_that_text_does_not_use_is_named_and_does_not_decay(tmp_path):
    start = vision_models.save_tiny_qwen2_vl(tmp_path / "start")
    data = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [5, 6, 7, 8]}])
    outcome = train(start, data, tmp_path / "run", "train.weight_decay=1", "train.lr=0.01")
    assert "The loss does not depend on model.visual." in outcome.stderr
    moved = changed(start, tmp_path / "run")
    assert moved and not any("visual" in name for name in moved)
    only_there = ["train.lora.rank=2", "train.lora.modules=[qkv]"]
    assert "Nothing would learn" in train(start, data, tmp_path / "x", *only_there, code=2).stderr


def test_a_multimodal_wrappers_own_weight_is_not_taken_for_a_lost_gradient(tmp_path):
    from transformers import LlavaNextConfig, LlavaNextForConditionalGeneration

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 2, "image_size": 28, "patch_size": 14}
    config = LlavaNextConfig(vision_config=vision, text_config=models.TINY, image_token_index=96)
    LlavaNextForConditionalGeneration(config).save_pretrained(tmp_path / "start")
    data = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [5, 6, 7, 8]}])
    train(tmp_path / "start", data, tmp_path / "run")
    moved = changed(tmp_path / "start", tmp_path / "run")
    assert moved and not any("image_newline" in name for name in moved)


def test_a_routers_bias_that_the_architecture_never_trains(pairs, tmp_path):
    start = plain.save_model(tmp_path / "start", "ernie4_5_moe", **plain.ERNIE)
    model = plain.load(start)
    model.model.layers[1].mlp.gate.moe_statics.e_score_correction_bias.data.fill_(0.5)
    model.save_pretrained(start)
    train(start, pairs, tmp_path / "run", "train.weight_decay=1", "train.lr=0.01")
    moved = changed(start, tmp_path / "run")
    assert "model.layers.1.mlp.gate.weight" in moved
    assert not any("correction_bias" in name for name in moved)


def test_a_quantisation_that_passes_no_gradient_is_refused(llama, pairs, tmp_path, monkeypatch):
    from transformers import LlamaForCausalLM, Mxfp4Config
    from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

    quantizer = Mxfp4HfQuantizer(Mxfp4Config())
    monkeypatch.setattr(LlamaForCausalLM, "is_quantized", True, raising=False)
    monkeypatch.setattr(LlamaForCausalLM, "hf_quantizer", quantizer, raising=False)
    stderr = train(llama, pairs, tmp_path, "train.lora.rank=2", code=2).stderr
    assert "No gradient passes through the quantised layers" in stderr
