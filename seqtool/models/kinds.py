"""The kinds of model file. Each is one class, and `KINDS` lists them.

`ModelKind` is the usual kind, a folder or a Hub repository in transformers' format. Another kind
overrides what it does differently. Nothing imports torch until a config or a tensor is asked for.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from seqtool.config import ModelConfig
from seqtool.errors import ConfigError
from seqtool.models import gguf_tokenizer
from seqtool.models.adapter import other_start
from seqtool.models.checkpoint import Checkpoint, is_checkpoint, read_checkpoint
from seqtool.models.fingerprints import hash_files, location_fingerprint
from seqtool.models.gguf import GgufFile, checked_config, unplaced_tensors
from seqtool.models.hub import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    TOKENIZER_CONFIG_FILE,
    Hub,
    Location,
    has_any_file,
)
from seqtool.models.model_record import is_written_by_seqtool
from seqtool.models.parts import ADAPTER_WEIGHTS, BASE_WEIGHTS, NO_ADAPTER, start_of
from seqtool.runs.outputs import CHECKPOINTS, MODEL

# Trainers give such names to the folders of their earlier states, beside the final model.
_TRAINERS_CHECKPOINT = re.compile(
    r"(checkpoint|ckpt|(^|[-_])(steps?|epoch|iter|iteration))[-_=]?\d|^\d+$|^\.|^last-checkpoint$",
    re.IGNORECASE,
)
# A Hub repository's folders are not listed, but this one is asked for: verl uploads its adapter so.
_HUB_SUBFOLDER = "lora_adapter"
_TOKENIZER_FILES = ("*token*", "vocab*", "*.model", "tekken.json")


@dataclass(frozen=True)
class ModelKind:
    """The files of a model in transformers' format, without its adapter.

    Under `model.init=random` the path may also be a config file alone.
    """

    weights: Location
    config: Location  # The model's own tokenizer and its processor lie there too.
    has_adapter_beside: bool  # An adapter lies beside the config, whether it is used or not.

    # A kind that is one file has a name here, for messages.
    file_type: ClassVar[str | None] = None
    # Such a kind has no tokenizer files, and prefers its original's to one that it rebuilds.
    embeds_tokenizer: ClassVar[bool] = False
    peft_can_read: ClassVar[bool] = True

    @classmethod
    def recognises(cls, path: str) -> bool:
        """Return whether `path` is of this kind, without asking the Hub."""
        return True

    @classmethod
    def locate(cls, explicit: ModelConfig, role: str, hub: Hub) -> ModelKind:
        """Find the files that the explicit settings name, and refuse what is no model."""
        path = str(explicit.path)
        config, has_adapter_beside = _locate_config(path, explicit.revision, explicit, role, hub)
        return cls(config, config, has_adapter_beside)

    def check_unambiguous(
        self, explicit: ModelConfig, is_adapter_settled: bool, role: str, hub: Hub
    ) -> None:
        """Refuse files that leave open which weights are meant.

        `is_adapter_settled` says that the user has named an adapter, or has ruled one out.
        """
        _check_one_set_of_weights(self.weights.path)
        if not is_adapter_settled:
            _check_no_adapter_beside(self, explicit.revision, role, hub)

    def with_recorded_parts(self, explicit: ModelConfig) -> ModelConfig:
        """Fill in the settings that the user has left open, and that the files record."""
        return explicit

    def fingerprint(self) -> str:
        return location_fingerprint(self.weights)

    def check_start(self) -> None:
        """Refuse files that build on another model, if that has changed since."""

    def check_trainable(self) -> None:
        """Refuse weights that cannot be trained."""

    def why_not_quantisable(self) -> str | None:
        """Say why `model.quantize` cannot apply to this kind, and what to name instead."""
        return None

    def config_file(self) -> Path | None:
        """Return the config as a file. A Hub model's is in the cache once it is resolved."""
        path = Path(self.config.path)
        if path.is_file():
            return path
        if path.is_dir():
            return path / CONFIG_FILE
        return self.config.cached_file(CONFIG_FILE)

    def read_config(self, trust_remote_code: bool, original: Location | None) -> Any:
        """Return the transformers config. `original` is the model whose tokenizer this takes."""
        return self.config.read_config(trust_remote_code)

    def rebuilt_tokenizer(self) -> Any:
        """Return the tokenizer of a kind that embeds one."""
        raise NotImplementedError

    def fit_tokenizer(self, tokenizer: Any, path: str) -> None:
        """Compare the tokenizer that was loaded from `path` with an embedded one."""

    @property
    def has_pretrained_weights(self) -> bool:
        """Whether loading begins with `pretrained_files`."""
        return True

    @property
    def trained(self) -> Checkpoint | None:
        """Tensors in the live model's layout, which are laid over any pretrained weights."""
        return None

    @contextmanager
    def pretrained_files(self, trust_remote_code: bool) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the place where `from_pretrained` finds the weights, and its options for them."""
        path = self.config.path
        options = {"revision": self.config.commit, "trust_remote_code": trust_remote_code}
        if not self.has_adapter_beside:
            yield path, options
            return

        # transformers would add the adapter unchecked, so it gets a folder without that.
        if not self.config.is_local:
            from huggingface_hub import snapshot_download

            wanted = ["*.json", "*.py", *BASE_WEIGHTS]
            path = str(snapshot_download(path, revision=self.config.commit, allow_patterns=wanted))
        with tempfile.TemporaryDirectory() as links:
            for file in Path(path).resolve().iterdir():
                if file.name != ADAPTER_CONFIG_FILE:
                    Path(links, file.name).symlink_to(file)
            yield links, options

    def unplaced_tensors(self, config: Any) -> list[str]:
        """Return the tensors that `from_pretrained` would drop without reporting them."""
        return []

    def doubt(self) -> str | None:
        """Say why the loaded model may compute something other than its files describe."""
        return None


@dataclass(frozen=True)
class CheckpointKind(ModelKind):
    """A training checkpoint of a whole model.

    An old one holds only what learnt. Its config and other weights are those of its `start`.
    """

    checkpoint: Checkpoint
    start: ModelConfig | None

    peft_can_read = False

    @classmethod
    def recognises(cls, path: str) -> bool:
        return is_checkpoint(path)

    @classmethod
    def locate(cls, explicit: ModelConfig, role: str, hub: Hub) -> ModelKind:
        checkpoint = read_checkpoint(explicit.path)
        assert checkpoint is not None
        checkpoint.verify_small_files()
        start = None
        path = str(checkpoint.files)
        revision = None
        if checkpoint.old:
            start = start_of(checkpoint)
            path = str(start.path)
            revision = start.revision
        config, has_adapter_beside = _locate_config(path, revision, explicit, role, hub)
        return cls(Location(str(explicit.path)), config, has_adapter_beside, checkpoint, start)

    def check_unambiguous(
        self, explicit: ModelConfig, is_adapter_settled: bool, role: str, hub: Hub
    ) -> None:
        """A checkpoint's own record says which weights are meant."""

    def with_recorded_parts(self, explicit: ModelConfig) -> ModelConfig:
        if self.start is None:
            return explicit
        return replace(
            explicit,
            revision=self.start.revision,
            tokenizer=explicit.tokenizer or self.start.tokenizer,
            chat_template=explicit.chat_template or self.start.chat_template,
        )

    def fingerprint(self) -> str:
        return self.checkpoint.fingerprint()

    def check_start(self) -> None:
        if self.start is None:
            return
        fingerprint = location_fingerprint(self.config)
        recorded = self.checkpoint.start_fingerprint
        if fingerprint != recorded:
            advice = self.checkpoint.base_advice()
            raise other_start(self.config.path, self.weights.path, fingerprint, recorded, advice)

    def why_not_quantisable(self) -> str | None:
        return (
            "transformers does not load a training checkpoint. Name the run's model/, or the "
            "folder that `seqtool export` makes of the checkpoint"
        )

    @property
    def has_pretrained_weights(self) -> bool:
        return self.start is not None

    @property
    def trained(self) -> Checkpoint | None:
        return self.checkpoint


