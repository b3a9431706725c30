"""Say in words why a fast path cannot be used.

An exception's own text, such as two tensor sizes that differ, tells a user nothing. So a known
cause is named, and any other is described by what failed. SEQTOOL_DEBUG=1 shows the traceback.
"""

from __future__ import annotations

import os
import re
import traceback
from dataclasses import dataclass

from seqtool.engine.devices import is_out_of_memory
from seqtool.errors import DEBUG
from seqtool.messages import warn
from seqtool.private_api import LibraryChanged

# Each pattern is searched for in an exception's text. A cause may quote the pattern's groups.
_CAUSES = {
    # The model has used the layout, which stands in for its mask, as a tensor.
    r"PackedLayout": "it applies the attention mask itself",
    r"out of resource.*Required: (\d+),? Hardware limit: ?(\d+)": (
        r"a kernel needs \1 bytes of shared memory, and the card has \2"
    ),
    r"Python\.h": "compiling its kernel needs Python's headers, which are not installed",
    r"(?i)\b(no|failed to find)( working)? C(\+\+)? compiler": (
        "compiling its kernel needs a C compiler, and there is none"
    ),
    r"working triton installation": "compiling its kernel needs Triton, which is not installed",
    r"too old to be supported by the triton": "this card is too old for Triton's kernels",
}
_KERNEL_FAILS = "torch cannot compile or run its kernel here"
# What it means if the model raises an exception of unknown cause on each path.
_CRASHES = {
    "tiled_head": "the model fails when its head runs apart from its layers",
    "fused_head": _KERNEL_FAILS,
    "right_padding": "the model fails on a padded batch",
    "left_padding": "the model fails on a batch that is padded on the left",
    "packed": "the model fails on a row of several examples",
    "shared_prefixes": "the model fails on examples that share a prefix",
    "carried_prefixes": "the model fails on a prefix from an earlier batch",
    "fused_attention": _KERNEL_FAILS,
    "fused_layers": _KERNEL_FAILS,
    "fused_activations": "the model fails when its activation function is replaced",
    "trimmed_last_layer": "the model fails when its last layer skips positions",
    "cpu_kernels": "the faster matmul fails on this model's layers",
    "lean_layers": "the model fails when its norms and activations are replaced",
    "paired_batches": "the model fails on two batches at once",
    "sequence_parallel": "the model fails on a slice of a row",
}


class Unsupported(Exception):
    """The model does something that a fast path cannot. The message says what."""


class NotCompiled(RuntimeError):
    """torch ran a kernel's Python as it is, as under TORCHDYNAMO_DISABLE=1."""

    def __init__(self) -> None:
        super().__init__("torch.compile is disabled")


@dataclass(frozen=True)
class Failure:
    """Why a trial of fast paths failed. `cause` is None after an exception of unknown cause."""

    cause: str | None

    @classmethod
    def of_exception(cls, error: Exception) -> Failure:
        if os.environ.get(DEBUG):
            warn("".join(traceback.format_exception(error)))
        return cls(_known_cause(error))

    def reason(self, path: str) -> str:
        """Return the words for it, where `path` is the one that the trial added."""
        return self.cause or _CRASHES[path]


def _known_cause(error: Exception) -> str | None:
    if isinstance(error, Unsupported | NotCompiled):
        return str(error)
    if isinstance(error, LibraryChanged):
        return error.reason
    if is_out_of_memory(error):
        return "it ran out of memory"
    for pattern, cause in _CAUSES.items():
        match = re.search(pattern, str(error))
        if match:
            return match.expand(cause)
    return None
