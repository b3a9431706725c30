"""A run keeps the models that it starts from, where seqtool may delete or replace them.

Another run prunes its checkpoints and rewrites its `model/`. This run needs them to resume, and an
adapter needs its base for good. So they get hard links in `starting-models/`, which take no space
while the originals last. That folder's record, kept.json, has these keys:

    models    an entry for the model and for the reference, if any part of it was copied
    windows   the trained window of each copy, which its own files do not tell
    files     each file's checksum, or its size if it holds weights
"""

from __future__ import annotations

import filecmp
import os
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from seqtool.config import Config, ModelConfig
from seqtool.errors import ConfigError, DataError, RunError, SeqtoolError
from seqtool.messages import warn
from seqtool.models.checkpoint import (
    ADAPTER,
    CONFIG,
    Checkpoint,
    commit_in,
    describe_base,
    find_input,
    is_checkpoint,
    locate_base,
    read_checkpoint,
)
from seqtool.models.hub import Hub
from seqtool.models.model_folder import link_or_copy
from seqtool.models.model_record import read_record, run_of_model
from seqtool.models.resolve import identify_model, resolve_model
from seqtool.models.source import Models, ModelSource
from seqtool.models.trained_window import window_of
from seqtool.runs.outputs import (
    CHECKPOINTS,
    EXPORT_RECORD,
    KEPT_RECORD,
    MODEL,
    STARTING_MODELS,
    TRAIN_RECORD,
    delete_or_rename,
    is_decay,
    is_record,
)
from seqtool.runs.record import RunRecord
from seqtool.runs.run_folder import starts_over
from seqtool.runtime.files import atomic_folder, file_checksum, read_json, write_json
from seqtool.runtime.world import World

# The name of each copy's folder, by the model's role and the setting that names the part.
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


@dataclass(frozen=True)
class _KeptModel:
    """One model's entry in kept.json. Its parts are the settings path, adapter and tokenizer."""

    given: dict[str, str | None]  # the parts as the user wrote them
    absolute: list[str | None]  # the same, as absolute paths
    settings: dict[str, str | None]  # the revision and the parts, with none left implicit
    copies: dict[str, dict[str, str]]  # for each copied part, its "name" here and its "original"

    def is_named_by(self, model: ModelConfig) -> bool:
        """Tell whether these settings name the originals, from any working folder."""
        return _parts(model) == self.given or _absolute_parts(model) == self.absolute

    def in_place_of(self, model: ModelConfig, folder: Path) -> ModelConfig:
        """Return `model`, naming the copies in `folder` instead of their originals."""
        settings: dict[str, Any] = dict(self.settings)
        for part, copy in self.copies.items():
            settings[part] = str(folder / copy["name"])
        return replace(model, **settings)

    def changed_original(self, folder: Path) -> Path | None:
        """Return the first original that is gone, or that differs from its copy in `folder`."""
        for copy in self.copies.values():
            original = Path(copy["original"])
            kept = folder / copy["name"]
            names = _model_files(kept)
            # Files of one size and time, as links and these copies are, need not be read.
            equal, _, _ = filecmp.cmpfiles(original, kept, names)
            if names and (equal != names or _model_files(original) != names):
                return original
        return None


def _kept_models(folder: Path) -> dict[str, _KeptModel]:
    """Read the entries of a `starting-models` folder by role. A user's own folder has none."""
    if not is_record(folder / KEPT_RECORD):
        return {}
    entries = read_json(folder / KEPT_RECORD)["models"]
    return {role: _KeptModel(**entry) for role, entry in entries.items()}


# What train does with its starting models, in this order. Only rank 0 calls these.


def with_starting_models(config: Config, run: Path) -> Config:
    """Return the config, with the run's own copy of each model that has changed or is gone."""
    if starts_over(config.output.overwrite) or not (run / TRAIN_RECORD).exists():
        return config
    folder = run / STARTING_MODELS
    copies: dict[str, Any] = {}
    for role, kept in _kept_models(folder).items():
        model = getattr(config, role)
        changed = kept.changed_original(folder)
        if changed and kept.is_named_by(model):
            warn(
                f"{changed} has changed or is gone since this run began, so the run uses its "
                f"copy in {folder}. To train on what is there now, choose another output.dir."
            )
            copies[role] = kept.in_place_of(model, folder)
    return replace(config, **copies)


