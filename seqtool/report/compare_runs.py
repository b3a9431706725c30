"""What `seqtool compare` shows alike of every command's runs: their list, and their hashes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from seqtool.report.formats import label
from seqtool.report.views import Card, Cell, Facts, Note, Row, View

# A stored setting has a hash in place of a tokenizer, a chat template or an objective's code.
HASH = re.compile(r"[0-9a-f]{16,}(-[0-9a-f]{16,})?")


def run_lines(letters: Mapping[Any, str]) -> Card:
    """List runs of any command for the terminal, on lines from which a folder can be copied."""
    lines: list[View] = []
    for run, letter in letters.items():
        lines.append(Note(f"{letter}  {run.folder}  ({run.title})", "plain", has_path=True))
    return Card(lines, only="terminal")


def run_list(letters: Mapping[Any, str]) -> Facts:
    """List runs of any command for the page."""
    rows = []
    for run, letter in letters.items():
        folder = Cell(label(str(run.folder), 100), aside=label(run.title, 120))
        rows.append(Row([Cell(letter, "strong"), folder]))
    return Facts(rows, only="page")
