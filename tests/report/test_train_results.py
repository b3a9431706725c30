"""train's result, page and progress, from made-up lines of metrics.jsonl."""

import io
import re
from pathlib import Path

import pytest
from rich.cells import cell_len
from rich.console import Console

from seqtool.report.console import progress
from seqtool.report.console.bar import Bar, Status
from seqtool.report.console.train_table import print_result
from seqtool.report.pages.train_page import write_report
from seqtool.report.trackers import validation_values
from seqtool.report.train_results import summarise_steps
from seqtool.training.objectives.dpo import DPO
from seqtool.training.objectives.grpo import GRPO
from tests.report.pages.browser import MARKUP, Page, in_chromium


def validation(name="held", **figures):
    return {
        f"valid/{name}/{key.replace('__', '/')}{end}": value + shift
        for key, value in figures.items()
        for end, shift in (("", 0), ("_lower_95", -0.125), ("_upper_95", 0.25))
    }


def step(number, **more):
    line = {"step": number, "loss": 0.1 * number, "lr": 2e-5, "epoch": 0.5 * number}
    return line | {"examples": 2, "tokens": 10, "seconds": 0.5, **more}


def dpo_lines(name="held"):
    before = validation(name, loss=3, objective_loss=0.75, reward_accuracy=0.25, groups__a__loss=4)
    after = validation(name, loss=2, objective_loss=0.5, reward_accuracy=0.4, groups__a__loss=3)
    batch = {"reward_accuracy": 1.0, "reward_margin": 0.5}
    return [{"step": 0, **before}, step(1, **batch), step(2, **batch, **after)]


def summarised(lines, names, pairs):
    result, curves = summarise_steps(lines, names, DPO.figures, pairs)
    return result | {"skipped": 0}, curves


def printed(result, capsys):
    print_result(result, DPO.figures, Path("model"), Path("report.html"))
    return capsys.readouterr().out


def test_step_0_is_a_validation_and_not_a_step():
    result, curves = summarised(dpo_lines(), ["held"], True)
    assert (result["first_loss"], result["tokens"], result["valid_loss"]) == (0.1, 20, {"held": 2})
    assert result["valid"]["held"]["objective_loss_ci"] == [0.375, 0.75]
    assert (result["valid"]["held"]["reward_accuracy"], result["reward_accuracy"]) == (0.4, 1.0)
    charts = {chart.title: chart.lines for chart in curves.held_out}
    assert charts["Chosen side's loss on held, by group"] == {
        "a": [(0, 4, 3.875, 4.25), (2, 3, 2.875, 3.25)]
    }
    assert curves.batches[0].lines == {"training": [(1, 0.1), (2, 0.2)]}


def test_a_groups_interval_reaches_its_chart_through_the_trackers_keys():
    groups = {"a/b": {"loss": 2.0, "loss_ci": [1.0, 3.0], "tokens": 5}}
    line = step(1, **validation_values({"held": {"loss": 2.0, "groups": groups}}))
    assert summarised([line], ["held"], False)[1].held_out[1].lines == {"a/b": [(1, 2, 1, 3)]}


def test_the_console_leads_with_held_out_figures(capsys):
    result, _ = summarised(dpo_lines(), ["held"], True)
    best = {"figure": "valid/held/reward_accuracy", "step": 2, "value": 0.4, "checkpoint": "c/2"}
    lines = [
        " ".join(line.split()) for line in printed(result | {"best": best}, capsys).split("\n")
    ]
    assert lines[2] == "reward accuracy on held 25.0% 40.0% 27.5 to 65.0%"
    assert [line for line in lines if "100%" in line] == [
        "last training batch: reward accuracy 100%"
    ]
    assert "The best valid/held/reward_accuracy was 40.0%, after step 2." in lines
    assert "Its checkpoint is c/2" in lines


def test_only_the_loss_of_pairs_is_called_the_chosen_sides(capsys):
    lines = [step(1, **validation("pairs", loss=1), **validation("wiki", loss=2))]
    result, curves = summarised(lines, ["pairs", "wiki"], ["pairs"])
    names = re.findall(r"^(.*loss on \w+)", printed(result, capsys), re.MULTILINE)
    assert names == ["chosen side's loss on pairs", "loss on wiki"]
    assert [list(chart.lines) for chart in curves.held_out] == [["valid/pairs"], ["valid/wiki"]]


def test_the_page_headlines_held_out_figures_in_a_browser(tmp_path):
    result, curves = summarised(dpo_lines(MARKUP), [MARKUP], True)
    result["best"] = {"figure": f"valid/{MARKUP}/loss", "step": 2, "value": 2, "checkpoint": MARKUP}
    setup = {"model": MARKUP, "data": "d"}
    write_report(tmp_path / "r.html", result, DPO.figures, curves, setup, {})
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


def test_without_validation_no_batch_takes_the_headline(tmp_path):
    result, curves = summarised([step(1, reward_accuracy=1.0)], [], False)
    write_report(tmp_path / "r.html", result, DPO.figures, curves, {"model": "m", "data": "d"}, {})
    page = Page((tmp_path / "r.html").read_text())
    assert re.findall("<b>(.*?)</b>", page.source) == ["1", "0.5", "10", "20"]
    assert "Nothing was held out" in page.text


def terminal(width):
    return Console(
        file=io.StringIO(), width=width, force_terminal=True, force_interactive=True, markup=False
    )


def plain_lines(console):
    return re.split(r"[\r\n]+", re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", console.file.getvalue()))


@pytest.mark.parametrize("width", [40, 80, 200])
@pytest.mark.parametrize("name", ["wiki", "[red]reference on 日本語" * 9])
def test_a_bar_keeps_every_figure_and_its_time_left(width, name):
    bar, console = Bar(name), terminal(width)
    figures = ["1,234,567,890 tokens", "123,456 tokens/s", "ppl 12345.67"]
    bar.status = Status(0.5, figures, (), "12:34:56 left")
    console.print(bar)
    lines = plain_lines(console)
    assert lines[0].startswith(name[:4]) and lines[0].endswith("12:34:56 left")
    assert all(any(each in line for line in lines) for each in ["50%", *figures])
    assert max(map(cell_len, lines)) <= width


def test_grpos_progress_fits_80_columns(monkeypatch):
    console, tracked = terminal(80), []
    monkeypatch.setattr(progress, "progress_console", lambda: console)
    own = {"reward": 0.1234, "clip_share": 0.125, "ratio": 1.0, "kl": 1.234e-5}
    initial = {"step": 0, **validation(loss=3.0, objective_loss=-0.5, **own)}
    with progress.TrainingProgress(
        10**5, ["held"], GRPO.figures, lambda *a: tracked.append(a)
    ) as p:
        p.advance(initial)
        p.advance(step(1, **own))
    lines = plain_lines(console)
    assert [at for _, at in tracked] == [0, 1] and max(map(len, lines)) <= 80
    notes = [line for line in lines if line.startswith("step 0: ")]
    assert "KL 1.234e-05" in notes[-1] and all(n.endswith("held") for n in notes)
    at = next(n for n, line in enumerate(lines) if re.match("train .*step 1/100,000.* left$", line))
    assert "".join(lines[at + 1 : at + 3]).split("  ")[1:] == [
        "batch: loss 0.1000",
        "reward 0.1234",
        "clip share 12.5%",
        "ratio 1.0000",
        "KL 1.234e-05",
    ]
