import math
import re

import numpy as np
import pytest

from seqtool.report.pages.axes import count_axis, value_axis
from seqtool.report.pages.render import write_page
from seqtool.report.pages.svg import line_plot
from seqtool.report.views import Dot, DotChart, Grid, LineChart, Report
from tests.report.pages.browser import MARKUP, Page, in_chromium

VALUES = [
    [2e-5, 1.25e-5, 0.0],
    [2e-5, 2e-5],
    [1.25e-4, 1.5e-4],
    [0.0, 0.0],
    [5e-324, 0.0],
    [-3.0, -3.0],
    [-1e-12, 3e-12],
    [3.000001, 3.000004],
    [0.1, 0.3],
    [12.0, 987_654.0],
    [-2.5e18, 7e19],
    [1e-250, 9e299],
    [4.2],
]


def lines_chart(lines, x_label="step", y_label="y", **options):
    return LineChart("Title", y_label, lines, x_label=x_label, **options)


def shapes(plot, kind):
    """Each such shape's x and y, as shares of the plot from its bottom left."""
    found = [own["points"].split() for tag, own in Page(plot).tags if tag == kind]
    arrays = [np.array([point.split(",") for point in each], float).T / 1000 for each in found]
    return [(x, 1 - y) for x, y in arrays]


@pytest.mark.parametrize("values", VALUES, ids=str)
def test_a_tick_says_its_own_value_and_the_axis_holds_all(values):
    axis = value_axis(np.array(values))
    assert [float(text.replace(",", "")) for text in axis.ticks.values()] == list(axis.ticks)
    assert 3 <= len(axis.ticks) <= 7 and axis.label_length <= 9
    assert all(-1e-6 <= axis.share(value) <= 1 + 1e-6 for value in values)


def test_a_flat_line_gets_an_axis_of_its_own_size_and_a_share_stays_within_100():
    ticks = value_axis(np.array([2e-5, 2e-5])).ticks
    assert 1e-5 < min(ticks) < 2e-5 < max(ticks) < 3e-5
    assert list(value_axis(np.array([1.0]), percent=True).ticks.values())[-1] == "100%"


@pytest.mark.parametrize(
    ("steps", "labels"),
    [
        ([1, 2], "1 2"),
        ([7], "7"),
        ([12, 24, 36], "12 24 36"),
        ([0, 3], "0 1 2 3"),
        ([1, 100_000], "20k 40k 60k 80k 100k"),
        ([0, 2_500_000], "0 0.5M 1M 1.5M 2M 2.5M"),
        ([143_000, 143_002], "143,000 143,001 143,002"),
    ],
)
def test_steps_are_whole(steps, labels):
    assert " ".join(count_axis(np.array(steps)).ticks.values()) == labels


def test_a_band_lies_at_its_interval_and_breaks_where_there_is_none():
    line = [(0, 4, 3, 5), (1, 2, 0, 3), (2, 2), (3, 1, 0, 2), (4, 1, 0, 2)]
    plot = line_plot(lines_chart({"a": line}))
    (x, y), second = shapes(plot, "polygon")
    assert (list(x), list(5 * y)) == ([0, 0.25, 0.25, 0], pytest.approx([3, 0, 3, 5]))
    assert min(second[0]) == 0.75
    assert list(5 * shapes(plot, "polyline")[0][1]) == pytest.approx([4, 2, 2, 1, 1])


def test_a_long_curve_is_thinned_and_keeps_its_spike():
    curve = [(step, 5 - step / 50_000) for step in range(100_000)] + [(5, math.nan)]
    ((x, y),) = shapes(line_plot(lines_chart({"loss": curve})), "polyline")
    assert len(x) == 500 and (np.diff(x) > 0).all() and (np.diff(y) < 0).all()
    curve[777] = (777, 50.0)
    plot = line_plot(lines_chart({"loss": curve}))
    assert max(shapes(plot, "polygon")[0][1]) == 1 and "means of up to 200 points" in plot
    assert line_plot(lines_chart({"loss": []})) == ""


def test_many_lines_differ_and_what_is_left_out_is_said():
    lines = {f"run {n}": [(0, n, n - 1, n + 1), (1, n, n - 1, n + 1)] for n in range(30)}
    plot = line_plot(lines_chart(lines))
    assert len(set(re.findall(r'series" color="(.*?)".*?dasharray="(.*?)"', plot))) == 24
    assert "Not drawn: 6 more lines" in plot and "<polygon" not in plot
    parts = LineChart("Loss", "loss", lines=dict(list(lines.items())[:13])).split()
    assert [len(part.lines) for part in parts] == [4, 4, 5] and parts[2].title == "Loss (3 of 3)"


def page_of(path, charts):
    write_page(path, Report("compare", "", ("", "", ""), [Grid([chart]) for chart in charts]))
    return path


def test_no_label_is_cut_crowded_or_blown_up_in_a_browser(tmp_path):
    names = [MARKUP, "W" * 300, "日本語" * 30, *map(str, range(30))]
    plots = [lines_chart({"a": list(enumerate(values))}) for values in VALUES]
    plots += [DotChart("Title", "x", [Dot("W" * 50, v) for v in values]) for values in VALUES]
    plots += [
        lines_chart({name: [(1, n), (2, -n)] for n, name in enumerate(names)}, y_label=MARKUP),
        lines_chart({name: [(9, n, n - 1, n + 1)] for n, name in enumerate(names[:6])}),
        lines_chart({"a": [(1_430_000, 1e-7), (1_430_006, 3e-7)]}),
        lines_chart({"a": [(1, 1), (131_072, 2)]}, "tokens", log_x=True),
        DotChart("Title", "x", [Dot(name, 0.5, [0.2, 0.9], 0) for name in names], percent=True),
    ]
    page = in_chromium(page_of(tmp_path / "plots.html", plots))
    assert page.faults == []
    assert MARKUP in page.text and not {"script", "img"} & {tag for tag, _ in page.tags}


def test_the_browser_check_sees_a_label_that_is_cut(tmp_path):
    path = page_of(tmp_path / "cut.html", [lines_chart({"a": [(1, 2e-5), (2, 0)]})])
    path.write_text(re.sub(r"(padding: 12px \d+px 0) \d+px", r"\1 30px", path.read_text()))
    assert "at 360px: text 1.5e-5 leaves its plot" in in_chromium(path).faults
