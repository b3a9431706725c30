"""compare's console output for the checkpoints of a run."""

import json
import re
import shutil
from pathlib import Path

from tests.cli import seqtool
from tests.report.pages.browser import Page

RELEASED = Path(__file__).parents[1] / "released/v1/finished"


def test_checkpoints_share_one_table_in_the_order_of_their_steps(tmp_path):
    for job, (source, step) in enumerate([("eval", 0), ("eval-tuned", 20), ("eval", 10)]):
        record = shutil.copytree(RELEASED / source, tmp_path / str(job)) / "results.json"
        content = json.loads(record.read_text())
        content["config"]["logger"]["step"] = step
        record.write_text(json.dumps(content))
    text = seqtool("compare", tmp_path).stdout
    tuned, _ = json.loads(seqtool("compare", tmp_path, "--json").stdout)["comparisons"]
    rows = re.findall(r"^([ABC]) +(\d+) +(\d\.\d{4})(.*)", text, re.MULTILINE)[-3:]
    assert [row[:2] for row in rows] == [("A", "0"), ("C", "10"), ("B", "20")]
    assert rows[2][2] == f"{tuned['loss']:.4f}" and rows[2][3].endswith("best")
    assert f"{-tuned['loss_difference']:+.4f}" in rows[0][3] and rows[1][3] == rows[0][3]
    assert "moved most" not in text
    against_first = Page((tmp_path / "compare.html").read_text()).text.split("Minus A")[-1]
    assert f"{tuned['loss_difference']:+.4f}" in against_first and "equal" in against_first
