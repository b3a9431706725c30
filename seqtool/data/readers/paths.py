"""The files that a `data.path` names, in an order that is the same on every machine."""

from __future__ import annotations

import glob
import json
import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from seqtool.config import DataConfig
from seqtool.data.readers.formats import format_by_name, split_name, stated_format
from seqtool.data.readers.pipes import DataFile
from seqtool.data.readers.resolved import pipe_at
from seqtool.errors import DataError, did_you_mean
from seqtool.runs.outputs import is_cleaned, is_output

HUB = "hf:"

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_REMOTE = re.compile(r"[a-z][a-z0-9+]*://|pipe:", re.IGNORECASE)
# These files often lie beside the data in a folder, and are no part of it.
_COMPANIONS = re.compile(
    r"(readme|license|licence|notice)(\.(md|txt))?|dataset_infos?\.json", re.IGNORECASE
)
_UNREAD_TABLES = (
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"),
    *(".pkl", ".pickle", ".orc", ".avro", ".sav", ".dta", ".rds", ".h5", ".hdf5"),
)


def hub_id(data: DataConfig) -> str:
    """Return what follows `hf:`, also where that is spelled as the Hub's hf://datasets/<id>."""
    return os.path.expanduser((data.path or "").removeprefix(HUB).removeprefix("//datasets/"))


def needs_datasets(data: DataConfig) -> bool:
    """Tell whether the data is read through the `datasets` library."""
    # `datasets` would read a save_to_disk folder's state.json as the data, or refuse it.
    return (data.path or "").startswith(HUB) and not is_saved_data_set(Path(hub_id(data)))


def check_hub_id(data: DataConfig) -> None:
    """Refuse an `hf:` path that cannot be right. This does not ask the Hub."""
    name = hub_id(data)
    if os.path.isfile(name):
        raise DataError(f"{name} is a file. Name it without '{HUB}'.")
    if not os.path.isdir(name) and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise DataError(f"{data.path} is neither a folder nor a Hub id, such as hf:owner/name.")


def data_files(data: DataConfig) -> Sequence[DataFile]:
    """Return the files and pipes that hold the data, in the order in which they are read."""
    if data.text is not None and not data.path:
        return []
    spec = data.path or ""
    if spec.startswith(HUB):
        spec = hub_id(data)
    pipe = pipe_at(spec, data)
    if pipe:
        return [pipe]
    if os.path.lexists(spec):  # A real name wins over whatever pattern it looks like.
        return _files_at(Path(spec), data)
    files: list[DataFile] = []
    for part in spec.split("::"):
        for pattern in _expand_braces(part):
            files += _files_matching(pattern, data)
    return files


def _expand_braces(pattern: str) -> Iterator[str]:
    """Expand `a-{08..10}` and `{a,b}` as a shell and WebDataset do, except in a real name."""
    braces = _BRACES.search(pattern)
    if not braces or os.path.lexists(pattern):
        yield pattern
        return
    first, last, listed = braces.groups()
    choices = listed.split(",") if listed else _numbers(first, last)
    for choice in choices:
        yield from _expand_braces(pattern[: braces.start()] + choice + pattern[braces.end() :])


def _numbers(first: str, last: str) -> Iterator[str]:
    """Count from `first` to `last`, up or down, with leading zeros if either has one."""
    width = 0
    if any(len(end) > 1 and end.startswith("0") for end in (first, last)):
        width = max(len(first), len(last))
    step = 1 if int(first) <= int(last) else -1
    for number in range(int(first), int(last) + step, step):
        yield str(number).zfill(width)


def _files_matching(pattern: str, data: DataConfig) -> Sequence[DataFile]:
    if not pattern:
        raise DataError(f"data.path '{data.path}' has an empty entry.")
    if _REMOTE.match(pattern):
        raise DataError(
            f"{pattern} is not a local path. Download the data first, or name a Hub data set "
            "as hf:<id>."
        )
    pattern = os.path.expanduser(pattern)
    pipe = pipe_at(pattern, data)
    if pipe:
        return [pipe]
    if os.path.lexists(pattern):
        return _files_at(Path(pattern), data)
    if not glob.has_magic(pattern):
        raise _missing(Path(pattern))
    files = []
    for match in _glob_matches(pattern):
        files += _files_at(match, data)
    return list(dict.fromkeys(files))


def _glob_matches(pattern: str) -> list[Path]:
    """Return what a glob matches, without seqtool's outputs and the data's companions."""
    matches = sorted(map(Path, glob.glob(pattern, recursive=True)), key=_natural_order)
    if "**" in pattern:  # It matches both a folder and the files in it.
        matches = [match for match in matches if not match.is_dir()] or matches
    matches = [match for match in matches if not _lies_in_output(match)]
    asks_for_clean_files = os.path.basename(pattern).startswith("clean")
    if not asks_for_clean_files:
        matches = [match for match in matches if not is_cleaned(match)]
    if not matches:
        raise DataError(f"No file matches {pattern}.")
    return [match for match in matches if not _COMPANIONS.fullmatch(match.name)] or matches


def _lies_in_output(path: Path) -> bool:
    return any(is_output(place) or _is_wandb_folder(place) for place in (path, *path.parents[:4]))


def _missing(path: Path) -> DataError:
    hint = ""
    try:
        hint = did_you_mean(path.name, os.listdir(path.parent))
    except (OSError, ValueError):
        if re.fullmatch(r"[\w-]+/[\w.-]+", str(path)) and not format_by_name(path):
            hint = f" A Hub data set is named as hf:{path}."
    return DataError(f"{path} does not exist.{hint}")


