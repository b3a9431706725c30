import math
import re
from pathlib import Path

import numpy as np
import pytest
from rich.cells import cell_len

from seqtool.config import IntervalConfig
from seqtool.metrics.evaluation import Evaluation
from seqtool.metrics.extremes import Excerpt
from seqtool.report.eval_ppl import caveats, eval_ppl_report, pieces
from seqtool.report.pages.render import write_page
from tests import models
from tests.metrics.records import document, part, record
from tests.report.media import chart_titles, page_of, printed, tiles
from tests.report.pages.browser import MARKUP, Page, in_chromium


def evaluate(records, name="data"):
    evaluation = Evaluation({name: "kind"}, IntervalConfig(), 0)
    for scored in records:
        evaluation.add_block(name, [scored])
    return evaluation


def report(folder, evaluation, tokenizer=None, model="model"):
    path = folder / "report.html"
    setup = {"model": model, "data": "data"}
    results = evaluation.result()
    write_page(path, eval_ppl_report(results, setup, path, evaluation.extremes, tokenizer))
    return path


def stored_report(results):
    return eval_ppl_report(results, {"model": "m", "data": "data"}, Path("report.html"))


def test_users_text_stays_text_in_a_browser(tmp_path):
    tokenizer = models.tokenizer(models.GPT2)
    ids = tokenizer.encode(MARKUP + " 日本語 🙂")
    scored = document([6.0] * len(ids), kind="</svg><img src=x>")
    scored.encoded.parts[0].examples[0].tokens[1:] = ids
    scored.encoded.row.place = "<b><img src=x>"
    other = document([6.0], kind="other")
    page = in_chromium(report(tmp_path, evaluate([scored, other], MARKUP), tokenizer, MARKUP))

    names = [tag for tag, _ in page.tags]
    assert not {"script", "img", "link"} & set(names)
    assert names.count("figure") == 2 and page.faults == []
    assert MARKUP + " 日本語 🙂" in page.text
    assert page.text.count("</svg><img src=x>") == 2  # in the table and in the plot
    assert f"{math.exp(6):.3f}" in page.text
    shaded = [attributes for _, attributes in page.tags if attributes.get("class") == "token"]
    assert (shaded[0]["style"], shaded[0]["title"]) == ("--surprise: 0.40", "6.00 nats, 0.25%")
    assert any("default-src 'none'" in own.get("content", "") for _, own in page.tags)


def test_the_size_is_bounded(tmp_path):
    random = np.random.default_rng(0)
    records = [document(random.random(20), kind=f"{n}" * 500) for n in range(1500)]
    records += [document([loss] * 50_000) for loss in (0.0, 9.0) * 4]
    assert report(tmp_path, evaluate(records)).stat().st_size < 200_000


@pytest.mark.parametrize("name", [models.GPT2, models.SMOL])
def test_pieces_rebuild_the_text_and_keep_every_loss(name):
    tokenizer, text = models.tokenizer(name), "Naïve , 東京タワー 👩‍👩‍👧 \ufffd isn't\n  done ."
    ids = tokenizer.encode(text)
    found = pieces(Excerpt("", "", 0, 0, ids, [None] + [1.0] * (len(ids) - 1)), tokenizer)
    assert "".join(piece.text for piece in found) == text
    assert -sum(piece.logprob or 0 for piece in found) == len(ids) - 1


def test_pieces_keep_the_spaces_that_sentencepiece_strips():
    from tokenizers import Tokenizer, decoders
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(WordLevel({"▁The": 0, "▁sky": 1, "line": 2}, unk_token="line"))
    core.decoder = decoders.Metaspace()
    excerpt = Excerpt("", "", 0, 0, [0, 1, 2], [None, 1.0, 2.0])
    found = pieces(excerpt, PreTrainedTokenizerFast(tokenizer_object=core))
    assert [piece.text for piece in found] == [" The", " sky", "line"]


