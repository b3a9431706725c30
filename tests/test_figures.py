"""A figure is declared once, and has its label and direction wherever it is shown."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from seqtool import Figure
from seqtool.figures import TrainingFigures, check_figure, figure_of
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.report.pages.browser import Page
from tests.training import plain

# By its key's ending, this figure would have to be low. Only its declaration says otherwise.
OBJECTIVE = """
import seqtool


class Confident(seqtool.Objective):
    figures = {"negated_loss": seqtool.Figure("sureness", ".3f", better="higher")}

    def loss(self, targets):
        return {"loss": -targets.logprobs.sum(), "negated_loss": targets.logprobs.sum()}
"""
SWEEP = ["model=model", "train.steps=2", "train.valid_every=1", "output.dir=runs"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The current folder, with a tiny model in it."""
    monkeypatch.chdir(tmp_path)
    plain.save_model(tmp_path / "model")


def succeed(*arguments):
    outcome = seqtool(*arguments)
    assert outcome.code == 0, outcome.stderr
    return outcome.stdout


def sweep(*settings):
    """What a sweep of training runs prints before its final table, and from that table on."""
    printed = succeed("train", "-m", *SWEEP, *settings)
    end_of_jobs = printed.rindex("report.html")
    return printed[:end_of_jobs], printed[end_of_jobs:].partition("\n")[2]


def values_by_step(run, key):
    return {line["step"]: line[key] for line in read_jsonl(f"{run}/metrics.jsonl")}


def test_a_new_figure_is_declared_once_and_shown_everywhere(home):
    Path("confident.py").write_text(OBJECTIVE)
    write_jsonl(Path("texts.jsonl"), [{"text": pair["prompt"]} for pair in plain.pairs(12)])
    jobs, table = sweep(
        "+data=texts.jsonl",
        "+train.valid.held=texts.jsonl",
        "objective._target_=confident.Confident",
        "train.keep_best=negated_loss",
        "train.lr=0.001,0.002",
    )
    values = values_by_step("runs/0", "valid/held/negated_loss")
    assert values[2] > values[1]
    value = f"{values[2]:.3f}"
    direction = "Higher is better: sureness."

    assert re.search(rf"sureness on held .* {value} ", jobs) and direction in jobs

    page = Page(Path("runs/0/report.html").read_text()).text
    assert "sureness on held" in page and value in page and direction in page

    assert "sureness" in table and direction in table
    assert re.search(rf"^ *0 .* {value} ", table, re.MULTILINE)

    best = json.loads(Path("runs/0/train.json").read_text())["result"]["best"]
    assert (best["goal"], best["step"], best["value"]) == ("max", 2, values[2])

    # compare learns all this from train.json, in a process that cannot import the objective.
    Path("confident.py").unlink()
    command = [sys.executable, "-m", "seqtool", "compare", "runs"]
    compared = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(rf"sureness on held.*\n.*\nA .* {value} +2\n", compared)
    page = Page(Path("runs/compare.html").read_text()).text
    assert "Sureness on held" in page and direction in page and direction in compared


def test_grpo_runs_have_a_best_step_by_their_own_figure(home):
    groups = []
    for pair in plain.pairs(6):
        completions = [pair["chosen"], pair["rejected"]]
        groups.append({"prompt": pair["prompt"], "completions": completions, "rewards": [1, 0]})
    write_jsonl(Path("groups.jsonl"), groups)
    data = ["+data=groups.jsonl", "+train.valid.held=groups.jsonl"]
    _, table = sweep(*data, "objective=grpo", "train.lr=0.001,0.002")
    assert "Higher is better: advantage times log-prob." in table
    assert "figures" not in json.loads(Path("runs/0/train.json").read_text())

    held_out = json.loads(succeed("compare", "runs", "--json"))["training"]["held_out"]
    (first, _) = next(entry["runs"] for entry in held_out if entry["figure"] == "weighted_logprob")
    assert first["best"] == max(first["curve"], key=lambda point: point["value"])
    assert "advantage times log-prob" in succeed("compare", "runs")


def test_a_sweep_of_training_runs_fits_80_columns_and_labels_each_set_by_its_own_shape(home):
    write_jsonl(Path("pairs.jsonl"), plain.pairs(12))
    write_jsonl(Path("wiki.jsonl"), [{"text": pair["prompt"]} for pair in plain.pairs(12)])
    valid = ["+train.valid.prefs=pairs.jsonl", "+train.valid.wiki=wiki.jsonl"]
    _, table = sweep("+data=pairs.jsonl", *valid, "objective=dpo", "objective.beta=0.1,0.5")
    parts = [part.strip("\n").splitlines() for part in table.split("\n\n") if "─" in part]
    headings = []
    for lines in parts:
        assert max(map(len, lines)) <= 80
        *heading, _, first, second = lines
        assert (first.split()[0], second.split()[0]) == ("0", "1") and len(heading) <= 2
        # A figure's label stands above the name of its set, and both end in the same column.
        for where in re.finditer(r"on (prefs|wiki)", heading[-1]):
            figure = heading[0][: where.end()].split("  ")[-1].strip()
            headings.append(f"{figure} {where[0]}")
    assert headings[-2:] == ["chosen side's loss on prefs", "loss on wiki"]
    assert headings[0] == "reward accuracy on prefs"
    loss = values_by_step("runs/1", "valid/wiki/loss")[2]
    assert re.search(rf"^ *1 .* {loss:.4f} ", table, re.MULTILINE)


def test_a_figure_without_a_direction_takes_it_from_its_key():
    keys = {"my_loss": "lower", "win_margin": "higher", "mean_weight": "neither"}
    declared = dict.fromkeys(keys, Figure("label", ".2f"))
    assert {key: figure_of(key, declared).better for key in keys} == keys
    with pytest.raises(ValueError, match="'higher', 'lower' or 'neither'"):
        check_figure(Figure("label", ".2f", "max"))


@pytest.mark.parametrize("style", ["d", "nonsense", "9999999999f"])
def test_a_stored_format_that_cannot_show_a_number_is_refused(style):
    with pytest.raises(ValueError, match="ormat"):
        TrainingFigures.from_stored("x", {"k": {"label": "k", "format": style, "better": "lower"}})
