"""Kills, stops, full disks and dead ranks: nothing saved is lost, and nothing is doubled."""

import os
import random
import re
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from seqtool.cli.main import main
from seqtool.figures import FIGURES, Figure
from seqtool.types import SCORE_COLUMNS, ScoreColumn
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.scale import cases
from tests.scale.cases import assert_close, assert_plain_scores, read_json
from tests.scale.launch import (
    before_batch,
    forked,
    kill_at_moment,
    signal_at_batch,
    succeeds,
    wait_for,
)

RECORDS = cases.documents(120, 30, 60)  # a batch each
TOKENS = sum(len(record["input_ids"]) - 1 for record in RECORDS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def settings(saved, tmp_path, out):
    data = write_jsonl(tmp_path / "rows.jsonl", RECORDS)
    return [f"data={data}", f"model={saved()[1]}", f"output.dir={out}", "collator.max_tokens=32"]


@pytest.fixture
def score(settings):
    return ["score-logprobs", *settings]


def restored(outcome):
    found = re.search(r"Resumed: ([\d,]+) tokens", outcome.stderr)
    return int(found[1].replace(",", "")) if found else 0


def stop_part_way(*command, batch=20, **options):
    faults = {0: partial(signal_at_batch, batch, signal.SIGTERM)}
    (outcome,) = forked(1, *command, faults=faults, **options)
    assert outcome.code == 128 + signal.SIGTERM, outcome.stderr
    return outcome


@pytest.mark.parametrize("seed", range(3))
def test_kills_at_seeded_moments_on_changing_ranks(saved, score, out, seed):
    draw = random.Random(seed)
    counts = draw.sample([1, 2, 3], 3)
    for ranks in counts[:2]:
        victim = draw.randrange(ranks)
        fault = partial(kill_at_moment, draw.randint(3, 6), draw.uniform(0, 0.03))
        for rank, outcome in enumerate(forked(ranks, *score, faults={victim: fault})):
            assert outcome.code == (-signal.SIGKILL if rank == victim else 1), outcome.stderr
        assert not (out / "scores.jsonl").exists()
    assert 0 < restored(succeeds(counts[2], *score, program=main)) < TOKENS
    assert_plain_scores(out, saved()[0], RECORDS)
    results = {"report.html", "run.json", "scores.jsonl"}
    assert {path.name for path in out.iterdir()} == {".hydra", ".lock", *results}


def _kill_before_naming(name):
    replace = os.replace

    def watched(source, target):
        if Path(target).name == name:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    os.replace = watched


def test_kills_while_the_final_files_are_written(saved, score, out):
    for name in ("scores.jsonl", "run.json"):
        (killed,) = forked(1, *score, faults={0: partial(_kill_before_naming, name)})
        assert killed.code == -signal.SIGKILL
        assert not (out / name).exists()
    assert restored(seqtool(*score)) == TOKENS
    assert_plain_scores(out, saved()[0], RECORDS)


def test_one_long_document_resumes_between_its_windows(saved, tmp_path, out):
    data = write_jsonl(tmp_path / "book.jsonl", cases.documents(1, 3000, 3000))
    command = ["eval-ppl", f"data={data}", f"model={saved()[1]}", "collator.max_tokens=32"]
    command += ["data.max_length=32", "protocol.window=32"]
    assert seqtool(*command, f"output.dir={tmp_path / 'whole'}").code == 0
    forked(1, *command, f"output.dir={out}", faults={0: partial(kill_at_moment, 20, 0)})
    assert 0 < restored(succeeds(2, *command, f"output.dir={out}", "parallel=sp2")) < 2999
    folders = (out, tmp_path / "whole")
    ours, theirs = (read_json(folder / "results.json")["overall"] for folder in folders)
    assert ours["tokens"] == theirs["tokens"] == 2999
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-6)
    assert_close(*(read_jsonl(folder / "documents.jsonl") for folder in folders), slack=1e-2)


@pytest.mark.parametrize(
    ("name", "ranks", "parallel"),
    [("SIGINT", 1, "data"), ("SIGTERM", 2, "data"), ("SIGUSR1", 2, "fsdp"), ("SIGUSR2", 2, "sp2")],
)
def test_a_signal_to_one_rank_stops_all(saved, score, out, name, ranks, parallel):
    number = signal.Signals[name]
    faults = {ranks - 1: partial(signal_at_batch, 5, number)}
    for outcome in forked(ranks, *score, f"parallel={parallel}", faults=faults):
        assert outcome.code == 128 + number
        assert f"Stopped by {name}. Progress is saved" in outcome.stderr
        assert f"output.dir={out} " in outcome.stderr
        assert "Traceback" not in outcome.stderr
    assert 5 * 29 <= restored(seqtool(*score)) < TOKENS
    assert_plain_scores(out, saved()[0], RECORDS)


