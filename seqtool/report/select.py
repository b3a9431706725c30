"""What `seqtool select` says of its selection."""

from __future__ import annotations

from pathlib import Path

from seqtool.errors import counted
from seqtool.report.formats import image_note_advice
from seqtool.report.views import Note, View
from seqtool.runs.outputs import image_note
from seqtool.select.rules import Bounds, Picked, Ranking


def selection_views(
    column: str,
    rule: Ranking | Bounds,
    picked: Picked,
    missing: int,
    output: Path,
    image_folders: set[Path],
) -> list[View]:
    """Return the cut-off, the records that had no chance, and last what was written."""
    notes: list[View] = [Note(_cut_off(column, rule, picked), "plain")]
    if picked.ties_left_out:
        ties = counted(picked.ties_left_out, "later record")
        notes.append(Note(f"Left out at that same value: {ties}.", "plain"))
    if missing:
        notes.append(Note(f"Left out for having no value: {counted(missing, 'record')}.", "plain"))
    caveat = _image_caveat(output, image_folders)
    if caveat is not None:
        notes.append(Note(caveat, "warning", has_path=True))
    count = f"{int(picked.mask.sum()):,} of {counted(len(picked.mask), 'record')}"
    return [*notes, Note(f"Wrote {output} ({count})", "plain", has_path=True)]


def _cut_off(column: str, rule: Ranking | Bounds, picked: Picked) -> str:
    if isinstance(rule, Bounds):
        bounds = []
        if rule.above is not None:
            bounds.append(f"above {rule.above}")
        if rule.below is not None:
            bounds.append(f"below {rule.below}")
        return f"Cut-off: {column} {' and '.join(bounds)}."
    if picked.cut_off is None:
        return "That share is less than one record."
    side = "at least" if rule.highest else "at most"
    digits = 16 if picked.cut_off.is_integer() else 6  # A count or an id is never rounded.
    return f"Cut-off: {column} {side} {picked.cut_off:.{digits}g}."


def _image_caveat(output: Path, image_folders: set[Path]) -> str | None:
    if len(image_folders) > 1:
        return f"The records come from several folders, so relative image paths fail in {output}."
    if image_note(output).exists():
        return image_note_advice(output, min(image_folders))
    return None
