"""Views say what a result shows, and leave how it looks to each medium's renderer.

A command's result becomes one `Report`. `console.render` prints it and `pages.render` writes it as
a page. The terminal is the summary and the page is the whole story, so a view, a column or a row
may be marked as `only` for one medium. Tiles and charts are never printed. `markdown` writes the
headings, notes and tables that are in the terminal.

Views hold plain text, with their numbers formatted already. The renderers escape it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from seqtool.errors import counted

if TYPE_CHECKING:
    from seqtool.audit.view import SequenceView
    from seqtool.scoring.passages import Piece

Medium = Literal["terminal", "page"]
Tone = Literal["plain", "strong", "muted", "good", "warning", "error"]

# A point is x and y, followed by the two ends of y's interval if it has one.
Point = tuple[float, ...]
MOST_BANDS = 6  # More interval bands than these in one chart cannot be told apart.


@dataclass(kw_only=True)
class Shown:
    """Anything that a report shows is shown in every medium, unless `only` names one."""

    only: Medium | None = None

    def is_in(self, medium: Medium) -> bool:
        return self.only is None or self.only == medium


@dataclass(kw_only=True)
class View(Shown):
    """A view is one block of a report."""


@dataclass
class Report:
    """A report is everything that a command shows of its result, in order."""

    command: str
    title: str  # The browser's tab shows it.
    # The page's heading is a subject, a lighter phrase and an object: "gpt2", "on", "wiki".
    heading: tuple[str, str, str]
    views: list[View]
    # The page lists these under its heading. The terminal has printed them at the start.
    setup: Mapping[str, str] = field(default_factory=dict)


# Text


@dataclass
class Heading(View):
    """A heading starts a section, or titles the card that it is in."""

    text: str
    aside: str = ""  # It follows in a muted tone.
    tone: Tone = "plain"


@dataclass
class Note(View):
    """A note is a sentence or a short paragraph."""

    text: str
    tone: Tone = "muted"
    has_path: bool = False  # The terminal then breaks no line, so that the path can be copied.


@dataclass
class Verdict(View):
    """A verdict is the one sentence that says how a check ended."""

    text: str
    tone: Tone


# Tables


class Cell(NamedTuple):
    """A cell with a tone of its own, or with a muted remark after its text."""

    text: str
    tone: Tone = "plain"
    aside: str = ""


@dataclass
class Column(Shown):
    """A column of a table.

    Names and quoted text may fold over several lines, while numbers stay whole. An interval
    belongs to the column before it, and is never parted from it.
    """

    heading: str
    kind: Literal["name", "quote", "number", "interval"] = "number"
    optional: bool = False  # A terminal that is too narrow leaves it out.
    verbatim: bool = False  # The heading is a user's name, so the page does not capitalise it.


@dataclass
class Row(Shown):
    cells: Sequence[str | Cell]
    tone: Tone = "plain"
    nested: bool = False  # It is indented under the row above, as a group under its data set.


@dataclass
class Table(View):
    """A table. One that is too wide for the terminal goes on in a second table below."""

    columns: list[Column]
    rows: list[Row] = field(default_factory=list)
    key_columns: int = 1  # These leading columns say what a row is about, so each part has them.
    id: str = ""  # A link to the page can point at it.

    def in_medium(self, medium: Medium) -> Table:
        """Return the table with only the rows and columns that `medium` shows."""
        places = [place for place, column in enumerate(self.columns) if column.is_in(medium)]
        rows = [row for row in self.rows if row.is_in(medium)]
        return replace(self, rows=rows).with_columns(places)

    def with_columns(self, places: Sequence[int]) -> Table:
        """Return the table with only the columns at `places`, and each cell as a `Cell`."""
        rows = []
        for row in self.rows:
            cells = [as_cell(row.cells[place]) for place in places]
            rows.append(replace(row, cells=cells))
        return replace(self, columns=[self.columns[place] for place in places], rows=rows)


def as_cell(cell: str | Cell) -> Cell:
    return Cell(cell) if isinstance(cell, str) else cell


@dataclass
class Facts(View):
    """Facts are rows of two cells, a label and a phrase, without headings."""

    rows: list[Row]
    are_numbers: bool = False  # The second cells are then aligned on the right.


class Tile(NamedTuple):
    label: str
    value: str
    captions: Sequence[str] = ()


@dataclass
class Tiles(View):
    """Tiles headline a page with a few large figures. The terminal has those in its tables."""

    tiles: list[Tile]


# Charts


@dataclass
class LineChart(View):
    """A chart of lines over whole numbers such as steps, in bands where points have intervals."""

    title: str
    y_label: str
    lines: dict[str, list[Point]] = field(default_factory=dict)
    # Each level is a dashed reference line straight across, such as chance or a baseline.
    levels: dict[str, float] = field(default_factory=dict)
    percent: bool = False  # The values are shares.
    note: str = ""
    warning: str = ""
    x_label: str = "step"
    x_names: Sequence[str] = ()  # They label the places 0, 1, 2 and so on.
    log_x: bool = False
    log_y: bool = False
    names_lone_line: bool = True  # Otherwise only several lines get a legend.
    # A line that is named here takes its colour from its place, and so keeps it across charts.
    color_order: Sequence[str] = ()

    def add(self, line: str, step: float, result: Mapping[str, Any], key: str) -> None:
        """Add the figure `key` of a result to a line, with any interval under `<key>_ci`."""
        if result.get(key) is None:
            return
        ends = result.get(f"{key}_ci") or ()
        self.lines.setdefault(line, []).append((step, result[key], *ends))

    def split(self) -> list[LineChart]:
        """Return as few charts as keep each within MOST_BANDS lines, and none if it has no line."""
        names = list(self.lines)
        count = math.ceil(len(names) / MOST_BANDS)
        if count == 1:
            return [self]
        charts = []
        for number in range(count):
            start = number * len(names) // count
            stop = (number + 1) * len(names) // count
            lines = {name: self.lines[name] for name in names[start:stop]}
            title = f"{self.title} ({number + 1} of {count})"
            charts.append(replace(self, title=title, lines=lines))
        return charts


class Dot(NamedTuple):
    name: str
    value: float
    ends: Sequence[float] | None = None  # of its interval
    mark: float | None = None  # An upright bar there shows what to hold the value against.


@dataclass
class DotChart(View):
    """A chart with a row for each name, which has a dot on the line of its interval."""

    title: str
    x_label: str
    dots: list[Dot]
    percent: bool = False  # The values are shares.
    note: str = ""
    warning: str = ""


@dataclass
class Histogram(View):
    counts: dict[str, int]  # by each bar's label


# Passages


@dataclass
class ShadedText(View):
    """A text whose tokens are shaded by their surprise. The terminal gives each token a row."""

    pieces: Sequence[Piece]
    is_cut: bool = False  # The text goes on after these pieces.
    # With words, the terminal gives a row to each of them instead. A word has its surprisal,
    # corrected and uncorrected.
    words: Sequence[tuple[str, float | None, float]] = ()


@dataclass
class ShadingKey(View):
    """The key tells a page's reader what the shades of the texts below it mean."""

    remark: str = ""


