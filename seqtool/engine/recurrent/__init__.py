"""Send a hybrid model's convolutions and scans along a packed row's prefix tree.

transformers copies a few functions, under the same names, into the module of each hybrid model.
For the length of a batch, those names lead to a RecurrentLayout instead. Only this model's mixers
are diverted: another model of the same class, in any thread, still gets the usual functions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from seqtool.engine.diversion import defining_modules, diverted
from seqtool.engine.failures import Unsupported
from seqtool.engine.model_info import ModelInfo
from seqtool.engine.recurrent.layout import RecurrentLayout


class SharedFunction(NamedTuple):
    """What stands in for one of transformers' functions, and where its GPU kernel comes from."""

    stand_in: Callable[..., Any]
    module: str
    package: str


_FLA = ("fla", "flash-linear-attention")
_MAMBA = ("mamba_ssm", "mamba-ssm")
SHARED_FUNCTIONS = {
    "causal_conv1d_fn": SharedFunction(RecurrentLayout.convolve, "causal_conv1d", "causal-conv1d"),
    "torch_chunk_gated_delta_rule": SharedFunction(RecurrentLayout.delta_rule, *_FLA),
    "chunk_kimi_delta_attention": SharedFunction(RecurrentLayout.delta_rule, *_FLA),
    "mamba2_chunk_scan": SharedFunction(RecurrentLayout.mamba2, *_MAMBA),
    "mamba2_split_conv1d_scan_combined": SharedFunction(RecurrentLayout.decline, *_MAMBA),
}

# A mixer sets this in whichever thread runs it. On a GPU, backward reruns layers in another thread.
_running: ContextVar[RecurrentLayout | None] = ContextVar("recurrent_layout", default=None)


def missing_kernel_packages(model_info: ModelInfo) -> list[str]:
    """Name the packages that would run this model's mixers faster on a GPU, and are not there."""
    packages = set()
    for _, name in _shared_functions(model_info):
        if find_spec(SHARED_FUNCTIONS[name].module) is None:
            packages.add(SHARED_FUNCTIONS[name].package)
    return sorted(packages)


@contextmanager
def along_the_tree(model_info: ModelInfo, layout: RecurrentLayout) -> Iterator[None]:
    """Within this block, the model's mixers follow `layout`."""
    with ExitStack() as stack:
        for module, name in _shared_functions(model_info):
            stack.enter_context(diverted(module, name, partial(_route, name)))
        for mixer in model_info.mixers:
            watch = _MixerWatch(layout)
            stack.enter_context(mixer.register_forward_pre_hook(watch.enter))
            stack.enter_context(mixer.register_forward_hook(watch.check))
            # Activation checkpointing ends a rerun early, by an exception.
            stack.enter_context(mixer.register_forward_hook(watch.leave, always_call=True))
        yield


class _MixerWatch:
    """Hooks that divert one mixer's calls, and make sure that it has made them."""

    def __init__(self, layout: RecurrentLayout) -> None:
        self._layout = layout

    def enter(self, mixer: nn.Module, arguments: Any) -> None:
        self._outer = _running.get()
        self._convolutions = self._layout.convolutions
        self._scans = self._layout.scans
        _running.set(self._layout)

    def check(self, mixer: nn.Module, arguments: Any, output: Any) -> None:
        """Refuse a mixer with code of its own. Among experts in bf16, its leak could go unseen."""
        # Mamba and DeltaNet both keep the rate at which their state decays under this name.
        has_recurrence = any(hasattr(module, "A_log") for module in mixer.modules())
        if has_recurrence and self._layout.scans == self._scans:
            raise Unsupported(f"its {type(mixer).__name__} has a recurrence of its own")
        if self._layout.convolutions == self._convolutions:
            raise Unsupported(f"its {type(mixer).__name__} has a convolution of its own")

    def leave(self, mixer: nn.Module, arguments: Any, output: Any) -> None:
        _running.set(self._outer)


def _route(name: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Send a call of a shared function along the running mixer's layout, if there is one."""
    layout = _running.get()
    if layout is None:
        return function(*arguments, **keywords)
    return SHARED_FUNCTIONS[name].stand_in(layout, function, *arguments, **keywords)


def _shared_functions(model_info: ModelInfo) -> list[tuple[ModuleType, str]]:
    """List the shared functions that the modules of the mixers' classes have."""
    functions = []
    for module in defining_modules(model_info.mixers):
        for name in SHARED_FUNCTIONS:
            if hasattr(module, name):
                functions.append((module, name))
    return functions
