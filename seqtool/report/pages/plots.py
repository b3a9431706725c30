"""Inline SVG plots for a page that extends base.html. Labels are escaped."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from markupsafe import Markup

from seqtool.report.charts import Chart
from seqtool.report.figures import label

WIDTH = 500
MAX_POINTS = 500
COLORS = ("var(--accent)", "#e0701e", "#1fa373", "#b455c9", "#d4456b", "#8a8f1f")


def line_plot(
    series: Mapping[str, Sequence[tuple[float, float]]],
    x_label: str,
    y_label: str,
    log_x: bool = False,
) -> Markup:
    """One line of (x, y) for each name. A long line is drawn through the means of its stretches."""
    lines = {name: line for name, points in series.items() if len(line := _thinned(points))}
    if not lines:
        return Markup()
    everything = np.concatenate(list(lines.values()))
    across = _Axis(everything[:, 0], 48, WIDTH - 20, log_x)
    up = _Axis(everything[:, 1], 196, 28)
    shapes = [_text(4, 12, y_label, "start"), _text(WIDTH / 2, 234, x_label)]
    for tick in up.ticks:
        shapes.append(_line(48, up(tick), WIDTH - 20, up(tick), "var(--line)"))
        shapes.append(_text(40, up(tick) + 4, f"{tick:,.6g}", "end"))
    shapes += [_text(across(tick), 214, f"{tick:,.7g}") for tick in across.ticks]
    for number, (name, line) in enumerate(lines.items()):
        color = COLORS[number % len(COLORS)]
        points = " ".join(f"{across(x):.1f},{up(y):.1f}" for x, y in line)
        polyline = Markup('<polyline points="{}" fill="none" stroke="{}" stroke-width="2"/>')
        shapes.append(polyline.format(points, color))
        if len(line) <= 40:
            shapes += [_dot(across(x), up(y), color) for x, y in line]
        if len(lines) > 1:
            x, y = 52 + number % 3 * 150, 254 + number // 3 * 18
            shapes += [_dot(x, y - 4, color), _text(x + 9, y, label(name, 20), "start")]
    legend = 6 + 18 * math.ceil(len(lines) / 3) if len(lines) > 1 else 0
    return _svg(shapes, 240 + legend, f"{y_label} by {x_label}")


def interval_plot(
    rows: Sequence[tuple[str, float, list[float] | None]],
    x_label: str,
    marks: Sequence[float | None] = (),
) -> Markup:
    """A dot for each (name, value, interval), on a line where there is an interval.

    `marks` has a value to hold each row against, which is drawn as an upright bar.
    """
    if not rows:
        return Markup()
    values = [value for _, centre, ends in rows for value in (centre, *(ends or ()))]
    across = _Axis(np.array([*values, *filter(None, marks)]), 150, WIDTH - 20)
    bottom = max(196, 22 * len(rows))
    shapes = [_text((WIDTH + 130) / 2, bottom + 38, x_label)]
    for tick in across.ticks:
        shapes.append(_line(across(tick), 4, across(tick), bottom, "var(--line)"))
        shapes.append(_text(across(tick), bottom + 18, f"{tick:,.6g}"))
    for number, (name, centre, ends) in enumerate(rows):
        y = (number + 0.5) * bottom / len(rows)
        if marks and (mark := marks[number]) is not None:
            shapes.append(_line(across(mark), y - 8, across(mark), y + 8, COLORS[1], 2))
        if ends:
            shapes.append(_line(across(ends[0]), y, across(ends[1]), y, COLORS[0], 2))
        shapes += [_dot(across(centre), y, COLORS[0]), _text(140, y + 4, label(name, 20), "end")]
    return _svg(shapes, bottom + 44, x_label)


class _Axis:
    """Round ticks that span the values, and the map from a value to its pixel."""

    def __init__(self, values: np.ndarray, start: float, end: float, log: bool = False) -> None:
        self._start, self._end, self._log = start, end, log
        low, high = self._scaled(values.min()), self._scaled(values.max())
        if high - low < 1e-6 * max(abs(high), 1e-6):
            high = low + (max(abs(low) / 100, min(abs(low), 1)) or 1)
        rough = (high - low) / 5
        unit = 10.0 ** math.floor(math.log10(rough))
        step = (
            math.ceil(rough / 2)
            if log
            else next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
        )
        first, last = math.floor(low / step), math.ceil(high / step)
        self._low, self._high = first * step, last * step
        self.ticks = [2.0 ** (n * step) if log else n * step for n in range(first, last + 1)]

    def __call__(self, value: float) -> float:
        share = (self._scaled(value) - self._low) / (self._high - self._low)
        return self._start + share * (self._end - self._start)

    def _scaled(self, value: float) -> float:
        return math.log2(value) if self._log else float(value)


def _thinned(points: Sequence[tuple[float, float]]) -> np.ndarray:
    """[at most MAX_POINTS, 2] finite points."""
    line = np.array(points, np.float64).reshape(-1, 2)
    line = line[np.isfinite(line).all(axis=1)]
    if len(line) <= MAX_POINTS:
        return line
    return np.array([stretch.mean(axis=0) for stretch in np.array_split(line, MAX_POINTS)])


def _svg(shapes: list[Markup], height: float, title: str) -> Markup:
    frame = Markup(
        '<svg viewBox="0 0 {} {}" role="img" aria-label="{}" font-size="12" fill="var(--muted)" '
        'style="display: block; max-width: 720px">{}</svg>'
    )
    return frame.format(WIDTH, height, label(title), Markup().join(shapes))


def _text(x: float, y: float, text: str, anchor: str = "middle") -> Markup:
    shape = Markup('<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>')
    return shape.format(x, y, anchor, label(text))


def _line(x1: float, y1: float, x2: float, y2: float, color: str, width: int = 1) -> Markup:
    shape = Markup('<path d="M{:.1f} {:.1f}L{:.1f} {:.1f}" stroke="{}" stroke-width="{}"/>')
    return shape.format(x1, y1, x2, y2, color, width)


def _dot(x: float, y: float, color: str) -> Markup:
    return Markup('<circle cx="{:.1f}" cy="{:.1f}" r="3.5" fill="{}"/>').format(x, y, color)


def chart_plot(chart: Chart, names: bool = True) -> Markup:
    lines = {name: [(p[0], p[1]) for p in points] for name, points in chart.lines.items()}
    return line_plot(lines, "step", chart.y_label)
