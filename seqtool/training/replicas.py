"""Sum the gradients of ranks that each hold the whole model, in buckets and during backward.

DistributedDataParallel does the work. It wraps only the weights, not the model: calling it arms its
hooks, so a step's last backward pass reduces and the earlier ones do not, and ranks are free to
have different numbers of micro-batches.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel


class GradientSum:
    """In each step, every rank calls `start` at most once and then `finish`."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = weights
        self._pending: set[Tensor] = set()
        self._started = False
        # The ranks have loaded the same weights. Gradients are views of the buckets, not copies.
        self._ddp = DistributedDataParallel(
            _Weights(weights), init_sync=False, gradient_as_bucket_view=True
        )
        self._ddp.register_comm_hook(None, _sum)
        # The weights that are still pending after a backward pass are those that it did not reach.
        for weight in weights:
            weight.register_post_accumulate_grad_hook(self._pending.discard)
        # DDP settles its buckets in its second round, and their order decides how sums round.
        # Two empty rounds now let a resumed run repeat the unbroken one bit for bit.
        self.finish()
        for weight in weights:
            weight.grad = None
        self.finish()

    def start(self) -> None:
        """Call this just before the step's last backward pass."""
        self._pending.update(self._weights)
        self._started = True
        self._ddp()

    def finish(self) -> None:
        """Add zeros for each weight that the last pass did not reach, as the others wait for it.

        That is a vision tower on a rank without images, all weights on a rank without work, and
        the rest of them after a pass that ran out of memory.
        """
        if not self._started:
            self.start()
        for weight in reversed(self._weights):
            if weight in self._pending:
                weight.backward(weight.new_zeros(()).expand_as(weight))
        self._started = False


class _Weights(nn.Module):
    """Weights is the module that DDP wraps. It holds the trained weights and nothing else."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self) -> None:
        """There is nothing to compute."""


# DDP inspects these annotations, so this module must not postpone them.
def _sum(state: None, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """DDP would average, and the loss is already divided by the global count."""
    pending = dist.all_reduce(bucket.buffer(), async_op=True)
    summed: torch.futures.Future[Tensor] = pending.get_future().then(lambda done: done.value()[0])
    return summed
