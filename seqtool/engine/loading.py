"""Load a model's weights, with its adapter."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from seqtool.config import ModelConfig
from seqtool.data.tokenize.vocabulary import load_config
from seqtool.engine import assembly
from seqtool.engine.accounting import account_for_model, some_tensors
from seqtool.engine.adapters import check_adapter, rewrites_base, with_adapter
from seqtool.engine.compressed_tensors import check_gradients_pass, decompress, on_this_rank_alone
from seqtool.engine.gguf_weights import check_tensors_fit, gguf_options
from seqtool.engine.hub_kernels import downloads_refused, stays_quantised, use_installed_code
from seqtool.engine.precision import narrower_precision
from seqtool.errors import ConfigError, either
from seqtool.messages import warn
from seqtool.models.checkpoint_adapter import in_peft_format
from seqtool.models.checkpoint_folder import Checkpoint, is_checkpoint, read_checkpoint
from seqtool.models.checkpoint_tensors import StoredTensors
from seqtool.models.gguf_config import gguf_doubt
from seqtool.models.gguf_file import gguf_alone, is_gguf
from seqtool.models.hub import explained
from seqtool.models.model_record import is_on_trained_base, record_file, run_record
from seqtool.models.source import (
    check_bases,
    described_by,
    hub_options,
    split_adapter,
    without_adapter,
)
from seqtool.runtime.world import World


def load_model(
    source: ModelConfig,
    dtype: torch.dtype,
    device: torch.device,
    trainable: bool = False,
    world: World | None = None,
    sharded: bool = False,
    seed: int = 0,
) -> Any:
    """The model in eval mode. Without `trainable`, an adapter is frozen.

    A `sharded` model cannot run until it has been through `shard_weights`. `seed` is for
    `model.init=random`.
    """
    source, world = split_adapter(source), world or World()
    if trainable and is_gguf(source.path):
        raise ConfigError(
            f"{source.path} is a GGUF file, which cannot be trained. Train the original, or the "
            "folder that `seqtool export` makes of this file."
        )
    checkpoint, trained = read_checkpoint(source.path), read_checkpoint(source.adapter)
    proven = trained is not None or is_on_trained_base(source)
    if source.init != "random" and (checkpoint or proven):
        world.on_main(lambda: check_bases(source))
        for each in filter(None, (checkpoint, trained)):
            world.on_each(partial(_verify, each, world))
    smaller = ["train.lora.rank=16"] if trainable else narrower_precision(dtype, device)
    advice = either([*smaller, "more ranks" if sharded else "parallel=fsdp"])
    with in_peft_format(source) as source:
        # Training may start from an untrained adapter, and what seqtool trained is as it was left.
        may_be_idle = trainable or trained is not None or _is_saved_by_seqtool(source.adapter)
        if trainable and source.init != "random":
            check_gradients_pass(load_config(source), str(source.path))
        if source.adapter:
            with world.at_own_pace():
                check_adapter(source, may_be_idle)
        base = _Base(source, dtype, device, world, sharded, advice)
        if source.init == "random":
            model = base.at_random(seed)
        else:
            model = base.of_checkpoint(checkpoint) if checkpoint else base.pretrained()
        model.name_or_path = model.config.name_or_path = str(source.path)
        if source.adapter:
            model = with_adapter(model, source, trainable, world, sharded, proven, may_be_idle)
    return model.eval()


def _is_saved_by_seqtool(adapter: str | None) -> bool:
    """Whether the folder is an export, a run's `model/` or a checkpoint's `adapter/`."""
    if adapter is None or not Path(adapter).is_dir():
        return False
    folder = Path(adapter).resolve()
    return bool(record_file(folder) or run_record(folder) or is_checkpoint(str(folder.parent)))


def _verify(checkpoint: Checkpoint, world: World) -> None:
    """Each rank reads its share of the files."""
    checkpoint.verify(sorted(checkpoint.checksums)[world.rank :: world.size])
    if not checkpoint.checksums and world.is_main:
        StoredTensors(checkpoint.path).check_pieces()


@dataclass
class _Base:
    """The three ways to a model without its adapter. Every rank takes the same one."""

    source: ModelConfig
    dtype: torch.dtype
    device: torch.device
    world: World
    sharded: bool
    advice: str  # for when memory runs out

    @property
    def home(self) -> torch.device:
        return torch.device("cpu") if self.sharded else self.device

    def pretrained(self) -> Any:
        path = str(described_by(self.source).path)
        with self._loading() as config, self._files() as (folder, options), self._cutting(config):
            model, report = assembly.auto_class(config).from_pretrained(
                folder,
                config=config,
                dtype=self.dtype,
                device_map=None if self.home.type == "cpu" else self.home,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # they are refused below, by name
                use_kernels=False,
                **options,
            )
        unused = account_for_model(model, report, path)
        with self.world.at_own_pace(), explained(path, self.advice):
            decompress(model)
        if unused and self.world.is_main:
            warn(f"{path} holds {some_tensors(unused)} that scores do not depend on.")
        if self.sharded:
            from seqtool.engine.sharding import tie_equal_weights

            tie_equal_weights(model, self.world)
        return model

    def of_checkpoint(self, checkpoint: Checkpoint) -> Any:
        """An old checkpoint lacks what did not learn, so it is laid over the model it began as."""
        from transformers import GenerationConfig

        model = self.pretrained() if checkpoint.old else None
        with self._loading() as config:
            if model is None:
                model = assembly.skeleton(config, self.source, self.dtype)
            with self._cutting(config):
                stored = StoredTensors(checkpoint.path)
                assembly.fill_from_checkpoint(model, stored, str(checkpoint.path), self.home)
            if file := checkpoint.generation_config:
                model.generation_config = GenerationConfig.from_pretrained(file.parent)
        return model

    def at_random(self, seed: int) -> Any:
        group = self.world.patient_group()
        with self._loading() as config:
            model = assembly.skeleton(config, self.source, self.dtype)
            with self._cutting(config):
                assembly.fill_at_random(model, self.source, seed, self.home, group)
        return model

    @contextmanager
    def _loading(self) -> Iterator[Any]:
        """Gives the config, and explains any failure of the block."""
        source, files = self.source, described_by(self.source)
        with self.world.at_own_pace(), explained(str(files.path), self.advice):
            config = load_config(source)
            if getattr(config, "is_encoder_decoder", False):
                raise ConfigError(
                    f"{source.path} is an encoder-decoder, not a causal language model."
                )
            use_installed_code(config, source)
            with downloads_refused(source), on_this_rank_alone(config):
                yield config

    @contextmanager
    def _files(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Where `from_pretrained` finds the weights, and its options for them."""
        files = described_by(self.source)
        if not is_gguf(files.path):
            with without_adapter(files) as folder:
                yield folder, hub_options(files)
            return
        check_tensors_fit(empty_model(files), files)
        if (doubt := gguf_doubt(files)) and self.world.is_main:
            warn(doubt)
        with gguf_alone(files) as (folder, name):
            yield folder, gguf_options(name)

    @contextmanager
    def _cutting(self, config: Any) -> Iterator[None]:
        with ExitStack() as stack:
            if self.sharded and not (stays_quantised(config) or rewrites_base(self.source.adapter)):
                from seqtool.engine.sharding import keeping_only_shards

                stack.enter_context(keeping_only_shards(self.device))
            yield


def empty_model(source: ModelConfig) -> Any:
    """The base model on the meta device: its layers and shapes, with no weight read."""
    with explained(str(source.path)), downloads_refused(source):
        config = load_config(split_adapter(source))
        use_installed_code(config, source)
        with torch.device("meta"):
            return assembly.auto_class(config).from_config(
                config, trust_remote_code=source.trust_remote_code
            )
