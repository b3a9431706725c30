"""Find a model's files, in a folder or on the Hub, and identify them."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from seqtool.config import ModelConfig, ReferenceConfig
from seqtool.errors import ConfigError, SeqtoolError
from seqtool.models.checkpoint import commit_in, locate_base
from seqtool.models.checkpoint_folder import METADATA, Checkpoint, is_checkpoint, read_checkpoint
from seqtool.models.gguf_file import check_gguf, file_stamp, gguf_commit, gguf_file, is_gguf
from seqtool.models.hub import explained, hub_commit
from seqtool.models.model_record import record_file, run_record
from seqtool.models.model_record import recorded_base as _described_base
from seqtool.runtime.files import file_checksum

Model = TypeVar("Model", bound=ModelConfig)

_CONFIG = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_MODEL_FILES = ("*config.json", "*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "*.py")
_BASE_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_NO_ADAPTER = "none"
# How trainers name the folders of their earlier states, which they leave beside the final model.
_TRAINERS_CHECKPOINT = re.compile(
    r"(checkpoint|ckpt|(^|[-_])(steps?|epoch|iter|iteration))[-_=]?\d|^\d+$|^\.|^last-checkpoint$",
    re.IGNORECASE,
)
# A Hub repository's folders are not listed, but this one is asked for: verl uploads its adapter so.
_HUB_SUBFOLDER = "lora_adapter"


def expand_home(model: Model) -> Model:
    """A shell leaves the ~ of `model.adapter=~/lora` as it is."""
    paths = {key: getattr(model, key) for key in ("path", "tokenizer", "adapter", "chat_template")}
    expanded: dict[str, Any] = {key: os.path.expanduser(at) for key, at in paths.items() if at}
    return replace(model, **expanded)


def named_adapter(model: ModelConfig) -> str | None:
    """The place that `model.adapter` names. None also for the word `none`."""
    return None if model.adapter == _NO_ADAPTER else model.adapter


def check_reference_named(reference: ReferenceConfig) -> None:
    """Refuse settings for a reference that would never be loaded."""
    given = [key for key, value in asdict(reference).items() if value]
    if given and not reference.path:
        raise ConfigError(
            f"reference.{given[0]} is set, but there is no reference. "
            "Add reference=<preset, Hub id or folder>, which may be the model itself."
        )


def check_model(model: ModelConfig, key: str = "model", weights: bool = True) -> None:
    """Refuse a model that is in no folder, nor on the Hub or in its cache. Imports no torch.

    With `weights`, also refuse one whose files leave open which weights are meant.
    """
    if not model.path:
        raise ConfigError(f"No {key} was given. Pass {key}=<preset, Hub id or folder>.")
    for name, value in asdict(model).items():
        if value == "":  # most likely a shell variable that is not set
            raise ConfigError(f"{key}.{name} is empty. Give it a value, or leave it out.")
    is_config = model.init == "random" and model.path.endswith(".json")
    if is_gguf(model.path):
        check_gguf(model, key)
    elif not (is_config and Path(model.path).is_file()):
        _check_place(f"{key}.path", model.path)
    whole = split_adapter(model)
    path = str(whole.path)
    _check_start(whole, key)
    if path != model.path and is_gguf(path):
        check_gguf(whole, key)
    elif path != model.path:
        _check_place(f"the base model in {Path(model.path, _ADAPTER_CONFIG)}", path)
    for name, place in [("tokenizer", whole.tokenizer), ("adapter", whole.adapter)]:
        if place is not None:
            _check_place(f"{key}.{name}", place)
    if Path(path).exists() and model.revision not in (None, "main"):
        raise ConfigError(f"{key}.revision is for a Hub id, and {path} is a folder. Remove it.")
    files = described_by(whole)
    is_file = Path(path).is_file() or is_gguf(path)
    if not is_file and not _holds(str(files.path), _CONFIG, files.revision):
        steps = [*Path(path).glob("checkpoints/step-*[0-9]"), *Path(path).glob("step-*[0-9]")]
        inside = [Path(path, "model"), *sorted(steps, reverse=True)]
        inside = [*filter(Path.is_dir, inside), *sorted(Path(path).glob("*.gguf"))]
        hint = f" Did you mean {inside[0]}?" if inside else ""
        if not inside and "gguf" in path.lower():
            hint = f" For a GGUF file in it, write {key}={path}/<file>.gguf"
        if _holds(path, _ADAPTER_CONFIG, whole.revision):
            hint = f" It is a peft adapter: write {key}=<its base> {key}.adapter={path}"
        raise ConfigError(f"{key}.path: {path} has no {_CONFIG}, so it is not a model.{hint}")
    adapter = None if is_checkpoint(whole.adapter) else whole.adapter
    if adapter and not _holds(adapter, _ADAPTER_CONFIG):
        raise ConfigError(
            f"{key}.adapter: {adapter} has no {_ADAPTER_CONFIG}, so it is not a peft adapter."
        )
    if adapter and Path(adapter).is_dir() and not _has_any(Path(adapter), _ADAPTER_WEIGHTS):
        raise ConfigError(
            f"The adapter {adapter} has no weights: {_ADAPTER_WEIGHTS[0]} is missing."
        )
    if whole.tokenizer:  # old tokenizers lack this file: what counts is that the Hub answers
        _holds(whole.tokenizer, _TOKENIZER_CONFIG)
    if not weights or is_file or model.init == "random":
        return
    _check_one_set_of_weights(path)
    if model.adapter is None and whole.adapter is None and not is_checkpoint(path):
        _check_no_adapter_beside(whole, key)


def _check_one_set_of_weights(path: str) -> None:
    """transformers prefers a single file, even one that an earlier save left among new shards."""
    folder = Path(path)
    for single, shards in [
        ("model.safetensors", "model-*-of-*.safetensors"),
        ("pytorch_model.bin", "pytorch_model-*-of-*.bin"),
    ]:
        index = f"{single}.index.json"
        if (folder / single).is_file() and (folder / index).is_file() and any(folder.glob(shards)):
            raise ConfigError(
                f"{path} holds two sets of weights, {single} and the shards {shards}, and nothing "
                f"says which is the model. To use the shards, move {single} out of the folder. "
                f"To use that file, move {index} out."
            )


def _check_no_adapter_beside(model: ModelConfig, key: str) -> None:
    """Some trainers merge an adapter into the weights that they save beside it, and some don't."""
    path = str(model.path)
    adapters = []
    if has_adapter_config(path, model.revision):
        adapters.append(path)
    adapters += map(str, _adapters_below(Path(path)))
    is_on_hub = not Path(path).is_dir()
    if is_on_hub and not adapters and has_adapter_config(path, model.revision, _HUB_SUBFOLDER):
        adapters.append(f"{path}/{_HUB_SUBFOLDER}")
    if not adapters:
        return
    where = "beside them" if adapters == [path] else f"in {', '.join(adapters)}"
    lines = [
        f"{path} holds a model's weights, and an adapter {where}. "
        "Its files do not say whether the adapter is already merged into the weights.",
        f"  For the weights alone, add {key}.adapter={_NO_ADAPTER}",
    ]
    if is_on_hub and adapters != [path]:
        lines.append(
            f"  To apply the adapter to them, run `hf download {path} --local-dir <folder>`, "
            f"and add {key}.adapter=<folder>/{_HUB_SUBFOLDER}"
        )
    else:
        lines.append(f"  To apply the adapter to them, add {key}.adapter={adapters[0]}")
    if is_on_hub and adapters == [path]:
        lines.append(f"  If it has no weights, write {key}=<its base> {key}.adapter={path}")
    raise ConfigError("\n".join(lines))


