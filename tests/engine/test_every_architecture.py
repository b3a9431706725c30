"""Whole commands on a few unusual architectures. `make parity` runs all of them."""

import json

import pytest

from scripts.parity.architectures import REFUSED, RUNS, try_architecture
from scripts.parity.tiny_models import save_tiny_model, tiny_model
from seqtool.engine.model_info import ModelInfo
from tests import field
from tests.cli import seqtool, write_jsonl


def test_gemma4_whose_head_size_varies_by_layer(tmp_path):
    model = field.models() / "gemma4"
    outcome = seqtool("eval-ppl", f"+data={field.DOCS}", f"model={model}", f"output.dir={tmp_path}")
    assert outcome.code == 0, outcome.stderr
    loss = json.loads((tmp_path / "results.json").read_text())["overall"]["loss"]
    assert loss == pytest.approx(6.2782, abs=1e-4)


@pytest.mark.parametrize(
    "name", ["gemma4_text", "nemotron_h", "falcon_h1", "llama4_text", "laguna"]
)
def test_scoring_and_a_default_lora_step_equal_the_plain_forward(name, tmp_path):
    outcome = try_architecture(name, tmp_path)
    assert outcome.kind == RUNS, outcome.detail


def test_a_gpus_budget_needs_no_hidden_size_in_the_config():
    assert ModelInfo(tiny_model("blt")).width == 32


def test_an_adapter_that_peft_could_not_load_again_is_refused_before_training(tmp_path):
    save_tiny_model("laguna", tmp_path / "base")
    data = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": [3, 4, 5]}])
    given = [f"+data={data}", f"model={tmp_path / 'base'}", f"output.dir={tmp_path / 'run'}"]
    outcome = seqtool("train", *given, "train.lora.rank=2", "train.lora.modules=[q_proj,up_proj]")
    assert outcome.code == 2
    assert "shared_experts.up_proj, which cannot take an adapter" in outcome.stderr


def test_reformer_scores_rows_longer_than_its_chunks_and_is_refused_training(tmp_path):
    outcome = try_architecture("reformer", tmp_path)
    assert outcome.kind == REFUSED and outcome.detail.startswith("train: model is a Reformer")


def test_a_model_that_needs_more_than_token_ids_is_refused(tmp_path):
    outcome = try_architecture("gemma4_unified_assistant", tmp_path)
    assert outcome.kind == REFUSED and "fails on plain token ids" in outcome.detail
