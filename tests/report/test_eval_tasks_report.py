from tests.cli import write_jsonl
from tests.report.media import chart_titles
from tests.report.pages.browser import MARKUP, Page, in_chromium
from tests.tasks import KEYS, evaluated, outcome


def test_the_worst_mistakes_show_and_users_text_stays_text(quick_model, tmp_path):
    rows = [
        {"question": f"Item {n}. {MARKUP}", "options": ["a", MARKUP + " b" * 9 * n], "answer": 1}
        for n in range(7)
    ]
    data = write_jsonl(tmp_path / "quiz.jsonl", [row | {"kind": "</svg><img>"} for row in rows])
    more = ["task.answer_is=index", "data.group_by=kind"]
    evaluated(quick_model, tmp_path / "run", f"+data={data}", *KEYS, *more)
    page = in_chromium(tmp_path / "run/report.html")
    assert not {"script", "img"} & {tag for tag, _ in page.tags} and page.faults == []
    assert page.text.index(f"Item 6. {MARKUP}") < page.text.index("Item 2.")
    assert "Item 1." not in page.text and "chance is 50.0%" in page.text


def test_the_page_states_the_shots_and_the_limit(quick_model, tmp_path):
    settings = ["task=sample-quiz", "task.shots=1", "data.limit=3"]
    shown = outcome(quick_model, tmp_path, *settings).stdout
    page = Page((tmp_path / "report.html").read_text())
    assert "shots 1 · limit 3 · " in page.text
    assert "after data.limit=3 were not scored" in shown
    assert "Accuracy by task" not in chart_titles(page)  # One task would be a single dot.
    assert max(len(line) for line in shown.splitlines() if "report.html" not in line) <= 80

    outcome(quick_model, tmp_path / "whole", "task=sample-quiz")
    assert "shots 0 · limit none · " in (tmp_path / "whole/report.html").read_text()
