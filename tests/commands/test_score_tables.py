"""score-logprobs' tables, and what it leaves out of scores.jsonl on request."""

import csv
import json
import math
import shutil

import pyarrow.parquet as pq
import pytest

from tests import models
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.data.tools import llama_style

RECORDS = [
    {"text": "A café opened.", "id": 7, "loss": "mine", "label": "news"},
    {"prompt": "The rain", "chosen": " came.", "rejected": " lay still", "id": "b"},
    {"prompt": "The", "completions": [" lamp", " keeper"], "label": 1},
    {"text": 5},
    {"text": "=1+1", "meta": {"year": 1987}},
]
KEEP = "output.keep=[loss,label,meta,text]"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    models.tiny("llama", vocab_size=len(llama_style())).save_pretrained(folder)
    llama_style().save_pretrained(folder)
    return folder


@pytest.fixture
def score(tmp_path, model):
    def run(*settings, records=RECORDS, out="out", code=0):
        data = write_jsonl(tmp_path / "rows.jsonl", records)
        given = f"+data={data}", f"model={model}", "data.on_error=skip"
        outcome = seqtool("score-logprobs", *given, f"output.dir={tmp_path / out}", *settings)
        assert outcome.code == code, outcome.stderr
        return outcome

    return run


def scores_of(folder):
    """(index, part, score) for each score of scores.jsonl."""
    for line in read_jsonl(folder / "scores.jsonl"):
        if "chosen" in line:
            yield from ((line["index"], side, line[side]) for side in ("chosen", "rejected"))
        elif "completions" in line:
            yield from ((line["index"], str(n), own) for n, own in enumerate(line["completions"]))
        elif "error" not in line:
            yield line["index"], None, line


def test_a_records_row_has_its_figures_and_kept_columns(tmp_path, score, model):
    settings = KEEP, "score.entropy=true", f"reference={model}", "reference.precision=bf16"
    assert "scores.parquet" in score("output.table=parquet", *settings).stdout
    rows = pq.read_table(tmp_path / "out/scores.parquet").to_pylist()
    skipped = rows.pop(5)
    assert skipped["index"] == 3 and "text" in skipped["error"] and skipped["logprob"] is None
    texts = ["A café opened.", " came.", " lay still", " lamp", " keeper", "=1+1"]
    for row, (index, part, own), text in zip(rows, scores_of(tmp_path / "out"), texts, strict=True):
        assert (row["index"], row["part"]) == (index, part)
        for key in ("logprob", "num_tokens", "greedy", "reference_logprob", "top1_agreement"):
            assert row[key] == own[key]
        loss = -own["logprob"] / own["num_tokens"]
        assert (row["loss"], row["perplexity"]) == pytest.approx((loss, math.exp(loss)))
        bits = -own["logprob"] / math.log(2)
        assert row["bits_per_byte"] == pytest.approx(bits / len(text.encode()))
        for key, listed in (("kl", "token_kl"), ("mean_entropy", "token_entropy")):
            assert row[key] == pytest.approx(sum(own[listed]) / own["num_tokens"])
    assert [row["id"] for row in rows[:4]] == ["7", "b", "b", None]
    assert [row["is_label"] for row in rows[2:5]] == [None, False, True]
    assert (rows[0]["input_loss"], rows[0]["label"]) == ("mine", "news")
    assert (json.loads(rows[-1]["meta"]), rows[-1]["text"]) == ({"year": 1987}, "=1+1")


