"""A run's stored config may come from anyone, so it runs no code.

A setting that would run some is taken only from the command line.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

from seqtool.cli.grammar import escaped
from seqtool.cli.overrides import QUESTION_MARKS
from seqtool.cli.values import within
from seqtool.errors import ConfigError

# This is the last part of each key that imports or downloads code. transformers takes a kernel on
# the Hub as an implementation, which `model.config` could name.
_CODE_KEY = re.compile(r"_target_|trust_remote_code|hub_kernels|.*_implementation(_internal)?")
# An unescaped interpolation that is more than another setting's name may call a resolver.
_RESOLVER = re.compile(r"(?<!\\)(\\\\)*\$\{(?![\w.]+\})")


def is_record_folder(folder: Path) -> bool:
    """Tell whether Hydra or seqtool stored a job's config here, under the usual name or another."""
    if folder.absolute().name.startswith(".hydra") or folder.resolve().name.startswith(".hydra"):
        return True
    return (folder / "hydra.yaml").is_file() and (folder / "overrides.yaml").is_file()


def is_stored(file: Path) -> bool:
    """Tell whether the file is the record of a job or of a sweep."""
    is_of_sweep = re.fullmatch(r"multirun(-seqtool.*)?\.yaml", file.name) is not None
    return is_of_sweep or is_record_folder(file.parent)


def as_repeat(content: dict[Any, Any], record_folder: Path) -> None:
    """Make the config that is stored in `record_folder` point at its run, and not replace it.

    It may hold a sweep's folder, or the `output.overwrite` that started the run over.
    """
    run_folder = os.path.normpath(record_folder / os.pardir)
    output = content.get("output")
    if not isinstance(output, dict):
        output = {}
    content["output"] = output | {"dir": escaped(run_folder), "overwrite": False}


def without_code(content: dict[Any, Any], typed: Collection[str]) -> dict[Any, Any]:
    """Return a stored config without its settings that run code. Each must be among `typed`."""
    untyped: list[str] = []
    harmless = _filtered(content, "", typed, untyped)
    if untyped:
        raise ConfigError(
            "a stored config runs no code, and this one has settings that would. If you trust "
            "them, type them again on the command line:\n  " + "\n  ".join(untyped)
        )
    return harmless


def _filtered(
    content: dict[Any, Any], prefix: str, typed: Collection[str], untyped: list[str]
) -> dict[Any, Any]:
    """Return the harmless settings, and append the others to `untyped` unless they are typed."""
    harmless = {}
    for name, value in content.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict):
            harmless[name] = _filtered(value, f"{key}.", typed, untyped)
        elif _names_code(key, value):
            # Another option for the whole section, such as `model=gpt2`, replaces it too.
            if not any(within(key, typed_key) for typed_key in typed):
                untyped.append(_override(key, value))
        elif not _hides_code(value):
            harmless[name] = value
        elif key not in typed:
            untyped.append(_override(key, value))
    return harmless


def _names_code(key: str, value: Any) -> bool:
    # Hydra's own section has callbacks, launchers, log handlers and environment variables.
    if within(key, "hydra"):
        return True
    is_off = value is None or value is False
    return not is_off and _CODE_KEY.fullmatch(key.rpartition(".")[2]) is not None


def _hides_code(value: Any) -> bool:
    """Tell whether a value calls a resolver, or holds code that an interpolation can fetch."""
    if isinstance(value, dict):
        return any(_names_code(str(key), item) or _hides_code(item) for key, item in value.items())
    if isinstance(value, list):
        return any(map(_hides_code, value))
    return isinstance(value, str) and value != QUESTION_MARKS and bool(_RESOLVER.search(value))


def _override(key: str, value: Any) -> str:
    text = str(value)
    if isinstance(value, bool):
        text = text.lower()
    elif value is None:
        text = "null"
    if within(key, "hydra"):  # The key may be new in Hydra's section.
        key = f"++{key}"
    return shlex.quote(f"{key}={text}")
