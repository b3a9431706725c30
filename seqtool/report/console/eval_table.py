"""eval-ppl's results for the console, from the content of results.json alone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from seqtool.errors import counted
from seqtool.metrics.evaluation import MAX_GROUPS, OTHER_GROUPS
from seqtool.metrics.intervals import MIN_UNITS
from seqtool.report.figures import figure, interval, label

SHOWN_GROUPS = 20

TableRow = tuple[str, bool, dict[str, Any]]  # a name, whether it is a group's, and figures


def print_results(console: Console, results: dict[str, Any]) -> None:
    table = plain_table("data", "perplexity", "95% interval", "loss", "bits/byte", "tokens")
    for name, nested, row in result_rows(results):
        table.add_row(
            "  " * nested + label(name),
            figure(row["perplexity"], 3),
            interval(row["perplexity_ci"], 2),
            figure(row["loss"]),
            figure(row["bits_per_byte"]),
            f"{row['tokens']:,}" if "tokens" in row else "",
            style=None if nested else "bold",
        )
    console.print(table)
    if "reference" in results["overall"]:
        console.print()
        console.print(_reference_table(results))
    console.print()
    for note in notes(results):
        console.print(note, style="dim")


def plain_table(first: str, *numeric: str) -> Table:
    """Where the terminal is narrow the names fold, and the numbers stay whole."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    for header in numeric:
        table.add_column(header, justify="right", no_wrap=True, overflow="fold")
    return table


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


def _reference_table(results: dict[str, Any]) -> Table:
    table = plain_table("against the reference", "loss change", "95% interval", "KL", "same top-1")
    for name, nested, row in result_rows(results):
        if reference := row.get("reference"):
            table.add_row(
                "  " * nested + label(name),
                figure(reference["loss_difference"], signed=True),
                interval(reference["loss_difference_ci"], signed=True),
                figure(reference["kl"]),
                f"{reference['top1_agreement']:.2%}",
            )
    return table
