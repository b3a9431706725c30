"""Savings inside the backbone. Each lasts for one `with` block, and leaves no trace."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation

from seqtool.engine.lanes import in_this_lane
from seqtool.engine.model_info import ModelInfo

_FUSED_GELU = nn.GELU(approximate="tanh")


def unfused_activations(model_info: ModelInfo) -> list[tuple[nn.Module, str]]:
    """Find where the model spells the tanh GELU out in eight passes, as (parent, attribute)."""
    places = []
    for layer in model_info.layers:
        for parent in layer.modules():
            for name, child in parent.named_children():
                if type(child) in (NewGELUActivation, FastGELUActivation):
                    places.append((parent, name))
    return places


@contextmanager
def fused_activations(places: list[tuple[nn.Module, str]]) -> Iterator[None]:
    originals = [getattr(parent, name) for parent, name in places]
    try:
        for parent, name in places:
            setattr(parent, name, _FUSED_GELU)
        yield
    finally:
        for (parent, name), original in zip(places, originals, strict=True):
            setattr(parent, name, original)


def last_mlp(model_info: ModelInfo) -> nn.Module | None:
    """Return the last layer's MLP, unless it takes more than the hidden states, as Bloom's does."""
    if not model_info.layers:
        return None
    mlp: nn.Module | None = getattr(model_info.layers[-1], "mlp", None)
    if mlp is None or len(inspect.signature(mlp.forward).parameters) != 1:
        return None
    return mlp


@contextmanager
def only_where_needed(mlp: nn.Module, trim: Trim) -> Iterator[None]:
    """Run the last layer's MLP only at the positions of `trim`: nothing reads the others."""

    def select(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return trim.select(arguments[0]), *arguments[1:]

    def scatter(module: nn.Module, arguments: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return trim.scatter(output[0]), *output[1:]
        return trim.scatter(output)

    with (
        mlp.register_forward_pre_hook(in_this_lane(select)),
        mlp.register_forward_hook(in_this_lane(scatter)),
    ):
        yield


class Trim:
    """A trim cuts states [..., H] to [1, n, H] at the flat `positions`, and puts results back."""

    def __init__(self, positions: Tensor, filler: float = 0.0) -> None:
        """`filler` is the result at all other positions."""
        self._positions = positions
        self._filler = filler

    def select(self, states: Tensor) -> Tensor:
        self._shape = states.shape[:-1]
        return states.flatten(0, -2).index_select(0, self._positions)[None]

    def scatter(self, values: Tensor) -> Tensor:
        whole = values.new_full((self._shape.numel(), values.shape[-1]), self._filler)
        return whole.index_copy_(0, self._positions, values[0]).view(*self._shape, -1)
