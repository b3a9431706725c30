"""Compile a function of tensors once, for any number of rows."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from seqtool.engine.failures import NotCompiled
from seqtool.private_api.torch import mark_dynamic_height, with_dynamo_settings, with_shape_settings

_USUAL_HEIGHT = 4096  # kernels are laid out for this, not for the few rows that they first see
_OPTIONS = {
    # Values are rounded where the plain code rounds them. Otherwise a fused multiply-add would
    # round a logit in one way for its maximum, and in another after it.
    "emulate_precision_casts": True,
    # A reduction that was tuned by timing would add in another order on the next run.
    "deterministic": True,
}


@cache
def compiled_by_rows(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `kernel` for any height of its positional arguments. All other sizes are static."""

    def never_eager(*by_row: Tensor, **shared: Any) -> Any:
        if not torch.compiler.is_compiling():  # It would be slower than the path that it replaces.
            raise NotCompiled
        return kernel(*by_row, **shared)

    options: dict[str, Any] = dict(_OPTIONS)
    compiled: Callable[..., Any] = torch.compile(
        never_eager, fullgraph=True, dynamic=False, options=options
    )
    compiled = with_dynamo_settings(compiled, recompile_limit=256)
    # Without this, a single row would get a kernel of its own.
    compiled = with_shape_settings(compiled, backed_size_oblivious=True)

    def launch(*by_row: Tensor, **shared: Any) -> Any:
        for tensor in by_row:
            mark_dynamic_height(tensor, _USUAL_HEIGHT)
        return compiled(*by_row, **shared)

    return launch


def raise_if_out_of_memory(error: Exception) -> None:
    """Raise the allocator's error, which the compiler may have wrapped. The kernel is sound."""
    for cause in (error, getattr(error, "inner_exception", None)):
        if isinstance(cause, torch.OutOfMemoryError):
            raise cause from None
