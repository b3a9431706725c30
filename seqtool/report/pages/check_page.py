"""collate-check's report.html, whose size is bounded whatever the data's."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seqtool.audit.tally import Summary
from seqtool.audit.view import SequenceView
from seqtool.report import check_words as words
from seqtool.report.pages import write_page

_MOST_VIEWS, _MOST_LINES, _MOST_SEGMENTS, _MOST_TOKENS = 10, 12, 40, 200


def write_check_page(
    path: Path, summaries: Sequence[Summary], tokenizer: Any, subtitle: str
) -> None:
    def segments(line: SequenceView) -> list[tuple[str, list[str | int]]]:
        shown = [
            (segment.role, segment.text(tokenizer, _MOST_TOKENS))
            for segment in line.segments[:_MOST_SEGMENTS]
        ]
        left_out = sum(len(segment.tokens) for segment in line.segments[_MOST_SEGMENTS:])
        return [*shown, ("context", [left_out])] if left_out else shown

    write_page(
        path,
        "check.html",
        summaries=summaries,
        subtitle=subtitle,
        words=words,
        segments=segments,
        most_views=_MOST_VIEWS,
        most_lines=_MOST_LINES,
    )
