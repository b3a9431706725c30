"""Take a value from a record, by a column's name or by a template in Jinja's sandbox.

Only the task's own settings are compiled. A record's text is a value, and is never rendered.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, meta, nodes, pass_context
from jinja2.filters import FILTERS
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from seqtool.data.cells import TableCells
from seqtool.data.columns import fold, lookup
from seqtool.errors import BadRecord, ConfigError, did_you_mean
from seqtool.tasks.spelled import as_spelled

_WHOLE_RECORD = "record"  # for columns whose names are no variables, as in record["my column"]
_MOST_KEYS_SHOWN = 12
_HOW_TO_TEMPLATE = " A template has a column in two braces, as {{ name }}; or {{ 'fixed text' }}."


class MissingTaskColumn(BadRecord):
    """The record lacks a column that the task names."""


def _printed(value: Any) -> Any:
    """Refuse a value that a template would print as None, nan or a function's repr."""
    if value is None or (isinstance(value, float) and value != value):
        raise ValueError("it would print null or NaN")
    if callable(value) and not isinstance(value, Undefined):
        raise ValueError("it would print a function")
    return value


def is_empty(value: Any) -> bool:
    """Tell whether a value is absent, NaN or blank. The number 0 and the text "False" are not."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or isinstance(value, Undefined) or value != value


@pass_context
def _select(context: Context, values: Iterable[Any], *test: Any, **keywords: Any) -> Iterable[Any]:
    """Replace Jinja's `select`, which without a test would also drop the options 0 and False."""
    if test:
        return FILTERS["select"](context, values, *test, **keywords)  # type: ignore[no-any-return]
    return [value for value in values if not is_empty(value)]


class _Sandbox(ImmutableSandboxedEnvironment):
    def getitem(self, container: Any, key: Any) -> Any:
        if isinstance(container, str) and isinstance(key, int) and container.startswith("["):
            raise ValueError(f"{container[:40]!r} cannot be read as a list. Write it as JSON")
        return super().getitem(container, key)


_SANDBOX = _Sandbox(undefined=StrictUndefined, keep_trailing_newline=True, finalize=_printed)
_SANDBOX.filters["select"] = _select
_SANDBOX.filters["regex_replace"] = lambda text, pattern, new: re.sub(pattern, new, text)


class Field:
    """A field gives the value that a task's key, such as `task.prompt`, has for each record."""

    def __init__(
        self,
        key: str,
        source: str,
        is_text: bool = False,
        may_be_fixed: bool = False,
        options: Iterable[str] = (),
    ) -> None:
        """With `may_be_fixed`, a source that is no template and no column is the text itself.

        `options` names the columns that each hold a choice. A template gets them as text, so that
        `{% if D %}` asks whether there is a fourth option, also where that option is 0.
        """
        self._options = {fold(name) for name in options}
        self._key = key
        self._source = source
        self._is_text = is_text
        self._may_be_fixed = may_be_fixed or (is_text and not source)
        self._compiled: Callable[[dict[str, Any]], Any] | None = None
        self.columns = [source]
        if "{{" not in source and "{%" not in source:
            return
        if not is_text:
            source = source.rstrip("\n")  # A block of YAML ends with a line break.
        try:
            tree = _SANDBOX.parse(source)
            self.columns = sorted(meta.find_undeclared_variables(tree))
            is_bare = source.startswith("{{") and source.endswith("}}")
            if is_bare and not is_text and _is_one_expression(tree):  # so a list stays a list
                expression = source[2:-2].strip("-")
                self._compiled = _SANDBOX.compile_expression(expression, undefined_to_none=False)
            else:
                self._compiled = _SANDBOX.from_string(source).render
        except TemplateSyntaxError as error:
            raise ConfigError(f"{key} is not a valid Jinja template: {error.message}") from None

    def __call__(self, fields: Mapping[str, Any]) -> Any:
        """Return the record's value. Raises BadRecord if it has none."""
        if self._compiled is None:
            return self._from_column(fields)
        variables = self._variables(fields)
        try:
            value = self._compiled(variables)
            if isinstance(value, Iterator):  # Filters such as `map` are lazy.
                value = list(value)
            _raise_if_undefined(value)
        except Exception as error:  # A template is a program, and can fail in any way.
            for name in self.columns:
                if name not in variables and f"'{name}' is undefined" in str(error):
                    raise self._missing(name, fields) from None
            raise BadRecord(f"{self._key} fails on this record: {error}.") from None
        return value

    def _from_column(self, fields: Mapping[str, Any]) -> Any:
        value = _cell(fields, self._source)
        if value is not None:
            return value
        if self._may_be_fixed:
            return self._source
        if self._is_text and not re.fullmatch(r"[\w.-]+", self._source):  # It is no column's name.
            raise self._missing(self._source, fields, _HOW_TO_TEMPLATE)
        raise self._missing(self._source, fields)

    def _variables(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Collect the cells that the template names. A null stays undefined, unless an option."""
        variables = {}
        for name in self.columns:
            cell = _cell(fields, name)
            if fold(name) in self._options:
                variables[name] = _option(cell)
            elif cell is not None:
                variables[name] = cell
        if _WHOLE_RECORD in self.columns:
            variables.setdefault(_WHOLE_RECORD, {name: _cell(fields, name) for name in fields})
        return variables

    @property
    def is_column(self) -> bool:
        return self._compiled is None

    def is_blank(self, fields: Mapping[str, Any]) -> bool:
        """Tell whether the field takes columns from the record, and all hold only white space."""
        has_cells = False
        for name in self.columns:
            cell = lookup(fields, name)
            if cell is None:
                continue
            if not isinstance(cell, str) or cell.strip():
                return False
            has_cells = True
        return has_cells

    def _missing(self, name: str, fields: Mapping[str, Any], more: str = "") -> MissingTaskColumn:
        keys = [str(key) for key, value in fields.items() if value is not None]
        suggestion = did_you_mean(name, keys)
        hint = suggestion or f" It has {', '.join(keys[:_MOST_KEYS_SHOWN])}."
        if isinstance(fields, TableCells) and not (more or suggestion):
            more = " If the table has no header row, name its columns with data.header."
        return MissingTaskColumn(
            f"the record has no {name!r}, which {self._key} names.{hint}{more}"
        )


def _raise_if_undefined(value: Any) -> None:
    items = value if isinstance(value, list | tuple) else [value]
    for item in items:
        if isinstance(item, Undefined):
            str(item)  # Printing it raises Jinja's error, which says what is undefined.


def _is_one_expression(tree: nodes.Template) -> bool:
    if len(tree.body) != 1:
        return False
    output = tree.body[0]
    if not isinstance(output, nodes.Output) or len(output.nodes) != 1:
        return False
    return not isinstance(output.nodes[0], nodes.TemplateData)


def _option(cell: Any) -> Any:
    """Prepare a choice's cell for a template. One that the item leaves out is empty text."""
    if is_empty(cell):
        return ""
    if isinstance(cell, str | int | float):
        return str(cell)
    return cell


def _cell(fields: Mapping[str, Any], name: str) -> Any:
    """Look up a column, which may be a dotted path, as what its text spells."""
    in_a_table = isinstance(fields, TableCells)
    # Only the cells that the name could lead into are parsed.
    start = fold(name.partition(".")[0])
    parsed = {}
    for key, cell in fields.items():
        if fold(key).startswith(start):
            parsed[key] = as_spelled(cell, in_a_table)
    return lookup(parsed, name)
