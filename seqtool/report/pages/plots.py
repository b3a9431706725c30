"""Inline SVG plots for a page that extends base.html, which styles them. Labels are escaped.

A plot has a fixed height and takes its card's width. Places across it are percentages, so its
text and dots keep their size on any screen.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, islice

import numpy as np
from markupsafe import Markup

from seqtool.errors import counted
from seqtool.report.charts import MOST_BANDS, Chart, Point
from seqtool.report.formats import label
from seqtool.report.pages.axes import (
    LARGEST,
    Axis,
    count_axis,
    decade_axis,
    doubling_axis,
    value_axis,
)

MAX_POINTS = 500
COLORS = tuple(f"var(--series-{number})" for number in range(1, 9))
_DASHES = ("none", "7 4", "2 3")
MAX_LINES = len(COLORS) * len(_DASHES)
_MOST_DOTS = 40
_HEIGHT = 180  # pixels, as are the next two
_CHARACTER = 7.7  # the widest that a digit is likely to be
_NARROW = 190  # the least width that the lines get on a phone


def chart_plot(chart: Chart, names: bool = True, order: Sequence[str] = ()) -> Markup:
    return line_plot(
        chart.lines,
        "step",
        chart.y_label,
        percent=chart.percent,
        levels=chart.levels,
        names=names,
        order=order,
        titled=chart.y_label.lower() in chart.title.lower(),
    )


def line_plot(
    series: Mapping[str, Sequence[Point]],
    x_label: str,
    y_label: str,
    log_x: bool = False,
    *,
    percent: bool = False,
    levels: Mapping[str, float] | None = None,
    names: bool = False,
    order: Sequence[str] = (),
    titled: bool = False,
    log_y: bool = False,
    x_names: Sequence[str] = (),
) -> Markup:
    """A line for each name, over whole numbers such as steps, in a band where it has intervals.

    `levels` are drawn straight across. `names` gives even a lone line a legend. A name in `order`
    takes its colour from its place there, so that it has the same one in each plot of a page.
    `titled` says that a heading names the y axis already. `log_y` is for values above 0. `x_names`
    label the places 0, 1, 2 and so on.
    """
    whole = {name: line for name, points in series.items() if len(line := _finite(points))}
    if not whole:
        return Markup()
    lines = {name: _thinned(line) for name, line in islice(whole.items(), MAX_LINES)}
    levels = dict(islice((levels or {}).items(), len(COLORS)))
    has_bands = len(lines) <= MOST_BANDS
    heights = np.concatenate(
        [line[:, 1 : 4 if has_bands else 2].ravel() for line in lines.values()]
    )
    heights = np.append(heights[np.isfinite(heights)], list(levels.values()))
    up = decade_axis(heights) if log_y else value_axis(heights, percent)
    steps = np.concatenate([whole[name][:, 0] for name in lines])
    across = doubling_axis(steps) if log_x else count_axis(steps)
    if x_names:
        across = Axis(0, len(x_names) - 1, dict(enumerate(x_names)))

    shapes = [*_grid(up), *_ticks(across, _HEIGHT + 20), _text("50%", _HEIGHT + 38, x_label)]
    legend = []
    known = list(dict.fromkeys([*order, *lines]))
    known = known if len(known) <= MAX_LINES else list(lines)
    for number, (name, line) in enumerate(lines.items()):
        turn, place = divmod(known.index(name), len(COLORS))
        color, dashes = COLORS[place], _DASHES[turn]
        # Lone dots at one step stand side by side, or their bars would hide each other.
        shift = 0.0 if np.ptp(steps) else 7 * (number - (len(lines) - 1) / 2)
        drawn = _series(line, across, up, dashes, has_bands, percent, x_names)
        group = '<g class="series" color="{}" transform="translate({})"><title>{}</title>{}</g>'
        shapes.append(Markup(group).format(color, shift, label(name, 200), drawn))
        legend.append(_key(name, color, dashes))
    for number, (name, value) in enumerate(levels.items()):
        color = COLORS[-number] if number else "var(--muted)"
        shapes.append(_line("0%", y := _down(up, value), "100%", y, color, 1.5, "4 4"))
        legend.append(_key(name, color, "4 4"))

    frame = Markup(
        '<figure class="plot"><div class="muted">{}</div>'
        '<div style="padding: 12px {:.0f}px 0 {:.0f}px">'
        '<svg height="{}" role="img" aria-label="{}">{}</svg></div>{}{}</figure>'
    )
    overhang = _label_width(across) / 2
    return frame.format(
        "" if titled else label(y_label, 100),
        max(overhang, 6),
        max(_label_width(up) + 10, overhang),
        _HEIGHT + 44,
        f"{label(y_label)} by {x_label}",
        Markup().join(shapes),
        Markup('<div class="legend">{}</div>').format(Markup().join(legend))
        * (names or len(legend) > 1),
        Markup().join(map(Markup('<p class="muted">{}</p>').format, _caveats(whole, has_bands))),
    )


def interval_plot(
    rows: Sequence[tuple[str, float, list[float] | None]],
    x_label: str,
    marks: Sequence[float | None] = (),
    percent: bool = False,
) -> Markup:
    """A dot for each (name, value, interval), on a line where there is an interval.

    `marks` has a value to hold each row against, which is drawn as an upright bar.
    """
    if not rows:
        return Markup()
    values = [value for _, centre, ends in rows for value in (centre, *(ends or ()))]
    across = value_axis(np.array([*values, *(m for m in marks if m is not None)]), percent)
    grid = [_line(x := _right(across, tick), 0, x, "100%", "var(--line)") for tick in across.ticks]
    cells = [Markup('<svg style="grid-row: 1 / span {}" class="grid">{}</svg>')]
    cells[0] = cells[0].format(len(rows), Markup().join(grid))
    for number, (name, centre, ends) in enumerate(rows):
        shapes = [_dot(_right(across, centre), 12, COLORS[0], _spoken(centre, ends or (), percent))]
        if ends:
            left, right = (_right(across, end) for end in ends)
            shapes.insert(0, _line(left, 12, right, 12, COLORS[0], 2))
        if marks and (mark := marks[number]) is not None:
            shapes.insert(0, _line(x := _right(across, mark), 2, x, 22, COLORS[1], 2))
        row = Markup(
            '<span style="grid-row: {0}">{1}</span><svg style="grid-row: {0}" height="24">{2}</svg>'
        )
        cells.append(row.format(number + 1, label(name), Markup().join(shapes)))
    frame = Markup(
        '<figure class="plot" role="img" aria-label="{0}">'
        '<div class="rows" style="--overhang: {1:.0f}px; grid-template-rows: {4}">'
        '{2}<svg height="22">{3}</svg></div>'
        '<div class="muted caption">{0}</div></figure>'
    )
    ticks = Markup().join(_ticks(across, 16, room=_NARROW * 0.7))
    overhang = _label_width(across) / 2
    heights = f"repeat({len(rows)}, minmax({min(_HEIGHT // len(rows), 44)}px, auto))"
    return frame.format(label(x_label, 200), overhang, Markup().join(cells), ticks, heights)


def _finite(points: Sequence[Point]) -> np.ndarray:
    """[N, 4] x, y and the interval's ends, which are NaN where there is none."""
    padded = [(*point, math.nan, math.nan)[:4] for point in points]
    line = np.array(padded, np.float64).reshape(-1, 4)
    usable = np.abs(line) < LARGEST
    line[~usable[:, 2:].all(axis=1), 2:] = math.nan
    return line[usable[:, :2].all(axis=1)]