def _signal_while_reporting():
    from seqtool.runs import record

    write = record.write_json

    def interrupted(*arguments):
        os.kill(os.getpid(), signal.SIGINT)
        return write(*arguments)

    record.write_json = interrupted


@pytest.mark.parametrize(
    "fault", [partial(signal_at_batch, 5, signal.SIGINT), _signal_while_reporting]
)
def test_a_stop_ends_a_sweep_and_the_sweep_resumes(saved, score, out, fault):
    sweep = [*score, "-m", "score.temperature=1,2"]
    outcomes = forked(2, *sweep, faults={0: fault})
    assert [outcome.code for outcome in outcomes] == [130, 130]
    assert f"output.dir={out} " in outcomes[0].stderr
    assert not (out / "1").exists()
    assert seqtool(*sweep).code == 0
    assert_plain_scores(out / "0", saved()[0], RECORDS)
    assert (out / "1/run.json").exists()


def test_after_a_bad_row_skipping_goes_on_from_there(score, tmp_path, out):
    write_jsonl(tmp_path / "rows.jsonl", [*RECORDS[:9], {"input_ids": [5, 1000]}, *RECORDS[9:20]])
    for outcome in forked(2, *score):
        assert outcome.code == 2
        assert "line 10" in outcome.stderr and "data.on_error=skip" in outcome.stderr
    before = sum(len(record["input_ids"]) - 1 for record in RECORDS[:9])
    assert restored(succeeds(3, *score, "data.on_error=skip")) == before
    assert ["error" in line for line in read_jsonl(out / "scores.jsonl")] == [
        index == 9 for index in range(21)
    ]


@pytest.mark.parametrize("finished", [False, True])
def test_changes_are_refused_by_name_unless_overwriting(saved, score, tmp_path, out, finished):
    assert seqtool(*score).code == 0 if finished else stop_part_way(*score)
    files = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    other, other_folder = saved("llama", 1)
    other_model = [f"model={other_folder}" if s.startswith("model=") else s for s in score]
    changes = {
        "model: was": other_model,
        "score.temperature: was 1.0, is now 0.5": [*score, "score.temperature=0.5"],
        "precision: was fp32, is now bf16": [*score, "precision=bf16"],
        "data.max_length": [*score, "data.max_length=40"],
        "score.top_k": [*score, "score.top_k=2"],
        "data: was": score,
    }
    for message, command in changes.items():
        if command is score:
            write_jsonl(tmp_path / "rows.jsonl", RECORDS[::-1])
        outcome = seqtool(*command)
        assert outcome.code == 2
        assert message in outcome.stderr and "output.overwrite=true" in outcome.stderr
    assert {path: path.read_bytes() for path in files} == files
    assert restored(succeeds(2, *other_model, "output.overwrite=true")) == 0
    assert_plain_scores(out, other, RECORDS[::-1])


@pytest.mark.parametrize("variable", ["SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"])
def test_a_restarted_job_overwrites_only_what_is_not_its_own(saved, score, out, variable):
    stop_part_way(*score, "score.temperature=2")
    again = [*score, "output.overwrite=true"]
    assert restored(stop_part_way(*again, env={variable: "1"})) == 0
    assert restored(succeeds(1, *again, env={variable: "2"})) > 0
    assert_plain_scores(out, saved()[0], RECORDS)


def _fail():
    raise AssertionError("the model ran")


@pytest.mark.parametrize("command", ["score-logprobs", "eval-ppl"])
def test_a_finished_run_prints_its_stored_result(settings, command):
    first = seqtool(command, *settings)
    faults = dict.fromkeys([0, 1], partial(before_batch, 1, _fail))
    again = succeeds(2, command, *settings, faults=faults)
    assert "had finished" in again.stderr
    assert again.stdout == first.stdout != ""


def _hold(folder):
    def wait():
        (folder / "holding").touch()
        wait_for((folder / "released").exists)

    before_batch(3, wait)


