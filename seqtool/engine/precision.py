"""What each `precision` option means, and which to advise on a device."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from seqtool.config import PRECISIONS
from seqtool.errors import ConfigError, did_you_mean

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The most noise, in nats, at which a model keeps its scores. Sound models measure up to 0.26 in
# bf16 and 0.03 in fp16. In bf16, pythia-14m measures 0.35 and its perplexity rises by 2%, and
# pythia-70m measures 2 to 4 and its perplexity doubles. In fp16 it measures 0.36, and rises by 6%.
_NOISE_LIMIT = 0.3
_FP16_NOISE_LIMIT = 0.2


@dataclass(frozen=True)
class Precision:
    """The dtype in which weights are kept, and any other in which the forward pass runs.

    A precision is `on_trial` while `auto` has proposed it, and the model's noise is not yet known.
    """

    name: str
    weights: torch.dtype
    autocast: torch.dtype | None = None
    on_trial: bool = field(default=False, compare=False)

    @property
    def compute(self) -> torch.dtype:
        return self.autocast or self.weights

    def context(self, device: torch.device) -> AbstractContextManager[Any]:
        """Return the context in which the forward pass runs."""
        if self.autocast is None:
            return nullcontext()
        # The cache is off, as it would keep a second copy of all weights until the forward ends.
        return torch.autocast(device.type, self.autocast, cache_enabled=False)

    @classmethod
    def of_weights(cls, dtype: torch.dtype) -> Precision:
        """Return the precision that runs weights of `dtype` as they are."""
        for name, named_dtype in _DTYPES.items():
            if named_dtype == dtype:
                return cls(name, dtype)
        return cls(str(dtype), dtype)


class TooNoisy(Exception):
    """A model does not keep its scores in the precision that was on trial."""

    def __init__(self, noise: float) -> None:
        super().__init__(noise)
        self.noise = noise


def choose_precision(name: str, device: torch.device) -> Precision:
    """Return the named precision. `auto` is what the device offers, which noise may rule out."""
    if name not in PRECISIONS:
        raise ConfigError(f"There is no precision '{name}'.{did_you_mean(name, PRECISIONS)}")
    if name == "auto":
        name = "bf16" if offers_bf16(device) else "fp32"
    if name.startswith("amp_"):
        return Precision(name, torch.float32, _DTYPES[name.removeprefix("amp_")])
    return Precision(name, _DTYPES[name])


def offers_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and not lacks_bf16(device)


def noise_limit(dtype: torch.dtype) -> float:
    """Return the most noise, in nats, at which a model keeps its scores in `dtype`."""
    if dtype == torch.float16:
        return _FP16_NOISE_LIMIT
    return _NOISE_LIMIT


def keeps_scores(noise: float, precision: Precision) -> bool:
    """Return whether a model with this much noise may be trusted. In fp32 it always is."""
    return precision.compute.itemsize > 2 or noise <= noise_limit(precision.compute)


def use_ieee_fp32() -> None:
    """Switch TF32 off for the process. It keeps 10 of the 23 bits of an fp32 mantissa.

    NVIDIA's containers switch it on for products, and torch does for convolutions.
    """
    torch.backends.fp32_precision = "ieee"  # type: ignore[attr-defined]
    # torch's older switches override that one, and raise when read if they disagree with it.
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False


def uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def lacks_bf16(device: torch.device) -> bool:
    """NVIDIA's cards before Ampere, such as the T4 and V100, only emulate it, and slowly."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) < (8, 0)


def narrower_precision(dtype: torch.dtype, device: torch.device) -> list[str]:
    """Return the setting to advise when memory runs out, if any would help."""
    if dtype.itemsize <= 2:
        return []
    if lacks_bf16(device):
        return ["precision=fp16"]
    return ["precision=bf16"]


def wider_precision(dtype: torch.dtype, device: torch.device) -> list[str]:
    """Return the settings to advise after a NaN or an overflow, if any would help."""
    if dtype.itemsize != 2:
        return []
    if dtype == torch.float16 and not lacks_bf16(device):
        return ["precision=bf16", "precision=fp32"]
    return ["precision=fp32"]
