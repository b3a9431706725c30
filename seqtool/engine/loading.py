"""Load a model's weights, with its adapter."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from typing import Any

import torch

from seqtool.config import ModelConfig
from seqtool.engine.accounting import account_for_model, some_tensors
from seqtool.engine.adapters import rewrites_base, with_adapter
from seqtool.engine.hub_kernels import downloads_refused, stays_quantised, use_installed_code
from seqtool.engine.precision import narrower_precision
from seqtool.errors import ConfigError, either
from seqtool.runtime.hub import (
    explained,
    hub_options,
    split_adapter,
    unread_shards,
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
) -> Any:
    """The model in eval mode. Without `trainable`, an adapter is frozen.

    A `sharded` model cannot run until it has been through `shard_weights`.
    """
    import transformers

    source, world = split_adapter(source), world or World()
    path, log = str(source.path), logging.getLogger("seqtool")
    home = torch.device("cpu") if sharded else device
    smaller = ["train.lora.rank=16"] if trainable else narrower_precision(dtype, device)
    advice = either([*smaller, "more ranks" if sharded else "parallel=fsdp"])
    with world.at_own_pace(), explained(path, advice), ExitStack() as stack:
        config = transformers.AutoConfig.from_pretrained(source.path, **hub_options(source))
        if getattr(config, "is_encoder_decoder", False):
            raise ConfigError(f"{source.path} is an encoder-decoder, not a causal language model.")
        use_installed_code(config, source)
        stack.enter_context(downloads_refused(source))
        if sharded and not stays_quantised(config) and not rewrites_base(source.adapter):
            from seqtool.engine.sharding import keeping_only_shards

            stack.enter_context(keeping_only_shards(device))
        model, report = _auto_class(config).from_pretrained(
            stack.enter_context(without_adapter(path)),
            config=config,
            dtype=dtype,
            device_map=None if home.type == "cpu" else home,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are refused below, by name
            use_kernels=False,
            **hub_options(source),
        )
    model.name_or_path = model.config.name_or_path = path
    if (unused := account_for_model(model, report, path)) and world.is_main:
        log.warning("%s holds %s that scores do not depend on.", path, some_tensors(unused))
    if (shards := unread_shards(path)) and world.is_main:
        log.warning("%s is read from model.safetensors, and not from %s.", path, either(shards))
    if sharded:
        from seqtool.engine.sharding import tie_equal_weights

        tie_equal_weights(model, world)
    if source.adapter:
        model = with_adapter(model, source, trainable, world, sharded)
    return model.eval()


def _auto_class(config: Any) -> Any:
    import transformers

    sees = getattr(config, "vision_config", None) is not None
    if sees and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def empty_model(source: ModelConfig) -> Any:
    """The base model on the meta device: its layers and shapes, with no weight read."""
    import transformers

    with explained(str(source.path)), downloads_refused(source):
        config = transformers.AutoConfig.from_pretrained(source.path, **hub_options(source))
        use_installed_code(config, source)
        with torch.device("meta"):
            return _auto_class(config).from_config(
                config, trust_remote_code=source.trust_remote_code
            )
