"""`seqtool export`: write a checkpoint, an adapter or a model as a folder for other tools.

The files are written to a hidden folder beside output.dir, which is renamed once it is complete.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from seqtool.commands.checks import model_inputs
from seqtool.config import Config, ModelConfig
from seqtool.errors import ConfigError, DataError
from seqtool.report.console import print_opening, results_console, say
from seqtool.report.figures import printable
from seqtool.runtime.checkpoint_folder import METADATA, PROGRESS, is_checkpoint
from seqtool.runtime.files import atomic_folder, read_json, write_json
from seqtool.runtime.folder import is_output
from seqtool.runtime.hub import check_model, split_adapter, weights_fingerprint
from seqtool.runtime.lock import in_use, lock_run_dir
from seqtool.runtime.model_folder import carry_over
from seqtool.runtime.training_place import training_place
from seqtool.runtime.world import World


def run(config: Config, world: World, path: Path) -> int:
    check_model(config.model)
    world.on_main(lambda: _export(config, path))  # there is no work to share
    return 0


def _export(config: Config, path: Path) -> None:
    source, target = split_adapter(config.model), path.resolve()
    as_adapter = bool(source.adapter) and not config.export.merge
    if as_adapter and is_checkpoint(source.path):
        raise ConfigError(
            f"The base of {source.adapter} is the checkpoint {source.path}, which peft cannot "
            "read. Add export.merge=true."
        )
    if _is_finished(config, target):
        kept = (
            f"{path} already holds an export of these weights. If their tokenizer or template "
            "has changed since, add output.overwrite=true."
        )
        results_console().print(printable(kept), soft_wrap=True)
        return
    _check_target(config, path)
    if config.export.merge and not source.adapter:
        say(f"Warning: export.merge has no effect, as {source.path} has no adapter.", "yellow")
    print_opening(
        {"model": str(source.path)} | ({"adapter": source.adapter} if source.adapter else {})
    )
    with _alone_at(target):
        record = _record(config)
        with atomic_folder(target, World()) as folder:
            _write(config, source, folder)
            sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
            sizes.pop("README.md", None)  # peft's is blank, and the user may write their own
            write_json(folder / "export.json", record | {"files": sizes})
            size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
            _check_target(config, path)  # again, as loading may have taken minutes
            carry_over(target, folder)
    kind = "adapter" if as_adapter else "merged model" if source.adapter else "model"
    loader = "peft" if as_adapter else "transformers"
    summary = f"{config.export.dtype}, {size / 1e6:,.1f} MB"
    results_console().print(
        printable(f"Wrote the {kind} to {path} ({summary}), for {loader} to load."), soft_wrap=True
    )


def _is_finished(config: Config, target: Path) -> bool:
    """Whether `target` holds this very export, so that a repeated sweep can pass over it."""
    # The weights' fingerprint does not cover a tokenizer or template from elsewhere.
    if config.output.overwrite or config.model.tokenizer or config.model.chat_template:
        return False
    try:
        stored = read_json(target / "export.json")
    except DataError:
        return False
    wanted = _record(config)
    return (
        stored.get("export") == wanted["export"]
        and stored.get("provenance", {}).get("model") == wanted["provenance"]["model"]
        and all(
            (target / name).is_file() and (target / name).stat().st_size == size
            for name, size in stored["files"].items()
        )
    )


def _check_target(config: Config, path: Path) -> None:
    target = path.resolve()
    if Path.cwd().is_relative_to(target) or os.path.ismount(target):
        raise ConfigError(
            f"output.dir: export replaces its whole folder, and {target} is a mount point or "
            f"holds the current folder. Name one inside it, such as {path / 'release'}."
        )
    for place in filter(os.path.exists, model_inputs(config.model)):
        read = Path(place).resolve()
        if read.is_relative_to(target) or (is_checkpoint(place) and target.is_relative_to(read)):
            raise ConfigError(
                f"The export would replace {place}, which it needs. Change output.dir."
            )
    if owner := _trainers_folder(target):
        raise ConfigError(
            f"output.dir: {owner} belongs to a training run. An export there could be "
            "taken for one of its steps, or be deleted with them. Choose a folder outside it."
        )
    held = sorted(entry.name for entry in target.iterdir()) if target.is_dir() else []
    if held and not config.output.overwrite:
        raise ConfigError(
            f"{path} is not empty: it holds {held[-1]}. Choose another output.dir, or add "
            "output.overwrite=true to replace the model there and keep the other files."
        )
    if ".lock" in held and in_use(target):
        raise ConfigError(f"{path} is in use by another run. Choose another output.dir.")


def _trainers_folder(target: Path) -> Path | None:
    """The checkpoint, or the run's `model/` or `checkpoints/`, that `target` is or lies in."""
    if (target / "trainer_state.json").is_file():
        return target
    for folder in (target, *target.parents):
        is_own = folder.name in ("model", "checkpoints") and is_output(folder)
        if is_own or all((folder / name).is_file() for name in (PROGRESS, METADATA)):
            return folder
    return None


@contextmanager
def _alone_at(target: Path) -> Iterator[None]:
    """Keep a second export out of `target`. The lock lies beside it, so that it is not exported."""
    holder = target.with_name(f".{target.name}.exporting")
    with lock_run_dir(holder, World()):
        try:
            yield
        finally:
            shutil.rmtree(holder, ignore_errors=True)


def _record(config: Config) -> dict[str, Any]:
    model, place = config.model, training_place(config.model)
    origin = {"path": model.path, "adapter": model.adapter, "training": place and asdict(place)}
    origin |= {"tokenizer": model.tokenizer, "chat_template": model.chat_template}
    origin["revision"] = weights_fingerprint(model, config.seed)
    versions = {name: version(name) for name in ("seqtool", "torch", "transformers", "peft")}
    return {"export": asdict(config.export), "provenance": {"model": origin, "versions": versions}}


def _write(config: Config, source: ModelConfig, folder: Path) -> None:
    import torch

    from seqtool.data.tokenize.vocabulary import load_vocabulary
    from seqtool.engine.loading import load_model
    from seqtool.engine.precision import choose_precision
    from seqtool.training.adapter_base import name_base
    from seqtool.training.export import base_of, write_companions, write_weights
    from seqtool.training.release import merged, narrow

    cpu, vocabulary = torch.device("cpu"), load_vocabulary(config.model)
    model = load_model(source, torch.float32, cpu, seed=config.seed)
    if source.adapter and not config.export.merge:
        name_base(model, source)
    elif getattr(model, "is_quantized", False):
        raise ConfigError(
            f"{source.path} is quantised, so it has no fp32 weights to merge into or to convert. "
            "Use the model that it was made from."
        )
    elif source.adapter:
        model = merged(model, source.adapter)
    dtype = choose_precision(config.export.dtype, cpu).weights
    narrow(model, source, dtype)
    write_weights(model, folder)
    write_companions(vocabulary, getattr(base_of(model), "generation_config", None), folder)
    if vocabulary.tokenizer is None:
        say("The model has no tokenizer to export. model.tokenizer names one.", "yellow")
