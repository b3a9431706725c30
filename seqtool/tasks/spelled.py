"""Text that spells a list, an object, a number or a truth value, as every cell of a CSV file does.

A template must be able to use such a cell as what it spells, or `choices[0]` would be a bracket
and `label == 1` never true. Printed, the cell is still the text that it was.
"""

from __future__ import annotations

import ast
import re
from contextlib import suppress
from typing import Any

from seqtool.data.columns import opened

_QUOTED = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
_OPENS_A_LITERAL = re.compile(r"""\[|[{(]['"]""")
_ARRAY_CALL = re.compile(r"array(?=\()|,\s*dtype=\w+")
_BETWEEN_NUMBERS = re.compile(r"(?<=[\d.])\s+(?=[-\d])")
_NUMBER = re.compile(r"-?[0-9]{1,18}(\.[0-9]{1,18})?")
_TRUTHS = {"true": True, "false": False}


class _Container:
    _text = ""

    def __str__(self) -> str:
        return self._text


class _List(_Container, list[Any]):
    def __getattr__(self, name: str) -> Any:
        """It may have been meant as text after all, as a question such as "[1, 2]" is."""
        return getattr(self._text, name)


class _Object(_Container, dict[str, Any]):
    pass


class _Scalar(str):
    """Text that also equals, tests and converts as the number or truth value that it spells."""

    __hash__ = str.__hash__

    def __float__(self) -> float:
        text = self.strip().casefold()
        return float(_TRUTHS.get(text, text))

    def __bool__(self) -> bool:
        return bool(float(self))

    def __eq__(self, other: object) -> bool:
        return float(self) == other if isinstance(other, int | float) else str(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other


def as_spelled(cell: Any, in_a_table: bool) -> Any:
    """A cell that templates can use as what it spells. Numbers are read only in CSV tables."""
    if not isinstance(cell, str):
        return cell
    if in_a_table and (_NUMBER.fullmatch(cell.strip()) or cell.strip().casefold() in _TRUTHS):
        return _Scalar(cell)
    value = opened(cell)
    if isinstance(value, str) and _OPENS_A_LITERAL.match(cell):
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            value = ast.literal_eval(_with_commas(cell))  # reading a literal runs nothing
    if not isinstance(value, list | tuple | dict):
        return cell
    container = _Object(value) if isinstance(value, dict) else _List(value)
    container._text = cell
    return container


def _with_commas(text: str) -> str:
    """pandas writes a list as Python spells it, or as NumPy does, which leaves out the commas."""
    pieces = _QUOTED.split(text)
    for at in range(0, len(pieces), 2):  # those outside the quotes
        plain = _BETWEEN_NUMBERS.sub(",", _ARRAY_CALL.sub("", pieces[at]))
        pieces[at] = "," if plain.isspace() and at < len(pieces) - 1 else plain
    return "".join(pieces)
