"""The console summary of score-logprobs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich import box
from rich.table import Table

from seqtool.messages import printable
from seqtool.report.console.eval_table import SHOWN_GROUPS, plain_table
from seqtool.report.formats import label
from seqtool.types import SCORE_COLUMNS

Summaries = dict[str, dict[str, Any]]  # by data set

_SHORT_ANSWER = 4  # tokens
_ROWS = {
    "records": ("records", ","),
    "skipped": ("skipped", ","),
    "tokens": ("tokens scored", ","),
    "mean_logprob": ("mean log-prob", ".4f"),
    "score_perplexity": ("exp(-mean log-prob)", ".6g"),
    "mean_token_logprob": ("mean log-prob a token", ".4f"),
    "perplexity": ("perplexity", ",.6g"),
    "bits_per_byte": ("bits per byte", ".4f"),
    "greedy_rate": ("greedy rate", ".2%"),
    "chosen_win_rate": ("chosen wins", ".2%"),
    "accuracy": ("accuracy", ".2%"),
    "accuracy_normalised": ("accuracy, length-normalised", ".2%"),
    "unranked": ("not ranked: a side is empty", ","),
}
_GROUP_KEYS = (
    "records",
    "tokens",
    "mean_token_logprob",
    "perplexity",
    "chosen_win_rate",
    "accuracy",
)
_LAST_ROWS = {
    "loss_difference": ("loss minus the reference's", "+.4g"),
    "dpo_margin": ("mean DPO margin", "+.4f"),
    "dpo_accuracy": ("DPO margin above 0", ".2%"),
    "sampler_mean_gap": ("mean gap to the sampler", ".3g"),
    "sampler_max_gap": ("largest gap to the sampler", ".3g"),
    "sampler_kl": ("KL(sampler || model)", ".3g"),
    "importance_ratio_range": ("importance ratio", ".5g"),
}


def score_table(summaries: Summaries) -> Table:
    """A column for each data set."""
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in summaries:
        table.add_column(printable(name), justify="right", overflow="fold")
    for title, cells, style in summary_rows(summaries):
        table.add_row("  " * (style == "dim") + title, *cells, style=style)
    return table


def summary_rows(summaries: Summaries) -> Iterator[tuple[str, list[str], str | None]]:
    """A title, a cell for each data set and a style, for each figure that fits some set's data."""
    fitting = list(map(_fitting, summaries.values()))
    means = dict(column.mean for column in SCORE_COLUMNS.values() if column.mean)
    for key, (title, style) in {**_ROWS, **means, **_LAST_ROWS}.items():
        if any(key in own for own in fitting):
            yield title, [_cell(own.get(key), style) for own in fitting], None
        intervals = [own.get(f"{key}_ci") if key in own else None for own in fitting]
        if any(intervals):
            yield "95% interval", [_cell(ends, ".1%") for ends in intervals], "dim"
    for flag in sorted({flag for own in fitting for flag in own["flags"]}):
        yield f"flagged {flag}", [_cell(own["flags"].get(flag), ",") for own in fitting], "yellow"


def _fitting(summary: dict[str, Any]) -> dict[str, Any]:
    """Without the figures that would mislead on this data, or tell nothing. run.json has all."""
    shapes = set(summary.get("shapes", ()))  # an earlier release did not count them
    are_ranked = bool(shapes & {"pair", "group"})
    are_answers = not are_ranked and "text" not in shapes
    are_short = summary["tokens"] <= _SHORT_ANSWER * summary["scores"]
    fits = {
        "skipped": summary["skipped"],
        # Documents' sums mostly tell their lengths.
        "mean_logprob": "text" not in shapes or summary["scores"] == 1,
        # Over right and wrong completions together, these would reward liking the wrong ones.
        "perplexity": not (are_ranked or (are_answers and are_short)),
        "bits_per_byte": not are_ranked,
        # These two are LAMBADA's perplexity and accuracy.
        "score_perplexity": are_answers and are_short,
        "greedy_rate": are_answers and (are_short or summary.get("greedy_rate")),
    }
    return {key: value for key, value in summary.items() if fits.get(key, True)}


def group_tables(summaries: Summaries) -> Iterator[Table]:
    """For each data set with `data.group_by`."""
    for name, summary in summaries.items():
        if "groups" in summary:
            (first, headers), *rows = group_rows(name, summary)
            table = plain_table(first, *headers)
            for group, cells in rows:
                table.add_row(group, *cells)
            yield table


def group_rows(name: str, summary: dict[str, Any]) -> list[tuple[str, list[str]]]:
    """The header, and a row for each of the largest groups."""
    groups, fitting = summary["groups"], _fitting(summary)
    shown = {key: _ROWS[key] for key in _GROUP_KEYS if key in fitting}
    rows = [(label(name), [title for title, _ in shown.values()])]
    for group in sorted(sorted(groups, key=lambda g: -groups[g]["tokens"])[:SHOWN_GROUPS]):
        cells = [_cell(groups[group].get(key), style) for key, (_, style) in shown.items()]
        rows.append((label(group), cells))
    return rows


def _cell(value: Any, style: str) -> str:
    if isinstance(value, list):
        return " to ".join(_cell(end, style) for end in value)
    return "-" if value is None else format(value, style)
