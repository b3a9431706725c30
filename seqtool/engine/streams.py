"""Two batches at a time on CPU, each on half of torch's threads.

Threads that share one batch wait for each other after every operation, and for Python before the
next. Streams do neither. They share one model, so its forward must keep no state.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from seqtool.engine.backbone import Backbone

STREAMS = 2
_KNOWN_PACKAGES = ("torch.nn.", "transformers.", "peft.")

Job = TypeVar("Job")
Result = TypeVar("Result")


def can_stream(backbone: Backbone) -> bool:
    """Whether the threads divide, and no code runs that may count on having the model to itself.

    Ask each time: between two calls a user may add a hook, or change the threads.
    """
    if backbone.device.type != "cpu" or torch.get_num_threads() % STREAMS:
        return False
    if torch.is_autocast_enabled("cpu"):  # the caller's own, which other threads would not get
        return False
    hooks = nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return False
    return not backbone.anatomy.rope_follows_length and all(
        type(module).__module__.startswith(_KNOWN_PACKAGES)
        and not (module._forward_hooks or module._forward_pre_hooks or module._compiled_call_impl)
        and "forward" not in vars(module)
        for module in backbone.model.modules()
    )


@contextmanager
def streamed(
    backbones: Sequence[Backbone], work: Callable[[Job], Result], jobs: Sequence[Job]
) -> Iterator[Iterator[Result]]:
    """The results of `work` on packed batches, in order. Leaving early abandons the rest."""
    threads = torch.get_num_threads()
    abandoned = threading.Event()

    def start() -> None:
        torch.get_num_threads()  # a thread's first call sets its count, and would undo ours
        torch.set_num_threads(threads // STREAMS)

    def run(job: Job) -> Result:
        with torch.no_grad():
            return work(job)

    def leave_if_abandoned(module: nn.Module, arguments: Any) -> None:
        if abandoned.is_set():
            raise CancelledError

    with ExitStack() as stack:
        for backbone in backbones:
            stack.enter_context(backbone.shared_by_threads())
            for layer in backbone.anatomy.layers:
                stack.enter_context(layer.register_forward_pre_hook(leave_if_abandoned))
        stack.callback(torch.set_num_threads, threads)  # the default for threads that start later
        pool = ThreadPoolExecutor(STREAMS, "seqtool-stream", start)
        stack.callback(pool.shutdown, cancel_futures=True)
        stack.callback(abandoned.set)
        yield pool.map(run, jobs)


class Snapshot:
    """A model's attributes and buffers, to see whether a forward pass changes any."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._before = self._state()

    def _state(self) -> dict[str, tuple[Any, int]]:
        return {
            f"{name}.{key}".lstrip("."): (value, _revision(value))
            for name, module in self._model.named_modules()
            for key, value in (*vars(module).items(), *module._buffers.items())
        }

    def first_change(self) -> str | None:
        for name, (value, revision) in self._state().items():
            before = self._before.get(name)
            if before is None or before[0] is not value or before[1] != revision:
                return name
        return None


def _revision(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return 0 if value.is_inference() else int(value._version)
    return len(value) if isinstance(value, dict | list | set) else 0
