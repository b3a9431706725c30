"""Write a model or an adapter as a folder for other tools. Only `write_export` imports torch.

The files are written to a hidden folder beside output.dir, which is renamed once it is complete.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from seqtool.config import Config, ModelConfig
from seqtool.errors import ConfigError
from seqtool.models.hub import Hub
from seqtool.models.model_folder import MODEL_CARD, carry_over, trainers_folder
from seqtool.models.model_record import folder_checksums
from seqtool.models.resolve import resolve_model
from seqtool.models.source import ModelSource
from seqtool.models.starting_models import (
    AdapterBase,
    describe_start,
    keep_base,
    model_before_training,
)
from seqtool.runs.lock import in_use, lock_run_dir
from seqtool.runs.migration import is_whole_earlier_export, migrate_exported_model
from seqtool.runs.outputs import EXPORT_RECORD
from seqtool.runs.record import RunRecord
from seqtool.runtime.files import atomic_folder, damaged_files
from seqtool.runtime.world import World
from seqtool.types import TokenizerInfo

_LEAST_EFFECT_LEFT = 0.5  # This share of what training changed must survive rounding.


@dataclass(frozen=True)
class Export:
    """An export is a resolved model, and the folder that it goes to."""

    config: Config
    source: ModelSource
    folder: Path  # as the user wrote it
    overwrite: bool  # whether a model in that folder may be replaced

    @property
    def is_adapter(self) -> bool:
        """Whether an adapter is written by itself, without its base."""
        return self.source.adapter is not None and not self.config.export.merge

    @property
    def is_merged(self) -> bool:
        return self.source.adapter is not None and self.config.export.merge

    def rounding_in_words(self, effect_left: float) -> str:
        whose = "the adapter's" if self.source.adapter else "the training's"
        dtype = self.config.export.dtype
        return f"Rounding to {dtype} leaves {effect_left:.0%} of {whose} effect on log-probs."


# Refusals


def check_base(export: Export) -> None:
    """Refuse to write an adapter that peft could not load."""
    source = export.source
    if source.adapter and export.is_adapter and not source.peft_can_read_base:
        raise ConfigError(
            f"The base of {source.adapter.path} is the checkpoint {source.path}, which peft cannot "
            "read. Add export.merge=true."
        )


def check_folder(export: Export) -> None:
    """Refuse a folder that the export may not replace."""
    folder = export.folder
    target = folder.resolve()
    if Path.cwd().is_relative_to(target) or os.path.ismount(target):
        raise ConfigError(
            f"output.dir: export replaces its whole folder, and {target} is a mount point or "
            f"holds the current folder. Name one inside it, such as {folder / 'release'}."
        )
    if target.exists() and not target.is_dir():
        raise ConfigError(f"output.dir: {folder} is a file. Name a folder.")
    _check_source_survives(export.source, target)
    owner = trainers_folder(target)
    if owner is not None:
        raise ConfigError(
            f"output.dir: {owner} belongs to a training run. An export there could be "
            "taken for one of its steps, or be deleted with them. Choose a folder outside it."
        )
    if not target.is_dir():
        return
    names = sorted(entry.name for entry in target.iterdir())
    if names and not export.overwrite:
        raise ConfigError(
            f"{folder} is not empty: it holds {names[-1]}. Choose another output.dir, or add "
            "output.overwrite=true to replace the model there and keep the other files."
        )
    if ".lock" in names and in_use(target):
        raise ConfigError(f"{folder} is in use by another run. Choose another output.dir.")


def _check_source_survives(source: ModelSource, target: Path) -> None:
    checkpoints = {checkpoint.path.resolve() for checkpoint in source.checkpoints}
    for place in source.paths:
        if not os.path.exists(place):
            continue
        read = Path(place).resolve()
        if read.is_relative_to(target) or (read in checkpoints and target.is_relative_to(read)):
            raise ConfigError(
                f"The export would replace {place}, which it needs. Change output.dir."
            )


# An export that is there already, which a repeated sweep passes by


def holds_same_weights(stored: RunRecord, export: Export) -> bool:
    """Tell whether `stored` is a whole export of these weights, with these settings."""
    if stored.content.get("export") != asdict(export.config.export):
        return False
    origin = _origin(export)
    if migrate_exported_model(stored.provenance["model"], origin) != origin:
        return False
    if not stored.checksums:
        return is_whole_earlier_export(stored.folder, stored.content)
    return set(damaged_files(stored.folder, stored.checksums)) <= {stored.folder / MODEL_CARD}


def holds_source_files(
    stored: RunRecord, export: Export, vocabulary: TokenizerInfo, hub: Hub
) -> bool:
    """Tell whether `stored` has the source's config and tokenizer.

    If its digest of them shows that they have changed since, the export is refused. Without a
    digest, the exported files themselves are compared.
    """
    from seqtool.data.tokenize.vocabulary import load_vocabulary, tokenizer_fingerprint
    from seqtool.prepare.source_files import SourceFiles

    source_files = SourceFiles(export.source, vocabulary)
    if stored.content["source_files"] is not None:
        if stored.content["source_files"] != source_files.digest():
            raise ConfigError(
                f"{export.folder} holds an export of these weights, but their tokenizer, template "
                "or generation settings have changed since. Choose another output.dir, or add "
                "output.overwrite=true."
            )
        return True
    settings = ModelConfig(str(export.folder), trust_remote_code=export.source.trust_remote_code)
    exported = load_vocabulary(resolve_model(settings, hub=hub, weights=False))
    if tokenizer_fingerprint(exported) != tokenizer_fingerprint(vocabulary):
        return False
    return source_files.has_config_keys(export.folder)


# Writing


def write_export(export: Export, vocabulary: TokenizerInfo, hub: Hub) -> RunRecord:
    """Convert the model, and replace the one in the folder by it. The user's files there stay."""
    from seqtool.prepare.source_files import SourceFiles
    from seqtool.training.conversion import convert
    from seqtool.training.model_files import base_of, write_model

    config = export.config
    source = export.source
    target = export.folder.resolve()
    with _locked(target):
        untrained = None
        if config.export.dtype != "fp32":
            untrained = model_before_training(source, hub)
        model, effect_left = convert(config, source, untrained, vocabulary.size)
        _check_effect_left(export, effect_left)
        source_files = SourceFiles(source, vocabulary)
        libraries = ("seqtool", "torch", "transformers", "peft")
        content: dict[str, Any] = {
            "export": asdict(config.export),
            "provenance": {
                "model": _origin(export),
                "versions": {name: version(name) for name in libraries},
            },
            "effect_left": effect_left,
            "window": vocabulary.trained_window,
            "source_files": source_files.digest(),
        }

        with atomic_folder(target, World()) as hidden:
            if export.is_adapter:
                keep_base(source, hidden)
                base = AdapterBase.of(source, target, staged_in=hidden)
                base.name_in(model)
                content["base"] = base.described(target)
            else:
                content["start"] = describe_start(source, target)
            generation = getattr(base_of(model), "generation_config", None)
            write_model(model, source_files, generation, hidden)
            content["files"] = {file.name: file.stat().st_size for file in hidden.iterdir()}
            content["checksums"] = folder_checksums(hidden)
            RunRecord.write(hidden / EXPORT_RECORD, content)
            check_folder(export)  # It is checked again, as loading may have taken minutes.
            carry_over(target, hidden)
        return RunRecord.read(target / EXPORT_RECORD)


def _origin(export: Export) -> dict[str, Any]:
    """Return export.json's description of the model that was exported."""
    source = export.source
    return {
        "path": source.settings.path,
        "adapter": source.settings.adapter,
        "training": asdict(source.training) if source.training else None,
        "tokenizer": source.settings.tokenizer,
        "chat_template": source.settings.chat_template,
        "revision": source.fingerprint,
    }


def _check_effect_left(export: Export, effect_left: float | None) -> None:
    if effect_left is None or effect_left >= _LEAST_EFFECT_LEFT:
        return
    advice = "Use export.dtype=fp32"
    if export.is_merged:
        advice += ", or leave out export.merge to write the adapter alone"
    raise ConfigError(
        f"{export.rounding_in_words(effect_left)} Most changes to the weights are smaller than a "
        f"step of {export.config.export.dtype}, and are rounded away. {advice}."
    )


@contextmanager
def _locked(target: Path) -> Iterator[None]:
    """Keep a second export out of `target`. The lock lies beside it, so that it is not exported."""
    holder = target.with_name(f".{target.name}.exporting")
    with lock_run_dir(holder, World()):
        try:
            yield
        finally:
            shutil.rmtree(holder, ignore_errors=True)
