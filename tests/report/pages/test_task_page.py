from tests.cli import write_jsonl
from tests.report.pages.browser import MARKUP, in_chromium
from tests.tasks import KEYS, evaluated


def test_the_worst_mistakes_show_and_users_text_stays_text(tiny_model, tmp_path):
    rows = [
        {"question": f"Item {n}. {MARKUP}", "options": ["a", MARKUP + " b" * 9 * n], "answer": 1}
        for n in range(7)
    ]
    data = write_jsonl(tmp_path / "quiz.jsonl", [row | {"kind": "</svg><img>"} for row in rows])
    more = ["task.answer_is=index", "data.group_by=kind"]
    evaluated(tiny_model, tmp_path / "run", f"+data={data}", *KEYS, *more)
    page = in_chromium(tmp_path / "run/report.html")
    assert not {"script", "img"} & {tag for tag, _ in page.tags} and page.faults == []
    assert page.text.index(f"Item 6. {MARKUP}") < page.text.index("Item 2.")
    assert "Item 1." not in page.text and "chance is 50.0%" in page.text
