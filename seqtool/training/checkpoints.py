"""Checkpoints by torch.distributed.checkpoint, which any number of ranks can load.

All ranks write into a hidden folder, which is then renamed. So a folder named `step-N` is always
complete, and a kill at any moment leaves the earlier ones as they were.
models/checkpoint.py shows what such a folder holds, and reads it as a model.
"""

from __future__ import annotations

import os
import re
from collections import ChainMap
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqtool.errors import ConfigError, Damaged, DataError
from seqtool.messages import warn
from seqtool.models.checkpoint import METADATA, OPTIMIZER
from seqtool.runs.outputs import (
    CHECKPOINT_RECORD,
    Checksums,
    delete_if_unchanged,
    delete_or_rename,
    is_listed_as_it_is,
    is_record,
    set_aside,
)
from seqtool.runtime.files import (
    atomic_folder,
    checksums,
    discard,
    file_checksum,
    read_json,
    unwritable,
    write_json,
)
from seqtool.runtime.world import LostRanks, World, watching_ranks

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from seqtool.training.saved_model import SavedModel

_NAME = re.compile(r"step-\d+")
_HALF_DONE = re.compile(r"\.step-\d+\.(partial|replaced|removed)")
# These keys of progress.json describe the checkpoint's files. All others are the trainer's state.
_FILE_KEYS = ("format_version", "checksums", "model", "weights_only")


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


