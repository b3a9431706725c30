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
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from torch import nn

from seqtool.engine.model_info import ModelInfo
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

_lane: ContextVar[Lane | None] = ContextVar("lane", default=None)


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


class Lane:
    """A lane runs one batch. It offers tasks to the other lane, for when that has finished."""

    def __init__(self) -> None:
        # Each offer is some tasks, and their results so far by index. None ends the offers.
        self.offers: SimpleQueue[tuple[Sequence[Callable[[], Any]], dict[int, Any]] | None]
        self.offers = SimpleQueue()

    def take_offers(self) -> None:
        """Do this lane's tasks from the last back, until it has ended. The other calls this."""
        for tasks, results in iter(self.offers.get, None):
            for index in reversed(range(len(tasks))):
                if index in results:
                    break
                results[index] = tasks[index]()


@contextmanager
def new_lane() -> Iterator[Lane]:
    """Within this block, `in_this_lane` and `share` belong to a new lane."""
    lane = Lane()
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


def share(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Return the tasks' results. The other lane does some of them, if it has finished its batch.

    A task must change nothing, as both lanes may do the one at which they meet. They have equally
    many threads, so no result depends on which lane gave it.
    """
    results: dict[int, T] = {}
    lane = _lane.get()
    if lane is not None:
        lane.offers.put((tasks, results))
    for index, task in enumerate(tasks):
        if index not in results:
            results[index] = task()
    return [results[index] for index in range(len(tasks))]


def run_together(lanes: Sequence[Lane], jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run two lanes' jobs at once without gradients. Both have ended on return."""
    threads = torch.get_num_threads()

    def run(index: int) -> T:
        # Each thread has its own setting of these two.
        torch.set_num_threads(max(1, threads // 2))
        with torch.no_grad():
            try:
                result = jobs[index]()
            finally:
                lanes[index].offers.put(None)
            lanes[1 - index].take_offers()
        return result

    try:
        with ThreadPoolExecutor(1, "lane") as pool:
            try:
                running = pool.submit(run, 1)
                return [run(0), running.result()]
            finally:  # After Ctrl-C at any point, the second lane must not wait for the first.
                lanes[0].offers.put(None)
    finally:
        torch.set_num_threads(threads)
