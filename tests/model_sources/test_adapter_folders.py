"""Folders that leave open which weights are meant, and adapters that would not be as trained."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from seqtool import ConfigError, Scorer
from seqtool.models.resolve import identify_model
from tests import field, models
from tests.cli import read_jsonl, seqtool
from tests.engine.test_accounting import rewrite

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

BASE_LOSS, TUNED_LOSS = pytest.approx(6.3167, abs=1e-3), pytest.approx(3.9235, abs=1e-3)


@pytest.fixture(autouse=True)
def beside_the_models(tmp_path, monkeypatch):
    shutil.copytree(field.models(), tmp_path / "m")
    monkeypatch.chdir(tmp_path)


def evaluate(*settings):
    common = [f"+data={field.DOCS}", "output.dir=run", "output.overwrite=true"]
    return seqtool("eval-ppl", *common, *settings)


def overall(*settings):
    outcome = evaluate(*settings)
    assert outcome.code == 0, outcome.stderr
    with open("run/results.json") as file:
        return json.load(file)["overall"]


def refusal(*settings):
    outcome = evaluate(*settings)
    assert outcome.code == 2
    return " ".join(outcome.stderr.split())


def scorer_loss(path, **options):
    lines = list(Scorer.from_pretrained(path, **options).score(read_jsonl(field.DOCS)))
    return -sum(line["logprob"] for line in lines) / sum(line["num_tokens"] for line in lines)


def test_weights_with_an_adapter_beside_them_need_a_choice():
    folder = "m/merged-and-adapter"
    message = refusal(f"model={folder}")
    assert "model.adapter=none" in message and f"model.adapter={folder}" in message
    assert overall(f"model={folder}", "model.adapter=none")["loss"] == TUNED_LOSS
    twice = overall(f"model={folder}", f"model.adapter={folder}")["loss"]
    assert twice == pytest.approx(4.7782, abs=1e-3)
    assert models.fingerprint(folder, adapter="none") != models.fingerprint(folder, adapter=folder)


def test_weights_with_an_adapter_in_a_subfolder_need_a_choice():
    model, adapter = "model=m/adapter-in-subfolder", "m/adapter-in-subfolder/lora_adapter"
    message = refusal(model)
    assert "model.adapter=none" in message and f"model.adapter={adapter}" in message
    assert overall(model, "model.adapter=none")["loss"] == BASE_LOSS
    assert overall(model, f"model.adapter={adapter}")["loss"] == TUNED_LOSS


def test_a_reference_and_the_scorer_have_the_same_choice():
    folder = "m/merged-and-adapter"
    assert "reference.adapter=none" in refusal("model=m/base", f"reference={folder}")
    figures = overall("model=m/base", f"reference={folder}", "reference.adapter=none")
    assert figures["reference"]["loss"] == TUNED_LOSS
    with pytest.raises(ConfigError, match="adapter=none"):
        Scorer.from_pretrained(folder)
    assert scorer_loss(folder, adapter="none") == TUNED_LOSS


def test_weights_without_their_adapter_keep_their_place_in_training():
    folder = Path("m/merged-and-adapter").rename("m/checkpoint-500")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": 500}))
    assert identify_model(models.source(folder, adapter="none")).training.step == 500


@pytest.mark.parametrize("lora", [[], ["train.lora.rank=2"]])
def test_a_model_that_is_trained_without_the_adapter_stays_without_it(lora):
    model = ["model=m/merged-and-adapter", "model.adapter=none", f"+data={field.DOCS}"]
    outcome = seqtool("train", *model, *lora, "train.steps=1", "train.lr=1e-9", "output.dir=out")
    assert outcome.code == 0, outcome.stderr
    assert scorer_loss("out/model") == TUNED_LOSS


@pytest.mark.parametrize(
    ("subfolder", "is_open"),
    [
        ("checkpoint-500", False),
        ("global_step_20/actor", False),
        ("epoch_0", False),
        ("last-checkpoint", False),
        ("adapters/sql", True),
        ("final_checkpoint", True),
    ],
)
def test_a_trainers_numbered_checkpoints_raise_no_alarm(subfolder, is_open):
    shutil.copytree("m/adapter-in-subfolder/lora_adapter", f"m/base/{subfolder}")
    if is_open:
        with pytest.raises(ConfigError, match=f"model.adapter=m/base/{subfolder}"):
            models.source("m/base")
    else:
        assert scorer_loss("m/base") == BASE_LOSS


def test_none_is_refused_for_a_folder_that_has_only_an_adapter():
    assert "holds only an adapter" in refusal("model=m/lora-bias", "model.adapter=none")


def test_a_start_that_loading_cannot_repeat_is_refused_with_the_conversion():
    assert "path_initial_model_for_weight_conversion" in refusal("model=m/pissa-fast")


@pytest.mark.parametrize(
    "settings",
    [
        lambda: peft.LoraConfig(target_modules=["q_proj"]),
        lambda: peft.LoraConfig(target_modules=["q_proj"], use_dora=True),
        lambda: peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
        lambda: peft.IA3Config(task_type="CAUSAL_LM"),
        lambda: peft.VeraConfig(target_modules=["q_proj"], r=4),
        lambda: peft.RandLoraConfig(target_modules=["q_proj"], r=4),
    ],
    ids=["lora", "dora", "whole head", "ia3", "vera", "randlora"],
)
def test_an_adapter_that_changes_nothing_is_refused(settings):
    base = AutoModelForCausalLM.from_pretrained("m/base")
    peft.get_peft_model(base, settings()).save_pretrained("idle")
    with pytest.raises(ConfigError, match="changes nothing"):
        Scorer.from_pretrained("idle")


def test_an_adapter_that_changes_only_the_head_is_scored(tmp_path):
    base = AutoModelForCausalLM.from_pretrained("m/base")
    settings = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    peft.get_peft_model(base, settings).save_pretrained("head")

    def with_blank_head(weights):
        name = "base_model.model.lm_head.weight"
        return weights | {name: torch.zeros_like(weights[name])}

    rewrite(tmp_path / "head/adapter_model.safetensors", with_blank_head)
    assert scorer_loss("head") == pytest.approx(torch.tensor(400.0).log().item())
