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
    """This unpickler builds only the classes that describe tensors, and refuses any other."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return PurePath  # It says where the checkpoint was written, which nothing uses.
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in PICKLED_IN_CHECKPOINT_INDEX.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is never run")
        return super().find_class(module, name)


class SafeReader(FileSystemReader):
    """This reader gives torch's `load` an index that it has read safely, and checked."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with _as_damage(folder), (folder / METADATA).open("rb") as file:
            self.index: Metadata = _IndexUnpickler(file).load()
            _check_index(self.index)

    def read_metadata(self, *arguments: Any, **options: Any) -> Metadata:
        return self.index


def _check_index(index: Metadata) -> None:
    """Refuse an index that would have torch unpickle, leave gaps, or read outside the folder."""
    for name, entry in index.state_dict_metadata.items():
        if not isinstance(entry, TensorStorageMetadata):
            raise ValueError(f"{name} is no tensor, and only tensors are read")
        stored_elements = sum(math.prod(chunk.sizes) for chunk in entry.chunks)
        if stored_elements != math.prod(entry.size):
            raise ValueError(f"the stored pieces of {name} do not add up to it")
    for place in index.storage_data.values():
        is_in_folder = PurePath(place.relative_path).name == place.relative_path
        if not is_in_folder or place.transform_descriptors:
            raise ValueError(f"its index names {place.relative_path}, which is not a file in it")


class StoredTensors:
    """StoredTensors reads a checkpoint's weights and buffers on demand, by the model's names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reader = SafeReader(folder)
        # The reader has checked that every entry describes a tensor.
        entries: Any = self._reader.index.state_dict_metadata
        self._keys: dict[str, str] = {}  # This maps the model's names to the checkpoint's keys.
        self.shapes: dict[str, torch.Size] = {}
        self.weights: list[str] = []  # These are the names of the tensors that are no buffers.
        for key, entry in entries.items():
            group, _, name = key.partition(".")
            if group not in ("weights", "buffers"):  # An old one has the optimiser's tensors too.
                continue
            self._keys[name] = key
            self.shapes[name] = entry.size
            if group == "weights":
                self.weights.append(name)

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return a whole tensor on the host, however many ranks stored its pieces."""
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
                    archive = io.BytesIO(file.read(place.length))
                if zipfile.ZipFile(archive).testzip() is not None:
                    raise ValueError(f"{piece.fqn} does not match its checksum")


def verify_share(checkpoint: Checkpoint, rank: int, ranks: int) -> None:
    """Verify one rank's share of a checkpoint's files, so that no file is read twice."""
    if checkpoint.checksums:
        checkpoint.verify(sorted(checkpoint.checksums)[rank::ranks])
    elif rank == 0:
        StoredTensors(checkpoint.path).check_pieces()


def first_cause(error: BaseException) -> BaseException:
    """Return the first rank's own error, out of a CheckpointException that has one for each."""
    cause = error
    failures = getattr(error, "failures", {})
    if failures:
        cause, _traceback = next(iter(failures.values()))
    # torch.save meets a full disk as an OSError, then fails again as it closes the file.
    if isinstance(cause.__context__, OSError):
        return cause.__context__
    return cause


@contextmanager
def _as_damage(folder: Path) -> Iterator[None]:
    """Report an error in the block as damage. A damaged pickle raises almost any kind."""
    try:
        yield
    except (CheckpointException, Exception) as error:  # The first is only a BaseException.
        cause = first_cause(error)
        if isinstance(cause, KeyboardInterrupt | MemoryError | PermissionError):  # It is no damage.
            raise cause from None
        detail = str(cause).strip().partition("\n")[0] or type(cause).__name__
        raise Damaged(f"{folder} is damaged: {detail}") from error
