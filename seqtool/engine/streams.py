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
# Some of peft rewires a module in each pass, as LoRA on experts does, so it is known by class.
_KNOWN_CLASSES = (
    "torch.nn.modules.",
    "transformers.",
    "peft.peft_model.",
    "peft.tuners.lora.model.LoraModel",
    "peft.tuners.lora.layer.Linear",
    "peft.tuners.lora.layer.Embedding",
    "peft.utils.other.ModulesToSaveWrapper",
)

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
        f"{type(module).__module__}.{type(module).__name__}".startswith(_KNOWN_CLASSES)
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


def state_written(model: nn.Module, work: Callable[[], object]) -> str | None:
    """Run `work`, and name an attribute or buffer of `model` that it changes, if it changes any.

    Each module is also looked at as it is called, which shows what is changed and put back.
    """
    names = {module: name or "the model" for name, module in model.named_modules()}
    changed: list[str] = []

    def compare(module: nn.Module, *unused: Any) -> None:
        for key, (value, revision) in _state(module).items():
            was = before[module].get(key)
            if was is None or was[0] is not value or was[1] != revision:
                changed.append(f"{key} of {names[module]}")

    with ExitStack() as stack:
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(compare))
        before = {module: _state(module) for module in names}
        work()
        for module in names:
            compare(module)
    return changed[0] if changed else None


def _state(module: nn.Module) -> dict[str, tuple[Any, int]]:
    entries = {**vars(module), **module._buffers, "the class": type(module)}
    return {key: (value, _revision(value)) for key, value in entries.items()}


def _revision(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return 0 if value.is_inference() else int(value._version)
    return len(value) if isinstance(value, dict | list | set) else 0
