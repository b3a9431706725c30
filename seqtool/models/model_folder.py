"""Replace the model in a folder, and lose none of the user's files there.

Only a file that matches the checksum in the folder's record is dropped. Any other stays. It gets
another name if the new model needs its name, or if it would be loaded as a part of the new model.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from seqtool.errors import DataError
from seqtool.messages import warn
from seqtool.models.model_record import EXPORT_RECORD, MODEL_RECORD, record_file, run_record
from seqtool.runs.outputs import free_name, is_record, set_aside
from seqtool.runtime.files import file_checksum, read_json

_MODEL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", MODEL_RECORD, EXPORT_RECORD),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json", "spiece.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates"),
    "*processor_config.json",
)
_WEIGHTS = ("model*.safetensors", "adapter_model.safetensors")


def is_saved_model(folder: Path) -> bool:
    """Whether train wrote this `model/`. An earlier release left no record in it."""
    if is_record(folder / MODEL_RECORD):
        return True
    has_weights = any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
    record = run_record(folder)
    if not has_weights or not record:
        return False
    return "result" in record or bool(_weights_checksums(folder))


def carry_over(old: Path, new: Path) -> None:
    """Link the user's files in `old`, such as a model card or `.git`, into the folder `new`."""
    if not old.is_dir():
        return
    written, displaced = _written_entries(old), []
    for entry in sorted(set(old.iterdir()) - written):
        place = new / entry.name
        if entry.name == "README.md":  # peft's is a blank form.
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
        _say_kept(entry, old / place.name)


def clear_model(folder: Path) -> None:
    """Take the model out of `folder`, and remove the folder unless the user has files in it."""
    if folder.is_symlink():  # The user has moved the model elsewhere, and it stays there.
        folder.unlink()
    elif folder.is_file():
        _say_kept(folder, set_aside(folder))
    if not folder.is_dir():
        return
    written = _written_entries(folder)
    # The record goes last, so that the rest can still be recognised after a kill.
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name == MODEL_RECORD):
        if entry in written and entry.is_dir():
            shutil.rmtree(entry)
        elif entry in written:
            entry.unlink()
        elif _is_model_file(entry):
            _say_kept(entry, set_aside(entry))
    if not any(folder.iterdir()):
        folder.rmdir()


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # They are on two file systems, or on one without hard links.
        shutil.copy2(source, target)


def _written_entries(folder: Path) -> set[Path]:
    """The files and folders directly in `folder` that are wholly as seqtool wrote them."""
    file = record_file(folder)
    if file is None:
        return _matching(folder, _weights_checksums(folder))
    try:
        record = read_json(file)
    except DataError:
        return set()
    if "checksums" in record:
        return {file, *_matching(folder, record["checksums"])}

    # An earlier release's export has only sizes, so its weights must also be no newer than it.
    written = {file}
    for name, size in record.get("files", {}).items():
        weights = folder / name
        if weights.suffix != ".safetensors" or not weights.is_file():
            continue
        if weights.stat().st_size == size and weights.stat().st_mtime <= file.stat().st_mtime:
            written.add(weights)
    return written


def _weights_checksums(folder: Path) -> dict[str, str | None]:
    """What the run's train.json has of the files in `model/`."""
    sums = {}
    for name, checksum in run_record(folder).get("provenance", {}).get("checksums", {}).items():
        if name.startswith("model/"):
            sums[name.removeprefix("model/")] = checksum
    return sums


def _matching(folder: Path, sums: dict[str, str | None]) -> set[Path]:
    def matches(entry: Path) -> bool:
        name = entry.relative_to(folder).as_posix()
        if entry.is_symlink():
            return False
        if entry.is_dir():
            is_listed = any(listed.startswith(f"{name}/") for listed in sums)
            return is_listed and all(map(matches, entry.iterdir()))
        return name in sums and sums[name] == file_checksum(entry)

    return set(filter(matches, folder.iterdir()))


def _is_model_file(entry: Path) -> bool:
    return any(map(entry.match, _MODEL_FILES))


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


def _say_kept(entry: Path, aside: Path) -> None:
    warn(f"{entry} may hold work of your own, so it is kept as {aside}.")
