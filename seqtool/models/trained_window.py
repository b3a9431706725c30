"""The window of a model that was pretrained here, which may be far below its config's context.

Such a model has never seen the later positions, so its scores there mean nothing. A model that
was pretrained elsewhere has no such window, however short the data that it was tuned on here.

Scoring keeps within the window, also for a reference, a task and the lm-eval back end. In `train`,
chats and completions keep their length. Token rows that were cut to one length give that length as
the window, and further training on longer inputs widens it.
"""

from __future__ import annotations

import os
from pathlib import Path

from seqtool.config import ModelConfig
from seqtool.errors import DataError
from seqtool.models.checkpoint import find_input, is_checkpoint
from seqtool.models.model_record import read_record, run_of_model
from seqtool.models.training_place import training_place
from seqtool.runs.outputs import (
    CHECKPOINT_RECORD,
    EXPORT_RECORD,
    KEPT_RECORD,
    STARTING_MODELS,
    TRAIN_RECORD,
    is_record,
)
from seqtool.runs.record import RunRecord
from seqtool.runtime.files import read_json


def window_of(place: str | None, visited: frozenset[Path] = frozenset()) -> int | None:
    """Return the trained window of the weights or the adapter at `place`, if they have one.

    `visited` ends the search where stored runs name each other as their start.
    """
    if place is None or not os.path.isdir(place):
        return None
    folder = Path(place).resolve()
    if folder in visited:
        return None
    visited |= {folder}
    if folder.parent.name == STARTING_MODELS and is_record(folder.parent / KEPT_RECORD):
        kept: int | None = read_json(folder.parent / KEPT_RECORD)["windows"].get(folder.name)
        return kept
    if is_checkpoint(place):
        notes = read_json(folder / CHECKPOINT_RECORD).get("model", {})
    else:
        notes = read_record(folder)
    if "window" in notes:
        window: int | None = notes["window"]
        return window

    # Earlier releases noted no window, but their train.json has the setting.
    try:
        if "export" in notes:
            export = RunRecord.read(folder / EXPORT_RECORD)
            return _window_of_start(export, export.model.path, visited)
        if is_checkpoint(place):
            return _window_of_run(RunRecord.read(folder.parent.parent / TRAIN_RECORD), visited)
        run = run_of_model(folder)
        return _window_of_run(run, visited) if run else None
    except (DataError, KeyError):  # The folder is no run's, or it was copied out of its run.
        return None


def _window_of_run(run: RunRecord, visited: frozenset[Path]) -> int | None:
    window = int(max(data.settings["protocol.window"] for data in run.data.values()))
    if run.config["model"].get("init") == "random":
        return window
    earlier = _window_of_start(run, run.config["model"]["path"], visited)
    if earlier is None:
        return None
    return max(earlier, window)


def _window_of_start(record: RunRecord, path: str, visited: frozenset[Path]) -> int | None:
    """Return the window of a run's or an export's model, unless another run has taken its place."""
    place = find_input(record, path)
    now = training_place(ModelConfig(place), quiet=True)
    before = record.model.training
    if now is not None and before is not None and now.run != before["run"]:
        return None
    return window_of(place, visited)