@dataclass
class Masks(View):
    """The sequences of a batch or of a record, with each token marked as a target or not.

    They are still ids, since each medium has room for another amount of them.
    """

    title: str
    sequences: Sequence[SequenceView]
    tokenizer: Any
    whole: bool = False  # The user asked for these sequences, so the terminal shortens nothing.

    def excerpt(self, most: int) -> list[SequenceView]:
        """Return the sequences of the earliest rows, and the last, which has the most padding."""
        places = range(len(self.sequences) - 1)
        earliest = sorted(places, key=lambda place: self.sequences[place].row)[: most - 1]
        chosen = [self.sequences[place] for place in sorted(earliest)]
        return [*chosen, *self.sequences[-1:]]

    @staticmethod
    def heading(sequence: SequenceView) -> str:
        tokens = counted(sequence.count("context", "shared", "target"), "token")
        return f"{sequence.name}: {tokens}, {counted(sequence.count('target'), 'target')}"


@dataclass
class Quote(View):
    """A user's prompt, with the answer that was scored after it."""

    prompt: str
    answer: str = ""
    has_blank: bool = False  # The choices fill a blank between the prompt and the answer.


# Layout


@dataclass
class Card(View):
    """A card keeps views together: in one box on the page, and in one paragraph in the terminal.

    The page gives a table, a chart or facts a box of their own if they are in no card.
    """

    views: list[View]
    tone: Tone = "plain"


@dataclass
class Grid(View):
    """A grid sets its views side by side where the page has room."""

    views: list[View]


@dataclass
class Stack(View):
    """A stack keeps views above one another in one place of a grid."""

    views: list[View]


@dataclass
class Details(View):
    """The page shows these views after a click on the summary. The terminal leaves them out."""

    summary: str
    views: list[View]
