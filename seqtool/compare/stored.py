"""What `compare` reads of any scoring run's record, beside its figures."""

from __future__ import annotations

from pathlib import Path
from typing import Any


class StoredRun:
    """A scoring run. A malformed record raises AttributeError, KeyError or TypeError."""

    command: str

    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        provenance, model = record["provenance"], record["provenance"]["model"]
        self.folder, self.precision = folder, provenance["precision"]
        self.model = " + ".join(filter(None, (model["path"], model["adapter"])))
        self.title = f"{self.model}, {self.precision}"
        self.tokenizer: str | None = model["tokenizer_fingerprint"]
        self.sources: dict[str, Any] = {}  # each data set's provenance, which a subclass fills

        training, logger = model.get("training") or {}, record.get("config", {}).get("logger", {})
        steps = (logger.get("step"), training.get("step"))  # the user's own comes first
        self.step: int | None = next((step for step in steps if type(step) is int), None)
        self.is_checkpoint = bool(training.get("run"))
        # What the checkpoints of one curve share.
        self.curve = str(training.get("run") or logger.get("name") or "")

    def fingerprints(self, name: str) -> set[str]:
        """The data's fingerprints, with and without ids. Sharing one means the same data."""
        source = self.sources[name]
        return {source["fingerprint"], source.get("fingerprint_without_id", source["fingerprint"])}
