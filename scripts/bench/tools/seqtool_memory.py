"""`seqtool train`, with its peak RSS before the steps and in them. This needs Linux."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any
from unittest.mock import patch

from seqtool.cli.main import run
from seqtool.training.trainer import Trainer

_RESET_PEAK = "5"  # what clear_refs takes for that, in proc(5)


class Tool:
    def train(self, settings: list[str]) -> tuple[float, float]:
        """Return both peaks, in GB."""
        step = Trainer.step
        peaks = []

        def measured_step(trainer: Trainer) -> Any:
            if not peaks:
                peaks.append(_peak_gb())
                Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
            figures = step(trainer)
            peaks.append(_peak_gb())
            return figures

        with patch.object(Trainer, "step", measured_step):
            code = run(["train", *settings])
        if code:
            raise SystemExit(code)
        return peaks[0], peaks[-1]


def _peak_gb() -> float:
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024 / 1e9
