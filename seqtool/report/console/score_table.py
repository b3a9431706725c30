"""The console summary of score-logprobs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich import box
from rich.table import Table

from seqtool.report.console.eval_table import SHOWN_GROUPS, plain_table
from seqtool.report.figures import label, printable
from seqtool.types import SCORE_COLUMNS

_ROWS = {
    "records": ("records", ","),
    "skipped": ("skipped", ","),
    "tokens": ("tokens scored", ","),
    "mean_logprob": ("mean log-prob", ".4f"),
    "score_perplexity": ("exp(-mean log-prob)", ".6g"),
    "mean_token_logprob": ("mean log-prob a token", ".4f"),
    "greedy_rate": ("greedy rate", ".2%"),
    "chosen_win_rate": ("chosen wins", ".2%"),
    "accuracy": ("accuracy", ".2%"),
    "accuracy_normalised": ("accuracy, length-normalised", ".2%"),
    "unranked": ("not ranked: a side is empty", ","),
}
_GROUP_KEYS = ("records", "tokens", "mean_token_logprob", "chosen_win_rate", "accuracy")
_LAST_ROWS = {
    "loss_difference": ("loss minus the reference's", "+.4g"),
    "dpo_margin": ("mean DPO margin", "+.4f"),
    "dpo_accuracy": ("DPO margin above 0", ".2%"),
    "sampler_mean_gap": ("mean gap to the sampler", ".3g"),
    "sampler_max_gap": ("largest gap to the sampler", ".3g"),
    "sampler_kl": ("KL(sampler || model)", ".3g"),
    "importance_ratio_range": ("importance ratio", ".5g"),
}


def score_table(summaries: dict[str, dict[str, Any]]) -> Table:
    """A column for each data set."""
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in summaries:
        table.add_column(printable(name), justify="right", overflow="fold")
    means = dict(column.mean for column in SCORE_COLUMNS.values() if column.mean)
    for key, (title, style) in {**_ROWS, **means, **_LAST_ROWS}.items():
        # exp(-mean log-prob) is LAMBADA's perplexity, and means nothing for long targets.
        if key == "score_perplexity" and all(
            s["tokens"] > 4 * s["scores"] for s in summaries.values()
        ):
            continue
        if any(key in summary for summary in summaries.values()):
            table.add_row(title, *(_cell(s.get(key), style) for s in summaries.values()))
        if any(f"{key}_ci" in summary for summary in summaries.values()):
            ends = (_cell(summary.get(f"{key}_ci"), ".1%") for summary in summaries.values())
            table.add_row("  95% interval", *ends, style="dim")
    for flag in sorted({flag for summary in summaries.values() for flag in summary["flags"]}):
        counts = (_cell(summary["flags"].get(flag), ",") for summary in summaries.values())
        table.add_row(f"flagged {flag}", *counts, style="yellow")
    return table


def group_tables(summaries: dict[str, dict[str, Any]]) -> Iterator[Table]:
    """For each data set with `data.group_by`, a row for each of its largest groups."""
    for name, summary in summaries.items():
        groups = summary.get("groups", {})
        shown = {key: _ROWS[key] for key in _GROUP_KEYS if key in summary}
        table = plain_table(label(name), *(title for title, _ in shown.values()))
        for group in sorted(sorted(groups, key=lambda g: -groups[g]["tokens"])[:SHOWN_GROUPS]):
            cells = (_cell(groups[group].get(key), style) for key, (_, style) in shown.items())
            table.add_row(label(group), *cells)
        if groups:
            yield table


def _cell(value: Any, style: str) -> str:
    if isinstance(value, list):
        return " to ".join(_cell(end, style) for end in value)
    return "-" if value is None else format(value, style)
