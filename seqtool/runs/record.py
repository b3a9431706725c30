"""What a run stored: its record, such as results.json, and the file with a line for each result.

`RunRecord` is the only reader and writer of records. Reading checks a file for damage and brings
it into today's form, so that no caller needs to know which release wrote it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from seqtool.config.fields import Command
from seqtool.errors import Damaged, DataError
from seqtool.runs.migration import migrate_record, rename_kept_columns
from seqtool.runs.outputs import EVAL_RECORD, OUTPUTS
from seqtool.runs.record_lines import DocumentSums, Line, are_sound_totals, check_line, read_lines
from seqtool.runtime.files import file_checksum, read_json, write_json


@dataclass(frozen=True)
class StoredModel:
    """The model or the reference of a stored run."""

    path: str
    adapter: str | None
    revision: str | None  # The Hub's commit, or a hash of local weights.
    tokenizer_fingerprint: str | None
    training: dict[str, Any] | None  # Its `step`, `epoch`, `tokens` and `run`, if they are known.
    quantize: str | None  # How its weights were quantised on loading.

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> StoredModel:
        return cls(
            entry["path"],
            entry.get("adapter"),
            entry.get("revision"),
            entry.get("tokenizer_fingerprint"),
            entry.get("training"),
            entry.get("quantize"),
        )

    @property
    def name(self) -> str:
        name = self.path
        if self.adapter:
            name += f" + {self.adapter}"
        if self.quantize:
            name += f" ({self.quantize})"
        return name


@dataclass(frozen=True)
class StoredData:
    """One data set or task of a stored run."""

    path: str
    revision: str | None  # The Hub's commit.
    fingerprint: str | None  # collate-check does not hash draft features.
    # `data.columns.id` changes no score. This is None if the run hashed its data only with the ids.
    fingerprint_without_id: str | None
    protocol: dict[str, Any]
    settings: dict[str, Any]

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> StoredData:
        return cls(
            entry["path"],
            entry.get("revision"),
            entry["fingerprint"],
            entry["fingerprint_without_id"],
            dict(entry.get("protocol") or {}),
            dict(entry["settings"]),
        )

    def has_same_rows(self, other: StoredData) -> bool:
        """Return whether both runs read the same rows, whatever they took as their ids."""
        fingerprints = {self.fingerprint, self.fingerprint_without_id} - {None}
        return bool(fingerprints & {other.fingerprint, other.fingerprint_without_id})


@dataclass(frozen=True)
class RunRecord:
    """One command's record. `content` is the whole file, and the other fields are parts of it."""

    path: Path
    command: Command
    content: dict[str, Any]
    provenance: dict[str, Any]
    config: dict[str, Any]  # export.json has none.
    settings: dict[str, Any]  # All that a rerun must repeat.
    checksums: dict[str, str | None]  # Those of the run's other files, by their relative paths.
    model: StoredModel
    reference: StoredModel | None
    data: dict[str, StoredData]
    modified: int | None = field(default=None, compare=False)  # The file's time, if it was read.

    @classmethod
    def read(cls, path: Path) -> RunRecord:
        """Read the record at `path`. A missing, damaged or foreign file raises DataError."""
        modified = _modification_time(path)
        return replace(cls.from_content(path, read_json(path)), modified=modified)

    @classmethod
    def find(cls, path: Path) -> RunRecord | None:
        """Read the record at `path`, or return None if no sound one is there."""
        try:
            return cls.read(path)
        except DataError:
            return None

    @classmethod
    def write(cls, path: Path, content: dict[str, Any]) -> RunRecord:
        """Store `content` atomically with its checksum, and return it as a reader would get it."""
        return cls.from_content(path, write_json(path, content))

    @classmethod
    def from_content(cls, path: Path, content: dict[str, Any]) -> RunRecord:
        """Make the record that `path` holds, or is about to hold. This changes no file."""
        command = _command_of(path, content)
        try:
            content = migrate_record(command, content)
            provenance = content["provenance"]
            reference = provenance.get("reference")
            data = {}
            for name, entry in provenance.get("data", {}).items():
                data[name] = StoredData.from_json(entry)
            # An export's checksums stand beside its provenance, and all others inside it.
            holder = content if command == Command.EXPORT else provenance
            return cls(
                path,
                command,
                content,
                provenance,
                config=dict(content.get("config", {})),
                settings=dict(provenance.get("settings", {})),
                checksums=dict(holder.get("checksums", {})),
                model=StoredModel.from_json(provenance["model"]),
                reference=StoredModel.from_json(reference) if reference else None,
                data=data,
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(f"{path} is not a result of {command}.") from error

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def is_finished(self) -> bool:
        """Only train writes its record before it has a result."""
        return self.command != Command.TRAIN or "result" in self.content

    @property
    def totals(self) -> dict[str, dict[str, Any]]:
        """The figures of a scoring run, for each of its data sets or tasks."""
        section = "tasks" if self.command == Command.EVAL_TASKS else "datasets"
        totals = self.content.get(section)
        if not isinstance(totals, dict) or not totals.keys() <= self.data.keys():
            raise self.malformed()
        return totals

    @property
    def kept_columns(self) -> list[str]:
        """The columns of the input that `output.keep` added to a scoring run's lines."""
        return list(self.settings.get("output.keep") or [])

    @property
    def lines_path(self) -> Path:
        return self.folder / str(OUTPUTS[self.command].lines)

    def malformed(self) -> DataError:
        """Return the error for a record that lacks something which its reader needs."""
        return DataError(f"{self.path} is not a result of {self.command}.")

    def is_current(self) -> bool:
        """Return whether the file is still the one that was read."""
        return self.modified is not None and self.modified == _modification_time(self.path)

    def matches_checksum(self, file: Path) -> bool:
        """Return whether a file of the run is as it was stored. An unlisted file is taken to be."""
        stored = self.checksums.get(file.relative_to(self.folder).as_posix())
        return stored is None or stored == file_checksum(file)

    def lines(self, name: str) -> Iterator[Line]:
        """Yield a scoring run's lines for the data set or task `name`, one for each record.

        Some damage shows only at the end, so a caller must exhaust the lines to trust them.
        """
        counts = self._line_counts()
        names = list(counts)
        start = sum(counts[earlier] for earlier in names[: names.index(name)])
        sums = DocumentSums(self.totals[name]) if self.command == Command.EVAL_PPL else None
        keep = self.kept_columns
        count = 0
        for number, line in islice(read_lines(self.lines_path, start), counts[name]):
            check_line(self.command, line, self.lines_path, number, name)
            rename_kept_columns(line, keep)
            if sums is not None:
                sums.add(line)
            count += 1
            yield line
        if count < counts[name] or (sums is not None and not sums.match_totals()):
            raise self._damaged_lines(f"does not add up to {self.path.name}")
        if name == names[-1]:
            self._check_lines_checksum()

    def steps(self) -> Iterator[Line]:
        """Yield a finished training run's lines, one for each step. They are checked as `lines`."""
        try:
            steps = int(self.content["result"]["steps"])
        except (KeyError, TypeError, ValueError) as error:
            raise self.malformed() from error
        count = 0
        for count, line in read_lines(self.lines_path):
            check_line(self.command, line, self.lines_path, count)
            yield line
        self._check_lines_checksum()
        if count != steps:
            raise self._damaged_lines(f"has {count} steps, but {self.path.name} has {steps}")

    def _line_counts(self) -> dict[str, int]:
        counts = {}
        for name, totals in self.totals.items():
            if not are_sound_totals(self.command, totals):
                raise self.malformed()
            counts[name] = totals["records"]
        return counts

    def _check_lines_checksum(self) -> None:
        if not self.matches_checksum(self.lines_path):
            raise self._damaged_lines("does not match its checksum")

    def _damaged_lines(self, problem: str) -> Damaged:
        return Damaged(f"{self.lines_path} {problem}. Run {self.command} again.")


def _command_of(path: Path, content: Mapping[str, Any]) -> Command:
    if path.name == EVAL_RECORD and "tasks" in content:
        return Command.EVAL_TASKS
    for command, outputs in OUTPUTS.items():
        if outputs.record == path.name:
            return command
    raise DataError(f"{path} is not the record of a run.")


def _modification_time(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None
