"""The part of the page's renderer that draws charts, as inline SVG. Labels are escaped.

A plot has a fixed height and takes its card's width. Places across it are percentages, so its
text and dots keep their size on any screen. templates/page.css styles it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import groupby, islice

import numpy as np
from markupsafe import Markup

from seqtool.errors import counted
from seqtool.report.formats import label
from seqtool.report.pages.axes import (
    LARGEST,
    Axis,
    count_axis,
    decade_axis,
    doubling_axis,
    value_axis,
)
from seqtool.report.views import MOST_BANDS, Dot, DotChart, LineChart, Point

_COLORS = tuple(f"var(--series-{number})" for number in range(1, 9))
_DASHES = ("none", "7 4", "2 3")
_LEVEL_DASHES = "4 4"
_MOST_LINES = len(_COLORS) * len(_DASHES)
_MOST_POINTS = 500  # of a line
_MOST_DOTS = 40  # A line with more points is drawn without its dots.

# These are in pixels.
_HEIGHT = 180
_DIGIT_WIDTH = 7.7  # the widest that a digit is likely to be
_PHONE_WIDTH = 190  # the least width that the lines get


# Line charts


def line_plot(chart: LineChart) -> Markup:
    """Draw a line chart, or nothing if it has no finite point."""
    whole_lines = {}
    for name, points in chart.lines.items():
        line = _finite(points)
        if len(line):
            whole_lines[name] = line
    if not whole_lines:
        return Markup()
    lines = {name: _thinned(line) for name, line in islice(whole_lines.items(), _MOST_LINES)}
    levels = dict(islice(chart.levels.items(), len(_COLORS)))
    has_bands = len(lines) <= MOST_BANDS
    steps = np.concatenate([whole_lines[name][:, 0] for name in lines])
    x_axis = _x_axis(chart, steps)
    y_axis = _y_axis(chart, lines, levels, has_bands)

    shapes = _y_grid(y_axis) + _x_labels(x_axis, _HEIGHT + 20, _PHONE_WIDTH)
    shapes.append(_text("50%", _HEIGHT + 38, chart.x_label))
    legend = []
    color_order = list(dict.fromkeys([*chart.color_order, *lines]))
    if len(color_order) > _MOST_LINES:
        color_order = list(lines)
    for number, (name, line) in enumerate(lines.items()):
        dashes_index, color_index = divmod(color_order.index(name), len(_COLORS))
        color = _COLORS[color_index]
        dashes = _DASHES[dashes_index]
        shift = 0.0
        if not np.ptp(steps):
            # Lone dots at one step stand side by side, or their bars would hide each other.
            shift = 7 * (number - (len(lines) - 1) / 2)
        series = _series(chart, line, x_axis, y_axis, dashes, has_bands)
        group = '<g class="series" color="{}" transform="translate({})"><title>{}</title>{}</g>'
        shapes.append(Markup(group).format(color, shift, label(name, 200), series))
        legend.append(_legend_entry(name, color, dashes))
    for number, (name, value) in enumerate(levels.items()):
        # Further levels take the colours from the last, which lines are the least likely to have.
        color = _COLORS[-number] if number else "var(--muted)"
        y = _y_place(y_axis, value)
        shapes.append(_line("0%", y, "100%", y, color, 1.5, _LEVEL_DASHES))
        legend.append(_legend_entry(name, color, _LEVEL_DASHES))

    below = Markup()
    if chart.names_lone_line or len(legend) > 1:
        below = Markup('<div class="legend">{}</div>').format(Markup().join(legend))
    for caveat in _caveats(whole_lines, has_bands):
        below += Markup('<p class="muted">{}</p>').format(caveat)
    title_names_y = chart.y_label.lower() in chart.title.lower()
    overhang = _label_width(x_axis) / 2
    return Markup(
        '<figure class="plot"><div class="muted">{y_label}</div>'
        '<div style="padding: 12px {right:.0f}px 0 {left:.0f}px">'
        '<svg height="{height}" role="img" aria-label="{description}">{shapes}</svg>'
        "</div>{below}</figure>"
    ).format(
        y_label="" if title_names_y else label(chart.y_label, 100),
        right=max(overhang, 6),
        left=max(_label_width(y_axis) + 10, overhang),
        height=_HEIGHT + 44,
        description=f"{label(chart.y_label)} by {chart.x_label}",
        shapes=Markup().join(shapes),
        below=below,
    )


def _finite(points: Sequence[Point]) -> np.ndarray:
    """Return the points that can be drawn as [N, 4]: x, y, and the interval's ends or NaN."""
    padded = [(*point, math.nan, math.nan)[:4] for point in points]
    line = np.array(padded, np.float64).reshape(-1, 4)
    usable = np.abs(line) < LARGEST
    line[~usable[:, 2:].all(axis=1), 2:] = math.nan
    return line[usable[:, :2].all(axis=1)]


