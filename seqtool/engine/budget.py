"""A batch's token budget, in scoring and in training, and how it shrinks if memory runs out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import torch

from seqtool.batching.plan import CPU_BUDGET, Batching
from seqtool.config import Config
from seqtool.engine.devices import is_out_of_memory
from seqtool.errors import RunError, either
from seqtool.messages import warn

if TYPE_CHECKING:
    from seqtool.engine.backbone import Backbone

T = TypeVar("T")

_GPU_BUDGET = 16384  # more tokens than this make a GPU no faster
_HOST_CARRY_BYTES = 2**31
# For each token and hidden unit, at a layer's peak without gradients. It is a generous guess.
_PEAK_BYTES = 128
_KEPT_BYTES = 32  # what a layer keeps for backward, for each byte of its hidden states


def token_budget(
    backbone: Backbone | None, training: bool = False, recomputes: bool = False
) -> int:
    """Return one rank's default budget. With no model, as in collate-check, it is that of a CPU.

    Backward keeps every layer's activations, unless activation checkpointing `recomputes` them.
    """
    least = CPU_BUDGET // 2 if training else CPU_BUDGET
    if backbone is None or backbone.device.type != "cuda":
        return least
    # This goes by total memory, not free memory, as every rank must come to the same budget.
    memory = torch.cuda.get_device_properties(backbone.device).total_memory
    width = backbone.model_info.width
    if training:
        layers = backbone.model_info.num_layers
        kept_layers = 2 + layers / 16 if recomputes else layers
        bytes_per_token = kept_layers * width * backbone.precision.compute.itemsize * _KEPT_BYTES
        tokens = memory // 4 / bytes_per_token
    else:
        bytes_per_token = width * _PEAK_BYTES
        tokens = memory // 8 // bytes_per_token // least * least
    return int(min(max(tokens, least), _GPU_BUDGET))


def training_batching(batching: Batching, config: Config, backbone: Backbone | None) -> Batching:
    """Give `batching` the budget of a micro-batch.

    A prefix needs its gradient, so it cannot be carried: a micro-batch grows to share it.
    """
    recomputes = config.train.activation_checkpointing
    parallel = config.parallel
    if config.collator.max_tokens:
        return batching.with_budget(config.collator.max_tokens)
    budget = token_budget(backbone, training=True, recomputes=recomputes) * parallel.sp_degree
    growth = 3.0 if recomputes else 1.0
    if parallel.shard_weights or parallel.sp_degree > 1:  # running out of memory would end the run
        growth = 0.25
    return replace(batching.with_budget(budget), growth=growth)


def carry_budget(backbone: Backbone) -> int:
    """Return the longest prefix whose keys and values may stay on the device between batches."""
    width = backbone.model_info.key_value_width
    layers = backbone.model_info.num_layers
    bytes_per_position = 2 * layers * width * backbone.precision.weights.itemsize
    return int(_carry_bytes(backbone) // bytes_per_position)


def snapshot_budget(backbone: Backbone) -> int:
    """Return the bytes of recurrent states that may stay on the device between batches."""
    return _carry_bytes(backbone) if backbone.model_info.mixers else 0


def _carry_bytes(backbone: Backbone) -> int:
    if backbone.device.type == "cuda":
        return int(torch.cuda.get_device_properties(backbone.device).total_memory) // 16
    return _HOST_CARRY_BYTES


def prime_allocator() -> None:
    """Free one large block, after which glibc reuses freed activations instead of unmapping them.

    glibc keeps blocks up to the largest that it has seen freed, if that is under 32 MiB. Unlike the
    command line's tuning, this changes no setting of the process, and overrides none.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


class MemoryGuard:
    """The guard runs one rank's batches. If one does not fit, it halves `batching`."""

    def __init__(self, batching: Batching, in_lockstep: bool, advice: list[str]) -> None:
        """`advice` names the settings that help when a batch cannot be divided."""
        self.batching = batching
        self._in_lockstep = in_lockstep
        self._advice = advice

    def attempt(self, work: Callable[[], T], positions: int, divisible: bool) -> T | None:
        """Run `work`. If memory runs out, return None: the caller plans again with `batching`."""
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Outside the handler, the failed attempt's tensors are free again.
        what = f"a batch of {positions:,} positions"
        if not divisible:
            advice = either(self._advice)
            raise RunError(f"Out of memory on {what}, which is one example. Try {advice}.")
        budget = min(positions, self.batching.max_shared_tokens or positions) // 2
        if self._in_lockstep:  # the other ranks are waiting inside this batch
            raise RunError(
                f"Out of memory on {what}. Set collator.max_tokens={budget} and run again."
            )
        self.batching = self.batching.with_budget(budget)
        warn(f"Out of memory. Going on with batches of {budget:,}, as {what} did not fit.")
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
        return None


@contextmanager
def needing_memory(explanation: str) -> Iterator[None]:
    """Explain running out of memory where no smaller batch would help, by `explanation`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"Out of memory {explanation}") from error