def check_starting_models(config: Config, models: Models, run: Path) -> None:
    """Refuse a run that needs the name `starting-models`, if the user has something of it."""
    folder = run / STARTING_MODELS
    is_users = os.path.lexists(folder) and not is_record(folder / KEPT_RECORD)
    if is_users and not config.output.overwrite and _needs_copies(models):
        raise ConfigError(
            f"{folder} is in the way, and no train run here made it. "
            "Move it, or choose another output.dir."
        )


def keep_starting_models(config: Config, models: Models, run: Path, resumes: bool) -> None:
    """Call this after each model has loaded, once a run may replace an earlier one's files."""
    folder = run / STARTING_MODELS
    is_ours = is_record(folder / KEPT_RECORD)
    if is_ours and (resumes or _uses_copies(config, folder)):
        _check_unchanged(config, folder)
    elif _needs_copies(models):
        by_role = {}
        for role, source in zip(_FOLDERS, models, strict=False):
            by_role[role] = (source.settings, source.explicit)
        # The new links are made first, since the run may start from one of the old.
        with atomic_folder(folder, World()) as hidden:
            _keep_models(hidden, by_role)
            _remove(folder)
    elif is_ours:
        _remove(folder)


def kept_copy(source: ModelSource, run: Path, seed: int, hub: Hub) -> ModelSource | None:
    """Return the model as the run's copies make it up, or None if it keeps no part of it."""
    folder = run / STARTING_MODELS
    kept = _kept_models(folder).get("model")
    if kept is None:
        return None
    copy = resolve_model(kept.in_place_of(source.settings, folder), hub=hub, weights=False)
    copy = identify_model(copy, seed)
    if copy.fingerprint != source.fingerprint:
        raise RunError(
            f"{source.settings.path} changed while this run was starting. To train on what is "
            "there now, add output.overwrite=true."
        )
    return copy


def _needs_copies(models: Models) -> bool:
    return any(_deletable_parts(source.explicit) for source in models)


def _uses_copies(config: Config, folder: Path) -> bool:
    """Tell whether `with_starting_models` has put a copy in the place of one of the models."""
    if config.output.overwrite:
        return False
    for role, kept in _kept_models(folder).items():
        model = getattr(config, role)
        if model == kept.in_place_of(model, folder):
            return True
    return False


def _check_unchanged(config: Config, folder: Path) -> None:
    """Another run may have replaced a model since it was hashed, and before it was loaded."""
    for role, kept in _kept_models(folder).items():
        changed = kept.changed_original(folder)
        if changed and kept.is_named_by(getattr(config, role)):
            raise RunError(
                f"{changed} changed while this run was starting. Repeat the command, and the "
                f"run uses its copy in {folder}."
            )


# An adapter's base


@dataclass(frozen=True)
class AdapterBase:
    """The base is the model that a trained adapter names, and needs in order to load."""

    path: str  # a Hub id, or the absolute path of a folder
    fingerprint: str
    original: str | None  # where `path` is a copy that seqtool keeps, the folder that it copied
    quantize: str | None  # how it was quantised while the adapter learnt

    @classmethod
    def of(cls, source: ModelSource, owner: Path, staged_in: Path | None = None) -> AdapterBase:
        """Return the base of an adapter on `source`, as the run or export in `owner` keeps it.

        An export's files are `staged_in` a hidden folder, which is yet to become `owner`.
        """
        fingerprint = _base_fingerprint(source)
        copy = _kept_base(staged_in or owner)
        if copy is not None:
            path = owner.resolve() / STARTING_MODELS / copy["name"]
            return cls(str(path), fingerprint, copy["original"], source.quantize)
        if source.weights.is_local:
            return cls(str(Path(source.path).resolve()), fingerprint, None, source.quantize)
        return cls(source.path, fingerprint, None, source.quantize)

    def name_in(self, model: Any) -> None:
        """Record the base in the adapter's config, where peft looks for it."""
        settings = model.active_peft_config
        settings.base_model_name_or_path = self.path
        settings.revision = commit_in(self.fingerprint)

    def described(self, folder: Path) -> dict[str, Any]:
        """Return the base as the record of the adapter in `folder` has it."""
        described = describe_base(folder, self.path, self.fingerprint, self.original)
        if self.quantize:
            described["quantize"] = self.quantize
        return described


