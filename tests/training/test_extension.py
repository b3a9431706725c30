"""Runs that are made longer, and reruns that are another run."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from seqtool.config import ModelConfig
from seqtool.models.training_place import training_place
from tests.cli import seqtool
from tests.training import plain
from tests.training.plain import metrics, record, train


def test_a_run_that_starts_over_has_another_label_and_a_longer_one_has_not(llama, pairs, tmp_path):
    def labels(*more):
        train(llama, pairs, tmp_path, "train.save_every=1", *more)
        models = [tmp_path / "model", *(tmp_path / "checkpoints").iterdir()]
        return {training_place(ModelConfig(str(model))).run for model in models}

    first, longer = labels("train.steps=2"), labels("train.steps=3")
    again = labels("train.steps=3", "output.overwrite=true")
    assert first == longer != again and len(first) == len(again) == 1


def test_a_longer_run_keeps_the_users_files_beside_the_model(llama, pairs, tmp_path):
    train(llama, pairs, tmp_path, "train.steps=1")
    (notes := tmp_path / "model/eval/notes.txt").parent.mkdir()
    notes.write_text("mine")
    old = (weights := tmp_path / "model/model.safetensors").read_bytes()
    train(llama, pairs, tmp_path, "train.steps=3")
    assert notes.read_text() == "mine" and weights.read_bytes() != old


@pytest.mark.parametrize("steps", [2, 3])
def test_data_sets_in_another_order_are_another_run(llama, pairs, held, tmp_path, steps):
    def run(*more):
        return seqtool("train", f"model={llama}", f"output.dir={tmp_path}", *more)

    sets = [f"data.sets.b={pairs}", f"data.sets.a={held}"]
    assert run(*sets, "train.steps=2").code == 0
    refusal = run(*reversed(sets), f"train.steps={steps}")
    assert refusal.code == 2 and "the order of data.sets: was b, a, is now a, b" in refusal.stderr
    assert run(*sets, f"train.steps={steps}").code == 0


CONSTANT = ["train.lr=0.003", "train.schedule=constant", "train.batch_size=2"]


@pytest.mark.parametrize(
    ("settings", "short", "long"),
    [
        ("train.warmup_steps=4", "train.steps=3", "train.steps=6"),
        ("objective=dpo train.batch_size=1", "train.steps=3", "train.steps=6"),
        ("objective=dpo train.lora.rank=2", "train.epochs=1", "train.epochs=2"),
        ("", "train.epochs=1", "train.steps=6"),
    ],
)
def test_an_extended_run_is_the_long_one_bit_for_bit(
    dropping, pairs, tmp_path, settings, short, long
):
    more = [*CONSTANT, *settings.split()]
    train(dropping, pairs, tmp_path / "whole", *more, long)
    train(dropping, pairs, tmp_path / "extended", *more, short)
    stderr = train(dropping, pairs, tmp_path / "extended", *more, long).stderr
    assert "Resumed after step" in stderr and "is extended" in stderr and "decays" not in stderr
    plain.assert_same_run(tmp_path / "extended", tmp_path / "whole")
    assert "had finished" in train(dropping, pairs, tmp_path / "extended", *more, long).stderr


def test_a_decaying_schedule_is_explained(llama, pairs, tmp_path):
    train(llama, pairs, tmp_path, "train.lr=0.003", "train.steps=3")
    stderr = " ".join(
        train(llama, pairs, tmp_path, "train.lr=0.003", "train.steps=6").stderr.split()
    )
    assert "from 0.001 at step 3 to 0.0015 at the next" in stderr
    expected = [0.003, 0.002, 0.001, 0.0015, 0.001, 0.0005]
    assert [line["lr"] for line in metrics(tmp_path)] == pytest.approx(expected)


def test_what_is_no_extension_is_refused_and_loses_nothing(llama, pairs, tmp_path):
    train(llama, pairs, tmp_path, *CONSTANT, "train.steps=5")
    before = load_file(tmp_path / "model" / "model.safetensors")

    def refusal(*more):
        return train(llama, pairs, tmp_path, *CONSTANT, *more, code=2).stderr

    assert "train.steps: was 5, is now 4" in refusal("train.steps=4")
    assert "a run of 5 steps, and this one would have 4" in refusal("train.epochs=1")
    assert "seed: was 0" in refusal("train.steps=6", "seed=1")
    shutil.rmtree(tmp_path / "checkpoints")
    assert "has no checkpoint left" in refusal("train.steps=6")
    torch.testing.assert_close(load_file(tmp_path / "model" / "model.safetensors"), before)
    assert record(tmp_path)["result"]["steps"] == len(metrics(tmp_path)) == 5
