"""Checkpoints by torch.distributed.checkpoint, which any number of ranks can load.

All ranks write into a hidden folder, and only then does it get its name. So a folder named
`step-N` is always whole, and a kill at any moment leaves the earlier ones as they were.
"""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from seqtool.errors import DataError
from seqtool.runtime.files import atomic_folder, read_json, remove_folder, unwritable, write_json
from seqtool.runtime.world import LostRanks, World, watching_ranks

_NAME = re.compile(r"step-(\d+)")
_PROGRESS = "progress.json"


class Checkpoints:
    """A run's folder of checkpoints, of which the last `keep` stay. All ranks save and load."""

    def __init__(self, folder: Path, keep: int, world: World) -> None:
        self.folder, self._keep, self._world = folder, keep, world

    def saved(self) -> list[Path]:
        """Oldest first."""
        matches = ((_NAME.fullmatch(path.name), path) for path in self.folder.glob("step-*"))
        return [path for _, path in sorted((int(m[1]), path) for m, path in matches if m)]

    def save(self, tensors: dict[str, Any], progress: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.api import CheckpointException
        from torch.distributed.checkpoint.state_dict_saver import save

        path = self.folder / f"step-{progress['step']:06d}"
        if self._world.on_main(path.exists):  # stopped again before the next step
            self._world.on_main(lambda: write_json(path / _PROGRESS, progress))
            return
        with atomic_folder(path, self._world) as partial:
            try:
                self._on_all_ranks(save, tensors, partial)
            except CheckpointException as error:
                raise unwritable(path, _first_cause(error)) from error
            self._world.on_main(lambda: write_json(partial / _PROGRESS, progress))
        self._world.on_main(lambda: self.prune(self._keep))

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
            raise DataError(
                f"{path} is damaged: {_first_cause(error)}\n"
                "Remove it, and the run goes on from the checkpoint before."
            ) from error
        del progress["format_version"]
        return progress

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
            remove_folder(path)


def _first_cause(error: BaseException) -> BaseException:
    cause: BaseException = next(iter(getattr(error, "failures", {}).values()), (error,))[0]
    # torch.save meets a full disk as an OSError, then fails again as it closes the file.
    return cause.__context__ if isinstance(cause.__context__, OSError) else cause
