"""Check a training set against a stored reference, and take its log-probs from there."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from seqtool.data.loader import in_blocks
from seqtool.models.stored_reference import StoredReference
from seqtool.prepare.provenance import settings_with_tokenizer
from seqtool.prepare.reference_data import check_has_both_sides
from seqtool.report.progress import reading
from seqtool.runtime.world import World
from seqtool.training.examples import TrainingSet
from seqtool.types import Example, Floats, Ints, total

if TYPE_CHECKING:
    from seqtool.engine.stored_head import StoredHead

_TARGET_BYTES = 256  # A block then has about 2,000 targets, which the head takes at once.


def first_missing_item(
    stored: StoredReference, data: TrainingSet, items: Ints, world: World
) -> int | None:
    """Return the first of `items` of which the reference lacks an example, on every rank."""
    share = items[world.rank :: world.size]
    missing = world.on_each(partial(_first_missing, stored, data, share))
    return min((item for item in missing if item is not None), default=None)


def _first_missing(stored: StoredReference, data: TrainingSet, items: Ints) -> int | None:
    inputs = stored.open_inputs()
    for item in map(int, items):
        for _, example in _examples(data, item):
            if not inputs.holds(example):
                return item
    return None


def check_items_are_stored(
    stored: StoredReference, data: TrainingSet, items: Ints, described: dict[str, Any], world: World
) -> None:
    """Refuse training data that the reference lacks. `described` is from `describe_inputs`."""
    item = first_missing_item(stored, data, items, world)
    if item is None:
        return
    name, row = data.origin(item)
    place = f"{name} row {row}"
    if data.objective.reference == "pair sums":
        check_has_both_sides(stored, place)
    raise stored.lacks(place, name, settings_with_tokenizer(described, name), is_training=True)


def stored_log_probs(
    head: StoredHead, data: TrainingSet, waves: list[Ints], used: Ints, world: World
) -> NDArray[Any]:
    """Compute the log-probs of the `used` items. Rank 0 gets them, with NaN for the rest.

    The ranks take blocks in turn. No block spans two of the schedule's `waves`.
    """
    logprobs = data.empty_reference() if world.is_main else np.empty(0)
    is_used = np.zeros(len(data), np.bool_)
    is_used[used] = True
    with reading(world, "reference") as progress:
        for wave in waves:
            items = wave[is_used[wave]].tolist()
            blocks = list(in_blocks(items, size_of=partial(_size, data)))
            for start in range(0, len(blocks), world.size):
                in_turn = blocks[start : start + world.size]
                block = in_turn[world.rank] if world.rank < len(in_turn) else []
                shares = world.on_each(partial(_score_block, head, data, block))
                if world.is_main:
                    _fill(logprobs, data, shares)
                progress.advance({"records": sum(map(len, in_turn))})
    return logprobs


def _size(data: TrainingSet, item: int) -> int:
    targets = data.targets_of(item)
    return int(targets.stop - targets.start) * _TARGET_BYTES


def _score_block(head: StoredHead, data: TrainingSet, items: list[int]) -> dict[int, Any]:
    """Return for each item its sides' summed log-probs [2], or those of all its targets."""
    members = []
    for item in items:
        for side, example in _examples(data, item):
            members.append((item, side, example))
    if not members:
        return {}
    examples = [example for _, _, example in members]
    ends = np.cumsum([example.num_targets for example in examples])
    pieces = np.split(head.log_probs(examples, data.objective.temperature), ends[:-1])

    by_item: dict[int, Any] = {}
    for (item, side, _), piece in zip(members, pieces, strict=True):
        if data.objective.reference == "pair sums":
            by_item.setdefault(item, np.zeros(2))[side] += total(piece)
        else:
            earlier: Floats = by_item.get(item, piece[:0])
            by_item[item] = np.concatenate([earlier, piece])
    return by_item


def _fill(logprobs: NDArray[Any], data: TrainingSet, shares: list[dict[int, Any]]) -> None:
    for share in shares:
        for item, values in share.items():
            if data.objective.reference == "pair sums":
                logprobs[item] = values
            else:
                logprobs[data.targets_of(item)] = values


def _examples(data: TrainingSet, item: int) -> Iterator[tuple[int, Example]]:
    """Yield the item's examples that have targets, with their images, each after its side."""
    batch = data.batch(np.array([item]))
    for number, side, example in zip(batch.numbers, batch.sides, batch.examples, strict=True):
        if example.num_targets:
            yield int(side), data.with_images(number, example)
