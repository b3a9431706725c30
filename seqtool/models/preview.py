"""What a sweep can tell of a model before its job resolves it.

Nothing here asks the Hub or refuses a model, so that a bad model fails only its own job.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from seqtool.config import ModelConfig
from seqtool.errors import SeqtoolError
from seqtool.models.hub import Location
from seqtool.models.kinds import kind_of
from seqtool.models.parts import explicit_settings
from seqtool.models.training_place import TrainingPlace, trained_part, training_place


@dataclass(frozen=True)
class ModelPreview:
    name: str | None  # This is the adapter if one is named, and otherwise the path.
    training: TrainingPlace | None
    tokenizer_file: Path | None  # This is its tokenizer.json, in a folder or in the Hub's cache.


def preview(settings: ModelConfig) -> ModelPreview:
    place = training_place(settings, quiet=True)
    return ModelPreview(trained_part(settings), place, _tokenizer_file(settings))


def holds_weights_file(path: str) -> bool:
    """Return whether `path` names a model that is one file, such as a GGUF file."""
    return kind_of(path).file_type is not None


def step_of(path: str) -> int | None:
    """Return the training step of the model at `path`, if its trainer's files tell."""
    place = training_place(ModelConfig(path), quiet=True)
    return place.step if place else None


def _tokenizer_file(settings: ModelConfig) -> Path | None:
    try:
        explicit = explicit_settings(settings)
        place = str(explicit.tokenizer or explicit.path)
        if Path(place).is_dir():
            file = Path(place, "tokenizer.json")
            return file if file.is_file() else None
        revision = None if explicit.tokenizer else explicit.revision
        return Location(place, revision).cached_file("tokenizer.json")
    except (SeqtoolError, OSError, ValueError, KeyError, TypeError):
        return None
