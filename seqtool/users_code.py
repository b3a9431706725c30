"""Import the function or class that a user names in a `_target_` setting."""

from __future__ import annotations

import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from seqtool.errors import ConfigError


@contextmanager
def loading_target(key: str, target: str, kind: str) -> Iterator[Any]:
    """Yield what `target` names. Whatever its import or the block raises becomes a ConfigError."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # A console script, unlike `python -m`, leaves it out.
    advice = f" Name it as module.{kind}, in the current folder or on PYTHONPATH."
    try:
        loaded = pkgutil.resolve_name(target)
        advice = ""
        yield loaded
    except Exception as error:  # A user's code may fail in any way.
        cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
        raise ConfigError(f"{key}={target} cannot be loaded: {cause}.{advice}") from error