def _thinned(line: np.ndarray) -> np.ndarray:
    """At most MAX_POINTS means. Without intervals the band is their range, so a spike shows."""
    if len(line) <= MAX_POINTS:
        return line
    stretches = np.array_split(line, MAX_POINTS)
    means = np.array([stretch.mean(axis=0) for stretch in stretches])
    if np.isnan(line[:, 2]).all():
        means[:, 2:] = [(stretch[:, 1].min(), stretch[:, 1].max()) for stretch in stretches]
    return means


def _caveats(lines: Mapping[str, np.ndarray], has_bands: bool) -> Iterator[str]:
    """What the drawing leaves out."""
    if len(lines) > MAX_LINES:
        yield f"Not drawn: {counted(len(lines) - MAX_LINES, 'more line')}."
    has_intervals = any(np.isfinite(line[:, 2]).any() for line in lines.values())
    if has_intervals and not has_bands:
        yield "The intervals of so many lines would hide them. Point at a dot for its own."
    if (longest := max(map(len, lines.values()))) > MAX_POINTS:
        band = ", and the band spans their lowest and highest" * (has_bands and not has_intervals)
        yield f"A line joins the means of up to {math.ceil(longest / MAX_POINTS):,} points{band}."


def _series(
    line: np.ndarray,
    across: Axis,
    up: Axis,
    dashes: str,
    has_band: bool,
    percent: bool,
    x_names: Sequence[str],
) -> Markup:
    def places(rows: Sequence[np.ndarray], column: int) -> str:
        shares = ((across.share(row[0]), 1 - up.share(row[column])) for row in rows)
        return " ".join(f"{1000 * x:.1f},{1000 * y:.1f}" for x, y in shares)

    stretched, marks = [], []
    for has_interval, run in groupby(line, lambda row: has_band and not np.isnan(row[2])):
        rows = list(run)
        if has_interval and len(rows) > 1:
            band = f"{places(rows, 2)} {places(rows[::-1], 3)}"
            stretched.append(Markup('<polygon points="{}"/>').format(band))
        elif has_interval:
            x, (low, high) = _right(across, rows[0][0]), rows[0][2:]
            marks.append(_line(x, _down(up, low), x, _down(up, high), "currentColor", 2))
    polyline = Markup('<polyline points="{}" stroke-dasharray="{}"/>')
    stretched.append(polyline.format(places(list(line), 1), dashes))
    for step, value, *ends in line if len(line) <= _MOST_DOTS else ():
        where = x_names[int(step)] if x_names else f"{step:,.0f}"
        hint = f"{where}: {_spoken(value, () if np.isnan(ends[0]) else ends, percent)}"
        marks.append(_dot(_right(across, step), _down(up, value), "currentColor", hint))
    # A polyline takes no percentages, so it lies in a square that is stretched over the plot.
    square = Markup('<svg viewBox="0 0 1000 1000" preserveAspectRatio="none" height="{}">{}</svg>')
    return square.format(_HEIGHT, Markup().join(stretched)) + Markup().join(marks)


