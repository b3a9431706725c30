"""Load a model's weights, and shard them where asked."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from seqtool.config.model import ModelConfig
from seqtool.errors import ConfigError, counted
from seqtool.runtime.hub import explained, hub_options, split_adapter


def load_model(
    source: ModelConfig, dtype: torch.dtype, device: torch.device, trainable: bool = False
) -> Any:
    """The model in eval mode, with its adapter. `trainable` leaves the adapter unfrozen."""
    import transformers

    source = split_adapter(source)
    with explained(str(source.path)):
        config = transformers.AutoConfig.from_pretrained(source.path, **hub_options(source))
        if getattr(config, "is_encoder_decoder", False):
            raise ConfigError(f"{source.path} is an encoder-decoder, not a causal language model.")
        sees = getattr(config, "vision_config", None) is not None
        sees = sees and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        auto = (
            transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        )
        model, report = auto.from_pretrained(
            source.path,
            config=config,
            dtype=dtype,
            device_map=None if device.type == "cpu" else device,
            output_loading_info=True,
            **hub_options(source),
        )
    # transformers would fill these with random numbers, and every score would be silently wrong.
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(
            f"{source.path} lacks {counted(len(missing), 'weight')} of a {type(model).__name__}, "
            f"such as {missing[0]}. Is it a whole causal language model?"
        )
    if source.adapter:
        from peft import PeftModel

        with explained(source.adapter):
            model = PeftModel.from_pretrained(
                model, source.adapter, is_trainable=trainable, torch_device=str(device)
            )
    return model.eval()


def shard_weights(root: nn.Module, layers: list[nn.Module], device: torch.device) -> None:
    """Split the weights over all ranks. They move from the host to `device` a layer at a time."""
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    assert dist.group.WORLD is not None
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    for module in (*layers, root):
        fully_shard(module, mesh=mesh)