def test_a_tokens_row_equals_its_entries_in_the_lines(tmp_path, score):
    settings = "score.top_k=2", "score.entropy=true", "score.offsets=true"
    score("output.unit=token", KEEP, *settings)
    with open(tmp_path / "out/scores.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for index, part, own in scores_of(tmp_path / "out"):
        mine = [row for row in rows if (row["index"], row["part"]) == (str(index), part or "")]
        assert [int(row["position"]) for row in mine] == list(range(own["num_tokens"]))
        for key, expected in {
            "token_id": own["token_ids"],
            "logprob": own["token_logprobs"],
            "entropy": own["token_entropy"],
            "top_2_id": [ids[1] for ids in own["top_ids"]],
            "top_1_logprob": [values[0] for values in own["top_logprobs"]],
            "end": [end for _, end in own["offsets"]],
        }.items():
            assert [float(row[key]) for row in mine] == expected
        assert [row["token"].removeprefix("'") for row in mine] == own["tokens"]
    assert {row["index"] for row in rows} == {"0", "1", "2", "4"}
    assert rows[-1]["text"] == "'=1+1"


def test_lines_without_their_tokens_still_compare(tmp_path, score):
    score("score.offsets=true", out="whole")
    score("output.omit_tokens=true", "output.table=csv", "score.top_k=2", out="short")
    both = zip(scores_of(tmp_path / "whole"), scores_of(tmp_path / "short"), strict=True)
    for (*_, whole), (*_, short) in both:
        assert not any(isinstance(value, list) for value in short.values())
        assert (short["logprob"], short["tokens_hash"]) == (whole["logprob"], whole["tokens_hash"])
    (tmp_path / "short/scores.csv").write_text("as a spreadsheet saved it")
    outcome = seqtool("compare", tmp_path / "whole", tmp_path / "short", "--json")
    assert outcome.code == 0, outcome.stderr
    assert '"loss_difference": 0' in outcome.stdout


def test_a_table_is_guarded_and_goes_with_its_run(tmp_path, score):
    out = tmp_path / "out"
    out.mkdir()
    (out / "scores.csv").write_text("mine")
    assert "scores.csv is in the way" in score("output.table=csv", code=2).stderr
    score("output.table=parquet")
    assert "output.unit" in score("output.table=parquet", "output.unit=word", code=2).stderr
    assert "had finished" in score("output.table=parquet").stderr
    score("output.overwrite=true")
    assert not (out / "scores.parquet").exists() and (out / "scores.csv").read_text() == "mine"

    # A run of an earlier release has no such setting, and is not rewritten by one.
    record = json.loads((out / "run.json").read_text())
    record["provenance"]["checksum"] = None
    for key in ("output.table", "output.omit_tokens"):
        del record["provenance"]["settings"][key]
    (out / "run.json").write_text(json.dumps(record, indent=2))
    assert "output.omit_tokens" in score("output.omit_tokens=true", code=2).stderr
    assert "had finished" in score().stderr


def test_a_stopped_run_may_add_a_table_but_not_over_a_users_file(tmp_path, score):
    score("data.on_error=error", code=2)
    (tmp_path / "out/scores.csv").write_text("mine")
    assert "scores.csv is in the way" in score("output.table=csv", code=2).stderr
    score("output.table=parquet")
    assert pq.read_table(tmp_path / "out/scores.parquet").num_rows == 7


def test_a_long_cell_is_not_repeated_and_no_kept_column_hides_another(tmp_path, score):
    record = {"text": "The rain came. " * 80, "token": "a", "input_token": "b"}
    keep = "output.keep=[text,token,input_token]"
    said = score("output.table=parquet", "output.unit=token", keep, records=[record]).stderr
    table = pq.read_table(tmp_path / "out/scores.parquet").to_pydict()
    assert table["text"][0] == record["text"] and set(table["text"][1:]) == {None}
    assert table["position"] == list(range(len(table["text"]))) and "first row" in said
    assert (set(table["input_input_token"]), set(table["input_token"])) == ({"a"}, {"b"})


def test_a_folder_of_data_leaves_out_the_table_in_it(tmp_path, score, model):
    score("output.table=csv", records=RECORDS[:1])
    shutil.copy(tmp_path / "rows.jsonl", tmp_path / "out")
    settings = f"+data={tmp_path / 'out'}", f"model={model}", f"output.dir={tmp_path / 'again'}"
    outcome = seqtool("score-logprobs", *settings)
    assert outcome.code == 0, outcome.stderr
    assert len(read_jsonl(tmp_path / "again/scores.jsonl")) == 1
