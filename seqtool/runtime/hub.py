"""Find a model's files, in a folder or on the Hub, and say plainly why when that fails."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from seqtool.config.model import ModelConfig, ReferenceConfig
from seqtool.errors import ConfigError, RunError, SeqtoolError

Model = TypeVar("Model", bound=ModelConfig)

_ADAPTER_CONFIG = "adapter_config.json"
_MODEL_FILES = ("*config.json", "*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "*.py")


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
    """Refuse what can be neither a model folder nor a Hub id. This imports no torch."""
    if not model.path:
        raise ConfigError(f"No {key} was given. Pass {key}=<preset, Hub id or folder>.")
    for name, value in [
        ("path", model.path),
        ("tokenizer", model.tokenizer),
        ("adapter", model.adapter),
    ]:
        if value is None or Path(value).is_dir():
            continue
        if Path(value).exists():
            raise ConfigError(f"{key}.{name}: {value} is a file. Give the folder that holds it.")
        if value.startswith((".", "/", "~")) or value.count("/") > 1:
            raise ConfigError(f"{key}.{name}: there is no folder {value}.")
    folder = Path(model.path)
    if folder.is_dir() and not any((folder / n).exists() for n in ("config.json", _ADAPTER_CONFIG)):
        hint = f" Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise ConfigError(f"{key}.path: {folder} has no config.json, so it is not a model.{hint}")


def split_adapter(model: ModelConfig) -> ModelConfig:
    """Read a path that is a peft adapter's folder as its base model with that adapter."""
    folder = Path(model.path or "")
    if not (folder / _ADAPTER_CONFIG).is_file() or (folder / "config.json").is_file():
        return model
    if model.adapter:
        raise ConfigError(f"{folder} is an adapter already, so model.adapter cannot be set too.")
    with explained(str(folder)):
        adapter = json.loads((folder / _ADAPTER_CONFIG).read_text(encoding="utf-8"))
        base = adapter["base_model_name_or_path"]
    own_tokenizer = str(folder) if (folder / "tokenizer_config.json").is_file() else None
    return replace(
        model,
        path=base,
        revision=model.revision or adapter.get("revision"),
        adapter=str(folder),
        tokenizer=model.tokenizer or own_tokenizer,
    )


def hub_options(model: ModelConfig) -> dict[str, Any]:
    return {"revision": model.revision, "trust_remote_code": model.trust_remote_code}


def weights_fingerprint(model: ModelConfig) -> str:
    """The Hub's commit, or a hash of a folder's weights; with the adapter's where there is one."""
    model = split_adapter(model)
    fingerprint = _fingerprint(str(model.path), model.revision, "config.json")
    if model.adapter:
        fingerprint += "+" + _fingerprint(model.adapter, None, _ADAPTER_CONFIG)
    return fingerprint


def _fingerprint(path: str, revision: str | None, config_name: str) -> str:
    if not Path(path).is_dir():
        from huggingface_hub import hf_hub_download

        with explained(path):  # the cache names a snapshot's folder after its commit
            return Path(str(hf_hub_download(path, config_name, revision=revision))).parent.name
    digest = xxhash.xxh3_128()
    files = {file for pattern in _MODEL_FILES for file in Path(path).glob(pattern)}
    for file in sorted(files - {Path(path, "generation_config.json")}):
        with file.open("rb") as stream:
            while chunk := stream.read(2**22):
                digest.update(chunk)
    return digest.hexdigest()


@contextmanager
def explained(path: str) -> Iterator[None]:
    """Turn whatever the libraries raise while loading `path` into one helpful message."""
    try:
        yield
    except SeqtoolError:
        raise
    except Exception as error:
        raise _explain(path, error) from error


def _explain(path: str, error: BaseException) -> SeqtoolError:
    kinds: set[str] = set()
    cause: BaseException | None = error
    while cause is not None:
        kinds.update(kind.__name__ for kind in type(cause).__mro__)
        cause = cause.__cause__ or cause.__context__
    detail = " ".join(str(error).split())[:400]
    if "GatedRepoError" in kinds:
        return ConfigError(f"{path} is gated. Accept its terms on the Hub, then `hf auth login`.")
    if "RevisionNotFoundError" in kinds:
        return ConfigError(f"{path} has no such revision. Check model.revision.")
    if kinds & {"RepositoryNotFoundError", "HFValidationError", "HfHubHTTPError"}:
        return ConfigError(
            f"{path} is not a folder here, and the Hub did not serve it as a model. "
            "Check the spelling. For a private model, run `hf auth login`."
        )
    if kinds & {"LocalEntryNotFoundError", "OfflineModeIsEnabled", "TransportError"}:
        return RunError(
            f"{path} is not in the local cache, and the Hub cannot be reached. "
            "Check the network and HF_HUB_OFFLINE, or give a local folder."
        )
    if "trust_remote_code" in str(error):
        return ConfigError(
            f"{path} runs code of its own. If you trust it, add model.trust_remote_code=true."
        )
    if kinds & {"MemoryError", "OutOfMemoryError"}:
        return RunError(f"{path} does not fit in memory. Try precision=bf16 or parallel=fsdp.")
    return ConfigError(f"{path} cannot be loaded: {detail}")
