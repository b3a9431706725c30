"""How much of a training run each data set makes up, for train and for collate-check."""

from __future__ import annotations

from collections.abc import Mapping

from seqtool.report.formats import label
from seqtool.report.views import Column, Row, Table


def set_shares_table(sets: Mapping[str, Mapping[str, float]]) -> Table:
    """Return a row for each of train.json's `result.sets`, which have "tokens" and "epochs"."""
    total = sum(entry["tokens"] for entry in sets.values())
    columns = [Column("training set", "name"), Column("target tokens"), Column("share")]
    table = Table([*columns, Column("epochs")])
    for name, entry in sets.items():
        share = entry["tokens"] / total if total else 0.0
        cells = [label(name), f"{entry['tokens']:,.0f}", f"{share:.1%}", _epochs(entry["epochs"])]
        table.rows.append(Row(cells))
    return table


def _epochs(epochs: float) -> str:
    """A run may see a tiny part of a large set, which must not read as none of it."""
    if 0 < epochs < 0.01:
        return "<0.01"
    return f"{epochs:,.2f}"
