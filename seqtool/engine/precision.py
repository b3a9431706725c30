"""What each `precision` option means, and which to advise on a device."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from seqtool.config import PRECISIONS
from seqtool.errors import ConfigError, did_you_mean

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    """The dtype in which weights are kept, and any other in which the forward pass runs."""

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
        name = "bf16" if device.type == "cuda" and not lacks_bf16(device) else "fp32"
    if name.startswith("amp_"):
        return Precision(name, torch.float32, _DTYPES[name.removeprefix("amp_")])
    return Precision(name, _DTYPES[name])


def lacks_bf16(device: torch.device) -> bool:
    """NVIDIA's cards before Ampere, such as the T4 and V100, only emulate it, and slowly."""
    nvidia = device.type == "cuda" and not torch.version.hip
    return nvidia and torch.cuda.get_device_capability(device) < (8, 0)


def narrower_precision(dtype: torch.dtype, device: torch.device) -> list[str]:
    """The setting to advise when memory runs out, if any would help."""
    return [f"precision={'fp16' if lacks_bf16(device) else 'bf16'}"] if dtype.itemsize > 2 else []


def wider_precision(dtype: torch.dtype, device: torch.device) -> list[str]:
    """The settings to advise after a NaN or an overflow, if any would help."""
    if dtype == torch.float16 and not lacks_bf16(device):
        return ["precision=bf16", "precision=fp32"]
    return ["precision=fp32"] if dtype.itemsize == 2 else []
