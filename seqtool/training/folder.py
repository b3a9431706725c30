"""A training run's files. Only rank 0 calls these methods."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from seqtool.config import USUAL_KEPT, USUAL_SAVE_EVERY, Config
from seqtool.config.fields import Command
from seqtool.errors import Damaged, DataError
from seqtool.messages import warn
from seqtool.models.model_folder import clear_model, is_saved_model
from seqtool.runs.folder import RunFolder
from seqtool.runs.outputs import (
    OUTPUTS,
    copy_aside,
    could_be_output,
    is_record,
    release_name,
    stored_checksums,
)
from seqtool.runtime.files import atomic_write, file_checksum, read_json
from seqtool.runtime.world import World, was_restarted
from seqtool.training.checkpoints import Checkpoints, step_of
from seqtool.training.objective_config import with_stored_beta

_KEEP_METRICS = (
    ' To go on with the file as it is, set "metrics_checksum" and "checksum" to null in the '
    "checkpoint's progress.json."
)


_LENGTH_KEYS = ("train.steps", "train.epochs")


def with_stored_settings(config: Config, path: Path) -> Config:
    """The config, with what to keep taken from the run in `path` unless it is given.

    Someone who extends or resumes a run seldom repeats these settings, and must not lose by that.
    """
    record: dict[str, Any] = {}
    if not config.output.overwrite or was_restarted():
        with suppress(DataError):  # There is no run, or `resumes` will say what is wrong with it.
            record = read_json(path / OUTPUTS[Command.TRAIN].record)
    stored, train = record.get("config", {}).get("train", {}), config.train
    keep_best = train.keep_best
    if keep_best is None and (train.valid or train.valid_tasks):
        keep_best = stored.get("keep_best")
    train = replace(
        train,
        save_every=train.save_every or stored.get("save_every", USUAL_SAVE_EVERY),
        keep_checkpoints=train.keep_checkpoints or stored.get("keep_checkpoints", USUAL_KEPT),
        keep_best=keep_best,
    )
    return replace(config, train=train, objective=with_stored_beta(config.objective, record))


class TrainFolder(RunFolder):
    """train.json is written at the start, and gets its "result" at the end."""

    def __init__(self, path: Path, config: Config, world: World) -> None:
        self.metrics, self.model = path / "metrics.jsonl", path / "model"
        self.reference = path / "reference.npy"
        keep, resumable = config.train.keep_checkpoints or USUAL_KEPT, config.train.keep_resumable
        self.checkpoints = Checkpoints(path / "checkpoints", keep, world, resumable)
        self.best = path / "best"  # a link to a checkpoint
        products, page = [self.model, self.metrics], path / "report.html"
        super().__init__(path, Command.TRAIN, config.output.overwrite, products, page)

    def guarded(self) -> list[Path]:
        files = [*self.products, *self.checkpoints.saved()]
        if (self.path / "results.json").exists():  # then report.html may be eval-ppl's
            files.append(self.page)
        return files

    def foreign_files(self) -> list[Path]:
        listed = stored_checksums(self.record)
        unlisted = [file for file in (self.metrics, self.reference) if file.name not in listed]
        foreign = self._unlike_outputs([*unlisted, self.journal, self.page])
        # A run writes train.json before reference.npy, so without it the array is someone else's.
        if self.reference.exists() and not self.record.exists():
            foreign.append(self.reference)
        if os.path.lexists(self.model) and not is_saved_model(self.model):
            foreign.append(self.model)
        return foreign + self.checkpoints.in_the_way()

    def results(self) -> list[Path]:
        """The metrics and the weights. The model's other files are left out, as users edit them."""
        return [self.metrics, *sorted(self.model.glob("*.safetensors"))]

    def is_finished(self, record: dict[str, Any]) -> bool:
        return "result" in record and self.model.exists()

    def changes(self, stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
        """Making a run longer is no change, since it continues the stored run.

        Steps cannot be compared with epochs until the data is read, so `earlier_schedule` does
        that.
        """
        before, now = ([own.get(key) for key in _LENGTH_KEYS] for own in (stored, current))
        at = 1 if before[0] is None and now[0] is None else 0
        is_shorter = (now[at] or math.inf) < (before[at] or 0)
        keys = super().changes(stored, current)
        return [key for key in keys if is_shorter or key not in _LENGTH_KEYS]

    def refuse_other_order(self, names: list[str]) -> None:
        """The order of the data sets decides which records a step gets."""
        if self.overwrite or not self.record.exists():
            return
        before = list(read_json(self.record).get("provenance", {}).get("data", {}))
        if sorted(before) == sorted(names):
            key = "the order of data.sets"
            self.refuse_changes({key: ", ".join(before)}, {key: ", ".join(names)})

    def best_checkpoint(self, best: Mapping[str, Any] | None) -> Path | None:
        saved = self.checkpoints.saved() if best else []
        return next((path for path in saved if best and step_of(path) == best["step"]), None)

    def link_best(self, best: Mapping[str, Any] | None) -> None:
        """Point `best` at the best checkpoint, unless the user has a file or link of that name.

        train.json names the checkpoint too, so a link that cannot be made is no loss.
        """
        if self._is_own_link():
            self.best.unlink()
        if checkpoint := self.best_checkpoint(best):
            with suppress(OSError):
                self.best.symlink_to(checkpoint.relative_to(self.path))

    def _is_own_link(self) -> bool:
        return self.best.is_symlink() and self.best.readlink().parent == Path("checkpoints")

    def check_replaceable(self, damaged: Path) -> None:
        if damaged != self.reference and not self.checkpoints.saved():
            raise Damaged(
                f"{damaged} is damaged or was changed, and no checkpoint is left to write it "
                "again. Restore it, or add output.overwrite=true to train from the first step."
            )

    def make_room(self) -> None:
        """A resumed run appends to its metrics, and saving its model keeps a user's files."""

    def clear(self) -> None:
        listed = stored_checksums(self.record)
        if self.record.exists() and self.model.is_dir():
            clear_model(self.model)  # while train.json still tells which files are the run's
        # Until the run has finished, its record lists no checksum of the growing metrics.
        if is_record(self.record) and could_be_output(self.metrics):
            listed.setdefault(self.metrics.name, file_checksum(self.metrics))
        self._clear_journal()
        had_record = self.record.exists()
        release_name(self.record)
        for file in (self.metrics, self.reference):
            release_name(file, listed)
        if had_record or self.page in self.guarded():
            release_name(self.page)
        if not (had_record and self.model.is_dir()):
            release_name(self.model)
        self.link_best(None)
        self.checkpoints.clear()

    def movable(self) -> list[Path]:
        best = [self.best] if self._is_own_link() else []
        return [*super().movable(), self.reference, self.checkpoints.folder, *best]

    def data_commits(self) -> dict[tuple[str, str | None], str]:
        """The commits of the Hub data that this run began on, so that it resumes on the same."""
        if self.overwrite and not was_restarted():
            return {}
        try:
            sets = read_json(self.record).get("provenance", {}).get("data", {}).values()
        except DataError:  # there is no run, or `resumes` will say what is wrong with it
            return {}
        return {
            (data["path"], data["settings"].get("data.revision")): data["revision"]
            for data in sets
            if data.get("revision")
        }

    def keep_steps(self, count: int, checksum: str | None) -> None:
        """Cut metrics.jsonl back to its first `count` steps, which have this `checksum`."""
        self.metrics.touch()
        self._keep_users_lines(count)
        if not count:
            self.metrics.unlink()
            return
        with atomic_write(self.metrics, "wb") as file, self.metrics.open("rb") as old:
            kept = sum(bool(file.write(line)) for line in islice(old, count))
            file.flush()
            if kept < count:
                problem = f"has {kept} lines, but the checkpoint is after step {count}"
            elif checksum not in (None, file_checksum(Path(file.name))):
                problem = f"is damaged within its first {count} lines"
            else:
                return
            raise Damaged(
                f"{self.metrics} {problem}. Restore the file, or add output.overwrite=true to "
                "start over." + _KEEP_METRICS * (kept == count)
            )

    def _keep_users_lines(self, count: int) -> None:
        """Copy metrics.jsonl if a line after the first `count` is none that train writes."""
        with self.metrics.open("rb") as file:
            are_steps = all(line.startswith(b'{"step":') for line in islice(file, count, None))
        if not are_steps:
            aside = copy_aside(self.metrics, "damaged", self.path)
            warn(f"{self.metrics} has lines that train did not write. A copy is in {aside}.")

    def logged_tokens(self) -> int:
        return sum(line["tokens"] for line in self.lines()) if self.metrics.exists() else 0

    def has_logged(self, figure: str) -> bool:
        return self.metrics.exists() and any(figure in line for line in self.lines())

    def lines(self) -> Iterator[dict[str, Any]]:
        with self.metrics.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield json.loads(line)
                except ValueError as error:
                    raise DataError(f"{self.metrics}, line {number} is damaged: {error}") from error
