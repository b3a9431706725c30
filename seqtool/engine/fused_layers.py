"""Run a model's norms, RoPE and gated activations as compiled kernels, for the length of a batch.

What is compiled is the model's own code, so every variant of a norm or of RoPE keeps its formula.
Each kernel works on rows, one for each position, and serves every batch size and every layer.

Autograd sees one step, which saves only its inputs. Its backward is another kernel. Either can
therefore give way to the plain code at any time, even in a layer that checkpointing runs again.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from seqtool.engine.failures import Failure
from seqtool.engine.layer_parts import Forward, LayerParts, is_gated_mlp
from seqtool.engine.model_info import ModelInfo
from seqtool.engine.row_kernels import compiled_by_rows, raise_if_out_of_memory

# A formula takes a piece of the model's code and some tensors, and returns a tuple of tensors.
Formula = Callable[..., tuple[Tensor, ...]]


class FusedLayers(LayerParts):
    """One model's fused parts. If a kernel fails, `failure` says why, and plain code runs."""

    def __init__(self, model_info: ModelInfo) -> None:
        super().__init__(model_info)
        self.failure: str | None = None

    def stand_in(self, module: nn.Module) -> Forward | None:
        if _is_spelled_out_norm(module):
            return partial(self._normalise, module, _bare_copy(module))
        if is_gated_mlp(module):
            return partial(self._run_mlp, module)
        return None

    def _normalise(self, norm: Any, bare_norm: nn.Module, states: Tensor) -> Tensor:
        # The weight is read only now, since FSDP gathers another tensor for each forward.
        (output,) = self._apply(_norm, bare_norm, [states.flatten(0, -2)], [norm.weight])
        return output.view(states.shape)

    def _run_mlp(self, mlp: Any, x: Tensor) -> Any:
        """Run a gated MLP. Its projections are called as they are, with any adapter."""
        gate = mlp.gate_proj(x)
        up = mlp.up_proj(x)
        (product,) = self._apply(_gating, mlp.act_fn, [gate.flatten(0, -2), up.flatten(0, -2)], [])
        shape = gate.shape
        del gate, up  # Without gradients, their memory is free for the last projection.
        return mlp.down_proj(product.view(shape))

    def rotate(
        self, rope: Forward, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, ...]:
        batch_size, _, length, _ = query.shape
        by_row = [states.transpose(1, 2).flatten(0, 1) for states in (query, key)]
        by_row += [table.expand(batch_size, -1, -1).flatten(0, 1) for table in (cos, sin)]
        rotated = self._apply(_rotation, rope, by_row, [])
        return tuple(rows.unflatten(0, (batch_size, length)).transpose(1, 2) for rows in rotated)

    def _apply(
        self, formula: Formula, code: Any, by_row: list[Tensor], weights: list[Tensor]
    ) -> tuple[Tensor, ...]:
        """Compute `formula(code, *by_row, *weights)`, with gradients."""
        step = _Step(self, formula, code, len(by_row))
        outputs: tuple[Tensor, ...] = _Fused.apply(step, *by_row, *weights)  # type: ignore[no-untyped-call]
        return outputs