def test_a_folder_in_use_is_refused(saved, score, tmp_path, out):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(succeeds, 1, *score, faults={0: partial(_hold, tmp_path)}, program=main)
        try:
            wait_for(lambda: (tmp_path / "holding").exists() or first.done())
            config = (out / ".hydra/config.yaml").read_text()
            outcomes = [*forked(2, *score), seqtool(*score, "output.overwrite=true")]
        finally:
            (tmp_path / "released").touch()
        first.result()
    assert all(o.code == 2 and "in use by another run" in o.stderr for o in outcomes)
    assert (out / ".hydra/config.yaml").read_text() == config
    assert_plain_scores(out, saved()[0], RECORDS)


def _limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("size", [28_000, 100_000], ids=["journal", "scores"])
def test_a_full_disk_loses_nothing(saved, score, out, size):
    outcome = forked(2, *score, faults={0: partial(_limit_files, size)})[0]
    assert outcome.code == 1
    assert "disk" in outcome.stderr and "is kept" in outcome.stderr
    assert "Traceback" not in outcome.stderr
    assert not list(out.glob("*scores.jsonl*"))
    assert restored(seqtool(*score)) > 0
    assert_plain_scores(out, saved()[0], RECORDS)


def test_a_full_disk_under_hidden_states(score):
    features = ["score.hidden_states=true", "score.layers=[0,1,2]"]
    (outcome,) = forked(1, *score, *features, faults={0: partial(_limit_files, 25_000)})
    assert outcome.code == 1
    assert "the disk is full" in outcome.stderr and "Traceback" not in outcome.stderr


@pytest.mark.parametrize("parallel", ["data", "sp2", "fsdp"])
def test_a_dead_rank_ends_the_job(score, parallel):
    faults = {1: partial(signal_at_batch, 5, signal.SIGKILL)}
    survivor = forked(2, *score, f"parallel={parallel}", faults=faults)[0]
    assert survivor.code == 1
    assert "Another rank has died" in survivor.stderr and "Traceback" not in survivor.stderr


def _fall_silent_until(marker):
    before_batch(5, lambda: wait_for(marker.exists))


def _mark_on_leaving(marker):
    from seqtool.cli import failures

    report = failures.report
    failures.report = lambda error: (marker.touch(), report(error))[1]


def test_a_silent_rank_ends_the_job_after_the_timeout(score, tmp_path):
    marker = tmp_path / "left"
    faults = {0: partial(_mark_on_leaving, marker), 1: partial(_fall_silent_until, marker)}
    survivor = forked(2, *score, "parallel.timeout=10", faults=faults)[0]
    assert survivor.code == 1
    assert "silent for 10 s (parallel.timeout)" in survivor.stderr


def test_a_run_with_a_reference_stops_and_resumes(saved, score, out):
    command = [*score, f"reference={saved()[1]}"]
    stop_part_way(*command)
    resumed = succeeds(1, *command)
    assert 0 < restored(resumed) < TOKENS
    assert_plain_scores(out, saved()[0], RECORDS)
    for line in read_jsonl(out / "scores.jsonl"):
        assert line["reference_token_logprobs"] == line["token_logprobs"]


def _add_a_column(fault=None):
    FIGURES["mean_log_partition"] = Figure("mean log-partition", ".4f")
    SCORE_COLUMNS["log_partition"] = ScoreColumn(
        "<f4",
        {"token_log_partition": np.ndarray.tolist},
        mean="mean_log_partition",
        compute=lambda rows, request: rows.log_total,
    )
    if fault:
        fault()


def test_a_new_score_column_is_one_entry_and_survives_a_resume(saved, score, out):
    stop = partial(_add_a_column, partial(signal_at_batch, 20, signal.SIGTERM))
    assert forked(1, *score, faults={0: stop})[0].code == 128 + signal.SIGTERM
    resumed = succeeds(2, *score, faults=dict.fromkeys([0, 1], _add_a_column))
    assert 0 < restored(resumed) < TOKENS
    expected = [
        saved()[0](torch.tensor([record["input_ids"][:-1]])).logits[0].logsumexp(1).tolist()
        for record in RECORDS
    ]
    assert_close(
        [line["token_log_partition"] for line in read_jsonl(out / "scores.jsonl")], expected
    )
    mean = read_json(out / "run.json")["summary"]["mean_log_partition"]
    assert mean == pytest.approx(np.concatenate(expected).mean(), abs=1e-5)
    assert re.search(rf"mean log-partition +{mean:.4f}", resumed.stdout)
