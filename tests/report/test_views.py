"""What the two renderers do with any view."""

import pytest

from seqtool.report.views import Card, Column, Heading, Note, Report, Row, Table
from tests.report.media import page_of, printed


def wide_table(**last_column):
    columns = [Column("data", "name")]
    cells = ["a name that is far too long to stay on one line"]
    for number in range(4):
        columns += [Column(f"figure {number}"), Column("95% interval", "interval")]
        cells += [f"{number}.12345", f"{number}.00000 to {number}.99999"]
    columns.append(Column("last", **last_column))
    return Table(columns, [Row([*cells, "42"])])


@pytest.mark.parametrize("width", [50, 80])
def test_a_wide_table_goes_on_below_with_each_interval_beside_its_figure(width):
    shown = printed([wide_table()], width)
    assert max(map(len, shown.splitlines())) <= width
    for number in range(4):
        assert f"{number}.12345  {number}.00000 to {number}.99999" in shown
    assert all(part.startswith("data") for part in shown.split("\n\n")) and "42" in shown


def test_an_optional_column_is_left_out_only_where_it_does_not_fit():
    assert "42" not in printed([wide_table(optional=True)])
    assert "42" in printed([wide_table(optional=True)], width=200)


def test_what_is_only_for_one_medium_stays_out_of_the_other():
    table = Table(
        [Column("name", "name"), Column("p1", only="page"), Column("t1", only="terminal")],
        [Row(["both", "p2", "t2"]), Row(["p3", "", ""], only="page")],
    )
    table.rows.append(Row(["t3", "", ""], only="terminal"))
    views = [Card([Heading("p4", only="page"), table]), Note("t4", only="terminal")]
    page = page_of(Report("train", "", ("", "", ""), views)).text.rpartition("}")[2]
    assert page.lower().split() == ["p4", "namep1", "bothp2", "p3"]
    words = [word for word in printed(views).split() if "─" not in word]
    assert words == ["name", "t1", "both", "t2", "t3", "t4"]
