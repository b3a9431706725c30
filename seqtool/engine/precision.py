"""The device, and what each `precision` option means on it."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from seqtool.config.model import PRECISIONS
from seqtool.errors import ConfigError, did_you_mean

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    name: str
    weights: torch.dtype
    autocast: torch.dtype | None = None

    @property
    def compute(self) -> torch.dtype:
        return self.autocast or self.weights

    def context(self, device: torch.device) -> AbstractContextManager[Any]:
        # No cache: it would keep a second copy of all the weights until the forward ends.
        if self.autocast is None:
            return nullcontext()
        return torch.autocast(device.type, self.autocast, cache_enabled=False)

    @classmethod
    def of_weights(cls, dtype: torch.dtype) -> Precision:
        names = {value: name for name, value in _DTYPES.items()}
        return cls(names.get(dtype, str(dtype)), dtype)


def choose_precision(name: str, device: torch.device) -> Precision:
    if name not in PRECISIONS:
        raise ConfigError(f"There is no precision '{name}'.{did_you_mean(name, PRECISIONS)}")
    if name == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        name = "bf16" if native else "fp32"
    if name.startswith("amp_"):
        return Precision(name, torch.float32, _DTYPES[name.removeprefix("amp_")])
    return Precision(name, _DTYPES[name])


def choose_device(name: str, ranks: int = 1) -> torch.device:
    """`auto` is this rank's CUDA device, else Apple's GPU for a single process, else the CPU."""
    if name == "auto":
        apple = ranks == 1 and torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if apple else "cpu"
    try:
        device = torch.device(name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(
            f"device={name} is not available here. Use auto, cpu, cuda, cuda:<index> or mps."
        ) from error
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, so that the host goes on to the next batch while a GPU works."""
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)
