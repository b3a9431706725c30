"""Decide from the size of the work which fast paths repay their compilation on a GPU.

Nothing here is timed. The figures are estimates for an H100, so the same work gets the same paths
on every rank, on every card and after a resume.
"""

from __future__ import annotations

import os

import torch

from seqtool.engine.model_info import ModelInfo
from seqtool.errors import ConfigError, either

OVERRIDE = "SEQTOOL_COMPILE"
COMPILED_PATHS = ("fused_head", "fused_attention", "fused_layers")
_CHOICES = ("auto", "all", "none", *COMPILED_PATHS)

_SECONDS_TO_COMPILE = {"fused_head": 10, "fused_attention": 15, "fused_layers": 15}
_BYTES_PER_SECOND = 3e12
_BYTES_SAVED_PER_LOGIT = 20
_BYTES_SAVED_PER_HIDDEN_UNIT = 160  # in one layer's norms, RoPE and activation
# Unfused attention costs the host about 60 microseconds for a span of about 256 positions.
_SECONDS_SAVED_PER_ATTENTION = 60e-6 / 256
# With gradients a position saves three times as much, and there is twice as much to compile.
TRAINING_FACTOR = 1.5
# With fewer positions times hidden units, fused layers cost the host more than they save the GPU.
_LEAST_FUSED_BATCH = 2**22


def compiles_on(device: torch.device) -> bool:
    return device.type == "cuda"


class Workload:
    """A workload counts the positions that one rank's model computes, and says what they repay."""

    def __init__(self, model_info: ModelInfo, device: torch.device) -> None:
        self._model_info = model_info
        self._asked = os.environ.get(OVERRIDE) or "auto"
        if self._asked not in _CHOICES:
            raise ConfigError(f"{OVERRIDE} must be {either(list(_CHOICES))}, not '{self._asked}'.")
        if not compiles_on(device):
            self._asked = "none"
        self._done = 0.0
        self._most_expected = 0.0
        self._is_settled = False

    @property
    def is_open(self) -> bool:
        """Whether more work could still bring in another path."""
        if self._asked != "auto" or self._is_settled:
            return False
        return len(self.paths()) < len(COMPILED_PATHS)

    def add(self, positions: float, still_to_come: float = 0) -> None:
        """Count work that is about to run. `still_to_come` is an estimate, which is not added."""
        if self.is_open:
            self._done += positions
            self._most_expected = max(self._most_expected, self._done + still_to_come)

    def settle(self, positions: float) -> None:
        """State all the work at once. Whatever is added later changes nothing."""
        self.add(positions)
        self._is_settled = True

    def paths(self) -> list[str]:
        """List the compiled paths that are worth proving."""
        if self._asked == "all":
            return list(COMPILED_PATHS)
        if self._asked != "auto":
            return [path for path in COMPILED_PATHS if path == self._asked]
        return [path for path in COMPILED_PATHS if self._most_expected >= self.break_even(path)]

    def break_even(self, path: str) -> float:
        """Return the number of positions at which `path` has saved the time that it compiles."""
        model_info = self._model_info
        layers = model_info.num_layers
        saved: float
        if path == "fused_head":
            saved = model_info.config.vocab_size * _BYTES_SAVED_PER_LOGIT / _BYTES_PER_SECOND
        elif path == "fused_attention":
            saved = layers * _SECONDS_SAVED_PER_ATTENTION
        else:
            saved = layers * model_info.width * _BYTES_SAVED_PER_HIDDEN_UNIT / _BYTES_PER_SECOND
        return _SECONDS_TO_COMPILE[path] / saved

    def suits_fused_layers(self, positions: int) -> bool:
        """Say whether a batch of this size gains by the fused layers, or is told to use them."""
        return self._asked != "auto" or positions * self._model_info.width >= _LEAST_FUSED_BATCH
