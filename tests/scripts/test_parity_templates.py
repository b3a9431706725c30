"""The oracle for stock templates accepts right masks, and notices wrong ones."""

from scripts.parity.templates import judge_all
from seqtool.data.chat.turns import TurnFinder
from seqtool.errors import BadRecord
from tests.chat_templates import STYLES, stock, tokenizer_with


def outcomes(styles, twins=True):
    sources = {style: stock(style) for style in styles}
    sources |= {f"{style}_training": STYLES[style] for style in styles if twins}
    return judge_all(sources, tokenizer_with("chatml"))


def test_the_styles_are_right():
    verdicts = outcomes(STYLES)
    assert {v.outcome for v in verdicts.values()} == {"right", "flagged", "rightly refused"}
    assert all(verdicts[style, "plain"] == ("right", "", True) for style in STYLES)


def test_a_scored_header_is_wrong_by_the_twin_and_by_the_prompt(monkeypatch):
    start = TurnFinder._start
    monkeypatch.setattr(TurnFinder, "_start", lambda *given: start(*given) - 3)
    assert "the twin has" in outcomes(["chatml"])["chatml", "plain"].why
    assert "after the prompt" in outcomes(["chatml"], twins=False)["chatml", "plain"].why


def test_a_needless_refusal_is_noticed(monkeypatch):
    def refuse(*_):
        raise BadRecord("no")

    monkeypatch.setattr(TurnFinder, "find", refuse)
    verdicts = outcomes(["chatml"])
    assert verdicts["chatml", "plain"].outcome == "wrongly refused"
    assert verdicts["chatml", "call"].outcome == "rightly refused"
