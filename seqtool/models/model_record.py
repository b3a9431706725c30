"""What seqtool notes in a model's folder that it writes, beside the files that other tools read.

A run's `model/` has these keys in seqtool.json, and an export has them in export.json:

    checksums   of the files that seqtool wrote, by their paths in the folder
    base        an adapter's base model and its fingerprint, as in a checkpoint's progress.json
    window      the window that a model was trained at, if it began from random weights here
    start       in an export of whole weights, the model that they were trained from, as `base`
"""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from seqtool.config import ModelConfig
from seqtool.errors import ConfigError, DataError
from seqtool.models.checkpoint_folder import commit_in, locate_base
from seqtool.runs.outputs import is_record
from seqtool.runtime.files import checksums, read_json

MODEL_RECORD, EXPORT_RECORD = "seqtool.json", "export.json"
# The folder in which a run keeps the models that it started from, and that folder's record.
STARTING_MODELS, KEPT_RECORD = "starting-models", "kept.json"


def record_file(folder: Path) -> Path | None:
    for name in (MODEL_RECORD, EXPORT_RECORD):
        if is_record(folder / name):
            return folder / name
    return None


def read_record(folder: Path) -> dict[str, Any]:
    """The folder's record. It is empty for another tool's model, and an earlier release's."""
    file = record_file(folder)
    if file is None:
        return {}
    return read_json(file)


def folder_checksums(folder: Path) -> dict[str, str | None]:
    return checksums(folder, sorted(filter(Path.is_file, folder.rglob("*"))))


def run_record(folder: Path) -> dict[str, Any]:
    """The train.json of the run whose `model/` this is. It is empty if none can be read."""
    folder = folder.resolve()
    if folder.name != "model" or not is_record(folder.parent / "train.json"):
        return {}
    try:
        return read_json(folder.parent / "train.json")
    except DataError:  # The weights may be sound, and `training_place` reports the damage.
        return {}


def with_trained_base(model: ModelConfig) -> ModelConfig:
    """Follow the base of an adapter that seqtool wrote to its present folder, or to its commit."""
    base = _described_base(model.adapter)
    if base is None or model.path != base["path"]:
        return model
    path = locate_base(Path(str(model.adapter)), base)
    return replace(model, path=path, revision=model.revision or commit_in(base["fingerprint"]))


def is_on_trained_base(model: ModelConfig) -> bool:
    """Whether the base is at a place that the adapter's record names, and so must be unchanged.

    A user who names another base, such as a quantised copy, means that one.
    """
    base = _described_base(model.adapter)
    if base is None:
        return False
    places = [base["path"], base.get("original"), locate_base(Path(str(model.adapter)), base)]
    named = os.path.realpath(str(model.path))
    return any(place and os.path.realpath(place) == named for place in places)


def check_trained_base(model: ModelConfig, fingerprint: str) -> None:
    """Refuse a base with this `fingerprint`, unless the adapter was trained on it."""
    base, folder = _described_base(model.adapter), Path(str(model.adapter))
    if base is None or base["fingerprint"] == fingerprint:
        return
    raise ConfigError(
        f"{model.path} is not the model that {folder} was trained from: its weights or config "
        f"have the fingerprint {fingerprint}, and the run's had {base['fingerprint']}. Put that "
        f"model back, or write model=<where it is now> model.adapter={folder}"
    )


def _described_base(adapter: str | None) -> dict[str, Any] | None:
    """The base of a `model/` or an export. An earlier release left that to the run's train.json."""
    if adapter is None or not Path(adapter, "adapter_config.json").is_file():
        return None
    folder = Path(adapter)
    if record_file(folder):
        return read_record(folder).get("base")
    fingerprint = run_record(folder).get("provenance", {}).get("model", {}).get("revision")
    if not fingerprint:
        return None
    try:
        named = json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):  # Loading the adapter says what is wrong with it.
        return None
    return {"path": named, "relative": None, "fingerprint": fingerprint.partition("+")[0]}
