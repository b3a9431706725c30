"""`seqtool select` picks what pandas picks from the table of records, and copies it unchanged."""

import json
import random
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtool.runs.outputs import image_folder
from seqtool.runs.record import RunRecord
from seqtool.scoring.tables import RECORD_FIGURES
from seqtool.select.rules import Ranking
from tests import field
from tests.cli import ROOT, command_line, read_jsonl, seqtool, write_jsonl

WORDS = ["the", "rain", "came", "lamp", "keeper", "café", "lay", "still"]


def score(folder, *settings):
    model = f"model={field.models() / 'base'}"
    outcome = seqtool("score-logprobs", model, f"output.dir={folder}", *settings)
    assert outcome.code == 0, outcome.stderr
    return folder


def select(run, *flags, code=0, output="picked.jsonl"):
    outcome = command_line("select", run, *flags, "--output", output)
    assert outcome.code == code, outcome.stderr
    return outcome


def odd_lines(seed, count):
    """Lines that JSON would write otherwise. Texts repeat, and some records cannot be scored."""
    rng = random.Random(seed)
    lines = []
    for number in range(count):
        text = json.dumps(" ".join(rng.choices(WORDS[:3], k=2) + WORDS[: rng.choice([0, 8])]))
        if number % 7 == 3:
            text = "5"
        quality = rng.choice(["1.50", "2", "3e0", "null"])
        lines.append(f'{{ "n":"{seed}-{number}",  "text": {text}, "loss": {quality} }}\n')
    lines[5] = '{"text": broken\n'
    return lines


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """A run on two sets, of which one has two files, with its table and its source's lines."""
    folder = tmp_path_factory.mktemp("corpus")
    (folder / "a").mkdir()
    files = {"a/1.jsonl": odd_lines(0, 30), "a/2.jsonl": odd_lines(1, 20)}
    files["b.jsonl"] = odd_lines(2, 25)
    lines = []
    for name, file_lines in files.items():
        (folder / name).write_text("".join(file_lines))
        lines += file_lines
    sets = f"data.sets.a={folder / 'a'}", f"data.sets.b={folder / 'b.jsonl'}", "data.on_error=skip"
    more = f"reference={field.models() / 'base'}", "reference.precision=bf16", "score.entropy=true"
    settings = *sets, *more, "output.keep=[loss]"
    score(folder / "whole", *settings, "output.table=parquet")
    score(folder / "short", *settings, "output.omit_tokens=true")
    return folder, pd.read_parquet(folder / "whole/scores.parquet"), lines


