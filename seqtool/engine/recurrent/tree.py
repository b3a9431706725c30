"""Cut a packed row's prefix tree into the pieces that scans and convolutions take.

A scan passes a state from each token to the next, so a branch must start from the state that its
parent left. The tree is cut into two kinds of piece:

- A *trunk* is a run of tokens without a branch. The model's own scan takes it, and gives the state
  at its end. All trunks at one depth of the tree run as a batch.
- A *twig* is a small subtree, or several with the same parent, such as a question's choices. One
  masked product takes it whole. A state is as large as the activations of dozens of tokens, so
  giving each short choice a state of its own would cost more than the rest of its layer.

All positions here count from the first that is fed, which follows any carried prefix.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from seqtool.engine.devices import to_device
from seqtool.types import Ints

# A piece joins a batch unless it needs more padding than both of these.
_FREE_PADDING = 8
_MOST_PADDING = 0.25  # of the batch's longest piece


@dataclass
class Piece:
    """The positions from `start` to `end` of a row."""

    start: int
    end: int
    # A state is named by the end of the trunk that leaves it. State 0 comes before the row.
    parent: int

    def __len__(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class PieceBatch:
    """B pieces that run together, each padded to n positions."""

    pieces: list[Piece]
    length: int
    # For twigs, [B, n, n] is True where the column is the row itself or one of its ancestors.
    ancestry: Tensor | None

    @property
    def size(self) -> int:
        return len(self.pieces) * self.length


class ScanPlan:
    """The batches of pieces that cover a row of T positions, each after those of its parents."""

    def __init__(
        self,
        until: Ints,
        cuts: Sequence[int],
        longest_twig: int,
        longest_trunk: int,
        device: torch.device,
    ) -> None:
        """`until` [T] is the end of each position's subtree. A state is kept at each of `cuts`."""
        trunks_by_depth, twigs = _cut_tree(until, cuts, longest_twig, longest_trunk)
        self.batches: list[PieceBatch] = []
        for trunks in trunks_by_depth:
            for pieces in _by_length(trunks):
                self.batches.append(PieceBatch(pieces, len(pieces[0]), None))
        # Twigs at a root start from no state, and so can skip the products with one.
        rooted = [twig for twig in twigs if not twig.parent]
        attached = [twig for twig in twigs if twig.parent]
        for pieces in (*_by_length(rooted), *_by_length(attached)):
            ancestry = to_device(torch.from_numpy(_ancestry(pieces, until)), device)
            self.batches.append(PieceBatch(pieces, len(pieces[0]), ancestry))

        self.needed_states = set(cuts)
        sources = []
        is_real = []
        for batch in self.batches:
            self.needed_states.update(piece.parent for piece in batch.pieces)
            places, real = _padded_places(batch.pieces)
            sources.append(places.ravel())
            is_real.append(real.ravel())
        self._order = _Reordering(np.concatenate(sources), np.concatenate(is_real), device)

    def split(self, values: Tensor, is_gate: bool = False) -> list[Tensor]:
        """Turn a row's `values` [1, T, ...] into a tensor [B, n, ...] for each batch.

        A gate is 0 on padding, which therefore leaves the state as it is.
        """
        ordered = self._order.apply(values[0])
        if is_gate:
            ordered = self._order.zero_padding(ordered)
        # One gather and a split have a cheaper backward pass than a gather for each batch.
        parts = ordered.split([batch.size for batch in self.batches])
        return [
            part.unflatten(0, (-1, batch.length))
            for part, batch in zip(parts, self.batches, strict=True)
        ]

    def join(self, outputs: list[Tensor]) -> Tensor:
        """Turn each batch's output [B, n, ...] back into the row's [1, T, ...]."""
        parts = [output.flatten(0, 1) for output in outputs]
        ordered = torch.cat(parts) if len(parts) > 1 else parts[0]
        return self._order.undo(ordered)[None].contiguous()


class ConvolutionPlan:
    """Lays a row out so that each branch follows copies of its `reach` nearest ancestors.

    An ordinary causal convolution over the result then reads ancestors, and not neighbours.
    """

    def __init__(self, depths: Ints, reach: int, device: torch.device) -> None:
        """`depths` [T] counts each position's ancestors in the row."""
        branch_starts = np.flatnonzero(np.diff(depths) != 1) + 1
        # This is the way from the root to the latest position. What precedes the row comes first.
        path = np.arange(reach + depths.max() + 1)
        sources = []
        is_real = []
        for start, end in pairwise([0, *branch_starts.tolist(), len(depths)]):
            depth = depths[start]
            stop = reach + depth + end - start
            path[reach + depth : stop] = np.arange(start, end) + reach
            sources.append(path[depth:stop].copy())
            is_real.append(np.arange(stop - depth) >= reach)
        self._sources: Tensor | None = None
        self._outputs: Tensor | None = None
        if len(sources) > 1:
            self._sources = _indices(np.concatenate(sources), device)
            self._outputs = _indices(np.flatnonzero(np.concatenate(is_real)) - reach, device)

    def spread(self, inputs: Tensor) -> Tensor:
        """Lay out `inputs` [reach + T, C], which begin with those that precede the row."""
        if self._sources is None:
            return inputs
        return inputs.index_select(0, self._sources)

    def collect(self, outputs: Tensor) -> Tensor:
        """Pick the row's own [T, C] from the outputs for all but the first `reach` of `spread`."""
        if self._outputs is None:
            return outputs
        return outputs.index_select(0, self._outputs)


