"""Support a backward pass after the fast paths are off again, as in a user's own training loop.

Only activation checkpointing runs the model's code in backward. Each function that it is handed
is therefore wrapped in one that switches that batch's fast paths on again while it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from seqtool.engine.backbone import Backbone, BatchForward
from seqtool.errors import ConfigError
from seqtool.private_api.torch import is_forward_grad_enabled, saved_tensor_hooks
from seqtool.private_api.transformers import checkpoint_function_attribute
from seqtool.types import Batch


@contextmanager
def prepared_for_late_backward(backbone: Backbone, batch: Batch) -> Iterator[BatchForward]:
    """Act as `Backbone.prepared`, but let backward follow the block. The model keeps no trace."""
    with backbone.prepared(batch) as work, ExitStack() as stack:
        reruns = _Reruns(partial(backbone.fast_paths_on, work))
        stack.callback(reruns.end_forward)
        if torch.is_grad_enabled():
            # transformers' layers and torch's CheckpointWrapper keep their function under these.
            function_names = (checkpoint_function_attribute(), "checkpoint_fn")
            for module in backbone.model.modules():
                attributes = vars(module)
                for name in attributes.keys() & function_names:
                    original = attributes[name]
                    stack.callback(attributes.__setitem__, name, original)
                    attributes[name] = partial(reruns.checkpoint, original)
                stack.enter_context(module.register_forward_pre_hook(reruns.refuse_others))
        yield work


class _Reruns:
    """This object switches a batch's fast paths on again for each function that is rerun."""

    def __init__(self, fast_paths_on: Callable[[], Any]) -> None:
        self._fast_paths_on = fast_paths_on
        self._paths_are_on = True
        self._depth = 0  # how many known checkpoint functions enclose the code that is running
        self._callers_state = _autograd_state()

    def end_forward(self) -> None:
        self._paths_are_on = False

    def checkpoint(
        self, original: Any, function: Callable[..., Any], /, *arguments: Any, **keywords: Any
    ) -> Any:
        """Checkpoint `function` by the model's `original` checkpoint function."""
        # The reentrant kind reports a weight's gradient once a batch, which DDP cannot take, and
        # gives a LoRA none at all unless the embeddings require one.
        if getattr(original, "keywords", {}).get("use_reentrant"):
            original = partial(original, use_reentrant=False)
        self._depth += 1
        try:
            return original(partial(self._run, function), *arguments, **keywords)
        finally:
            self._depth -= 1

    def _run(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if self._paths_are_on:
            return function(*arguments, **keywords)
        with self._fast_paths_on():
            return function(*arguments, **keywords)

    def refuse_others(self, module: nn.Module, arguments: Any) -> None:
        """Refuse an unknown kind of checkpointing, which would rerun a layer without its mask."""
        if self._depth:
            return
        state = _autograd_state()
        if state == self._callers_state:
            return
        has_forward_gradients, hooks = state
        if not has_forward_gradients or "checkpoint" in repr(hooks):
            raise ConfigError(
                "This model checkpoints its activations in a way that log_probs cannot follow. "
                "Use model.gradient_checkpointing_enable(), or torch's checkpoint_wrapper."
            )


def _autograd_state() -> tuple[bool, Any]:
    """Return whether forward-mode gradients are on, and the hooks on saved tensors.

    A reentrant checkpoint turns the former off, and the other kind sets hooks.
    """
    return is_forward_grad_enabled(), saved_tensor_hooks()
