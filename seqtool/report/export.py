"""What `seqtool export` says of the folder that it was asked for."""

from __future__ import annotations

from pathlib import Path

from seqtool.report.views import Note, View
from seqtool.runs.record import RunRecord


def already_exported_views(folder: Path) -> list[View]:
    return [_line(f"{folder} already holds an export of these weights.")]


def export_views(
    record: RunRecord, folder: Path, has_adapter: bool, rounding: str | None
) -> list[View]:
    """Return what was written to `folder`, and any sentence on what `rounding` has cost."""
    settings = record.content["export"]
    what = "model"
    library = "transformers"
    if has_adapter and settings["merge"]:
        what = "merged model"
    elif has_adapter:
        what = "adapter"
        library = "peft"
    sizes = record.content["files"]
    megabytes = sum(sizes[name] for name in sizes if name.endswith(".safetensors")) / 1e6
    details = f"{settings['dtype']}, {megabytes:,.1f} MB"
    views = [_line(f"Wrote the {what} to {folder} ({details}), for {library} to load.")]
    if rounding is not None:
        views.append(_line(rounding))
    return views


def _line(text: str) -> View:
    return Note(text, "plain", has_path=True)
