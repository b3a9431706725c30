"""A finished run gives another table from its stored scores, with a fresh run's bytes."""

import errno
import os
import shutil
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

from seqtool.engine.engine import Engine
from seqtool.runs.outputs import REWRITTEN
from tests import field
from tests.cli import ROOT, read_jsonl, seqtool, write_jsonl

RECORDS = [
    {"text": "A café opened. " * 9, "id": 7, "loss": "mine", "label": "news", "group": "x"},
    {"prompt": "The rain", "chosen": " came.", "rejected": " lay still", "id": "b"},
    {"prompt": "The", "completions": [" lamp", " keeper"], "label": 1},
    {"text": 5, "label": 2},
    {"text": "=1+1", "meta": {"year": 1987}, "targets_hash": "mine"},
    {"prompt_ids": [5, 6], "completion_ids": [7, 8], "action_log_probs": [-1.0, -2.0]},
]
KEEP = "output.keep=[loss,label,meta,text,group,targets_hash]"
UNLOADED = "the model is not loaded"


@pytest.fixture
def loads(monkeypatch):
    """A list that gains an entry for each model that is loaded."""
    calls = []
    load = Engine.load

    def counting(*arguments):
        calls.append(arguments)
        return load(*arguments)

    monkeypatch.setattr(Engine, "load", counting)
    return calls


@pytest.fixture
def score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("a.jsonl"), RECORDS)
    write_jsonl(Path("b.jsonl"), RECORDS[:2])

    def run(*settings, out="out", code=0):
        data = "data.sets.a=a.jsonl", "data.sets.b=b.jsonl", "data.on_error=skip"
        model = f"model={field.models() / 'base'}", "protocol.window=16"
        outcome = seqtool("score-logprobs", *data, *model, f"output.dir={out}", *settings)
        assert outcome.code == code, outcome.stderr
        return outcome

    return run


def contents(folder, pattern="[!.]*"):
    return {file.name: file.read_bytes() for file in Path(folder).glob(pattern)}


def assert_as_fresh(score, loads, *settings):
    loads.clear()
    assert UNLOADED in score(*settings).stderr
    assert UNLOADED not in score(*settings).stderr and not loads
    score(*settings, "output.overwrite=true", out="fresh")
    assert loads and contents("fresh", "scores.*").items() <= contents("out").items()


def test_records_tokens_and_kept_columns_follow_each_other(score, loads):
    scored = ["score.top_k=2", "score.entropy=true", "score.offsets=true", "data.group_by=label"]
    scored += [f"reference={field.models() / 'base'}", "reference.precision=bf16"]
    score(*scored)
    assert_as_fresh(score, loads, *scored, "output.table=csv", KEEP)
    assert_as_fresh(score, loads, *scored, "output.unit=token", "output.keep=[meta]")
    assert_as_fresh(score, loads, *scored, "output.table=parquet", "output.unit=token")
    assert not list(Path("out").glob("*.old"))
    assert seqtool("compare", "out", "fresh").code == 0


def test_words_are_stored_and_outlast_another_unit(score, loads):
    score("output.unit=word")
    assert UNLOADED in score("output.unit=record").stderr
    assert_as_fresh(score, loads, "output.unit=word", KEEP)


