"""Where in its training run a checkpoint lies, from the files that its trainer left."""

from __future__ import annotations

import json
import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from seqtool.config import ModelConfig
from seqtool.errors import DataError
from seqtool.messages import warn
from seqtool.runtime.files import read_json

CHECKPOINT_NAME = re.compile(r"(?:step|checkpoint)-(\d+)")  # seqtool's, and a Trainer's


@dataclass(frozen=True)
class TrainingPlace:
    """`provenance.model.training`. What the files do not tell is None."""

    step: int | None
    epoch: float | None
    tokens: int | None  # trained on so far, as the trainer counts them
    run: str | None  # a label that all checkpoints of one run share


def training_place(model: ModelConfig, quiet: bool = False) -> TrainingPlace | None:
    """None for a model that is no checkpoint. With an adapter, the adapter is what was trained."""
    given = model.adapter or model.path
    if model.init == "random" or not given or not os.path.isdir(given):
        return None
    folder = Path(given).resolve()  # a link such as `latest` lies where its target does
    try:
        if (folder / "trainer_state.json").is_file():
            return _of_trainer(folder)
        if (folder / "progress.json").is_file() and _is_seqtools(folder):
            return _of_checkpoint(folder)
        if folder.name == "model" and (folder.parent / "train.json").is_file():
            return _of_final_model(folder.parent)
    except DataError as error:  # the weights may be sound, and their scores still right
        if not quiet:
            warn(f"The step of {given} is unknown: {error}")
        return TrainingPlace(None, None, None, _label(_run_folder(folder)))
    return None


def _is_seqtools(folder: Path) -> bool:
    """Whether seqtool wrote the folder's progress.json. Other tools use that name too."""
    if CHECKPOINT_NAME.fullmatch(folder.name):
        return True
    with (folder / "progress.json").open("rb") as file:
        return b'"format_version"' in file.read(64)


def _of_checkpoint(folder: Path) -> TrainingPlace:
    progress, run = read_json(folder / "progress.json"), _run_folder(folder)
    step, epoch, tokens = (_number(progress.get(key)) for key in ("step", "epoch", "tokens"))
    if step is not None and (epoch is None or tokens is None):
        epoch, tokens = _from_metrics(run / "metrics.jsonl", step, progress.get("unlogged"))
    return TrainingPlace(step, epoch, tokens, _label(run))


def _from_metrics(path: Path, step: int, unlogged: Any) -> tuple[float | None, int | None]:
    """An older checkpoint's epoch and tokens, from metrics.jsonl. None if a step is missing."""
    logged, epoch, tokens = step - bool(unlogged), 0.0, 0
    try:
        with path.open("rb") as file:
            for number in range(1, step + 1):
                line = json.loads(file.readline()) if number <= logged else unlogged
                if line["step"] != number:
                    return None, None
                epoch, tokens = line["epoch"], tokens + line["tokens"]
    except (OSError, ValueError, KeyError, TypeError):
        return None, None
    return _number(epoch), _number(tokens)


def _of_final_model(run: Path) -> TrainingPlace:
    """The place of `model/`. It is unknown during an extension, when train.json has no result."""
    record = read_json(run / "train.json")
    result = record.get("result", {})
    step, epoch, tokens = (_number(result.get(key)) for key in ("steps", "epochs", "tokens"))
    return TrainingPlace(step, epoch, tokens, _label(run, record))


def _of_trainer(folder: Path) -> TrainingPlace:
    path, run = folder / "trainer_state.json", _label(_run_folder(folder))
    try:
        state = json.loads(path.read_bytes())
        step = _number(state["global_step"])
        # A Trainer counts tokens only on request, and TRL's trainers log a count of their own.
        logged = [each for each in state.get("log_history", []) if each.get("step") == step]
        counts = [state.get("num_input_tokens_seen"), *(each.get("num_tokens") for each in logged)]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{path} cannot be read: {type(error).__name__}: {error}") from error
    best = str(state.get("best_model_checkpoint") or f"-{step}")
    if not CHECKPOINT_NAME.fullmatch(folder.name) and not best.endswith(f"-{step}"):
        # Under load_best_model_at_end, the last step's state lies beside the best step's weights.
        return TrainingPlace(None, None, None, run)
    tokens = next((int(count) for count in counts if _number(count)), None)
    return TrainingPlace(step, _number(state.get("epoch")), tokens, run)


def _run_folder(folder: Path) -> Path:
    """The training run's folder. A transformers Trainer saves its last model in that itself."""
    if folder.parent.name == "checkpoints":
        own = CHECKPOINT_NAME.fullmatch(folder.name) or (folder / "progress.json").is_file()
        return folder.parent.parent if own else folder
    inside = CHECKPOINT_NAME.fullmatch(folder.name) or (folder.parent / "train.json").is_file()
    return folder.parent if inside else folder


def _label(run: Path, record: dict[str, Any] | None = None) -> str:
    """The run's folder name and a short hash, as many runs have a name such as `out` or `0`.

    The hash covers the path, and the id that tells a run from the one that it overwrote. `record`
    is the run's train.json, if the caller has read it already.
    """
    run_id = ""
    with suppress(DataError):  # a Trainer's folder has no such file
        record = record or read_json(run / "train.json")
        run_id = record.get("provenance", {}).get("run_id") or ""
    name = f"{run.parent.name}/{run.name}" if run.name.isdigit() else run.name
    return f"{name[-40:]}-{xxhash.xxh32_hexdigest(os.fsencode(f'{run}{run_id}'))[:4]}"


def _number(value: Any) -> Any:
    return value if type(value) in (int, float) and math.isfinite(value) and value >= 0 else None
