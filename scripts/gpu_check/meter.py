"""A call's time and peak memory: on a GPU what torch allocated, on the CPU the resident set."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class Measured:
    result: Any
    seconds: float
    peak_gb: float


def measure(work: Callable[[], Any], on_gpu: bool) -> Measured:
    """`work` returns Python numbers, so the device has finished when it returns."""
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # This resets Linux's high-water mark.
    started = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    peak = torch.cuda.max_memory_allocated() if on_gpu else _peak_rss()
    return Measured(result, seconds, peak / 1e9)


def _peak_rss() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)
