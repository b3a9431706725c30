"""FSDP: split the weights over all ranks, without any rank ever holding them all.

transformers reads and converts one whole tensor at a time. As each arrives, this rank keeps its
shard and leaves a placeholder in the model, to which peft can add an adapter as usual. FSDP then
wraps the model as if it were on the meta device, and the shards are assigned.

transformers' own sharded loading cuts before it converts, and needs a plan for each architecture.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from seqtool.engine.backbone import Backbone
from seqtool.private_api.torch import reset_fsdp_pass
from seqtool.private_api.transformers import is_loaded, mark_loaded
from seqtool.runtime.world import World

_NO_ASYNC_LOAD = "HF_DEACTIVATE_ASYNC_LOAD"  # without it, transformers' threads read far ahead


class _Placeholder(nn.Parameter):
    """A placeholder has a weight's shape and dtype, and stores one NaN, so that any use shows."""

    shard: DTensor


@contextmanager
def keeping_only_shards(device: torch.device) -> Iterator[None]:
    """Keep only this rank's shard of each weight that `from_pretrained` loads to the host."""
    mesh = _mesh(device)

    def cut(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        loaded = is_loaded(weight) and not weight.is_meta
        if not loaded or _has_shard(weight) or not weight.is_floating_point() or not weight.ndim:
            return None
        placeholder = _Placeholder(weight.new_full((), torch.nan).expand(weight.shape))
        placeholder.shard = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
        mark_loaded(placeholder)
        return placeholder

    before = os.environ.get(_NO_ASYNC_LOAD, "0")
    os.environ[_NO_ASYNC_LOAD] = "1"
    try:
        with nn.modules.module.register_module_parameter_registration_hook(cut):
            yield
    finally:
        os.environ[_NO_ASYNC_LOAD] = before


def tie_equal_weights(model: Any, world: World) -> None:
    """Tie the weights of which a file has two equal copies.

    transformers ties such copies only if they are equal. It cannot see that from placeholders, so
    the ranks compare their shards.
    """
    for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        tied = model.get_parameter_or_buffer(target)
        original = model.get_parameter_or_buffer(source)
        if tied is not original and _has_shard(tied) and _has_shard(original):
            equal = torch.equal(tied.shard.to_local(), original.shard.to_local())
            if all(world.gather(equal)):
                _assign(model, target, original)
                model.all_tied_weights_keys[target] = source


def make_whole(model: nn.Module, names: Collection[str]) -> None:
    """Every rank calls this, and gets these weights whole on the host until they are sharded."""
    for name, weight in model.named_parameters(remove_duplicate=False):
        if name in names and _has_shard(weight):
            weight.data = weight.shard.full_tensor().cpu()
            del weight.shard


def shard_weights(backbone: Backbone, fp32_modules: Collection[nn.Module] = ()) -> None:
    """Shard the model. A layer is gathered only while it runs, and the rest for a whole pass.

    In training under autocast, fp32 weights are gathered in 16 bits, but for `fp32_modules`.
    Autocast would otherwise keep a whole 16-bit copy of each for backward.
    """
    root = backbone.root
    precision = backbone.precision
    mesh = _mesh(backbone.device)
    trains = any(weight.requires_grad for weight in root.parameters())
    gathers_narrow = trains and precision.weights == torch.float32
    policy = MixedPrecisionPolicy(
        param_dtype=precision.autocast if gathers_narrow else None,
        reduce_dtype=torch.float32,
        cast_forward_inputs=False,  # they include RoPE's angles
    )
    shards = _to_meta(root)
    for layer in backbone.model_info.layers:
        fp32_units = _outermost(layer, fp32_modules) if policy.param_dtype else []
        for module in fp32_units:  # a unit is gathered in one dtype
            _shard_apart(module, layer, mesh)
        if layer not in fp32_units:
            fully_shard(layer, mesh=mesh, mp_policy=policy)
    # In scoring, the embeddings and the head stay gathered from one batch to the next.
    fully_shard(root, mesh=mesh, mp_policy=policy, reshard_after_forward=trains)
    if policy.param_dtype and backbone.device.type == "cpu":
        for module in root.modules():
            if isinstance(module, nn.LayerNorm) and module.weight is not None:
                # XGLM's states stay fp32, and only CUDA's autocast takes them with 16-bit gains.
                module.register_forward_pre_hook(_cast_to_weight)
    root.load_state_dict(shards, strict=False, assign=True)
    for unit in _units(root):
        # FSDP would average the gradients, and the loss is already divided by the global count.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)


def _cast_to_weight(norm: nn.LayerNorm, arguments: tuple[Tensor, ...]) -> Tensor:
    return arguments[0].to(norm.weight.dtype)


def _shard_apart(module: nn.Module, layer: nn.Module, mesh: DeviceMesh) -> None:
    """Make a unit of one of `layer`'s modules.

    A layer may read a router's or a convolution's weight without calling the module, so such a
    small module is gathered with its layer, and stays so until backward is over.
    """
    is_small = not any(module.children())
    unit: Any = fully_shard(module, mesh=mesh, reshard_after_forward=not is_small)
    if not is_small:
        return

    def reshard_unless_training(*_: Any) -> None:
        if not torch.is_grad_enabled():
            unit.reshard()

    layer.register_forward_pre_hook(lambda *_: unit.unshard())
    layer.register_forward_hook(reshard_unless_training)


def reduce_unused_gradients(root: nn.Module) -> None:
    """Make every rank reduce the same gradients, also when only some of them have images."""
    for unit in _units(root):
        if hasattr(unit, "set_reduce_scatter_unused_params"):
            unit.set_reduce_scatter_unused_params(True)
        else:  # torch 2.11
            unit.register_forward_hook(_zero_gradients_first, prepend=True)


def _zero_gradients_first(unit: nn.Module, arguments: Any, output: Any) -> None:
    """Make zeros for the unit's gathered weights as its backward starts, for autograd to add to."""
    gathered = [
        weight
        for weight in unit.parameters()
        if weight.requires_grad and not hasattr(weight, "to_local")
    ]

    def fill(gradient: Tensor) -> None:
        for weight in gathered:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)

    states = output[0] if isinstance(output, tuple) else output
    if isinstance(states, Tensor) and states.requires_grad:
        states.register_hook(fill)


