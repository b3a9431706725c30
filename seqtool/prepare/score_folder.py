"""score-logprobs' files in a run's folder: the scores, a table, draft features and the page."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from seqtool.config import Config
from seqtool.config.fields import Command
from seqtool.drafts import feature_files, is_whole, shards
from seqtool.messages import warn
from seqtool.report.pages import score_page_path
from seqtool.runs.folder import RunFolder
from seqtool.runs.outputs import release_name, stored_tables
from seqtool.runtime.files import read_json

_LAYOUT_KEYS = ("output.table", "output.unit", "output.omit_tokens")


class ScoresFolder(RunFolder):
    """Tables and draft features are guarded like the scores, by a run that would replace them."""

    def __init__(self, path: Path, config: Config) -> None:
        output = config.output
        kind = output.table or (output.unit and "csv")
        self.lines = path / "scores.jsonl"
        self.table = path / f"scores.{kind}" if kind else None
        self._has_features = config.score.hidden_states
        products = [self.lines, self.table] if self.table else [self.lines]
        page = score_page_path(path)
        super().__init__(path, Command.SCORE_LOGPROBS, output.overwrite, products, page)
        self._has_begun = self.record.exists() or self.journal.exists()

    def guarded(self) -> list[Path]:
        """An earlier run's table goes with that run, or it would pass for this one's."""
        concerned = self._has_features or self.overwrite
        features = shards(self.path / "features") if concerned else ()
        return [*super().guarded(), *stored_tables(self.path), *features]

    def resumes(self, work: dict[str, Any], files: dict[str, Any]) -> bool:
        resumes = super().resumes(work, files)
        if self.overwrite or not resumes:
            return resumes
        if self.record.exists():
            # An earlier release's run lacks these keys, and must not be rewritten by them.
            stored = read_json(self.record)["provenance"]["settings"]
            added = [key for key in _LAYOUT_KEYS if key in files and key not in stored]
            self.refuse_changes({}, {key: files[key] for key in added})
        return True

    def foreign_files(self) -> list[Path]:
        foreign = super().foreign_files()
        # The lines are complete first, so only beside them can an unlisted table be this run's.
        if self.table in foreign and self.lines.exists() and not self.record.exists():
            foreign.remove(self.table)
        features = self.path / "features"
        if self._has_features and os.path.lexists(features) and not features.is_dir():
            foreign.append(features)
        return foreign

    def may_be_edited(self, result: Path) -> bool:
        """Nothing reads a table back, and a spreadsheet changes one just by saving it."""
        return result == self.table

    def movable(self) -> list[Path]:
        features = [self.path / "features"] if self._has_features else []
        return [*super().movable(), *features]

    def _remove(self, path: Path, checksums: dict[str, str | None]) -> None:
        """A feature file holds its own checksums, but other tools write such files too."""
        if path.is_dir() and self._has_begun:
            for file in feature_files(path):
                if is_whole(file):
                    file.unlink()
            if not any(path.iterdir()):
                path.rmdir()
        release_name(path, checksums)

    def _features(self) -> list[Path]:
        folders = shards(self.path / "features") if self._has_features else []
        return [file for folder in folders for file in feature_files(folder)]

    def feature_count(self) -> dict[str, int]:
        return {"feature_files": len(self._features())} if self._has_features else {}

    def others_are_whole(self) -> bool:
        for file in self._features():
            if not is_whole(file):
                warn(f"{file} is damaged, so the features are computed again.")
                return False
        return True

    def is_finished(self, record: dict[str, Any]) -> bool:
        """Earlier releases wrote no page, and the first did not count its features."""
        enough = all(n >= record.get(key, 1) for key, n in self.feature_count().items())
        return enough and all(path.exists() for path in self.products)
