"""Why a sampler's log-probs differ from the model's, and the tokens at which they differ most."""

from __future__ import annotations

from collections.abc import Sequence

from seqtool.figures import format_number
from seqtool.report.formats import label, quoted
from seqtool.report.tables import Result
from seqtool.report.views import Cell, Column, Heading, Note, Row, Table, Tone, Verdict, View

_PRINTED_GAPS = 10
_MOST_SETS = 12
_CAUSES = {
    "rounding": "The sampler's log-probs differ only by rounding",
    "temperature": "The sampler's log-probs are at temperature {temperature}",
    "truncated": "The sampler's log-probs are from a truncated distribution",
    "shifted": "The sampler's log-probs are shifted by one token",
    "unknown": "No known cause fits the gap to the sampler",
}
_ADVICE = {
    "rounding": "The gaps are no larger than running this model in bf16 would leave.",
    "truncated": "Top-k, top-p or the like gave all the probability to fewer tokens, so they lie "
    "above the model's. Sample without it, or have the server report raw log-probs.",
    "shifted": "Each one fits a neighbouring token. Check how they were sliced or padded.",
    "unknown": "Temperature, top-k, top-p, a shift and rounding do not fit, or there are too few "
    "tokens to tell. Check that the sampler had these weights and this prompt, and no penalties or "
    "grammar. If a few gaps below are far larger than the rest, start with those tokens.",
}


def sampler_views(result: Result) -> list[View]:
    """Return the cause for each data set that has a sampler's log-probs, and the largest gaps."""
    datasets = result["datasets"]
    names = [name for name, summary in datasets.items() if "sampler_cause" in summary]
    views: list[View] = []
    for number, name in enumerate(names):
        prefix = f"{label(name)}: " if len(datasets) > 1 else ""
        for view in _cause_views(datasets[name], prefix):
            if number >= _MOST_SETS:
                view.only = "terminal"
            views.append(view)
    return [*views, Heading("Largest gaps"), _gaps_table(result["largest_gaps"])]


def _cause_views(summary: Result, prefix: str) -> list[View]:
    cause = summary["sampler_cause"]
    sentence = _CAUSES[cause]
    advice = [_ADVICE[cause]] if cause in _ADVICE else []
    if "sampler_temperature" in summary:
        if cause != "temperature":
            sentence += ", at temperature {temperature}"
        temperature = f"{round(summary['sampler_temperature'], 2):g}"
        sentence = sentence.format(temperature=temperature)
        advice.append(
            f"To match it, set score.temperature={temperature}, and for GRPO "
            f"objective.temperature={temperature}."
        )
    tone: Tone = "good" if cause == "rounding" else "warning"
    return [Verdict(f"{prefix}{sentence}.", tone), Note(" ".join(advice))]


def _gaps_table(gaps: Sequence[Result]) -> Table:
    columns = [
        Column("record", "name"),
        Column("position"),
        Column("after", "quote", only="page"),
        Column("token", "quote"),
        Column("model"),
        Column("sampler"),
        Column("gap"),
    ]
    table = Table(columns, key_columns=2, id="gaps")
    for number, gap in enumerate(gaps):
        cells: list[str | Cell] = [
            _place(gap),
            str(gap["position"]),
            Cell(label(gap["context"]), "muted"),
            quoted(gap["token"]),
            format_number(gap["logprob"]),
            format_number(gap["sampler_logprob"]),
            Cell(format_number(gap["sampler_gap"]), "strong"),
        ]
        table.rows.append(Row(cells, only=None if number < _PRINTED_GAPS else "page"))
    return table


def _place(gap: Result) -> str:
    place = str(gap["index"])
    if gap["dataset"] is not None:
        place = f"{label(gap['dataset'], 30)} {place}"
    if gap["part"] is not None:
        place += f", part {gap['part']}"
    return place
