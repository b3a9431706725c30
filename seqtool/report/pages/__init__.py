"""Pages that are one file, need no network and run no script."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from seqtool.errors import counted
from seqtool.report.figures import printable
from seqtool.runtime.files import atomic_write


def write_page(path: Path, template: str, **context: object) -> None:
    """Render a file of templates/, which extends base.html. Every value is escaped."""
    page = _environment().get_template(template).render(counted=counted, **context)
    with atomic_write(path) as file:
        file.write(page)


@cache
def _environment() -> Environment:
    return Environment(
        loader=PackageLoader("seqtool.report.pages"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )


def _visible(value: object) -> object:
    """Spell out control characters, which a browser would hide or obey. Markup passes."""
    return printable(value) if type(value) is str else value
