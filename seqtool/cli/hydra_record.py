"""Hydra's record of a job and of a sweep: `.hydra/` and `multirun.yaml`.

Hydra would write them before a run can be refused, and over those of any other Hydra program. So
seqtool writes them itself, each with its checksum in a last line. A file that does not match its
checksum is someone else's, and stays where it is: the record then takes another name.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import xxhash
import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from seqtool.cli.folders import is_unused, typed_overrides
from seqtool.cli.hydra_adapter import diverting_save, to_yaml
from seqtool.runs.outputs import set_aside
from seqtool.runtime.files import atomic_write
from seqtool.runtime.stop import Stopped
from seqtool.runtime.world import World

_FILES = ("config.yaml", "hydra.yaml", "overrides.yaml")
_SWEEP_FILE = "multirun.yaml"
_SEAL = b"# seqtool checksum: "


@contextmanager
def recorded(
    folder: Path, subfolder: str | None, composed: DictConfig, world: World
) -> Iterator[None]:
    """Write the job's record: at once in an unused folder, else once the job finishes or saves.

    A job that is refused thus leaves the record of the run that is there.
    """
    if subfolder is None:
        yield
        return

    def begin() -> None:
        if not _record_folder(folder / subfolder).exists() or is_unused(folder):
            _write_record(folder / subfolder, composed)

    def end() -> None:
        if world.is_main:
            with suppress(OSError):  # a full disk must not hide the result or the stop
                _write_record(folder / subfolder, composed)

    world.on_main(begin)
    try:
        yield
    except Stopped:
        end()
        raise
    end()


def recorded_overrides(usual: Path) -> list[str] | None:
    """The overrides of the job whose record is usually at this path. None if it left none."""
    try:
        overrides = yaml.safe_load((_record_folder(usual) / "overrides.yaml").read_bytes())
        return list(map(str, overrides))
    except (OSError, yaml.YAMLError, TypeError):
        return None


def recording_sweep(sweep: Callable[[], list[int]]) -> list[int]:
    """The exit codes of `sweep`. It replaces an earlier sweep's record only if a job succeeds."""
    pending: dict[Path, str] = {}

    def save(config: DictConfig, usual: Path) -> None:
        path = _sweep_file(usual)
        if path.exists():
            pending[usual] = to_yaml(config)
        else:
            _write(path, to_yaml(config))

    with diverting_save(_SWEEP_FILE, save):
        codes = sweep()
    if 0 in codes:
        for usual, text in pending.items():
            _write(_sweep_file(usual), text)
    return codes


def _write_record(usual: Path, composed: DictConfig) -> None:
    record = _record_folder(usual)
    # hydra.yaml goes last, as it alone shows that a record without checksums is seqtool's.
    _write(record / "config.yaml", to_yaml(composed))
    _write(record / "overrides.yaml", yaml.safe_dump(typed_overrides()))
    _write(record / "hydra.yaml", OmegaConf.to_yaml(HydraConfig.instance().cfg))


def _record_folder(usual: Path) -> Path:
    """The first folder in which the record would replace nobody else's file."""
    for suffix in _suffixes():
        record = usual.with_name(usual.name + suffix)
        if os.path.lexists(record) and not record.is_dir():
            continue
        is_free = all(_is_free(record / name) for name in _FILES)
        if is_free or _predates_checksums(record / "hydra.yaml"):
            break
    return record


def _sweep_file(usual: Path) -> Path:
    for suffix in _suffixes():
        path = usual.with_stem(usual.stem + suffix)
        if _is_free(path) or _predates_checksums(path):
            break
    return path


def _suffixes() -> Iterator[str]:
    yield ""
    yield "-seqtool"
    for number in count(2):
        yield f"-seqtool-{number}"


def _write(path: Path, text: str) -> None:
    if not _is_free(path):  # an earlier release wrote it, and the user may have edited it since
        set_aside(path)
    content = text.encode("utf-8", "backslashreplace")
    with atomic_write(path, "wb") as file:
        file.write(content + _seal(content))


def _seal(content: bytes) -> bytes:
    return _SEAL + xxhash.xxh3_64_hexdigest(content).encode() + b"\n"


def _is_free(path: Path) -> bool:
    """Whether there is nothing at `path`, or a file that is still as seqtool wrote it."""
    if not path.is_file():
        return not os.path.lexists(path)
    stored, length = path.read_bytes(), len(_seal(b""))
    return stored[-length:] == _seal(stored[:-length])


def _predates_checksums(path: Path) -> bool:
    """Whether this is Hydra's own config from an earlier release, by the configs that it lists."""
    if not path.is_file():
        return False
    stored = path.read_bytes()
    return b"- path: seqtool.conf\n" in stored and _SEAL not in stored