def _adapters_below(model: Path) -> Iterator[Path]:
    """The subfolders with an adapter that may belong to the model's weights.

    They are up to two levels down, since peft gives a named adapter a subfolder of its own.
    """
    for pattern in (f"*/{_ADAPTER_CONFIG}", f"*/*/{_ADAPTER_CONFIG}"):
        for file in sorted(model.glob(pattern)):
            folder = file.parent
            if any(map(_TRAINERS_CHECKPOINT.search, folder.relative_to(model).parts)):
                continue
            # An adapter that seqtool wrote into its base's folder was not merged into that.
            if record_file(folder) or run_record(folder):
                continue
            if _has_any(folder, _ADAPTER_WEIGHTS) and not _has_any(folder, _BASE_WEIGHTS):
                yield folder


def _check_start(model: ModelConfig, key: str) -> None:
    """Refuse settings that contradict `model.init`, and a checkpoint whose small files are bad."""
    if model.config and model.init != "random":
        raise ConfigError(
            f"{key}.config changes the design of a model that has no weights yet. "
            f"Add {key}.init=random, or leave it out."
        )
    if model.init == "random" and model.adapter:
        raise ConfigError(
            f"{key}.init=random does not go with the adapter {model.adapter}, which fits only the "
            "weights that it learnt on. Name the base model alone."
        )
    for checkpoint in filter(None, map(read_checkpoint, (model.path, model.adapter))):
        checkpoint.verify_files()


