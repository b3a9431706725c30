"""A stored reference is a model's head, and the head's input at every target of some data.

Together they give the model's whole distributions, without the model. They lie in `distributions/`
in the folder of the run that wrote them:

    reference.json       what was scored and how. Once all is written, it has a "fingerprint"
    head.safetensors     "weight" [V, H] and any "bias" [V]
    inputs.safetensors   with index.safetensors, as `runs/head_inputs.py` describes them
    tokenizer/           the model's tokenizer and config, for a GGUF file that lacks its own
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from seqtool.config import ReferenceConfig
from seqtool.errors import ConfigError, Damaged, DataError
from seqtool.models.hub import ADAPTER_CONFIG_FILE, CONFIG_FILE
from seqtool.runs.head_inputs import INPUTS, HeadInputs, RowFormat
from seqtool.runs.matching import why_other_tokens
from seqtool.runs.outputs import (
    CHECKPOINT_RECORD,
    DISTRIBUTIONS,
    EVAL_RECORD,
    MODEL,
    REFERENCE_RECORD,
    SCORE_RECORD,
    is_listed_as_it_is,
    is_record,
)
from seqtool.runs.record import StoredData, StoredModel
from seqtool.runtime.files import read_json

HEAD = "head.safetensors"
TOKENIZER = "tokenizer"


@dataclass(frozen=True)
class HeadDescription:
    """What a reader must know of the stored model, beside its head's tensors."""

    dtype: str  # of the head's inputs
    width: int
    scale: float  # These two make the LogitTransform.
    cap: float | None
    alone_above: int | None  # In a longer example, a prefix gets other scores than in a short one.
    # These three are the TokenizerInfo's that the data was tokenised for.
    vocabulary_size: int
    context: int | None
    trained_window: int | None

    @property
    def row_format(self) -> RowFormat:
        return RowFormat(self.dtype, self.width)


@dataclass(frozen=True)
class StoredReference:
    """The record of a stored reference. It holds no open file, so ranks can exchange it."""

    folder: Path
    command: str  # that wrote it
    settings: dict[str, Any]  # all that its run's scores depend on
    head: HeadDescription
    model: StoredModel
    precision: str
    data: dict[str, StoredData]
    versions: dict[str, str]  # of the libraries that wrote it
    checksums: dict[str, str | int | None]  # The inputs have their size here, and their own checks.
    fingerprint: str | None  # None until it is finished

    @classmethod
    def read(cls, folder: Path) -> StoredReference:
        """Read the record in `folder`. A missing, damaged or foreign one raises DataError."""
        path = folder / REFERENCE_RECORD
        content = read_json(path)
        try:
            provenance = content["provenance"]
            data = {}
            for name, entry in provenance["data"].items():
                data[name] = StoredData.from_json(entry)
            return cls(
                folder,
                content["command"],
                provenance["settings"],
                HeadDescription(**content["head"]),
                StoredModel.from_json(provenance["model"]),
                provenance["precision"],
                data,
                provenance["versions"],
                provenance["checksums"],
                content["fingerprint"],
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise DataError(f"{path} is not the record of a stored reference.") from error

    @property
    def tokenizer_folder(self) -> Path | None:
        if any(name.startswith(f"{TOKENIZER}/") for name in self.checksums):
            return self.folder / TOKENIZER
        return None

    @property
    def advice(self) -> str:
        return f"Repeat the {self.command} command that wrote it."

    def damaged_file(self) -> Path | None:
        """Return a file that is missing or has changed. Of the inputs, only the size is seen."""
        for name in self.checksums:
            path = self.folder / name
            # The user may have moved a large file to another disk, and left a link.
            real = path.resolve()
            listed = {real.name: self.checksums[name]}
            if not real.is_file() or not is_listed_as_it_is(real, real.parent, listed):
                return path
        return None

    def open_inputs(self) -> HeadInputs:
        return HeadInputs(self.folder, self.head.row_format, self.advice)

    def described(self, path: str | None) -> dict[str, Any]:
        """Return the reference's entry in the provenance of a run that names it by `path`."""
        described = asdict(self.model) | {"path": path, "adapter": None}
        stored = {"model": self.model.name, "fingerprint": self.fingerprint}
        return described | {"precision": self.precision, "stored": stored}

    def lacks(
        self, place: str, name: str, settings: Mapping[str, Any], is_training: bool
    ) -> DataError:
        """Return the refusal of the record at `place`, whose tokens were not stored.

        `settings` are all that decides the tokens of its data set, which is `name`.
        """
        lines = [f"{place}: the stored reference in {self.folder} has other tokens or windows."]
        lines += why_other_tokens(self.model, self.data, name, settings, is_training)
        lines.append("Use the same settings in both commands, or name the model with reference=.")
        return DataError("\n".join(lines))


def find_stored_reference(settings: ReferenceConfig) -> StoredReference | None:
    """Return the finished reference that `settings` name, or None if they name a model."""
    folder = _stored_folder(Path(str(settings.path)))
    if folder is None:
        return None
    for key, value in asdict(settings).items():
        if value and key != "path":
            raise ConfigError(
                f"reference.{key} cannot change {settings.path}, which is a stored reference. "
                "Leave it out."
            )
    try:
        stored = StoredReference.read(folder)
    except Damaged as error:
        advice = "Repeat the command that stored the reference, with output.overwrite=true."
        raise Damaged(f"{error}\n{advice}") from error
    if stored.fingerprint is None:
        raise DataError(f"The stored reference in {folder} is not finished. {stored.advice}")
    return stored


def check_files(stored: StoredReference) -> None:
    """Refuse a stored reference with a damaged file. Its inputs are checked as they are read."""
    damaged = stored.damaged_file()
    if damaged is not None:
        raise Damaged(f"{damaged} is damaged or missing. {stored.advice}")


def _stored_folder(path: Path) -> Path | None:
    # A model's folder stays a model, even if a run has written into it.
    models_files = (CONFIG_FILE, ADAPTER_CONFIG_FILE, CHECKPOINT_RECORD)
    if not path.is_dir() or any((path / name).is_file() for name in models_files):
        return None
    for folder in (path / DISTRIBUTIONS, path):
        if (folder / REFERENCE_RECORD).is_file() or (folder / INPUTS).is_file():
            return folder
    is_scoring_run = is_record(path / EVAL_RECORD) or is_record(path / SCORE_RECORD)
    if is_scoring_run and not (path / MODEL).is_dir():
        raise ConfigError(
            f"reference: the run in {path} stored no reference. Repeat its command with "
            "output.as_reference=true."
        )
    return None
