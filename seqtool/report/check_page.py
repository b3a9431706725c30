"""collate-check's report.html, whose size is bounded whatever the data's."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seqtool.audit.summary import Summary
from seqtool.audit.view import Line
from seqtool.report import check_words as words
from seqtool.report.html import write_page

_MOST_VIEWS, _MOST_LINES, _MOST_RUNS, _MOST_TOKENS = 10, 12, 40, 200


def write_check_page(
    path: Path, summaries: Sequence[Summary], tokenizer: Any, subtitle: str
) -> None:
    def runs(line: Line) -> list[tuple[str, list[str | int]]]:
        shown = [(run.role, run.text(tokenizer, _MOST_TOKENS)) for run in line.runs[:_MOST_RUNS]]
        left_out = sum(len(run.tokens) for run in line.runs[_MOST_RUNS:])
        return [*shown, ("context", [left_out])] if left_out else shown

    write_page(
        path,
        "check.html",
        summaries=summaries,
        subtitle=subtitle,
        words=words,
        runs=runs,
        most_views=_MOST_VIEWS,
        most_lines=_MOST_LINES,
    )