def _check_place(label: str, place: str) -> None:
    """Refuse what can be neither a folder nor a Hub id."""
    if Path(place).is_dir():
        return
    if is_gguf(place):
        raise ConfigError(f"{label}: {place} is a GGUF file, which can only be a whole model.")
    if Path(place).exists():
        fresh = f" To start from a config alone, add {label.partition('.')[0]}.init=random."
        hint = fresh if place.endswith(".json") and label.endswith(".path") else ""
        raise ConfigError(f"{label}: {place} is a file. Give the folder that holds it.{hint}")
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


def has_adapter_config(place: str, revision: str | None = None, subfolder: str = "") -> bool:
    """False also where the Hub cannot be asked and the cache has none."""
    file = Path(subfolder, _ADAPTER_CONFIG).as_posix()
    with suppress(SeqtoolError):
        return not is_gguf(place) and _holds(place, file, revision)
    return False


def _commit(place: str, file: str, revision: str | None) -> str | None:
    """None for a folder or a file, and for a repository without `file`."""
    if Path(place).exists():
        return None
    with explained(place):
        return hub_commit(place, file, revision)


def split_adapter(model: ModelConfig) -> ModelConfig:
    """Read a path that is an adapter's folder or checkpoint as its base with that adapter.

    In the result, `adapter` is a place or None. An adapter that lies beside a model's weights is
    not applied unless it is named: `check_model` has the user choose.
    """
    if model.adapter == _NO_ADAPTER:
        whole = split_adapter(replace(model, adapter=None))
        if whole.adapter:
            raise ConfigError(
                f"{model.path} holds only an adapter, so adapter={_NO_ADAPTER} leaves no weights. "
                f"For its base alone, name {whole.path} instead."
            )
        return whole
    checkpoint = read_checkpoint(model.path)
    if checkpoint is None:
        model = _split_folder(model)
    elif checkpoint.is_adapter:
        if model.adapter:
            raise ConfigError(
                f"{model.path} is an adapter already, so model.adapter cannot be set too."
            )
        model = replace(model, path=start_of(checkpoint).path, adapter=model.path)
    checkpoint = read_checkpoint(model.adapter)
    if checkpoint is None:
        return with_trained_base(model)
    if not checkpoint.is_adapter or checkpoint.start is None:
        raise ConfigError(
            f"{model.adapter} is a checkpoint of a whole model, and no adapter. "
            f"Write model={model.adapter}"
        )
    start = checkpoint.start
    if checkpoint.old:
        start = _split_start(checkpoint)
    elif (checkpoint.files / _TOKENIZER_CONFIG).is_file():
        start = replace(start, tokenizer=str(checkpoint.files))
    return replace(
        model,
        revision=model.revision or (start.revision if model.path == start.path else None),
        tokenizer=model.tokenizer or start.tokenizer,
        chat_template=model.chat_template or start.chat_template,
    )


