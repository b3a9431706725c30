"""A run keeps the models that it starts from, where seqtool may delete or replace them.

Another run prunes its checkpoints and rewrites its `model/`. This run needs them to resume, and an
adapter needs its base for good. So they get hard links in `starting-models/`, which take no space
while the originals last.
"""

from __future__ import annotations

import filecmp
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from seqtool.config import Config, ModelConfig
from seqtool.errors import ConfigError, DataError, RunError, SeqtoolError
from seqtool.messages import warn
from seqtool.models.checkpoint_folder import (
    commit_in,
    first_found,
    is_checkpoint,
    locate_base,
    read_checkpoint,
    working_folders,
)
from seqtool.models.model_folder import link_or_copy
from seqtool.models.model_record import (
    EXPORT_RECORD,
    KEPT_RECORD,
    STARTING_MODELS,
    read_record,
    run_record,
)
from seqtool.models.source import check_model, split_adapter, weights_fingerprint
from seqtool.models.trained_window import trained_window
from seqtool.runs.outputs import is_record, set_aside
from seqtool.runtime.files import atomic_folder, file_checksum, read_json, remove_folder, write_json
from seqtool.runtime.world import World, was_restarted

# The name of each part's folder, by the key that gives the part.
_FOLDERS = {
    "model": {"path": "base", "adapter": "adapter", "tokenizer": "tokenizer"},
    "reference": {
        "path": "reference",
        "adapter": "reference-adapter",
        "tokenizer": "reference-tokenizer",
    },
}
_WEIGHTS = (".safetensors", ".distcp", ".bin")
_MODEL_SUFFIXES = (*_WEIGHTS, ".json", ".jinja", ".py", ".txt", ".model", ".tiktoken")


def with_starting_models(config: Config, run: Path) -> Config:
    """On rank 0: the config, with the run's own copy of each model that has changed or is gone."""
    folder = run / STARTING_MODELS
    if not is_record(folder / KEPT_RECORD):
        if os.path.lexists(folder) and not config.output.overwrite and _needs_copies(config):
            raise ConfigError(
                f"{folder} is in the way, and no train run here made it. "
                "Move it, or choose another output.dir."
            )
        return config
    starts_over = config.output.overwrite and not was_restarted()
    if starts_over or not (run / "train.json").exists():
        return config
    for key, entry in read_json(folder / KEPT_RECORD)["models"].items():
        model = getattr(config, key)
        changed = _changed_originals(folder, entry)
        if changed and _names_originals(model, entry):
            warn(
                f"{changed[0]} has changed or is gone since this run began, so the run uses its "
                f"copy in {folder}. To train on what is there now, choose another output.dir."
            )
            config = replace(config, **{key: replace(model, **_kept_settings(folder, entry))})
    return config


def keep_starting_models(config: Config, run: Path, resumes: bool) -> None:
    """On rank 0, after each model has loaded, once a run may replace an earlier one's files."""
    folder = run / STARTING_MODELS
    is_ours = is_record(folder / KEPT_RECORD)
    if is_ours and (resumes or _uses_copies(config, folder)):
        _check_unchanged(config, folder)
        return
    if not _needs_copies(config):
        if is_ours:
            _remove(folder)
        return
    # The new links are made first, since the run may start from one of the old.
    with atomic_folder(folder, World()) as partial:
        keep_models(partial, _models(config))
        _remove(folder)


def kept_model(model: ModelConfig, run: Path) -> ModelConfig | None:
    """`model` after `split_adapter`, but with the run's copies. None if it keeps no part of it."""
    folder = run / STARTING_MODELS
    if not is_record(folder / KEPT_RECORD):
        return None
    entry = read_json(folder / KEPT_RECORD)["models"].get("model")
    if entry is None:
        return None
    return split_adapter(replace(model, **_kept_settings(folder, entry)))


