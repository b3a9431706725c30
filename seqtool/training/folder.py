"""A training run's files, and what a rerun makes of them. Only rank 0 calls these methods."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from seqtool.errors import DataError
from seqtool.runtime.files import atomic_write, read_json, remove_folder, write_json
from seqtool.runtime.folder import refuse_changes, refuse_unclaimed, starts_over
from seqtool.runtime.journal import discard_journal
from seqtool.runtime.world import was_restarted
from seqtool.training.checkpoints import Checkpoints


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

    def outputs(self) -> list[Path]:
        """What a fresh run replaces."""
        return [*self._work(), self.record, self.report, self.reference]

    def _work(self) -> list[Path]:
        return [self.model, self.metrics, *self.checkpoints.saved()]

    def data_commits(self) -> dict[tuple[str, str | None], str]:
        """The Hub commits that the run here began on, so that a push cannot stop its resume."""
        if self._overwrite and not was_restarted():
            return {}
        try:
            sets = read_json(self.record).get("provenance", {}).get("data", {}).values()
        except DataError:  # there is no run, or `stored` will say what is wrong with it
            return {}
        return {
            (data["path"], data["settings"].get("data.revision")): data["revision"]
            for data in sets
            if data.get("revision")
        }

    def stored(self, settings: dict[str, Any]) -> dict[str, Any] | None:
        """train.json of the run to go on with, if there is one. A different run is refused."""
        fresh = starts_over(self._overwrite, lambda: self._refuse_other_run(settings))
        if fresh or not self.record.exists():
            return None
        record = read_json(self.record)
        return record if _settings_of(record) == settings else None

    def _refuse_other_run(self, settings: dict[str, Any]) -> None:
        if not self.record.exists():
            evaluated = (self.path / "results.json").exists()
            refuse_unclaimed([*self._work(), *([self.report] if evaluated else [])], "train")
            return
        before = _settings_of(read_json(self.record))
        if any(path.exists() for path in self._work()):  # else there is nothing to lose
            refuse_changes(self.path, before, settings)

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
        with atomic_write(self.metrics, "wb") as file, self.metrics.open("rb") as old:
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


def _settings_of(record: dict[str, Any]) -> dict[str, Any]:
    return dict(record.get("provenance", {}).get("settings", {}))
