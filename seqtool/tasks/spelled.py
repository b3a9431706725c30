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
    """A container that was read from a cell prints as the text of that cell."""

    _text = ""

    def __str__(self) -> str:
        return self._text


class _List(_Container, list[Any]):
    def __getattr__(self, name: str) -> Any:
        """Fall back on the text, since a question such as "[1, 2]" may have been meant as that."""
        return getattr(self._text, name)


class _Object(_Container, dict[str, Any]):
    pass


class _Scalar(str):
    """A scalar is text that equals, tests and converts as the number or truth value it spells."""

    __hash__ = str.__hash__  # A class that defines `__eq__` would otherwise lose its hash.

    def __float__(self) -> float:
        text = self.strip().casefold()
        return float(_TRUTHS.get(text, text))

    def __bool__(self) -> bool:
        return bool(float(self))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float):
            return float(self) == other
        return str(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other


def as_spelled(cell: Any, in_a_table: bool) -> Any:
    """Let templates use a cell as what it spells. Numbers are read only in CSV tables."""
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
    """Add the commas that NumPy leaves out of a list. pandas writes lists in that way too."""
    pieces = _QUOTED.split(text)
    for index in range(0, len(pieces), 2):  # The even pieces are outside the quotes.
        plain = _ARRAY_CALL.sub("", pieces[index])
        plain = _BETWEEN_NUMBERS.sub(",", plain)
        is_between_strings = plain.isspace() and index < len(pieces) - 1
        pieces[index] = "," if is_between_strings else plain
    return "".join(pieces)
