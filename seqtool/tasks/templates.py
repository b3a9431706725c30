"""Take a value from a record, by a column's name or by a template in Jinja's sandbox.

Only the task's own settings are compiled. A record's text is a value, and is never rendered.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from seqtool.data.cells import TableCells
from seqtool.data.columns import lookup, opened
from seqtool.errors import BadRecord, ConfigError, did_you_mean

_WHOLE_RECORD = "record"  # for columns whose names are no variables, as in record["my column"]
_PYTHON_SPELLING = re.compile(r"""\[['"]|\{'""")
_NUMPY_SPELLING = re.compile(r"""['"]\s+['"]""")  # Python would join such entries into one
_MOST_KEYS_SHOWN = 12


class MissingColumn(BadRecord):
    """The record lacks a column that the task names."""


def _printed(value: Any) -> Any:
    if value is None or (callable(value) and not isinstance(value, Undefined)):
        raise ValueError("it would print null" if value is None else "it would print a function")
    return value


_SANDBOX = ImmutableSandboxedEnvironment(
    undefined=StrictUndefined, keep_trailing_newline=True, finalize=_printed
)
_SANDBOX.filters["regex_replace"] = lambda text, pattern, new: re.sub(pattern, new, text)


class Field:
    """The value that one of a task's keys, such as `task.prompt`, has for each record."""

    def __init__(self, key: str, source: str, is_text: bool = False) -> None:
        """With `is_text`, a source that is more than a word may be the text itself."""
        self._key, self._source = key, source
        self._may_be_literal = is_text and not re.fullmatch(r"[\w.-]+", source)
        self._compiled: Callable[[dict[str, Any]], Any] | None = None
        self.columns = [source]
        if "{{" not in source and "{%" not in source:
            return
        try:
            source = source if is_text else source.rstrip("\n")  # as a block of YAML ends
            tree = _SANDBOX.parse(source)
            self.columns = sorted(meta.find_undeclared_variables(tree))
            is_bare = source.startswith("{{") and source.endswith("}}")
            if is_bare and not is_text and _is_one_expression(tree):  # so a list stays a list
                expression = source[2:-2].strip("-")
                self._compiled = _SANDBOX.compile_expression(expression, undefined_to_none=False)
            else:
                self._compiled = _SANDBOX.from_string(source).render
        except TemplateSyntaxError as error:
            raise ConfigError(f"{key} is not a valid Jinja template: {error}") from None

    def __call__(self, fields: Mapping[str, Any]) -> Any:
        """Raises BadRecord if the record has no such value."""
        if self._compiled is None:
            value = _cell(fields, self._source)
            if value is None and not self._may_be_literal:
                raise self._missing(self._source, fields)
            return self._source if value is None else value
        given = {name: v for name in self.columns if (v := _cell(fields, name)) is not None}
        if _WHOLE_RECORD in self.columns:
            given.setdefault(_WHOLE_RECORD, {name: _cell(fields, name) for name in fields})
        try:
            value = self._compiled(given)
            for each in value if isinstance(value, list | tuple) else [value]:
                if isinstance(each, Undefined):
                    str(each)  # raises, and says what is undefined
        except Exception as error:  # a template is a program, and can fail in any way
            for name in self.columns:
                if name not in given and f"'{name}' is undefined" in str(error):
                    raise self._missing(name, fields) from None
            raise BadRecord(f"{self._key} fails on this record: {error}.") from None
        return value

    def is_blank(self, fields: Mapping[str, Any]) -> bool:
        """Whether it takes columns from the record, and they all hold only white space."""
        cells = [cell for name in self.columns if (cell := lookup(fields, name)) is not None]
        return bool(cells) and all(isinstance(cell, str) and not cell.strip() for cell in cells)

    def _missing(self, name: str, fields: Mapping[str, Any]) -> MissingColumn:
        keys = [str(key) for key, value in fields.items() if value is not None]
        hint = did_you_mean(name, keys) or f" It has {', '.join(keys[:_MOST_KEYS_SHOWN])}."
        return MissingColumn(f"the record has no '{name}', which {self._key} names.{hint}")


def _is_one_expression(tree: nodes.Template) -> bool:
    if len(tree.body) != 1 or not isinstance(output := tree.body[0], nodes.Output):
        return False
    return len(output.nodes) == 1 and not isinstance(output.nodes[0], nodes.TemplateData)


class _ListCell(list[Any]):
    """A list that a table spells as text. Printed whole, it is that text again."""

    text = ""

    def __str__(self) -> str:
        return self.text


class _ObjectCell(dict[str, Any]):
    """The same for an object. Its text is private, or it would hide a key named `text`."""

    _text = ""

    def __str__(self) -> str:
        return self._text


def _cell(fields: Mapping[str, Any], name: str) -> Any:
    """A table's lists and objects are opened, or `choices[0]` would be a bracket."""
    if not isinstance(fields, TableCells):
        return lookup(fields, name)
    wanted = name.partition(".")[0].strip().casefold()
    own = {key: cell for key, cell in fields.items() if key.casefold().startswith(wanted)}
    return lookup({key: _structured(cell) for key, cell in own.items()}, name)


def _structured(cell: Any) -> Any:
    value = opened(cell)
    # pandas writes a list as Python spells it. Reading a literal runs nothing.
    if isinstance(value, str) and _PYTHON_SPELLING.match(cell) and not _NUMPY_SPELLING.search(cell):
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            value = ast.literal_eval(cell)
    if isinstance(value, list):
        value = _ListCell(value)
        value.text = cell
    elif isinstance(value, dict):
        value = _ObjectCell(value)
        value._text = cell
    return value