class Checkpoints:
    """Checkpoints manages a run's folder of checkpoints. All ranks save and load.

    The newest `keep` checkpoints stay, or all of them if `keep` is "all". Only the newest
    `resumable` of those keep the optimiser's state.
    """

    def __init__(
        self, folder: Path, keep: int | str, world: World, resumable: int | None = None
    ) -> None:
        self.folder = folder
        self._keep = keep
        self._world = world
        self._resumable = resumable
        # The user is told only once that a checkpoint stays because it holds a file of theirs.
        self._warned_about: set[Path] = set()

    def saved(self) -> list[Path]:
        """Return the checkpoints, oldest first, including those that hold only weights."""
        return [path for path in self._named_as_steps() if _could_be_checkpoint(path)]

    def last_step(self) -> int:
        return max(map(step_of, self.saved()), default=0)

    def _named_as_steps(self) -> list[Path]:
        paths = [path for path in self.folder.glob("step-*") if _NAME.fullmatch(path.name)]
        return sorted(paths, key=step_of)

    def in_the_way(self) -> list[Path]:
        """Return a user's files or folders that stand where the next checkpoints may go."""
        if os.path.lexists(self.folder) and not self.folder.is_dir():
            return [self.folder]
        last = self.last_step()
        return [path for path in self._named_as_steps() if step_of(path) > last]

    def save(
        self,
        tensors: dict[str, Any],
        progress: dict[str, Any],
        model: SavedModel | None = None,
        spared: Set[int] = frozenset(),
        before_decay: int | None = None,
    ) -> None:
        """Write the checkpoint of the step in `progress`, and prune the older ones.

        `model` adds what makes the checkpoint a model. The other two are as in `prune`.
        """
        world = self._world
        path = self._path(progress["step"])
        if world.on_main(path.exists):
            # No step has been taken since this checkpoint, so its tensors are still right.
            record = path / CHECKPOINT_RECORD
            world.on_main(lambda: write_json(record, read_json(record) | progress))
            return
        with atomic_folder(path, world) as hidden:
            for subfolder, part in _parts(hidden, tensors, model).items():
                self._write(part, subfolder, path)
            if model is not None:
                progress = progress | {"model": model.write(hidden)}
            progress = progress | {"checksums": self._checksums(hidden)}
            world.on_main(lambda: write_json(hidden / CHECKPOINT_RECORD, progress))
        world.on_main(partial(self.prune, spared, before_decay))

    def _checksums(self, folder: Path) -> dict[str, str | None]:
        """Hash all the files in `folder`. The ranks divide them, as they may be very large."""
        world = self._world
        files = world.on_main(lambda: sorted(filter(Path.is_file, folder.rglob("*"))))
        by_rank = world.on_each(lambda: checksums(folder, files[world.rank :: world.size]))
        return dict(ChainMap(*by_rank))

    def _write(self, tensors: dict[str, Any], folder: Path, checkpoint: Path) -> None:
        from torch.distributed.checkpoint.api import CheckpointException
        from torch.distributed.checkpoint.state_dict_saver import save

        from seqtool.models.checkpoint_tensors import first_cause

        try:
            with self._without_time_limit() as group:
                save(tensors, checkpoint_id=folder, process_group=group, no_dist=group is None)
        except CheckpointException as error:
            raise unwritable(checkpoint, first_cause(error)) from error

    def last_sound(self) -> Path | None:
        """Return the newest checkpoint that can be resumed. Later ones are renamed, not removed."""
        world = self._world
        # This maps each later checkpoint to its damage, or to None if it holds only weights.
        unusable: dict[Path, Damaged | None] = {}
        for path in reversed(world.on_main(self.saved)):
            try:
                if all(world.on_each(partial(self._can_resume, path))):
                    world.on_main(partial(_rename_unusable, unusable, path))
                    return path
                unusable[path] = None
            except Damaged as error:
                unusable[path] = error
        if unusable:
            raise self._none_can_resume(unusable)
        return None

    def can_go_back(self, step: int) -> bool:
        """Say whether an intact checkpoint up to `step` can be resumed. Every rank calls this."""
        world = self._world
        for path in reversed(world.on_main(self.saved)):
            with suppress(Damaged):
                if step_of(path) <= step and all(world.on_each(partial(self._can_resume, path))):
                    return True
        return False

    def refuse_unusable(self) -> None:
        """Raise the error that `last_sound` would, but rename nothing. Every rank calls this."""
        if not self.can_go_back(self._world.on_main(self.last_step)):
            self.last_sound()

    def progress_at(self, step: int) -> dict[str, Any]:
        """Return the progress that was saved with a step, or nothing if it cannot be read."""
        try:
            return read_json(self._path(step) / CHECKPOINT_RECORD)
        except Damaged:
            return {}

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def _none_can_resume(self, unusable: dict[Path, Damaged | None]) -> Damaged:
        """Return the error for a run whose checkpoints, from the newest, are all `unusable`."""
        advice = f"or move {self.folder} away to train from the first step."
        damaged = [path for path, damage in unusable.items() if damage]
        if not damaged:
            newest = next(iter(unusable))
            return Damaged(
                f"The checkpoints in {self.folder} hold only weights, so the run cannot go on from "
                f"them. Restore a later one, {advice} To train further with a fresh optimiser, "
                f"write model={newest} with another output.dir."
            )
        problem = f"{damaged[0]} is damaged, and no intact checkpoint comes before it."
        if len(damaged) < len(unusable):
            problem += " Those that hold only weights cannot be resumed."
        return Damaged(f"{problem} {unusable[damaged[0]]}\nRestore it, {advice}")

    def _can_resume(self, path: Path) -> bool:
        """Check this rank's share of the files. An old checkpoint may list no checksums."""
        world = self._world
        progress = read_json(path / CHECKPOINT_RECORD)
        if progress.get("weights_only"):
            return False
        stored = progress.get("checksums", {})
        for name in sorted(stored)[world.rank :: world.size]:
            if file_checksum(path / name) != stored[name]:
                raise Damaged(f"{path / name} is damaged: it does not match its checksum.")
        return True

    def load(
        self, path: Path, tensors: dict[str, Any], model: SavedModel | None = None
    ) -> dict[str, Any]:
        """Fill `tensors` in place, and return the progress that was saved with them."""
        from torch.distributed.checkpoint.api import CheckpointException
        from torch.distributed.checkpoint.state_dict_loader import load

        from seqtool.models.checkpoint_tensors import SafeReader, first_cause

        progress = read_json(path / CHECKPOINT_RECORD)
        parts = {path: tensors}  # An old checkpoint has all its tensors in one folder.
        if "model" in progress:
            parts = _parts(path, tensors, model)
        try:
            _refuse_surplus_weights(path, parts[path]["weights"].keys())
            for folder, part in parts.items():
                with self._without_time_limit() as group:
                    reader = SafeReader(folder)
                    load(part, storage_reader=reader, process_group=group, no_dist=group is None)
        except (ConfigError, LostRanks):
            raise
        except (CheckpointException, Exception) as error:
            cause = first_cause(error)
            fault = cause if isinstance(cause, Damaged) else f"{path} is damaged: {cause}"
            raise Damaged(
                f"{fault}\nRemove it, and the run goes on from the checkpoint before."
            ) from error
        return {key: value for key, value in progress.items() if key not in _FILE_KEYS}

    @contextmanager
    def _without_time_limit(self) -> Iterator[ProcessGroup | None]:
        """Yield the group to save or load in. One rank's disk may be far slower than another's."""
        group = self._world.patient_group()
        with self._world.at_own_pace(), watching_ranks(self._world.timeout):
            yield group

    def prune(self, spared: Set[int], before_decay: int | None = None) -> None:
        """Remove the older checkpoints, except the `spared` steps and any with a user's file.

        A longer run goes on from the step `before_decay`, which also keeps its optimiser's state.
        """
        self._discard_half_done()
        older = self.saved()[: -self._keep] if isinstance(self._keep, int) else []
        for path in older:
            if step_of(path) in {*spared, before_decay} or _delete(path):
                continue
            if path not in self._warned_about:
                self._warned_about.add(path)
                foreign = _first_foreign_file(path)
                warn(f"{path} is not pruned, since train did not write {foreign} as it is.")
        if self._resumable:
            for path in self.saved()[: -self._resumable]:
                if step_of(path) == before_decay:
                    continue
                with suppress(Damaged):  # It is left as it is, and is named when it is used.
                    _keep_only_weights(path)

    def clear(self) -> None:
        """Make way for a new run. A checkpoint that holds a file of the user's is only renamed."""
        if not self.folder.is_dir():
            delete_or_rename(self.folder)
        self._discard_half_done()
        for path in self._named_as_steps():
            if not (_could_be_checkpoint(path) and _delete(path)):
                delete_or_rename(path)
        self.folder.mkdir(exist_ok=True)

    def _discard_half_done(self) -> None:
        for path in list(self.folder.glob(".step-*")):
            if _HALF_DONE.fullmatch(path.name):
                discard(path)


