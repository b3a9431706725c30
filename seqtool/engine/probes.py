"""The self-check's input: a few dozen tokens, through the plain forward or the fast paths."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqtool.batching.batches import build_batch
from seqtool.batching.layout import shared_length
from seqtool.batching.plan import Batching
from seqtool.engine.backbone import Backbone, BatchForward, FastPaths
from seqtool.engine.experts import Mixture
from seqtool.engine.head import Request
from seqtool.engine.prefixes import Carry
from seqtool.errors import ConfigError
from seqtool.types import Batch, Example

_LENGTH = 16
_LONG_LENGTH = 300  # spans several of the fused kernel's blocks


class Probes:
    """Five rows of tokens. Rows 1 and 2 share a prefix, and row 0 shares nothing.

    Rows 3 and 4 replace rows 0 and 1 in the test for leaks between neighbours.
    """

    def __init__(self, backbone: Backbone, context: int | None) -> None:
        self._backbone = backbone
        self._random = np.random.default_rng(0)
        size = backbone.model_info.config.vocab_size
        length = min(_LENGTH, context or _LENGTH)
        # Special and image tokens lie at the two ends of a vocabulary.
        low = min(size // 4, 300)
        ids = np.arange(low, min(max(size * 3 // 4, low + 1), 3000))
        offsets = np.arange(5)[:, None] * max(1, len(ids) // 5)  # so that rows differ everywhere
        self.rows = ids[(self._random.integers(len(ids), size=length) + offsets) % len(ids)]
        self.shared = length // 3
        self.rows[[2, 4], : self.shared] = self.rows[1, : self.shared]
        self._lengths = [length - length // 4, length - length // 8, length]
        self._ids = ids
        self.experts = Mixture(backbone.model_info).experts
        self._long = min(_LONG_LENGTH, context or _LONG_LENGTH)

    def examples(self, rows: tuple[int, int, int] = (0, 1, 2)) -> list[Example]:
        """Cut three rows to unequal lengths.

        The first begins with unscored tokens, so that the last layer is trimmed. The others are
        scored whole: a leak in the last layer reaches only the tokens just after a neighbour.
        """
        first_targets = [max(1, self._lengths[0] * 2 // 3), 1, 1]
        examples = []
        for row, length, first_target in zip(rows, self._lengths, first_targets, strict=True):
            targets = np.arange(length) >= first_target
            examples.append(Example(self.rows[row, :length], targets))
        return examples

    def long_examples(self) -> list[Example]:
        """Make rows that span several blocks of the fused kernel, to show a wrongly masked one."""
        rows = np.random.default_rng(0).choice(self._ids, (3, self._long))
        rows[2, : self._long // 2] = rows[1, : self._long // 2]
        return [Example(row, np.arange(self._long) > 0) for row in rows]

    def plain(self) -> Tensor:
        """Return the log-probs [3, T - 1] of the first three rows, from the model's own logits."""
        backbone = self._backbone
        rows = torch.from_numpy(self.rows[:3]).to(backbone.device)
        logits = backbone.root(lambda: backbone.call(input_ids=rows))
        if logits.shape[:-1] != rows.shape:
            raise ConfigError(
                f"This model turns {list(rows.shape)} tokens into {list(logits.shape)} logits, "
                "so they cannot be matched to their targets."
            )
        picked: Tensor = logits[:, :-1].float().log_softmax(-1).gather(2, rows[:, 1:, None])
        return picked[..., 0].cpu()

    def at_targets(self, plain: Tensor) -> Tensor:
        """Pick from the result of `plain` the targets [N] of `examples()`, in order."""
        picked = []
        for row, example in zip(plain, self.examples(), strict=True):
            picked.append(row[: len(example.tokens) - 1][example.targets[1:]])
        return torch.cat(picked)

    @contextmanager
    def nudged(self) -> Iterator[None]:
        """Move the embeddings by one rounding step, which shows the model's own noise."""
        step = torch.finfo(self._backbone.precision.compute).eps

        def nudge(module: nn.Module, arguments: Any, embeddings: Tensor) -> Tensor:
            signs = torch.from_numpy(self._random.choice([-1.0, 1.0], tuple(embeddings.shape)))
            steps = (signs * step).to(embeddings.dtype).to(embeddings.device)
            return embeddings + embeddings * steps

        with self._backbone.model_info.inner.get_input_embeddings().register_forward_hook(nudge):
            yield

    @contextmanager
    def without_experts(self) -> Iterator[None]:
        """Make the experts' outputs 0, so that no rounding depends on a neighbour's routing."""

        def mute(module: nn.Module, arguments: Any, output: Tensor) -> Tensor:
            return torch.zeros_like(output)

        with ExitStack() as stack:
            for experts in self.experts:
                stack.enter_context(experts.register_forward_hook(mute))
            yield

    def batches(self, examples: list[Example]) -> list[Batch]:
        """Batch `examples` as the backbone's paths take them."""
        batching = restricted(Batching(), self._backbone.paths)
        batching = replace(batching, multiple=self._sp_degree())
        if batching.alone_above == 0:
            return [build_batch([example], batching) for example in examples]
        return [build_batch(examples, batching)]

    def _sp_degree(self) -> int:
        group = self._backbone.group
        if group:
            return group.size()
        return 1

    def fast(self, examples: list[Example]) -> Tensor:
        """Return the log-probs [N] of `examples`, on the backbone's paths."""
        return torch.cat([self._score(batch) for batch in self.batches(examples)])

    def carried(self, examples: list[Example]) -> Tensor:
        """Return the last example's log-probs, with its prefix carried from the one before."""
        first = self.batches([examples[-2]])[0]
        second = self.batches([examples[-1]])[0]
        # More is kept than the two share. With three more, a snapshot lies just where they part.
        keep = shared_length(examples[-2].tokens, examples[-1].tokens) + 3
        first_carry = Carry(first, keep=keep)
        self._score(first, first_carry)
        first_carry.store_snapshots()
        is_recurrent = bool(self._backbone.model_info.mixers)
        carry = Carry(second, first_carry.kept, 0, self._sp_degree(), is_recurrent)
        return self._score(second, carry)

    def paired(self, examples: list[Example]) -> Tensor:
        """Return the log-probs [N] of `examples`, with the first in a batch beside the others'."""
        batches = [*self.batches(examples[:1]), *self.batches(examples[1:])]
        return torch.cat(self._backbone.side_by_side(batches, [None, None], self._log_probs))

    def _score(self, batch: Batch, carry: Carry | None = None) -> Tensor:
        with self._backbone.prepared(batch, carry=carry) as work:
            return self._log_probs(work)

    def _log_probs(self, work: BatchForward) -> Tensor:
        head = self._backbone.head_backend
        scores = self._backbone.root(lambda: head.score(work.logits(), work.targets, Request()))
        return work.by_target(scores["logprobs"]).cpu()

    @contextmanager
    def unfused(self) -> Iterator[None]:
        """Switch fused attention off within the block."""
        paths = self._backbone.paths
        self._backbone.paths = replace(paths, fused_attention=False)
        try:
            yield
        finally:
            self._backbone.paths = paths


def restricted(batching: Batching, paths: FastPaths) -> Batching:
    """Narrow `batching` to the layout that `paths` has proved."""
    if paths.packed:
        return replace(batching, layout="packed", share_prefixes=paths.shared_prefixes)
    if paths.left_padding or paths.right_padding:
        return replace(batching, layout="left" if paths.left_padding else "right")
    return replace(batching, layout="right", alone_above=0, multiple=1)
