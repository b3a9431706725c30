"""train's report, from made-up lines of metrics.jsonl."""

import re
from pathlib import Path

from seqtool.figures import TrainingFigures
from seqtool.metrics.steps import StepLog
from seqtool.metrics.validation import Validation
from seqtool.report.pages.render import write_page
from seqtool.report.train import Curves, train_report
from seqtool.training.objectives.dpo import DPO
from seqtool.training.result import summarise_steps
from tests.cli import seqtool
from tests.report.media import chart_titles, page_of, printed
from tests.report.pages.browser import MARKUP, Page, in_chromium
from tests.report.steps import step, validation

SETUP = {"model": "gpt2", "data": "web"}


def dpo_lines(name="held"):
    before = validation(name, loss=3, objective_loss=0.75, reward_accuracy=0.25, groups__a__loss=4)
    after = validation(name, loss=2, objective_loss=0.5, reward_accuracy=0.4, groups__a__loss=3)
    batch = {"reward_accuracy": 1.0, "reward_margin": 0.5}
    return [{"step": 0, **before}, step(1, **batch), step(2, **batch, **after)]


def summarised(lines, pair_sets=()):
    figures = TrainingFigures(DPO.figures, pair_sets)
    curves = Curves(figures)
    for line in lines:
        curves.add(StepLog.from_line(line))
    return summarise_steps(map(StepLog.from_line, lines), figures) | {"skipped": 0}, curves


def report_of(lines, pair_sets=(), best=None, setup=SETUP, random_weights=None):
    result, curves = summarised(lines, pair_sets)
    paths = Path("model"), Path("report.html")
    steps = map(StepLog.from_line, lines)
    result["best"] = best
    return train_report(result, curves.figures, setup, *paths, steps, {}, random_weights)


def test_step_0_is_a_validation_and_not_a_step():
    result, curves = summarised(dpo_lines(), ["held"])
    assert (result["first_loss"], result["tokens"], result["valid_loss"]) == (0.1, 20, {"held": 2})
    assert result["valid"]["held"]["objective_loss_ci"] == [0.375, 0.75]
    assert (result["valid"]["held"]["reward_accuracy"], result["reward_accuracy"]) == (0.4, 1.0)
    charts = {chart.title: chart.lines for chart in curves.held_out()}
    assert charts["Chosen side's loss on held, by group"] == {
        "a": [(0, 4, 3.875, 4.25), (2, 3, 2.875, 3.25)]
    }
    assert curves.batches["loss"].lines == {"training": [(1, 0.1), (2, 0.2)]}


def test_a_groups_interval_reaches_its_chart_through_the_trackers_keys():
    groups = {"a/b": {"loss": 2.0, "loss_ci": [1.0, 3.0], "tokens": 5}}
    validated = Validation.from_results({"held": {"loss": 2.0, "groups": groups}}, {})
    curves = summarised([step(1, **validated.entries())])[1]
    assert curves.held_out()[1].lines == {"a/b": [(1, 2, 1, 3)]}


def test_the_console_leads_with_held_out_figures():
    best = {"figure": "valid/held/reward_accuracy", "step": 2, "value": 0.4, "checkpoint": "c/2"}
    shown = printed(report_of(dpo_lines(), ["held"], best).views)
    lines = [" ".join(line.split()) for line in shown.split("\n")]
    assert lines[2] == "reward accuracy on held 25.0% 40.0% 27.5 to 65.0%"
    assert [line for line in lines if "100%" in line] == [
        "last training batch: reward accuracy 100%"
    ]
    assert "The best valid/held/reward_accuracy was 40.0%, after step 2." in lines
    assert "Its checkpoint is c/2" in lines
    assert "Higher is better: reward accuracy." in lines


def test_only_the_loss_of_pairs_is_called_the_chosen_sides():
    lines = [step(1, **validation("pairs", loss=1), **validation("wiki", loss=2))]
    names = re.findall(
        r"^(.*loss on \w+)", printed(report_of(lines, ["pairs"]).views), re.MULTILINE
    )
    assert names == ["chosen side's loss on pairs", "loss on wiki"]
    charts = summarised(lines, ["pairs"])[1].held_out()
    assert [list(chart.lines) for chart in charts] == [["valid/pairs"], ["valid/wiki"]]


