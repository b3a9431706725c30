"""The window of a model that was pretrained here, which may be far below its config's context.

Such a model has never seen the later positions, so its scores there mean nothing. A model that
was pretrained elsewhere has no such window, however short the data that it was tuned on here.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from seqtool.config import ModelConfig
from seqtool.errors import DataError
from seqtool.models.checkpoint_folder import PROGRESS, first_found, is_checkpoint, working_folders
from seqtool.models.model_record import KEPT_RECORD, STARTING_MODELS, read_record, run_record
from seqtool.models.training_place import training_place
from seqtool.runs.outputs import is_record
from seqtool.runtime.files import read_json


def trained_window(model: ModelConfig) -> int | None:
    """`model` has been through `split_adapter`. An adapter can only widen its base's window."""
    if model.init == "random":
        return None
    windows = [_of_folder(model.path, set()), _of_folder(model.adapter, set())]
    return max(filter(None, windows), default=None)


def _of_folder(place: str | None, seen: set[Path]) -> int | None:
    """`seen` ends the search where stored runs name each other as their start."""
    if place is None or not os.path.isdir(place):
        return None
    folder = Path(place).resolve()
    if folder in seen:
        return None
    seen.add(folder)
    if folder.parent.name == STARTING_MODELS and is_record(folder.parent / KEPT_RECORD):
        kept: int | None = read_json(folder.parent / KEPT_RECORD)["windows"].get(folder.name)
        return kept
    if is_checkpoint(place):
        record = read_json(folder / PROGRESS).get("model", {})
    else:
        record = read_record(folder)
    if "window" in record:
        window: int | None = record["window"]
        return window

    # Earlier releases noted no window, but their train.json has the setting.
    try:
        if is_checkpoint(place):
            run = folder.parent.parent
            return _of_run(run, read_json(run / "train.json"), seen)
        if "export" in record:
            return _of_export(folder, record, seen)
        return _of_run(folder.parent, run_record(folder), seen)
    except (DataError, KeyError):  # The folder is no run's, or it was copied out of its run.
        return None


def _of_run(run: Path, record: dict[str, Any], seen: set[Path]) -> int | None:
    config, provenance = record["config"], record["provenance"]
    window = max(data["settings"]["protocol.window"] for data in provenance["data"].values())
    if config["model"].get("init") == "random":
        return int(window)
    start = first_found(config["model"]["path"], working_folders(run, config["output"]["dir"]))
    earlier = _of_source(start, provenance["model"], seen)
    if earlier is None:
        return None
    return int(max(earlier, window))


def _of_export(folder: Path, record: dict[str, Any], seen: set[Path]) -> int | None:
    source = record["provenance"]["model"]
    return _of_source(first_found(source["path"], working_folders(folder, None)), source, seen)


def _of_source(place: str | None, source: dict[str, Any], seen: set[Path]) -> int | None:
    """The window of the model that `source` describes, unless another run is in its place now."""
    now, before = training_place(ModelConfig(place), quiet=True), source.get("training")
    if now is not None and before is not None and now.run != before["run"]:
        return None
    return _of_folder(place, seen)
