"""What a training checkpoint holds, and what else it needs to be a model. Imports no torch.

    progress.json         the step, each file's checksum, and under "model" an adapter's base
    .metadata, *.distcp   the weights, as torch.distributed.checkpoint stores them
    optimizer/            the optimiser's state, likewise
    config/               a whole model's config, generation settings, tokenizer and processor
    adapter/              or else the adapter with its tokenizer, as peft stores them

config.json is not at the top, or transformers would take the folder for a model of its own format.
An old checkpoint has only the first two lines. Its run's train.json says what it started from.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqtool.config import LoraConfig, ModelConfig
from seqtool.errors import ConfigError, Damaged
from seqtool.models.fingerprints import hash_json
from seqtool.models.hub import ADAPTER_CONFIG_FILE, CONFIG_FILE, GENERATION_CONFIG_FILE
from seqtool.runs.outputs import CHECKPOINT_RECORD, MODEL, TRAIN_RECORD
from seqtool.runs.record import RunRecord
from seqtool.runtime.files import file_checksum, read_json

METADATA = ".metadata"
OPTIMIZER = "optimizer"
CONFIG = "config"
ADAPTER = "adapter"

_COMMIT = re.compile(r"[0-9a-f]{40}")  # A folder's hash is shorter.


@dataclass(frozen=True)
class OldRun:
    """An old run's train.json tells this of a checkpoint, beside the model that it started from."""

    lora: LoraConfig
    tokenizer_fingerprint: str | None
    template_digest: str | None


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint as its small files describe it. `checkpoint_tensors` reads its weights."""

    path: Path
    step: int
    # These cover the files that make the model. The first release kept none.
    checksums: dict[str, str]
    is_adapter: bool = False
    start: ModelConfig | None = None  # This names the model that it needs, if it needs one.
    start_fingerprint: str = ""
    old: OldRun | None = None

    @property
    def files(self) -> Path:
        """The folder with the config and the tokenizer. An old checkpoint has none."""
        return self.path / (ADAPTER if self.is_adapter else CONFIG)

    @property
    def generation_config(self) -> Path | None:
        """The file with the learnt stop tokens. An old run wrote it only as it finished."""
        folder = self.files
        if self.old:
            folder = self.path.resolve().parent.with_name(MODEL)
        file = folder / GENERATION_CONFIG_FILE
        return file if file.is_file() else None

    def fingerprint(self) -> str:
        """Hash the stored checksums, which loading verifies. The optimiser plays no part."""
        checksums: dict[str, str | None] = dict(self.checksums)
        if not checksums:
            checksums = {file.name: file_checksum(file) for file in self.path.glob("*.distcp")}
        checksums.pop(METADATA, None)  # It holds a random id.
        return hash_json([self.step, checksums, self.start_fingerprint])

    def verify_small_files(self) -> None:
        """Verify all files but the large `*.distcp` weights, which are verified when they load."""
        self.verify(name for name in self.checksums if "/" in name)

    def verify(self, names: Iterable[str]) -> None:
        """Refuse the checkpoint if one of these files does not match its checksum."""
        for name in names:
            checksum = file_checksum(self.path / name)
            if checksum != self.checksums[name]:
                fault = "is damaged: it does not match its checksum" if checksum else "is missing"
                raise Damaged(
                    f"{self.path / name} {fault}. Copy the checkpoint again, or use another."
                )

    def base_advice(self) -> str:
        """Say what to do when the model that this checkpoint needs has changed or is gone."""
        if not self.is_adapter:
            return "Put that model back."
        return f"Put that model back, or write model=<where it is now> model.adapter={self.path}"


def is_checkpoint(place: str | None) -> bool:
    """Return whether `place` is seqtool's checkpoint."""
    if not place or not os.path.isdir(place):
        return False
    # Other tools write a progress.json too, but theirs lies beside a config.
    if Path(place, CONFIG_FILE).is_file() or Path(place, ADAPTER_CONFIG_FILE).is_file():
        return False
    return Path(place, CHECKPOINT_RECORD).is_file() or Path(place, METADATA).is_file()