class _Reordering:
    """Moves a row's positions into the order of the batches, and back."""

    def __init__(self, sources: Ints, is_real: np.ndarray, device: torch.device) -> None:
        self._sources: Tensor | None = None
        self._places: Tensor | None = None
        self._padding: Tensor | None = None
        if np.array_equal(sources, np.arange(len(sources))):
            return
        real_places = np.flatnonzero(is_real)
        self._sources = _indices(sources, device)
        self._places = _indices(real_places[np.argsort(sources[real_places])], device)
        self._padding = _indices(np.flatnonzero(~is_real), device)

    def apply(self, values: Tensor) -> Tensor:
        return values if self._sources is None else values.index_select(0, self._sources)

    def zero_padding(self, values: Tensor) -> Tensor:
        return values if self._padding is None else values.index_fill(0, self._padding, 0)

    def undo(self, values: Tensor) -> Tensor:
        return values if self._places is None else values.index_select(0, self._places)


def _cut_tree(
    until: Ints, cuts: Sequence[int], longest_twig: int, longest_trunk: int
) -> tuple[list[list[Piece]], list[Piece]]:
    """Return the trunks at each depth, and the twigs."""
    # Between two branchings, all positions have subtrees that end at the same place.
    branchings = np.flatnonzero(np.diff(until)) + 1
    trunk_ends = sorted({*branchings.tolist(), *cuts, len(until)})
    subtree_ends = until.tolist()
    last_cut = max(cuts, default=0)
    trunks: dict[int, list[Piece]] = defaultdict(list)
    twigs: list[Piece] = []
    ancestors: list[Piece] = []
    start = 0
    while start < len(until):
        while ancestors and subtree_ends[ancestors[-1].start] <= start:
            ancestors.pop()
        parent = ancestors[-1].end if ancestors else 0
        end = subtree_ends[start]
        if end - start > longest_twig or start < last_cut:
            end = min(trunk_ends[bisect_right(trunk_ends, start)], start + longest_trunk)
            trunk = Piece(start, end, parent)
            trunks[len(ancestors)].append(trunk)
            ancestors.append(trunk)
        elif twigs and _can_extend(twigs[-1], Piece(start, end, parent), longest_twig):
            twigs[-1].end = end
        else:
            twigs.append(Piece(start, end, parent))
        start = end
    return [trunks[depth] for depth in range(len(trunks))], twigs


def _can_extend(twig: Piece, subtree: Piece, longest_twig: int) -> bool:
    is_next_sibling = twig.parent == subtree.parent and twig.end == subtree.start
    return is_next_sibling and len(twig) + len(subtree) <= longest_twig


def _by_length(pieces: list[Piece]) -> list[list[Piece]]:
    """Group pieces of similar length. Each group begins with its longest."""
    groups: list[list[Piece]] = []
    shortest = 0.0  # that may join the latest group
    for piece in sorted(pieces, key=len, reverse=True):
        if not groups or len(piece) < shortest:
            groups.append([])
            shortest = len(piece) - max(_FREE_PADDING, len(piece) * _MOST_PADDING)
        groups[-1].append(piece)
    return groups


def _padded_places(pieces: list[Piece]) -> tuple[Ints, np.ndarray]:
    """Return the pieces' positions [B, n], and which are real. Padding repeats the last one."""
    starts = np.array([[piece.start] for piece in pieces])
    ends = np.array([[piece.end] for piece in pieces])
    places = starts + np.arange(len(pieces[0]))
    return np.minimum(places, ends - 1), places < ends


def _ancestry(twigs: list[Piece], until: Ints) -> np.ndarray:
    places, _ = _padded_places(twigs)
    is_earlier = np.tri(places.shape[1], dtype=np.bool_)
    is_in_subtree = places[:, :, None] < until[places][:, None, :]
    return np.asarray(is_earlier & is_in_subtree)


def _indices(values: Ints, device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(values), device)