@pytest.mark.parametrize("run", ["whole", "short"])
def test_every_numeric_column_picks_what_pandas_picks(corpus, run):
    folder, table, lines = corpus
    columns = list(table.select_dtypes("number"))
    assert {"loss_difference", "min_k_loss", "bits_per_byte", "kl", "input_loss"} < set(columns)
    assert set(columns) <= {*RECORD_FIGURES, "index", "input_loss"}
    assert table["loss"].isna().sum() > 10 and table["loss"].dropna().duplicated().any()
    for column in columns[1:]:
        values = table[column].dropna()
        middle = values.sort_values().iloc[len(values) // 2]
        for flags, expected in [
            (["--lowest", "30%"], values.nsmallest(len(values) * 3 // 10)),
            (["--highest", "7"], values.nlargest(7)),
            (["--highest", "1000"], values),
            ([f"--below={middle}"], values[values < middle]),
            ([f"--above={middle}", "--below", "1e9"], values[values > middle]),
        ]:
            select(folder / run, "--by", column, *flags)
            wanted = "".join(lines[number] for number in sorted(expected.index))
            assert Path("picked.jsonl").read_text() == wanted, (column, flags)
            Path("picked.jsonl").unlink()


def test_the_new_columns_are_what_their_names_say(corpus):
    folder, table, _ = corpus
    for line, row in zip(
        read_jsonl(folder / "whole/scores.jsonl"), table.itertuples(), strict=True
    ):
        if "error" in line:
            continue
        losses = -np.array(line["token_logprobs"])
        hardest = np.sort(losses)[::-1][: max(1, int(len(losses) * 0.2))]
        assert row.min_k_loss == pytest.approx(hardest.mean())
        reference_loss = -np.mean(line["reference_token_logprobs"])
        assert row.loss_difference == pytest.approx(losses.mean() - reference_loss, abs=1e-9)


def test_it_says_the_cut_off_the_ties_and_what_had_no_value(corpus):
    folder, table, _ = corpus
    said = select(folder / "whole", "--by", "input_loss", "--lowest", "4").stdout
    ties = (table["input_loss"] == 1.5).sum() - 4
    assert "input_loss at most 1.5" in said and f"{ties} later records" in said
    assert f"no value: {table['input_loss'].isna().sum()} records" in said
    assert "Wrote picked.jsonl (4 of 75 records)" in said


@given(
    st.lists(st.sampled_from([np.nan, -1.0, 0.0, 0.5, 2.0, np.inf]), max_size=30),
    st.integers(1, 100),
    st.booleans(),
)
def test_a_ranking_is_a_stable_sort(values, percent, highest):
    ranked = (
        pd.Series(values, dtype=float).dropna().sort_values(ascending=not highest, kind="stable")
    )
    expected = ranked.head(len(ranked) * percent // 100)
    picked = Ranking(Fraction(percent, 100), highest).pick(np.array(values))
    assert np.flatnonzero(picked.mask).tolist() == sorted(expected.index)
    assert picked.cut_off == (expected.iloc[-1] if len(expected) else None)


def test_a_table_is_copied_as_the_clean_file_copies_it():
    Path("a.csv").write_text("text;stars\nthe café;3\nthe rain came;NA\nthe lamp;007\n")
    score("run", "+data=a.csv", "output.keep=[stars]")
    model = f"model={field.models() / 'base'}"
    seqtool("collate-check", model, "+data=a.csv", "check.write_clean=true", "output.dir=check")
    select("run", "--by", "stars", "--above", "0")
    first, _, last = Path("check/clean.jsonl").read_text().splitlines(keepends=True)
    assert Path("picked.jsonl").read_text() == first + last


def test_parquet_is_copied_with_the_columns_that_the_run_left_unread():
    rows = [{"text": f"the {word}", "notes": {"word": word}, "page": 1} for word in WORDS]
    pd.DataFrame(rows).to_parquet("a.parquet")
    select(score("run", "+data=a.parquet"), "--by", "index", "--highest", "25%")
    assert read_jsonl("picked.jsonl") == rows[-2:]


def test_an_oversized_cell_that_the_run_left_unread_is_no_change():
    rows = [{"text": "the rain", "html": "x" * size, "n": 1234567} for size in (1, 5000, 2)]
    pd.DataFrame(rows).to_parquet("a.parquet")
    score("run", "+data=a.parquet", "data.max_record_bytes=1000", "output.keep=[n]")
    refusal = select("run", "--by", "index", "--above", "0", code=2).stderr
    assert "row 1 cannot be copied" in refusal and "data.max_record_bytes" in refusal
    assert "n at most 1234567." in select("run", "--by", "n", "--lowest", "1").stdout
    assert read_jsonl("picked.jsonl") == rows[:1]


@pytest.mark.parametrize("writer", ["to_parquet", "to_csv"])
def test_it_reads_hub_data_and_limits_as_the_run_did(writer):
    rows = [{"text": f"the {word}", "word": word} for word in WORDS]
    Path("hub").mkdir()
    getattr(pd.DataFrame(rows), writer)(f"hub/test.{writer.removeprefix('to_')}", index=False)
    Path("a.txt").write_text("one\ntwo\nthree\nfour\n")
    hub = "data.sets.z={path:'hf:hub',split:test,limit:4}"
    score("run", hub, "data.sets.a={path:a.txt,split_on:line,limit:3}")
    assert "3 of 7 records" in select("run", "--by", "index", "--above", "1").stdout
    assert read_jsonl("picked.jsonl") == [*rows[2:4], {"text": "three"}]


def test_a_text_of_joined_words_is_copied_as_its_rows():
    rows = [{"item": n // 3, "word": word, "time": n} for n, word in enumerate(WORDS)]
    source = write_jsonl(Path("a.jsonl"), rows)
    score("run", "+data=a.jsonl", "data.join_by=item")
    select("run", "--by", "index", "--above", "0")
    assert read_jsonl("picked.jsonl") == rows[3:]
    write_jsonl(source, [*rows[:-1], rows[-1] | {"time": 0}])
    refusal = select("run", "--by", "loss", "--above", "0", output="b.jsonl", code=2)
    assert "has changed" in refusal.stderr


def test_a_pair_needs_its_side_unless_both_have_the_same_value():
    rng = random.Random(0)
    pairs = []
    for _ in range(8):
        prompt, chosen, rejected = (" " + " ".join(rng.choices(WORDS, k=3)) for _ in range(3))
        pairs.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    reference = f"reference={field.models() / 'base'}", "reference.precision=bf16"
    score("run", f"+data={write_jsonl(Path('a.jsonl'), pairs)}", "output.table=parquet", *reference)
    assert "--part chosen" in select("run", "--by", "loss", "--lowest", "3", code=2).stderr
    table = pd.read_parquet("run/scores.parquet").query("part == 'rejected'")
    for column, flags in (("loss", ["--part", "rejected"]), ("dpo_margin", [])):
        select("run", "--by", column, "--lowest", "3", *flags, output=f"{column}.jsonl")
        indices = sorted(table.nsmallest(3, column)["index"])
        assert read_jsonl(f"{column}.jsonl") == [pairs[index] for index in indices]


def test_nothing_is_written_from_other_data_or_over_a_file():
    Path("data").mkdir()
    records = [{"text": "the rain came", "n": "a"}, {"text": "the lamp", "n": "b"}]
    source = write_jsonl(Path("data/a.jsonl"), records)
    score("run", "+data=data", "output.keep=[n]")
    rule = "run", "--by", "loss", "--lowest", "100%"
    Path("mine.jsonl").write_text("mine")
    for output in ("mine.jsonl", source, "run/scores.jsonl"):
        before = Path(output).read_bytes()
        assert "exists" in select(*rule, output=output, code=2).stderr
        assert Path(output).read_bytes() == before
    assert "line 1: --by needs numbers" in select("run", "--by", "n", "--below", "1", code=2).stderr

    for changed in (records[::-1], records[:1], records * 2, [records[0], records[1] | {"n": 0}]):
        write_jsonl(source, changed)
        assert "data has changed" in select(*rule, code=2).stderr
        assert not list(Path().glob("*picked*"))
    write_jsonl(source, records)
    for output in ("data/b.jsonl", "data/new/b.jsonl"):
        assert "one of the files of data" in select(*rule, output=output, code=2).stderr
    for pattern in ("data/*.jsonl", "data/**"):
        assert "--output" in select(*rule, "--data", pattern, output="data/b.jsonl", code=2).stderr
    assert list(Path("data").iterdir()) == [source]
    select("run", "--by", "logprob", "--above", "-1e3", "--data", "data/a*", output="data/b.jsonl")
    assert read_jsonl("data/b.jsonl") == records

    Path("data").rename("moved")
    assert "--data" in select(*rule, code=2).stderr
    select(*rule, "--data", "moved/a.jsonl", output="found.jsonl")
    assert read_jsonl("found.jsonl") == records
    scores = Path("run/scores.jsonl")
    scores.write_text(scores.read_text().replace('"logprob":-', '"logprob":-1', 1))
    assert "checksum" in select(*rule, "--data", "moved/a.jsonl", code=2).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--by los --lowest 3", "Did you mean 'loss'"),
        ("--by stars --lowest 3", "output.keep=[stars]"),
        ("--by dpo_margin --lowest 3", "It needs pairs"),
        ("--by loss --lowest 3 --part chosen", "Check --part"),
        ("--by loss --lowest 0.3", "such as 30%"),
        ("--by loss --lowest 130%", "up to 100%"),
        ("--by loss --below nan", "not a number"),
        ("--by loss", "Give one of"),
        ("--by loss --lowest 3 --above 1", "Give one of"),
        ("--by loss --below 1 --above 2", "No value is both"),
        ("--by loss --lowest 3 --data b.jsonl", "one data set"),
    ],
)
def test_a_bad_request_is_explained(corpus, flags, message):
    assert message in select(corpus[0] / "whole", *flags.split(), code=2).stderr
    assert not list(Path().iterdir())


def test_relative_image_paths_still_hold():
    Path("data").mkdir()
    Path("data/a.png").write_bytes(b"pixels")
    write_jsonl(Path("data/a.jsonl"), [{"text": "the rain came", "photo": "a.png"}])
    select(score("run", "+data=data/a.jsonl"), "--by", "loss", "--lowest", "1")
    assert image_folder(Path("picked.jsonl")) == Path("data").resolve()


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_it_selects_from_a_released_run_without_torch_or_the_model(release):
    stored = ROOT / "tests/released" / release
    shutil.copytree(stored / "finished/reference", "run")
    pairs = read_jsonl(shutil.copy(stored / "pairs.jsonl", "."))
    words = ["select", "run", "--by=logprob", "--part=chosen", "--highest=1", "--output=a.jsonl"]
    program = f"import sys, seqtool.cli.main as m; assert m.run({words}) == 0; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "transformers", "hydra"}.intersection(loaded)
    best = max(read_jsonl("run/scores.jsonl"), key=lambda line: line["chosen"]["logprob"])
    assert read_jsonl("a.jsonl") == [pairs[best["index"]]]


def test_a_column_that_a_released_run_kept_is_not_taken_for_a_newer_figure():
    shutil.copytree(ROOT / "tests/released/v1/finished/score", "run")
    content = json.loads(Path("run/run.json").read_text())
    content["provenance"]["settings"]["output.keep"] = ["num_bytes"]
    Path("run/run.json").write_text(json.dumps(content))
    lines = read_jsonl("run/scores.jsonl")
    write_jsonl(Path("run/scores.jsonl"), [line | {"num_bytes": "12 kB"} for line in lines])
    record = RunRecord.read(Path("run/run.json"))
    read = list(record.lines(next(iter(record.totals))))
    assert read == [line | {"input_num_bytes": "12 kB"} for line in lines]
