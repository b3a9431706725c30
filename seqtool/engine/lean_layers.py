"""Run Llama's norm, RoPE and gated activation on a CPU as single steps of autograd.

Spelled out, each is up to a dozen operations forward and backward, and each fills a new tensor.
These steps work in place and save little but their inputs. Nothing is compiled, so their formulas
are written here, and stand in only for parts that are exactly Llama's, in fp32.

Training gains from them, and scoring hardly does. They save passes over memory and change no
matmul, so every kind of CPU takes them, though they have been timed only on AMD.
"""

from __future__ import annotations

from functools import cache, cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.activations import SiLUActivation

from seqtool.engine.layer_parts import Forward, LayerParts, has_same_code, is_gated_mlp
from seqtool.private_api.torch import (
    has_backward_hooks,
    has_forward_hooks,
    has_global_forward_hooks,
)

_LEAST_WIDTH = 256  # A narrower model has too little to save to repay proving them.


class LeanLayers(LayerParts):
    """One model's lean parts."""

    def suit_model(self) -> bool:
        """Say whether the lean parts are worth proving for this model."""
        is_wide = self._model_info.width >= _LEAST_WIDTH
        return is_wide and self.has_parts() and not self.would_skip_a_hook()

    def would_skip_a_hook(self) -> bool:
        """Say whether a hook would miss its call, as a lean MLP never calls its activation."""
        if has_global_forward_hooks():
            return True
        for activation in self._activations:
            if has_forward_hooks(activation) or has_backward_hooks(activation):
                return True
        return False

    @cached_property
    def _activations(self) -> list[nn.Module]:
        return [mlp.get_submodule("act_fn") for mlp in filter(is_gated_mlp, self._forwards)]

    def stand_in(self, module: nn.Module) -> Forward | None:
        from transformers.models.llama.modeling_llama import LlamaRMSNorm

        if has_same_code(type(module).forward, LlamaRMSNorm.forward):
            return partial(_normalise, module)
        if is_gated_mlp(module):
            return partial(_run_mlp, module)
        return None

    def rotate(
        self, rope: Forward, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, ...]:
        size = query.shape[-1]
        is_usual = _are_fp32(query, key, cos, sin) and size == key.shape[-1] == cos.shape[-1]
        learns_angles = cos.requires_grad or sin.requires_grad
        rotated: tuple[Tensor, ...]
        if is_usual and not learns_angles and _is_llamas_rope(rope, size):
            rotated = _Rotation.apply(query, key, cos[:, None], sin[:, None])  # type: ignore[no-untyped-call]
        else:
            rotated = rope(query, key, cos, sin)
        return rotated


def _normalise(norm: Any, hidden_states: Tensor) -> Any:
    """Run a norm. `hidden_states` is named as in Llama's, for calls by keyword."""
    weight = norm.weight
    if not _are_fp32(hidden_states, weight) or weight.shape != hidden_states.shape[-1:]:
        return type(norm).forward(norm, hidden_states)
    return _Norm.apply(hidden_states, weight, norm.variance_epsilon)  # type: ignore[no-untyped-call]


def _run_mlp(mlp: Any, x: Tensor) -> Any:
    """Run a gated MLP. Its projections are called as they are, with any adapter."""
    activation = mlp.act_fn
    is_silu = type(activation) in (nn.SiLU, SiLUActivation) and "forward" not in vars(activation)
    if not is_silu or not _are_fp32(x):
        return type(mlp).forward(mlp, x)
    return mlp.down_proj(_Gating.apply(mlp.gate_proj(x), mlp.up_proj(x)))  # type: ignore[no-untyped-call]


def _are_fp32(*tensors: Tensor) -> bool:
    """Say whether these are ordinary fp32 tensors, and autocast will not narrow what follows."""
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.dtype != torch.float32:
            return False
    return not torch.is_autocast_enabled("cpu")


@cache
def _is_llamas_rope(rope: Forward, size: int) -> bool:
    """Say whether `rope` turns heads of `size` as Llama's does. It is linear, so one trial shows.

    Its code would not show it, since the `kernels` package hides that in a wrapper.
    """
    generator = torch.Generator().manual_seed(0)
    tables = torch.rand(4, 1, 1, 2, size, generator=generator, dtype=torch.float32, device="cpu")
    query, key, cos, sin = tables
    theirs = rope(query, key, cos[0], sin[0])
    ours = _Rotation.apply(query, key, cos, sin)  # type: ignore[no-untyped-call]
    return torch.allclose(torch.cat(theirs), torch.cat(ours), atol=1e-6)


class _Norm(torch.autograd.Function):
    """The RMS norm of states [..., H], times a weight [H]."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = states * states
        factors = squares.mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, factors)
        return torch.mul(states, factors, out=squares).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, factors = ctx.saved_tensors
        normed = states * factors
        products = upstream * normed
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = products.reshape(-1, len(weight)).sum(0)
        # Scaling a row changes nothing, so its gradient loses the part that lies along it.
        along = products.mul_(weight).mean(-1, keepdim=True)
        grad_states = torch.mul(upstream, weight, out=products).addcmul_(normed, along, value=-1)
        return grad_states.mul_(factors), grad_weight, None


class _Gating(torch.autograd.Function):
    """The product `silu(gate) * up`. Backward computes the activation again."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = upstream * up
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, F.silu(gate).mul_(upstream)


class _Rotation(torch.autograd.Function):
    """RoPE of queries and keys [B, heads, T, D], by `cos` and `sin` [B or 1, 1, T, D]."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        sines = (-first, second)
        return _turned(query, cos, *sines), _turned(key, cos, *sines)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        sines = (second, -first)  # The rotation's transpose swaps them.
        return _turned(grad_query, cos, *sines), _turned(grad_key, cos, *sines), None, None


def _turned(states: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor) -> Tensor:
    """Multiply `states` by `cos`, and add to each half of the features its sine times the other."""
    turned = states * cos
    first, second = states.chunk(2, -1)
    turned_first, turned_second = turned.chunk(2, -1)
    turned_first.addcmul_(second, first_sin)
    turned_second.addcmul_(first, second_sin)
    return turned
