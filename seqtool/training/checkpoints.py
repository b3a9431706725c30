"""Checkpoints by torch.distributed.checkpoint, which any number of ranks can load.

All ranks write into a hidden folder, which is then renamed. So a folder named `step-N` is always
complete, and a kill at any moment leaves the earlier ones as they were.
models/checkpoint_folder.py shows what such a folder holds, and reads it as a model.
"""

from __future__ import annotations

import os
import re
from collections import ChainMap
from collections.abc import Callable, Set
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqtool.errors import ConfigError, Damaged, DataError
from seqtool.messages import warn
from seqtool.models.checkpoint_folder import METADATA, OPTIMIZER, PROGRESS
from seqtool.runs.outputs import is_record, release_name, set_aside
from seqtool.runtime.files import (
    atomic_folder,
    checksums,
    discard,
    file_checksum,
    read_json,
    remove_folder,
    unwritable,
    write_json,
)
from seqtool.runtime.world import LostRanks, World, watching_ranks

if TYPE_CHECKING:
    from seqtool.training.saved_model import SavedModel

_NAME = re.compile(r"step-\d+")
_HALF_DONE = re.compile(r"\.step-\d+\.(partial|replaced|removed)")
_OWN_KEYS = ("format_version", "checksums", "model", "weights_only")  # in progress.json


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


