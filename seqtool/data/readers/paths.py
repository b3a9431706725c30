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
from seqtool.data.readers.pipes import DataFile, pipe_at
from seqtool.errors import DataError, did_you_mean
from seqtool.runs.outputs import is_cleaned, is_output

HUB = "hf:"

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_REMOTE = re.compile(r"[a-z][a-z0-9+]*://|pipe:", re.IGNORECASE)
# What lies beside data in a folder, and is none.
_COMPANIONS = re.compile(
    r"(readme|license|licence|notice)(\.(md|txt))?|dataset_infos?\.json", re.IGNORECASE
)
_UNREAD_TABLES = (
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"),
    *(".pkl", ".pickle", ".orc", ".avro", ".sav", ".dta", ".rds", ".h5", ".hdf5"),
)


def hub_id(data: DataConfig) -> str:
    """What follows `hf:`, also where it is spelled as the Hub's own hf://datasets/<id>."""
    return os.path.expanduser((data.path or "").removeprefix(HUB).removeprefix("//datasets/"))


def needs_datasets(data: DataConfig) -> bool:
    # `datasets` would read a save_to_disk folder's state.json as the data, or refuse it.
    return (data.path or "").startswith(HUB) and not is_saved_data_set(Path(hub_id(data)))


def check_hub_id(data: DataConfig) -> None:
    """All that can be known without the network."""
    name = hub_id(data)
    if os.path.isfile(name):
        raise DataError(f"{name} is a file. Name it without '{HUB}'.")
    if not os.path.isdir(name) and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise DataError(f"{data.path} is neither a folder nor a Hub id, such as hf:owner/name.")


def data_files(data: DataConfig) -> Sequence[DataFile]:
    if data.text is not None and not data.path:
        return []
    spec = hub_id(data) if (data.path or "").startswith(HUB) else data.path or ""
    if pipe := pipe_at(spec):
        return [pipe]
    if os.path.lexists(spec):  # a real name wins over whatever pattern it looks like
        return _files_at(Path(spec), data)
    return [
        file
        for part in spec.split("::")
        for pattern in _expand_braces(part)
        for file in _files_matching(pattern, data)
    ]


def _expand_braces(pattern: str) -> Iterator[str]:
    """`a-{08..10}` and `{a,b}`, as a shell and WebDataset expand them."""
    found = _BRACES.search(pattern)
    if not found or os.path.lexists(pattern):
        yield pattern
        return
    first, last, listed = found.groups()
    if listed:
        choices = iter(listed.split(","))
    else:
        padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
        width = max(len(first), len(last)) if padded else 0
        step = 1 if int(first) <= int(last) else -1
        choices = (str(n).zfill(width) for n in range(int(first), int(last) + step, step))
    for choice in choices:
        yield from _expand_braces(pattern[: found.start()] + choice + pattern[found.end() :])


def _files_matching(pattern: str, data: DataConfig) -> Sequence[DataFile]:
    if not pattern:
        raise DataError(f"data.path '{data.path}' has an empty entry.")
    if _REMOTE.match(pattern):
        raise DataError(
            f"{pattern} is not a local path. Download the data first, or name a Hub data set "
            "as hf:<id>."
        )
    pattern = os.path.expanduser(pattern)
    if pipe := pipe_at(pattern):
        return [pipe]
    if os.path.lexists(pattern):
        return _files_at(Path(pattern), data)
    if not glob.has_magic(pattern):
        raise _missing(Path(pattern))
    matches = sorted(map(Path, glob.glob(pattern, recursive=True)), key=_natural_order)
    if "**" in pattern:  # it matches both a folder and the files in it
        matches = [match for match in matches if not match.is_dir()] or matches
    matches = [match for match in matches if not _lies_in_output(match)]
    if not os.path.basename(pattern).startswith("clean"):  # else they are what is asked for
        matches = [match for match in matches if not is_cleaned(match)]
    if not matches:
        raise DataError(f"No file matches {pattern}.")
    matches = [match for match in matches if not _COMPANIONS.fullmatch(match.name)] or matches
    return list(dict.fromkeys(file for match in matches for file in _files_at(match, data)))


def _lies_in_output(path: Path) -> bool:
    return any(is_output(place) or _is_wandb_folder(place) for place in (path, *path.parents[:4]))


