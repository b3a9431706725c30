"""Read torch.distributed.checkpoint's files without running anything in them.

torch unpickles `.metadata` with no restriction, and does the same to any entry that is no tensor.
Here the index may hold only the classes that describe tensors, and torch reads those tensors with
`weights_only`.
"""

from __future__ import annotations

import io
import math
import pickle
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load

from seqtool.errors import Damaged
from seqtool.models.checkpoint import METADATA, Checkpoint
from seqtool.private_api.torch import PICKLED_IN_CHECKPOINT_INDEX


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return PurePath  # It says where the checkpoint was written, which nothing uses.
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in PICKLED_IN_CHECKPOINT_INDEX.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is never run")
        return super().find_class(module, name)


class SafeReader(FileSystemReader):
    """SafeReader is a reader for torch's `load`. Its constructor reads and checks the index."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with _as_damage(folder), (folder / METADATA).open("rb") as file:
            self.index: Metadata = _IndexUnpickler(file).load()
            _check_index(self.index)

    def read_metadata(self, *arguments: Any, **options: Any) -> Metadata:
        return self.index


def _check_index(index: Metadata) -> None:
    for name, entry in index.state_dict_metadata.items():
        if not isinstance(entry, TensorStorageMetadata):
            raise ValueError(f"{name} is no tensor, and only tensors are read")
        if sum(math.prod(chunk.sizes) for chunk in entry.chunks) != math.prod(entry.size):
            raise ValueError(f"the stored pieces of {name} do not add up to it")
    for place in index.storage_data.values():
        if PurePath(place.relative_path).name != place.relative_path or place.transform_descriptors:
            raise ValueError(f"its index names {place.relative_path}, which is not a file in it")


class StoredTensors:
    """StoredTensors reads a checkpoint's weights and buffers on demand, by the model's names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reader = SafeReader(folder)
        # The reader has checked that every entry describes a tensor.
        entries: Any = self._reader.index.state_dict_metadata
        self._keys: dict[str, str] = {}  # the model's name -> the checkpoint's key
        for key in entries:
            kind, _, name = key.partition(".")
            if kind in ("weights", "buffers"):
                self._keys[name] = key
        self.shapes = {name: entries[key].size for name, key in self._keys.items()}
        self.weights = [name for name, key in self._keys.items() if key.startswith("weights.")]

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(self.shapes[name], dtype=dtype)
        with _as_damage(self._folder), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            load({self._keys[name]: tensor}, storage_reader=self._reader, no_dist=True)
        return tensor

    def check_pieces(self) -> None:
        """Check a checkpoint without checksums by the CRCs in its zips, which torch ignores."""
        wanted = set(self._keys.values())
        with _as_damage(self._folder):
            for piece, place in self._reader.index.storage_data.items():
                if piece.fqn not in wanted:
                    continue
                with (self._folder / place.relative_path).open("rb") as file:
                    file.seek(place.offset)
                    if zipfile.ZipFile(io.BytesIO(file.read(place.length))).testzip():
                        raise ValueError(f"{piece.fqn} does not match its checksum")


def verify_share(checkpoint: Checkpoint, rank: int, ranks: int) -> None:
    """Verify one rank's share of a checkpoint's files, so that no file is read twice."""
    checkpoint.verify(sorted(checkpoint.checksums)[rank::ranks])
    if not checkpoint.checksums and rank == 0:
        StoredTensors(checkpoint.path).check_pieces()


def first_cause(error: BaseException) -> BaseException:
    """Return the first rank's own error, out of a CheckpointException that has one for each."""
    cause = error
    failures = getattr(error, "failures", {})
    if failures:
        cause = next(iter(failures.values()))[0]  # Each is an error with its traceback.
    # torch.save meets a full disk as an OSError, then fails again as it closes the file.
    return cause.__context__ if isinstance(cause.__context__, OSError) else cause


@contextmanager
def _as_damage(folder: Path) -> Iterator[None]:
    """Report an error in the block as damage. A damaged pickle raises almost any kind."""
    try:
        yield
    except (CheckpointException, Exception) as error:
        cause = first_cause(error)
        if isinstance(cause, KeyboardInterrupt | MemoryError | PermissionError):
            raise cause from None
        detail = str(cause).strip().partition("\n")[0] or type(cause).__name__
        raise Damaged(f"{folder} is damaged: {detail}") from error
