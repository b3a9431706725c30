"""Send a model's linear layers, forward and backward, through the CPU's kernels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.pytorch_utils import Conv1D

from seqtool.engine.matmul import CpuKernels, using_kernels


@contextmanager
def cpu_kernels(model: nn.Module, kernels: CpuKernels) -> Iterator[None]:
    """Within this block the model's linear layers, its head and attention use `kernels`.

    Backward belongs inside too: a layer that it runs again must save the same tensors.
    """
    layers = []
    if kernels.onednn or kernels.upcast:
        layers = _plain_layers(model)
    try:
        for layer in layers:
            vars(layer)["forward"] = partial(_forward, layer, kernels)
        with using_kernels(kernels):
            yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _plain_layers(model: nn.Module) -> list[nn.Module]:
    """List the plain linear layers. One with its own forward, as if quantised, is left alone."""
    plain = (nn.Linear.forward, Conv1D.forward)
    layers = []
    for module in model.modules():
        if type(module).forward in plain and "forward" not in vars(module):
            layers.append(module)
    return layers


def _forward(layer: Any, kernels: CpuKernels, input: Tensor) -> Any:
    """Run a linear layer. `input` is named as in `nn.Linear`, for calls by keyword."""
    weight, bias = layer.weight, layer.bias
    dtype = _dtype_of_product(input, weight)
    if dtype is None:
        return type(layer).forward(layer, input)
    matrix = weight.T if isinstance(layer, nn.Linear) else weight  # [K, N]
    if dtype == torch.float32:
        uses_kernels = kernels.takes_onednn(input.shape[:-1].numel(), *matrix.shape)
    else:
        uses_kernels = kernels.upcast
    if not uses_kernels:
        return type(layer).forward(layer, input)
    rows = input.reshape(-1, input.shape[-1])
    operands = (rows.to(dtype), matrix.to(dtype), None if bias is None else bias.to(dtype))
    if torch.is_grad_enabled():
        placeholder = _Gradients.apply(kernels, *operands)  # type: ignore[no-untyped-call]
        output = _Value.apply(placeholder, kernels, operands)  # type: ignore[no-untyped-call]
    else:
        output = kernels.product(*operands).to(dtype)
    return output.view(*input.shape[:-1], -1)


def _dtype_of_product(states: Tensor, weight: Tensor) -> torch.dtype | None:
    """Return the dtype in which torch would multiply the two, or None to leave them to torch."""
    dtypes = {states.dtype, weight.dtype}
    ordinary = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and states.numel() > 0
    if not ordinary or not dtypes <= {torch.float32, torch.bfloat16, torch.float16}:
        return None
    if torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu")
    if len(dtypes) > 1:
        return None
    return weight.dtype


class _Gradients(torch.autograd.Function):
    """The backward of `rows [M, K] @ matrix [K, N] + bias`. Its output only has the right shape.

    Activation checkpointing stops running a layer again once its last tensor is saved, and a
    Function saves after its forward. Saving apart from `_Value` spares it that last product.
    """

    @staticmethod
    def forward(
        ctx: Any, kernels: CpuKernels, rows: Tensor, matrix: Tensor, bias: Tensor | None
    ) -> Tensor:
        _, rows_need_grad, matrix_needs_grad, _ = ctx.needs_input_grad
        # Each operand is needed only for the other's gradient.
        ctx.save_for_backward(
            rows if matrix_needs_grad else None, matrix if rows_need_grad else None
        )
        ctx.kernels = kernels
        ctx.row_major = matrix.is_contiguous()
        return rows.new_empty(()).expand(len(rows), matrix.shape[1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, matrix = ctx.saved_tensors
        product = ctx.kernels.product
        upstream = upstream.float()
        grad_rows = None
        if matrix is not None:
            grad_rows = product(upstream, matrix.T)
        grad_matrix = None
        if rows is not None:
            # This is made in the weight's own layout, or autograd would copy it into that.
            if ctx.row_major:
                grad_matrix = product(rows.T, upstream)
            else:
                grad_matrix = product(upstream.T, rows).T
        grad_bias = None
        if ctx.needs_input_grad[3]:
            grad_bias = upstream.sum(0)
        return None, grad_rows, grad_matrix, grad_bias  # autograd casts them back


class _Value(torch.autograd.Function):
    """The product itself, in the place of `_Gradients`' output."""

    @staticmethod
    def forward(
        ctx: Any,
        placeholder: Tensor,
        kernels: CpuKernels,
        operands: tuple[Tensor, Tensor, Tensor | None],
    ) -> Tensor:
        # The product may be a view, and autograd forbids changing a Function's view in place.
        return kernels.product(*operands).to(placeholder.dtype).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return upstream, None, None
