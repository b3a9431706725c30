"""A run's folder, and the run that it already holds. Only rank 0 touches the files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqtool.config.fields import Command
from seqtool.errors import ConfigError, DataError
from seqtool.messages import warn
from seqtool.runs.journal import Journal, discard_journal
from seqtool.runs.outputs import (
    OUTPUTS,
    copy_aside,
    could_be_output,
    free_name,
    page_path,
    set_aside,
)
from seqtool.runs.record import RunRecord
from seqtool.runtime.world import was_restarted

OVERWRITE_ADVICE = "Choose another output.dir, or add output.overwrite=true to replace it."


@dataclass(frozen=True)
class StoredRun:
    """The run that a folder holds, as its record describes it, or else its journal."""

    record: RunRecord | None
    settings: dict[str, Any]  # A journal has only those that the scores depend on.
    noise: dict[str, dict[str, float]] | None  # None if the run chose its precision unmeasured.

    @property
    def checksums(self) -> dict[str, str | None]:
        return self.record.checksums if self.record else {}


def starts_over(overwrite: bool) -> bool:
    """Tell whether the run ignores what its folder holds.

    A restarted job repeats its `output.overwrite`, but must not discard its own progress.
    """
    return overwrite and not was_restarted()


class RunFolder:
    """One command's files in a folder that other commands may share."""

    def __init__(self, path: Path, command: Command, overwrite: bool) -> None:
        outputs = OUTPUTS[command]
        self.path = path
        self.command = command
        self.overwrite = overwrite
        self.record = path / outputs.record
        self.journal = path / str(outputs.journal)
        self.lines = path / str(outputs.lines)
        self.page = page_path(path, command)

    def find_record(self) -> RunRecord | None:
        """Read the record that this run may continue, without the lock and without refusing."""
        if starts_over(self.overwrite):
            return None
        return RunRecord.find(self.record)

    def read_stored_run(self, known: RunRecord | None = None) -> StoredRun | None:
        """Read the run that this one may continue, with the folder locked.

        `known` is what `find_record` returned. It is read again only if another run has written it
        before this one got the lock.
        """
        if starts_over(self.overwrite):
            return None
        try:
            if not self.record.exists():
                return self._read_journal()
            record = known if known and known.is_current() else RunRecord.read(self.record)
            if record.command != self.command:
                raise ConfigError(f"{self.record} is another command's result. {OVERWRITE_ADVICE}")
            return StoredRun(record, record.settings, record.provenance.get("noise"))
        except (ConfigError, DataError):
            if not self.overwrite:
                raise
            return None  # This is a restarted job that had not yet replaced the old run.

    def _read_journal(self) -> StoredRun | None:
        if not self.journal.exists():
            return None
        with closing(Journal(self.journal)) as journal:
            settings = journal.settings()
        if settings is None:  # The journal holds no scores yet.
            return None
        noise = settings.pop("noise", None)
        return StoredRun(None, settings, noise)

    def refuse_files_in_the_way(self, files: Sequence[Path]) -> None:
        """Refuse to start over any of `files` that exists, unless the user has allowed it."""
        existing = [file for file in files if os.path.lexists(file)]
        if existing and not self.overwrite:
            raise ConfigError(
                f"{existing[0]} is in the way, and no {self.command} run here made it. Move it, or "
                "choose another output.dir. output.overwrite=true starts over, and renames it."
            )

    def keep_damaged_copy(self, file: Path) -> None:
        """Copy a result that fails its checksum before it is made again, as it may be an edit."""
        aside = copy_aside(file, "damaged", self.path)
        warn(f"{file} is damaged or was changed, so it is computed again. A copy is in {aside}.")

    def clear_journal(self) -> None:
        """Delete the journal. A file of that name that cannot be read as one is only renamed."""
        try:
            self._read_journal()
        except DataError:
            set_aside(self.journal)
        discard_journal(self.journal)

    def supersede(self, files: Iterable[Path]) -> None:
        """Move the stored run, with its other `files`, into a new folder where it still opens."""
        aside = free_name(self.path / "run", "old")
        paths = [self.record, self.journal, self.lines, *files, self.page]
        aside.mkdir()
        for path in paths:
            if os.path.lexists(path):
                path.rename(aside / path.name)
        warn(f"The earlier files are kept in {aside}.")


def foreign_among(files: Iterable[Path], checksums: Mapping[str, str | None]) -> list[Path]:
    """Return those of `files` that exist and are certainly not seqtool's.

    `checksums` are the stored run's. A file that they list is its own, even if it is damaged.
    """
    foreign = []
    for file in files:
        if file.name not in checksums and os.path.lexists(file) and not could_be_output(file):
            foreign.append(file)
    return foreign
