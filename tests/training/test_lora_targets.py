"""LoRA on the experts' stacked weights: it trains, and the saved adapter scores as peft's does."""

import json

import pytest
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import models, reference
from tests.cli import seqtool, write_jsonl

IDS = list(range(3, 40))
EXPERTS = {"num_experts_per_tok": 2, "head_dim": 8}
SETTINGS = {
    "gpt_oss": EXPERTS | {"num_local_experts": 4},
    "mamba": {},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
}


def train(folder, name, *settings):
    models.tiny(name, **SETTINGS[name]).save_pretrained(folder / "base")
    data = write_jsonl(folder / "ids.jsonl", [{"input_ids": IDS}])
    given = [f"+data={data}", f"model={folder / 'base'}", f"output.dir={folder / 'run'}"]
    return seqtool("train", *given, "train.lora.rank=2", "train.lr=0.02", *settings)


def loss_of(model, folder):
    given = [f"+data={folder / 'ids.jsonl'}", f"model={model}", f"output.dir={folder / 'eval'}"]
    outcome = seqtool("eval-ppl", *given)
    assert outcome.code == 0, outcome.stderr
    return json.loads((folder / "eval/results.json").read_text())["overall"]["loss"]


@pytest.mark.parametrize(
    ("name", "modules", "adapters_a_layer"),
    [
        ("mixtral", "[gate_up_proj]", 1),
        ("gpt_oss", "[q_proj,gate_up_proj,down_proj]", 3),
        ("qwen3_moe", "[gate_proj,up_proj,down_proj]", 2),  # the names before they were stacked
    ],
)
def test_the_experts_can_be_named(tmp_path, name, modules, adapters_a_layer):
    outcome = train(tmp_path, name, f"train.lora.modules={modules}")
    assert outcome.code == 0, outcome.stderr
    adapter = tmp_path / "run/model"
    stored = load_file(adapter / "adapter_model.safetensors")
    learnt = [key for key, weight in stored.items() if "lora_B" in key and weight.any()]
    assert len(learnt) == 2 * adapters_a_layer and any("experts" in key for key in learnt)

    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    before = -reference.log_probs(base, IDS).mean()
    after = -reference.log_probs(PeftModel.from_pretrained(base, adapter), IDS).mean()
    assert after < before - 0.01
    assert loss_of(adapter, tmp_path) == pytest.approx(after, abs=1e-5)


def test_an_adapter_on_the_experts_resumes_and_merges(tmp_path):
    settings = ["train.lora.modules=[gate_up_proj,down_proj]", "train.schedule=constant"]
    for name, steps in [("straight", 2), ("resumed", 1), ("resumed", 2)]:
        outcome = train(tmp_path / name, "gpt_oss", *settings, f"train.steps={steps}")
        assert outcome.code == 0, outcome.stderr
    adapter, merged = tmp_path / "resumed/run/model", tmp_path / "merged"
    outcome = seqtool("export", f"model={adapter}", "export.merge=true", f"output.dir={merged}")
    assert outcome.code == 0, outcome.stderr

    loss = -reference.log_probs(AutoModelForCausalLM.from_pretrained(merged), IDS).mean()
    straight = tmp_path / "straight"
    assert loss == pytest.approx(loss_of(straight / "run/model", straight), abs=1e-5)


def test_mambas_dt_proj_may_be_named_and_its_out_proj_may_not(tmp_path):
    outcome = train(tmp_path / "dt", "mamba", "train.lora.modules=[in_proj,dt_proj]")
    assert outcome.code == 0 and "The loss does not depend on" in outcome.stderr
    outcome = train(tmp_path / "out", "mamba", "train.lora.modules=[in_proj,out_proj]")
    assert outcome.code == 2 and "cannot take an adapter" in outcome.stderr


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.lora.modules=[gate_up_proj,q_prj]", "no layer named 'q_prj'"),
        ("train.lora.dropout=0.1", "train.lora.dropout cannot apply to the experts"),
    ],
)
def test_refusals(tmp_path, setting, message):
    outcome = train(tmp_path, "mixtral", setting)
    assert outcome.code == 2 and message in outcome.stderr
