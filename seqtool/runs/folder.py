"""A run's folder, and what a rerun may do to it: two runs are never mixed."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from seqtool.config.fields import Command, changed_keys
from seqtool.errors import ConfigError, DataError
from seqtool.runs.journal import Journal, discard_journal
from seqtool.runs.migration import migrate_settings, setting_name
from seqtool.runs.outputs import (
    OUTPUTS,
    copy_aside,
    could_be_output,
    free_name,
    is_page,
    is_unchanged,
    release_name,
    set_aside,
    stored_checksums,
)
from seqtool.runtime.files import read_json
from seqtool.runtime.world import was_restarted

_ADVICE = "Choose another output.dir, or add output.overwrite=true to replace it."
# Stored settings that follow from others. A user cannot set them, so a message says what they are.
_EXPLAINED = {
    "text_is_cut": "cutting long texts instead of splitting them into windows, which is on once "
    "you write data.truncate=right or, in training, data.max_length",
    "start_token": "the token put before each text, by protocol.bos and the tokenizer",
    "tokenizer_adds_bos": "whether the tokenizer adds BOS",
}


def check_files(folder: Path) -> list[Path]:
    """Where collate-check writes its result and its page. It replaces only what seqtool wrote."""
    record, page = folder / OUTPUTS[Command.COLLATE_CHECK].record, folder / "report.html"
    is_shared = any((folder / name).exists() for name in ("results.json", "metrics.jsonl"))
    if is_shared or (os.path.lexists(page) and not is_page(page)):
        page = folder / "check.html"
    for path, is_ours in ((record, is_unchanged), (page, is_page)):
        if os.path.lexists(path) and not is_ours(path):
            raise in_the_way_of_check(path)
    return [record, page]


def in_the_way_of_check(path: Path) -> ConfigError:
    """collate-check has no `output.overwrite`, so its advice differs from other commands'."""
    return ConfigError(
        f"{path} is in the way, and no collate-check run here made it as it is. "
        "Move it, or choose another output.dir."
    )


def _explained(key: str) -> str:
    meaning = _EXPLAINED.get(setting_name(key))
    return f"{key} ({meaning})" if meaning else key


class RunFolder:
    """One command's files in a folder that other commands may share. Only rank 0 uses them."""

    def __init__(
        self, path: Path, command: Command, overwrite: bool, products: Sequence[Path], page: Path
    ) -> None:
        self.path, self.command, self.overwrite = path, command, overwrite
        self.record = path / OUTPUTS[command].record
        self.journal = path / str(OUTPUTS[command].journal)
        self.products = products  # a different run replaces them only with `overwrite`
        self.page = page  # it may be another command's, until this one has written its record
        # The settings that the user has left to seqtool, whose defaults have changed.
        self.left_to_seqtool: Collection[str] = ()

    def outputs(self) -> list[Path]:
        """What a fresh run replaces."""
        return [self.record, *self.guarded(), self.page]

    def guarded(self) -> list[Path]:
        """The files that a different run may replace only with `overwrite`."""
        return [self.record, *self.products]

    def foreign_files(self) -> list[Path]:
        """What stands under a name that this run writes, and is certainly not seqtool's."""
        listed = stored_checksums(self.record)
        files = [file for file in self.products if file.name not in listed]
        return self._unlike_outputs([*files, self.journal, self.page])

    @staticmethod
    def _unlike_outputs(files: Sequence[Path]) -> list[Path]:
        return [file for file in files if os.path.lexists(file) and not could_be_output(file)]

    def refuse_foreign_files(self) -> None:
        """Call this before a run that has work to do, whether it starts or resumes."""
        foreign = [] if self.overwrite else self.foreign_files()
        if foreign:
            raise self.in_the_way(foreign[0])

    def results(self) -> list[Path]:
        """The files whose checksums a finished run's record holds."""
        return [path for path in self.products if path.is_file()]

    def is_finished(self, record: dict[str, Any]) -> bool:
        return all(path.exists() for path in (*self.products, self.page))

    def others_are_whole(self) -> bool:
        """Whether the files that hold their own checksums match them."""
        return True

    def may_be_edited(self, result: Path) -> bool:
        """Whether a user's change to one of `results` leaves the run finished."""
        return False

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
        saved = self.saved_settings()
        if saved is not None:
            self.refuse_changes(saved, saved | work if in_part else work)
            return True
        at_stake = at_stake or self.foreign_files()
        if at_stake:
            raise self.in_the_way(at_stake[0])
        return False

    def stored_config(self) -> dict[str, Any]:
        """The config in the record. It is empty where there is no record that can be read."""
        with suppress(DataError):  # `resumes` says what is wrong with it
            return dict(read_json(self.record).get("config", {}))
        return {}

    def saved_settings(self) -> dict[str, Any] | None:
        """The settings in the journal, if it holds any scores."""
        if not self.journal.exists():
            return None
        with closing(Journal(self.journal)) as journal:
            saved = journal.settings()
        if saved is not None:
            saved.pop("noise", None)  # It is a measurement, and no setting.
        return saved

    def in_the_way(self, path: Path) -> ConfigError:
        return ConfigError(
            f"{path} is in the way, and no {self.command} run here made it. Move it, or choose "
            "another output.dir. output.overwrite=true starts over, and renames it."
        )

    def changes(self, stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
        """The settings that make the current run differ from the stored one."""
        return changed_keys(migrate_settings(stored, current, self.left_to_seqtool)[0], current)

    def refuse_changes(self, stored: dict[str, Any], current: dict[str, Any]) -> None:
        if keys := self.changes(stored, current):
            raise self.different_run(keys, stored, current)

    def different_run(
        self, keys: Sequence[str], stored: dict[str, Any], current: dict[str, Any]
    ) -> ConfigError:
        lines = [f"{self.path} holds a run that differs from this one:"]
        for key in keys:
            lines.append(f"  {_explained(key)}: was {stored.get(key)}, is now {current.get(key)}")
        return ConfigError("\n".join([*lines, _ADVICE]))

    def make_room(self) -> None:
        """Before a resumed run writes its results: keep each that is not as its record lists it."""
        listed = stored_checksums(self.record)
        for file in self.products:
            if file.name not in listed:
                release_name(file)
            elif file.is_file() and not is_unchanged(file, listed):
                copy_aside(file, "damaged", self.path)

    def clear(self) -> None:
        """Remove the stored run. Whatever seqtool cannot show that it wrote is only renamed."""
        listed, files = stored_checksums(self.record), self.guarded()
        if self.record.exists():
            files.append(self.page)
        # The journal and the record go first. If the process is killed midway, the files that
        # remain are then refused, and never resumed as part of the new run.
        self._clear_journal()
        for path in (self.record, *files):
            self._remove(path, listed)

    def _remove(self, path: Path, checksums: dict[str, str | None]) -> None:
        release_name(path, checksums)

    def _clear_journal(self) -> None:
        try:
            self.saved_settings()
        except DataError:
            set_aside(self.journal)
        discard_journal(self.journal)

    def supersede(self) -> Path:
        """Move the stored run into a new folder, where it still opens, and return that folder."""
        aside = free_name(self.path / "run", "old")
        files = self.movable()
        aside.mkdir()
        for path in files:
            if os.path.lexists(path):
                path.rename(aside / path.name)
        return aside

    def movable(self) -> list[Path]:
        """All that the stored run has at the top of the folder. The record comes first."""
        return [self.record, self.journal, *self.products, self.page]