def start_of(checkpoint: Checkpoint) -> ModelConfig:
    """The model that a checkpoint needs, split from any adapter. One that is gone is refused."""
    start = _split_start(checkpoint)
    if start.revision is None and not Path(str(start.path)).is_dir():
        raise ConfigError(
            f"{checkpoint.path} holds only what was trained, and needs the model that it was "
            f"trained from. There is no folder {start.path}. {_base_advice(checkpoint)}"
        )
    return start


def _split_start(checkpoint: Checkpoint) -> ModelConfig:
    assert checkpoint.start is not None
    start = _split_folder(checkpoint.start)
    if checkpoint.old and not start.adapter and Path(str(start.path), _ADAPTER_CONFIG).is_file():
        # The release that wrote this checkpoint applied an adapter that lay beside the weights.
        return replace(start, adapter=start.path)
    return start


def _base_advice(checkpoint: Checkpoint) -> str:
    if not checkpoint.is_adapter:
        return "Put that model back."
    return f"Put that model back, or write model=<where it is now> model.adapter={checkpoint.path}"


def described_by(model: ModelConfig) -> ModelConfig:
    """After `split_adapter`: the same model, with the path of its config and tokenizer."""
    checkpoint = read_checkpoint(model.path)
    if checkpoint is None:
        return model
    if not checkpoint.old:
        return replace(model, path=str(checkpoint.files))
    start = start_of(checkpoint)
    return replace(
        model,
        path=start.path,
        revision=start.revision,
        tokenizer=model.tokenizer or start.tokenizer,
        chat_template=model.chat_template or start.chat_template,
    )


def check_bases(model: ModelConfig) -> None:
    """After `split_adapter`: refuse a checkpoint on other weights than it was trained on."""
    for place, base in [(model.path, described_by(model)), (model.adapter, model)]:
        checkpoint = read_checkpoint(place)
        if checkpoint is None or checkpoint.start is None:
            continue
        first = _split_start(checkpoint).adapter if checkpoint.old else None
        now = [(str(base.path), _fingerprint(str(base.path), base.revision, _CONFIG))]
        now += [(first, _fingerprint(first, None, _ADAPTER_CONFIG))] if first else []
        before = checkpoint.start_fingerprint.split("+")
        for (path, found), stored in zip(now, before, strict=False):
            if found != stored:
                advice = _base_advice(checkpoint)
                if not checkpoint.old:
                    advice += f"\nTo apply it there anyway, write model.adapter={checkpoint.files}"
                raise ConfigError(
                    f"{path} is not the model that {place} was trained from: its weights or "
                    f"config have the fingerprint {found}, and the run's had {stored}. {advice}"
                )
    if is_on_trained_base(model):
        check_trained_base(model, _fingerprint(str(model.path), model.revision, _CONFIG))


def _split_folder(model: ModelConfig) -> ModelConfig:
    folder = Path(model.path or "")
    if not (folder / _ADAPTER_CONFIG).is_file():
        return model
    # Some trainers put the base's config beside an adapter, so it takes weights to make a base.
    if (folder / _CONFIG).is_file() and _has_any(folder, _BASE_WEIGHTS):
        return model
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
def without_adapter(model: ModelConfig) -> Iterator[str]:
    """Where to load a base from. transformers would add an adapter beside it, unchecked."""
    path = str(model.path)
    if not has_adapter_config(path, model.revision):
        yield path
        return
    if not Path(path).is_dir():
        from huggingface_hub import snapshot_download

        patterns = ["*.json", "*.py", *_BASE_WEIGHTS]
        path = str(snapshot_download(path, revision=_model_commit(model), allow_patterns=patterns))
    with tempfile.TemporaryDirectory() as links:
        for file in Path(path).resolve().iterdir():
            if file.name != _ADAPTER_CONFIG:
                Path(links, file.name).symlink_to(file)
        yield links


def hub_options(model: ModelConfig) -> dict[str, Any]:
    """For `from_pretrained`. A commit spares it requests, and is what provenance records."""
    return {"revision": _model_commit(model), "trust_remote_code": model.trust_remote_code}


def _model_commit(model: ModelConfig) -> str | None:
    path = str(model.path)
    return gguf_commit(model) if is_gguf(path) else _commit(path, _CONFIG, model.revision)


