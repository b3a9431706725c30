"""The head's one seam: logits that are not yet computed, targets and a request in; columns out.

`tiled.TiledHead` is the reference behind it. `fused.FusedHead` stands beside it for GPUs, and the
self-check proves whichever the backbone holds.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from seqtool.engine.head.logits import Logits

HEAD_INPUTS = "head_inputs"  # the column [U, bytes] that `Request.head_inputs` asks for


@dataclass(frozen=True)
class Request:
    """What to compute beside log-probs."""

    temperature: float = 1.0
    top_k: int = 0
    entropy: bool = False
    # [2, V] on the device, with a 1 for each token that ends a word, and for each without a space.
    token_sets: Tensor | None = None
    outline: bool = False  # With this, the columns are those of `outline.py` and no others.
    head_inputs: bool = False  # The engine adds them, for a reference that is being stored.


@dataclass(frozen=True)
class LossInputs:
    """What a loss needs of the head, with gradients."""

    temperature: float = 1.0  # of the log-probs and the entropy
    entropy: bool = False
    kl_temperature: float = 1.0  # of both sides of the KL to a teacher, and of candidates
    reverse_kl: bool = False  # KL(model | teacher) rather than KL(teacher | model)
    # Backward may add to the weight's `.grad` itself, which no hook and no `autograd.grad` sees.
    adds_to_grad: bool = False


class HeadBackend(Protocol):
    """A head scores `targets` [U] by `logits` [U, V], usually hidden states and a weight."""

    def score(
        self, logits: Logits, targets: Tensor, request: Request, reference: Logits | None = None
    ) -> dict[str, Tensor]:
        """Return the score columns, each [U, ...], without gradients."""

    def log_probs(self, logits: Logits, targets: Tensor) -> Tensor:
        """Return the targets' log-probs [U], with gradients."""

    def loss_inputs(
        self, logits: Logits, targets: Tensor, wanted: LossInputs, teacher: Logits | None = None
    ) -> dict[str, Tensor]:
        """Return "logprobs" at `targets` [U] or [U, K], and "entropy" and "kl" [U] if wanted.

        All have gradients. The logits are at their temperatures already.
        """
