"""Stand in for a global function of a model's Python module, while any batch needs it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch import nn

_replacing = threading.Lock()


def defining_modules(modules: Iterable[nn.Module]) -> list[ModuleType]:
    """List the Python modules in which the classes of `modules` are defined."""
    names: set[str] = set()
    for module in modules:
        # FSDP gives a module a subclass of its own, so the bases count too.
        names.update(base.__module__ for base in type(module).__mro__)
    return [sys.modules[name] for name in sorted(names) if name in sys.modules]


class _Diversion:
    """A diversion takes a function's place, and hands each call to its route."""

    def __init__(self, function: Callable[..., Any], route: Callable[..., Any]) -> None:
        self.function = function
        self.users = 0
        self._route = route

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._route(self.function, *arguments, **keywords)


@contextmanager
def diverted(module: ModuleType, name: str, route: Callable[..., Any]) -> Iterator[None]:
    """Within this block, calls of a module's function `name` go to `route(function, ...)`.

    Other models and threads share the name, so `route` must pass on the calls that are not its own.
    A name always has the same route, since a model and its reference may divert it at once.
    """
    with _replacing:
        diversion = getattr(module, name)
        if not isinstance(diversion, _Diversion):
            diversion = _Diversion(diversion, route)
            setattr(module, name, diversion)
        diversion.users += 1
    try:
        yield
    finally:
        with _replacing:
            diversion.users -= 1
            if not diversion.users:
                setattr(module, name, diversion.function)
