"""A training run's files."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from seqtool.config import USUAL_KEPT, Config
from seqtool.config.fields import Command
from seqtool.errors import Damaged
from seqtool.messages import say, warn
from seqtool.models.model_folder import clear_model, is_saved_model
from seqtool.runs.outputs import (
    BEST,
    CHECKPOINT_RECORD,
    CHECKPOINTS,
    DECAY,
    EVAL_RECORD,
    MODEL,
    OUTPUTS,
    REFERENCE_SCORES,
    copy_aside,
    could_be_output,
    delete_if_unchanged,
    delete_or_rename,
    is_decay,
    is_record,
    set_aside,
    stored_checksums,
    warn_of_kept,
)
from seqtool.runs.record import RunRecord
from seqtool.runs.record_lines import Line, read_lines
from seqtool.runs.run_folder import RunFolder, StoredRun, foreign_among
from seqtool.runtime.files import atomic_write, file_checksum
from seqtool.runtime.world import World
from seqtool.training.checkpoints import Checkpoints, step_of
from seqtool.training.learning_rate import Decay


class TrainFolder(RunFolder):
    """The folder of train. Only rank 0 calls its methods, and all ranks use its `checkpoints`."""

    def __init__(self, path: Path, config: Config, world: World) -> None:
        super().__init__(path, Command.TRAIN, config.output.overwrite)
        self.model = path / MODEL
        self.reference = path / REFERENCE_SCORES
        self.best = path / BEST  # a link to a checkpoint
        keep = config.train.keep_checkpoints or USUAL_KEPT
        self.checkpoints = Checkpoints(path / CHECKPOINTS, keep, world, config.train.keep_resumable)

    # What the folder holds

    def list_work(self) -> list[Path]:
        """List the files that a different run may replace only with `output.overwrite`.

        train.json is not among them, since a run that failed before its first step has one too.
        """
        files = [self.model, self.lines, *self.checkpoints.saved(), *self._decays()]
        if self._may_hold_evaluations_page():
            files.append(self.page)
        return [file for file in files if file.exists()]

    def _may_hold_evaluations_page(self) -> bool:
        return (self.path / EVAL_RECORD).exists()

    def list_results(self) -> list[Path]:
        """List the files whose checksums are kept. Users may edit the model's other files."""
        return [self.lines, *sorted(self.model.glob("*.safetensors"))]

    def refuse_foreign_files(self, stored: StoredRun | None) -> None:
        """Refuse to write over anything that is not the stored run's."""
        if stored is None:
            self.refuse_files_in_the_way(self.list_work())
        checksums = stored.checksums if stored else {}
        foreign = foreign_among([self.lines, self.reference, self.journal, self.page], checksums)
        # A run writes train.json before reference.npy, so without it the array is someone else's.
        if not self.record.exists():
            foreign.append(self.reference)
        if os.path.lexists(self.model) and not is_saved_model(self.model):
            foreign.append(self.model)
        self.refuse_files_in_the_way(foreign + self.checkpoints.in_the_way())

    def verify(self, record: RunRecord) -> bool:
        """Say whether a finished run's results are intact. A damaged one is copied aside."""
        damaged = [file for file in self.list_results() if not record.matches_checksum(file)]
        if damaged and not self.checkpoints.saved():
            raise Damaged(
                f"{damaged[0]} is damaged or was changed, and no checkpoint is left to write it "
                "again. Restore it, or add output.overwrite=true to train from the first step."
            )
        if self.lines in damaged and not self.lines.exists():
            raise Damaged(
                f"{self.lines} is missing, and no checkpoint can write it again. Restore it, or "
                "add output.overwrite=true to train from the first step."
            )
        for file in damaged:
            self.keep_damaged_copy(file)
        return not damaged

    # Making way for a new run

    def supersede_run(self) -> None:
        """Move the whole stored run into a new folder, where it still opens."""
        files = [self.model, self.reference, self.checkpoints.folder, *self._decays()]
        if self._has_best_link():
            files.append(self.best)
        self.supersede(files)

    def clear(self) -> None:
        """Remove the stored run. Whatever seqtool cannot show that it wrote is only renamed."""
        has_run = self.record.exists()
        checksums = self._checksums_of_run(self.path)
        for decay in self._decays():
            self._clear_decay(decay)
        # The model goes first, as train.json may be needed to tell its files from the user's.
        if has_run and self.model.is_dir():
            clear_model(self.model)
        else:
            delete_or_rename(self.model)
        # The journal and the record go next. If the process is killed after that, the files that
        # remain are refused, and never resumed as part of the new run.
        self.clear_journal()
        delete_or_rename(self.record)
        delete_or_rename(self.lines, checksums)
        delete_or_rename(self.reference, checksums)
        if has_run or self._may_hold_evaluations_page():
            delete_or_rename(self.page)
        self._remove_best_link()
        self.checkpoints.clear()

    def _checksums_of_run(self, folder: Path) -> dict[str, str | None]:
        record = folder / self.record.name
        lines = folder / self.lines.name
        checksums = stored_checksums(record)
        # Until a run has finished, its record lists no checksum of the growing metrics.
        if is_record(record) and could_be_output(lines):
            checksums.setdefault(lines.name, file_checksum(lines))
        return checksums

    # The decays that a `wsd` run has left behind, each time that it was made longer

    def leave_decay(self, decay: Decay, is_finished: bool) -> None:
        """Move the stored run's checkpoints within `decay` aside, with a copy of its results.

        This comes before train.json describes the longer run. So after a kill, the next attempt
        again finds a shorter run, and moves whatever is left of its decay.
        """
        decayed = [path for path in self.checkpoints.saved() if step_of(path) > decay.after]
        if not decayed and not is_finished:
            return
        aside = self._folder_of(decay)
        if not aside.is_dir():
            delete_or_rename(aside)
            aside.mkdir()
        results = [self.record, self.lines]
        if is_finished:  # Otherwise any page is that of a still shorter run.
            results.append(self.page)
        for file in results:
            _copy_into(aside, file)
        for checkpoint in decayed:
            _move_into(aside, checkpoint)
        if not self.best.exists():
            self._remove_best_link()
        say(f"The shorter run's decay and results are kept in {aside}.")

    def has_left(self, decay: Decay) -> bool:
        """Say whether a checkpoint of `decay` has been moved aside."""
        return bool(Checkpoints(self._folder_of(decay), USUAL_KEPT, World()).saved())

    def _folder_of(self, decay: Decay) -> Path:
        return self.path / f"{DECAY}{decay.end:06d}"

    def _decays(self) -> list[Path]:
        folders = sorted(self.path.glob(f"{DECAY}*"))
        return [path for path in folders if is_decay(path) and is_record(path / self.record.name)]

    def _clear_decay(self, decay: Path) -> None:
        if decay.is_symlink():  # The user has moved it elsewhere, and it stays there.
            decay.unlink()
            return
        Checkpoints(decay, USUAL_KEPT, World()).clear()
        delete_if_unchanged(decay / self.lines.name, self._checksums_of_run(decay))
        delete_if_unchanged(decay / self.page.name)
        delete_if_unchanged(decay / self.record.name)
        if any(decay.iterdir()):
            warn_of_kept(decay, set_aside(decay))
        else:
            decay.rmdir()

    # The best checkpoint

    def best_checkpoint(self, best: Mapping[str, Any] | None) -> Path | None:
        """Return the checkpoint of the step that `train.keep_best` chose, if it is still there."""
        if best is None:
            return None
        for path in self.checkpoints.saved():
            if step_of(path) == best["step"]:
                return path
        return None

    def link_best(self, best: Mapping[str, Any] | None) -> None:
        """Point the link at the best checkpoint, unless the user has a file or link of its name.

        train.json names the checkpoint too, so a link that cannot be made is no loss.
        """
        self._remove_best_link()
        checkpoint = self.best_checkpoint(best)
        if checkpoint is not None:
            with suppress(OSError):
                self.best.symlink_to(checkpoint.relative_to(self.path))

    def _has_best_link(self) -> bool:
        return self.best.is_symlink() and self.best.readlink().parent == Path(CHECKPOINTS)

    def _remove_best_link(self) -> None:
        if self._has_best_link():
            self.best.unlink()

    # metrics.jsonl

    def logged_steps(self) -> Iterator[Line]:
        """Yield the lines that the run has logged so far."""
        if self.lines.exists():
            for _, line in read_lines(self.lines):
                yield line

    def keep_steps(self, count: int, checksum: str | None) -> None:
        """Cut the log back to its first `count` steps, which must have this `checksum`."""
        self.lines.touch()
        self._keep_users_lines(count)
        if not count:
            self.lines.unlink()
            return
        advice = "Restore the file, or add output.overwrite=true to start over."
        # An error inside this block leaves the old file as it is.
        with atomic_write(self.lines, "wb") as new, self.lines.open("rb") as old:
            kept = 0
            for line in islice(old, count):
                new.write(line)
                kept += 1
            new.flush()
            if kept < count:
                raise Damaged(
                    f"{self.lines} has {kept} lines, but the checkpoint is after step {count}. "
                    f"{advice}"
                )
            if checksum is not None and checksum != file_checksum(Path(new.name)):
                raise Damaged(
                    f"{self.lines} is damaged within its first {count} lines. {advice} To go on "
                    'with the file as it is, set "metrics_checksum" and "checksum" to null in the '
                    f"checkpoint's {CHECKPOINT_RECORD}."
                )

    def _keep_users_lines(self, count: int) -> None:
        """Copy the log aside if a line after the first `count` is none that train writes."""
        starts = OUTPUTS[Command.TRAIN].line_starts
        with self.lines.open("rb") as file:
            are_steps = all(line.startswith(starts) for line in islice(file, count, None))
        if not are_steps:
            aside = copy_aside(self.lines, "damaged", self.path)
            warn(f"{self.lines} has lines that train did not write. A copy is in {aside}.")


def _copy_into(folder: Path, file: Path) -> None:
    copy = folder / file.name
    if not file.is_file() or file_checksum(copy) == file_checksum(file):
        return
    if os.path.lexists(copy):
        warn_of_kept(copy, set_aside(copy))
    with atomic_write(copy, "wb") as new, file.open("rb") as old:
        shutil.copyfileobj(old, new)


def _move_into(folder: Path, checkpoint: Path) -> None:
    place = folder / checkpoint.name
    if os.path.lexists(place):
        warn_of_kept(place, set_aside(place))
    try:
        checkpoint.rename(place)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # The user keeps the checkpoints on another disk, perhaps for lack of room on this one.
        say(f"{checkpoint} is on another disk, where it is kept as {set_aside(checkpoint)}.")
