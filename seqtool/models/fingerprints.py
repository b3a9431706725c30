"""Hash a model's files. A fingerprint tells whether a stored run had the same weights."""

from __future__ import annotations

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from seqtool.models.hub import GENERATION_CONFIG_FILE, Location

_MODEL_FILES = ("*config.json", "*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "*.py")


def location_fingerprint(location: Location) -> str:
    """Return a repository's commit, or a hash of the weights, configs and code in a folder."""
    if location.commit:
        return location.commit
    folder = Path(location.path)
    files: set[Path] = set()
    for pattern in _MODEL_FILES:
        files.update(folder.glob(pattern))
    files.discard(folder / GENERATION_CONFIG_FILE)
    return hash_files(sorted(files))


def hash_files(files: list[Path]) -> str:
    return _hash_stamped(tuple((file.resolve(), file_stamp(file)) for file in files))


def hash_json(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def file_stamp(file: Path) -> tuple[int, ...]:
    """A stamp changes whenever the file does, so it tells a cache when to read again."""
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=8)
def _hash_stamped(files: tuple[tuple[Path, tuple[int, ...]], ...]) -> str:
    """The result is cached, since the checkpoints of a sweep share one large base."""
    digest = xxhash.xxh3_128()
    for file, _ in files:
        with file.open("rb") as stream:
            while chunk := stream.read(2**22):
                digest.update(chunk)
    return digest.hexdigest()
