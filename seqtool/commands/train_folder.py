"""A training run's files, and what a rerun makes of them. Only rank 0 calls these methods."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from seqtool.errors import ConfigError, DataError
from seqtool.runtime.files import read_json, whole_file, write_json
from seqtool.runtime.folder import refuse_changes, starts_over
from seqtool.runtime.journal import discard_journal
from seqtool.training.checkpoints import Checkpoints, remove_folder


class TrainFolder:
    def __init__(self, path: Path, checkpoints: Checkpoints, overwrite: bool) -> None:
        self.path, self.checkpoints = path, checkpoints
        self._overwrite = overwrite
        self.record = path / "train.json"  # written at the start; `result` is added at the end
        self.metrics = path / "metrics.jsonl"
        self.model = path / "model"
        self.report = path / "report.html"
        self.reference = path / "reference.npy"
        self.reference_journal = path / "progress-reference.sqlite"

    def stored(self, settings: dict[str, Any]) -> dict[str, Any] | None:
        """train.json of the run to go on with, if there is one. A different run is refused."""
        if starts_over(self._overwrite):
            return None
        try:
            return self._earlier_run(settings)
        except (ConfigError, DataError):
            if not self._overwrite:
                raise
        return None  # a restarted job that had not yet replaced the old run

    def _earlier_run(self, settings: dict[str, Any]) -> dict[str, Any] | None:
        work = [p for p in (self.model, self.metrics, *self.checkpoints.saved()) if p.exists()]
        if not self.record.exists():
            if work:
                raise ConfigError(
                    f"{work[0]} is in the way, and no train.json says which run made it. "
                    "Choose another output.dir, or add output.overwrite=true to replace it."
                )
            return None
        record = read_json(self.record)
        before = record.get("provenance", {}).get("settings", {})
        if work:
            refuse_changes(self.path, before, settings)
        return record if before == settings else None

    def begin(self, record: dict[str, Any], fresh: bool) -> None:
        """Only once a model has loaded may an old run's files go."""
        if fresh:
            # The old record first: whatever a kill leaves here is then refused, and never resumed.
            for file in (self.record, self.metrics, self.report, self.reference):
                file.unlink(missing_ok=True)
            discard_journal(self.reference_journal)
            self.checkpoints.prune(0)
            remove_folder(self.model)
        self.checkpoints.folder.mkdir(exist_ok=True)
        write_json(self.record, record)

    def keep_steps(self, count: int) -> None:
        """Cut metrics.jsonl back to its first `count` steps. Those after them are taken again."""
        if not count:
            self.metrics.unlink(missing_ok=True)
            return
        self.metrics.touch()
        with whole_file(self.metrics, "wb") as file, self.metrics.open("rb") as old:
            kept = sum(bool(file.write(line)) for line in islice(old, count))
            if kept < count:
                raise DataError(
                    f"{self.metrics} has {kept} lines, but the checkpoint is after step {count}. "
                    "Restore the file, or add output.overwrite=true to start over."
                )

    def lines(self) -> Iterator[dict[str, Any]]:
        with self.metrics.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield json.loads(line)
                except ValueError as error:
                    raise DataError(f"{self.metrics}, line {number} is damaged: {error}") from error