@pytest.mark.parametrize("loss", [0.0, 800.0])
def test_extreme_losses_still_make_a_page(tmp_path, loss):
    page = Page(report(tmp_path, evaluate([document([loss])] * 6)).read_text())
    assert f"{loss:.4f}" in page.text
    assert not re.search(r"\b(nan|inf|None)\b", page.text + str(page.tags))


def test_a_window_is_shown_under_its_own_loss(tmp_path):
    scored = record(part([[2.0] * 20, [9.0] * 20, [1.0] * 20]))
    text = Page(report(tmp_path, evaluate([scored])).read_text()).text
    assert text.count("document's loss 4.000 · 60 tokens") == 2
    assert "Its hardest window, 2 of 3, has loss 9.000 on 20 tokens" in text
    assert "Its easiest window, 3 of 3, has loss 1.000 on 20 tokens" in text
    text = Page(report(tmp_path, evaluate([scored, document([3.0] * 20)])).read_text()).text
    assert text.count("document's loss 4.000") == 1 and "Easiest loss 3.000" in text


def test_a_group_whose_interval_is_not_by_document_says_so():
    records = [document([1.0], kind="many")] * 5 + [document([1.0], kind="one")]
    records.append(record(part([[1.0]] * 5), kind="long"))
    assert caveats(evaluate(records).result()["datasets"]["data"]) == [
        "The interval is over 7 documents.",
        "Under 5 documents, so an interval over windows: 1 group.",
        "Under 5 documents, so no interval: 1 group.",
    ]


def test_the_console_table_keeps_its_numbers_whole_at_80_columns():
    records = [document([5.0 + n % 3] * 100, kind="[red]\x1b[2J" + "x" * 90) for n in range(12)]
    results = evaluate(records, "a-data-set-with-a-name-that-is-much-too-long-to-fit").result()
    shown = printed(stored_report(results).views)
    lower, upper = results["overall"]["perplexity_ci"]
    assert re.search(rf"403\.429 +{lower:.2f} to {upper:.2f} +6\.0000 +2\.1640 +1,200", shown)
    assert "[red]" in shown and "\x1b" not in shown
    assert max(map(cell_len, shown.splitlines())) <= 80


def test_any_declared_figure_in_the_result_shows_with_its_label_and_direction():
    results = evaluate([document([2.0] * 4)] * 6).result()
    # eval-ppl does not compute this figure, so its report cannot know it by name.
    for result in (results["overall"], results["datasets"]["data"]):
        result["greedy_rate"] = 0.125
    report = stored_report(results)
    for shown in (printed(report.views), page_of(report).text):
        assert "12.50%" in shown and "Higher is better: greedy rate." in shown
        assert "Lower is better" not in shown  # Everyone knows it of a loss.
    assert tiles(page_of(report))["Greedy rate"] == "12.50%"


def test_with_a_reference_the_comparison_comes_first():
    records = [document([2.0, 3.0, 4.0]) for _ in range(6)]
    for scored in records:
        (scores,) = scored.scores
        scores.reference_logprobs = scores.logprobs + 0.5
        scores.kl = np.full(3, 0.25, np.float32)
        scores.top1_agrees = np.ones(3, bool)
    report = stored_report(evaluate(records).result())
    page = page_of(report)
    assert list(tiles(page).items())[:2] == [
        ("KL, mean", "0.250000"),
        ("Same top token", "100.00%"),
    ]
    assert page.source.index('id="reference"') < page.source.index('id="results"')
    assert printed(report.views).startswith("against the reference")
    assert re.search(r"KL, mean +0\.250000 ", printed(report.views))
    assert page.text.count("Against the reference") == 1
    for shown in (printed(report.views), page.text):
        assert "Lower is better: probability change, RMS." in shown


def test_a_chart_of_a_single_dot_is_left_out():
    def charts(records):
        return chart_titles(page_of(stored_report(evaluate(records).result())))

    assert charts([document([1.0], kind="a")] * 2) == []
    assert charts([document([1.0], kind="a"), document([1.0, 2.0], kind="b")]) == [
        "Loss by group",
        "Loss by position in the context",
    ]