def weights_fingerprint(model: ModelConfig, seed: int = 0) -> str:
    """The Hub's commit, or a hash of a folder's weights or a GGUF file; with any adapter's.

    Under `model.init=random`, a hash of the config and `seed` stands for the weights.
    """
    model = split_adapter(model)
    if model.init == "random":
        return _random_fingerprint(described_by(model), seed)
    check_bases(model)
    fingerprint = _fingerprint(str(model.path), model.revision, _CONFIG)
    if model.adapter not in (None, model.path):  # one folder's hash covers both
        fingerprint += "+" + _fingerprint(str(model.adapter), None, _ADAPTER_CONFIG)
    elif model.adapter is None and has_adapter_config(str(model.path), model.revision):
        fingerprint += "+" + _NO_ADAPTER
    return fingerprint


def _fingerprint(path: str, revision: str | None, config_name: str) -> str:
    if is_gguf(path):  # a commit would not tell a repository's files apart
        file = gguf_file(ModelConfig(path, revision)).resolve()
        return _hash(((file, file_stamp(file)),))
    if commit := _commit(path, config_name, revision):
        return commit
    if checkpoint := read_checkpoint(path):
        return _checkpoint_fingerprint(checkpoint)
    files = {file for pattern in _MODEL_FILES for file in Path(path).glob(pattern)}
    files -= {Path(path, "generation_config.json")}
    return _hash(tuple((file.resolve(), file_stamp(file)) for file in sorted(files)))


def _checkpoint_fingerprint(checkpoint: Checkpoint) -> str:
    """From the stored checksums, which loading verifies. The optimiser's state plays no part."""
    pieces = checkpoint.path.glob("*.distcp")
    sums: dict[str, str | None] = {**checkpoint.checksums}
    sums = sums or {file.name: file_checksum(file) for file in pieces}
    sums.pop(METADATA, None)  # it holds a random id
    return _digest([checkpoint.step, sums, checkpoint.start_fingerprint])


def _random_fingerprint(model: ModelConfig, seed: int) -> str:
    path = Path(str(model.path))
    design = hub_options(model)["revision"] or file_checksum(
        path if path.is_file() else path / _CONFIG
    )
    return "random-" + _digest([design, model.config, seed])


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


@lru_cache(maxsize=8)
def _hash(files: tuple[tuple[Path, tuple[int, ...]], ...]) -> str:
    """Each file comes with its size and times. A sweep's checkpoints share one large base."""
    digest = xxhash.xxh3_128()
    for file, _ in files:
        with file.open("rb") as stream:
            while chunk := stream.read(2**22):
                digest.update(chunk)
    return digest.hexdigest()


def with_trained_base(model: ModelConfig) -> ModelConfig:
    """Follow the base of an adapter that seqtool wrote to its present folder, or to its commit."""
    base = _described_base(model.adapter)
    if base is None or model.path != base["path"]:
        return model
    path = locate_base(Path(str(model.adapter)), base)
    return replace(model, path=path, revision=model.revision or commit_in(base["fingerprint"]))


def is_on_trained_base(model: ModelConfig) -> bool:
    """Whether the base is at a place that the adapter's record names, and so must be unchanged.

    A user who names another base, such as a quantised copy, means that one.
    """
    base = _described_base(model.adapter)
    if base is None:
        return False
    places = [base["path"], base.get("original"), locate_base(Path(str(model.adapter)), base)]
    named = os.path.realpath(str(model.path))
    return any(place and os.path.realpath(place) == named for place in places)


def check_trained_base(model: ModelConfig, fingerprint: str) -> None:
    """Refuse a base with this `fingerprint`, unless the adapter was trained on it."""
    base, folder = _described_base(model.adapter), Path(str(model.adapter))
    if base is None or base["fingerprint"] == fingerprint:
        return
    raise ConfigError(
        f"{model.path} is not the model that {folder} was trained from: its weights or config "
        f"have the fingerprint {fingerprint}, and the run's had {base['fingerprint']}. Put that "
        f"model back, or write model=<where it is now> model.adapter={folder}"
    )