@dataclass(frozen=True)
class GgufKind(ModelKind):
    """A GGUF file, which transformers dequantises into an ordinary model."""

    file: GgufFile

    file_type = "GGUF"
    embeds_tokenizer = True

    @classmethod
    def recognises(cls, path: str) -> bool:
        return path.lower().endswith(".gguf") and not Path(path).is_dir()

    @classmethod
    def locate(cls, explicit: ModelConfig, role: str, hub: Hub) -> ModelKind:
        file = GgufFile.locate(explicit, role, hub)
        location = Location(file.name, file.commit)
        return cls(location, location, False, file)

    def check_unambiguous(
        self, explicit: ModelConfig, is_adapter_settled: bool, role: str, hub: Hub
    ) -> None:
        """A file is loaded alone, whatever lies beside it."""

    def fingerprint(self) -> str:
        return hash_files([self.file.path])  # A commit would not tell a repository's files apart.

    def check_trainable(self) -> None:
        raise ConfigError(
            f"{self.file.name} is a GGUF file, which cannot be trained. Train the original, or the "
            "folder that `seqtool export` makes of this file."
        )

    def why_not_quantisable(self) -> str | None:
        return "a GGUF file has its own quantisation. Name the model that it was made from"

    def config_file(self) -> Path | None:
        return None

    def read_config(self, trust_remote_code: bool, original: Location | None) -> Any:
        return checked_config(self.file, original, trust_remote_code)

    def rebuilt_tokenizer(self) -> Any:
        return gguf_tokenizer.rebuilt_tokenizer(self.file)

    def fit_tokenizer(self, tokenizer: Any, path: str) -> None:
        gguf_tokenizer.fit_to_file(tokenizer, path, self.file)

    @contextmanager
    def pretrained_files(self, trust_remote_code: bool) -> Iterator[tuple[str, dict[str, Any]]]:
        from transformers import GgufConfig

        # The weights are dequantised, as some architectures would otherwise download kernels.
        with self.file.alone() as (folder, name):
            yield folder, {"gguf_file": name, "quantization_config": GgufConfig(dequantize=True)}

    def unplaced_tensors(self, config: Any) -> list[str]:
        return unplaced_tensors(self.file, config)

    def doubt(self) -> str | None:
        return self.file.doubt()


