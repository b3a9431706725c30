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
from seqtool.runtime.files import atomic_write
from seqtool.runtime.outputs import set_aside
from seqtool.types import Row

if TYPE_CHECKING:
    from torch import Tensor

_FILES_A_FOLDER = 2000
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

    def alone(value: Any, dtype: torch.dtype | None = None) -> Tensor:
        # Without the copy, torch.save would write the whole batch of which this is a view.
        return torch.as_tensor(value).detach().to("cpu", dtype, copy=True).contiguous()

    length = len(input_ids)
    sample = {
        "input_ids": alone(input_ids, torch.int64),
        "loss_mask": alone(loss_mask, torch.int64),
        "aux_hidden_state": alone(aux_hidden_state).view(1, length, aux_hidden_state.shape[-1]),
        "hidden_state": alone(hidden_state).view(1, length, hidden_state.shape[-1]),
    }
    # torch would turn a full disk's error into one that names no cause.
    torch.save(sample, content := io.BytesIO())
    path = feature_file(folder, index)
    if path.exists() and not is_whole(path):
        set_aside(path, "damaged")
    with atomic_write(path, "wb") as file:
        file.write(content.getbuffer())
    return path


def feature_file(folder: Path, index: int) -> Path:
    first = index - index % _FILES_A_FOLDER
    return folder / f"rows_{first}-{first + _FILES_A_FOLDER}" / f"data_{index}.ckpt"


def feature_files(shard: Path) -> list[Path]:
    return sorted(shard.glob("data_*.ckpt"))


def shards(root: Path) -> list[Path]:
    """The folders of feature files under `root`, of one data set or of several."""
    return sorted([*root.glob(_SHARDS), *root.glob(f"*/{_SHARDS}")])


def is_whole(path: Path) -> bool:
    """Whether a file that seqtool wrote exists, and matches its CRCs."""
    try:
        with ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # a damaged archive can raise nearly anything
        return False


def load_features(path: str | Path) -> dict[str, Tensor]:
    """One stored sample, under the names that PaddedCollator takes.

    The layers' outputs become `hidden_state`, and what feeds the head becomes `target`.
    """
    import torch

    try:
        content = Path(path).read_bytes()
        # torch's archive has a CRC for each tensor, which torch.load does not check.
        if content.startswith(b"PK") and (torn := ZipFile(io.BytesIO(content)).testzip()):
            raise BadZipFile(torn)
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
    """The folder of features at `path`, which may also be the run folder around it."""
    folders = [Path(path).expanduser(), Path(path).expanduser() / "features"] if path else []
    return next((folder for folder in folders if any(folder.glob(_FILES))), None)


def feature_rows(folder: Path, limit: int | None = None) -> Iterator[Row]:
    """A Row for each file, unopened, with its path in `fields["path"]` and its name's index."""
    files: dict[int, Path] = {}
    for path in folder.glob(_FILES):
        number = re.fullmatch(r"data_([0-9]+)", path.stem)
        if number is None:
            raise DataError(f"{path} is not named data_<index>.ckpt.")
        if files.setdefault(int(number[1]), path) != path:
            raise DataError(f"{path} and {files[int(number[1])]} have the same index.")
    for index, path in islice(sorted(files.items()), limit):
        yield Row(index, str(path.relative_to(folder)), {"path": path}, size=_ROW_SIZE)
