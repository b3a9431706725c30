"""What collate-check's console and page both say."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from seqtool.audit.tally import Summary
from seqtool.audit.view import SequenceView
from seqtool.errors import counted
from seqtool.report.formats import label

_MOST_COLUMNS = 20


def verdict(summaries: Sequence[Summary]) -> tuple[str, str]:
    """The worst severity found, or "good", and a sentence."""
    errors, warnings = (
        sum(summary.count(severity) for summary in summaries) for severity in ("error", "warning")
    )
    records = counted(sum(summary.stats["records"] for summary in summaries), "record")
    if errors:
        found = f"{counted(errors, 'error')} and {counted(warnings, 'warning')}"
        return "error", f"Failed: {found} in {records}."
    if warnings:
        return "warning", f"Passed, with {counted(warnings, 'warning')} in {records}."
    return "good", f"Passed: nothing found in {records}."


def row_list(rows: Sequence[int | str], most: int) -> str:
    more = f" and {len(rows) - most:,} more" if len(rows) > most else ""
    return ", ".join(map(str, rows[:most])) + more


def distinct_cases(finding: dict[str, Any]) -> list[dict[str, Any]]:
    """The finding's examples, less those that repeat an earlier one's detail."""
    cases: dict[str, dict[str, Any]] = {}
    for case in finding["examples"]:
        cases.setdefault(case["detail"], case)
    return list(cases.values())


def figures(stats: dict[str, Any]) -> list[tuple[str, str]]:
    """The statistics as labels and phrases."""
    batches = "1 batch" if stats["batches"] == 1 else f"{stats['batches']:,} batches"
    sequences = f"{counted(stats['sequences'], 'sequence')} in {batches}"
    if unused := stats["unused_sequences"]:
        used = stats["sequences"] - unused
        sequences = f"{counted(used, 'sequence')} in {batches}, and {unused:,} not trained on"
    bad = f" ({stats['bad_records']:,} unusable)" if stats["bad_records"] else ""
    lines = [("Records", f"{stats['records']:,}{bad}, as {sequences}")]
    for title, key in (("Read", "read"), ("Not read", "unread")):
        if names := [label(name, 40) for name in stats["columns"][key]]:
            lines.append((title, row_list(names, _MOST_COLUMNS)))
    if not stats["tokens"]:
        return lines
    share = f"{stats['target_share']:.1%}"
    targets = f"{stats['target_tokens']:,} of {stats['tokens']:,} tokens ({share})"
    trained = stats["target_tokens"] - stats["unused_target_tokens"]
    lines.append(("Targets", targets + f", of which {trained:,} are trained on" * bool(unused)))
    if weights := stats["weights"]:
        lines.append(("Weights", weights_phrase(weights)))
    wastes = groupby(stats["padding_waste"].items(), key=lambda item: item[1])
    phrases = (f"{waste:.1%} under {', '.join(dict(same))}" for waste, same in wastes)
    lines.append(("Padding", "; ".join(phrases)))
    if sharing := stats["prefix_sharing"]:
        saved = f"{counted(sharing['tokens'], 'position')} ({sharing['share']:.1%})"
        lines.append(("Sharing", f"computing each prefix once saves {saved} when packed"))
    if "regions" in stats:
        lost = f"collator.regions=min loses {stats['regions_lost_under_min']:,}"
        lines.append(("Regions", f"{stats['regions']:,}, of which {lost}"))
    lengths = "{min:,} to {max:,} tokens; median {median:,}, 95th percentile {p95:,}"
    return [*lines, ("Lengths", lengths.format(**stats["lengths"]))]


def weights_phrase(weights: dict[str, Any]) -> str:
    """The weights' range, and how to ignore the column in case it is no weight for the loss."""
    span = " to ".join(dict.fromkeys(f"{weights[end]:,g}" for end in ("min", "max")))
    return (
        f"{span} in {counted(weights['records'], 'record')}; "
        "data.columns.weight=none ignores the records' weight column"
    )


def bars(stats: dict[str, Any]) -> list[tuple[str, int, float]]:
    """The histogram: each bar's label, its count, and its share of the tallest."""
    histogram = stats["lengths"]["histogram"] if stats["lengths"] else []
    tallest = max((bar["count"] for bar in histogram), default=1)
    return [
        (
            "–".join(f"{end:,}" for end in dict.fromkeys((bar["from"], bar["to"]))),
            bar["count"],
            bar["count"] / tallest,
        )
        for bar in histogram
    ]


def line_heading(line: SequenceView) -> str:
    tokens = counted(line.count("context", "shared", "target"), "token")
    return f"{line.name}: {tokens}, {counted(line.count('target'), 'target')}"


def excerpt(lines: Sequence[SequenceView], most: int) -> list[SequenceView]:
    """The sequences of the earliest rows, and the last one, which has the most padding."""
    earliest = sorted(range(len(lines) - 1), key=lambda place: lines[place].row)[: most - 1]
    return [*(lines[place] for place in sorted(earliest)), *lines[-1:]]