def read_checkpoint(place: str | None) -> Checkpoint | None:
    """Read a checkpoint's small files, or return None if `place` is not a checkpoint."""
    if not is_checkpoint(place):
        return None
    path = Path(str(place))
    progress = read_json(path / CHECKPOINT_RECORD)
    checksums = {}
    for name, checksum in progress.get("checksums", {}).items():
        if not name.startswith(f"{OPTIMIZER}/"):
            checksums[name] = checksum
    try:
        step = progress["step"]
        if "model" not in progress:
            return _old_checkpoint(path, step, checksums)
        base = progress["model"]["base"]
        if base is None:
            return Checkpoint(path, step, checksums)
        revision = commit_in(base["fingerprint"])
        start = ModelConfig(locate_base(path, base), revision, quantize=base.get("quantize"))
        return Checkpoint(path, step, checksums, True, start, base["fingerprint"])
    except (KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is damaged: its record of the run lacks {error}.") from error


def _old_checkpoint(path: Path, step: int, checksums: dict[str, str]) -> Checkpoint:
    record_path = path.resolve().parent.parent / TRAIN_RECORD
    if not record_path.is_file():
        raise ConfigError(
            f"{path} was written by an earlier release, and holds only the trained weights. "
            f"The run's train.json names the rest, and there is no {record_path}. "
            "Put the checkpoint back into its run's checkpoints folder."
        )
    record = RunRecord.read(record_path)
    fingerprint = record.provenance["model"]["revision"]
    settings = record.config["model"]
    # trust_remote_code is left out: only the user can grant it, and not a file.
    start = ModelConfig(
        path=find_input(record, settings["path"]),
        revision=commit_in(fingerprint),
        tokenizer=find_input(record, settings["tokenizer"]),
        adapter=find_input(record, settings["adapter"]),
        chat_template=find_input(record, settings["chat_template"]),
    )
    if start.revision and "+" not in fingerprint:
        start.path = settings["path"]  # It is a Hub id, even if a folder has its name.
    lora = LoraConfig(**record.config["train"]["lora"])
    had_adapter = "+" in fingerprint or Path(str(start.path), ADAPTER_CONFIG_FILE).is_file()
    first_data = next(iter(record.data.values()))
    old = OldRun(lora, record.model.tokenizer_fingerprint, first_data.settings.get("chat_template"))
    return Checkpoint(
        path, step, checksums, had_adapter or bool(lora.rank), start, fingerprint, old
    )


def find_input(record: RunRecord, place: str | None) -> str | None:
    """Find a path that a stored run was given, which may be relative to where it was started.

    A place that is not found is returned as it is: it is a Hub id, a template, or gone.
    Fingerprints catch a wrong guess.
    """
    if place is None:
        return None
    ancestors = [record.folder, *record.folder.parents]
    likeliest = []
    output_dir = record.config.get("output", {}).get("dir")
    if output_dir is not None and not os.path.isabs(output_dir):
        likeliest = [folder for folder in ancestors if folder / output_dir == record.folder]
    for folder in [*likeliest, Path.cwd(), *ancestors]:
        if os.path.exists(folder / place):
            return str(folder / place)
    return place


def describe_base(
    folder: Path, base: str, fingerprint: str, original: str | None = None
) -> dict[str, Any]:
    """Describe the base of the adapter in `folder`, so that it is found from any working folder.

    Where `base` is a copy that seqtool keeps for this adapter, `original` is what it copied.
    """
    if not (os.path.isabs(base) or os.path.exists(base)):  # It is a Hub id.
        return {"path": base, "relative": None, "fingerprint": fingerprint}
    absolute = Path(base).resolve()
    relative = os.path.relpath(absolute, folder.resolve())
    described = {"path": str(absolute), "relative": relative, "fingerprint": fingerprint}
    if original is not None:
        described["original"] = str(Path(original).resolve())
    return described


def locate_base(folder: Path, base: dict[str, Any]) -> str:
    """Find the base that `describe_base` described. It may have moved together with `folder`."""
    places = [base["path"]]
    if base["relative"]:
        places.append(os.path.normpath(folder.resolve() / base["relative"]))
    if "original" in base:  # A copy of a run uses its own base, which outlives the first run's.
        places = [*reversed(places), base["original"]]
    for place in places:
        if os.path.exists(place):
            return str(place)
    return str(base["path"])


def commit_in(fingerprint: str) -> str | None:
    """Return the Hub's commit in a model's fingerprint. A folder's has none."""
    base_fingerprint = fingerprint.partition("+")[0]
    return base_fingerprint if _COMMIT.fullmatch(base_fingerprint) else None
