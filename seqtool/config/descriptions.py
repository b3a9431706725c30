"""What `--help` and the manual's reference say of each key, read from the config's fields."""

from __future__ import annotations

import ast
import inspect
from dataclasses import fields, is_dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from seqtool import config
from seqtool.config.fields import Command


class Description(NamedTuple):
    """A description's texts are Markdown."""

    key: str  # One that ends in `.*` stands for the section's keys that have no description.
    default: str  # It is empty for a key that is unset.
    meaning: str
    used_by: Command


def descriptions() -> list[Description]:
    """Return the descriptions of all keys, in the config's order."""
    return _describe(config.Config(), "", _docstrings())


def _describe(section: Any, prefix: str, docstrings: dict[str, str]) -> list[Description]:
    described = []
    for entry in fields(section):
        key = prefix + entry.name
        value = getattr(section, entry.name)
        docstring = docstrings.get(f"{type(section).__name__}.{entry.name}")
        if is_dataclass(value):
            if docstring:
                described.append(Description(f"{key}.*", "", docstring, _used_by(value)))
            described += _describe(value, f"{key}.", docstrings)
        elif docstring:
            meaning, _, stated = docstring.partition(" Default: ")
            default = stated.removesuffix(".") if value is None else _as_typed(value)
            used_by = entry.metadata.get("used_by", _used_by(section))
            described.append(Description(key, default, meaning, used_by))
    return described


def _used_by(section: Any) -> Command:
    return Command(section._declared["used_by"])


def _as_typed(value: Any) -> str:
    """Return a default as one types it on the command line, or nothing for an empty one."""
    if value in ([], {}):
        return ""
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    if isinstance(value, list):
        return f"`[{','.join(map(str, value))}]`"
    return f"`{value}`"


def _docstrings() -> dict[str, str]:
    """Return each field's docstring by `Class.field`. Python keeps these only in the source."""
    source = inspect.getsource(config)
    docstrings = {}
    for schema in ast.parse(source).body:
        if not isinstance(schema, ast.ClassDef):
            continue
        for statement, following in pairwise(schema.body):
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                name = f"{schema.name}.{ast.unparse(statement.target)}"
                docstrings[name] = " ".join(ast.literal_eval(following.value).split())
    return docstrings
