"""The files of a scoring command: its lines and page, and any table or draft features."""

from __future__ import annotations

from pathlib import Path

from seqtool.config import Config
from seqtool.config.fields import Command
from seqtool.drafts import feature_files, is_whole, shards
from seqtool.messages import warn
from seqtool.prepare.attempt import Attempt, discard_outdated_journal
from seqtool.runs.outputs import (
    FEATURES,
    REWRITTEN,
    TABLES,
    copy_aside,
    delete_or_rename,
    is_unchanged,
    stored_checksums,
    stored_tables,
)
from seqtool.runs.record import RunRecord
from seqtool.runs.run_folder import RunFolder, StoredRun, foreign_among
from seqtool.runtime.files import discard


class ScoringFolder(RunFolder):
    """The folder of eval-ppl, eval-tasks or score-logprobs. Only rank 0 touches its files."""

    def __init__(self, path: Path, command: Command, config: Config) -> None:
        output = config.output
        super().__init__(path, command, output.overwrite)
        self.rewritten = path / REWRITTEN
        self.table: Path | None = None
        self.features: Path | None = None
        if command == Command.SCORE_LOGPROBS:
            if output.table or output.unit:
                self.table = path / TABLES[output.table or "csv"]
            if config.score.hidden_states:
                self.features = path / FEATURES

    @property
    def results(self) -> list[Path]:
        """The files whose checksums the record lists."""
        return [self.lines, self.table] if self.table else [self.lines]

    def replaced_files(self) -> list[Path]:
        """List what a fresh run replaces, beside the page."""
        files = [self.record, *self.results]
        if self.command != Command.SCORE_LOGPROBS:
            return files
        # An earlier run's table goes with that run, or it would pass for this one's.
        other_tables = {self.path / name for name in TABLES.values()} - {self.table}
        if any(table.exists() for table in other_tables):
            files += [table for table in stored_tables(self.path) if table in other_tables]
        if self.features or self.overwrite:
            files += shards(self.path / FEATURES)
        return files

    def refuse_foreign_files(self, stored: StoredRun | None) -> None:
        """Refuse to write over anything that is not the stored run's."""
        if stored is None:
            self.refuse_files_in_the_way(self.replaced_files())
        checksums = stored.checksums if stored else {}
        foreign = foreign_among([*self.results, self.journal, self.page], checksums)
        # The lines are complete first, so only beside them can an unlisted table be this run's.
        if self.table in foreign and self.lines.exists() and not self.record.exists():
            foreign.remove(self.table)
        if self.features and not self.features.is_dir():
            foreign.append(self.features)
        self.refuse_files_in_the_way(foreign)

    def settle_rewrite(self) -> None:
        """Put the files in `rewritten` in place if all of them are there, and else discard them.

        Their record is written last and moved last. So a rewrite that fails leaves the finished
        run as it was, and the next command completes one that was killed while its files moved.
        """
        if self.command != Command.SCORE_LOGPROBS:
            return
        new_record = self.rewritten / self.record.name
        if new_record.exists() and self.record.exists():
            checksums = stored_checksums(self.record)
            for name in (*TABLES.values(), self.lines.name):
                if not (self.rewritten / name).exists():
                    continue
                if not is_unchanged(self.path / name, checksums):
                    delete_or_rename(self.path / name)
                (self.rewritten / name).replace(self.path / name)
            new_record.replace(self.record)
        discard(self.rewritten)

    def list_feature_files(self) -> list[Path]:
        if self.features is None:
            return []
        files = []
        for shard in shards(self.features):
            files += feature_files(shard)
        return files

    def _has_all_files(self, record: RunRecord) -> bool:
        if not all(path.exists() for path in self.results):
            return False
        if self.command != Command.SCORE_LOGPROBS:
            return self.page.exists()
        # A lost page is not worth scoring everything again.
        if self.features is None:
            return True
        return len(self.list_feature_files()) >= int(record.content["feature_files"])

    def verify(self, record: RunRecord) -> bool:
        """Return whether the finished run's files are all there and sound, and warn of damage."""
        if not self._has_all_files(record):
            return False
        is_sound = record.matches_checksum(self.lines)
        if not is_sound:
            self.keep_damaged_copy(self.lines)
        # Nothing reads a table back, and a spreadsheet changes one just by saving it.
        if self.table and not record.matches_checksum(self.table):
            warn(f"{self.table} has changed since it was written. To get it again, move it.")
        if not is_sound:
            return False
        for file in self.list_feature_files():
            if not is_whole(file):
                warn(f"{file} is damaged, so the features are computed again.")
                return False
        return True

    def take_over(self, attempt: Attempt) -> None:
        """Make room for the attempt's files, which resumes, supersedes or replaces a stored run."""
        if attempt.resumes:
            self._keep_users_files(attempt.checksums)
            discard_outdated_journal(attempt)
            return
        if attempt.supersedes:
            self.supersede([path for path in (self.table, self.features) if path])
        self._clear()

    def _keep_users_files(self, checksums: dict[str, str | None]) -> None:
        """Before a resumed run writes its results, keep each that is not as its record lists it."""
        for file in self.results:
            if file.name not in checksums:
                delete_or_rename(file)
            elif file.is_file() and not is_unchanged(file, checksums):
                copy_aside(file, "damaged", self.path)

    def _clear(self) -> None:
        """Remove the stored run. Whatever seqtool cannot show that it wrote is only renamed."""
        checksums = stored_checksums(self.record)
        files = self.replaced_files()
        if self.record.exists():
            files.append(self.page)
        had_begun = self.record.exists() or self.journal.exists()
        # The journal and the record go first. If the process is killed midway, the files that
        # remain are then refused, and never resumed as part of the new run.
        self.clear_journal()
        for path in files:
            if had_begun and self.command == Command.SCORE_LOGPROBS and path.is_dir():
                _delete_features(path)
            delete_or_rename(path, checksums)


def _delete_features(shard: Path) -> None:
    """Delete the feature files that pass their own checksums, and the shard if that empties it.

    Other tools write such files too, so the caller must know that a run was begun here.
    """
    for file in feature_files(shard):
        if is_whole(file):
            file.unlink()
    if not any(shard.iterdir()):
        shard.rmdir()
