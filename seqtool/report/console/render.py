"""The terminal's renderer, which prints any view.

Colour only adds to what the text says, so a log loses nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from rich import box, table
from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from seqtool.messages import printable
from seqtool.report.console import results_console
from seqtool.report.console.passages import print_masks, print_shaded_text
from seqtool.report.views import (
    Card,
    Cell,
    Facts,
    Grid,
    Heading,
    Histogram,
    Masks,
    Note,
    Report,
    Row,
    ShadedText,
    Stack,
    Table,
    Verdict,
    View,
    as_cell,
)

_STYLES = {
    "plain": "",
    "strong": "bold",
    "muted": "dim",
    "good": "green",
    "warning": "yellow",
    "error": "red",
}
_PRINTED_VIEWS = (Heading, Note, Verdict, Table, Facts, Histogram, ShadedText, Masks)

_LOG_WIDTH = 80  # A log is read in a terminal too, and its tables must not wrap there.
_GAP = 2  # between two columns
_READABLE_NAME_WIDTH = 16  # A table is split rather than have its names fold any narrower.
_LEAST_NAME_WIDTH = 8
_BAR_WIDTH = 30


def print_report(report: Report, console: Console | None = None) -> None:
    """Print a report's views. Its heading and setup were printed when the command started."""
    print_views(report.views, console)


def print_views(views: Iterable[View], console: Console | None = None) -> None:
    """Print views, by default to stdout, with an empty line between all but adjacent notes."""
    console = console or results_console()
    previous: View | None = None
    for view in _printed(views):
        continues_text = isinstance(previous, Note | Verdict) and isinstance(view, Note)
        if previous is not None and not continues_text:
            console.print()
        if isinstance(view, Card):
            _print_card(console, view)
            previous = view.views[-1]
        else:
            _print_view(console, view)
            previous = view


def _printed(views: Iterable[View], in_card: bool = False) -> list[View]:
    """Return the views that the terminal prints. Of the layout, only outermost cards are left."""
    printed: list[View] = []
    for view in views:
        if not view.is_in("terminal"):
            continue
        if isinstance(view, Card) and not in_card:
            members = _printed(view.views, in_card=True)
            if members:
                printed.append(Card(members))
        elif isinstance(view, Card | Grid | Stack):
            printed += _printed(view.views, in_card)
        elif isinstance(view, _PRINTED_VIEWS):
            printed.append(view)
    return printed


def _print_card(console: Console, card: Card) -> None:
    indent = 0
    previous: View | None = None
    for view in card.views:
        # A warning stays right under the table that it is about.
        is_warning = isinstance(view, Note) and view.tone == "warning"
        if isinstance(previous, Table) and not is_warning:
            console.print()
        _print_view(console, view, indent)
        if isinstance(view, Heading):
            indent = 2
        previous = view


def _print_view(console: Console, view: View, indent: int = 0) -> None:
    """Print one view. `indent` sets facts and bars apart under their card's heading."""
    width = console.width if console.is_terminal else min(console.width, _LOG_WIDTH)
    match view:
        case Heading():
            heading = _text(Cell(view.text, view.tone))
            heading.stylize("bold")
            if view.aside:
                heading.append(f" {printable(view.aside)}", "not bold default")
            console.print(heading)
        case Note():
            console.print(_text(Cell(view.text, view.tone)), soft_wrap=view.has_path)
        case Verdict():
            console.print(_text(Cell(view.text, view.tone)), style="bold")
        case Table():
            for number, part in enumerate(_parts(view.in_medium("terminal"), width)):
                if number:
                    console.print()
                console.print(_rich_table(part, width), crop=False)
        case Facts():
            console.print(Padding.indent(_facts_grid(view), indent))
        case Histogram():
            console.print(Padding.indent(_histogram_grid(view, console.options.ascii_only), indent))
        case ShadedText():
            print_shaded_text(console, view, width)
        case Masks():
            print_masks(console, view)


def _text(cell: str | Cell) -> Text:
    cell = as_cell(cell)
    text = Text.assemble((printable(cell.text), _STYLES[cell.tone]))
    if cell.aside:
        text.append(f" {printable(cell.aside)}", "dim")
    return text


def _row_texts(row: Row) -> list[Text]:
    texts = [_text(cell) for cell in row.cells]
    if row.nested:
        texts[0] = Text("  ") + texts[0]
    return texts


# Tables