# The first kind that recognises a path gets it, so the usual kind comes last.
KINDS: tuple[type[ModelKind], ...] = (GgufKind, CheckpointKind, ModelKind)


def kind_of(path: str) -> type[ModelKind]:
    return next(kind for kind in KINDS if kind.recognises(path))


def has_tokenizer_files(folder: Path) -> bool:
    return has_any_file(folder, _TOKENIZER_FILES)


def tokenizer_beside(config: Location) -> Location | None:
    """Return the tokenizer at a config's location. A model without one can still score ids."""
    path = Path(config.path)
    if path.is_file():  # A config alone may lie in a model's folder.
        if path.name == CONFIG_FILE and path.with_name(TOKENIZER_CONFIG_FILE).is_file():
            return Location(str(path.parent))
        return None
    if path.is_dir() and not has_tokenizer_files(path):
        return None
    return config


def _locate_config(
    place: str, revision: str | None, explicit: ModelConfig, role: str, hub: Hub
) -> tuple[Location, bool]:
    """Locate the config at `place`, and tell whether an adapter lies beside it."""
    path = str(explicit.path)
    if Path(place).is_file():
        return Location(place), False
    if not hub.holds(place, CONFIG_FILE, revision):
        hint = _what_was_meant(path, explicit.revision, role, hub)
        raise ConfigError(f"{role}.path: {path} has no {CONFIG_FILE}, so it is not a model.{hint}")
    has_adapter_beside = False
    if explicit.init != "random":
        has_adapter_beside = hub.is_known_to_hold(place, ADAPTER_CONFIG_FILE, revision)
    # This comes last, so that it knows of an outage that began in between.
    return hub.locate(place, CONFIG_FILE, revision), has_adapter_beside


def _what_was_meant(path: str, revision: str | None, role: str, hub: Hub) -> str:
    """Guess what the user meant by a place that has no config."""
    if hub.holds(path, ADAPTER_CONFIG_FILE, revision):
        return f" It is a peft adapter: write {role}=<its base> {role}.adapter={path}"
    folder = Path(path)
    steps = [*folder.glob(f"{CHECKPOINTS}/step-*[0-9]"), *folder.glob("step-*[0-9]")]
    for candidate in [folder / MODEL, *sorted(steps, reverse=True)]:
        if candidate.is_dir():
            return f" Did you mean {candidate}?"
    gguf_files = sorted(folder.glob("*.gguf"))
    if gguf_files:
        return f" Did you mean {gguf_files[0]}?"
    if "gguf" in path.lower():
        return f" For a GGUF file in it, write {role}={path}/<file>.gguf"
    return ""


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


def _check_no_adapter_beside(files: ModelKind, revision: str | None, role: str, hub: Hub) -> None:
    """Some trainers merge an adapter into the weights that they save beside it, and some don't."""
    path = files.weights.path
    is_on_hub = not files.weights.is_local
    adapters = [path] if files.has_adapter_beside else []
    adapters += [str(folder) for folder in _adapters_below(Path(path))]
    in_subfolder = f"{_HUB_SUBFOLDER}/{ADAPTER_CONFIG_FILE}"
    if is_on_hub and not adapters and hub.is_known_to_hold(path, in_subfolder, revision):
        adapters.append(f"{path}/{_HUB_SUBFOLDER}")
    if not adapters:
        return

    is_beside = adapters == [path]
    where = "beside them" if is_beside else f"in {', '.join(adapters)}"
    lines = [
        f"{path} holds a model's weights, and an adapter {where}. "
        "Its files do not say whether the adapter is already merged into the weights.",
        f"  For the weights alone, add {role}.adapter={NO_ADAPTER}",
    ]
    if is_on_hub and not is_beside:
        lines.append(
            f"  To apply the adapter to them, run `hf download {path} --local-dir <folder>`, "
            f"and add {role}.adapter=<folder>/{_HUB_SUBFOLDER}"
        )
    else:
        lines.append(f"  To apply the adapter to them, add {role}.adapter={adapters[0]}")
    if is_on_hub and is_beside:
        lines.append(f"  If it has no weights, write {role}=<its base> {role}.adapter={path}")
    raise ConfigError("\n".join(lines))


def _adapters_below(model: Path) -> Iterator[Path]:
    """Yield the subfolders with an adapter that may belong to the model's weights.

    They are up to two levels down, since peft gives a named adapter a subfolder of its own.
    """
    for pattern in (f"*/{ADAPTER_CONFIG_FILE}", f"*/*/{ADAPTER_CONFIG_FILE}"):
        for file in sorted(model.glob(pattern)):
            folder = file.parent
            if any(_TRAINERS_CHECKPOINT.search(part) for part in folder.relative_to(model).parts):
                continue
            # An adapter that seqtool wrote into its base's folder was not merged into that.
            if is_written_by_seqtool(folder):
                continue
            if has_any_file(folder, ADAPTER_WEIGHTS) and not has_any_file(folder, BASE_WEIGHTS):
                yield folder