def abandon_pass(root: nn.Module) -> None:
    """After an exception in forward or backward, make FSDP ready for another pass."""
    reset_fsdp_pass(root)
    root.zero_grad()


def _outermost(module: nn.Module, among: Collection[nn.Module]) -> list[nn.Module]:
    """List the modules of `among` within `module` that no other of them encloses."""
    if module in among:
        return [module]
    outermost: list[nn.Module] = []
    for child in module.children():
        outermost += _outermost(child, among)
    return outermost


def _to_meta(root: nn.Module) -> dict[str, nn.Parameter]:
    """Replace the placeholders by meta weights, and return their shards. Tied ones stay tied."""
    named_weights = list(root.named_parameters(remove_duplicate=False))
    # Tied weights are one placeholder, and so get one meta weight and one shard.
    swaps: dict[Tensor, tuple[nn.Parameter, nn.Parameter]] = {}
    shards = {}
    for name, weight in named_weights:
        if not _has_shard(weight):
            continue
        if weight not in swaps:
            meta = nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
            swaps[weight] = meta, nn.Parameter(weight.shard, weight.requires_grad)
        meta, shard = swaps[weight]
        _assign(root, name, meta)
        shards[name] = shard
    return shards


def _has_shard(weight: Tensor) -> TypeGuard[_Placeholder]:
    return hasattr(weight, "shard")


def _assign(model: nn.Module, name: str, weight: nn.Parameter) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, weight)


def _units(root: nn.Module) -> list[Any]:
    return [module for module in root.modules() if isinstance(module, FSDPModule)]


def _mesh(device: torch.device) -> DeviceMesh:
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, device.type)
