"""Load a model's weights, with its adapter."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from seqtool.data.tokenize.vocabulary import load_config
from seqtool.engine import assembly, bitsandbytes
from seqtool.engine.accounting import account_for_model, some_tensors
from seqtool.engine.adapters import AdapterLoader
from seqtool.engine.compressed_tensors import check_gradients_pass, decompress, on_this_rank_alone
from seqtool.engine.hub_kernels import (
    downloads_refused,
    quantisation_settings,
    stays_quantised,
    use_installed_code,
)
from seqtool.engine.precision import narrower_precision
from seqtool.errors import ConfigError, either
from seqtool.messages import warn
from seqtool.models.checkpoint import Checkpoint
from seqtool.models.checkpoint_tensors import StoredTensors, verify_share
from seqtool.models.source import ModelSource
from seqtool.runtime.world import World


def load_model(
    source: ModelSource,
    dtype: torch.dtype,
    device: torch.device,
    trainable: bool = False,
    world: World | None = None,
    sharded: bool = False,
    seed: int = 0,
) -> Any:
    """Every rank calls this, for a model in eval mode. Without `trainable`, an adapter is frozen.

    A `sharded` model cannot run until it has been through `shard_weights`. `seed` is for
    `model.init=random`.
    """
    world = world or World()
    if not source.is_random:
        _check_weights(source, trainable, world)
    remedies = ["train.lora.rank=16"] if trainable else narrower_precision(dtype, device)
    remedies.append("more ranks" if sharded else "parallel=fsdp")

    with ExitStack() as stack:
        adapter = None
        if source.adapter is not None:
            files = stack.enter_context(source.adapter.peft_files())
            with world.at_own_pace():
                adapter = AdapterLoader(source, files, trainable)
                adapter.check()
        # An adapter that computes with the base's weights as it loads needs them whole.
        keeps_only_shards = sharded and not (adapter is not None and adapter.rewrites_base)
        base = _BaseLoader(
            source, dtype, device, world, sharded, keeps_only_shards, either(remedies)
        )
        model = base.load(seed)
        model.name_or_path = source.path
        model.config.name_or_path = source.path
        if adapter is not None:
            model = adapter.apply_to(model, world, sharded)
    return model.eval()


def empty_model(source: ModelSource) -> Any:
    """Build the base model on the meta device: its layers and shapes, with no weight read."""
    with source.config.loading(), downloads_refused(source):
        config = load_config(source)
        use_installed_code(config, source)
        with torch.device("meta"):
            return assembly.auto_class(config).from_config(
                config, trust_remote_code=source.trust_remote_code
            )


def _check_weights(source: ModelSource, trainable: bool, world: World) -> None:
    """Refuse stored weights that are damaged, lie on another base, or cannot be trained."""
    if trainable:
        source.kind.check_trainable()
    world.on_main(source.check_bases)
    for checkpoint in source.checkpoints:
        world.on_each(partial(verify_share, checkpoint, world.rank, world.size))
    if trainable:
        check_gradients_pass(load_config(source), source.path)


@dataclass
class _BaseLoader:
    """Loads a model without its adapter. Every rank takes the same steps."""

    source: ModelSource
    dtype: torch.dtype
    device: torch.device
    world: World
    sharded: bool
    keeps_only_shards: bool  # Each weight is cut to this rank's shard as it arrives.
    less_memory: str  # This is advised when memory runs out.

    @property
    def home(self) -> torch.device:
        """The device that the weights are loaded to. FSDP moves them on from the host."""
        return torch.device("cpu") if self.sharded else self.device

    def load(self, seed: int) -> Any:
        if self.source.is_random:
            return self._at_random(seed)
        model = None
        if self.source.kind.has_pretrained_weights:
            model = self._pretrained()
        if self.source.kind.trained is not None:
            model = self._with_trained_tensors(model, self.source.kind.trained)
        return model

    def _pretrained(self) -> Any:
        source = self.source
        with self._loading() as config:
            self._check_files_fit(config)
            placing = self._placing_options(config)
            with (
                source.kind.pretrained_files(source.trust_remote_code) as (folder, options),
                self._sharding(config),
            ):
                model, report = assembly.auto_class(config).from_pretrained(
                    folder,
                    config=config,
                    dtype=self.dtype,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,  # They are refused below, by name.
                    use_kernels=False,
                    **placing,
                    **options,
                )
        report["mismatched_keys"] = [
            *report["mismatched_keys"],
            *bitsandbytes.mismatched_layers(model),
        ]
        unused = account_for_model(model, report, source.config.path)
        bitsandbytes.settle_layers(model)
        with self.world.at_own_pace(), source.config.loading(self.less_memory):
            decompress(model)
        if unused and self.world.is_main:
            warn(f"{source.config.path} holds {some_tensors(unused)} that scores do not depend on.")
        if self.sharded:
            from seqtool.engine.sharding import tie_equal_weights

            tie_equal_weights(model, self.world)
        return model

    def _placing_options(self, config: Any) -> dict[str, Any]:
        """Return the options of `from_pretrained` that say where and how the weights are kept."""
        source = self.source
        if source.quantize or quantisation_settings(config):
            bitsandbytes.import_without_downloads()
        if source.quantize is None:
            return {"device_map": None if self.home.type == "cpu" else self.home}
        if self.sharded and torch.__version__ < "2.12":  # Its FSDP takes no integer weights.
            raise ConfigError(
                f"parallel=fsdp needs torch 2.12 or later for a model in {source.quantize}. "
                "Upgrade torch, or use parallel=data."
            )
        empty = empty_model(source)
        note = bitsandbytes.check_experts(source, empty)
        if note and self.world.is_main:
            warn(note)
        return bitsandbytes.loading_options(source, empty, self.dtype, self.home)

    def _check_files_fit(self, config: Any) -> None:
        source = self.source
        unplaced = source.kind.unplaced_tensors(config)
        if unplaced:
            model_class = type(empty_model(source)).__name__
            raise ConfigError(
                f"{source.path} holds {some_tensors(unplaced)} that a {model_class} has no "
                "place for, so transformers cannot load this file."
            )
        doubt = source.kind.doubt()
        if doubt and self.world.is_main:
            warn(doubt)

    def _with_trained_tensors(self, model: Any, trained: Checkpoint) -> Any:
        """Lay the tensors over `model`. Where they are complete, `model` is None and is built."""
        from transformers import GenerationConfig

        with self._loading() as config:
            if model is None:
                model = assembly.skeleton(config, self.source, self.dtype)
            with self._sharding(config):
                stored = StoredTensors(trained.path)
                assembly.fill_from_checkpoint(model, stored, str(trained.path), self.home)
            generation_file = trained.generation_config
            if generation_file is not None:
                model.generation_config = GenerationConfig.from_pretrained(generation_file.parent)
        return model

    def _at_random(self, seed: int) -> Any:
        group = self.world.patient_group()
        with self._loading() as config:
            model = assembly.skeleton(config, self.source, self.dtype)
            with self._sharding(config):
                assembly.fill_at_random(model, self.source, seed, self.home, group)
        return model

    @contextmanager
    def _loading(self) -> Iterator[Any]:
        """Yield the config, let the ranks take their time, and explain any failure of the block."""
        source = self.source
        with self.world.at_own_pace(), source.config.loading(self.less_memory):
            config = load_config(source)
            if getattr(config, "is_encoder_decoder", False):
                raise ConfigError(
                    f"{source.path} is an encoder-decoder, not a causal language model."
                )
            use_installed_code(config, source)
            with downloads_refused(source), on_this_rank_alone(config):
                yield config

    def _sharding(self, config: Any) -> AbstractContextManager[Any]:
        """Return the context in which weights arrive. Quantised ones cannot be cut that early."""
        if not self.keeps_only_shards or self.source.quantize or stays_quantised(config):
            return nullcontext()
        from seqtool.engine.sharding import keeping_only_shards

        return keeping_only_shards(self.device)
