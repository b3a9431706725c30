"""Each training set's share, at the start of a run and in its result."""

import re

from tests.cli import read_jsonl, seqtool
from tests.report.pages.browser import Page
from tests.training.plain import record


def test_each_sets_share_is_shown_and_stored(llama, pairs, held, tmp_path):
    sets = {"few": pairs, "many": held}
    given = [f"data.sets.{name}={path}" for name, path in sets.items()]
    shown = seqtool("train", f"model={llama}", f"output.dir={tmp_path}", *given, "train.epochs=2")
    tokens = {}
    for name, path in sets.items():  # Each word is a target, and so is the EOS after them.
        tokens[name] = 2 * sum(len(pair["chosen"].split()) + 1 for pair in read_jsonl(path))
    expected = {name: {"tokens": count, "epochs": 2} for name, count in tokens.items()}
    assert record(tmp_path)["result"]["sets"] == expected

    row = rf"few\s*{tokens['few']}\s*{tokens['few'] / sum(tokens.values()):.1%}\s*2.00"
    page = Page((tmp_path / "report.html").read_text())
    assert all(re.search(row, text) for text in (shown.stderr, shown.stdout, page.text))