def test_joined_words_are_stored_too(score, loads):
    words = ["A", "café", "", "opened again.", "The", "rain"]
    rows = [{"item": n // 4, "word": word, "time": n} for n, word in enumerate(words)]
    write_jsonl(Path("a.jsonl"), rows)
    write_jsonl(Path("b.jsonl"), rows[:2])
    score("data.join_by=item")
    assert_as_fresh(score, loads, "data.join_by=item", "output.table=parquet")


def test_records_need_no_tokens(score, loads):
    scored = "output.omit_tokens=true", "score.entropy=true"
    score(*scored, "output.unit=token")
    tokens = Path("out/scores.csv").read_bytes()
    assert_as_fresh(score, loads, *scored, "output.table=csv", KEEP)
    assert Path("out/scores.csv.old").read_bytes() == tokens  # Nothing could give it again.
    before = contents("out")
    assert "output.omit_tokens=true left" in score(*scored, "output.unit=token", code=2).stderr
    assert contents("out") == before


def test_nothing_is_lost(score, loads):
    score()
    table = Path("out/scores.csv")
    table.write_text("mine")
    before = contents("out")
    assert "in the way" in score("output.table=csv", KEEP, code=2).stderr
    assert "each word ends" in score("output.unit=word", "output.table=parquet", code=2).stderr
    assert "score.top_k" in score("output.table=parquet", "score.top_k=1", code=2).stderr
    assert contents("out") == before

    table.unlink()
    score("output.table=csv")
    written = table.read_bytes()
    table.write_text("edited")
    score("output.unit=token")
    assert Path("out/scores.csv.old").read_text() == "edited"
    score("output.table=csv")
    table.unlink()
    score("output.table=csv")
    before = contents("out")
    assert "had finished" in score().stderr and contents("out") == before
    assert table.read_bytes() == written and len(loads) == 1

    lines = Path("out/scores.jsonl")
    lines.write_text(lines.read_text().replace('"logprob":-', '"logprob":-1', 1))
    score("output.table=csv", "output.unit=record")
    assert table.read_bytes() == written and len(loads) == 2


def test_a_users_hidden_folder_stays(score):
    Path("out/.rewritten").mkdir(parents=True)
    Path("out/.rewritten/scores.csv").write_text("mine")
    score()
    assert UNLOADED in score("output.table=csv").stderr
    assert contents("out/.rewritten") == {"scores.csv": b"mine"}


@pytest.mark.parametrize("table", [[], ["output.unit=token"]])
def test_adding_a_reference_scores_again_and_keeps_the_words(score, loads, table):
    score("output.unit=word")
    before = contents("out", "scores.*")
    other = *table, "output.as_reference=true"
    assert UNLOADED not in score(*other).stderr and len(loads) == 2
    assert Path("out/scores.jsonl").read_bytes() == before["scores.jsonl"]
    assert "had finished" in score(*other).stderr
    if table:
        score(*other, out="fresh")
        tables = pd.read_csv("out/scores.csv"), pd.read_csv("fresh/scores.csv")
        pd.testing.assert_frame_equal(*tables, atol=1e-4)
    assert UNLOADED in score("output.unit=word", "output.as_reference=true").stderr
    assert contents("out", "scores.*").items() >= before.items()


def test_another_run_that_overwrites_a_word_run_has_no_words(score):
    score("output.unit=word")
    score("output.overwrite=true", "data.append_eos=true")
    assert "word_scores" not in Path("out/scores.jsonl").read_text()


def test_a_rewrite_that_stops_anywhere_costs_no_scores(score, loads, monkeypatch):
    score("output.table=csv")
    before = contents("out")
    other = "output.unit=token", KEEP
    replace = os.replace
    killed = []

    def copy_as_a_kill_leaves_it(source, target):
        if Path(target).name in before:
            killed.append(shutil.copytree("out", f"killed-{len(killed)}"))
        replace(source, target)

    def fill_the_disk(source, target):
        if Path(target).name == "run.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fill_the_disk)
        assert "No space" in score(*other, code=1).stderr
        assert contents("out") == before and not Path("out", REWRITTEN).exists()
        patch.setattr(os, "replace", copy_as_a_kill_leaves_it)
        score(*other)

    assert len(killed) >= 3
    for folder in killed:
        score(*other, out=folder)
        assert contents(folder, "scores.*") == contents("out", "scores.*")
    assert len(loads) == 1


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_a_released_run_gives_a_table_of_its_own_scores(release, tmp_path, monkeypatch, loads):
    stored = ROOT / "tests/released" / release
    monkeypatch.chdir(tmp_path)
    for name in ("model", "deep", "finished/score"):
        shutil.copytree(stored / name, name)
    shutil.copy(stored / "mixed.jsonl", ".")
    command = ["score-logprobs", "model=model", "reference=deep", "+data=mixed.jsonl", "device=cpu"]
    command += ["score.top_k=2", "score.entropy=true", "score.offsets=true", "output.table=parquet"]
    refusal = seqtool(*command, "output.dir=finished/score", "output.unit=token")
    assert refusal.code == 2 and "which tokens were greedy" in refusal.stderr
    command.append("output.keep=[text]")
    outcome = seqtool(*command, "output.dir=finished/score")
    assert outcome.code == 0 and not loads, outcome.stderr
    assert seqtool(*command, "output.dir=fresh").code == 0

    ours, fresh = (pq.read_table(f"{run}/scores.parquet") for run in ("finished/score", "fresh"))
    assert ours.schema == fresh.schema
    for row, fresh_row in zip(ours.to_pylist(), fresh.to_pylist(), strict=True):
        for name, cell in row.items():
            wanted = fresh_row[name]
            if isinstance(wanted, float):
                wanted = pytest.approx(wanted, rel=1e-4, abs=1e-4)
            assert cell == wanted, name
    old_lines = read_jsonl(stored / "finished/score/scores.jsonl")
    assert ours["logprob"][0].as_py() == old_lines[0]["logprob"]
    assert read_jsonl("finished/score/scores.jsonl")[0].items() > old_lines[0].items()
    # The first release stored no checksums, so nothing shows that its lines are unedited.
    assert Path("finished/score/scores.jsonl.old").exists() == (release == "v1")
