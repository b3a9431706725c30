"""What score-logprobs shows to people: tokens in the terminal, a summary and a page."""

import json
import math
import re

import pytest

from seqtool.report.views import ShadedText
from seqtool.scoring.passages import Piece
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.report.media import printed, tiles
from tests.report.pages.browser import MARKUP, Page, in_chromium


@pytest.fixture
def score(tmp_path, quick_model):
    def run(records, *settings, command="score-logprobs"):
        data = write_jsonl(tmp_path / "rows.jsonl", records)
        given = f"+data={data}", f"model={quick_model}", f"output.dir={tmp_path / 'out'}"
        outcome = seqtool(command, *given, *settings)
        assert outcome.code == 0, outcome.stderr
        return outcome.stdout

    return run


def test_a_short_record_is_shown_token_by_token(tmp_path, score):
    records = [{"prompt": "Say:", "completion": " [red]\x1b\n🦜 hi"}]
    shown = score(records, "score.top_k=2")
    (line,) = read_jsonl(tmp_path / "out/scores.jsonl")
    rows = re.findall(r'^"(.*?)"(?: \((\d) tokens\))? +(-\d+\.\d\d) ', shown, re.MULTILINE)
    assert "".join(text for text, _, _ in rows) == " [red]\\x1b\\n🦜 hi"
    assert sum(int(count or 1) for _, count, _ in rows) == line["num_tokens"] > len(rows)
    assert float(rows[0][2]) == round(line["token_logprobs"][0], 2)
    assert re.search(r'^"Say:" +context', shown, re.MULTILINE) and "\x1b" not in shown
    assert f"{100 * math.exp(line['top_logprobs'][0][1]):.2g}%" in shown and "█" in shown
    assert score(records, "score.top_k=2") == shown  # from the stored result


@pytest.mark.parametrize("width", [40, 60, 80])
def test_a_narrow_terminal_keeps_the_tokens_whole(width):
    top = [(" alternative", -1.0), (" other", -2.0), (" third", -3.0)]
    shown = printed([ShadedText([Piece(" surprising", -11.0, 1, top)])], width)
    for text in (" surprising", *dict(top)):
        assert f'"{text}"' in shown
    assert max(map(len, shown.splitlines())) <= width


def test_five_alternatives_take_one_line_at_80_columns():
    top = [(text, -5.0) for text in (" first", " U", " New", " United", " most")]
    shown = printed([ShadedText([Piece(" sketch", -10.5, 1, top)])])
    token, alternatives = shown.rpartition("─\n")[2].splitlines()
    assert token.split()[2:] == ["-10.50", "0.0028%", "█" * 10]
    assert re.findall('"(.*?)" 0.67%', alternatives) == list(dict(top))


def test_the_page_leads_with_what_the_run_was_for(tmp_path, score, quick_model):
    def leading(records, *settings):
        shown = score(records, "output.overwrite=true", *settings)
        return shown, *next(iter(tiles(Page((tmp_path / "out/report.html").read_text())).items()))

    reference = f"reference={quick_model}"
    rollout = {"prompt_ids": [5, 6], "completion_ids": [7, 8], "logprobs": [-1.0, -2.0]}
    assert leading([rollout])[1] == "Mean gap to the sampler"
    assert leading([{"text": "Hi there"}], reference)[1] == "KL, mean"
    # A model ties with itself on every pair, and that is not a share of 0%.
    shown, *tile = leading([{"prompt": "A", "chosen": " cat", "rejected": " dog"}], reference)
    assert tile == ["DPO margin above 0", "all tied"]
    assert re.search("DPO margin above 0 +all tied\n(?! +95%)", shown)


def test_the_summary_has_the_figures_that_fit_the_data(tmp_path, score):
    def titles(records):
        shown = score(records, "output.overwrite=true").rpartition("─")[2].partition("\n\n")[0]
        return {re.split(r"\s{2,}", row.strip())[0] for row in shown.strip().splitlines()}

    always = {"records", "tokens scored", "mean log-prob a token"}
    answers = {"mean log-prob", "exp(-mean log-prob)", "greedy rate", "95% interval"}
    assert titles([{"prompt": "A", "completion": " cat"}]) == always | answers | {"bits per byte"}
    pair = {"prompt": "A", "chosen": " cat", "rejected": " dog"}
    assert titles([pair]) == always | {"mean log-prob", "chosen wins", "95% interval"}
    assert titles([{"text": "Été"}, {"text": "Hi"}]) == always | {"perplexity", "bits per byte"}
    lines = read_jsonl(tmp_path / "out/scores.jsonl")
    loss, tokens = (sum(line[key] for line in lines) for key in ("logprob", "num_tokens"))
    summary = json.loads((tmp_path / "out/run.json").read_text())["summary"]
    assert summary["perplexity"] == pytest.approx(math.exp(-loss / tokens))
    assert summary["bits_per_byte"] == pytest.approx(-loss / math.log(2) / 7)


def test_the_page_shows_the_extremes_as_text_and_gives_way_to_another(tmp_path, score):
    records = [{"text": f"{MARKUP} {n}" * (1 + n % 2), "id": f"<i>{n}"} for n in range(14)]
    assert "surprise" not in score(records, "score.top_k=2", "data.group_by=id")
    page = in_chromium(tmp_path / "out/report.html")
    assert page.faults == [] and MARKUP in page.text
    assert not {"script", "img", "i"} & {tag for tag, _ in page.tags}
    lines = read_jsonl(tmp_path / "out/scores.jsonl")
    lines.sort(key=lambda line: line["logprob"] / line["num_tokens"])
    for title, line in (("Highest loss", lines[0]), ("Lowest loss", lines[-1])):
        assert re.search(r"index (\d+)", page.text.partition(title)[2])[1] == str(line["index"])

    written = (tmp_path / "out/report.html").read_text()
    score(records[:1], command="eval-ppl")
    assert (tmp_path / "out/scores.html").read_text() == written
    assert "scores.html" in score(records[:1], "output.overwrite=true")
    assert "Perplexity of" in (tmp_path / "out/report.html").read_text()
