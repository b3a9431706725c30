"""The only place that uses private names of libraries, with one module for each library.

A library may rename a private name in any release. A write to the old name would then do nothing,
and a read with a default would hide the change. So every use goes through the checks below, which
raise LibraryChanged. Hydra and OmegaConf have a place of their own, in cli/.
"""

from __future__ import annotations

import inspect
import re
from functools import cache
from importlib import import_module, metadata
from typing import Any

from seqtool.errors import RunError


class LibraryChanged(RunError):
    """The installed version of a library lacks a private name that seqtool relies on."""

    def __init__(self, library: str, name: str) -> None:
        super().__init__(library, name)  # With both arguments, another rank can unpickle it.
        self.reason = f"{library} {metadata.version(library)} has no `{name}`"

    def __str__(self) -> str:
        library = self.args[0]
        return (
            f"{self.reason}, which seqtool relies on. Upgrade seqtool, or install an earlier "
            f"version of {library}."
        )


def read(library: str, owner: Any, path: str) -> Any:
    """Return the attribute at the dotted `path` of one of `library`'s objects."""
    value = owner
    for name in path.split("."):
        try:
            value = getattr(value, name)
        except AttributeError:
            raise LibraryChanged(library, path) from None
    return value


def write(library: str, owner: Any, name: str, value: Any) -> None:
    """Replace an attribute of one of `library`'s objects. The attribute must exist already."""
    read(library, owner, name)
    setattr(owner, name, value)


def imported(module: str) -> Any:
    """Import one of a library's modules by its full name."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # One of its own imports is missing.
            raise
        raise LibraryChanged(module.partition(".")[0], module) from None


@cache
def optional_attribute(module: str, name: str) -> str:
    """Return `name`, an attribute that only some objects have, if `module` still uses that name.

    No object can show that such an attribute was renamed, so the module's source is searched.
    """
    if not re.search(rf"\b{name}\b", inspect.getsource(imported(module))):
        raise LibraryChanged(module.partition(".")[0], name)
    return name
