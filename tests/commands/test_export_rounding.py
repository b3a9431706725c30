"""An export in 16 bits says how much of the training's effect is left, and most must be."""

import json

import pytest
import torch

from tests.cli import seqtool, write_jsonl
from tests.training import plain

LORA = ["objective=dpo", "train.lora.rank=2"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its weights are bf16 numbers, as most published models' are."""
    folder = plain.save_model(tmp_path_factory.mktemp("base"))
    plain.load(folder).bfloat16().save_pretrained(folder)
    return folder


def trained(base, folder, *more):
    pairs = write_jsonl(folder / "pairs.jsonl", plain.pairs())
    plain.train(base, pairs, folder / "run", "train.steps=6", "train.batch_size=7", *more)
    return folder / "run"


def export(model, folder, *more, code=0):
    outcome = seqtool("export", f"model={model}", f"output.dir={folder}", *more)
    assert outcome.code == code, outcome.stderr
    return " ".join((outcome.stdout + outcome.stderr).split())


def share(folder):
    return json.loads((folder / "export.json").read_text())["effect_left"]


@torch.no_grad()
def margin(model, base):
    """DPO's margin on the training pairs, by plain transformers in fp32."""
    total = 0
    for pair in plain.pairs():
        for side, sign in [("chosen", 1), ("rejected", -1)]:
            after, before = (plain.side_log_probs(m, pair, side).sum() for m in (model, base))
            total += sign * float(after - before)
    return total


def test_a_merge_that_rounds_most_of_the_adapter_away_is_refused(base, tmp_path):
    adapter = trained(base, tmp_path, *LORA, "train.lr=1e-5") / "model"
    said = export(adapter, tmp_path / "bf16", "export.merge=true", "export.dtype=bf16", code=2)
    assert "of the adapter's effect" in said and "Use export.dtype=fp32" in said
    assert not (tmp_path / "bf16").exists()

    export(adapter, tmp_path / "fp32", "export.merge=true")
    start, exact = plain.load(base).float(), plain.load(tmp_path / "fp32")
    whole = margin(exact, start)
    assert share(tmp_path / "fp32") is None
    assert abs(margin(exact.bfloat16().float(), start)) < 0.2 * whole

    assert "effect" in export(tmp_path / "fp32", tmp_path / "bf16", "export.dtype=bf16", code=2)

    export(adapter, tmp_path / "alone", "export.dtype=bf16")
    assert share(tmp_path / "alone") > 0.98


def test_the_share_that_is_stated_is_the_share_of_the_margin(base, tmp_path):
    adapter = trained(base, tmp_path, *LORA, "train.lr=4e-4") / "model"
    said = export(adapter, tmp_path / "bf16", "export.merge=true", "export.dtype=bf16")
    export(adapter, tmp_path / "fp32", "export.merge=true")
    start = plain.load(base).float()
    left, whole = (margin(plain.load(tmp_path / name).float(), start) for name in ("bf16", "fp32"))
    assert 0.5 < share(tmp_path / "bf16") < 0.95
    assert share(tmp_path / "bf16") == pytest.approx(left / whole, abs=0.15)
    assert f"leaves {share(tmp_path / 'bf16'):.0%} of the adapter's effect" in said


@pytest.mark.parametrize("place", ["model", "checkpoints/step-000006"])
def test_a_whole_model_is_held_to_the_model_that_its_run_began_with(place, base, tmp_path):
    model = trained(base, tmp_path, "train.lr=2e-6") / place
    said = export(model, tmp_path / "bf16", "export.dtype=bf16", code=2)
    assert "of the training's effect" in said


def test_a_small_change_to_fp32_weights_is_no_alarm(tmp_path):
    """Such weights lie anywhere between two bf16 numbers, so on average a change is kept."""
    start = plain.save_model(tmp_path / "start")
    adapter = trained(start, tmp_path, *LORA, "train.lr=1e-4") / "model"
    export(adapter, tmp_path / "bf16", "export.merge=true", "export.dtype=bf16")
    assert share(tmp_path / "bf16") > 0.7
