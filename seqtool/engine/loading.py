"""Load a model's weights, with its adapter."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from seqtool.config import ModelConfig
from seqtool.engine.hub_kernels import downloads_refused, stays_quantised, use_installed_code
from seqtool.engine.precision import narrower_precision
from seqtool.errors import ConfigError, counted, either
from seqtool.runtime.hub import explained, hub_options, split_adapter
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
    home = torch.device("cpu") if sharded else device
    smaller = ["train.lora.rank=16"] if trainable else narrower_precision(dtype, device)
    advice = either([*smaller, "more ranks" if sharded else "parallel=fsdp"])
    with world.at_own_pace(), explained(str(source.path), advice), ExitStack() as stack:
        config = transformers.AutoConfig.from_pretrained(source.path, **hub_options(source))
        if getattr(config, "is_encoder_decoder", False):
            raise ConfigError(f"{source.path} is an encoder-decoder, not a causal language model.")
        use_installed_code(config, source)
        stack.enter_context(downloads_refused(source))
        if sharded and not stays_quantised(config) and not _rewrites_base(source.adapter):
            from seqtool.engine.sharding import keeping_only_shards

            stack.enter_context(keeping_only_shards(device))
        model, report = _auto_class(config).from_pretrained(
            source.path,
            config=config,
            dtype=dtype,
            device_map=None if home.type == "cpu" else home,
            output_loading_info=True,
            use_kernels=False,
            **hub_options(source),
        )
    # transformers would fill these with random numbers, and every score would be silently wrong.
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(
            f"{source.path} lacks {counted(len(missing), 'weight')} of a {type(model).__name__}, "
            f"such as {missing[0]}. Is it a whole causal language model?"
        )
    if sharded:
        from seqtool.engine.sharding import make_whole, tie_equal_weights

        tie_equal_weights(model, world)
        with world.at_own_pace():
            replaced = _replaced_by(source.adapter)
        make_whole(model, replaced)
    if source.adapter:
        from peft import PeftModel

        with world.at_own_pace(), explained(source.adapter):
            model = PeftModel.from_pretrained(
                model, source.adapter, is_trainable=trainable, torch_device=str(home)
            )
    return model.eval()


def _auto_class(config: Any) -> Any:
    import transformers

    sees = getattr(config, "vision_config", None) is not None
    if sees and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _rewrites_base(adapter: str | None) -> bool:
    """Whether loading the adapter may compute with the base's weights, as PiSSA's does."""
    if adapter is None:
        return False
    from peft import PeftConfig

    with explained(adapter):
        settings = PeftConfig.from_pretrained(adapter)
    return getattr(settings, "init_lora_weights", None) not in (True, False, "gaussian", "eva")


def _replaced_by(adapter: str | None) -> set[str]:
    """The names in an adapter's file, as the base has them: it may hold a head, or biases."""
    if adapter is None:
        return set()
    from peft import load_peft_weights

    with explained(adapter):
        stored = load_peft_weights(adapter, device="cpu")
    return {name.removeprefix("base_model.model.").replace(".base_layer", "") for name in stored}
