"""A run's folder, and what a rerun may do to it: two runs are never mixed."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqtool.config.fields import Command, changed_keys
from seqtool.errors import ConfigError, DataError
from seqtool.runtime.files import file_start, read_json, remove_folder
from seqtool.runtime.journal import Journal, discard_journal
from seqtool.runtime.world import was_restarted

_ADVICE = "Choose another output.dir, or add output.overwrite=true to replace it."
_PAGE_TITLE = " · seqtool</title>".encode()  # how the title of every page ends
_OPENING = b'{\n  "format_version": '  # of every JSON file that seqtool writes

# Each command's record, its journal, and those of its other files that look like data.
_OUTPUTS = (
    ("results.json", "progress-eval.sqlite", "documents.jsonl"),
    ("results.json", "progress-tasks.sqlite", "items.jsonl"),
    ("run.json", "progress-score.sqlite", "scores.jsonl features"),
    (
        "train.json",
        "progress-reference.sqlite",
        "metrics.jsonl metrics.jsonl.lock model checkpoints",
    ),
    ("check.json", "", ""),
)
_TABLES = ("scores.csv", "scores.parquet")
# Stored settings that follow from others. A user cannot set them, so a message says what they are.
_EXPLAINED = {
    "text_is_cut": "cutting long texts instead of splitting them into windows, which is on once "
    "you write data.truncate=right or, in training, data.max_length",
    "start_token": "the token put before each text, by protocol.bos and the tokenizer",
    "tokenizer_adds_bos": "whether the tokenizer adds BOS",
}


def is_output(path: Path) -> bool:
    """Whether a run wrote this file or folder, as one may have into a folder of data."""
    if path.name in _TABLES:
        return path in stored_tables(path.parent)
    for record, journal, others in _OUTPUTS:
        if path.name in (record, *others.split()):
            under_way = journal and path.name != record and path.with_name(journal).exists()
            return bool(under_way) or _is_record(path.with_name(record))
    return False


def check_files(folder: Path) -> list[Path]:
    """Where collate-check writes its result and its page. It replaces only what seqtool wrote."""
    record, page = folder / "check.json", folder / "report.html"
    is_shared = any((folder / name).exists() for name in ("results.json", "metrics.jsonl"))
    if is_shared or (page.exists() and not is_page(page)):
        page = folder / "check.html"
    for path, is_ours in ((record, _is_record), (page, is_page)):
        if path.exists() and not is_ours(path):
            raise in_the_way_of_check(path)
    return [record, page]


def in_the_way_of_check(path: Path) -> ConfigError:
    """collate-check has no `output.overwrite`, so its advice differs from other commands'."""
    return ConfigError(
        f"{path} is in the way, and no collate-check run here made it. "
        "Move it, or choose another output.dir."
    )


def stored_tables(folder: Path) -> list[Path]:
    """Those that score-logprobs wrote here. A user's own file may well have such a name."""
    record = folder / "run.json"
    with suppress(OSError, ValueError, KeyError, TypeError):  # no record, or one with no table
        written = json.loads(record.read_bytes())["provenance"]["checksums"]
        return [folder / name for name in _TABLES if name in written]
    return []


def _is_record(path: Path) -> bool:
    return file_start(path, len(_OPENING)) == _OPENING


def _explained(key: str) -> str:
    """Among several data sets, a key has the form `<setting> of <data set>`."""
    meaning = _EXPLAINED.get(key.partition(" of ")[0])
    return f"{key} ({meaning})" if meaning else key


def is_page(path: Path) -> bool:
    """Whether seqtool wrote this page."""
    return _PAGE_TITLE in file_start(path, 2**16)


