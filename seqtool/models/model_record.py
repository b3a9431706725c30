"""What seqtool notes in a model's folder that it writes, beside the files that other tools read.

A run's `model/` has these keys in seqtool.json, and an export has them in export.json:

    checksums   of the files that seqtool wrote, by their paths in the folder
    base        an adapter's base model and its fingerprint, as in a checkpoint's progress.json
    window      the window that a model was trained at, if it began from random weights here
    start       in an export of whole weights, the model that they were trained from, as `base`
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from seqtool.models.hub import ADAPTER_CONFIG_FILE
from seqtool.runs.outputs import EXPORT_RECORD, MODEL, MODEL_RECORD, TRAIN_RECORD, is_record
from seqtool.runs.record import RunRecord
from seqtool.runtime.files import checksums, read_json


def record_file(folder: Path) -> Path | None:
    for name in (MODEL_RECORD, EXPORT_RECORD):
        if is_record(folder / name):
            return folder / name
    return None


def read_record(folder: Path) -> dict[str, Any]:
    """Read the folder's record. It is empty for another tool's model, and an earlier release's."""
    file = record_file(folder)
    if file is None:
        return {}
    if file.name == EXPORT_RECORD:
        return RunRecord.read(file).content
    return read_json(file)


def folder_checksums(folder: Path) -> dict[str, str | None]:
    return checksums(folder, sorted(filter(Path.is_file, folder.rglob("*"))))


def run_of_model(folder: Path) -> RunRecord | None:
    """Return the train.json of the run whose `model/` this is.

    A damaged one counts as none: the weights may be sound, and `training_place` reports the damage.
    """
    folder = folder.resolve()
    if folder.name != MODEL or not is_record(folder.parent / TRAIN_RECORD):
        return None
    return RunRecord.find(folder.parent / TRAIN_RECORD)


def is_written_by_seqtool(folder: Path) -> bool:
    """Return whether the folder is an export or a run's `model/`."""
    return record_file(folder) is not None or run_of_model(folder) is not None


def recorded_base(adapter: str | None) -> dict[str, Any] | None:
    """Return the base of an adapter in a `model/` or an export, as `describe_base` gives it."""
    if adapter is None or not Path(adapter, ADAPTER_CONFIG_FILE).is_file():
        return None
    folder = Path(adapter)
    if record_file(folder):
        return read_record(folder).get("base")

    # An earlier release left the base's fingerprint to the run's train.json.
    run = run_of_model(folder)
    if run is None or not run.model.revision:
        return None
    try:
        path = json.loads((folder / ADAPTER_CONFIG_FILE).read_bytes())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):  # Loading the adapter says what is wrong with it.
        return None
    return {"path": path, "relative": None, "fingerprint": run.model.revision.partition("+")[0]}