def _parts(
    path: Path, tensors: dict[str, Any], model: SavedModel | None
) -> dict[Path, dict[str, Any]]:
    """Group the tensors by folder. The optimiser has its own, so that it can be removed."""
    if model is None:
        return {path: tensors}
    model_tensors = dict(tensors)
    optimizer_state = model_tensors.pop(OPTIMIZER, {})
    # With the frozen weights too, the checkpoint loads as a whole model.
    model_tensors["weights"] = tensors["weights"] | model.frozen
    parts = {path: model_tensors}
    if any(optimizer_state.values()):  # SGD has no state.
        parts[path / OPTIMIZER] = {OPTIMIZER: optimizer_state}
    return parts


def _rename_unusable(unusable: dict[Path, Damaged | None], resumed: Path) -> None:
    """Rename the checkpoints after `resumed`, since the run will save those steps again."""
    for path, damage in unusable.items():
        aside = set_aside(path, "damaged" if damage else "weights")
        cause = damage or f"{path} holds only weights."
        warn(f"{cause} The checkpoint is now {aside}, and the run goes back to {resumed}.")


def _refuse_surplus_weights(checkpoint: Path, wanted: Set[str]) -> None:
    """Refuse stored weights that are not `wanted`, which torch would pass over in silence."""
    from seqtool.models.checkpoint_tensors import StoredTensors

    surplus = sorted(set(StoredTensors(checkpoint).weights) - wanted)
    if surplus:
        raise ConfigError(
            f"{checkpoint} holds {surplus[0]}, which this release does not train, so going on "
            "would lose what it has learnt. Finish the run with the release that began it, or add "
            "output.overwrite=true to start over."
        )


def _could_be_checkpoint(path: Path) -> bool:
    """Say whether train wrote this folder. A damaged one counts, so that a resume can name it."""
    return is_record(path / CHECKPOINT_RECORD) or any(path.glob("*.distcp"))


def _delete(checkpoint: Path) -> bool:
    """Delete a checkpoint if all of it is as train wrote it, and say whether it was."""
    if checkpoint.is_symlink():  # The user has moved it elsewhere, and it stays there.
        checkpoint.unlink()
        return True
    return delete_if_unchanged(checkpoint, _written_files(checkpoint))


def _written_files(checkpoint: Path) -> Checksums:
    """List what train wrote in a checkpoint, by paths from the folder of all checkpoints."""
    record = checkpoint / CHECKPOINT_RECORD
    try:
        listed: dict[str, str | int | None] = dict(read_json(record).get("checksums", {}))
    except DataError:
        return {}
    # The record has just passed its own checksum. Nobody edits the tensors, and reading them all
    # again would take minutes. So these files are listed with their present sizes.
    listed[CHECKPOINT_RECORD] = record.stat().st_size
    for file in [*checkpoint.glob("*"), *checkpoint.glob(f"{OPTIMIZER}/*")]:
        if _holds_tensors(file) and file.is_file():
            listed[file.relative_to(checkpoint).as_posix()] = file.stat().st_size
    return {f"{checkpoint.name}/{name}": proof for name, proof in listed.items()}


def _first_foreign_file(checkpoint: Path) -> Path:
    """Return a file that keeps `_delete` from deleting a checkpoint."""
    written = _written_files(checkpoint)
    if not written:
        return checkpoint / CHECKPOINT_RECORD
    for file in sorted(checkpoint.rglob("*")):
        has_entries = file.is_dir() and not file.is_symlink() and any(file.iterdir())
        if not has_entries and not is_listed_as_it_is(file, checkpoint.parent, written):
            return file
    return checkpoint


def _holds_tensors(file: Path) -> bool:
    return file.name == METADATA or file.suffix == ".distcp"


def _keep_only_weights(path: Path) -> None:
    """Remove the optimiser's state from a checkpoint.

    progress.json is changed first, so that a kill cannot leave a checkpoint that claims to be
    resumable without that state.
    """
    progress = read_json(path / CHECKPOINT_RECORD)
    if path.is_symlink():  # The user moved it elsewhere, where it is not this run's to change.
        return
    if "model" not in progress:  # An old checkpoint's files mix the weights and the optimiser.
        return
    if not progress.get("weights_only"):
        kept = {}
        for name, checksum in progress["checksums"].items():
            if not name.startswith(f"{OPTIMIZER}/"):
                kept[name] = checksum
        write_json(path / CHECKPOINT_RECORD, progress | {"checksums": kept, "weights_only": True})
    for file in list((path / OPTIMIZER).glob("*")):
        if _holds_tensors(file):
            file.unlink()
    with suppress(OSError):  # It is gone already, or holds a file of the user's.
        (path / OPTIMIZER).rmdir()
