"""Pages that are one file, need no network and run no script."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from seqtool.errors import counted
from seqtool.messages import printable
from seqtool.runs.outputs import is_unchanged, release_name, sealed, set_aside
from seqtool.runtime.files import atomic_write, file_start

_SCORES_MARK = b'<meta name="generator" content="seqtool score-logprobs">'
_SCORES_BESIDE = "scores.html"


def score_page_path(folder: Path) -> Path:
    """score-logprobs gives way to any other page in its folder, whichever of them came first."""
    usual, beside = folder / "report.html", folder / _SCORES_BESIDE
    is_taken = usual.exists() and not _is_score_page(usual)
    return beside if is_taken or _is_score_page(beside) else usual


def _is_score_page(path: Path) -> bool:
    return _SCORES_MARK in file_start(path, 1024)


def write_page(path: Path, template: str, **context: object) -> None:
    """Render a file of templates/, which extends base.html. Every value is escaped."""
    page = _environment().get_template(template).render(counted=counted, **context)
    if template != "scores.html" and _is_score_page(path):
        beside = path.with_name(_SCORES_BESIDE)
        if os.path.lexists(beside):
            set_aside(path)
        else:
            path.rename(beside)
    if not is_unchanged(path):
        release_name(path)
    with atomic_write(path, "wb") as file:
        file.write(sealed(page))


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