def _spoken(value: float, ends: Sequence[float], percent: bool) -> str:
    style = ".1%" if percent else ".5g"
    return format(value, style) + (f" ({ends[0]:{style}} to {ends[1]:{style}})" if ends else "")


def _grid(up: Axis) -> Iterator[Markup]:
    for tick, text in up.ticks.items():
        yield _line("0%", y := _down(up, tick), "100%", y, "var(--line)")
        yield _text(-9, round(y + 4, 1), text, "end")


def _ticks(across: Axis, y: float, room: float = _NARROW) -> Iterator[Markup]:
    """Labels along the bottom. Those that would crowd `room` pixels go where the plot is narrow."""
    shares = [across.share(tick) for tick in across.ticks]
    gap = shares[1] - shares[0] if len(shares) > 1 else 1.0
    needed = (_label_width(across) + 2) / gap
    narrow, wide = (min(math.ceil(needed / width), len(shares)) for width in (room, 1.6 * room))
    narrow = math.ceil(narrow / wide) * wide  # so that a narrow plot's are among a wide one's
    zero = next((n for n, tick in enumerate(across.ticks) if tick == 0), 0)
    for number, (tick, text) in enumerate(across.ticks.items(), -zero):
        if number % wide == 0:
            yield _text(
                _right(across, tick), y, text, "middle spare" if number % narrow else "middle"
            )


def _label_width(axis: Axis) -> float:
    return axis.label_length * _CHARACTER + 5  # a % or an M is wider than a digit


def _key(name: str, color: str, dashes: str) -> Markup:
    swatch = _line(0, 5, 18, 5, color, 2.5, dashes)
    key = Markup('<span><svg width="18" height="10">{}</svg>{}</span>')
    return key.format(swatch, label(name, 100))


def _right(across: Axis, value: float) -> str:
    return f"{across.share(value):.2%}"


def _down(up: Axis, value: float) -> float:
    return round(_HEIGHT * (1 - up.share(value)), 1)


def _text(x: float | str, y: float, text: str, kind: str = "middle") -> Markup:
    return Markup('<text x="{}" y="{}" class="{}">{}</text>').format(x, y, kind, text)


def _line(
    x1: float | str,
    y1: float | str,
    x2: float | str,
    y2: float | str,
    color: str,
    width: float = 1,
    dashes: str = "none",
) -> Markup:
    shape = Markup(
        '<line x1="{}" y1="{}" x2="{}" y2="{}" '
        'stroke="{}" stroke-width="{}" stroke-dasharray="{}"/>'
    )
    return shape.format(x1, y1, x2, y2, color, width, dashes)


def _dot(x: str, y: float, color: str, hint: str) -> Markup:
    shape = Markup('<circle cx="{}" cy="{}" r="3.5" fill="{}"><title>{}</title></circle>')
    return shape.format(x, y, color, hint)