def keep_base(source: ModelSource, export: Path) -> None:
    """Link an adapter's base into its `export`, if seqtool may delete the base where it is."""
    if _may_be_deleted(source.path):
        base = ModelConfig(source.path)
        _keep_models(export / STARTING_MODELS, {"model": (base, base)})


def _kept_base(owner: Path) -> dict[str, str] | None:
    kept = _kept_models(owner / STARTING_MODELS).get("model")
    if kept is None:
        return None
    return kept.copies.get("path")


def _base_fingerprint(source: ModelSource) -> str:
    """Return the first part of a fingerprint, which is `<base>` or `<base>+<adapter>`."""
    assert source.fingerprint is not None
    return source.fingerprint.partition("+")[0]


# The model before training, against which export measures what rounding leaves


def model_before_training(source: ModelSource, hub: Hub) -> ModelSource | None:
    """Return what `source` was trained from, if that is known and is still as it was."""
    if source.adapter:
        return source.without_adapter()
    recorded = _recorded_start(source)
    if recorded is None:
        return None
    path, fingerprint = recorded
    settings = replace(source.explicit, path=path, revision=commit_in(fingerprint))
    try:
        start = resolve_model(settings, hub=hub, weights=False)
        start.check_bases()
        is_unchanged = start.kind.fingerprint() == fingerprint.partition("+")[0]
    except SeqtoolError:  # It is gone.
        return None
    return start if is_unchanged else None


def describe_start(source: ModelSource, export: Path) -> dict[str, Any] | None:
    """Describe what `source` was trained from, so that an export of its `export` finds it too."""
    if source.adapter:
        return describe_base(export, source.path, _base_fingerprint(source))
    recorded = _recorded_start(source)
    if recorded is None:
        return None
    path, fingerprint = recorded
    return describe_base(export, path, fingerprint)


def _recorded_start(source: ModelSource) -> tuple[str, str] | None:
    """Return the place and fingerprint of what a checkpoint, `model/` or export began as."""
    if source.is_random or not os.path.isdir(source.path):
        return None
    folder = Path(source.path).resolve()
    try:
        start = read_record(folder).get("start")
        if start is not None:
            return locate_base(folder, start), start["fingerprint"]
        if is_checkpoint(source.path):
            run: RunRecord | None = RunRecord.read(folder.parent.parent / TRAIN_RECORD)
        else:
            run = run_of_model(folder)
        if run is None or run.config["model"].get("init") == "random":
            return None
        path = str(find_input(run, run.config["model"]["path"]))
        copy = _kept_base(run.folder)
    except (DataError, KeyError):  # The folder was copied out of its run.
        return None
    if copy is not None:
        path = str(run.folder / STARTING_MODELS / copy["name"])
    return path, str(run.model.revision)


# Making and removing the copies


def _keep_models(folder: Path, models: dict[str, tuple[ModelConfig, ModelConfig]]) -> None:
    """Fill `folder` with those parts of the models that seqtool may delete, and with its record.

    `models` has the user's settings and the explicit ones, for each role.
    """
    entries = {}
    windows = {}
    for role, (settings, explicit) in models.items():
        copies = {}
        for part, original in _deletable_parts(explicit).items():
            name = _FOLDERS[role][part]
            copy = _copy_model(Path(original), folder / name)
            copies[part] = {
                "name": copy.relative_to(folder).as_posix(),
                "original": os.path.abspath(original),
            }
            windows[name] = window_of(original)
        if copies:
            explicit_parts = {"revision": explicit.revision, **_parts(explicit)}
            kept = _KeptModel(_parts(settings), _absolute_parts(settings), explicit_parts, copies)
            entries[role] = asdict(kept)
    record = {"models": entries, "windows": windows, "files": _contents(folder)}
    write_json(folder / KEPT_RECORD, record)


