"""Read one column of a run's table of records from its lines, whether or not it wrote the table."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from seqtool.config import DataConfig
from seqtool.data.readers import read_rows
from seqtool.errors import ConfigError, DataError, did_you_mean
from seqtool.runs.record import RunRecord
from seqtool.runs.record_lines import Line
from seqtool.scoring.lines import kept_columns
from seqtool.scoring.tables import RECORD_FIGURES, clashing_columns, named_scores, record_cells
from seqtool.select.rules import Values
from seqtool.types import Progress, Row

_LINE_KEYS = ("index", "id", "group")
# These are how CSV files spell a missing number.
_MISSING = ("", "na", "n/a", "#n/a", "null", "none", "(none)")
_WITH_A_REFERENCE = "It needs a run with reference=<a second model>."
_WITH_A_SAMPLER = "It needs rollouts that have their sampler's log-probs."
_WITH_TEXT = (
    "It needs records of text. An earlier release did not store their sizes, which its run gains "
    "when you repeat it with another output.keep."
)
_WHAT_IT_NEEDS = {
    "reference_logprob": _WITH_A_REFERENCE,
    "loss_difference": _WITH_A_REFERENCE,
    "kl": _WITH_A_REFERENCE,
    "top1_agreement": _WITH_A_REFERENCE,
    "dpo_margin": "It needs pairs, and a run with reference=<a second model>.",
    "mean_entropy": "It needs a run with score.entropy=true.",
    "sampler_mean_gap": _WITH_A_SAMPLER,
    "sampler_max_gap": _WITH_A_SAMPLER,
    "bytes": _WITH_TEXT,
    "bits_per_byte": _WITH_TEXT,
    "min_k_loss": "An earlier release did not store it under output.omit_tokens=true.",
}


def read_column(
    run: RunRecord,
    sources: Mapping[str, DataConfig],
    column: str,
    part: str | None,
    progress: Progress,
) -> Values:
    """Return a value for each of the N records of all data sets, which is NaN where it has none.

    `part` chooses among the several scores of a pair or a group.
    """
    keep = run.kept_columns
    known = [*RECORD_FIGURES, *_LINE_KEYS]
    for data in sources.values():
        # An empty row gets the names that the table gives the kept columns.
        clashing = clashing_columns(keep, data, "record")
        known += kept_columns(Row(0, "", {}), data, keep, {}, clashing)
    if column not in known:
        advice = did_you_mean(column, known) or (
            f" To select by a column of the data, repeat the run with 'output.keep=[{column}]'."
        )
        raise ConfigError(f"--by: the run in {run.folder} has no column '{column}'.{advice}")

    values = array("d")
    for name, data in sources.items():
        lines = run.lines(name)
        cells: Iterator[float]
        if column in RECORD_FIGURES:
            cells = map(partial(_figure, column, part), lines)
        else:
            cells = _input_values(column, lines, data, keep)
        for value in cells:
            values.append(value)
            if len(values) % 1000 == 0:
                progress.advance({"records": 1000})
    result = np.frombuffer(values, np.float64)
    if np.isnan(result).all():
        advice = _WHAT_IT_NEEDS.get(column, "")
        if part is not None:
            advice = f"Check --part {part}. {advice}"
        raise DataError(f"No record in {run.folder} has a value for '{column}'. {advice}".strip())
    return result


def _figure(column: str, part: str | None, line: Line) -> float:
    """Return the record's figure. Without `part`, all its rows in the table must agree on it."""
    if "error" in line:
        return math.nan
    figures = set()
    for number, (name, score) in enumerate(named_scores(line)):
        if part is None or (name is not None and str(name) == part):
            figures.add(record_cells(score, line, number).get(column))
    if len(figures) > 1:
        if "chosen" in line:
            advice = "is a pair, with a value for each side. Add --part chosen or --part rejected"
        else:
            advice = "has a value for each completion. Add --part with one's number, from 0"
        place = f" of {line['dataset']}" if "dataset" in line else ""
        raise ConfigError(f"--by {column}: the record with index {line['index']}{place} {advice}.")
    figure = figures.pop() if figures else None
    return math.nan if figure is None else float(figure)


def _input_values(
    column: str, lines: Iterator[Line], data: DataConfig, keep: list[str]
) -> Iterator[float]:
    """Yield the values of a column that the table copies from the input.

    If the data has changed its length since the run, copying it will refuse it.
    """
    clashing = clashing_columns(keep, data, "record")
    for line, row in zip(lines, read_rows(data, keep), strict=False):
        cells = {key: line.get(key) for key in _LINE_KEYS}
        cells |= kept_columns(row, data, keep, {}, clashing)
        if row.error is not None:  # What cannot be read cannot be copied either.
            yield math.nan
        else:
            yield _number(cells.get(column), column, row)


def _number(cell: Any, column: str, row: Row) -> float:
    """Convert a cell of the input. In a CSV file, a number is text too."""
    if cell is None or (isinstance(cell, str) and cell.strip().lower() in _MISSING):
        return math.nan
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        shown = repr(cell)[:60]
        raise DataError(f"{row.place}: --by needs numbers, and '{column}' is {shown}.") from None
