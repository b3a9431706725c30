"""A scoring run's files, and what a rerun makes of them. Only rank 0 calls these methods."""

from __future__ import annotations

import shutil
from contextlib import closing
from pathlib import Path
from typing import Any

from seqtool.runtime.files import read_json, write_json
from seqtool.runtime.folder import refuse_changes, refuse_unclaimed, starts_over
from seqtool.runtime.journal import Journal, discard_journal
from seqtool.types import Purpose


def report_path(folder: Path) -> Path:
    """eval-ppl's page. Where train has a report.html of its own, leave it be."""
    return folder / ("eval.html" if (folder / "metrics.jsonl").exists() else "report.html")


class ScoringFolder:
    def __init__(self, path: Path, purpose: Purpose, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite
        self._evaluates = purpose == "eval"
        # The result is written last, and marks the run as finished.
        self.result = path / ("results.json" if self._evaluates else "run.json")
        self.lines = path / ("documents.jsonl" if self._evaluates else "scores.jsonl")
        self.report = report_path(path)
        self.features = path / "features"
        self.outputs = [self.result, self.lines, *([self.report] if self._evaluates else [])]
        self.journal: Journal | None = None  # open from `begin` to `close`
        self._journal_path = path / f"progress-{purpose}.sqlite"
        self._fresh = False

    def stored(self, scores: dict[str, Any], files: dict[str, Any]) -> dict[str, Any] | None:
        """The finished run's result, if there is one. A different run is refused.

        `scores` are the settings that the scores depend on, and `files` those that only change
        what is written of them.
        """
        self._fresh = starts_over(self._overwrite, lambda: self._refuse_other_run(scores, files))
        return read_json(self.result) if not self._fresh and self._is_finished() else None

    def _is_finished(self) -> bool:
        return all(path.exists() for path in self.outputs)

    def _refuse_other_run(self, scores: dict[str, Any], files: dict[str, Any]) -> None:
        if self.result.exists():
            before = read_json(self.result).get("provenance", {}).get("settings", {})
            refuse_changes(self.path, before, scores | files)
        elif not self._journal_path.exists():
            refuse_unclaimed([self.lines], "eval-ppl" if self._evaluates else "score-logprobs")
        if self._journal_path.exists() and not self._is_finished():
            with closing(Journal(self._journal_path)) as journal:
                refuse_changes(self.path, journal.settings() or scores, scores)

    def begin(self, scores: dict[str, Any]) -> None:
        """Only once the model has loaded may an old run's files go."""
        if self._fresh:
            for path in self.outputs:
                path.unlink(missing_ok=True)
            discard_journal(self._journal_path)
            for shard in () if self._evaluates else self.features.glob("rows_*-*"):
                shutil.rmtree(shard)
        self.journal = Journal(self._journal_path)
        self.journal.begin(scores)

    def finish(self, result: dict[str, Any]) -> None:
        write_json(self.result, result)
        self.close()
        discard_journal(self._journal_path)

    def close(self) -> None:
        if self.journal is not None:
            self.journal.close()
