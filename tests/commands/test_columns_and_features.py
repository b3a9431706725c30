"""`data.group_by` and `output.keep` in both scoring commands, and the care of draft features."""

import json
import shutil
import signal

import pytest
import torch

from seqtool.runs.journal import Journal
from tests.cli import read_jsonl, write_jsonl
from tests.training import plain

FEATURES = ["score.hidden_states=true", "score.layers=[0,1,2]"]
ROWS = [{"text": f"w4 w{5 + n} w9", "topic": "ab"[n % 2], "tokens": None, "n": n} for n in range(6)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return plain.save_model(tmp_path_factory.mktemp("model"), num_hidden_layers=3)


@pytest.fixture
def run(model, tmp_path):
    def command(name, records, *more, code=0):
        data = write_jsonl(tmp_path / "rows.jsonl", records)
        return plain.command(name, model, data, tmp_path / "out", *more, code=code)

    return command


def test_score_logprobs_summarises_each_group(run, tmp_path):
    outcome = run("score_logprobs", ROWS, "data.group_by=topic")
    lines = read_jsonl(tmp_path / "out/scores.jsonl")
    assert [line["group"] for line in lines] == [row["topic"] for row in ROWS]
    groups = json.loads((tmp_path / "out/run.json").read_text())["datasets"]["rows"]["groups"]
    for name, own in {"a": lines[::2], "b": lines[1::2]}.items():
        assert groups[name]["mean_logprob"] == pytest.approx(sum(x["logprob"] for x in own) / 3)
        assert f"{groups[name]['mean_token_logprob']:.4f}" in outcome.stdout
    assert (
        "Did you mean 'topic'" in run("score_logprobs", ROWS, "data.group_by=topi", code=2).stderr
    )


def test_eval_ppl_keeps_columns(run, tmp_path):
    rows = [row | {"nll": "mine"} for row in ROWS]
    outcome = run("eval_ppl", rows, "output.keep=[n,nll,topics]")
    lines = read_jsonl(tmp_path / "out/documents.jsonl")
    assert [(line["n"], line["input_nll"]) for line in lines] == [(n, "mine") for n in range(6)]
    assert all(line["nll"] > 0 for line in lines)
    assert "no record has 'topics'. Did you mean 'topic'" in outcome.stderr
    assert "output.keep: was" in run("eval_ppl", rows, "output.keep=[n]", code=2).stderr


def test_a_kept_column_takes_no_mapped_ones_place(run, tmp_path):
    row = {"prompt": "w4", "completions": [" w5", " w6"], "gold": 1, "label": "x", "id": 7, "u": 8}
    more = ["output.keep=[label,id]", "data.columns.label=gold", "data.columns.id=u"]
    run("score_logprobs", [row], *more)
    (line,) = read_jsonl(tmp_path / "out/scores.jsonl")
    assert (line["label"], line["input_label"], line["id"], line["input_id"]) == (1, "x", 8, 7)


def test_each_data_set_keeps_its_features(run, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", [{"input_ids": [7, 8]}])
    sets = [f"data.sets.one={tmp_path / 'rows.jsonl'}", f"data.sets.two.path={other}"]
    run("score_logprobs", [{"input_ids": [4, 5, 6]}], *sets, "data.sets.two.name=../b", *FEATURES)
    files = sorted((tmp_path / "out/features").glob("*/rows_0-2000/data_0.ckpt"))
    assert [torch.load(file)["input_ids"].tolist() for file in files] == [[7, 8], [4, 5, 6]]


def test_features_of_unknown_origin_are_replaced_only_on_request(run, tmp_path):
    foreign = tmp_path / "out/features/rows_0-2000/data_0.ckpt"
    foreign.parent.mkdir(parents=True)
    foreign.write_text("mine")
    assert "is in the way" in run("score_logprobs", ROWS, *FEATURES, code=2).stderr
    assert foreign.read_text() == "mine"
    run("score_logprobs", ROWS, *FEATURES, "output.overwrite=true")
    assert "input_ids" in torch.load(foreign)


def test_removed_features_are_written_again(run, tmp_path, monkeypatch):
    features, save = tmp_path / "out/features", Journal.save
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "save", lambda *a: save(*a) or signal.raise_signal(signal.SIGTERM))
        run("score_logprobs", ROWS, *FEATURES, "collator.max_tokens=1", code=143)
    shutil.rmtree(features)
    run("score_logprobs", ROWS, *FEATURES)
    files = list(features.glob("*/*"))
    assert len(files) == len(ROWS)
    assert "had finished" in run("score_logprobs", ROWS, *FEATURES).stderr
    files[0].unlink()
    assert "had finished" not in run("score_logprobs", ROWS, *FEATURES).stderr
    assert files[0].exists()


def test_features_that_cannot_be_written_get_a_message(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/features").write_text("a file")
    assert "features is in the way" in run("score_logprobs", ROWS, *FEATURES, code=2).stderr
    assert (tmp_path / "out/features").read_text() == "a file"
