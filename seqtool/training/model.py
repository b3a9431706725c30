"""Load a model for training, and write the trained one for transformers or peft to load."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqtool.config import Config, ModelConfig
from seqtool.engine.engine import Engine
from seqtool.engine.loading import load_model
from seqtool.engine.precision import Precision, choose_precision
from seqtool.errors import ConfigError
from seqtool.runtime.files import whole_folder
from seqtool.runtime.hub import split_adapter
from seqtool.runtime.world import World
from seqtool.training.weights import reshard
from seqtool.types import Vocabulary


def trains_adapter(config: Config) -> bool:
    return config.train.lora.rank is not None or split_adapter(config.model).adapter is not None


def training_precision(config: Config, device: torch.device) -> Precision:
    """Weights that learn are fp32: in 16 bits, a small update would round to nothing."""
    asked = choose_precision(config.precision.name, device)
    autocast = None if asked.compute == torch.float32 else asked.compute
    # peft keeps an adapter in fp32 over a narrower base.
    return Precision(
        asked.name, asked.weights if trains_adapter(config) else torch.float32, autocast
    )


def load_trainable(
    config: Config, precision: Precision, device: torch.device, world: World
) -> Engine:
    sharded = config.parallel.shard_weights and world.size > 1
    home = torch.device("cpu") if sharded else device
    model = load_model(config.model, precision.weights, home, trainable=True)
    if config.train.lora.rank is not None:
        model = _with_lora(model, config)
    if trains_adapter(config):
        _name_base(model, split_adapter(config.model))
        for weight in model.parameters():
            if weight.requires_grad:  # peft leaves an adapter's `modules_to_save` in 16 bits
                weight.data = weight.data.float()
    elif getattr(model, "is_quantized", False):  # only its few plain weights would learn
        raise ConfigError(
            f"{config.model.path} is quantised, so its weights cannot be trained. "
            "Use the model that it was made from, or add train.lora.rank=16."
        )
    engine = Engine(
        model, precision, device, config.collator, config.chunk.size, config.parallel, world
    )
    if sharded:
        _sum_gradients(engine)
    if config.train.activation_checkpointing:
        _recompute_layers(engine)
    model.train(config.objective.name != "dpo")  # DPO compares with scores made without dropout
    return engine


def _with_lora(model: Any, config: Config) -> Any:
    from peft import LoraConfig, get_peft_model

    lora = config.train.lora
    assert lora.rank is not None
    settings = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=lora.modules or "all-linear",
    )
    torch.manual_seed(config.seed % 2**64)  # every rank starts from the same adapter
    try:
        model = get_peft_model(model, settings)
    except ValueError as error:
        raise ConfigError(f"train.lora.modules: {error}") from error
    # peft is content if any one name matches.
    for name in lora.modules or ():
        if not any(f".{found}".endswith(f".{name}") for found in model.targeted_module_names):
            raise ConfigError(f"train.lora.modules: the model has no layer named '{name}'.")
    return model


def _name_base(model: Any, source: ModelConfig) -> None:
    """The adapter must name the base that it learns on now, as found from any working folder."""
    settings, base = model.active_peft_config, Path(str(source.path))
    settings.base_model_name_or_path = str(base.resolve()) if base.is_dir() else source.path
    settings.revision = source.revision


def _sum_gradients(engine: Engine) -> None:
    """FSDP would average them, and the loss is already divided by the global count."""
    from torch.distributed.fsdp import FSDPModule

    for module in engine.backbone.root.modules():
        if isinstance(module, FSDPModule):
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
            module.set_reduce_scatter_unused_params(True)  # as when only one rank has images


def _recompute_layers(engine: Engine) -> None:
    """transformers' own switch works only in train mode, which would turn DPO's dropout on."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    modules = engine.backbone.model.modules()
    layers = {m for m in modules if isinstance(m, GradientCheckpointingLayer)}
    layers.update(engine.backbone.anatomy.layers)
    if not layers:
        raise ConfigError("train.activation_checkpointing: this model's layers cannot be found.")
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def export(engine: Engine, vocabulary: Vocabulary, folder: Path, world: World) -> None:
    """Every rank calls this. `folder` appears whole, with the tokenizer, template and processor."""
    model = engine.backbone.model
    is_adapter = model is not engine.backbone.anatomy.inner
    options: dict[str, Any] = {"save_embedding_layers": False} if is_adapter else {}
    if engine.sharded:
        options["state_dict"] = _gathered(engine, is_adapter, world)

    def write() -> None:
        with whole_folder(folder, World()) as partial_folder:
            model.save_pretrained(partial_folder, **options)
            if vocabulary.processor is not None:
                # The tokenizer's template is the one that the data went through.
                vocabulary.processor.chat_template = vocabulary.tokenizer.chat_template
                vocabulary.processor.save_pretrained(partial_folder)
            if vocabulary.tokenizer is not None:
                vocabulary.tokenizer.save_pretrained(partial_folder)

    world.on_main(write)


def _gathered(engine: Engine, only_trained: bool, world: World) -> dict[str, Tensor]:
    """The whole weights in rank 0's host memory. One at a time passes through the devices."""
    reshard(engine)
    whole: dict[int, Tensor] = {}  # by identity, so that tied weights stay tied
    state = {}
    for name, value in engine.backbone.model.state_dict(keep_vars=True).items():
        if only_trained and not value.requires_grad:
            continue
        if id(value) not in whole:
            tensor = value.detach()
            tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            whole[id(value)] = tensor.cpu() if world.is_main else torch.empty(0)
        state[name] = whole[id(value)]
    return state