class _Step:
    """A step is one formula on one layer's tensors, of which the first `num_by_row` have rows."""

    def __init__(self, owner: FusedLayers, formula: Formula, code: Any, num_by_row: int) -> None:
        self._owner = owner
        self._formula = formula
        self._code = code
        self._num_by_row = num_by_row

    def outputs(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self._run(_outputs, (), inputs)

    def gradients(
        self, inputs: tuple[Tensor, ...], upstream: tuple[Tensor, ...], needed: tuple[bool, ...]
    ) -> list[Tensor | None]:
        """Return the gradient of each input that is `needed`, and None for the others."""
        gradients = iter(self._run(_gradients, upstream, inputs, needed=needed))
        return [next(gradients) if is_needed else None for is_needed in needed]

    def _run(
        self,
        kernel: Callable[..., tuple[Tensor, ...]],
        upstream: tuple[Tensor, ...],
        inputs: tuple[Tensor, ...],
        **shared: Any,
    ) -> tuple[Tensor, ...]:
        """Run `kernel` compiled, or as it is once any kernel of this model has failed."""
        # Other strides, or a view's base, would call for another kernel.
        by_row = [rows.contiguous().detach() for rows in (*inputs[: self._num_by_row], *upstream)]
        weights = [weight.detach() for weight in inputs[self._num_by_row :]]
        shared |= {"formula": self._formula, "code": self._code, "weights": weights}
        if self._owner.failure is None:
            try:
                results: tuple[Tensor, ...] = compiled_by_rows(kernel)(*by_row, **shared)
            except Exception as error:  # Compilers and drivers fail in many ways.
                raise_if_out_of_memory(error)
                self._owner.failure = Failure.of_exception(error).reason("fused_layers")
            else:
                return results
        return kernel(*by_row, **shared)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs)
        ctx.step = step
        # Backward computes the formula again, which must be under the same autocast.
        kind = inputs[0].device.type
        ctx.autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        return step.outputs(inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        with torch.autocast(*ctx.autocast):
            return None, *ctx.step.gradients(inputs, upstream, ctx.needs_input_grad[1:])


# The kernels


def _outputs(
    *by_row: Tensor, formula: Formula, code: Any, weights: list[Tensor]
) -> tuple[Tensor, ...]:
    return formula(code, *by_row, *weights)


def _gradients(
    *by_row: Tensor, formula: Formula, code: Any, weights: list[Tensor], needed: tuple[bool, ...]
) -> tuple[Tensor, ...]:
    """Return the `needed` inputs' gradients. `by_row` ends with the gradients of the outputs."""
    num_by_row = len(needed) - len(weights)
    inputs = [*by_row[:num_by_row], *weights]
    places = [place for place, is_needed in enumerate(needed) if is_needed]

    def of_needed(*variables: Tensor) -> tuple[Tensor, ...]:
        arguments = list(inputs)
        for place, variable in zip(places, variables, strict=True):
            arguments[place] = variable
        return formula(code, *arguments)

    pull_back = torch.func.vjp(of_needed, *[inputs[place] for place in places])[1]
    gradients: tuple[Tensor, ...] = pull_back(by_row[num_by_row:])
    return gradients


# The formulas


def _norm(norm: nn.Module, states: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return (torch.func.functional_call(norm, {"weight": weight}, (states,)),)


def _gating(activation: nn.Module, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    return (activation.forward(gate) * up,)


def _rotation(
    rope: Callable[..., Any], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    """Rotate queries and keys [n, heads, D], as one sequence of n positions."""
    rotated = rope(query.transpose(0, 1)[None], key.transpose(0, 1)[None], cos[None], sin[None])
    return tuple(states[0].transpose(0, 1).contiguous() for states in rotated)


# What can be fused


def _is_spelled_out_norm(module: nn.Module) -> bool:
    """Say whether this is an RMS norm in several operations, with one input and one weight."""
    if not type(module).__name__.endswith("RMSNorm") or isinstance(module, nn.RMSNorm):
        return False
    if [*module.children(), *module.buffers()]:
        return False
    dimensions = {name: weight.ndim for name, weight in module.named_parameters()}
    arguments = inspect.signature(type(module).forward).parameters
    return dimensions == {"weight": 1} and len(arguments) == 2


def _bare_copy(norm: nn.Module) -> nn.Module:
    """Copy a norm's class and settings. The compiler must see neither its hooks nor its shards."""
    bare = object.__new__(type(norm))
    nn.Module.__init__(bare)
    for name, value in vars(norm).items():
        if not name.startswith("_") and name not in ("forward", "training"):
            setattr(bare, name, value)
    bare.weight = nn.Parameter(torch.empty(0), requires_grad=False)
    return bare
