"""A model's adapter: a folder or a repository in peft's format, or a training checkpoint."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqtool.config import LoraConfig, ModelConfig
from seqtool.errors import ConfigError
from seqtool.models.checkpoint import Checkpoint, is_checkpoint, locate_base, read_checkpoint
from seqtool.models.fingerprints import location_fingerprint
from seqtool.models.hub import ADAPTER_CONFIG_FILE, Hub, Location, has_any_file
from seqtool.models.model_record import is_written_by_seqtool, recorded_base
from seqtool.models.parts import ADAPTER_WEIGHTS, start_of

ADAPTER_NAME = "default"  # This is peft's name for a model's only adapter.


@dataclass(frozen=True)
class Adapter:
    """An adapter, with what is known of the base that it was trained on."""

    location: Location
    checkpoint: Checkpoint | None = None
    # An old checkpoint that trained another adapter further holds only what it changed of that.
    continued: Location | None = None
    # A base at a place that the adapter's record names must have this fingerprint. A user who
    # names another base, such as a quantised copy, means that one.
    base_fingerprint: str | None = None
    is_from_seqtool: bool = False

    @classmethod
    def locate(cls, explicit: ModelConfig, role: str, hub: Hub) -> Adapter:
        """Find the adapter that the explicit settings name, and refuse one that is incomplete."""
        path = str(explicit.adapter)
        checkpoint = read_checkpoint(path)
        if checkpoint is not None:
            checkpoint.verify_small_files()
            continued = _continued_adapter(checkpoint, hub)
            return cls(Location(path), checkpoint, continued, is_from_seqtool=True)

        if not hub.holds(path, ADAPTER_CONFIG_FILE):
            raise ConfigError(
                f"{role}.adapter: {path} has no {ADAPTER_CONFIG_FILE}, so it is not a peft adapter."
            )
        location = hub.locate(path, ADAPTER_CONFIG_FILE)
        if not location.is_local:
            return cls(location)
        if not has_any_file(Path(path), ADAPTER_WEIGHTS):
            raise ConfigError(
                f"The adapter {path} has no weights: {ADAPTER_WEIGHTS[0]} is missing."
            )
        folder = Path(path).resolve()
        return cls(
            location,
            base_fingerprint=_fingerprint_of_recorded_base(path, str(explicit.path)),
            is_from_seqtool=is_written_by_seqtool(folder) or is_checkpoint(str(folder.parent)),
        )

    @property
    def path(self) -> str:
        return self.location.path

    @property
    def companions(self) -> str:
        """The place that may hold the tokenizer and the template that the adapter learnt with."""
        if self.checkpoint is None:
            return self.path
        return str(self.checkpoint.files)

    @property
    def has_proven_base(self) -> bool:
        """Whether `check_base` proves the base to be the right one, whatever its name is now."""
        return self.checkpoint is not None or self.base_fingerprint is not None

    def fingerprint(self) -> str:
        if self.checkpoint is None:
            return location_fingerprint(self.location)
        return self.checkpoint.fingerprint()

    def check_base(self, base_path: str, fingerprint: str) -> None:
        """Refuse a base with this `fingerprint`, unless the adapter was trained on it."""
        if self.checkpoint is None:
            if self.base_fingerprint not in (None, fingerprint):
                advice = "Put that model back, or write model=<where it is now> "
                advice += f"model.adapter={Path(self.path)}"
                raise other_start(base_path, self.path, fingerprint, self.base_fingerprint, advice)
            return

        advice = self.checkpoint.base_advice()
        if not self.checkpoint.old:
            advice += f"\nTo apply it there anyway, write model.adapter={self.checkpoint.files}"
        of_base, _, of_continued = self.checkpoint.start_fingerprint.partition("+")
        if fingerprint != of_base:
            raise other_start(base_path, self.path, fingerprint, of_base, advice)
        if self.continued is not None and of_continued:
            fingerprint = location_fingerprint(self.continued)
            if fingerprint != of_continued:
                raise other_start(self.continued.path, self.path, fingerprint, of_continued, advice)

    @contextmanager
    def peft_files(self) -> Iterator[Location]:
        """Yield the adapter in peft's format, so that all kinds are loaded and checked alike."""
        if self.checkpoint is None:
            yield self.location
        elif self.checkpoint.old is None:
            yield Location(str(self.checkpoint.files))
        else:
            with tempfile.TemporaryDirectory() as folder:
                self._convert(self.checkpoint, self.checkpoint.old.lora, Path(folder))
                yield Location(folder)

    def _convert(self, checkpoint: Checkpoint, lora: LoraConfig, folder: Path) -> None:
        """Write an old checkpoint as peft's files, with the frozen weights of its start."""
        import torch
        from safetensors.torch import save_file

        from seqtool.models.checkpoint_tensors import StoredTensors

        tensors = {}
        if self.continued is None:
            peft_config = lora_settings(lora, lora.rank or 1)
        else:
            peft_config = read_peft_config(self.continued)
            for name, tensor in read_peft_tensors(self.continued).items():
                tensors[name] = tensor.clone()
        peft_config.base_model_name_or_path = None  # A checkpoint's base has a check of its own.
        stored = StoredTensors(checkpoint.path)
        for live_name in stored.weights:
            # peft stores DoRA's magnitude vector without the `.weight`.
            name = stored_name(live_name).replace("_vector.weight", "_vector")
            if self.continued is not None and name not in tensors:
                raise ConfigError(
                    f"{checkpoint.path} holds {name}, which {self.continued.path} has no place for."
                )
            tensors[name] = stored.read(live_name, torch.float32)
        peft_config.save_pretrained(folder)
        if checkpoint.generation_config:
            shutil.copy(checkpoint.generation_config, folder)
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def read_peft_config(files: Location) -> Any:
    """Read the config of an adapter in peft's format."""
    from peft import PeftConfig

    with files.loading():
        return PeftConfig.from_pretrained(files.path, revision=files.commit)


