"""The page's renderer, which makes any report one HTML file that needs no network and no script.

templates/page.html has a macro for each kind of view, and this module has what they call.
"""

from __future__ import annotations

import math
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from seqtool.errors import counted
from seqtool.messages import printable
from seqtool.report.formats import DARKEST, capitalised, label, probability, quoted
from seqtool.report.pages.svg import dot_plot, line_plot
from seqtool.report.views import (
    Card,
    DotChart,
    Grid,
    LineChart,
    Report,
    Table,
    Tiles,
    View,
    as_cell,
)
from seqtool.runs.outputs import save_page

if TYPE_CHECKING:
    from seqtool.audit.view import SequenceView
    from seqtool.scoring.passages import Piece

# These views get a card of their own unless they are in one.
_BOXED_KINDS = ("Table", "Facts", "LineChart", "DotChart", "Histogram", "Masks")

# These limits bound a page's size, whatever the data's.
_MOST_SEQUENCES = 12  # of a batch
_MOST_SEGMENTS = 40  # of a sequence
_MOST_TOKENS = 200  # of a segment

_MOST_NARROW_COLUMNS = 3
_MOST_ROOMY_COLUMNS = 10  # A table with more columns sets them closer.
_LONGEST_SHORT_LABEL = 30
_DARKEST_OPACITY = 0.8


def write_page(path: Path, report: Report) -> None:
    save_page(path, render_page(report))


def render_page(report: Report) -> str:
    """Return the report as HTML, in which every text is escaped."""
    return _template().render(
        report=report,
        BOXED_KINDS=_BOXED_KINDS,
        DARKEST=DARKEST,
        MOST_ROOMY_COLUMNS=_MOST_ROOMY_COLUMNS,
        MOST_SEQUENCES=_MOST_SEQUENCES,
        as_cell=as_cell,
        capitalised=capitalised,
        counted=counted,
        dot_plot=dot_plot,
        has_chart=_has_chart,
        has_long_labels=_has_long_labels,
        is_narrow=_is_narrow,
        kind_of=_kind_of,
        label=label,
        line_plot=line_plot,
        mask_segments=_mask_segments,
        opacity=_opacity,
        token_hint=_token_hint,
    )


@cache
def _template() -> Template:
    """Compile the template, which takes longer than filling it in. A sweep fills it many times."""
    environment = Environment(
        loader=PackageLoader("seqtool.report.pages"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )
    return environment.get_template("page.html")


def _visible(value: object) -> object:
    """Spell out control characters, which a browser would hide or obey."""
    # Markup is a subclass of str, and would be escaped a second time if it became a plain one.
    return printable(value) if type(value) is str else value


def _kind_of(view: View) -> str:
    return type(view).__name__


def _is_narrow(view: View) -> bool:
    """Say whether a view is a table of so few columns that the page's width would tear it apart."""
    if isinstance(view, Card):
        return any(_is_narrow(member) for member in view.views)
    return isinstance(view, Table) and len(view.columns) <= _MOST_NARROW_COLUMNS


def _has_chart(view: View) -> bool:
    """Say whether a view holds a chart, which must not be stretched over an empty column."""
    if isinstance(view, Card | Grid):
        return any(_has_chart(member) for member in view.views)
    return isinstance(view, LineChart | DotChart)


def _has_long_labels(view: Tiles) -> bool:
    return any(len(tile.label) > _LONGEST_SHORT_LABEL for tile in view.tiles)


def _opacity(piece: Piece) -> str:
    assert piece.logprob is not None
    return f"{_DARKEST_OPACITY * min(abs(piece.logprob) / DARKEST, 1):.2f}"


def _token_hint(piece: Piece) -> str:
    """Return what pointing at a token shows."""
    assert piece.logprob is not None
    lines = [f"{abs(piece.logprob):.2f} nats, {probability(math.exp(piece.logprob))}"]
    for text, logprob in piece.top:
        lines.append(f"{quoted(text)} {probability(math.exp(logprob))}")
    return "\n".join(lines)


def _mask_segments(sequence: SequenceView, tokenizer: Any) -> list[tuple[str, list[str | int]]]:
    """Return each segment's role and text, in which a number stands for tokens left out."""
    segments = []
    for segment in sequence.segments[:_MOST_SEGMENTS]:
        segments.append((segment.role, segment.text(tokenizer, _MOST_TOKENS)))
    left_out = sum(len(segment.tokens) for segment in sequence.segments[_MOST_SEGMENTS:])
    if left_out:
        segments.append(("context", [left_out]))
    return segments
