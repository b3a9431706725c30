"""Validation's paired change from step 0."""

import json
import re

import numpy as np
import pytest

from seqtool.metrics.change import paired_changes
from seqtool.training.held_out import _terms
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.report.pages.browser import Page
from tests.training import plain
from tests.training.plain import metrics, record, train

RUN = ["train.lr=0.01", "train.steps=4"]


def compared(command, before, after, folder, *more):
    """What `seqtool compare` makes of the two models."""
    for name, model in (("before", before), ("after", after)):
        outcome = seqtool(command, f"model={model}", f"output.dir={folder / name}", *more)
        assert outcome.code == 0, outcome.stderr
    shown = seqtool("compare", folder / "before", folder / "after", "--json", "--no-page")
    return json.loads(shown.stdout)["comparisons"][0]


def assert_agrees(change, comparison, keys):
    for key in keys:
        assert change[key] == pytest.approx(comparison[f"{key}_difference"], abs=1e-5)
        assert change[f"{key}_ci"] == pytest.approx(comparison[f"{key}_difference_ci"], abs=1e-5)


def test_the_change_is_what_compare_finds(llama, pairs, tmp_path):
    texts = [{"text": pair["prompt"] + pair["chosen"]} for pair in plain.pairs()]
    sets = {
        "seen": write_jsonl(tmp_path / "seen.jsonl", plain.pairs()),
        "windows": write_jsonl(tmp_path / "windows.jsonl", texts[:4]),
        "tiny": write_jsonl(tmp_path / "tiny.jsonl", [{"text": "w4 w5"}]),
    }
    quiz = [{"q": f"w{n}", "options": ["w9", "w10", "w2"], "answer": n % 3} for n in range(3, 40)]
    write_jsonl(tmp_path / "quiz.jsonl", quiz)
    task = tmp_path / "quiz.yaml"
    task.write_text("data: quiz.jsonl\nprompt: q\nchoices: options\nanswer: answer\n")
    valid = [f"train.valid.{name}={path}" for name, path in sets.items()]
    run = tmp_path / "run"
    shown = train(
        llama, pairs, run, *RUN, *valid, f"train.valid_tasks=[{task}]", "protocol.window=6"
    )
    change = record(run)["result"]["change"]

    data = [f"data.sets.{name}={path}" for name, path in sets.items()]
    models = llama, run / "model"
    of_sets = compared("eval-ppl", *models, tmp_path / "ppl", *data, "protocol.window=6")
    assert of_sets["datasets"]["windows"]["interval"]["unit"] == "window"
    for name in sets:
        assert_agrees(change["valid"][name], of_sets["datasets"][name], ["loss", "bits_per_byte"])
    of_task = compared("eval-tasks", *models, tmp_path / "tasks", f"task={task}")["tasks"]["quiz"]
    assert of_task["acc_gained"] + of_task["acc_lost"] > 0
    assert_agrees(change["valid_tasks"]["quiz"], of_task, ["acc", "acc_norm", "gold_bits_per_byte"])

    seen = change["valid"]["seen"]
    assert (seen["loss_verdict"], change["valid"]["tiny"]["loss_verdict"]) == ("better", "unclear")
    assert metrics(run)[-1]["valid/seen/change/loss_upper_95"] == seen["loss_ci"][1]
    cells = rf"{seen['loss']:.4f}\s*{seen['loss_ci'][0]:.4f} to {seen['loss_ci'][1]:.4f}\s*better"
    assert re.search(cells, shown.stdout) and "at least 5 records" in shown.stdout
    assert re.search(cells, Page((run / "report.html").read_text()).text)


@pytest.mark.parametrize(("lr", "verdict"), [(0, "equal"), (1, "worse")])
def test_the_other_verdicts(llama, pairs, held, tmp_path, lr, verdict):
    train(llama, pairs, tmp_path, f"train.lr={lr}", f"train.valid.held={held}")
    assert record(tmp_path)["result"]["change"]["valid"]["held"]["loss_verdict"] == verdict


def test_an_objectives_figures_are_paired_by_record(llama, pairs, held, tmp_path):
    train(llama, pairs, tmp_path / "run", *RUN, "objective=simpo", f"train.valid.held={held}")
    change = record(tmp_path / "run")["result"]["change"]["valid"]["held"]

    def margins(folder):
        model = plain.load(folder)

        def mean(pair, side):  # Validation appends no EOS.
            return plain.side_log_probs(model, pair, side)[:-1].mean().item()

        return [2 * (mean(pair, "chosen") - mean(pair, "rejected")) for pair in read_jsonl(held)]

    gains = np.subtract(margins(tmp_path / "run/model"), margins(llama))
    half = 2.09302 * gains.std(ddof=1) / 20**0.5  # Student's, with 19 degrees
    expected = [gains.mean() - half, gains.mean() + half]
    assert change["reward_margin_ci"] == pytest.approx(expected, abs=1e-4)


def test_pairs_that_began_tied_are_held_against_chance(llama, pairs, held, tmp_path):
    more = ["objective=dpo", f"train.valid.held={held}"]
    shown = train(llama, pairs, tmp_path / "run", *RUN, *more).stdout
    result = record(tmp_path / "run")["result"]
    after, change = result["valid"]["held"], result["change"]["valid"]["held"]
    assert after["reward_accuracy_ci"][0] > 0 and "the change from chance" in shown
    assert change["reward_accuracy_ci"] == [end - 0.5 for end in after["reward_accuracy_ci"]]
    assert change["reward_accuracy_verdict"] == "unclear"
    # These names leave no room for one table, and each stays on one line in both.
    assert re.search(r"reward accuracy on held +all tied .*%\n", shown)
    assert re.search(r"reward accuracy on held .*% +unclear\n", shown)


@pytest.mark.parametrize(
    ("counts", "later_counts"),
    [([1, 2, 3, 4, 5, 6], [2, 3, 4, 5, 6, 7]), ([1, 1, 1, 1, 1, 0], [0, 1, 1, 1, 1, 1])],
)
def test_a_figure_whose_counts_depend_on_the_model_is_not_paired(counts, later_counts):
    def terms(counts, value):
        by_record = {row: np.array([value * count, count]) for row, count in enumerate(counts)}
        return _terms(by_record, is_share=False)

    before, after = terms(counts, 1.0), terms(later_counts, 2.0)
    assert paired_changes({"share": before}, {"share": terms(counts, 2.0)})["share"] == 1
    assert paired_changes({"share": before}, {"share": after}) == {}
