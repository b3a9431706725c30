"""Replace the model in a folder, and lose none of the user's files there.

Only a file that matches the checksum in the folder's record is dropped. Any other stays. It gets
another name if the new model needs its name, or if it would be loaded as a part of the new model.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from seqtool.errors import DataError
from seqtool.models.checkpoint import METADATA
from seqtool.models.model_record import record_file, run_of_model
from seqtool.runs.outputs import (
    CHECKPOINT_RECORD,
    CHECKPOINTS,
    EXPORT_RECORD,
    MODEL,
    MODEL_RECORD,
    STARTING_MODELS,
    Checksums,
    delete_if_unchanged,
    free_name,
    is_listed_as_it_is,
    is_output,
    is_record,
    set_aside,
    warn_of_kept,
)
from seqtool.runtime.files import file_checksum, read_json

# A library that loads the folder may take a file of any of these names for a part of the model.
_MODEL_FILES = (
    MODEL_RECORD,
    EXPORT_RECORD,
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "model.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model-*-of-*.bin",
    "pytorch_model.bin.index.json",
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "tekken.json",
    "spiece.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates",
)
_WEIGHTS = ("model*.safetensors", "adapter_model.safetensors")
# peft writes a blank form under this name, which the user may fill in.
MODEL_CARD = "README.md"


def is_saved_model(folder: Path) -> bool:
    """Tell whether train wrote this `model/`. An earlier release left no record in it."""
    if is_record(folder / MODEL_RECORD):
        return True
    has_weights = any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
    run = run_of_model(folder)
    if not has_weights or run is None:
        return False
    return run.is_finished or bool(_checksums_in_run(folder))


def trainers_folder(path: Path) -> Path | None:
    """Return the checkpoint, or the folder that a run keeps models in, that is or holds `path`."""
    if (path / "trainer_state.json").is_file():  # transformers' Trainer writes this.
        return path
    for folder in (path, *path.parents):
        if folder.name in (MODEL, CHECKPOINTS, STARTING_MODELS) and is_output(folder):
            return folder
        if (folder / CHECKPOINT_RECORD).is_file() and (folder / METADATA).is_file():
            return folder
    return None


def carry_over(old: Path, new: Path) -> None:
    """Link the user's files in `old`, such as a model card or `.git`, into the folder `new`."""
    if not old.is_dir():
        return
    written = _written_files(old)
    displaced = []
    for entry in sorted(old.iterdir()):
        if is_listed_as_it_is(entry, old, written):
            continue
        place = new / entry.name
        if entry.name == MODEL_CARD:
            place.unlink(missing_ok=True)
        if _is_same_file(entry, place):
            continue
        if os.path.lexists(place) or _is_model_file(entry):
            displaced.append(entry)
        else:
            _link_entry(entry, place)
    # These come last, so that none takes the name of a file that was set aside before.
    for entry in displaced:
        place = free_name(new / entry.name, "old")
        _link_entry(entry, place)
        warn_of_kept(entry, old / place.name)


def clear_model(folder: Path) -> None:
    """Take the model out of `folder`, and remove the folder unless the user has files in it."""
    if folder.is_symlink():  # The user has moved the model elsewhere, and it stays there.
        folder.unlink()
    elif folder.is_file():
        warn_of_kept(folder, set_aside(folder))
    if not folder.is_dir():
        return
    written = _written_files(folder)
    written_names = {name.partition("/")[0] for name in written}
    # The record goes last, so that the rest can still be recognised after a kill.
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name == MODEL_RECORD):
        may_be_ours = entry.name in written_names and not entry.is_symlink()
        if may_be_ours and delete_if_unchanged(entry, written):
            continue
        if _is_model_file(entry):
            warn_of_kept(entry, set_aside(entry))
    if not any(folder.iterdir()):
        folder.rmdir()


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Make a hard link, which takes no space while the source lasts, or else a copy."""
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # They are on two file systems, or on one without hard links.
        shutil.copy2(source, target)


def _written_files(folder: Path) -> Checksums:
    """Return what seqtool wrote in a model's folder, with the folder's record if that is intact."""
    file = record_file(folder)
    if file is None:
        return _checksums_in_run(folder)
    try:
        record = read_json(file)
    except DataError:
        return {}
    written: dict[str, str | int | None] = {file.name: file_checksum(file)}
    if "checksums" in record:
        return {**record["checksums"], **written}

    # An earlier release's export has only sizes, so its weights must also be no newer than it.
    for name, size in record.get("files", {}).items():
        weights = folder / name
        if weights.suffix != ".safetensors" or not weights.is_file():
            continue
        if weights.stat().st_mtime <= file.stat().st_mtime:
            written[name] = size
    return written


def _checksums_in_run(folder: Path) -> dict[str, str | None]:
    """Return what the run's train.json lists of the files in its `model/`, which is `folder`."""
    run = run_of_model(folder)
    if run is None:
        return {}
    checksums = {}
    for name, checksum in run.checksums.items():
        if name.startswith(f"{MODEL}/"):
            checksums[name.removeprefix(f"{MODEL}/")] = checksum
    return checksums


def _is_model_file(entry: Path) -> bool:
    return any(entry.match(pattern) for pattern in _MODEL_FILES)


def _is_same_file(first: Path, second: Path) -> bool:
    if not (first.is_file() and second.is_file()):
        return False
    if first.stat().st_size != second.stat().st_size:
        return False
    return file_checksum(first) == file_checksum(second)


def _link_entry(entry: Path, place: Path) -> None:
    if entry.is_symlink():
        place.symlink_to(entry.readlink())
    elif entry.is_dir():
        shutil.copytree(entry, place, symlinks=True, copy_function=link_or_copy)
    else:
        link_or_copy(entry, place)