def test_the_page_headlines_held_out_figures_in_a_browser(tmp_path):
    best = {"figure": f"valid/{MARKUP}/loss", "step": 2, "value": 2, "checkpoint": MARKUP}
    report = report_of(dpo_lines(MARKUP), [MARKUP], best, {"model": MARKUP, "data": "d"})
    write_page(tmp_path / "r.html", report)
    page = in_chromium(tmp_path / "r.html")
    assert page.faults == [] and not {"script", "img"} & {tag for tag, _ in page.tags}
    assert re.findall("<b>(.*?)</b>", page.source) == [
        "40.0%",
        "0.5000",
        "2.0000",
        *["2", "1", "20", "20"],
    ]
    assert "25.0% before training" in page.text and f"Its checkpoint is {MARKUP}" in page.text
    assert page.source.count("<polygon") == 4 and "Reward accuracy of each batch" in page.text


def test_without_validation_no_batch_takes_the_headline():
    page = page_of(report_of([step(1, reward_accuracy=1.0)]))
    assert re.findall("<b>(.*?)</b>", page.source) == ["1", "0.5", "10", "20"]
    assert "Nothing was held out" in page.text
    assert chart_titles(page) == []  # Each would be a single dot.


def test_ties_before_training_are_no_figure_and_chance_is_a_line():
    tied = {"reward_accuracy": 0.0, "reward_margin": 0.0}
    won = {"reward_accuracy": 0.5, "reward_margin": 0.25}
    lines = [
        {"step": 0, **validation(loss=3, **tied)},
        step(1, **tied),
        step(2, **won, **validation(loss=2, **won)),
        step(3, **won, **validation(loss=2, **won)),
    ]
    result, curves = summarised(lines)
    assert result["before"]["valid"]["held"]["reward_accuracy"] == 0
    for chart in (curves.held_out()[0], curves.batches["reward_accuracy"]):
        (points,) = chart.lines.values()
        assert [point[:2] for point in points] == [(2, 0.5), (3, 0.5)]
        assert chart.levels == {"chance": 0.5}

    report = report_of(lines)
    assert re.search("reward accuracy on held +all tied +50.0%", printed(report.views))
    page = page_of(report)
    assert "all tied before training" in page.text and "0.0% before" not in page.text
    assert "Chance is 50.0% for reward accuracy." in page.text
    assert "Reward accuracy" in chart_titles(page_of(report_of(lines[:3])))  # validated once more


def test_a_trained_model_that_wins_no_pair_scores_0():
    lost = {"reward_accuracy": 0.0, "reward_margin": -0.001}
    shown = printed(report_of([step(1, **lost), step(2, **lost, **validation(**lost))]).views)
    assert re.search("reward accuracy on held +0.0%", shown) and "tied" not in shown


def test_a_model_that_started_at_random_says_so_with_its_size(quick_model, tmp_path):
    def heading(random_weights):
        return " ".join(report_of([step(1)], random_weights=random_weights).heading)

    assert heading(None) == "gpt2 trained on web"
    assert heading(124_439_808) == "gpt2 (124M weights) trained from a random start on web"

    settings = ["model.init=random", "data.text=Hello there."]
    outcome = seqtool("train", f"model={quick_model}", *settings, f"output.dir={tmp_path}")
    assert outcome.code == 0, outcome.stderr
    text = Page((tmp_path / "report.html").read_text()).text
    assert re.search(r" \([\d.]+[kM] weights\) trained from a random start on text", text)
    assert "at random" in outcome.stderr

    # compare must not take the two starts for one folder whose content has changed.
    pretrained = tmp_path / "pretrained"
    seqtool("train", f"model={quick_model}", settings[1], f"output.dir={pretrained}")
    compared = seqtool("compare", tmp_path, pretrained, "--no-page").stdout
    assert "at random (seed 0), fp32" in compared and "version" not in compared