def _parts(model: ModelConfig) -> dict[str, str | None]:
    return {"path": model.path, "adapter": model.adapter, "tokenizer": model.tokenizer}


def _absolute_parts(model: ModelConfig) -> list[str | None]:
    return [os.path.abspath(place) if place else place for place in _parts(model).values()]


def _deletable_parts(explicit: ModelConfig) -> dict[str, str]:
    deletable = {}
    for part, place in _parts(explicit).items():
        if place is not None and _may_be_deleted(place):
            deletable[part] = place
    return deletable


def _may_be_deleted(place: str) -> bool:
    """Tell whether a later seqtool command may delete or replace this folder."""
    if not os.path.isdir(place):
        return False
    folder = Path(place).resolve()
    for checkpoint in (folder, folder.parent):  # Its adapter and tokenizer are in subfolders.
        is_in_run = checkpoint.parent.name == CHECKPOINTS or is_decay(checkpoint.parent)
        if is_in_run and is_checkpoint(str(checkpoint)):
            return True
    if any(parent.name == STARTING_MODELS for parent in folder.parents):
        return True
    return run_of_model(folder) is not None or is_record(folder / EXPORT_RECORD)


def _model_files(folder: Path) -> list[str]:
    """Return the paths in `folder` of the files that make the model, without an optimiser's."""
    if is_checkpoint(str(folder)):
        files = [*folder.glob("*"), *folder.glob(f"{CONFIG}/**/*"), *folder.glob(f"{ADAPTER}/**/*")]
    else:
        files = [file for file in folder.glob("*") if file.suffix in _MODEL_SUFFIXES]
        files += folder.glob("additional_chat_templates/*")
    return sorted(file.relative_to(folder).as_posix() for file in files if file.is_file())


def _copy_model(original: Path, target: Path) -> Path:
    """Copy a model to `target` or to a folder below it, and return the copy's folder."""
    checkpoint = read_checkpoint(str(original))
    if checkpoint is not None and checkpoint.old is not None:
        _copy_old_run(checkpoint, target)
        target = target / CHECKPOINTS / original.resolve().name
    for name in _model_files(original):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(_WEIGHTS):
            link_or_copy(original / name, target / name)
        else:  # An editor would write through a link, so a small file is really copied.
            shutil.copy2(original / name, target / name)
    return target


def _copy_old_run(checkpoint: Checkpoint, target: Path) -> None:
    """Copy the run's record and end tokens, without which an old checkpoint is no model."""
    assert checkpoint.start is not None
    content = RunRecord.read(checkpoint.path.resolve().parent.parent / TRAIN_RECORD).content
    for part in ("path", "adapter", "tokenizer", "chat_template"):
        place = getattr(checkpoint.start, part)
        if place and os.path.exists(place):
            content["config"]["model"][part] = os.path.abspath(place)
    RunRecord.write(target / TRAIN_RECORD, content)
    if checkpoint.generation_config:
        (target / MODEL).mkdir()
        shutil.copy2(checkpoint.generation_config, target / MODEL)


def _contents(folder: Path) -> dict[str, int | str | None]:
    """Return each file's checksum. Weights have their size instead, as they take long to read."""
    contents: dict[str, int | str | None] = {}
    for file in sorted(folder.rglob("*")):
        name = file.relative_to(folder).as_posix()
        if name.endswith(_WEIGHTS):
            contents[name] = file.stat().st_size
        else:
            contents[name] = file_checksum(file)
    return contents


def _remove(folder: Path) -> None:
    """Delete the folder if it holds only what its record lists, and otherwise rename it."""
    record = folder / KEPT_RECORD
    listed = {}
    if is_record(record):
        listed = read_json(record)["files"] | {KEPT_RECORD: file_checksum(record)}
    delete_or_rename(folder, {f"{folder.name}/{name}": listed[name] for name in listed})
