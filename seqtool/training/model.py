"""Load a model for training, and check that every trainable weight gets a gradient."""

from __future__ import annotations

import copy
import os
import re
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from seqtool.config import Config
from seqtool.engine.budget import needing_memory
from seqtool.engine.engine import Engine
from seqtool.engine.experts import autocast_experts
from seqtool.engine.hub_kernels import downloads_refused
from seqtool.engine.loading import empty_model, load_model
from seqtool.engine.precision import Precision
from seqtool.errors import ConfigError, counted
from seqtool.messages import warn
from seqtool.models.source import ModelSource
from seqtool.prepare.placement import trains_adapter
from seqtool.private_api.transformers import build_like, dtype_plan
from seqtool.runtime.world import World
from seqtool.training.lora import with_lora
from seqtool.training.model_files import has_adapter
from seqtool.training.objective_config import load_objective

# These modules run, but by design get no gradient from the loss: they pick keys for sparse
# attention, cut BLT's bytes into patches, and make BERT's summary of a sentence.
_OUTSIDE_THE_LOSS = ["indexer", "patcher", "pooler"]
_USUAL_RANK = 256  # Up to here, an adapter is small beside its base.


def load_trainable(
    source: ModelSource, config: Config, precision: Precision, device: torch.device, world: World
) -> Engine:
    """Load the model with its starting weights, with any adapter, and ready to learn."""
    if device.type == "cuda":  # A reference may just have been freed.
        torch.cuda.empty_cache()
    sharded = config.parallel.shard_weights and world.size > 1
    model = load_model(source, precision.weights, device, True, world, sharded, config.seed)
    _check_quantisation(model, source, config)
    if model.config.model_type == "reformer":
        raise ConfigError(
            f"{source.settings.path} is a Reformer, which can be scored but not trained: it learns "
            "only on rows that fill its chunks of attention exactly."
        )
    frozen, fp32_modules = _as_designed(model, precision.compute, source)
    for weight in frozen:
        weight.requires_grad_(False)
    if config.train.lora.rank is not None:
        with needing_memory("while making the adapter. Try a smaller train.lora.rank."):
            model = with_lora(model, config.train.lora, config.train.lora.rank, config.seed)
    if trains_adapter(source, config):
        for weight in model.parameters():
            if weight.requires_grad:  # peft leaves an adapter's `modules_to_save` in 16 bits.
                weight.data = weight.data.float()
    elif precision.autocast is not None:
        autocast_experts(model, precision.autocast, except_for=fp32_modules)
    _freeze(model, config.train.freeze or [])
    engine = Engine(
        model,
        precision,
        device,
        config.collator,
        config.chunk.size,
        config.parallel,
        world,
        fp32_modules,
    )
    if config.train.activation_checkpointing:
        _recompute_layers(engine)
    model.train(load_objective(config.objective).dropout)
    return engine


def check_lora_rank(
    source: ModelSource, config: Config, device: torch.device, world: World
) -> None:
    """Refuse an adapter that cannot fit, from the model's config alone.

    The operating system overcommits memory, so trying it would get the process killed.
    """
    rank = config.train.lora.rank
    if rank is None or rank <= _USUAL_RANK:
        return
    with torch.device("meta"):
        smallest = with_lora(empty_model(source), config.train.lora, 1, config.seed)
    # An adapter's size is proportional to its rank.
    weights = rank * sum(weight.numel() for weight in smallest.parameters() if weight.requires_grad)
    # Each weight is 4 bytes, as is its gradient and each of Adam's two moments.
    copies = 2 if config.train.optimizer == "sgd" else 4
    needed = 4 * weights * copies
    if config.parallel.shard_weights:
        needed //= world.size
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise ConfigError(
            f"train.lora.rank={rank} makes an adapter of {weights:,} weights. Training it needs "
            f"{needed // 10**9:,} GB, and this device has {memory // 10**9:,} GB of memory. "
            "Usual ranks are 8 to 64."
        )


