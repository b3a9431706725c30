"""Find a GGUF file, here or on the Hub, and read what its header says."""

from __future__ import annotations

import re
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from seqtool.config import ModelConfig
from seqtool.errors import ConfigError
from seqtool.models.hub import explained, hub_commit

_ON_HUB = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/[\w.-]+)/(?P<file>.+)")
_PART = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.gguf$")
# They hold settings of RoPE, and are no weights.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]  # an array of strings is its length, but for the tokens
    tensors: tuple[str, ...]
    rope_factors: dict[str, list[float]]  # those of ROPE_TENSORS that the file has

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])


def is_gguf(path: str | None) -> bool:
    return path is not None and path.lower().endswith(".gguf") and not Path(path).is_dir()


def check_gguf(model: ModelConfig, key: str) -> None:
    """Refuse what can be told without torch: the settings, the package and the first bytes."""
    path = str(model.path)
    if find_spec("gguf") is None:
        raise ConfigError(
            f"{path} is a GGUF file, which needs the extra seqtool[gguf]. "
            "In seqtool's folder, run: pip install '.[gguf]'"
        )
    if model.init == "random":
        raise ConfigError(f"{key}.init=random needs a config.json, and {path} is a GGUF file.")
    if Path(path).exists() and model.revision not in (None, "main"):
        raise ConfigError(f"{key}.revision is for a Hub id, and {path} is a file. Remove it.")
    if _PART.search(path):
        raise _split(path)
    with explained(path), gguf_file(model).open("rb") as file:
        start = file.read(24)
    if start.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{path} is only a Git LFS pointer. Run `git lfs pull` to get the file.")
    if not start.startswith(b"GGUF"):
        raise ConfigError(f"{path} is no GGUF file, as it does not start with the letters GGUF.")


def gguf_commit(model: ModelConfig) -> str | None:
    """None for a file that is here. On the Hub, a file's path is owner/name/file.gguf."""
    path = str(model.path)
    if Path(path).exists():
        return None
    named = _ON_HUB.fullmatch(path)
    if named is None or Path(named["owner"]).exists():
        raise ConfigError(
            f"There is no file {path}. For one on the Hub, write owner/name/file.gguf"
        )
    with explained(named["repo"]):
        commit = hub_commit(named["repo"], named["file"], model.revision)
    if commit is None:
        raise ConfigError(f"{named['repo']} has no file {named['file']}.")
    return commit


def gguf_file(model: ModelConfig) -> Path:
    """The file itself, or its copy in the Hub's cache."""
    if (commit := gguf_commit(model)) is None:
        return Path(str(model.path))
    from huggingface_hub import hf_hub_download

    owner, name, file = str(model.path).split("/", 2)
    with explained(f"{owner}/{name}"):
        return Path(str(hf_hub_download(f"{owner}/{name}", file, revision=commit)))


@contextmanager
def gguf_alone(model: ModelConfig) -> Iterator[tuple[str, str]]:
    """A folder and the file's name in it. transformers would also read an adapter beside it."""
    file = gguf_file(model)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.gguf").symlink_to(file.resolve())
        yield folder, "model.gguf"


def file_stamp(file: Path) -> tuple[int, ...]:
    """It changes whenever the file does, so it tells a cache when to read again."""
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_header(model: ModelConfig) -> GgufHeader:
    """A file that is cut short, or is one part of several, is refused."""
    file = gguf_file(model)
    return _header(file, file_stamp(file), str(model.path))


@lru_cache(maxsize=2)
def _header(file: Path, stamp: tuple[int, ...], path: str) -> GgufHeader:
    """Kept for as long as `stamp` holds, since a large vocabulary takes seconds to read."""
    from gguf import GGUFReader
    from transformers.integrations.gguf import read_gguf_metadata

    try:
        reader = GGUFReader(file)
        if (parts := reader.get_field("split.count")) and parts.contents() > 1:
            raise _split(path)
        metadata, names = read_gguf_metadata(str(file), ("tokenizer.ggml.tokens",))
    except (ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            raise ConfigError(
                f"{path} uses a quantisation that the gguf package does not know ({error}). "
                "Try: pip install --upgrade gguf"
            ) from error
        raise ConfigError(
            f"{path} is cut short or damaged. Copy or download it again. "
            f"The reader said: {str(error)[:200]}"
        ) from error
    factors = {
        each.name: each.data.tolist() for each in reader.tensors if each.name in ROPE_TENSORS
    }
    return GgufHeader(metadata, names, factors)


def _split(path: str) -> ConfigError:
    return ConfigError(
        f"{path} is one part of a split GGUF file, which transformers cannot read. Join the parts "
        "with llama.cpp: llama-gguf-split --merge <the first part> whole.gguf"
    )