def _thinned(line: np.ndarray) -> np.ndarray:
    """Reduce a line [N, 4] to the means of at most _MOST_POINTS stretches.

    A line without intervals gets each stretch's range as its band, so that a spike still shows.
    """
    if len(line) <= _MOST_POINTS:
        return line
    stretches = np.array_split(line, _MOST_POINTS)
    means = np.array([stretch.mean(axis=0) for stretch in stretches])
    if np.isnan(line[:, 2]).all():
        means[:, 2:] = [(stretch[:, 1].min(), stretch[:, 1].max()) for stretch in stretches]
    return means


def _x_axis(chart: LineChart, steps: np.ndarray) -> Axis:
    if chart.x_names:
        return Axis(0, len(chart.x_names) - 1, dict(enumerate(chart.x_names)))
    return doubling_axis(steps) if chart.log_x else count_axis(steps)


def _y_axis(
    chart: LineChart, lines: Mapping[str, np.ndarray], levels: Mapping[str, float], has_bands: bool
) -> Axis:
    drawn_columns = slice(1, 4) if has_bands else slice(1, 2)
    heights = np.concatenate([line[:, drawn_columns].ravel() for line in lines.values()])
    heights = np.append(heights[np.isfinite(heights)], list(levels.values()))
    return decade_axis(heights) if chart.log_y else value_axis(heights, chart.percent)


def _caveats(lines: Mapping[str, np.ndarray], has_bands: bool) -> list[str]:
    """Return sentences on what the drawing leaves out."""
    caveats = []
    if len(lines) > _MOST_LINES:
        caveats.append(f"Not drawn: {counted(len(lines) - _MOST_LINES, 'more line')}.")
    has_intervals = any(np.isfinite(line[:, 2]).any() for line in lines.values())
    if has_intervals and not has_bands:
        caveats.append(
            "The intervals of so many lines would hide them. Point at a dot for its own."
        )
    longest = max(map(len, lines.values()))
    if longest > _MOST_POINTS:
        thinning = f"A line joins the means of up to {math.ceil(longest / _MOST_POINTS):,} points"
        if has_bands and not has_intervals:
            thinning += ", and the band spans their lowest and highest"
        caveats.append(f"{thinning}.")
    return caveats


def _series(
    chart: LineChart, line: np.ndarray, x_axis: Axis, y_axis: Axis, dashes: str, has_band: bool
) -> Markup:
    """Draw one line [N, 4] with its band and its dots."""

    def places(points: Sequence[np.ndarray], column: int) -> str:
        pairs = []
        for point in points:
            x = x_axis.share(point[0])
            y = 1 - y_axis.share(point[column])
            pairs.append(f"{1000 * x:.1f},{1000 * y:.1f}")
        return " ".join(pairs)

    # A polyline takes no percentages, so these shapes lie in a square that is stretched over the
    # plot. The marks must keep their shape, and lie outside it.
    stretched = []
    marks = []
    for has_interval, stretch in groupby(line, lambda point: not np.isnan(point[2])):
        if not (has_band and has_interval):
            continue
        points = list(stretch)
        if len(points) > 1:
            outline = f"{places(points, 2)} {places(points[::-1], 3)}"
            stretched.append(Markup('<polygon points="{}"/>').format(outline))
        else:
            step, _, low, high = points[0]
            x = _x_place(x_axis, step)
            bar = _line(x, _y_place(y_axis, low), x, _y_place(y_axis, high), "currentColor", 2)
            marks.append(bar)
    polyline = Markup('<polyline points="{}" stroke-dasharray="{}"/>')
    stretched.append(polyline.format(places(list(line), 1), dashes))

    if len(line) <= _MOST_DOTS:
        for step, value, low, high in line:
            where = chart.x_names[int(step)] if chart.x_names else f"{step:,.0f}"
            ends = None if np.isnan(low) else (low, high)
            hint = f"{where}: {_hint(value, ends, chart.percent)}"
            marks.append(
                _circle(_x_place(x_axis, step), _y_place(y_axis, value), "currentColor", hint)
            )
    square = Markup('<svg viewBox="0 0 1000 1000" preserveAspectRatio="none" height="{}">{}</svg>')
    return square.format(_HEIGHT, Markup().join(stretched)) + Markup().join(marks)


def _y_grid(y_axis: Axis) -> list[Markup]:
    shapes = []
    for tick, text in y_axis.ticks.items():
        y = _y_place(y_axis, tick)
        shapes.append(_line("0%", y, "100%", y, "var(--line)"))
        shapes.append(_text(-9, round(y + 4, 1), text, "end"))
    return shapes


def _legend_entry(name: str, color: str, dashes: str) -> Markup:
    swatch = _line(0, 5, 18, 5, color, 2.5, dashes)
    entry = Markup('<span><svg width="18" height="10">{}</svg>{}</span>')
    return entry.format(swatch, label(name, 100))


