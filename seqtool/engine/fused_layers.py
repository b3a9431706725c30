"""Run a model's norms, RoPE and gated activations as compiled kernels, for the length of a batch.

What is compiled is the model's own code, so every variant of a norm or of RoPE keeps its formula.
Each kernel works on rows, one for each position, and serves every batch size and every layer.

Autograd sees one step, which saves only its inputs. Its backward is another kernel. Either can
therefore give way to the plain code at any time, even in a layer that checkpointing runs again.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from seqtool.engine.diversion import defining_modules, diverted
from seqtool.engine.failures import Failure
from seqtool.engine.model_info import ModelInfo
from seqtool.engine.row_kernels import compiled_by_rows, raise_if_out_of_memory

_ROPE = "apply_rotary_pos_emb"

# A formula takes a piece of the model's code and some tensors, and returns a tuple of tensors.
Formula = Callable[..., tuple[Tensor, ...]]

# An attention module sets this in whichever thread runs it, so that no other model is diverted.
_running: ContextVar[FusedLayers | None] = ContextVar("fused_layers", default=None)


class FusedLayers:
    """One model's fused parts. If a kernel fails, `failure` says why, and plain code runs."""

    def __init__(self, model_info: ModelInfo) -> None:
        self._model_info = model_info
        self.failure: str | None = None

    @cached_property
    def _forwards(self) -> dict[nn.Module, Callable[..., Any]]:
        """Map each module that has something to fuse to the forward that stands in for its own."""
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        for layer in self._model_info.layers:
            for module in layer.modules():
                if _is_spelled_out_norm(module):
                    forwards[module] = partial(self._normalise, module, _bare_copy(module))
                elif _is_gated_mlp(module):
                    forwards[module] = partial(self._run_mlp, module)
                elif _calls_rope(module):
                    forwards[module] = partial(self._run_attention, module)
        return forwards

    @cached_property
    def _rope_modules(self) -> list[ModuleType]:
        callers = filter(_calls_rope, self._forwards)
        return [module for module in defining_modules(callers) if hasattr(module, _ROPE)]

    def has_parts(self) -> bool:
        """Say whether the model has anything to fuse."""
        return bool(self._forwards)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Within this block the model runs the fused parts. It keeps no trace afterwards."""
        with ExitStack() as stack:
            for python_module in self._rope_modules:
                stack.enter_context(diverted(python_module, _ROPE, _route_rope))
            for module, forward in self._forwards.items():
                attributes = vars(module)
                if "forward" not in attributes:  # One that a library has wrapped is left alone.
                    attributes["forward"] = forward
                    stack.callback(attributes.pop, "forward", None)
            yield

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

    def _run_attention(self, attention: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        token = _running.set(self)
        try:
            return type(attention).forward(attention, *arguments, **keywords)
        finally:
            _running.reset(token)

    def rotate(
        self, rope: Callable[..., Any], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, ...]:
        """Apply `rope` to queries and keys [B, heads, T, D], by `cos` and `sin` [B or 1, T, d]."""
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


def _route_rope(rope: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Fuse the usual call of RoPE. Any other call, or another model's, runs as it is."""
    layers = _running.get()
    dimensions = [getattr(argument, "ndim", None) for argument in arguments]
    if layers is not None and not keywords and dimensions == [4, 4, 3, 3]:
        query, key, cos, _ = arguments
        if query.shape[2] == key.shape[2] == cos.shape[1]:
            return layers.rotate(rope, *arguments)
    return rope(*arguments, **keywords)


def _calls_rope(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and _ROPE in code.co_names


def _is_spelled_out_norm(module: nn.Module) -> bool:
    """Say whether this is an RMS norm in several operations, with one input and one weight."""
    if not type(module).__name__.endswith("RMSNorm") or isinstance(module, nn.RMSNorm):
        return False
    if [*module.children(), *module.buffers()]:
        return False
    dimensions = {name: weight.ndim for name, weight in module.named_parameters()}
    arguments = inspect.signature(type(module).forward).parameters
    return dimensions == {"weight": 1} and len(arguments) == 2


def _is_gated_mlp(module: nn.Module) -> bool:
    """Say whether the module's forward is Llama's MLP, instruction for instruction.

    Its parts' names would not do: some MLPs also clamp large values, which no probe might reach.
    """
    from transformers.models.llama.modeling_llama import LlamaMLP

    code = getattr(type(module).forward, "__code__", None)
    usual = LlamaMLP.forward.__code__
    if code is None or (code.co_code, code.co_names) != (usual.co_code, usual.co_names):
        return False
    activation = getattr(module, "act_fn", None)  # Liger puts a class without one in Llama's place.
    return isinstance(activation, nn.Module) and not activation.state_dict()


def _bare_copy(norm: nn.Module) -> nn.Module:
    """Copy a norm's class and settings. The compiler must see neither its hooks nor its shards."""
    bare = object.__new__(type(norm))
    nn.Module.__init__(bare)
    for name, value in vars(norm).items():
        if not name.startswith("_") and name not in ("forward", "training"):
            setattr(bare, name, value)
    bare.weight = nn.Parameter(torch.empty(0), requires_grad=False)
    return bare
