"""Every CPU back end through whole commands, on whichever CPU runs the tests."""

import json

import pytest
import torch

import seqtool
from seqtool.engine import matmul
from seqtool.engine.head import odds
from tests import models
from tests.cli import write_jsonl
from tests.engine.test_prefixes import assert_plain, rows
from tests.training import plain

WIDE = {"hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 2048}
WIDE |= {"initializer_range": 0.05}


@pytest.fixture
def onednn(monkeypatch):
    monkeypatch.setenv(matmul.OVERRIDE, "onednn")


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_scores_under_a_carried_prefix(onednn, name):
    model, records = models.tiny(name, **WIDE), rows(700, 40, 50)
    scorer = seqtool.Scorer(model)
    with torch.profiler.profile() as profile:
        lines = list(scorer.score(records))
    assert "mkldnn::_linear_pointwise" in {event.key for event in profile.key_averages()}
    assert {"cpu_kernels", "carried_prefixes"} <= {*scorer._engine.paths_taken}
    assert_plain(model, records, lines, every=7)
    assert lines == list(scorer.score(records))


@pytest.mark.parametrize("module, name", [(matmul, "onednn_product"), (odds, "onednn_linear")])
def test_the_self_check_notices_a_wrong_kernel(onednn, monkeypatch, module, name):
    usual = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: usual(*given) * 1.001)
    model, records = models.tiny("llama", **WIDE), rows(700, 2)
    scorer = seqtool.Scorer(model)
    assert [*scorer._engine.switched_off] == ["cpu_kernels"]
    assert_plain(model, records, scorer.score(records))


def test_training_takes_the_same_steps_and_records_its_kernels(tmp_path, monkeypatch):
    model = plain.save_model(tmp_path / "model", **WIDE)
    data, losses = write_jsonl(tmp_path / "rows.jsonl", rows(600, 4, 50)), {}
    more = ["train.batch_size=2", "train.optimizer=sgd", "train.lr=0.1"]
    for choice, recorded in (("default", []), ("onednn", ["onednn"])):
        monkeypatch.setenv(matmul.OVERRIDE, choice)
        plain.command("train", model, data, tmp_path / choice, *more)
        provenance = json.loads((tmp_path / choice / "train.json").read_text())["provenance"]
        assert (provenance["cpu_kernels"], provenance["switched_off"]) == (recorded, {})
        losses[choice] = [line["loss"] for line in plain.metrics(tmp_path / choice)]
    assert losses["onednn"] == pytest.approx(losses["default"], abs=1e-5)
