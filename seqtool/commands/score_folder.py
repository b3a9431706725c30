"""score-logprobs' files in a run's folder: the scores, a table, draft features and the page."""

from __future__ import annotations

from itertools import filterfalse
from pathlib import Path
from typing import Any

from seqtool.config import Config
from seqtool.config.fields import Command
from seqtool.drafts import is_whole, shards
from seqtool.report.console import say
from seqtool.report.pages import score_page_path
from seqtool.runtime.files import read_json
from seqtool.runtime.folder import RunFolder, stored_tables

_LAYOUT_KEYS = ("output.table", "output.unit", "output.omit_tokens")


class ScoresFolder(RunFolder):
    """Tables and draft features are guarded like the scores, by a run that would replace them."""

    def __init__(self, path: Path, config: Config) -> None:
        output = config.output
        kind = output.table or (output.unit and "csv")
        self.lines = path / "scores.jsonl"
        self.table = path / f"scores.{kind}" if kind else None
        self.page = score_page_path(path)
        self._has_features = config.score.hidden_states
        files = path / "run.json", path / "progress-score.sqlite"
        products = [self.lines, self.table] if self.table else [self.lines]
        super().__init__(
            path, Command.SCORE_LOGPROBS, output.overwrite, *files, products, [self.page]
        )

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
        elif self.table and self.table.exists() and not self.lines.exists():
            # A stopped run may go on with a table added, which must not replace a user's file.
            raise self.in_the_way(self.table)
        return True

    def _features(self) -> list[Path]:
        folders = shards(self.path / "features") if self._has_features else []
        return [file for folder in folders for file in folder.glob("*.ckpt")]

    def feature_count(self) -> dict[str, int]:
        return {"feature_files": len(self._features())} if self._has_features else {}

    def others_are_whole(self) -> bool:
        if torn := next(filterfalse(is_whole, self._features()), None):
            say(f"{torn} is damaged, so the features are computed again.", "yellow")
        return torn is None

    def is_finished(self, record: dict[str, Any]) -> bool:
        """Earlier releases wrote no page, and the first did not count its features."""
        enough = all(n >= record.get(key, 1) for key, n in self.feature_count().items())
        return enough and all(path.exists() for path in self.products)
