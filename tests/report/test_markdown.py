"""Users' text stays text in Markdown, and `compare --markdown` on seqtool's own runs."""

import json
import string

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from seqtool.report.markdown import render_markdown
from seqtool.report.views import Cell, Column, Heading, Note, Row, Table
from tests import field
from tests.cli import ROOT, seqtool
from tests.lm_eval_files import RUNS
from tests.report.markdown import parsed

RELEASED = ROOT / "tests/released/v2/finished"
PIECES = [*string.punctuation, " ", "\n", "a", "1", "é", "    ", "<b>", "&amp;", "[a](b)", "\\|"]
NAME = "a|b `c` <img src=x> [d](e) *f*"


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join).filter(str.strip))
@example("1. a")
@example("---")
@example("_a_ a_b __c__ ~~d~~ ![e](f) <https://a.example> \\")
@example("[a]: b")
def test_any_text_reads_as_itself(text):
    table = Table([Column(text, "name"), Column("n")], [Row([text, Cell("1", aside=text)])])
    document = parsed(render_markdown([Heading(text), Note(text), table]))
    expected = text.replace("\n", "\\n")
    assert document.paragraphs == [expected.strip()] * 2
    assert document.tables == [
        [[expected.strip(), "n"], [expected.strip(), f"1 {expected}".strip()]]
    ]


def test_what_only_github_reads_as_markup_is_escaped_too():
    written = render_markdown([Note("https://a.example www.a.example :smile: $x$ acc_norm\r")])
    assert written == r"https\://a.example www\.a.example \:smile: \$x\$ acc_norm\\r"


def card(*folders):
    outcome = seqtool("compare", *folders, "--markdown")
    assert outcome.code == 0, outcome.stderr
    return parsed(outcome.stdout)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One task's file sets a limit. It ran without shots and with two, and then another task."""
    home = tmp_path_factory.mktemp("cards")
    task = {"include": "sample-quiz", "name": NAME, "data": {"limit": 6}}
    (home / "own.yaml").write_text(json.dumps(task))
    own = f"task={home / 'own.yaml'}"
    for name, words in {"a": [own], "b": [own, "task.shots=2"], "c": ["task=sample-quiz"]}.items():
        model = f"model={field.models() / 'base'}"
        outcome = seqtool("eval-tasks", model, *words, f"output.dir={home / name}")
        assert outcome.code == 0, outcome.stderr
    return home


def test_one_run_has_its_figures_shots_and_limit(runs):
    (totals,) = json.loads((runs / "b/results.json").read_text())["tasks"].values()
    lower, upper = totals["acc_ci"]
    figure = f"{totals['acc']:.1%} ({100 * lower:.1f} to {upper:.1%})"
    assert card(runs / "b").tables[0][1] == [NAME, "acc", "2", "6", "6", figure]
    assert figure in seqtool("compare", runs / "b").stdout
    shown = json.loads(seqtool("compare", runs / "b", "--json").stdout)
    assert shown["comparisons"] == [] and shown["figures"][NAME]["acc"] == totals["acc"]


def test_several_runs_have_their_differences_too(runs):
    document = card(runs / "a", runs / "b")
    own, paired = document.tables[:2]
    assert own[1][:5] == [NAME, "acc", "A: 0, B: 2", "6", "6"]
    assert paired[0][:5] == ["acc", "A", "B", "B - A", "95% interval"] and paired[1][0] == NAME
    assert any("task.shots: 0 and 2" in sentence for sentence in document.paragraphs)


def test_a_card_gathers_runs_that_pair_with_no_other(runs):
    folders = [runs / "a", runs / "c", RELEASED / "eval", RELEASED / "score", min(RUNS.iterdir())]
    document = card(*folders)
    assert [table[1][0] for table in document.tables] == [
        NAME,
        "sample-quiz",
        "texts",
        "mixed",
        "quiz",
    ]
    assert document.tables[1][1][2:5] == ["0", "none", "40"]
    assert "The protocol is default, with a window of 8." in document.paragraphs
    assert "one of lm-eval" in seqtool("compare", folders[0], folders[-1], "--no-page").stderr


def test_released_runs_make_a_card():
    assert card(RELEASED / "tasks").tables[0][1][:5] == ["quiz", "acc", "0", "none", "6"]
    assert card(RELEASED / "eval", RELEASED / "eval-tuned").tables[1][0][0] == "loss"
    assert card(RELEASED / "sft", RELEASED / "lora", "--train").tables[0][0][1:] == ["A", "B"]