def keep_models(folder: Path, models: dict[str, ModelConfig]) -> None:
    """Fill `folder` with those parts of the models that seqtool may delete, and with its record."""
    entries, windows = {}, {}
    for key, model in models.items():
        whole = split_adapter(model)
        settings = {"revision": whole.revision, **_given(whole)}
        copies = {}
        for part, original in _deletable_parts(whole).items():
            name = _FOLDERS[key][part]
            copy = _copy_model(Path(original), folder / name).relative_to(folder).as_posix()
            copies[part] = {"name": copy, "original": os.path.abspath(original)}
            windows[name] = trained_window(ModelConfig(original))
        if copies:
            entries[key] = {"given": _given(model), "absolute": _absolute(model)}
            entries[key] |= {"settings": settings, "copies": copies}
    write_json(
        folder / KEPT_RECORD, {"models": entries, "windows": windows, "files": _contents(folder)}
    )


def kept_base(folder: Path) -> dict[str, str] | None:
    """The name of the model's base in a `starting-models` folder, and the path of its original."""
    if not is_record(folder / KEPT_RECORD):
        return None
    copies = read_json(folder / KEPT_RECORD)["models"].get("model", {}).get("copies", {})
    base: dict[str, str] | None = copies.get("path")
    return base


def may_be_deleted(place: str | None) -> bool:
    """Whether a later seqtool command may delete or replace this folder."""
    if place is None or not os.path.isdir(place):
        return False
    folder = Path(place).resolve()
    for checkpoint in (folder, folder.parent):  # Its adapter and tokenizer are in subfolders.
        if checkpoint.parent.name == "checkpoints" and is_checkpoint(str(checkpoint)):
            return True
    if any(parent.name == STARTING_MODELS for parent in folder.parents):
        return True
    return bool(run_record(folder)) or is_record(folder / EXPORT_RECORD)


def recorded_start(model: ModelConfig) -> tuple[str, str] | None:
    """The place and fingerprint of what a checkpoint, a `model/` or its export was trained from.

    `model` has been through `split_adapter`, and has no adapter.
    """
    place = str(model.path)
    if model.init == "random" or not os.path.isdir(place):
        return None
    folder = Path(place).resolve()
    try:
        start = read_record(folder).get("start")
        if start is not None:
            return locate_base(folder, start), start["fingerprint"]
        if not (is_checkpoint(place) or run_record(folder)):
            return None
        run = folder.parent.parent if is_checkpoint(place) else folder.parent
        record = read_json(run / "train.json")
        config, fingerprint = record["config"], record["provenance"]["model"]["revision"]
        if config["model"].get("init") == "random":
            return None
        path = first_found(config["model"]["path"], working_folders(run, config["output"]["dir"]))
        base = kept_base(run / STARTING_MODELS)
    except (DataError, KeyError):  # The folder was copied out of its run.
        return None
    if base is not None:
        path = str(run / STARTING_MODELS / base["name"])
    return str(path), fingerprint


def model_before_training(model: ModelConfig) -> ModelConfig | None:
    """What `model` was trained from, if that is still to be had. It is after `split_adapter`."""
    if model.adapter:
        return replace(model, adapter=None)
    recorded = recorded_start(model)
    if recorded is None:
        return None
    path, fingerprint = recorded
    start = replace(model, path=path, revision=commit_in(fingerprint))
    try:
        check_model(start, weights=False)
        if weights_fingerprint(start).partition("+")[0] == fingerprint.partition("+")[0]:
            return start
    except SeqtoolError:  # It is gone.
        return None
    return None


def _names_originals(model: ModelConfig, entry: dict[str, Any]) -> bool:
    return bool(_given(model) == entry["given"] or _absolute(model) == entry["absolute"])


def _uses_copies(config: Config, folder: Path) -> bool:
    """Whether `with_starting_models` has put a copy in the place of one of the models."""
    if config.output.overwrite:
        return False
    for key, entry in read_json(folder / KEPT_RECORD)["models"].items():
        model = getattr(config, key)
        if model == replace(model, **_kept_settings(folder, entry)):
            return True
    return False


def _check_unchanged(config: Config, folder: Path) -> None:
    """Another run may have replaced a model since it was hashed, and before it was loaded."""
    for key, entry in read_json(folder / KEPT_RECORD)["models"].items():
        changed = _changed_originals(folder, entry)
        if changed and _names_originals(getattr(config, key), entry):
            raise RunError(
                f"{changed[0]} changed while this run was starting. Repeat the command, and the "
                f"run uses its copy in {folder}."
            )


