"""Find a model's files, in a folder or on the Hub, and identify them."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from seqtool.config import ModelConfig, ReferenceConfig
from seqtool.errors import ConfigError, SeqtoolError
from seqtool.runtime.hub_access import cache_only_if_unserved, explain, hub_commit

Model = TypeVar("Model", bound=ModelConfig)

_CONFIG = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_MODEL_FILES = ("*config.json", "*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "*.py")
_BASE_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def expand_home(model: Model) -> Model:
    """A shell leaves the ~ of `model.adapter=~/lora` as it is."""
    paths = {key: getattr(model, key) for key in ("path", "tokenizer", "adapter", "chat_template")}
    expanded: dict[str, Any] = {key: os.path.expanduser(at) for key, at in paths.items() if at}
    return replace(model, **expanded)


def check_reference_named(reference: ReferenceConfig) -> None:
    """Refuse settings for a reference that would never be loaded."""
    given = [key for key, value in asdict(reference).items() if value]
    if given and not reference.path:
        raise ConfigError(
            f"reference.{given[0]} is set, but there is no reference. "
            "Add reference=<preset, Hub id or folder>, which may be the model itself."
        )


def check_model(model: ModelConfig, key: str = "model") -> None:
    """Refuse a model that is in no folder, nor on the Hub or in its cache. Imports no torch."""
    if not model.path:
        raise ConfigError(f"No {key} was given. Pass {key}=<preset, Hub id or folder>.")
    for name, value in asdict(model).items():
        if value == "":  # most likely a shell variable that is not set
            raise ConfigError(f"{key}.{name} is empty. Give it a value, or leave it out.")
    _check_place(f"{key}.path", model.path)
    whole = split_adapter(model)
    path = str(whole.path)
    if path != model.path:
        _check_place(f"the base model in {Path(model.path, _ADAPTER_CONFIG)}", path)
    for name, place in [("tokenizer", whole.tokenizer), ("adapter", whole.adapter)]:
        if place is not None:
            _check_place(f"{key}.{name}", place)
    if Path(path).is_dir() and model.revision not in (None, "main"):
        raise ConfigError(f"{key}.revision is for a Hub id, and {path} is a folder. Remove it.")
    if not _holds(path, _CONFIG, whole.revision):
        hint = f" Did you mean {Path(path, 'model')}?" if Path(path, "model").is_dir() else ""
        if _holds(path, _ADAPTER_CONFIG, whole.revision):
            hint = f" It is a peft adapter: write {key}=<its base> {key}.adapter={path}"
        raise ConfigError(f"{key}.path: {path} has no {_CONFIG}, so it is not a model.{hint}")
    if whole.adapter and not _holds(whole.adapter, _ADAPTER_CONFIG):
        raise ConfigError(
            f"{key}.adapter: {whole.adapter} has no {_ADAPTER_CONFIG}, so it is not a peft adapter."
        )
    adapter = whole.adapter
    if adapter and Path(adapter).is_dir() and not _has_any(Path(adapter), _ADAPTER_WEIGHTS):
        raise ConfigError(
            f"The adapter {adapter} has no weights: {_ADAPTER_WEIGHTS[0]} is missing."
        )
    if whole.tokenizer:  # old tokenizers lack this file: what counts is that the Hub answers
        _holds(whole.tokenizer, _TOKENIZER_CONFIG)


def _check_place(label: str, place: str) -> None:
    """Refuse what can be neither a folder nor a Hub id."""
    if Path(place).is_dir():
        return
    if Path(place).exists():
        raise ConfigError(f"{label}: {place} is a file. Give the folder that holds it.")
    if "://" in place:
        raise ConfigError(f"{label}: {place} is a URL. Give a folder, or a Hub id: owner/name.")
    if place.startswith((".", "/", "~")) or place.count("/") > 1:
        raise ConfigError(f"{label}: there is no folder {place}.")


def _holds(place: str, file: str, revision: str | None = None) -> bool:
    return Path(place, file).is_file() or _commit(place, file, revision) is not None


def _has_any(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def has_tokenizer_config(place: str) -> bool:
    """False also where the Hub cannot be asked and the cache has none."""
    with suppress(SeqtoolError):
        return _holds(place, _TOKENIZER_CONFIG)
    return False


def _commit(place: str, file: str, revision: str | None) -> str | None:
    """None for a folder, and for a repository without `file`."""
    if Path(place).is_dir():
        return None
    with explained(place):
        return hub_commit(place, file, revision)


def split_adapter(model: ModelConfig) -> ModelConfig:
    """Read a path that is a peft adapter's folder as its base model with that adapter."""
    folder = Path(model.path or "")
    if not (folder / _ADAPTER_CONFIG).is_file():
        return model
    # Some trainers put the base's config beside an adapter, so it takes weights to make a base.
    if (folder / _CONFIG).is_file() and _has_any(folder, _BASE_WEIGHTS):
        return replace(model, adapter=model.adapter or model.path)
    if model.adapter:
        raise ConfigError(f"{folder} is an adapter already, so model.adapter cannot be set too.")
    with explained(str(folder)):
        adapter = json.loads((folder / _ADAPTER_CONFIG).read_text(encoding="utf-8"))
        base = adapter.get("base_model_name_or_path")
    if not base:
        raise ConfigError(
            f"The adapter {folder} names no base model. Write model=<base> model.adapter={folder}"
        )
    own_tokenizer = str(folder) if (folder / _TOKENIZER_CONFIG).is_file() else None
    return replace(
        model,
        path=base,
        revision=model.revision or adapter.get("revision"),
        adapter=str(folder),
        tokenizer=model.tokenizer or own_tokenizer,
    )


