"""The private names of torch. They are the same from version 2.11 to 2.16, unless noted."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from seqtool.private_api import imported, read

_LIBRARY = "torch"

# The index of a distributed checkpoint is a pickle that refers to these names, by module.
PICKLED_IN_CHECKPOINT_INDEX = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    },
}


@cache
def _function(path: str) -> Any:
    """Return the function at a dotted path below `torch`. Some are called for every layer."""
    return read(_LIBRARY, torch, path)


# Modules


def child_module(module: nn.Module, name: str) -> nn.Module | None:
    """Return the direct child of this name, if there is one.

    `get_submodule` would also follow attributes that a wrapper forwards, as peft's do.
    """
    child: nn.Module | None = read(_LIBRARY, module, "_modules").get(name)
    return child


def has_forward_hooks(module: nn.Module) -> bool:
    """Say whether a hook runs before or after this module's forward."""
    before = read(_LIBRARY, module, "_forward_pre_hooks")
    return bool(before or read(_LIBRARY, module, "_forward_hooks"))


def has_backward_hooks(module: nn.Module) -> bool:
    """Say whether a hook runs before or after this module's backward."""
    before = read(_LIBRARY, module, "_backward_pre_hooks")
    return bool(before or read(_LIBRARY, module, "_backward_hooks"))


def has_global_forward_hooks() -> bool:
    """Say whether a hook runs before or after every module's forward."""
    before = read(_LIBRARY, nn.modules.module, "_global_forward_pre_hooks")
    return bool(before or read(_LIBRARY, nn.modules.module, "_global_forward_hooks"))


def parameter_slots(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the dictionary that holds a module's own weights. Writing to it runs no hook."""
    slots: dict[str, nn.Parameter | None] = read(_LIBRARY, module, "_parameters")
    return slots


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the dictionary that holds a module's own buffers.

    Writing to it keeps a buffer out of the state dict if it was so before.
    """
    slots: dict[str, Tensor | None] = read(_LIBRARY, module, "_buffers")
    return slots


# Kernels


def multiply_in_place(tensors: list[Tensor], factor: float) -> None:
    """Multiply all the tensors by `factor`, in a few kernel launches."""
    _function("_foreach_mul_")(tensors, factor)


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` of inputs [M, K], weight [N, K] and bias [N] by oneDNN."""
    linear = _function("ops.mkldnn._linear_pointwise.default")
    result: Tensor = linear(inputs, weight, bias, "none", [], "")  # No activation follows.
    return result


def onednn_packed(weight: Tensor) -> Tensor:
    """Copy a weight [N, K] into oneDNN's own layout, which only `onednn_linear` can read."""
    packed: Tensor = _function("ops.mkldnn._reorder_linear_weight.default")(weight)
    return packed


def cpu_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return SDPA's output [B, heads, n, D], and the logsumexp [B, heads, n] that SDPA drops."""
    attend = _function("ops.aten._scaled_dot_product_flash_attention_for_cpu")
    output, log_total = attend(query, key, value, attn_mask=mask, scale=scale)
    return output, log_total


def softmax_backward(upstream: Tensor, weights: Tensor) -> Tensor:
    """Overwrite the gradient of `weights`, a softmax over the last axis, by that of its scores."""
    _function("_softmax_backward_data")(upstream, weights, -1, weights.dtype, grad_input=upstream)
    return upstream


# Autograd


def is_forward_grad_enabled() -> bool:
    """Say whether forward-mode gradients are on."""
    return bool(_function("_C._is_fwd_grad_enabled")())


def saved_tensor_hooks() -> Any:
    """Return the innermost pair of hooks on the tensors that autograd saves, or None."""
    return _function("_C._autograd._top_saved_tensors_default_hooks")(True)


# The compiler


def with_dynamo_settings(compiled: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """Wrap a compiled function so that Dynamo has these settings during its calls alone."""
    return _with_settings("torch._dynamo.config", compiled, settings)


def with_autograd_settings(compiled: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """Wrap a compiled function so that AOTAutograd has these settings during its calls alone."""
    return _with_settings("torch._functorch.config", compiled, settings)


def with_shape_settings(compiled: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """Wrap a compiled function so that symbolic shapes have these settings during its calls."""
    return _with_settings("torch.fx.experimental._config", compiled, settings)


def _with_settings(
    module: str, compiled: Callable[..., Any], settings: dict[str, Any]
) -> Callable[..., Any]:
    config = imported(module)
    for name in settings:
        read(_LIBRARY, config, name)
    wrapped: Callable[..., Any] = config.patch(**settings)(compiled)
    return wrapped


def mark_dynamic_height(tensor: Tensor, usual_height: int) -> None:
    """Have kernels compiled for any size of the first dimension, and tuned for `usual_height`."""
    _function("_dynamo.mark_dynamic")(tensor, 0, hint_override=usual_height)


def allow_retained_graph(backward: Any) -> None:
    """Record on a compiled function's autograd node that it donates none of its buffers.

    torch leaves that list unset when it compiles without `donated_buffer`, and then refuses
    `retain_graph=True` unless the setting is off in the whole process. That would also lift the
    refusal from the caller's own compiled functions, which need it.
    """
    metadata = read(_LIBRARY, backward, "_forward_cls.metadata")
    if read(_LIBRARY, metadata, "bw_donated_idxs") is None:
        metadata.bw_donated_idxs = []


# FSDP


def is_flattened_by_fsdp1(weight: Tensor) -> bool:
    """Say whether the first FSDP, which shards flat buffers, has taken over this weight."""
    if "torch.distributed.fsdp" not in sys.modules:  # It is slow to import, and cannot be in use.
        return False
    utilities = imported("torch.distributed.fsdp._common_utils")
    return bool(read(_LIBRARY, utilities, "_is_fsdp_flattened")(weight))


def reset_fsdp_pass(root: Any) -> None:
    """Make FSDP forget a pass that an exception has ended."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
    else:  # torch 2.11 has no public way.
        state = read(_LIBRARY, root, "_get_fsdp_state")()
        read(_LIBRARY, state, "_root_post_backward_final_callback")()
