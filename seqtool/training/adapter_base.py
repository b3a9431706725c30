"""The base model that a trained adapter names, and needs in order to load."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqtool.config import ModelConfig
from seqtool.models.checkpoint_folder import commit_in, describe_base
from seqtool.models.model_record import STARTING_MODELS


@dataclass(frozen=True)
class AdapterBase:
    path: str  # a Hub id, or the absolute path of a folder
    fingerprint: str
    original: str | None  # where `path` is a copy that seqtool keeps, the folder that it copied

    @classmethod
    def of(
        cls, source: ModelConfig, fingerprint: str, owner: Path, kept: dict[str, str] | None
    ) -> AdapterBase:
        """The base of `source`, which has been through `split_adapter` and has `fingerprint`.

        `kept` is what `kept_base` says of the run or export in the folder `owner`.
        """
        path, fingerprint = str(source.path), fingerprint.partition("+")[0]
        if kept is not None:
            copy = owner.resolve() / STARTING_MODELS / kept["name"]
            return cls(str(copy), fingerprint, kept["original"])
        if Path(path).exists():
            path = str(Path(path).resolve())
        return cls(path, fingerprint, None)

    def name_in(self, model: Any) -> None:
        """Record the base in the adapter's config, where peft looks for it."""
        settings = model.active_peft_config
        settings.base_model_name_or_path = self.path
        settings.revision = commit_in(self.fingerprint)

    def described(self, folder: Path) -> dict[str, Any]:
        """The base as the record of the adapter in `folder` has it."""
        return describe_base(folder, self.path, self.fingerprint, self.original)
