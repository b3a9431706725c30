"""Checkpoints by torch.distributed.checkpoint, which any number of ranks can load.

All ranks write into a hidden folder, and only then does it get its name. So a folder named
`step-N` is always whole, and a kill at any moment leaves the earlier ones as they were.
"""

from __future__ import annotations

import re
import shutil
from collections import ChainMap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from seqtool.errors import Damaged
from seqtool.runtime.files import (
    atomic_folder,
    checksums,
    file_checksum,
    read_json,
    remove_folder,
    unwritable,
    write_json,
)
from seqtool.runtime.world import LostRanks, World, watching_ranks

_NAME = re.compile(r"step-(\d+)")
_PROGRESS = "progress.json"


class Checkpoints:
    """A run's folder of checkpoints, of which the last `keep` stay. All ranks save and load."""

    def __init__(self, folder: Path, keep: int, world: World) -> None:
        self.folder, self._keep, self._world = folder, keep, world
        self.best: int | None = None  # a step that pruning spares

    def saved(self) -> list[Path]:
        """Oldest first."""
        matches = ((_NAME.fullmatch(path.name), path) for path in self.folder.glob("step-*"))
        return [path for _, path in sorted((int(m[1]), path) for m, path in matches if m)]

    def save(self, tensors: dict[str, Any], progress: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.api import CheckpointException
        from torch.distributed.checkpoint.state_dict_saver import save

        path = self.folder / f"step-{progress['step']:06d}"
        if self._world.on_main(path.exists):  # stopped again before the next step
            self._world.on_main(
                lambda: write_json(path / _PROGRESS, read_json(path / _PROGRESS) | progress)
            )
            return
        with atomic_folder(path, self._world) as hidden:
            try:
                self._on_all_ranks(save, tensors, hidden)
            except CheckpointException as error:
                raise unwritable(path, _first_cause(error)) from error
            names = self._world.on_main(lambda: sorted(file.name for file in hidden.iterdir()))
            sums = self._world.on_each(lambda: checksums(hidden, self._own(hidden, names)))
            progress = progress | {"checksums": dict(ChainMap(*sums))}
            self._world.on_main(lambda: write_json(hidden / _PROGRESS, progress))
        self._world.on_main(lambda: self.prune(self._keep))

    def last_sound(self, note: Callable[[str], None]) -> Path | None:
        """The checkpoint to go on from. Later, damaged ones are renamed rather than removed."""
        world, damaged = self._world, {}
        for path in reversed(world.on_main(self.saved)):
            try:
                world.on_each(partial(self._verify, path))
            except Damaged as error:
                damaged[path] = error
                continue
            for later, cause in damaged.items():
                aside = later.with_name(f"{later.name}.damaged")
                world.on_main(partial(_move, later, aside))
                note(f"{cause} The checkpoint is now {aside}, and the run goes back to {path}.")
            return path
        if damaged:
            path, cause = next(iter(damaged.items()))
            raise Damaged(
                f"{path} is damaged, and no sound checkpoint comes before it. {cause}\n"
                f"Restore it, or remove {self.folder} to train from the first step."
            )
        return None

    def _verify(self, path: Path) -> None:
        """Those of the first release have no checksums, and are trusted if they load."""
        stored = read_json(path / _PROGRESS).get("checksums", {})
        for file in self._own(path, sorted(stored)):
            if file_checksum(file) != stored[file.name]:
                raise Damaged(f"{file} is damaged: it does not match its checksum.")

    def _own(self, path: Path, names: list[str]) -> list[Path]:
        """This rank's share of a checkpoint's files, to read."""
        return [path / name for name in names[self._world.rank :: self._world.size]]

    def load(self, path: Path, tensors: dict[str, Any]) -> dict[str, Any]:
        """Fill `tensors` in place, and return the progress that was saved with them."""
        from torch.distributed.checkpoint.api import CheckpointException
        from torch.distributed.checkpoint.state_dict_loader import load

        progress = read_json(path / _PROGRESS)
        try:
            self._on_all_ranks(load, tensors, path)
        except LostRanks:
            raise
        except (CheckpointException, Exception) as error:
            raise Damaged(
                f"{path} is damaged: {_first_cause(error)}\n"
                "Remove it, and the run goes on from the checkpoint before."
            ) from error
        return {k: v for k, v in progress.items() if k not in ("format_version", "checksums")}

    def _on_all_ranks(self, move: Callable[..., Any], tensors: dict[str, Any], path: Path) -> None:
        """Save or load. The ranks' disks may differ in speed by more than `parallel.timeout`."""
        group = self._world.patient_group()
        with self._world.at_own_pace(), watching_ranks(self._world.timeout):
            move(tensors, checkpoint_id=path, process_group=group, no_dist=group is None)

    def prune(self, keep: int) -> None:
        """Remove all but the last `keep`, and whatever a killed run left half done."""
        for path in self.folder.glob(".step-*"):
            shutil.rmtree(path)
        for path in self.saved()[: -keep or None]:
            if int(path.name.removeprefix("step-")) != self.best:
                remove_folder(path)


def _move(source: Path, target: Path) -> None:
    remove_folder(target)
    source.rename(target)


def _first_cause(error: BaseException) -> BaseException:
    cause: BaseException = next(iter(getattr(error, "failures", {}).values()), (error,))[0]
    # torch.save meets a full disk as an OSError, then fails again as it closes the file.
    return cause.__context__ if isinstance(cause.__context__, OSError) else cause
