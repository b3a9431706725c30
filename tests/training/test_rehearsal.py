"""collate-check audits and shows the very micro-batches that train runs."""

import json
import re

import pytest

from seqtool.audit import auditor
from seqtool.engine.engine import Engine
from tests.cli import write_jsonl
from tests.training import plain


def contents(batch):
    return batch.input_ids.tolist(), batch.sources.tolist(), batch.target_ids.tolist()


@pytest.fixture
def batches(monkeypatch):
    """Those that collate-check builds, and those that train differentiates."""
    checked, trained, build, usual = [], [], auditor.build_batch, Engine.loss_inputs

    def building(*given):
        checked.append(contents(batch := build(*given)))
        return batch

    monkeypatch.setattr(auditor, "build_batch", building)
    monkeypatch.setattr(
        Engine, "loss_inputs", lambda e, b, *a: trained.append(contents(b)) or usual(e, b, *a)
    )
    return checked, trained


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["objective=dpo", "train.batch_size=5"],
        ["objective=dpo", "collator=preference", "collator.max_tokens=90", "seed=3"],
        ["collator=serving", "train.shuffle=false", "data.max_length=12", "data.truncate=left"],
        ["objective=dpo", "train.batch_size=60"],  # one step, of several default budgets
    ],
)
def test_the_batches_are_trains(llama, tmp_path, batches, settings):
    rows = plain.pairs(60)
    one, two = write_jsonl(tmp_path / "a.jsonl", rows[:50]), tmp_path / "b.jsonl"
    write_jsonl(two, [*rows[50:], {"unknown": 1}])
    more = [f"data.sets.a={one}", f"data.sets.b={two}", "data.on_error=skip", *settings]
    outcome = plain.command("collate_check", llama, one, tmp_path / "check", *more, code=1)
    plain.train(llama, one, tmp_path / "run", *more)
    checked, trained = batches
    assert len(trained) > 1 and checked[-len(trained) :] == trained
    stats = json.loads((tmp_path / "check" / "check.json").read_text())["stats"]
    assert stats["batches"] == len(trained)
    learnt = sum(line["tokens"] for line in plain.metrics(tmp_path / "run"))
    assert stats["target_tokens"] - stats["unused_target_tokens"] == learnt
    assert re.search(r"Step 1, micro-batch 1 of \d", outcome.stdout)
    # SFT leaves the rejected sides out, and the check says so.
    sft = "objective=dpo" not in settings
    assert ("Not trained on" in outcome.stdout) == (stats["unused_sequences"] >= 60) == sft
    assert (len(checked) > len(trained)) == sft


def test_a_record_that_the_objective_refuses_is_a_finding(llama, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [*plain.pairs(2), {"text": "w4 w5"}])
    outcome = plain.command("collate_check", llama, data, tmp_path, "objective=dpo", code=1)
    assert "objective=dpo takes pairs" in outcome.stdout


def test_a_data_sets_figures_hold_none_of_anothers_tokens(llama, pairs, tmp_path):
    small = write_jsonl(tmp_path / "small.jsonl", [{"input_ids": [5, 6, 7, 2]}])
    sets = [f"data.sets.pairs={pairs}", f"data.sets.small={small}"]
    plain.command("collate_check", llama, pairs, tmp_path, *sets)
    result = json.loads((tmp_path / "check.json").read_text())
    own = result["datasets"]["small"]
    assert own["prefix_sharing"]["tokens"] == own["padding_waste"]["padded"] == 0
    assert own["batches"] == result["stats"]["batches"] == 1
    assert result["stats"]["prefix_sharing"]["tokens"] > 0