# Dot charts


def dot_plot(chart: DotChart) -> Markup:
    """Draw a dot chart, or nothing if it has no dot."""
    if not chart.dots:
        return Markup()
    values = []
    for dot in chart.dots:
        values.append(dot.value)
        values += dot.ends or ()
        if dot.mark is not None:
            values.append(dot.mark)
    x_axis = value_axis(np.array(values), chart.percent)

    grid = Markup()
    for tick in x_axis.ticks:
        x = _x_place(x_axis, tick)
        grid += _line(x, 0, x, "100%", "var(--line)")
    count = len(chart.dots)
    rows = [Markup('<svg style="grid-row: 1 / span {}" class="grid">{}</svg>').format(count, grid)]
    row = Markup(
        '<span style="grid-row: {0}">{1}</span><svg style="grid-row: {0}" height="24">{2}</svg>'
    )
    for number, dot in enumerate(chart.dots, 1):
        rows.append(row.format(number, label(dot.name), _dot_shapes(dot, x_axis, chart.percent)))

    return Markup(
        '<figure class="plot" role="img" aria-label="{caption}">'
        '<div class="rows" style="--overhang: {overhang:.0f}px; grid-template-rows: {heights}">'
        '{rows}<svg height="22">{labels}</svg></div>'
        '<div class="muted caption">{caption}</div></figure>'
    ).format(
        caption=label(chart.x_label, 200),
        overhang=_label_width(x_axis) / 2,
        heights=f"repeat({count}, minmax({min(_HEIGHT // count, 44)}px, auto))",
        rows=Markup().join(rows),
        # The names take about a third of the width.
        labels=Markup().join(_x_labels(x_axis, 16, _PHONE_WIDTH * 0.7)),
    )


def _dot_shapes(dot: Dot, x_axis: Axis, percent: bool) -> Markup:
    shapes = Markup()
    if dot.mark is not None:
        x = _x_place(x_axis, dot.mark)
        shapes += _line(x, 2, x, 22, _COLORS[1], 2)
    if dot.ends:
        low, high = dot.ends
        shapes += _line(_x_place(x_axis, low), 12, _x_place(x_axis, high), 12, _COLORS[0], 2)
    hint = _hint(dot.value, dot.ends, percent)
    return shapes + _circle(_x_place(x_axis, dot.value), 12, _COLORS[0], hint)


# What both kinds share


def _hint(value: float, ends: Sequence[float] | None, percent: bool) -> str:
    """Return what pointing at a dot shows."""
    style = ".1%" if percent else ".5g"
    if not ends:
        return format(value, style)
    return f"{value:{style}} ({ends[0]:{style}} to {ends[1]:{style}})"


def _x_labels(x_axis: Axis, y: float, least_width: float) -> list[Markup]:
    """Return the labels along the bottom, but only every n-th where they would crowd each other.

    Those that fit a wide plot and not one of `least_width` pixels are "spare", and the style sheet
    hides them in a narrow card.
    """
    ticks = list(x_axis.ticks)
    gap = x_axis.share(ticks[1]) - x_axis.share(ticks[0]) if len(ticks) > 1 else 1.0
    width_for_all = (_label_width(x_axis) + 2) / gap
    narrow_stride = min(math.ceil(width_for_all / least_width), len(ticks))
    wide_stride = min(math.ceil(width_for_all / (1.6 * least_width)), len(ticks))
    # A narrow plot's labels must be among a wide one's.
    narrow_stride = math.ceil(narrow_stride / wide_stride) * wide_stride

    # The ticks are counted from zero, so that zero keeps its label.
    zero_index = ticks.index(0) if 0 in ticks else 0
    labels = []
    for number, tick in enumerate(ticks, -zero_index):
        if number % wide_stride == 0:
            css_class = "middle spare" if number % narrow_stride else "middle"
            labels.append(_text(_x_place(x_axis, tick), y, x_axis.ticks[tick], css_class))
    return labels


def _label_width(axis: Axis) -> float:
    return axis.label_length * _DIGIT_WIDTH + 5  # A % or an M is wider than a digit.


def _x_place(x_axis: Axis, value: float) -> str:
    return f"{x_axis.share(value):.2%}"


def _y_place(y_axis: Axis, value: float) -> float:
    return round(_HEIGHT * (1 - y_axis.share(value)), 1)


def _text(x: float | str, y: float, text: str, css_class: str = "middle") -> Markup:
    return Markup('<text x="{}" y="{}" class="{}">{}</text>').format(x, y, css_class, text)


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


def _circle(x: str, y: float, color: str, hint: str) -> Markup:
    shape = Markup('<circle cx="{}" cy="{}" r="3.5" fill="{}"><title>{}</title></circle>')
    return shape.format(x, y, color, hint)
