"""The undocumented names of bitsandbytes."""

from __future__ import annotations

from typing import Any

from seqtool.private_api import read, write

_LIBRARY = "bitsandbytes"


def forbid_repacking(layer: Any) -> None:
    """Keep a 4-bit layer's weight in its usual layout, also on a CPU with bf16 instructions."""
    write(_LIBRARY, layer, "support_avx512bf16_for_cpu", False)


def int8_row_scales(layer: Any) -> Any:
    """Return each row's largest magnitude [out], for an 8-bit layer that has not run yet."""
    return read(_LIBRARY, layer, "weight.SCB")
