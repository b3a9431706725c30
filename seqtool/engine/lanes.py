"""Score two batches at once on a CPU, each in a lane with half of the threads.

Threads that share one batch wait for each other after every operation, and for Python between
them. Of two lanes, one computes while the other runs Python, and the first to finish helps the
other with its head.

Both lanes go through the same model. So its forward pass must keep nothing in its modules, and a
hook that serves one batch must pass over the other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import nn

from seqtool.engine.model_info import ModelInfo
from seqtool.engine.task_sharing import Offers, offering
from seqtool.private_api.torch import has_forward_hooks, has_global_forward_hooks

T = TypeVar("T")

# Below these sizes the time goes to Python, which runs in only one lane at a time.
_LEAST_WIDTH = 512
_LEAST_POSITIONS = 256
_MOST_POSITIONS = 2048  # Beyond this, a second batch's memory matters more than the time.
# With a smaller partner, the larger batch would lose more on half the threads than both gain.
_LEAST_SHARE = 0.8
# Classes whose full names begin so keep no state in a model that can be packed. Of peft's, only
# plain LoRA is listed: a LoRA on experts, for one, rewrites their weights during each forward.
_KNOWN_CODE = (
    "torch.nn.",
    "transformers.",
    "peft.peft_model.",
    "peft.tuners.lora.model.LoraModel",
    "peft.tuners.lora.layer.Linear",
    "peft.tuners.lora.layer.Embedding",
    "peft.utils.other.ModulesToSaveWrapper",
)

_lane: ContextVar[Offers | None] = ContextVar("lane", default=None)


def suit_model(model_info: ModelInfo) -> bool:
    """Say whether lanes are worth proving for this model."""
    is_wide = model_info.width >= _LEAST_WIDTH
    keeps_state = model_info.mixers or model_info.has_changing_rope
    return is_wide and not keeps_state and are_open(model_info.model)


def suit_sizes(first: int, second: int) -> bool:
    """Say whether batches of so many positions are faster side by side."""
    smaller, larger = sorted((first, second))
    return larger <= _MOST_POSITIONS and smaller >= max(_LEAST_POSITIONS, _LEAST_SHARE * larger)


def are_open(model: nn.Module) -> bool:
    """Say whether lanes may run now. The caller can change all this after the self-check.

    Others' code, such as a hook, may expect one batch at a time.
    """
    if torch.get_num_threads() % 2:
        return False
    if has_global_forward_hooks():
        return False
    for module in model.modules():
        is_known = f"{type(module).__module__}.{type(module).__name__}".startswith(_KNOWN_CODE)
        if not is_known or "forward" in vars(module) or has_forward_hooks(module):
            return False
    return True


@contextmanager
def new_lane() -> Iterator[Offers]:
    """Within this block, hooks and shared tasks belong to a new lane. Its offers identify it."""
    with offering() as lane:
        token = _lane.set(lane)
        try:
            yield lane
        finally:
            _lane.reset(token)


def in_this_lane(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a module's hook, so that it does nothing in any other lane than the current one."""
    owner = _lane.get()

    def guarded(*arguments: Any) -> Any:
        if _lane.get() is not owner:
            return None
        return hook(*arguments)

    return guarded


def run_together(lanes: Sequence[Offers], jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run two lanes' jobs at once without gradients. Both have ended on return."""
    threads = torch.get_num_threads()

    def run(index: int) -> T:
        # Each thread has its own setting of these two.
        torch.set_num_threads(max(1, threads // 2))
        with torch.no_grad():
            try:
                result = jobs[index]()
            finally:
                lanes[index].close()
            lanes[1 - index].take_until_closed()
        return result

    try:
        with ThreadPoolExecutor(1, "lane") as pool:
            try:
                running = pool.submit(run, 1)
                return [run(0), running.result()]
            finally:  # After Ctrl-C at any point, the second lane must not wait for the first.
                lanes[0].close()
    finally:
        torch.set_num_threads(threads)
