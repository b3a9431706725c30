"""Write Hydra's record of a job and of a sweep, which are `.hydra/` and `multirun.yaml`.

Hydra would write them before a run can be refused, and over those of any other Hydra program. So
seqtool writes them itself, each with its checksum in a last line. A file that does not match its
checksum is someone else's, and stays where it is: the record then takes another name.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import xxhash
import yaml

from seqtool.cli.hydra_adapter import SWEEP_RECORD
from seqtool.runs.lock import in_use
from seqtool.runs.outputs import set_aside
from seqtool.runtime.files import atomic_write
from seqtool.runtime.stop import Stopped
from seqtool.runtime.world import World

# hydra.yaml is written last, as it alone shows that a record without checksums is seqtool's.
_JOB_FILES = ("config.yaml", "overrides.yaml", "hydra.yaml")
_CHECKSUM_START = b"# seqtool checksum: "


@contextmanager
def recorded(
    texts: dict[str, str], folder: Path, subfolder: str | None, world: World
) -> Iterator[None]:
    """Write the job's record: at once in an unused folder, else once the job finishes or saves.

    A job that is refused thus leaves the record of the run that is there. `texts` are the record's
    files by their names.
    """
    if subfolder is None:
        yield
        return
    usual_path = folder / subfolder

    def write_if_first() -> None:
        if not _record_folder(usual_path).exists() or is_unused(folder):
            _write_job_record(usual_path, texts)

    def write_at_end() -> None:
        if world.is_main:
            with suppress(OSError):  # A full disk must not hide the result or the stop.
                _write_job_record(usual_path, texts)

    world.on_main(write_if_first)
    try:
        yield
    except Stopped:
        write_at_end()
        raise
    write_at_end()


def is_unused(folder: Path) -> bool:
    """Tell whether the folder holds no run's output, and no running job has locked it."""
    names = {entry.name for entry in folder.iterdir()}
    return names <= {".hydra", ".lock"} and not in_use(folder)


def recorded_arguments(usual_path: Path) -> list[str] | None:
    """Return the arguments of the job whose record is usually here, or None if it left none."""
    try:
        arguments = yaml.safe_load((_record_folder(usual_path) / "overrides.yaml").read_bytes())
        return [str(argument) for argument in arguments]
    except (OSError, yaml.YAMLError, TypeError):
        return None


def has_sweep_record(folder: Path) -> bool:
    """Tell whether an earlier sweep of seqtool's has left its record in `folder`."""
    return _sweep_file(folder).exists()


def write_sweep_record(folder: Path, text: str) -> None:
    _write(_sweep_file(folder), text)


def _write_job_record(usual_path: Path, texts: dict[str, str]) -> None:
    folder = _record_folder(usual_path)
    for name in _JOB_FILES:
        _write(folder / name, texts[name])


def _record_folder(usual_path: Path) -> Path:
    """Return the first folder in which a job's record would replace nobody else's file."""
    for suffix in _suffixes():
        folder = usual_path.with_name(usual_path.name + suffix)
        if os.path.lexists(folder) and not folder.is_dir():
            continue
        is_free = all(_is_free(folder / name) for name in _JOB_FILES)
        if is_free or _predates_checksums(folder / "hydra.yaml"):
            break
    return folder


def _sweep_file(folder: Path) -> Path:
    """Return the first path at which a sweep's record would replace nobody else's file."""
    usual_path = folder / SWEEP_RECORD
    for suffix in _suffixes():
        path = usual_path.with_stem(usual_path.stem + suffix)
        if _is_free(path) or _predates_checksums(path):
            break
    return path


def _suffixes() -> Iterator[str]:
    yield ""
    yield "-seqtool"
    for number in count(2):
        yield f"-seqtool-{number}"


def _write(path: Path, text: str) -> None:
    if not _is_free(path):  # An earlier release wrote it, and the user may have edited it since.
        set_aside(path)
    content = text.encode("utf-8", "backslashreplace")
    with atomic_write(path, "wb") as file:
        file.write(content + _checksum_line(content))


def _checksum_line(content: bytes) -> bytes:
    return _CHECKSUM_START + xxhash.xxh3_64_hexdigest(content).encode() + b"\n"


def _is_free(path: Path) -> bool:
    """Tell whether there is nothing at `path`, or a file that is still as seqtool wrote it."""
    if not path.is_file():
        return not os.path.lexists(path)
    stored = path.read_bytes()
    line_length = len(_checksum_line(b""))
    return stored[-line_length:] == _checksum_line(stored[:-line_length])


def _predates_checksums(path: Path) -> bool:
    """Tell whether this is Hydra's own config from an earlier release, by the sources it lists."""
    if not path.is_file():
        return False
    stored = path.read_bytes()
    return b"- path: seqtool.conf\n" in stored and _CHECKSUM_START not in stored