@dataclass
class RunFolder:
    """One command's files in a folder that other commands may share. Only rank 0 uses them."""

    path: Path
    command: Command
    overwrite: bool
    record: Path  # JSON with the provenance and, once the run has finished, its result
    journal: Path  # the scores so far of a pass that is under way
    products: Sequence[Path]  # replaced only with `overwrite`
    # These may be another command's, until this one has written its record.
    pages: Sequence[Path] = ()

    def outputs(self) -> list[Path]:
        """What a fresh run replaces."""
        return [self.record, *self.guarded(), *self.pages]

    def guarded(self) -> list[Path]:
        """The files that a different run may replace only with `overwrite`."""
        return [self.record, *self.products]

    def foreign_files(self) -> list[Path]:
        """Files that seqtool did not write, and that a first run in this folder would replace."""
        return [page for page in self.pages if page.exists() and not is_page(page)]

    def results(self) -> list[Path]:
        """The files whose checksums a finished run's record holds."""
        return [path for path in self.products if path.is_file()]

    def is_finished(self, record: dict[str, Any]) -> bool:
        return all(path.exists() for path in (*self.products, *self.pages))

    def others_are_whole(self) -> bool:
        """Whether the files that hold their own checksums match them."""
        return True

    def check_replaceable(self, damaged: Path) -> None:
        """Raise if one of `results` cannot be made again."""

    def resumes(self, work: dict[str, Any], files: dict[str, Any]) -> bool:
        """Whether the folder holds this same run. A different run is refused, unless `overwrite`.

        `work` are the settings that the scores or weights depend on, and `files` those that only
        change what is written of them.
        """
        # A restarted job repeats its command line, but must not discard its own progress.
        if self.overwrite and not was_restarted():
            return False
        try:
            return self._holds_same_run(work, files)
        except (ConfigError, DataError):
            if not self.overwrite:
                raise
            return False  # a restarted job that had not yet replaced the old run

    def refuse_known(self, known: Callable[[], tuple[dict[str, Any], dict[str, Any]]]) -> None:
        """Refuse early what `resumes` would refuse, given only the settings that are `known` yet.

        The other settings are taken to be unchanged. `known` is not called for a fresh folder.
        """
        stored = self.record.exists() or self.journal.exists()
        self._holds_same_run(*(known() if stored else ({}, {})), in_part=True)

    def _holds_same_run(
        self, work: dict[str, Any], files: dict[str, Any], in_part: bool = False
    ) -> bool:
        at_stake = [path for path in self.guarded() if path.exists()]
        if self.record.exists():
            stored = read_json(self.record)
            if ("tasks" in stored) != (self.command == Command.EVAL_TASKS):
                raise ConfigError(f"{self.record} is another command's result. {_ADVICE}")
            before = stored.get("provenance", {}).get("settings", {})
            # An earlier release ignored some of `files`, and its run is written again with them.
            current = work | {key: value for key, value in files.items() if key in before}
            current = before | current if in_part else current
            if at_stake:
                self.refuse_changes(before, current)
            return not self.changes(before, current)
        if self.journal.exists():
            with closing(Journal(self.journal)) as journal:
                saved = journal.settings()
            if saved is not None:
                self.refuse_changes(saved, saved | work if in_part else work)
            return saved is not None
        if at_stake := at_stake or self.foreign_files():
            raise self.in_the_way(at_stake[0])
        return False

    def in_the_way(self, path: Path) -> ConfigError:
        return ConfigError(
            f"{path} is in the way, and no {self.command} run here made it. {_ADVICE}"
        )

    def changes(self, stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
        """The settings that make the current run differ from the stored one."""
        return changed_keys(stored, current)

    def refuse_changes(self, stored: dict[str, Any], current: dict[str, Any]) -> None:
        if keys := self.changes(stored, current):
            changes = [
                f"  {_explained(key)}: was {stored.get(key)}, is now {current.get(key)}"
                for key in keys
            ]
            lines = [f"{self.path} holds a run that differs from this one:", *changes, _ADVICE]
            raise ConfigError("\n".join(lines))

    def clear(self) -> None:
        # The journal and the record are removed first. If the process is killed midway, the files
        # that remain are then refused, and never resumed as part of the new run.
        discard_journal(self.journal)
        for path in self.outputs() if self.record.exists() else self.guarded():
            if path.is_dir():
                remove_folder(path)
            else:
                path.unlink(missing_ok=True)