@contextmanager
def without_adapter(path: str) -> Iterator[str]:
    """Where to load a base from. transformers would add an adapter beside it, unchecked."""
    if not Path(path, _ADAPTER_CONFIG).is_file():
        yield path
        return
    with tempfile.TemporaryDirectory() as links:
        for file in Path(path).resolve().iterdir():
            if file.name != _ADAPTER_CONFIG:
                Path(links, file.name).symlink_to(file)
        yield links


def unread_shards(path: str) -> list[str]:
    """transformers prefers a single file, even one that an earlier save left among new shards."""
    if not Path(path, "model.safetensors").is_file():
        return []
    return sorted(file.name for file in Path(path).glob("model-*-of-*.safetensors"))


def hub_options(model: ModelConfig) -> dict[str, Any]:
    """For `from_pretrained`. A commit spares it requests, and is what provenance records."""
    commit = _commit(str(model.path), _CONFIG, model.revision)
    return {"revision": commit, "trust_remote_code": model.trust_remote_code}


def hub_commits(model: ModelConfig) -> tuple[str | None, str | None]:
    """Those of the model and of its adapter that this process loads. None for a folder."""
    model = split_adapter(model)
    adapter = _commit(model.adapter, _ADAPTER_CONFIG, None) if model.adapter else None
    return _commit(str(model.path), _CONFIG, model.revision), adapter


def weights_fingerprint(model: ModelConfig) -> str:
    """The Hub's commit, or a hash of a folder's weights; with the adapter's where there is one."""
    model = split_adapter(model)
    fingerprint = _fingerprint(str(model.path), model.revision, _CONFIG)
    if model.adapter not in (None, model.path):  # one folder's hash covers both
        fingerprint += "+" + _fingerprint(str(model.adapter), None, _ADAPTER_CONFIG)
    return fingerprint


def _fingerprint(path: str, revision: str | None, config_name: str) -> str:
    if commit := _commit(path, config_name, revision):
        return commit
    digest = xxhash.xxh3_128()
    files = {file for pattern in _MODEL_FILES for file in Path(path).glob(pattern)}
    for file in sorted(files - {Path(path, "generation_config.json")}):
        with file.open("rb") as stream:
            while chunk := stream.read(2**22):
                digest.update(chunk)
    return digest.hexdigest()


@contextmanager
def explained(path: str, less_memory: str = "parallel=fsdp") -> Iterator[None]:
    """Wrap each load of `path`: it waits on no dead network, and fails with one helpful message.

    `less_memory` is what to advise if the weights do not fit.
    """
    try:
        with cache_only_if_unserved(path):
            yield
    except SeqtoolError:
        raise
    except Exception as error:
        raise explain(path, error, less_memory) from error
