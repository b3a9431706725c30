"""Find a model's norms, RoPE and gated MLPs, and stand in for them for the length of a batch.

fused_layers.py supplies the stand-ins for a GPU, and lean_layers.py those for a CPU.
"""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from seqtool.engine.diversion import defining_modules, diverted
from seqtool.engine.model_info import ModelInfo

_ROPE = "apply_rotary_pos_emb"

Forward = Callable[..., Any]

# An attention module sets this in whichever thread runs it, so that no other model is diverted.
_running: ContextVar[LayerParts | None] = ContextVar("layer_parts", default=None)


class LayerParts(ABC):
    """The stand-ins for the parts of one model's layers."""

    def __init__(self, model_info: ModelInfo) -> None:
        self._model_info = model_info

    @abstractmethod
    def stand_in(self, module: nn.Module) -> Forward | None:
        """Return the forward that replaces the module's own, if it is a norm or MLP that suits."""

    @abstractmethod
    def rotate(
        self, rope: Forward, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, ...]:
        """Apply `rope` to queries and keys [B, heads, T, D], by `cos` and `sin` [B or 1, T, d]."""

    @cached_property
    def _forwards(self) -> dict[nn.Module, Forward]:
        """Map each module that has a part to replace to the forward that stands in for its own."""
        forwards: dict[nn.Module, Forward] = {}
        for layer in self._model_info.layers:
            for module in layer.modules():
                forward = self.stand_in(module)
                if forward is not None:
                    forwards[module] = forward
                elif _calls_rope(module):
                    forwards[module] = partial(self._run_attention, module)
        return forwards

    @cached_property
    def _rope_modules(self) -> list[ModuleType]:
        callers = filter(_calls_rope, self._forwards)
        return [module for module in defining_modules(callers) if hasattr(module, _ROPE)]

    def has_parts(self) -> bool:
        """Say whether the model has anything to replace."""
        return bool(self._forwards)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Within this block the model runs the stand-ins. It keeps no trace afterwards."""
        with ExitStack() as stack:
            for python_module in self._rope_modules:
                stack.enter_context(diverted(python_module, _ROPE, _route_rope))
            for module, forward in self._forwards.items():
                attributes = vars(module)
                if "forward" not in attributes:  # One that a library has wrapped is left alone.
                    attributes["forward"] = forward
                    stack.callback(attributes.pop, "forward", None)
            yield

    def _run_attention(self, attention: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        token = _running.set(self)
        try:
            return type(attention).forward(attention, *arguments, **keywords)
        finally:
            _running.reset(token)


def _route_rope(rope: Forward, *arguments: Any, **keywords: Any) -> Any:
    """Take over the usual call of RoPE. Any other call, or another model's, runs as it is."""
    parts = _running.get()
    dimensions = [getattr(argument, "ndim", None) for argument in arguments]
    if parts is not None and not keywords and dimensions == [4, 4, 3, 3]:
        query, key, cos, _ = arguments
        if query.shape[2] == key.shape[2] == cos.shape[1]:
            return parts.rotate(rope, *arguments)
    return rope(*arguments, **keywords)


def _calls_rope(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and _ROPE in code.co_names


def is_gated_mlp(module: nn.Module) -> bool:
    """Say whether the module's forward is Llama's MLP, instruction for instruction.

    Its parts' names would not do: some MLPs also clamp large values, which no probe might reach.
    """
    from transformers.models.llama.modeling_llama import LlamaMLP

    if not has_same_code(type(module).forward, LlamaMLP.forward):
        return False
    activation = getattr(module, "act_fn", None)  # Liger puts a class without one in Llama's place.
    return isinstance(activation, nn.Module) and not activation.state_dict()


def has_same_code(function: Any, other: Any) -> bool:
    """Say whether two Python functions have the same instructions, names and constants."""
    if not (inspect.isfunction(function) and inspect.isfunction(other)):
        return False
    return _code_of(function) == _code_of(other)


def _code_of(function: Any) -> tuple[Any, ...]:
    code = function.__code__
    docstring = function.__doc__
    constants = [value for value in code.co_consts if docstring is None or value != docstring]
    return code.co_code, code.co_names, constants, function.__defaults__
