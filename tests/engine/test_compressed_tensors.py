"""A model in compressed-tensors' W4A16 format scores and trains as its rounded weights do."""

import json
import shutil

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from transformers import AutoModelForCausalLM

from tests import field
from tests.cli import read_jsonl, seqtool
from tests.scale.launch import all_succeed, succeeds

DATA = f"+data={field.DOCS}"
LORA = ["train.lora.rank=2", "train.steps=2", "train.lr=0.01", DATA]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with the model `packed`, and with `rounded`, which has its values in fp32."""
    home = tmp_path_factory.mktemp("compressed")
    model = AutoModelForCausalLM.from_pretrained(field.models() / "base")
    scales = {}
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            groups = layer.weight.data.unflatten(1, (-1, 16))  # [rows, groups, 16]
            scale = groups.abs().amax(-1, keepdim=True) / 7
            layer.weight.data = ((groups / scale).round() * scale).flatten(1)
            scales[name] = scale[..., 0]
    model.save_pretrained(shutil.copytree(field.models() / "base", home / "rounded"))

    weights = {"num_bits": 4, "strategy": "group", "group_size": 16, "symmetric": True}
    scheme = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=scheme, ignore=["lm_head"]))
    for name, scale in scales.items():
        model.get_submodule(name).weight_scale.data = scale
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    assert model.model.layers[0].mlp.up_proj.weight_packed.dtype == torch.int32
    model.save_pretrained(shutil.copytree(field.models() / "base", home / "packed"))
    compressor.update_config(home / "packed")
    return home


def succeed(*arguments):
    outcome = seqtool(*arguments)
    assert outcome.code == 0, outcome.stderr
    return outcome


def stored_loss(folder):
    return json.loads((folder / "results.json").read_text())["overall"]["loss"]


def loss(model, folder):
    succeed("eval-ppl", f"model={model}", DATA, f"output.dir={folder}")
    return stored_loss(folder)


def step_losses(folder):
    return [line["loss"] for line in read_jsonl(folder / "metrics.jsonl")]


def test_it_scores_on_one_rank_and_on_two(home, tmp_path):
    expected = pytest.approx(loss(home / "rounded", tmp_path / "rounded"), abs=1e-5)
    assert loss(home / "packed", tmp_path / "one") == expected
    command = ["eval-ppl", f"model={home / 'packed'}", DATA]
    whole = [*command, f"output.dir={tmp_path / 'whole'}"]
    all_succeed(2, [whole, [*command, "parallel=fsdp", f"output.dir={tmp_path / 'sharded'}"]])
    assert stored_loss(tmp_path / "whole") == expected
    assert stored_loss(tmp_path / "sharded") == expected


def test_lora_trains_on_it(home, tmp_path):
    for name in ("rounded", "packed"):
        succeed("train", f"model={home / name}", *LORA, f"output.dir={tmp_path / name}")
    sharded = ["parallel=fsdp", f"output.dir={tmp_path / 'two'}"]
    succeeds(2, "train", f"model={home / 'packed'}", *LORA, *sharded)
    expected = step_losses(tmp_path / "rounded")
    assert expected[1] < expected[0]
    trained = pytest.approx(loss(tmp_path / "rounded/model", tmp_path / "a"), abs=1e-4)
    for name in ("packed", "two"):
        assert step_losses(tmp_path / name) == pytest.approx(expected, abs=1e-4)
        assert loss(tmp_path / name / "model", tmp_path / f"{name}-scores") == trained


def test_what_cannot_learn_is_refused(home, tmp_path):
    whole = seqtool("train", f"model={home / 'packed'}", DATA, f"output.dir={tmp_path / 'a'}")
    assert whole.code == 2 and "train.lora.rank" in whole.stderr

    file = shutil.copytree(home / "packed", tmp_path / "w4a8") / "config.json"
    config = json.loads(file.read_text())
    rounding = {"num_bits": 8, "strategy": "token", "dynamic": True}
    config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = rounding
    file.write_text(json.dumps(config))
    outcome = seqtool("train", f"model={file.parent}", *LORA, f"output.dir={tmp_path / 'b'}")
    assert outcome.code == 2 and "quantises its activations" in outcome.stderr
