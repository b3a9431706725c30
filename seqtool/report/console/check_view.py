"""collate-check in a terminal. Tokens are labelled by role, so colour only adds to the view."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from seqtool.audit.clean import Cleaned
from seqtool.audit.tally import Summary
from seqtool.audit.view import Segment, View
from seqtool.errors import counted
from seqtool.messages import printable
from seqtool.report import check_words as words
from seqtool.report.console import results_console

_STYLES = {
    "context": "",
    "shared": "cyan",
    "target": "bold green",
    "padding": "dim",
    "scored padding": "bold red",
    "error": "bold red",
    "warning": "bold yellow",
    "good": "bold green",
}
_MOST_LINES, _MOST_SEGMENTS, _MOST_TOKENS = 3, 8, 24  # of a batch, of a line and of a segment
_MOST_CASES, _MOST_ROWS = 3, 12
_BAR_WIDTH = 30


def print_check(summaries: Sequence[Summary], tokenizer: Any, files: Sequence[Path]) -> None:
    """The findings come last, where a long output leaves the eye."""
    console = results_console()
    for summary in summaries:
        if len(summaries) > 1:
            console.print(f"\nData set {printable(summary.name)}", style="bold underline")
        for shown in summary.shown:
            _print_shown(console, shown, tokenizer)
        console.print()
        console.print(_figures(summary.stats, console))
        for finding in summary.findings:
            heading = f" {finding['rule']}: {counted(finding['count'], 'row')}"
            label = (finding["severity"], _STYLES[finding["severity"]])
            console.print(Text.assemble("\n", label, (heading, "bold")))
            console.print(Padding.indent(_finding(finding), 2))
    severity, sentence = words.verdict(summaries)
    console.print(f"\n{sentence}", style=_STYLES[severity])
    rows = [finding["rows"][0] for summary in summaries for finding in summary.findings]
    if rows and not any(shown.whole for summary in summaries for shown in summary.shown):
        console.print(f"To see a row in full, add 'check.rows=[{rows[0]}]'.")
    console.print(printable(f"Wrote {' and '.join(map(str, files))}"), soft_wrap=True)


def print_cleaned(cleaned: Cleaned) -> None:
    """What else there is to know of the clean file, and last what was written."""
    console, data, files = results_console(), cleaned.data, cleaned.files
    notes = []
    if cleaned.kept + cleaned.left_out == data.limit:
        notes.append(f"Any records after data.limit={data.limit} are in neither file.")
    if cleaned.not_copied:
        notes.append(
            f"{files.left_out} has only the place of {counted(cleaned.not_copied, 'record')}, "
            "which could not be copied."
        )
    unfit = ["data.format"] * (data.format not in ("auto", "json", "jsonl", "harmony"))
    if unfit := unfit + ["data.encoding"] * bool(data.encoding):
        notes.append(f"{files.clean} is JSONL in UTF-8. Read it without {' or '.join(unfit)}.")
    if len(cleaned.image_folders) > 1:
        notes.append(
            f"The records come from several folders, so relative image paths do not hold in "
            f"{files.clean}. If it has any, clean each folder's files as a data set of their own."
        )
    elif files.images.exists():
        notes.append(
            f"Relative image paths in {files.clean} still start from {min(cleaned.image_folders)}. "
            f"Keep {files.images.name} beside it, or move it into that folder."
        )
    for note in notes:
        console.print(printable(note), soft_wrap=True, style="yellow")
    written = (
        f"Wrote {files.clean} ({counted(cleaned.kept, 'record')}) and "
        f"{files.left_out} ({counted(cleaned.left_out, 'record')})"
    )
    console.print(printable(written), soft_wrap=True)


def _grid(label_width: int | None = None) -> Table:
    label = Column(style="dim", no_wrap=True, min_width=label_width)
    return Table.grid(label, Column(overflow="fold"), padding=(0, 2))


def _print_shown(console: Console, shown: View, tokenizer: Any) -> None:
    lines = shown.lines if shown.whole else words.excerpt(shown.lines, _MOST_LINES)
    part = f" (showing {len(lines)})" if len(lines) < len(shown.lines) else ""
    console.print(f"\n{printable(shown.title)}{part}", style="bold")
    for line in lines:
        console.print(f"  {words.line_heading(line)}")
        table = _grid(len("context"))
        surplus = len(line.segments) - _MOST_SEGMENTS
        hidden = range(surplus if surplus > 1 and not shown.whole else 0)
        for place, segment in enumerate(line.segments, -_MOST_SEGMENTS // 2):
            if place not in hidden:
                table.add_row(
                    segment.role,
                    _segment(segment, tokenizer, None if shown.whole else _MOST_TOKENS),
                )
            elif place == 0:
                table.add_row("", Text(f"({counted(len(hidden), 'more run')})", "dim"))
        console.print(Padding.indent(table, 4))


def _segment(segment: Segment, tokenizer: Any, most: int | None) -> Text:
    """In quotes, so that the spaces at a mask's edges show."""
    pieces = []
    for piece in segment.text(tokenizer, most):
        if isinstance(piece, int):
            pieces.append(Text(f"({counted(piece, 'more token')})", "dim"))
        else:
            spelled = piece.replace("\\", "\\\\").replace("\n", "\\n").replace("\t", "\\t")
            pieces.append(Text(f'"{printable(spelled)}"', _STYLES[segment.role]))
    return Text(" ").join(pieces)


def _figures(stats: dict[str, Any], console: Console) -> Table:
    table = _grid()
    for label, phrase in words.figures(stats):
        table.add_row(label, Text(phrase))
    histogram = Table.grid(Column(justify="right"), Column(justify="right"), "", padding=(0, 1))
    block = "#" if console.options.ascii_only else "█"
    for label, count, share in words.bars(stats):
        bar = Text(block * math.ceil(share * _BAR_WIDTH), "blue")
        histogram.add_row(Text(label, "dim"), f"{count:,}", bar)
    if histogram.rows:
        table.add_row("", histogram)
    return table


def _finding(finding: dict[str, Any]) -> Table:
    table = _grid()
    if finding["count"] > 1:
        table.add_row("rows", words.row_list(finding["rows"], _MOST_ROWS))
    for case in words.distinct_cases(finding)[:_MOST_CASES]:
        place = f" ({case['place']})" if case["place"] else ""
        detail = Text.assemble(printable(case["detail"]), (printable(place), "dim"))
        table.add_row(f"row {case['row']}", detail)
    table.add_row("fix", Text(finding["hint"]))
    return table