def _missing(path: Path) -> DataError:
    try:
        hint = did_you_mean(path.name, os.listdir(path.parent))
    except (OSError, ValueError):
        looks_like_id = re.fullmatch(r"[\w-]+/[\w.-]+", str(path)) and not format_by_name(path)
        hint = f" A Hub data set is named as hf:{path}." if looks_like_id else ""
    return DataError(f"{path} does not exist.{hint}")


def _files_at(path: Path, data: DataConfig) -> list[Path]:
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            return _saved_files(path, data) if is_saved_data_set(path) else _in_folder(path, data)
    except OSError as error:
        raise DataError(f"{error.filename or path} cannot be read: {error.strerror}.") from error
    if not stat.S_ISREG(mode):  # found without opening it, which would block or use it up
        raise DataError(
            f"{path} is a pipe or a device. Data is read from files, and from a pipe only where "
            "the path names it, without a folder or a glob."
        )
    return [path]


def _in_folder(folder: Path, data: DataConfig) -> list[Path]:
    if data.split:
        raise DataError(
            f"data.split={data.split} cannot choose among the files of {folder}. "
            f"Name them with a glob, or let the datasets library choose: hf:{folder}."
        )
    everything = sorted(_walk(folder, frozenset()), key=_natural_order)
    if stated := stated_format(data):
        files = [file for file in everything if format_by_name(file) == stated] or everything
    else:
        files = [file for file in everything if format_by_name(file)]
        _refuse_unread_tables(folder, everything, files)
        files = [file for file in files if split_name(file)[1] != ".md"] or files
        if any(format_by_name(file) == "shards" for file in files):  # open_lm lists them in one
            files = [file for file in files if file.name != "manifest.jsonl"]
        kinds = {format_by_name(file): file for file in reversed(files)}
        if len(kinds) > 1 and kinds.keys() & {"text", "shards"}:
            examples = ", ".join(sorted(file.name for file in kinds.values()))
            raise DataError(
                f"{folder} mixes kinds of files ({examples}). Say which are the data, "
                f"with data.format or a glob such as '{folder / '*'}{files[0].suffix}'."
            )
    if not files:
        hint = " If its files have other extensions, set data.format." if everything else ""
        raise DataError(f"{folder} holds no data files.{hint}")
    return [file for each in files for file in _files_at(each, data)]


def _refuse_unread_tables(folder: Path, everything: list[Path], readable: list[Path]) -> None:
    """Such a file may hold more of the data, or be the source of a readable one beside it."""
    for file in everything:
        if split_name(file)[1] not in _UNREAD_TABLES or file.name.startswith("~$"):
            continue
        others = ""
        if readable:
            stem, _ = split_name(readable[0])
            pattern = "*" + readable[0].name.removeprefix(stem)
            if any(each.parent != folder for each in readable):
                pattern = f"**/{pattern}"
            others = f" If not, name the others with a glob such as '{folder / pattern}'."
        raise DataError(
            f"{file} looks like data, in a format that seqtool does not read. "
            f"If it is part of the data, save it as CSV, JSONL or Parquet, and move it.{others}"
        )


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back up the tree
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
    """Its runs keep JSON and text files."""
    return path.name == "wandb" and any(path.glob("*run-*/run-*.wandb"))


def is_saved_data_set(folder: Path) -> bool:
    """Whether `datasets` wrote this folder with `save_to_disk`."""
    return os.path.isfile(folder / "dataset_dict.json") or all(
        os.path.isfile(folder / name) for name in ("state.json", "dataset_info.json")
    )


def _saved_files(folder: Path, data: DataConfig) -> list[Path]:
    # Its own list, since the folder may also hold the cache files of later `map` calls.
    index = folder / "dataset_dict.json"
    try:
        if index.is_file():
            splits = list(json.loads(index.read_bytes())["splits"])
            folder /= choose_split(splits, data.split, str(folder))
        index = folder / "state.json"
        files = [
            folder / entry["filename"] for entry in json.loads(index.read_bytes())["_data_files"]
        ]
    except DataError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{index} is not as save_to_disk writes it: {error!r}.") from error
    if not files:
        raise DataError(f"{folder} holds no records.")
    return files


def choose_split(splits: list[str], wanted: str | None, source: str) -> str:
    if wanted is None and len(splits) == 1:
        return splits[0]
    if wanted is None:
        raise DataError(f"{source} has the splits {', '.join(splits)}. Choose one with data.split.")
    if wanted not in splits:
        hint = did_you_mean(wanted, splits)
        raise DataError(f"{source} has no split '{wanted}', only {', '.join(splits)}.{hint}")
    return wanted


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    """Puts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", path.as_posix())
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], path.as_posix()
