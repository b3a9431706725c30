"""Hold the engine's Batch against the examples from which it was built, in whole-array steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from seqtool.types import Batch, Example


class Fault(NamedTuple):
    rule: str
    detail: str
    member: int | None = None  # None: the whole batch


def width_faults(width: int, sp_degree: int) -> Iterator[Fault]:
    if width % sp_degree:
        yield Fault("batch-width", f"the width, {width}, is no multiple of {sp_degree}")


def batch_faults(examples: Sequence[Example], batch: Batch, sp_degree: int) -> Iterator[Fault]:
    grids = (batch.input_ids, batch.position_ids, batch.attention_mask)
    if len({grid.shape for grid in grids if grid is not None}) > 1:
        yield Fault("batch-shape", "ids, positions and attention mask differ in shape")
        return
    yield from width_faults(batch.input_ids.shape[1], sp_degree)
    ids, positions = batch.input_ids.numpy().ravel(), batch.position_ids.numpy().ravel()

    # The examples end to end: `fed` picks the tokens that the batch holds, and `places` says where.
    tokens = np.concatenate([example.tokens for example in examples])
    targets = np.flatnonzero(np.concatenate([example.targets for example in examples]))
    lengths = np.array([len(example.tokens) for example in examples])
    fed_lengths = np.array([len(path) for path in batch.paths])
    places = np.concatenate(batch.paths)
    offsets = np.arange(len(places)) - np.repeat(fed_lengths.cumsum() - fed_lengths, fed_lengths)
    fed = np.repeat(lengths.cumsum() - lengths, fed_lengths) + offsets
    place_of = np.full(len(tokens), -1)
    place_of[fed] = places
    real = np.zeros(len(ids), np.bool_)
    real[places] = True

    sources, slots = batch.sources.numpy(), batch.target_slots.numpy()
    if not real[sources].all():
        yield Fault("padding-target", "a padding position predicts a target")
    if batch.visible_until is not None:
        # Position i sees the i + 1 positions up to it, less those whose visibility has ended.
        ended = np.bincount(batch.visible_until, minlength=len(ids)).cumsum()
        attends = np.array_equal(places - ended[places], offsets)
    else:
        mask = batch.attention_mask
        attends = mask is not None and np.array_equal(mask.numpy().ravel(), real)
    holds = {
        "tokens": np.array_equal(ids[places], tokens[fed]),
        "positions": np.array_equal(positions[places], offsets),
        "attention": attends,
        "targets": np.array_equal(batch.target_ids.numpy()[slots], tokens[targets])
        and np.array_equal(sources[slots], place_of[targets - 1]),
    }
    wrong = [name for name, held in holds.items() if not held]
    if wrong:
        yield Fault("batch-mismatch", f"the engine's batch has the wrong {' and '.join(wrong)}")