def _parts(whole: Table, width: int) -> list[Table]:
    """Drop the optional columns that do not fit, and split the table if it is still too wide."""
    needed = _needed_widths(whole)

    def fits(places: Sequence[int]) -> bool:
        return _total_width([needed[place] for place in places]) <= width

    kept = list(range(len(whole.columns)))
    for place in reversed(range(len(whole.columns))):
        if whole.columns[place].optional and not fits(kept):
            kept.remove(place)

    # A figure and its interval move to the next part together.
    keys = [place for place in kept if place < whole.key_columns]
    figures: list[list[int]] = []
    for place in kept[len(keys) :]:
        if figures and whole.columns[place].kind == "interval":
            figures[-1].append(place)
        else:
            figures.append([place])

    parts = [list(keys)]
    for figure in figures:
        if parts[-1] != keys and not fits(parts[-1] + figure):
            parts.append(list(keys))
        parts[-1] += figure
    return [whole.with_columns(places) for places in parts]


def _full_widths(view: Table) -> list[int]:
    """Return each column's width when nothing in it folds."""
    headings = [Text(printable(column.heading)) for column in view.columns]
    widths = [0] * len(headings)
    for texts in (headings, *map(_row_texts, view.rows)):
        for place, text in enumerate(texts):
            widths[place] = max(widths[place], *map(cell_len, text.plain.split("\n")))
    return widths


def _needed_widths(view: Table) -> list[int]:
    """Return the least width at which each column reads well."""
    needed = []
    for place, full_width in enumerate(_full_widths(view)):
        column = view.columns[place]
        if column.kind in ("name", "quote"):
            needed.append(min(full_width, _READABLE_NAME_WIDTH))
        elif column.verbatim:
            # A long name may head a column of numbers. The name folds, and they stay whole.
            widest = max((_text(row.cells[place]).cell_len for row in view.rows), default=0)
            needed.append(max(widest, min(full_width, _READABLE_NAME_WIDTH)))
        else:
            needed.append(full_width)
    return needed


def _total_width(widths: Sequence[int]) -> int:
    return sum(widths) + _GAP * (len(widths) - 1)


def _folded_widths(view: Table, width: int) -> list[int]:
    """Return widths that add up to `width` if they can, by narrowing the widest names first."""
    widths = _full_widths(view)
    least = _needed_widths(view)
    for place, column in enumerate(view.columns):
        if column.kind in ("name", "quote"):
            least[place] = min(least[place], _LEAST_NAME_WIDTH)
    while _total_width(widths) > width:
        foldable = [place for place in range(len(widths)) if widths[place] > least[place]]
        if not foldable:
            break
        widths[max(foldable, key=widths.__getitem__)] -= 1
    return widths


def _rich_table(view: Table, width: int) -> table.Table:
    # The box draws one space of each gap, and the padding is the other.
    drawn = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    widths = _folded_widths(view, width)
    # Left to itself, rich would cut numbers to make the table fit.
    drawn.width = _total_width(widths)
    for column, column_width in zip(view.columns, widths, strict=True):
        drawn.add_column(
            Text(printable(column.heading)),
            justify="left" if column.kind in ("name", "quote") else "right",
            width=column_width,
            overflow="fold",
        )
    for row in view.rows:
        drawn.add_row(*_row_texts(row), style=_STYLES[row.tone] or None)
    return drawn


def _facts_grid(view: Facts) -> table.Table:
    if view.are_numbers:
        labels = table.Column(overflow="fold")
        values = table.Column(justify="right", no_wrap=True)
    else:
        labels = table.Column(style="dim", no_wrap=True)
        values = table.Column(overflow="fold")
    grid = table.Table.grid(labels, values, padding=(0, _GAP))
    for row in view.rows:
        if row.is_in("terminal"):
            grid.add_row(*_row_texts(row), style=_STYLES[row.tone] or None)
    return grid


def _histogram_grid(view: Histogram, ascii_only: bool) -> table.Table:
    labels = table.Column(justify="right", style="dim")
    counts = table.Column(justify="right")
    grid = table.Table.grid(labels, counts, table.Column(style="blue"), padding=(0, 1))
    block = "#" if ascii_only else "█"
    tallest = max(view.counts.values(), default=1)
    for name, count in view.counts.items():
        grid.add_row(Text(name), f"{count:,}", block * math.ceil(count / tallest * _BAR_WIDTH))
    return grid
