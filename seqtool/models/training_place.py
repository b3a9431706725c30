"""Where in its training run a checkpoint lies, from the files that its trainer left."""

from __future__ import annotations

import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from seqtool.config import ModelConfig
from seqtool.errors import DataError
from seqtool.messages import warn
from seqtool.models.parts import NO_ADAPTER
from seqtool.runs.outputs import CHECKPOINT_RECORD, CHECKPOINTS, METRICS, MODEL, TRAIN_RECORD
from seqtool.runs.record import RunRecord
from seqtool.runtime.files import read_json

# seqtool names its checkpoints in the first way, and transformers' Trainer in the second.
CHECKPOINT_NAME = re.compile(r"(?:step|checkpoint)-(\d+)")
_TRAINER_STATE = "trainer_state.json"


@dataclass(frozen=True)
class TrainingPlace:
    """A place in training is stored as `provenance.model.training`. What is unknown is None."""

    step: int | None
    epoch: float | None
    tokens: int | None  # These were trained on so far, as the trainer counts them.
    run: str | None  # All checkpoints of one run share this label.


def training_place(settings: ModelConfig, quiet: bool = False) -> TrainingPlace | None:
    """Return where the model lies in its training run, or None if it is no checkpoint."""
    path = trained_part(settings)
    if settings.init == "random" or not path or not os.path.isdir(path):
        return None
    folder = Path(path).resolve()  # A link such as `latest` lies where its target does.
    try:
        if (folder / _TRAINER_STATE).is_file():
            return _place_from_trainer(folder)
        if _has_seqtools_progress(folder):
            return _place_of_checkpoint(folder)
        if folder.name == MODEL and (folder.parent / TRAIN_RECORD).is_file():
            return _place_of_final_model(folder.parent)
    except DataError as error:  # The weights may be sound, and their scores still right.
        if not quiet:
            warn(f"The step of {path} is unknown: {error}")
        return TrainingPlace(None, None, None, _run_label(_run_folder(folder)))
    return None


def trained_part(settings: ModelConfig) -> str | None:
    """Return the place of what was trained: the adapter if one is named, or else the weights."""
    if settings.adapter and settings.adapter != NO_ADAPTER:
        return settings.adapter
    return settings.path


def _has_seqtools_progress(folder: Path) -> bool:
    """Return whether the folder has seqtool's progress.json. Other tools use that name too."""
    progress = folder / CHECKPOINT_RECORD
    if not progress.is_file():
        return False
    if CHECKPOINT_NAME.fullmatch(folder.name):
        return True
    with progress.open("rb") as file:
        return b'"format_version"' in file.read(64)


def _place_of_checkpoint(folder: Path) -> TrainingPlace:
    progress = read_json(folder / CHECKPOINT_RECORD)
    run = _run_folder(folder)
    step = _number(progress.get("step"))
    epoch = _number(progress.get("epoch"))
    tokens = _number(progress.get("tokens"))
    if step is not None and (epoch is None or tokens is None):
        epoch, tokens = _epoch_and_tokens(run / METRICS, step, progress.get("unlogged"))
    return TrainingPlace(step, epoch, tokens, _run_label(run))


def _epoch_and_tokens(metrics: Path, step: int, unlogged: Any) -> tuple[float | None, int | None]:
    """Add up an older checkpoint's steps in metrics.jsonl. Both are None if a step is missing.

    `unlogged` is the last step's line, if the checkpoint was saved before that was written.
    """
    logged_steps = step - 1 if unlogged else step
    epoch = 0.0
    tokens = 0
    try:
        with metrics.open("rb") as file:
            for number in range(1, step + 1):
                line = json.loads(file.readline()) if number <= logged_steps else unlogged
                if line["step"] != number:
                    return None, None
                epoch = line["epoch"]
                tokens += line["tokens"]
    except (OSError, ValueError, KeyError, TypeError):
        return None, None
    return _number(epoch), _number(tokens)


def _place_of_final_model(run: Path) -> TrainingPlace:
    """The place of `model/` is unknown during an extension, when train.json has no result."""
    result = RunRecord.read(run / TRAIN_RECORD).content.get("result", {})
    return TrainingPlace(
        step=_number(result.get("steps")),
        epoch=_number(result.get("epochs")),
        tokens=_number(result.get("tokens")),
        run=_run_label(run),
    )


def _place_from_trainer(folder: Path) -> TrainingPlace:
    path = folder / _TRAINER_STATE
    label = _run_label(_run_folder(folder))
    try:
        state = json.loads(path.read_bytes())
        step = _number(state["global_step"])
        tokens = _trainers_token_count(state, step)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{path} cannot be read: {type(error).__name__}: {error}") from error
    best = state.get("best_model_checkpoint")
    if best and not str(best).endswith(f"-{step}") and not CHECKPOINT_NAME.fullmatch(folder.name):
        # Under load_best_model_at_end, the last step's state lies beside the best step's weights.
        return TrainingPlace(None, None, None, label)
    return TrainingPlace(step, _number(state.get("epoch")), tokens, label)


def _trainers_token_count(state: dict[str, Any], step: int | None) -> int | None:
    """A Trainer counts tokens only on request, and TRL's trainers log a count of their own."""
    counts = [state.get("num_input_tokens_seen")]
    for entry in state.get("log_history", []):
        if entry.get("step") == step:
            counts.append(entry.get("num_tokens"))
    for count in counts:
        if _number(count):
            return int(_number(count))
    return None


def _run_folder(folder: Path) -> Path:
    """Return the training run's folder. A Trainer saves its last model in that folder itself."""
    is_numbered = CHECKPOINT_NAME.fullmatch(folder.name) is not None
    if folder.parent.name == CHECKPOINTS:
        if is_numbered or (folder / CHECKPOINT_RECORD).is_file():
            return folder.parent.parent
    elif is_numbered or (folder.parent / TRAIN_RECORD).is_file():
        return folder.parent
    return folder


def _run_label(run: Path) -> str:
    """Return the run's folder name and a short hash, as many runs have a name such as `out` or `0`.

    The hash covers the path, and the id that tells a run from the one that it overwrote.
    """
    run_id = ""
    record = RunRecord.find(run / TRAIN_RECORD)
    if record is not None:  # A Trainer's folder has none.
        run_id = record.provenance.get("run_id") or ""
    name = f"{run.parent.name}/{run.name}" if run.name.isdigit() else run.name
    digest = xxhash.xxh32_hexdigest(os.fsencode(f"{run}{run_id}"))
    return f"{name[-40:]}-{digest[:4]}"


def _number(value: Any) -> Any:
    """Return `value` if it can be a step, an epoch or a count, and otherwise None."""
    if type(value) in (int, float) and math.isfinite(value) and value >= 0:
        return value
    return None
