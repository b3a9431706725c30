"""`seqtool export`: write a checkpoint, an adapter or a model as a folder for other tools.

The files are written to a hidden folder beside output.dir, which is renamed once it is complete.
"""

from __future__ import annotations

import gc
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqtool.config import Config, ModelConfig
from seqtool.errors import ConfigError, DataError, SeqtoolError
from seqtool.messages import printable, say, warn
from seqtool.models.checkpoint_folder import METADATA, PROGRESS, describe_base, is_checkpoint
from seqtool.models.model_folder import carry_over
from seqtool.models.model_record import EXPORT_RECORD, STARTING_MODELS, folder_checksums
from seqtool.models.source import check_model, split_adapter, weights_fingerprint
from seqtool.models.training_place import training_place
from seqtool.prepare.checks import model_inputs
from seqtool.report.console import print_opening, results_console
from seqtool.runs.lock import in_use, lock_run_dir
from seqtool.runs.outputs import is_output
from seqtool.runtime.files import atomic_folder, damaged_files, read_json, write_json
from seqtool.runtime.world import World
from seqtool.training.adapter_base import AdapterBase
from seqtool.training.starting_models import (
    keep_models,
    kept_base,
    may_be_deleted,
    model_before_training,
    recorded_start,
)
from seqtool.types import TokenizerInfo

if TYPE_CHECKING:
    import torch

    from seqtool.training.rounding import Probe
    from seqtool.training.source_files import SourceFiles

_LEAST_SHARE_LEFT = 0.5  # of what training changed, once the weights are rounded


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
    stored = _export_of_same_weights(config, target)
    if stored is None:
        _check_target(config, path)

    from seqtool.data.tokenize.vocabulary import load_vocabulary
    from seqtool.training.source_files import SourceFiles

    vocabulary = load_vocabulary(config.model)
    if stored is not None:
        if _has_source_files(config, path, stored, SourceFiles(source, vocabulary), vocabulary):
            kept = f"{path} already holds an export of these weights."
            results_console().print(printable(kept), soft_wrap=True)
            return
        say(f"An earlier release changed the config or tokenizer in {path}. It is written again.")
        config = replace(config, output=replace(config.output, overwrite=True))
        _check_target(config, path)
    if config.export.merge and not source.adapter:
        warn(f"Warning: export.merge has no effect, as {source.path} has no adapter.")
    print_opening(
        {"model": str(source.path)} | ({"adapter": source.adapter} if source.adapter else {})
    )

    with _alone_at(target):
        record = _record(config)
        model, share = _rounded_model(config, source, vocabulary.size)
        files = SourceFiles(source, vocabulary)
        record |= {"effect_left": share, "window": vocabulary.trained_window}
        record["source_files"] = files.digest()
        with atomic_folder(target, World()) as folder:
            fingerprint = record["provenance"]["model"]["revision"]
            if as_adapter:
                record["base"] = _secure_base(model, source, fingerprint, folder, target)
            else:
                record["start"] = _described_start(source, fingerprint, target)
            _write(model, files, folder)
            record["files"] = {file.name: file.stat().st_size for file in folder.iterdir()}
            write_json(folder / EXPORT_RECORD, record | {"checksums": folder_checksums(folder)})
            size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
            _check_target(config, path)  # again, as loading may have taken minutes
            carry_over(target, folder)

    if vocabulary.tokenizer is None:
        warn("The model has no tokenizer to export. model.tokenizer names one.")
    kind = "adapter" if as_adapter else "merged model" if source.adapter else "model"
    loader = "peft" if as_adapter else "transformers"
    summary = f"{config.export.dtype}, {size / 1e6:,.1f} MB"
    lines = [f"Wrote the {kind} to {path} ({summary}), for {loader} to load."]
    if share is not None:
        lines.append(_share_in_words(config, source, share))
    for line in lines:
        results_console().print(printable(line), soft_wrap=True)


def _export_of_same_weights(config: Config, target: Path) -> dict[str, Any] | None:
    """The record in `target`, if this export is there and whole. A repeated sweep passes it by."""
    if config.output.overwrite:
        return None
    try:
        stored = read_json(target / EXPORT_RECORD)
    except DataError:
        return None
    wanted = _record(config)
    if stored.get("export") != wanted["export"]:
        return None
    if stored.get("provenance", {}).get("model") != wanted["provenance"]["model"]:
        return None
    if "checksums" in stored:
        # peft's README.md is a blank form, which the user may have filled in.
        if set(damaged_files(target, stored["checksums"])) - {target / "README.md"}:
            return None
        return stored
    for name, size in stored["files"].items():  # An earlier release noted only the sizes.
        if not (target / name).is_file() or (target / name).stat().st_size != size:
            return None
    return stored


def _has_source_files(
    config: Config, path: Path, stored: dict[str, Any], files: SourceFiles, source: TokenizerInfo
) -> bool:
    """False for an earlier release's export that lost a part of its config or tokenizer."""
    from seqtool.data.tokenize.vocabulary import load_vocabulary, tokenizer_fingerprint

    if "source_files" in stored:
        if stored["source_files"] != files.digest():
            raise ConfigError(
                f"{path} holds an export of these weights, but their tokenizer, template or "
                "generation settings have changed since. Choose another output.dir, or add "
                "output.overwrite=true."
            )
        return True
    exported = load_vocabulary(
        ModelConfig(str(path), trust_remote_code=config.model.trust_remote_code)
    )
    has_same_tokenizer = tokenizer_fingerprint(exported) == tokenizer_fingerprint(source)
    return has_same_tokenizer and files.has_config_keys(path)


