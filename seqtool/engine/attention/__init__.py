"""The one attention function that seqtool registers with transformers.

The row's layout reaches it in place of the attention mask. Every layer passes its mask on, even in
models that drop custom keyword arguments and when activation checkpointing runs a layer again, and
the mask is also where a model states a layer's sliding window.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import AttentionInterface, AttentionMaskInterface

from seqtool.engine.attention.kernels import (
    FLEX_OPTIONS,
    FlexKernel,
    GpuSpanKernel,
    Softmax,
    SpanKernel,
)
from seqtool.engine.attention.stacked import StackedKernel
from seqtool.engine.attention.stacked_backward import attend_with_gradients
from seqtool.engine.attention.stem import StemKernel
from seqtool.engine.attention.ulysses import attend_across
from seqtool.engine.attention.visibility import Visibility
from seqtool.engine.devices import is_out_of_memory
from seqtool.engine.failures import Failure, Unsupported
from seqtool.engine.prefixes import Carry
from seqtool.messages import warn
from seqtool.private_api.transformers import using_attention

NAME = "seqtool_packed"
_HARMLESS_TENSORS = {"position_ids", "cache_position", "mm_token_type_ids", "token_type_ids"}


class Fusion:
    """Fusion tracks FlexAttention's failures for one model. Each makes its blocks smaller.

    When the smallest fail too, `failure` says why, and attention runs span by span.
    """

    def __init__(self) -> None:
        self.level = 0  # an index into FLEX_OPTIONS
        self.failure: str | None = None
        # Why the blocks shrank is reported only once they work.
        self._unreported: str | None = None

    def step_down(self, error: Exception) -> None:
        reason = Failure.of_exception(error).reason("fused_attention")
        if self.level + 1 < len(FLEX_OPTIONS):
            self.level += 1
            self._unreported = self._unreported or reason
        else:
            self.failure = reason

    def succeeded(self) -> None:
        if self._unreported:
            warn(f"fused_attention uses smaller blocks: {self._unreported}.")
            self._unreported = None


class PackedLayout:
    """How one packed row is attended to. Its kernels are prepared once, and serve all layers."""

    def __init__(
        self,
        visibility: Visibility,
        device: torch.device,
        fusion: Fusion | None,
        group: ProcessGroup | None,
        carry: Carry | None = None,
    ) -> None:
        self.carry = carry
        self.visibility = visibility
        self.device = device
        self.fusion = fusion
        self.group = group
        # For each attention module that has run, its level of FLEX_OPTIONS, or None for spans.
        # Activation checkpointing runs a layer again, which must then save the same tensors.
        self.levels: dict[nn.Module, int | None] = {}

    def with_window(self, window: int | None) -> PackedLayout:
        """Return the layout for layers with this sliding window. It shares `levels` with ours."""
        if window is None or window > self.visibility.positions.max():
            return self
        visibility = replace(self.visibility, window=window)
        windowed = PackedLayout(visibility, self.device, self.fusion, self.group, self.carry)
        windowed.levels = self.levels
        return windowed

    def __getitem__(self, index: Any) -> PackedLayout:
        """Allow a slice that takes all, as Gemma 4's before the layers that share their keys."""
        for part in index if isinstance(index, tuple) else [index]:
            if not isinstance(part, slice) or part not in (slice(None), slice(0, None)):
                raise Unsupported("it applies the attention mask itself")
        return self

    @cached_property
    def _spans(self) -> SpanKernel:
        if self.device.type == "cpu":
            return SpanKernel(self.visibility)
        return GpuSpanKernel(self.visibility)

    @cached_property
    def _stacked(self) -> StackedKernel:
        return StackedKernel(self.visibility)

    @cached_property
    def _stem(self) -> StemKernel | None:
        if self.carry is None or not self.carry.stem or self.visibility.window is not None:
            return None
        return StemKernel(self.visibility, self.carry.stem)

    @cached_property
    def _flex(self) -> FlexKernel:
        return FlexKernel(self.visibility, self.device)

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax
    ) -> Tensor:
        kernel = partial(self._kernel, module)
        if self.group is None:
            return kernel(query, key, value, softmax)
        return attend_across(self.group, kernel, query, key, value, softmax)

    def _kernel(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax
    ) -> Tensor:
        """Attend with FlexAttention, in ever smaller blocks if it fails, or else span by span."""
        if self.carry is not None:
            key, value = self.carry.whole_states(key, value)
        level = self.levels.get(module)
        if level is not None:
            return self._flex(query, key, value, softmax, level)
        fusion = self.fusion
        while fusion is not None and fusion.failure is None and not softmax.dropout:
            try:
                output = self._flex(query, key, value, softmax, fusion.level)
            except Exception as error:  # a new shape can compile anew, long after the self-check
                if is_out_of_memory(error):
                    raise
                fusion.step_down(error)
                continue
            self.levels[module] = fusion.level
            fusion.succeeded()
            return output
        self.levels[module] = None
        if self._stacked.serves(query, key, value, softmax):
            if torch.is_grad_enabled():
                return attend_with_gradients(self._stacked, query, key, value, softmax)
            return self._stacked(query, key, value, softmax)
        if StemKernel.serves(query, value, softmax) and self._stem is not None:
            return self._stem(query, key, value, softmax)
        return self._spans(query, key, value, softmax)


# transformers calls `_mask` itself, and passes on no argument of ours that could hold the layout.
_current: ContextVar[PackedLayout] = ContextVar("packed_layout")


@contextmanager
def packed_attention(text_config: Any, layout: PackedLayout) -> Iterator[None]:
    """Within this block, the model that reads `text_config` attends by `layout`."""
    token = _current.set(layout)
    try:
        with using_attention(text_config, NAME):
            yield
    finally:
        _current.reset(token)


def _mask(local_size: int | None = None, use_vmap: bool = False, **unused: Any) -> PackedLayout:
    """Stand in for transformers' mask function, and return the layout in the mask's place."""
    if use_vmap:  # transformers' sign that the model adds a rule of its own to the mask
        raise Unsupported("it has a mask rule of its own")
    return _current.get().with_window(local_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, PackedLayout):
        raise Unsupported("it builds its own attention mask")
    for name, argument in others.items():
        if isinstance(argument, Tensor) and name not in _HARMLESS_TENSORS:
            raise Unsupported(f"its attention takes `{name}`")
    softmax = Softmax(scaling, dropout, softcap, s_aux)
    return attention_mask.attend(module, query, key, value, softmax), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
