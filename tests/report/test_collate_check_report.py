from tests.audit.direct import collate_check
from tests.cli import write_jsonl
from tests.report.pages.browser import MARKUP, in_chromium


def test_findings_and_masks_fit_the_page_and_users_text_stays_text(quick_model, tmp_path):
    rows = [{"prompt": f"Item {n}.", "completion": f" {MARKUP}" + " b" * 9 * n} for n in range(4)]
    rows += [rows[0], {"x" * 120 + MARKUP: 1}]
    data = write_jsonl(tmp_path / f"{'long_name' * 8}.jsonl", rows)
    collate_check(f"data={data}", f"model={quick_model}", f"output.dir={tmp_path / 'run'}")
    page = in_chromium(tmp_path / "run/report.html")
    assert not {"script", "img"} & {tag for tag, _ in page.tags} and page.faults == []
    assert '<span class="target"> &lt;/script&gt;' in page.source
    assert "duplicate: 1 row" in page.text and "Failed" in page.text
