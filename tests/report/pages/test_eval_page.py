import io
import math
import re

import numpy as np
import pytest
from rich.console import Console

from seqtool.config import IntervalConfig
from seqtool.metrics.evaluation import Evaluation
from seqtool.metrics.extremes import Excerpt
from seqtool.report.console.eval_table import notes, print_results
from seqtool.report.pages.eval_page import pieces, write_report
from tests import models
from tests.metrics.records import document, part, record
from tests.report.pages.browser import MARKUP, Page, in_chromium


def evaluate(records, name="data"):
    evaluation = Evaluation({name: "kind"}, IntervalConfig(), 0)
    for scored in records:
        evaluation.add(name, scored)
    return evaluation


def report(folder, evaluation, tokenizer=None, model="model"):
    path = folder / "report.html"
    setup = {"model": model, "data": "data"}
    write_report(path, evaluation.result(), evaluation.extremes, tokenizer, setup)
    return path


def test_users_text_stays_text_in_a_browser(tmp_path):
    tokenizer = models.tokenizer(models.GPT2)
    ids = tokenizer.encode(MARKUP + " 日本語 🙂")
    scored = document([6.0] * len(ids), kind="</svg><img src=x>")
    scored.encoded.parts[0].examples[0].tokens[1:] = ids
    scored.encoded.row.place = "<b><img src=x>"
    page = in_chromium(report(tmp_path, evaluate([scored], MARKUP), tokenizer, MARKUP))

    names = [tag for tag, _ in page.tags]
    assert not {"script", "img", "link"} & set(names)
    assert names.count("figure") == 2 and page.faults == []
    assert MARKUP + " 日本語 🙂" in page.text
    assert page.text.count("</svg><img src=x>") == 2  # in the table and in the plot
    assert f"{math.exp(6):.2f}" in page.text
    shaded = [attributes for _, attributes in page.tags if attributes.get("class") == "token"]
    assert (shaded[0]["style"], shaded[0]["title"]) == ("--surprise: 0.40", "6.00 nats")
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
    assert sum(piece.loss or 0 for piece in found) == len(ids) - 1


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
    assert list(notes(evaluate(records).result())) == [
        "The interval is over 7 documents.",
        "Under 5 documents, so an interval over windows: 1 group.",
        "Under 5 documents, so no interval: 1 group.",
    ]


def test_the_console_table_keeps_its_numbers_whole_at_80_columns():
    records = [document([5.0 + n % 3] * 100, kind="[red]\x1b[2J" + "x" * 90) for n in range(12)]
    results = evaluate(records, "a-data-set-with-a-name-that-is-much-too-long-to-fit").result()
    console = Console(file=io.StringIO(), width=80, markup=False)
    print_results(console, results)
    printed = console.file.getvalue()
    lower, upper = results["overall"]["perplexity_ci"]
    assert re.search(rf"403\.429 +{lower:.2f} to {upper:.2f} +6\.0000 +2\.1640 +1,200", printed)
    assert "[red]" in printed and "\x1b" not in printed
