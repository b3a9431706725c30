"""The renderer of GitHub's Markdown, which the Hub's model cards use too.

It writes the headings, notes and tables that the terminal would print, at any width.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len

from seqtool.report.formats import one_line
from seqtool.report.views import Card, Cell, Grid, Heading, Note, Stack, Table, View, as_cell

# Each of these could start emphasis, code, a link, HTML, an entity, a cell, maths or an emoji.
_MARKUP = re.compile(
    r"""[\\`*\[\]<>|&~#$@]
    | (?<![^\W_])_ | _(?![^\W_])  # Within a word, as in acc_norm, an underscore is only text.
    | :(?=\S) | (?<=www)\.  # GitHub makes a link of a bare address.
    """,
    re.VERBOSE | re.IGNORECASE,
)
# At the start of a line, the mark after this would make a list or a rule.
_BLOCK_START = re.compile(r"^(\d+(?=[.)])|(?=[-+=]))")


def render_markdown(views: Iterable[View]) -> str:
    return "\n\n".join(_blocks(views))


def _blocks(views: Iterable[View]) -> Iterator[str]:
    for view in views:
        if not view.is_in("terminal"):
            continue
        match view:
            case Card() | Grid() | Stack():
                yield from _blocks(view.views)
            case Heading():
                yield f"### {_escaped(f'{view.text} {view.aside}')}"
            case Note():
                yield _BLOCK_START.sub(r"\1\\", _escaped(view.text))
            case Table():
                yield _table(view.in_medium("terminal"))


def _escaped(text: str) -> str:
    """Return Markdown that reads as `text`, on one line."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text).strip())


def _table(table: Table) -> str:
    rows = [[_escaped(column.heading) for column in table.columns]]
    for row in table.rows:
        cells = [_cell(as_cell(cell)) for cell in row.cells]
        if row.nested:
            cells[0] = f"&emsp;{cells[0]}"
        rows.append(cells)

    # The columns are padded, so that the source reads as a table too.
    widths = [max(3, *map(cell_len, column)) for column in zip(*rows, strict=True)]
    on_left = [column.kind in ("name", "quote") for column in table.columns]
    rules = []
    for width, is_left in zip(widths, on_left, strict=True):
        rules.append("-" * width if is_left else "-" * (width - 1) + ":")
    rows.insert(1, rules)
    return "\n".join(_line(cells, widths, on_left) for cells in rows)


def _cell(cell: Cell) -> str:
    return _escaped(f"{cell.text} {cell.aside}")


def _line(cells: Sequence[str], widths: Sequence[int], on_left: Sequence[bool]) -> str:
    padded = []
    for text, width, is_left in zip(cells, widths, on_left, strict=True):
        padding = " " * (width - cell_len(text))
        padded.append(text + padding if is_left else padding + text)
    return f"| {' | '.join(padded)} |"
