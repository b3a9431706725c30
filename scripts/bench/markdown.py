"""Results go to stdout as Markdown, and progress to stderr."""

from __future__ import annotations

import platform
import re
import statistics
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path


def progress(message: str) -> None:
    print(f"  ... {message}", file=sys.stderr, flush=True)


def paragraph(text: str) -> None:
    print(f"{text}\n", flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    paragraph(table_text(header, rows))


def table_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def spread(seconds: Sequence[float]) -> str:
    """The median, then the fastest and slowest run."""
    ends = f" ({min(seconds):.2f} to {max(seconds):.2f})" if len(seconds) > 1 else ""
    return f"{statistics.median(seconds):.2f}{ends}"


def processor() -> str:
    """A virtual machine may give only the maker's name, so the family and model follow it."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    named = re.search(r"cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.+)", text)
    if not named:
        return platform.machine()
    family, model, name = named.groups()
    return f"{name} (family {family}, model {model})"


def machine(threads: int) -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    return f"{processor()}, threads: {threads}; {libraries}"
