"""How the comparison with a reference reads, the same in the console and in a page."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from seqtool.report.formats import MISSING, figure, formatted

Style = Callable[[float | None], str]


def divergence(value: float | None) -> str:
    """A good copy's KL is near 0.001, so it needs more decimals than a loss."""
    return figure(value, 6)


share: Style = partial(formatted, style=".2%")
change: Style = partial(formatted, style="+.3%")

# The key, its label and its style. `kl_percentiles/99` is an entry of `kl_percentiles`.
_FIGURES: tuple[tuple[str, str, Style], ...] = (
    ("perplexity", "reference's perplexity", partial(figure, decimals=3)),
    ("perplexity_ratio", "perplexity ratio", figure),
    ("perplexity_difference", "perplexity change", partial(figure, decimals=3, signed=True)),
    ("loss_difference", "loss change", partial(figure, signed=True)),
    ("loss_correlation", "correlation of token losses", figure),
    ("kl", "KL, mean", divergence),
    ("kl_percentiles/50", "KL, median", divergence),
    ("kl_percentiles/99", "KL, 99th percentile", divergence),
    ("kl_percentiles/max", "KL, maximum", divergence),
    ("probability_change", "probability change, mean", change),
    ("probability_change_rms", "probability change, RMS", partial(formatted, style=".3%")),
    ("top1_agreement", "same top token", share),
)
_PAGE_ONLY = ("perplexity_difference", "loss_correlation")


class ShownFigure(NamedTuple):
    label: str
    value: str
    interval: str  # empty where there is none


def shown_figures(reference: Mapping[str, Any], short: bool = False) -> list[ShownFigure]:
    """Those that `reference` has: an older stored result has fewer."""
    rows = []
    for path, label, style in _FIGURES:
        key, _, level = path.partition("/")
        if key in reference and not (short and key in _PAGE_ONLY):
            value = reference[key][level] if level else reference[key]
            rows.append(ShownFigure(label, style(value), ends(reference.get(f"{key}_ci"), style)))
    return rows


def ends(interval: list[float] | None, style: Style) -> str:
    return " to ".join(map(style, interval or ()))


def breakdown_cells(reference: Mapping[str, Any]) -> list[str]:
    """A data set's or a group's loss change, KL and share of top tokens, each with its interval."""
    styles = {key: style for key, _, style in _FIGURES}
    return [
        cell
        for key in ("loss_difference", "kl", "top1_agreement")
        for cell in (
            styles[key](reference[key]),
            ends(reference.get(f"{key}_ci"), styles[key]) or MISSING,
        )
    ]