class Checkpoints:
    """A run's folder of checkpoints. All ranks save and load.

    The newest `keep` checkpoints stay, or all of them if `keep` is "all". Only the newest
    `resumable` of those keep the optimiser's state.
    """

    def __init__(
        self, folder: Path, keep: int | str, world: World, resumable: int | None = None
    ) -> None:
        self.folder, self._keep, self._world, self._resumable = folder, keep, world, resumable
        self._told: set[Path] = set()  # those that are kept for a user's files, and said to be
        self.spared: set[int] = set()  # the steps that are never pruned, such as the best
        self.model: SavedModel | None = None  # adds what makes each checkpoint a model

    def saved(self) -> list[Path]:
        """The checkpoints, oldest first, including those that hold only weights."""
        return [path for path in self._named_as_steps() if _could_be_checkpoint(path)]

    def last_step(self) -> int:
        return max(map(step_of, self.saved()), default=0)

    def _named_as_steps(self) -> list[Path]:
        found = (path for path in self.folder.glob("step-*") if _NAME.fullmatch(path.name))
        return sorted(found, key=step_of)

    def in_the_way(self) -> list[Path]:
        """A user's files or folders that stand where the run's next checkpoints may go."""
        if os.path.lexists(self.folder) and not self.folder.is_dir():
            return [self.folder]
        last = self.last_step()
        return [path for path in self._named_as_steps() if step_of(path) > last]

    def save(self, tensors: dict[str, Any], progress: dict[str, Any]) -> None:
        world, path = self._world, self.folder / f"step-{progress['step']:06d}"
        if world.on_main(path.exists):  # stopped again before the next step
            world.on_main(
                lambda: write_json(path / PROGRESS, read_json(path / PROGRESS) | progress)
            )
            return
        with atomic_folder(path, world) as hidden:
            for place, part in self._parts(hidden, tensors).items():
                self._write(part, place, path)
            if self.model is not None:
                progress = progress | {"model": self.model.write(hidden)}
            files = world.on_main(lambda: sorted(filter(Path.is_file, hidden.rglob("*"))))
            sums = world.on_each(lambda: checksums(hidden, files[world.rank :: world.size]))
            progress = progress | {"checksums": dict(ChainMap(*sums))}
            world.on_main(lambda: write_json(hidden / PROGRESS, progress))
        world.on_main(lambda: self.prune(self._keep))

    def _parts(self, path: Path, tensors: dict[str, Any]) -> dict[Path, dict[str, Any]]:
        """Group the tensors by folder. The optimiser has its own, so that it can be removed."""
        if self.model is None:
            return {path: tensors}
        own = {key: each for key, each in tensors.items() if key != OPTIMIZER}
        parts = {path: own | {"weights": own["weights"] | self.model.frozen}}
        if any(tensors.get(OPTIMIZER, {}).values()):  # SGD has no state
            parts[path / OPTIMIZER] = {OPTIMIZER: tensors[OPTIMIZER]}
        return parts

    def _write(self, tensors: dict[str, Any], place: Path, checkpoint: Path) -> None:
        from torch.distributed.checkpoint.api import CheckpointException
        from torch.distributed.checkpoint.state_dict_saver import save

        from seqtool.models.checkpoint_tensors import first_cause

        try:
            self._on_all_ranks(partial(save, tensors, checkpoint_id=place))
        except CheckpointException as error:
            raise unwritable(checkpoint, first_cause(error)) from error

    def last_sound(self, note: Callable[[str], None]) -> Path | None:
        """The newest checkpoint that can be resumed. Any later ones are renamed, not removed."""
        world = self._world
        later: dict[Path, Damaged | None] = {}  # None: it holds only weights
        for path in reversed(world.on_main(self.saved)):
            try:
                if all(world.on_each(partial(self._can_resume, path))):
                    self._set_aside(later, path, note)
                    return path
                later[path] = None
            except Damaged as error:
                later[path] = error
        if not later:
            return None
        advice = f"or move {self.folder} away to train from the first step."
        if damaged := next((path for path, cause in later.items() if cause), None):
            others = " Those that hold only weights cannot be resumed." * (None in later.values())
            raise Damaged(
                f"{damaged} is damaged, and no intact checkpoint comes before it.{others} "
                f"{later[damaged]}\nRestore it, {advice}"
            )
        raise Damaged(
            f"The checkpoints in {self.folder} hold only weights, so the run cannot go on from "
            f"them. Restore a later one, {advice} To train further with a fresh optimiser, write "
            f"model={next(iter(later))} with another output.dir."
        )

    def _set_aside(
        self, later: dict[Path, Damaged | None], resumed: Path, note: Callable[[str], None]
    ) -> None:
        """Rename the `later` checkpoints, since the run will save those steps again."""
        for path, damage in later.items():
            label = "damaged" if damage else "weights"
            aside = self._world.on_main(partial(set_aside, path, label))
            cause = damage or f"{path} holds only weights."
            note(f"{cause} The checkpoint is now {aside}, and the run goes back to {resumed}.")

    def _can_resume(self, path: Path) -> bool:
        """Each rank checks its share of the files. The first release stored no checksums."""
        progress, world = read_json(path / PROGRESS), self._world
        if progress.get("weights_only"):
            return False
        stored = progress.get("checksums", {})
        for name in sorted(stored)[world.rank :: world.size]:
            if file_checksum(path / name) != stored[name]:
                raise Damaged(f"{path / name} is damaged: it does not match its checksum.")
        return True

    def load(self, path: Path, tensors: dict[str, Any]) -> dict[str, Any]:
        """Fill `tensors` in place, and return the progress that was saved with them."""
        from torch.distributed.checkpoint.api import CheckpointException
        from torch.distributed.checkpoint.state_dict_loader import load

        from seqtool.models.checkpoint_tensors import SafeReader, first_cause

        progress = read_json(path / PROGRESS)
        parts = self._parts(path, tensors) if "model" in progress else {path: tensors}
        try:
            _refuse_surplus_weights(path, parts[path]["weights"].keys())
            for place, part in parts.items():
                self._on_all_ranks(partial(load, part, storage_reader=SafeReader(place)))
        except (ConfigError, LostRanks):
            raise
        except (CheckpointException, Exception) as error:
            cause = first_cause(error)
            fault = cause if isinstance(cause, Damaged) else f"{path} is damaged: {cause}"
            raise Damaged(
                f"{fault}\nRemove it, and the run goes on from the checkpoint before."
            ) from error
        return {key: value for key, value in progress.items() if key not in _OWN_KEYS}

    def _on_all_ranks(self, move: Callable[..., Any]) -> None:
        """Save or load with no time limit, as one rank's disk may be far slower than another's."""
        group = self._world.patient_group()
        with self._world.at_own_pace(), watching_ranks(self._world.timeout):
            move(process_group=group, no_dist=group is None)

    def prune(self, keep: int | str) -> None:
        """Remove all but the last `keep`, the spared, and those that hold a file of the user's."""
        self._discard_half_done()
        older = self.saved()[:-keep] if isinstance(keep, int) else []
        for path in older:
            if step_of(path) in self.spared:
                continue
            foreign = _foreign_files(path)
            if not foreign:
                remove_folder(path)
            elif path not in self._told:
                self._told.add(path)
                warn(f"{path} is not pruned, since train did not write {foreign[0]} as it is.")
        if self._resumable:
            for path in self.saved()[: -self._resumable]:
                with suppress(Damaged):  # it is left as it is, and says so when it is used
                    _keep_only_weights(path)

    def clear(self) -> None:
        """Make way for a new run. A checkpoint that holds a file of the user's is only renamed."""
        if not self.folder.is_dir():
            release_name(self.folder)
        self._discard_half_done()
        for path in self._named_as_steps():
            if _could_be_checkpoint(path) and not _foreign_files(path):
                remove_folder(path)
            else:
                release_name(path)
        self.folder.mkdir(exist_ok=True)

    def _discard_half_done(self) -> None:
        for path in list(self.folder.glob(".step-*")):
            if _HALF_DONE.fullmatch(path.name):
                discard(path)


