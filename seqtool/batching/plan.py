"""Decide which examples go through the model together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, TypeVar

import numpy as np

from seqtool.batching.layout import round_up, shared_length
from seqtool.config import CollatorConfig
from seqtool.types import Example, Ints

Layout = Literal["packed", "right", "left"]  # the last two are padded on that side

CPU_BUDGET = 1024  # enough rows for a full-speed matmul, and activations stay near the cache
LONG_PREFIX = 128  # repeating a shorter one in every batch costs little
_SHARING_HEADROOM = 4
_GROWTH = 3.5  # with this, a prefix that cannot be carried takes under a quarter of each batch
# If this many examples end a block with one prefix, the next block probably has it too.
_FEWEST_TO_RECUR = 3
_MOST_PADDING = 0.25  # of a padded batch's longest row
# A pool holds far more than an ordinary block has.
_POOL_TOKENS = 2**22
_POOL_EXAMPLES = 2**15
_BLOCKS_PER_POOL = 4
_BIG_ENDIAN = np.dtype(">u4")

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Batching:
    """How batches are formed. None of it changes a score."""

    layout: Layout = "packed"
    max_tokens: int = CPU_BUDGET  # an example longer than this goes alone
    max_shared_tokens: int = 0  # a batch may grow to this rather than repeat a long prefix
    growth: float = 0.0  # it may also grow past its first example by this many times that prefix
    most_carried: int = 0  # positions of a prefix that one batch can leave for the next
    share_prefixes: bool = True
    alone_above: int | None = None  # longer examples get a batch of their own
    multiple: int = 1  # the width is rounded up to a multiple of this
    pad_id: int = 0
    feed_all: bool = False  # also feed the tokens that predict no target
    feed_all_but_last: bool = False  # as a mixture of experts' balancing loss needs

    def with_budget(self, tokens: int) -> Batching:
        """Return a copy with a hard budget, which batches do not exceed even to share a prefix."""
        return replace(self, max_tokens=tokens, max_shared_tokens=tokens, growth=0.0)

    def packs(self, examples: Sequence[Example]) -> bool:
        """Say whether these examples are packed. Those with images are always padded."""
        return self.layout == "packed" and not any(example.images for example in examples)

    def fed(self, example: Example) -> Ints:
        """Return the tokens that go through the model: those before the last target."""
        if self.feed_all or example.images:  # a model counts its image tokens, so none may go
            return example.tokens
        if self.feed_all_but_last or self.alone_above:  # the row's length may set the RoPE
            return example.tokens[:-1]
        # A mask has a byte for each token, and searching bytes is quicker than a call of NumPy.
        last_target = example.targets.tobytes().rfind(1)
        return example.tokens[:last_target]


@dataclass(frozen=True, slots=True)
class Plan:
    """One batch, before it is built."""

    members: list[int]  # indices of examples, in the order in which they are laid out
    positions: int  # that the model computes, padding included
    carried: int = 0  # further leading positions, which it takes over from the plan before it
    keep: int = 0  # leading positions that it leaves for a later batch


def batching_for(
    collator: CollatorConfig, sp_degree: int = 1, auto_budget: int = CPU_BUDGET
) -> Batching:
    """Translate a `collator=` option for the planner."""
    layouts: dict[str, Layout] = {"auto": "packed", "packed": "packed", "serving": "left"}
    return Batching(
        layout=layouts.get(collator.name, "right"),
        max_tokens=collator.max_tokens or auto_budget,
        max_shared_tokens=collator.max_tokens or auto_budget * _SHARING_HEADROOM,
        growth=0.0 if collator.max_tokens else _GROWTH,
        most_carried=_POOL_TOKENS,  # a model lowers it to what its memory holds
        multiple=sp_degree,
    )


def in_pools(
    items: Iterable[T], example_of: Callable[[T], Example], scale: int = 1
) -> Iterator[list[T]]:
    """Split a block's items into pools that are planned together. There is always at least one.

    Planning holds all of a pool's tokens in memory. With a small stride or a large group, a block's
    examples can have a thousand times more tokens than its text. `scale` is how many ordinary
    blocks this one is worth.
    """
    room = max(scale / _BLOCKS_PER_POOL, 1)
    most_tokens = room * _POOL_TOKENS
    most_examples = room * _POOL_EXAMPLES
    pool: list[T] = []
    tokens = 0
    for item in items:
        if tokens >= most_tokens or len(pool) >= most_examples:
            yield pool
            pool = []
            tokens = 0
        pool.append(item)
        tokens += len(example_of(item).targets)
    yield pool


def plan_batches(examples: Sequence[Example], batching: Batching) -> list[Plan]:
    """Put each example, all of which have targets, into exactly one batch.

    A plan that takes a prefix over comes right after the one that leaves it.
    """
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
    """Plan the examples of `plans` again, under another `batching`."""
    members = members_of(plans)
    new_plans = []
    for plan in plan_batches([examples[index] for index in members], batching):
        new_plans.append(replace(plan, members=[members[place] for place in plan.members]))
    return new_plans


def members_of(plans: list[Plan]) -> list[int]:
    """List the examples of `plans`, in order."""
    members: list[int] = []
    for plan in plans:
        members += plan.members
    return members


def count_positions(examples: Sequence[Example], batching: Batching) -> tuple[int, int]:
    """Count the positions of a batch of `examples` in this order: without padding, and with it."""
    fed = [batching.fed(example) for example in examples]
    real = sum(map(len, fed))
    if not batching.packs(examples):
        return real, len(fed) * round_up(max(map(len, fed), default=0), batching.multiple)
    if batching.share_prefixes:
        real -= sum(shared_length(before, tokens) for before, tokens in pairwise(fed))
    return real, round_up(real, batching.multiple)


def _plan_padded(indices: list[int], fed: list[Ints], batching: Batching) -> Iterator[Plan]:
    """Batch examples of similar length, the longest first, so that little is padding."""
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
    """Cut the examples into packed rows, and settle which prefix each row leaves for the next."""
    # This is how many tokens each example shares with the one before it. The last entry stays 0.
    shared = [0] * (len(indices) + 1)
    if batching.share_prefixes:
        indices, shared = _by_prefix(indices, fed)
    lengths = [len(fed[index]) for index in indices]
    start = 0
    held = 0  # the positions that the batch before leaves for this one
    while start < len(indices):
        end, size = _next_cut(start, held, lengths, shared, batching)
        stem = min(shared[start + 1 : end], default=lengths[start])
        carried = _carriable(min(held, stem, lengths[start] - 1), batching)
        held = _carriable(min(stem, shared[end]), batching)
        keep = held
        if end == len(indices) and end - start >= _FEWEST_TO_RECUR:
            keep = _carriable(stem, batching)
        yield Plan(indices[start:end], round_up(size - carried, batching.multiple), carried, keep)
        start = end


def _by_prefix(indices: list[int], fed: list[Ints]) -> tuple[list[int], list[int]]:
    """Sort `indices` so that equal prefixes are neighbours, and count what neighbours share."""
    # Big-endian bytes compare as the ids do.
    keys = {index: fed[index].astype(_BIG_ENDIAN).tobytes() for index in indices}
    indices = sorted(indices, key=keys.__getitem__)
    first_ids = [keys[index][: _BIG_ENDIAN.itemsize] for index in indices]
    shared = [0] * (len(indices) + 1)
    for place in range(1, len(indices)):
        if first_ids[place - 1] == first_ids[place]:
            shared[place] = shared_length(fed[indices[place - 1]], fed[indices[place]])
    return indices, shared


def _carriable(length: int, batching: Batching) -> int:
    """Return how much of a prefix is carried: what memory holds, and nothing of a short one."""
    length = min(length, batching.most_carried)
    if length >= LONG_PREFIX:
        return length
    return 0


def _next_cut(
    start: int, held: int, lengths: list[int], shared: list[int], batching: Batching
) -> tuple[int, int]:
    """Return where the batch that begins at `start` ends, and the length of its row.

    The batch before leaves `held` positions for this one. Cutting between two examples means
    computing their shared prefix twice, unless it can be carried. The cut with the lowest cost
    wins, where that repetition is weighed against a batch that is far from its budget.
    """
    budget = batching.max_tokens
    size = lengths[start]
    limit = max(budget, batching.max_shared_tokens)
    is_elastic = batching.max_shared_tokens > budget
    if is_elastic:  # one long prompt must not be repeated for each of its completions
        limit = max(limit, size - held + budget)
    if batching.growth and shared[start + 1] >= LONG_PREFIX:
        limit = max(limit, size - held + int(batching.growth * shared[start + 1]))

    best_cut = (start + 1, size)
    lowest_cost = np.inf
    stem = size  # what all the members so far share
    for end in range(start + 1, len(lengths) + 1):
        is_last = end == len(lengths)
        common = shared[end]  # what the examples on the two sides of this cut share
        usable = min(held, stem) if held else 0
        if common >= LONG_PREFIX:
            kept = _carriable(min(stem, common), batching)
        else:
            kept = 0
        repeated = common - kept
        uncounted = usable
        if is_elastic and stem >= LONG_PREFIX:
            # A long prefix may be held already, from the block before, so it fills no batch.
            prefix = _carriable(stem, batching) if end > start + 1 else kept
            uncounted = max(usable, prefix)
        filled = size - uncounted
        # The last batch has nothing more to take, so being small costs it nothing.
        distance = max(filled - budget, 0) if is_last else abs(filled - budget)
        cost = distance / 16
        if repeated:
            cost += repeated * budget / max(filled - repeated, 1)
        if cost <= lowest_cost:
            best_cut = (end, size)
            lowest_cost = cost

        if is_last or (filled >= budget and not repeated):
            break
        # An example without the held prefix would stop the whole batch from using it.
        if usable - common >= LONG_PREFIX:
            break
        size += lengths[end] - common
        if common < stem:
            stem = common
        computed = size
        if held:
            computed -= _carriable(min(held, stem), batching)
        if computed > limit or (computed > budget and not common):
            break
    return best_cut
