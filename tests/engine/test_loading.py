"""On a GPU node without the Hub, a model loads, and no code is fetched unless that is asked for."""

import json
import shutil
from importlib.resources import files

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers.integrations import hub_kernels

from seqtool import ConfigError, Scorer
from tests import models
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.training import plain

ROW = {"input_ids": list(range(5, 40))}


@pytest.fixture
def fetched(monkeypatch):
    """transformers believes that it is on an H100, offline. Lists the kernels that it asks for."""
    asked = []

    def fetch(name, **options):
        asked.append(name)
        raise ConnectionError(name)

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub_kernels, "get_device_type", lambda *_: "cuda")
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_, **__: (9, 0))
    quantizer = "transformers.quantizers.quantizer_mxfp4"
    monkeypatch.setattr(f"{quantizer}.is_triton_available", lambda version: True)
    monkeypatch.setattr(f"{quantizer}.get_current_accelerator", lambda: None)  # in a CUDA build too
    return asked


def with_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


def logprob(folder, **options):
    return next(Scorer.from_pretrained(folder, **options).score([ROW]))["logprob"]


def test_the_commands_and_the_scorer_need_no_hub(tiny_model, fetched, tmp_path):
    from transformers import AutoModelForCausalLM

    with pytest.raises(Exception, match=r"kernels-community|[Oo]ffline"):  # the trap is set
        AutoModelForCausalLM.from_pretrained(tiny_model)
    for command in ("eval-ppl", "score-logprobs", "train"):
        settings = [f"model={tiny_model}", "data.limit=2", f"output.dir={tmp_path / command}"]
        outcome = seqtool(command, "+data=sample", *settings)
        assert outcome.code == 0, outcome.stderr
    first = read_jsonl(tmp_path / "score-logprobs" / "scores.jsonl")[0]
    text = read_jsonl(files("seqtool.conf") / "samples" / "sample.jsonl")[0]["text"]
    (line,) = Scorer.from_pretrained(tiny_model).score([{"text": text}])
    assert line["token_logprobs"] == pytest.approx(first["token_logprobs"], abs=1e-4)
    assert (tmp_path / "train" / "model" / "model.safetensors").exists()
    assert fetched == []


@pytest.mark.parametrize(
    "setting",
    [
        {"attn_implementation": "kernels-community/flash-attn2"},
        {"attn_implementation": "flash_attention_2"},
        {"experts_implementation": "sonicmoe"},
    ],
)
def test_a_kernel_that_a_config_names_is_not_fetched(fetched, tmp_path, setting):
    models.tiny("mixtral", num_local_experts=4).save_pretrained(tmp_path)
    expected = logprob(tmp_path)
    assert logprob(with_config(tmp_path, **setting)) == expected
    assert fetched == []


def test_a_model_that_fetches_a_kernel_itself_goes_without(fetched, tmp_path, monkeypatch):
    models.tiny("rwkv").save_pretrained(tmp_path)
    expected = logprob(tmp_path)
    for name in ("is_ninja_available", "is_torch_cuda_available"):
        monkeypatch.setattr(f"transformers.models.rwkv.modeling_rwkv.{name}", lambda: True)
    assert logprob(tmp_path) == expected and fetched == []
    assert logprob(tmp_path, hub_kernels=True) == expected and "kernels-community/rwkv" in fetched


@pytest.fixture
def mxfp4(tmp_path):
    """A gpt-oss whose experts are stored as the real one's are."""
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
    folder = plain.save_model(tmp_path / "mxfp4", "gpt_oss", head_dim=8, **sizes)
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full(shape, 123, dtype=torch.uint8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    return with_config(folder, quantization_config=settings)


def test_mxfp4_is_dequantised_and_an_adapter_learns_through_it(mxfp4, fetched, tmp_path):
    from transformers import AutoModelForCausalLM, Mxfp4Config

    data = write_jsonl(tmp_path / "pairs.jsonl", plain.pairs())
    outcome = plain.train(mxfp4, data, tmp_path / "run", *plain.FOUR_STEPS, "train.lora.rank=2")
    assert "is dequantised from mxfp4" in outcome.stderr and fetched == []
    options = {"quantization_config": Mxfp4Config(dequantize=True), "use_kernels": False}
    whole = AutoModelForCausalLM.from_pretrained(mxfp4, dtype=torch.float32, **options)
    shutil.copytree(mxfp4, tmp_path / "whole")
    whole.float().save_pretrained(tmp_path / "whole", save_original_format=False)
    plain.train(tmp_path / "whole", data, tmp_path / "same", *plain.FOUR_STEPS, "train.lora.rank=2")
    for ours, theirs in zip(
        *map(plain.metrics, [tmp_path / "run", tmp_path / "same"]), strict=True
    ):
        assert ours == pytest.approx(theirs, rel=1e-5)


def test_a_quantisations_kernels_are_fetched_only_on_request(mxfp4, fetched):
    with pytest.raises(Exception, match="gpt-oss-triton-kernels"):
        logprob(mxfp4, hub_kernels=True)
    assert fetched == ["kernels-community/gpt-oss-triton-kernels"]
    with pytest.raises(ConfigError, match=r"model\.hub_kernels=true"):
        logprob(with_config(mxfp4, quantization_config={"quant_method": "nvfp4"}))