def check_learning(engine: Engine, has_images: bool) -> set[str]:
    """Prove the fast paths' gradients, and refuse a model in which a weight gets none.

    Returns the trainable weights that this run has no use for, such as a vision tower on text.
    """
    with needing_memory(
        "in a backward pass over a few tokens. Try train.lora.rank=16, "
        "train.activation_checkpointing=true, or parallel=fsdp on more ranks."
    ):
        check = engine.prove_gradients()
    cut_off = [name for name in check.cut_off if not is_named(name, _OUTSIDE_THE_LOSS)]
    if cut_off:
        raise ConfigError(
            f"{_some(cut_off)} should learn, but no gradient reaches there, even without the "
            "fast paths. If that is meant, name the weights or their module in train.freeze."
        )
    # Images may use what text does not, and a few tokens do not visit every expert.
    unused = list(check.cut_off)
    if not has_images:
        unused += [name for name in check.idle if "expert" not in name]
    num_trainable = sum(weight.requires_grad for weight in engine.backbone.model.parameters())
    if len(unused) == num_trainable:
        raise ConfigError(
            f"Nothing would learn, as the loss does not depend on {_some(unused)}. "
            "See train.lora.modules and train.freeze."
        )
    if unused:
        warn(
            f"The loss does not depend on {_some(unused)}. train.freeze leaves them out, "
            "and saves memory."
        )
    if engine.sharded:
        from seqtool.engine.sharding import reduce_unused_gradients

        reduce_unused_gradients(engine.backbone.root)
    return set(unused)


def is_named(weight: str, names: list[str]) -> bool:
    """Say whether one of `names` is a whole part of the weight's dotted name."""
    return any(f".{name}." in f".{weight}." for name in names)


def _some(weights: list[str]) -> str:
    """Name the first of `weights`, and count the others."""
    if len(weights) == 1:
        return weights[0]
    return f"{weights[0]} and {counted(len(weights) - 1, 'other weight')}"


def _check_quantisation(model: Any, source: ModelSource, config: Config) -> None:
    if not getattr(model, "is_quantized", False):
        return
    if not trains_adapter(source, config):  # Only its few plain weights would learn.
        raise ConfigError(
            f"{source.settings.path} is quantised, so its weights cannot be trained. "
            "Use the model that it was made from, or add train.lora.rank=16."
        )
    if not model.hf_quantizer.is_trainable:
        advice = "Use the model that it was made from."
        if source.hub_kernels:
            advice = "Leave out model.hub_kernels, and it is dequantised."
        raise ConfigError(
            f"No gradient passes through the quantised layers of {source.settings.path}, so an "
            f"adapter would learn wrongly. {advice}"
        )


def _as_designed(
    model: Any, dtype: torch.dtype, source: ModelSource
) -> tuple[list[nn.Parameter], list[nn.Module]]:
    """Return the weights that the architecture never trains, and the modules it keeps in fp32.

    Loading erases both marks, so they are read from an empty copy that is made in `dtype`.
    """
    if has_adapter(model) or getattr(model, "is_quantized", False):
        return [], []  # All but the adapter is frozen.
    with torch.device("meta"), downloads_refused(source):
        empty = build_like(model, copy.deepcopy(model.config), dtype)
    patterns = [pattern.replace("*", ".*") for pattern in dtype_plan(empty, dtype)]
    designed = dict(empty.named_parameters())
    frozen = []
    fp32_modules = set()
    for name, weight in model.named_parameters():
        if name not in designed:
            continue
        if not designed[name].requires_grad:
            frozen.append(weight)
        if designed[name].dtype != dtype or any(re.search(pattern, name) for pattern in patterns):
            fp32_modules.add(name.rpartition(".")[0])
    return frozen, [model.get_submodule(name) for name in fp32_modules]


def _freeze(model: Any, names: list[str]) -> None:
    weights = dict(model.named_parameters(remove_duplicate=False))
    for name in names:
        matches = [weight for path, weight in weights.items() if is_named(path, [name])]
        if not matches:
            raise ConfigError(f"train.freeze: the model has no module or weight named '{name}'.")
        for weight in matches:
            weight.requires_grad_(False)
    if not any(weight.requires_grad for weight in weights.values()):
        raise ConfigError("train.freeze leaves no weight to train.")


def _recompute_layers(engine: Engine) -> None:
    """Checkpoint each layer's activations.

    transformers' own switch works only in train mode, which would also turn dropout on.
    """
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers = set(engine.backbone.model_info.layers)
    for module in engine.backbone.model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            layers.add(module)
    if not layers:
        raise ConfigError("train.activation_checkpointing: this model's layers cannot be found.")
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
