"""Decide which examples go through the model together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from typing import Literal, TypeVar

import numpy as np

from seqtool.batching.layout import round_up, shared_length
from seqtool.config import CollatorConfig
from seqtool.types import Example, Ints

Layout = Literal["packed", "right", "left"]  # the last two are padded on that side

CPU_BUDGET = 1024  # enough rows for a full-speed matmul, and activations stay near the cache
_SHARING_HEADROOM = 4
_MOST_PADDING = 0.25
_POOL_TOKENS, _POOL_EXAMPLES = 2**22, 2**15  # far more than an ordinary block has
_BLOCKS_A_POOL = 4

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Batching:
    """How batches are formed. None of it changes a score."""

    layout: Layout = "packed"
    max_tokens: int = CPU_BUDGET  # an example longer than this goes alone
    max_shared_tokens: int = 0  # a batch may grow to this rather than repeat a long prefix
    share_prefixes: bool = True
    alone_above: int | None = None  # longer examples get a batch of their own
    multiple: int = 1  # of the width
    pad_id: int = 0
    feed_all: bool = False  # also feed the tokens that predict no target

    def with_budget(self, tokens: int) -> Batching:
        """No batch of several examples has more positions, whatever prefix they share."""
        return replace(self, max_tokens=tokens, max_shared_tokens=tokens)

    def packs(self, examples: Sequence[Example]) -> bool:
        """Examples with images are always padded."""
        return self.layout == "packed" and not any(example.images for example in examples)

    def fed(self, example: Example) -> Ints:
        """The tokens that go through the model: those before the last target."""
        if self.feed_all or example.images:  # a model counts its image tokens, so none may go
            return example.tokens
        if self.alone_above:  # the row's length sets this model's RoPE
            return example.tokens[:-1]
        return example.tokens[: -1 - int(example.targets[::-1].argmax())]


@dataclass(frozen=True, slots=True)
class Plan:
    """One batch, before it is built."""

    members: list[int]  # indices of examples, in the order in which they are laid out
    positions: int  # that the model computes, padding included


def batching_for(
    collator: CollatorConfig, sp_degree: int = 1, auto_budget: int = CPU_BUDGET
) -> Batching:
    """What a `collator=` option means to the planner."""
    layouts: dict[str, Layout] = {"auto": "packed", "packed": "packed", "serving": "left"}
    return Batching(
        layout=layouts.get(collator.name, "right"),
        max_tokens=collator.max_tokens or auto_budget,
        max_shared_tokens=collator.max_tokens or auto_budget * _SHARING_HEADROOM,
        multiple=sp_degree,
    )


def in_pools(
    items: Iterable[T], example_of: Callable[[T], Example], scale: int = 1
) -> Iterator[list[T]]:
    """A block's items in runs that are planned together. There is always at least one.

    Planning holds every example's tokens, and a small stride or a large group makes a thousand
    times more of them than the block has. `scale` is the block's.
    """
    room = max(scale / _BLOCKS_A_POOL, 1)
    most_tokens, most_examples = room * _POOL_TOKENS, room * _POOL_EXAMPLES
    pool: list[T] = []
    tokens = 0
    for item in items:
        if tokens >= most_tokens or len(pool) >= most_examples:
            yield pool
            pool, tokens = [], 0
        pool.append(item)
        tokens += len(example_of(item).targets)
    yield pool


def plan_batches(examples: Sequence[Example], batching: Batching) -> list[Plan]:
    """Put each example, all of which have targets, into exactly one batch."""
    fed = [batching.fed(example) for example in examples]
    plans: list[Plan] = []
    packed: list[int] = []
    padded: list[int] = []
    for index, tokens in enumerate(fed):
        if batching.alone_above is not None and len(tokens) > batching.alone_above:
            plans.append(Plan([index], round_up(len(tokens), batching.multiple)))
        elif batching.layout == "packed" and not examples[index].images:
            packed.append(index)
        else:
            padded.append(index)
    return [*plans, *_plan_packed(packed, fed, batching), *_plan_padded(padded, fed, batching)]


def plan_again(plans: list[Plan], examples: Sequence[Example], batching: Batching) -> list[Plan]:
    """Other batches of the same members."""
    members = [index for plan in plans for index in plan.members]
    return [
        Plan([members[place] for place in plan.members], plan.positions)
        for plan in plan_batches([examples[index] for index in members], batching)
    ]


def count_positions(examples: Sequence[Example], batching: Batching) -> tuple[int, int]:
    """The positions of a batch of `examples` in this order: without padding, and with it."""
    fed = [batching.fed(example) for example in examples]
    real = sum(map(len, fed))
    if not batching.packs(examples):
        return real, len(fed) * round_up(max(map(len, fed), default=0), batching.multiple)
    real -= sum(starmap(shared_length, pairwise(fed))) if batching.share_prefixes else 0
    return real, round_up(real, batching.multiple)


def _plan_padded(indices: list[int], fed: list[Ints], batching: Batching) -> Iterator[Plan]:
    members: list[int] = []
    longest = width = 0
    for index in sorted(indices, key=lambda index: -len(fed[index])):
        full = (len(members) + 1) * width > batching.max_tokens
        much_shorter = longest - len(fed[index]) > max(16, longest * _MOST_PADDING)
        if members and (full or much_shorter):
            yield Plan(members, len(members) * width)
            members = []
        if not members:
            longest = len(fed[index])
            width = round_up(longest, batching.multiple)
        members.append(index)
    if members:
        yield Plan(members, len(members) * width)


def _plan_packed(indices: list[int], fed: list[Ints], batching: Batching) -> Iterator[Plan]:
    shared = [0] * len(indices)
    if batching.share_prefixes:
        # Big-endian bytes compare as the ids do, so equal prefixes become neighbours.
        indices = sorted(indices, key=lambda index: fed[index].astype(">u4").tobytes())
        for place in range(1, len(indices)):
            shared[place] = shared_length(fed[indices[place - 1]], fed[indices[place]])
    lengths = [len(fed[index]) for index in indices]
    start = 0
    while start < len(indices):
        end, positions = _next_cut(start, lengths, shared, batching)
        yield Plan(indices[start:end], round_up(positions, batching.multiple))
        start = end


def _next_cut(
    start: int, lengths: list[int], shared: list[int], batching: Batching
) -> tuple[int, int]:
    """Where the batch that begins at `start` ends, and its size.

    A cut repeats the prefix that its two sides share, which is weighed against a batch far from
    its budget.
    """
    limit = budget = max(batching.max_tokens, batching.max_shared_tokens)
    # One long prompt must not be repeated for each of its completions.
    if batching.max_shared_tokens > batching.max_tokens:
        limit = max(limit, lengths[start] + batching.max_tokens)
    best, lowest_cost = (start + 1, lengths[start]), np.inf
    positions = lengths[start]
    for end in range(start + 1, len(lengths) + 1):
        last = end == len(lengths)
        distance = positions - batching.max_tokens
        cost = (0 if last else shared[end]) + (max(distance, 0) if last else abs(distance)) / 16
        # Where every cut repeats more than a whole batch, the latest does so least often.
        if cost <= lowest_cost or lowest_cost > budget + max(distance, 0) / 16:
            best, lowest_cost = (end, positions), cost
        if last or (distance >= 0 and not shared[end]):
            break
        positions += lengths[end] - shared[end]
        if positions > limit or (positions > batching.max_tokens and not shared[end]):
            break
    return best