def _refuse_surplus_weights(checkpoint: Path, wanted: Set[str]) -> None:
    """torch passes over the stored tensors that nobody asks for."""
    from seqtool.models.checkpoint_tensors import StoredTensors

    surplus = sorted(set(StoredTensors(checkpoint).weights) - wanted)
    if surplus:
        raise ConfigError(
            f"{checkpoint} holds {surplus[0]}, which this release does not train, so going on "
            "would lose what it has learnt. Finish the run with the release that began it, or add "
            "output.overwrite=true to start over."
        )


def _could_be_checkpoint(path: Path) -> bool:
    """A damaged checkpoint counts too, since a resumed run has to say that it is."""
    return is_record(path / PROGRESS) or any(path.glob("*.distcp"))


def _foreign_files(checkpoint: Path) -> list[Path]:
    """The files in a checkpoint that train did not write, or that have changed since."""
    if checkpoint.is_symlink():  # only the link would be removed
        return []
    try:
        listed = read_json(checkpoint / PROGRESS).get("checksums", {})
    except DataError:
        return [checkpoint / PROGRESS]
    foreign = []
    for file in sorted(checkpoint.rglob("*")):
        name = file.relative_to(checkpoint).as_posix()
        if name == PROGRESS or (file.is_dir() and not file.is_symlink()):
            continue
        # Nobody edits the tensors, and reading them all again would take minutes.
        if _holds_tensors(file) and file.parent in (checkpoint, checkpoint / OPTIMIZER):
            continue
        if name not in listed or listed[name] != file_checksum(file):
            foreign.append(file)
    return foreign


def _holds_tensors(file: Path) -> bool:
    return file.name == METADATA or file.suffix == ".distcp"


def _keep_only_weights(path: Path) -> None:
    """Remove the optimiser's state from a checkpoint.

    progress.json is changed first, so that a kill cannot leave a checkpoint that claims to be
    resumable without that state.
    """
    progress = read_json(path / PROGRESS)
    if path.is_symlink():  # the user moved it elsewhere, where it is not this run's to change
        return
    if "model" not in progress:  # an old one, whose files mix weights and optimiser
        return
    if not progress.get("weights_only"):
        sums = progress["checksums"].items()
        kept = {name: each for name, each in sums if not name.startswith(f"{OPTIMIZER}/")}
        write_json(path / PROGRESS, progress | {"checksums": kept, "weights_only": True})
    for file in list((path / OPTIMIZER).glob("*")):
        if _holds_tensors(file):
            file.unlink()
    with suppress(OSError):  # it is gone already, or holds a file of the user's
        (path / OPTIMIZER).rmdir()