def read_peft_tensors(files: Location) -> dict[str, Any]:
    """Read the tensors of an adapter in peft's format to the host, by their names in its file."""
    from peft import load_peft_weights

    with files.loading():
        return dict(load_peft_weights(files.path, device="cpu", revision=files.commit))


def other_start(
    start: str, trained: str, fingerprint: str, recorded: str | None, advice: str
) -> ConfigError:
    """Return the error for `trained`, whose run began from other weights than `start` has now."""
    return ConfigError(
        f"{start} is not the model that {trained} was trained from: its weights or config have "
        f"the fingerprint {fingerprint}, and the run's had {recorded}. {advice}"
    )


def _continued_adapter(checkpoint: Checkpoint, hub: Hub) -> Location | None:
    if checkpoint.old is None or checkpoint.old.lora.rank:  # Under train.lora, it was a new one.
        return None
    start = start_of(checkpoint)
    if start.adapter is None:
        raise ConfigError(
            f"{checkpoint.path} holds only what was trained, and needs the adapter that it was "
            f"trained from. There is none in {start.path}. Put that adapter back."
        )
    return hub.locate(start.adapter, ADAPTER_CONFIG_FILE)


def _fingerprint_of_recorded_base(adapter: str, base_path: str) -> str | None:
    """Return the recorded fingerprint, if `base_path` is a place that the record names."""
    base = recorded_base(adapter)
    if base is None:
        return None
    for place in (base["path"], base.get("original"), locate_base(Path(adapter), base)):
        if place and os.path.realpath(place) == os.path.realpath(base_path):
            return str(base["fingerprint"])
    return None


def lora_settings(lora: LoraConfig, rank: int) -> Any:
    """Return peft's config for the settings of `train.lora`."""
    import peft

    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=lora.alpha or 2 * rank,
        lora_dropout=lora.dropout,
        target_modules=lora.modules or "all-linear",
    )


def stored_name(live_name: str) -> str:
    """Return the name that a live weight has in the adapter's file."""
    return re.sub(rf"(\.modules_to_save)?\.{ADAPTER_NAME}(?=\.|$)", "", live_name)