def _files_at(path: Path, data: DataConfig) -> list[Path]:
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode) and is_saved_data_set(path):
            return _saved_files(path, data)
        if stat.S_ISDIR(mode):
            return _files_in_folder(path, data)
    except OSError as error:
        raise DataError(f"{error.filename or path} cannot be read: {error.strerror}.") from error
    # The mode tells a pipe without opening it, which would block or use it up.
    if not stat.S_ISREG(mode):
        raise DataError(
            f"{path} is a pipe or a device. Data is read from files, and from a pipe only where "
            "the path names it, without a folder or a glob."
        )
    return [path]


def _files_in_folder(folder: Path, data: DataConfig) -> list[Path]:
    if data.split:
        raise DataError(
            f"data.split={data.split} cannot choose among the files of {folder}. "
            f"Name them with a glob, or let the datasets library choose: hf:{folder}."
        )
    everything = sorted(_walk(folder, frozenset()), key=_natural_order)
    stated = stated_format(data)
    if stated:
        chosen = [file for file in everything if format_by_name(file) == stated] or everything
    else:
        chosen = _files_of_known_formats(folder, everything)
    if not chosen:
        hint = " If its files have other extensions, set data.format." if everything else ""
        raise DataError(f"{folder} holds no data files.{hint}")
    files = []
    for file in chosen:
        files += _files_at(file, data)
    return files


def _files_of_known_formats(folder: Path, everything: list[Path]) -> list[Path]:
    """Choose a folder's data by the files' names. A mix that leaves it in doubt is refused."""
    files = [file for file in everything if format_by_name(file)]
    _refuse_unread_tables(folder, everything, files)
    files = [file for file in files if split_name(file)[1] != ".md"] or files
    if any(format_by_name(file) == "shards" for file in files):
        # open_lm lists its shards in this file.
        files = [file for file in files if file.name != "manifest.jsonl"]
    first_of_format: dict[str | None, Path] = {}
    for file in files:
        first_of_format.setdefault(format_by_name(file), file)
    if len(first_of_format) > 1 and first_of_format.keys() & {"text", "shards"}:
        examples = ", ".join(sorted(file.name for file in first_of_format.values()))
        raise DataError(
            f"{folder} mixes kinds of files ({examples}). Say which are the data, "
            f"with data.format or a glob such as '{folder / '*'}{files[0].suffix}'."
        )
    return files


def _refuse_unread_tables(folder: Path, everything: list[Path], readable: list[Path]) -> None:
    """Refuse a spreadsheet or the like, which may hold more of the data than the other files."""
    for file in everything:
        if split_name(file)[1] not in _UNREAD_TABLES or file.name.startswith("~$"):
            continue
        others = ""
        if readable:
            stem, _ = split_name(readable[0])
            pattern = "*" + readable[0].name.removeprefix(stem)
            if any(other.parent != folder for other in readable):
                pattern = f"**/{pattern}"
            others = f" If not, name the others with a glob such as '{folder / pattern}'."
        raise DataError(
            f"{file} looks like data, in a format that seqtool does not read. "
            f"If it is part of the data, save it as CSV, JSONL or Parquet, and move it.{others}"
        )


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Yield the files under `folder` that may be data. `above` are the folders on the way here."""
    real = folder.resolve()
    if real in above:  # A link leads back up the tree.
        return
    for entry in folder.iterdir():
        if (
            entry.name.startswith((".", "__"))
            or _COMPANIONS.fullmatch(entry.name)
            or is_output(entry)
            or is_cleaned(entry)
            or _is_wandb_folder(entry)
        ):
            continue
        if not entry.is_dir():
            yield entry
        elif is_saved_data_set(entry):
            raise DataError(f"{folder} holds the saved data set {entry.name}. Name it: {entry}")
        else:
            yield from _walk(entry, above | {real})


def _is_wandb_folder(path: Path) -> bool:
    """Tell whether wandb keeps its runs here. Their JSON and text files would pass for data."""
    return path.name == "wandb" and any(path.glob("*run-*/run-*.wandb"))


def is_saved_data_set(folder: Path) -> bool:
    """Tell whether `datasets` wrote this folder with `save_to_disk`."""
    if os.path.isfile(folder / "dataset_dict.json"):
        return True
    return os.path.isfile(folder / "state.json") and os.path.isfile(folder / "dataset_info.json")


def _saved_files(folder: Path, data: DataConfig) -> list[Path]:
    """Return the files that a saved data set lists. Its folder may also hold `map`'s caches."""
    index = folder / "dataset_dict.json"
    try:
        if index.is_file():
            splits = list(json.loads(index.read_bytes())["splits"])
            folder /= choose_split(splits, data.split, str(folder))
        index = folder / "state.json"
        entries = json.loads(index.read_bytes())["_data_files"]
        files = [folder / entry["filename"] for entry in entries]
    except DataError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{index} is not as save_to_disk writes it: {error!r}.") from error
    if not files:
        raise DataError(f"{folder} holds no records.")
    return files


def choose_split(splits: list[str], wanted: str | None, source: str) -> str:
    """Return the split that `data.split` names, or else the only one."""
    if wanted is None and len(splits) == 1:
        return splits[0]
    if wanted is None:
        raise DataError(f"{source} has the splits {', '.join(splits)}. Choose one with data.split.")
    if wanted not in splits:
        hint = did_you_mean(wanted, splits)
        raise DataError(f"{source} has no split '{wanted}', only {', '.join(splits)}.{hint}")
    return wanted


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    """Return a sort key that puts part-2 before part-10."""
    pieces: list[str | int] = []
    for position, piece in enumerate(re.split(r"([0-9]+)", path.as_posix())):
        is_number = position % 2 == 1  # `split` puts what it matched between the other pieces.
        pieces.append(int(piece) if is_number else piece)
    return pieces, path.as_posix()