def _models(config: Config) -> dict[str, ModelConfig]:
    models: dict[str, ModelConfig] = {"model": config.model, "reference": config.reference}
    return {key: model for key, model in models.items() if model.path}


def _needs_copies(config: Config) -> bool:
    return any(_deletable_parts(split_adapter(model)) for model in _models(config).values())


def _deletable_parts(whole: ModelConfig) -> dict[str, str]:
    return {part: str(place) for part, place in _given(whole).items() if may_be_deleted(place)}


def _given(model: ModelConfig) -> dict[str, str | None]:
    return {"path": model.path, "adapter": model.adapter, "tokenizer": model.tokenizer}


def _absolute(model: ModelConfig) -> list[str | None]:
    return [place and os.path.abspath(place) for place in _given(model).values()]


def _kept_settings(folder: Path, entry: dict[str, Any]) -> dict[str, Any]:
    settings = dict(entry["settings"])
    for part, copy in entry["copies"].items():
        settings[part] = str(folder / copy["name"])
    return settings


def _changed_originals(folder: Path, entry: dict[str, Any]) -> list[str]:
    changed = []
    for copy in entry["copies"].values():
        original, kept = Path(copy["original"]), folder / copy["name"]
        names = _model_files(kept)
        # Files of one size and time, as links and these copies are, need not be read.
        equal = filecmp.cmpfiles(original, kept, names)[0]
        if names and (equal != names or _model_files(original) != names):
            changed.append(str(original))
    return changed


def _model_files(folder: Path) -> list[str]:
    """The paths in `folder` of the files that make the model, without an optimiser's state."""
    if is_checkpoint(str(folder)):
        files = [*folder.glob("*"), *folder.glob("config/**/*"), *folder.glob("adapter/**/*")]
    else:
        files = [file for file in folder.glob("*") if file.suffix in _MODEL_SUFFIXES]
        files += folder.glob("additional_chat_templates/*")
    return sorted(file.relative_to(folder).as_posix() for file in files if file.is_file())


def _copy_model(original: Path, target: Path) -> Path:
    """Returns the copy's folder. Small files are copied, since an editor writes through a link."""
    checkpoint = read_checkpoint(str(original))
    if checkpoint is not None and checkpoint.old is not None:
        # Such a checkpoint is a model only beside its run's record and end tokens.
        assert checkpoint.start is not None
        record = read_json(original.resolve().parent.parent / "train.json")
        for part in ("path", "adapter", "tokenizer", "chat_template"):
            place = getattr(checkpoint.start, part)
            if place and os.path.exists(place):
                record["config"]["model"][part] = os.path.abspath(place)
        write_json(target / "train.json", record)
        if checkpoint.generation_config:
            (target / "model").mkdir()
            shutil.copy2(checkpoint.generation_config, target / "model")
        target = target / "checkpoints" / original.resolve().name
    for name in _model_files(original):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(_WEIGHTS):
            link_or_copy(original / name, target / name)
        else:
            shutil.copy2(original / name, target / name)
    return target


def _contents(folder: Path) -> dict[str, int | str | None]:
    """The checksum of each file. Weights have their size instead, as they take long to read."""
    contents: dict[str, int | str | None] = {}
    for file in sorted(folder.rglob("*")):
        name = file.relative_to(folder).as_posix()
        if name.endswith(_WEIGHTS):
            contents[name] = file.stat().st_size
        elif name != KEPT_RECORD:
            contents[name] = file_checksum(file)
    return contents


def _remove(folder: Path) -> None:
    """Delete the folder if it holds just what its record lists, and otherwise rename it."""
    record = folder / KEPT_RECORD
    if is_record(record) and read_json(record)["files"] == _contents(folder):
        remove_folder(folder)
    elif os.path.lexists(folder):
        warn(f"{folder} may hold work of your own, so it is kept as {set_aside(folder)}.")
