"""eval-ppl's results for the console, from the content of results.json alone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import Console

from seqtool.errors import counted
from seqtool.metrics.evaluation import MAX_GROUPS, OTHER_GROUPS
from seqtool.metrics.intervals import MIN_UNITS
from seqtool.report.console.reference_table import breakdown_table, reference_table
from seqtool.report.console.tables import TableRow as TableRow
from seqtool.report.console.tables import plain_table as plain_table
from seqtool.report.formats import figure, interval, label

SHOWN_GROUPS = 20


def print_results(console: Console, results: dict[str, Any]) -> None:
    rows = list(result_rows(results))
    has_intervals = any(row["perplexity_ci"] for _, _, row in rows)
    ends = ["95% interval"] * has_intervals
    table = plain_table("data", "perplexity", *ends, "loss", "bits/byte", "tokens")
    for name, nested, row in rows:
        table.add_row(
            "  " * nested + label(name),
            figure(row["perplexity"], 3),
            *[interval(row["perplexity_ci"], 2)] * has_intervals,
            figure(row["loss"]),
            figure(row["bits_per_byte"]),
            f"{row['tokens']:,}" if "tokens" in row else "",
            style=None if nested else "bold",
        )
    console.print(table)
    if "reference" in results["overall"]:
        console.print()
        console.print(reference_table(results["overall"]["reference"]))
        if len(rows) > 1:
            console.print()
            console.print(breakdown_table(rows))
    console.print()
    for note in notes(results):
        console.print(note, style="dim")


def result_rows(results: dict[str, Any]) -> Iterator[TableRow]:
    """The data sets, their largest groups and the averages."""
    yield from rows_by_set(results["datasets"], "tokens")
    if len(results["datasets"]) > 1:
        yield "micro average", False, results["overall"]
        yield "macro average", False, results["macro"]


def rows_by_set(datasets: dict[str, Any], size: str) -> Iterator[TableRow]:
    """Each data set, then those of its groups that are largest by the key `size`."""
    for name, result in datasets.items():
        yield name, False, result
        groups = result["groups"]
        largest = sorted(groups, key=lambda group: -groups[group][size])[:SHOWN_GROUPS]
        yield from ((group, True, groups[group]) for group in sorted(largest))


def notes(results: dict[str, Any]) -> Iterator[str]:
    """What a reader must know about each data set's figures, a sentence at a time."""
    for name, result in results["datasets"].items():
        prefix = f"{label(name)}: " if len(results["datasets"]) > 1 else ""
        yield from (prefix + note for note in _notes(result))


def small_groups(groups: dict[str, Any]) -> Iterator[str]:
    units = [group["interval"]["unit"] for group in groups.values()]
    for unit, outcome in (("window", "an interval over windows"), (None, "no interval")):
        if count := units.count(unit):
            yield f"Under {MIN_UNITS} documents, so {outcome}: {counted(count, 'group')}."


def _notes(result: dict[str, Any]) -> Iterator[str]:
    basis, documents = result["interval"], counted(result["documents"], "document")
    if basis["unit"] == "document":
        yield f"The interval is over {documents}."
    elif basis["unit"] == "window":
        yield f"The interval is over {basis['units']:,} windows of {documents}: {basis['reason']}."
    elif result["sequences"] == 1:
        yield f"No interval: it takes {MIN_UNITS} documents, and this is a single short one."
    else:
        yield f"No interval: {basis['reason']}."
    if result["perplexity"] is None:
        yield "The perplexity is too large for a float."
    for unit in ("sequences", "tokens"):
        ends = [result[f"loss_{unit}_lower_95"], result[f"loss_{unit}_upper_95"]]
        if None not in ends:
            yield f"Loss by a bootstrap over {unit}: {interval(ends)}."
    for channel, own in list(result.get("channels", {}).items())[:SHOWN_GROUPS]:
        tokens = counted(own["tokens"], "token")
        yield f"Channel {label(channel)}: loss {figure(own['loss'])} on {tokens}."
    yield from small_groups(result["groups"])
    if (hidden := len(result["groups"]) - SHOWN_GROUPS) > 0:
        yield f"results.json has {counted(hidden, 'smaller group')} too."
    if len(result["groups"]) > MAX_GROUPS:
        yield f"Groups after the first {MAX_GROUPS:,} are pooled as {OTHER_GROUPS}."
    yield from flag_notes(result["flags"])


def flag_notes(flags: dict[str, Any]) -> Iterator[str]:
    for flag, found in flags.items():
        rows = ", ".join(map(str, found["rows"][:5])) + (", ..." if found["count"] > 5 else "")
        what = "Skipped as bad" if flag == "bad-record" else f"Flagged {flag}"
        yield f"{what}: {counted(found['count'], 'record')} (index {rows})."