def _check_target(config: Config, path: Path) -> None:
    target = path.resolve()
    if Path.cwd().is_relative_to(target) or os.path.ismount(target):
        raise ConfigError(
            f"output.dir: export replaces its whole folder, and {target} is a mount point or "
            f"holds the current folder. Name one inside it, such as {path / 'release'}."
        )
    if target.exists() and not target.is_dir():
        raise ConfigError(f"output.dir: {path} is a file. Name a folder.")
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
    """The checkpoint, or the folder that a run keeps models in, that `target` is or lies in."""
    if (target / "trainer_state.json").is_file():
        return target
    for folder in (target, *target.parents):
        is_own = folder.name in ("model", "checkpoints", STARTING_MODELS) and is_output(folder)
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


def _rounded_model(config: Config, source: ModelConfig, size: int) -> tuple[Any, float | None]:
    """The model as it is stored, and the share of its training's effect that rounding has left.

    `size` is its vocabulary's. The share is None in fp32, and where the model before training is
    not known.
    """
    import torch

    from seqtool.engine.precision import choose_precision
    from seqtool.training import rounding
    from seqtool.training.merging import merged

    dtype = choose_precision(config.export.dtype, torch.device("cpu")).weights
    # This comes first, so that the two models are never in memory together.
    untrained = _probe_before_training(config, source, dtype, size)
    model = _load(config, source)
    if source.adapter and config.export.merge:
        model = merged(model, source.adapter)
    dtypes, share = rounding.stored_dtypes(model, source, dtype), None
    if untrained is None:
        rounding.round_weights(model, dtypes)
    else:
        size = untrained.exact.shape[-1]
        exact = rounding.probe_logprobs(model, size)
        rounding.round_weights(model, dtypes)
        trained = rounding.Probe(exact, rounding.probe_logprobs(model, size))
        share = rounding.share_left(untrained, trained)
    if share is not None and share < _LEAST_SHARE_LEFT:
        advice = "Use export.dtype=fp32"
        if source.adapter and config.export.merge:
            advice += ", or leave out export.merge to write the adapter alone"
        raise ConfigError(
            f"{_share_in_words(config, source, share)} Most changes to the weights are smaller "
            f"than a step of {config.export.dtype}, and are rounded away. {advice}."
        )
    rounding.narrow(model, dtypes, dtype)
    return model, share


def _probe_before_training(
    config: Config, source: ModelConfig, dtype: torch.dtype, size: int
) -> Probe | None:
    from seqtool.training import rounding

    if config.export.dtype == "fp32":
        return None
    start = model_before_training(source)
    if start is None:
        return None
    try:
        model = _load(config, start)
    except SeqtoolError:
        if source.adapter:
            raise
        return None  # Whole weights can be exported without the model that they began as.
    if getattr(model, "is_quantized", False):  # It may not run on the CPU.
        return None
    size = min(size, model.config.get_text_config().vocab_size)  # An adapter may resize it.
    exact = rounding.probe_logprobs(model, size)
    if source.adapter and not config.export.merge:  # The base is not written, so not rounded.
        return rounding.Probe(exact, exact)
    rounding.round_weights(model, rounding.stored_dtypes(model, start, dtype))
    return rounding.Probe(exact, rounding.probe_logprobs(model, size))


def _share_in_words(config: Config, source: ModelConfig, share: float) -> str:
    whose = "the adapter's" if source.adapter else "the training's"
    return f"Rounding to {config.export.dtype} leaves {share:.0%} of {whose} effect on log-probs."


def _load(config: Config, source: ModelConfig) -> Any:
    import torch

    from seqtool.engine.loading import load_model

    gc.collect()  # An earlier model's modules form reference cycles, which hold its weights.
    model = load_model(source, torch.float32, torch.device("cpu"), seed=config.seed)
    writes_base = config.export.merge or not split_adapter(config.model).adapter
    if writes_base and getattr(model, "is_quantized", False):
        raise ConfigError(
            f"{source.path} is quantised, so it has no fp32 weights to merge into or to convert. "
            "Use the model that it was made from."
        )
    return model


def _secure_base(
    model: Any, source: ModelConfig, fingerprint: str, folder: Path, target: Path
) -> dict[str, Any]:
    """Name the adapter's base, and link it into `folder` if seqtool may delete it where it is.

    `folder` becomes `target`. Returns the base as export.json describes it.
    """
    if may_be_deleted(source.path):
        keep_models(folder / STARTING_MODELS, {"model": ModelConfig(source.path)})
    base = AdapterBase.of(source, fingerprint, target, kept_base(folder / STARTING_MODELS))
    base.name_in(model)
    return base.described(target)


def _described_start(source: ModelConfig, fingerprint: str, target: Path) -> dict[str, Any] | None:
    """The model before training, so that rounding is also measured if `target` is exported."""
    if source.adapter:
        return describe_base(target, str(source.path), fingerprint.partition("+")[0])
    start = recorded_start(source)
    if start is None:
        return None
    return describe_base(target, *start)


def _write(model: Any, files: SourceFiles, folder: Path) -> None:
    from seqtool.training.export import base_of, write_weights

    write_weights(model, folder)
    if base_of(model) is model:
        files.restore_config(model.config, folder)
    files.write_companions(getattr(base_of(model), "generation_config", None), folder)
