"""Draft-model features for EAGLE-3, in the layout in which SpecForge stores them."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile, ZipFile

from seqtool.errors import BadRecord, DataError
from seqtool.runs.outputs import FEATURES, set_aside
from seqtool.runtime.files import atomic_write
from seqtool.types import Row

if TYPE_CHECKING:
    from torch import Tensor

_FILES_PER_FOLDER = 2000
_ROW_SIZE = 2**13  # a nominal one: a Row holds only a path, so a block may take many files
_SHARDS = "rows_*-*"
_FILES = f"{_SHARDS}/data_*.ckpt"
_STORED = ("input_ids", "loss_mask", "aux_hidden_state", "hidden_state")


def write_features(
    folder: Path,
    index: int,
    input_ids: Any,
    loss_mask: Any,
    aux_hidden_state: Tensor,
    hidden_state: Tensor,
) -> Path:
    """Store one sample: ids and mask [n], and the states [n, 3H] and [n, H] or [1, n, ...]."""
    import torch

    def cpu_copy(value: Any, dtype: torch.dtype | None = None) -> Tensor:
        # Without the copy, torch.save would write the whole batch of which this is a view.
        return torch.as_tensor(value).detach().to("cpu", dtype, copy=True).contiguous()

    length = len(input_ids)
    sample = {
        "input_ids": cpu_copy(input_ids, torch.int64),
        "loss_mask": cpu_copy(loss_mask, torch.int64),
        "aux_hidden_state": cpu_copy(aux_hidden_state).view(1, length, aux_hidden_state.shape[-1]),
        "hidden_state": cpu_copy(hidden_state).view(1, length, hidden_state.shape[-1]),
    }
    # torch would turn a full disk's error into one that names no cause.
    content = io.BytesIO()
    torch.save(sample, content)
    path = feature_file(folder, index)
    if path.exists() and not is_whole(path):
        set_aside(path, "damaged")
    with atomic_write(path, "wb") as file:
        file.write(content.getbuffer())
    return path


def feature_file(folder: Path, index: int) -> Path:
    first = index - index % _FILES_PER_FOLDER
    return folder / f"rows_{first}-{first + _FILES_PER_FOLDER}" / f"data_{index}.ckpt"


def feature_files(shard: Path) -> list[Path]:
    return sorted(shard.glob("data_*.ckpt"))


def shards(root: Path) -> list[Path]:
    """List the folders of feature files under `root`, of one data set or of several."""
    return sorted([*root.glob(_SHARDS), *root.glob(f"*/{_SHARDS}")])


def is_whole(path: Path) -> bool:
    """Say whether a file that seqtool wrote exists, and matches its CRCs."""
    try:
        with ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # a damaged archive can raise nearly anything
        return False


def load_features(path: str | Path) -> dict[str, Tensor]:
    """Load one stored sample, under the names that PaddedCollator takes.

    The layers' outputs become `hidden_state`, and what feeds the head becomes `target`.
    """
    import torch

    try:
        content = Path(path).read_bytes()
        # torch's archive has a CRC for each tensor, which torch.load does not check.
        if content.startswith(b"PK"):
            damaged_entry = ZipFile(io.BytesIO(content)).testzip()
            if damaged_entry:
                raise BadZipFile(damaged_entry)
        stored = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive or pickle can raise nearly anything
        cause = f"it is damaged, or holds more than tensors ({type(error).__name__})"
        if isinstance(error, FileNotFoundError | PermissionError):
            cause = str(error.strerror)
        raise BadRecord(f"{Path(path).name} cannot be loaded: {cause}") from error
    for name in _STORED:
        if not isinstance(stored, dict) or not isinstance(stored.get(name), torch.Tensor):
            raise BadRecord(f"{Path(path).name} has no tensor named {name}")
    loss_mask = torch.atleast_1d(stored["loss_mask"]).clone()
    loss_mask[..., -1:] = 0  # no later token is left for the draft model to predict
    return {
        "input_ids": stored["input_ids"],
        "attention_mask": torch.ones_like(stored["input_ids"]),
        "loss_mask": loss_mask,
        "hidden_state": stored["aux_hidden_state"].detach(),
        "target": stored["hidden_state"].detach(),
    }


def features_folder(path: str | None) -> Path | None:
    """Find the folder of features at `path`, which may also be the run folder around it."""
    if not path:
        return None
    root = Path(path).expanduser()
    for folder in (root, root / FEATURES):
        if any(folder.glob(_FILES)):
            return folder
    return None


def feature_rows(folder: Path, limit: int | None = None) -> Iterator[Row]:
    """Yield a Row for each file, unopened, with its name's index and `fields["path"]`."""
    files: dict[int, Path] = {}
    for path in folder.glob(_FILES):
        match = re.fullmatch(r"data_([0-9]+)", path.stem)
        if match is None:
            raise DataError(f"{path} is not named data_<index>.ckpt.")
        index = int(match[1])
        first_path = files.setdefault(index, path)
        if first_path != path:
            raise DataError(f"{path} and {first_path} have the same index.")
    for index, path in islice(sorted(files.items()), limit):
        yield Row(index, str(path.relative_to(folder)), {"path": path}, size=_ROW_SIZE)
