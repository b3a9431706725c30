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
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from seqtool.config import LoraConfig, ModelConfig
from seqtool.errors import ConfigError, Damaged
from seqtool.runtime.files import file_checksum, read_json

PROGRESS, METADATA = "progress.json", ".metadata"
OPTIMIZER, CONFIG, ADAPTER = "optimizer", "config", "adapter"

_COMMIT = re.compile(r"[0-9a-f]{40}")  # a folder's hash is shorter


@dataclass(frozen=True)
class OldRun:
    """What train.json tells of an old checkpoint, beside the model that it started from."""

    lora: LoraConfig
    tokenizer_fingerprint: str | None
    template_digest: str | None


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    checksums: dict[str, str]  # of the files that make the model; the first release kept none
    is_adapter: bool
    start: ModelConfig | None  # the model that it needs; None if it needs none
    start_fingerprint: str
    old: OldRun | None

    @property
    def files(self) -> Path:
        """The folder with the tokenizer. An old checkpoint has none."""
        return self.path / (ADAPTER if self.is_adapter else CONFIG)

    @property
    def generation_config(self) -> Path | None:
        """The file with the learnt stop tokens. An old run wrote it only as it finished."""
        folder = self.path.resolve().parent.with_name("model") if self.old else self.files
        return file if (file := folder / "generation_config.json").is_file() else None

    def verify(self, names: Iterable[str]) -> None:
        for name in names:
            if (found := file_checksum(self.path / name)) != self.checksums[name]:
                fault = "is damaged: it does not match its checksum" if found else "is missing"
                raise Damaged(
                    f"{self.path / name} {fault}. Copy the checkpoint again, or use another."
                )

    def verify_files(self) -> None:
        """Verify all files but the large `*.distcp` weights, which are verified when they load."""
        self.verify(name for name in self.checksums if "/" in name)


def is_checkpoint(place: str | None) -> bool:
    """Whether `place` is seqtool's checkpoint. Other tools' progress.json lies beside a config."""
    if not place or not os.path.isdir(place):
        return False
    has = {name for name in (PROGRESS, METADATA) if Path(place, name).is_file()}
    own = ("config.json", "adapter_config.json")
    return bool(has) and not any(Path(place, name).is_file() for name in own)


def read_checkpoint(place: str | None) -> Checkpoint | None:
    """None if `place` is not a checkpoint."""
    if not is_checkpoint(place):
        return None
    path = Path(str(place))
    progress = read_json(path / PROGRESS)
    sums = progress.get("checksums", {})
    sums = {name: each for name, each in sums.items() if not name.startswith(f"{OPTIMIZER}/")}
    try:
        if "model" not in progress:
            return _old_checkpoint(path, progress["step"], sums)
        if (base := progress["model"]["base"]) is None:
            return Checkpoint(path, progress["step"], sums, False, None, "", None)
        start = ModelConfig(locate_base(path, base), commit_in(base["fingerprint"]))
        return Checkpoint(path, progress["step"], sums, True, start, base["fingerprint"], None)
    except (KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is damaged: its record of the run lacks {error}.") from error


def describe_base(
    folder: Path, base: str, fingerprint: str, original: str | None = None
) -> dict[str, Any]:
    """Describe the base of the adapter in `folder`, so that it is found from any working folder.

    Where `base` is a copy that seqtool keeps for this adapter, `original` is what it copied.
    """
    if not (os.path.isabs(base) or os.path.exists(base)):  # It is a Hub id.
        return {"path": base, "relative": None, "fingerprint": fingerprint}
    whole = Path(base).resolve()
    relative = os.path.relpath(whole, folder.resolve())
    described = {"path": str(whole), "relative": relative, "fingerprint": fingerprint}
    if original is not None:
        described["original"] = str(Path(original).resolve())
    return described


def locate_base(folder: Path, base: dict[str, Any]) -> str:
    """Where the base is now that `describe_base` described, as both may have moved together."""
    places = [base["path"]]
    if base["relative"]:
        places.append(os.path.normpath(folder.resolve() / base["relative"]))
    if "original" in base:  # A copy of a run uses its own base, which outlives the first run's.
        places = [*reversed(places), base["original"]]
    return str(next(filter(os.path.exists, places), base["path"]))


def commit_in(fingerprint: str) -> str | None:
    """The Hub's commit in a model's fingerprint. A folder's has none."""
    first = fingerprint.partition("+")[0]
    return first if _COMMIT.fullmatch(first) else None


def _old_checkpoint(path: Path, step: int, sums: dict[str, str]) -> Checkpoint:
    run = path.resolve().parent.parent
    if not (run / "train.json").is_file():
        raise ConfigError(
            f"{path} was written by an earlier release, and holds only the trained weights. "
            f"The run's train.json names the rest, and there is no {run / 'train.json'}. "
            "Put the checkpoint back into its run's checkpoints folder."
        )
    record = read_json(run / "train.json")
    config, provenance = record["config"], record["provenance"]
    given, fingerprint = config["model"], provenance["model"]["revision"]
    commit, roots = commit_in(fingerprint), working_folders(run, config["output"]["dir"])
    # trust_remote_code is left out: only the user can grant it, and not a file.
    keys = ("path", "tokenizer", "adapter", "chat_template")
    places: dict[str, Any] = {key: first_found(given[key], roots) for key in keys}
    start = ModelConfig(revision=commit, **places)
    if commit and "+" not in fingerprint:
        start = replace(start, path=given["path"])  # a Hub id, even if a folder has its name
    lora = LoraConfig(**config["train"]["lora"])
    had_adapter = "+" in fingerprint or Path(str(start.path), "adapter_config.json").is_file()
    template = next(iter(provenance["data"].values()))["settings"].get("chat_template")
    old = OldRun(lora, provenance["model"]["tokenizer_fingerprint"], template)
    return Checkpoint(path, step, sums, had_adapter or bool(lora.rank), start, fingerprint, old)


def working_folders(run: Path, output_dir: str | None) -> list[Path]:
    """Where the run may have been started, likeliest first. Fingerprints catch a wrong guess."""
    above = [run, *run.parents]
    is_relative = output_dir is not None and not os.path.isabs(output_dir)
    exact = [folder for folder in above if is_relative and folder / str(output_dir) == run]
    return [*exact, Path.cwd(), *above]


def first_found(place: str | None, roots: list[Path]) -> str | None:
    """`place` under the first root that has it. Otherwise it is a Hub id, a template, or gone."""
    if place is None:
        return None
    return next((str(root / place) for root in roots if os.path.exists(root / place)), place)
