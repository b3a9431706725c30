"""Turn examples into the engine's Batch. This is the one place where targets are shifted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from seqtool.batching.layout import Side, pack, pad_rows, position_ids, real_positions, round_up
from seqtool.batching.plan import Batching
from seqtool.types import Batch, Example, Ints


def build_batch(examples: Sequence[Example], batching: Batching) -> Batch:
    """Lay `examples` out in their given order."""
    fed = [batching.fed(example) for example in examples]
    if batching.packs(examples):
        row = pack(fed, batching.share_prefixes, batching.multiple, batching.pad_id)
        ids, positions = torch.from_numpy(row.tokens[None]), torch.from_numpy(row.positions[None])
        batch = _with_targets(ids, positions, row.paths, examples)
        batch.visible_until = row.visible_until
        return batch

    side: Side = "left" if batching.layout == "left" else "right"
    width = round_up(max(map(len, fed)), batching.multiple)
    ids = pad_rows([torch.tensor(tokens) for tokens in fed], width, batching.pad_id, side)
    real = real_positions([len(tokens) for tokens in fed], width, side)
    paths = [index * width + np.flatnonzero(row) for index, row in enumerate(real.numpy())]
    batch = _with_targets(ids, position_ids(real), paths, examples)
    batch.attention_mask = real.long()
    batch.images = join_images([e.images or {} for e in examples], list(map(len, fed)), width, side)
    return batch


def _with_targets(
    ids: Tensor, positions: Tensor, paths: list[Ints], examples: Sequence[Example]
) -> Batch:
    """Token i is predicted from position i - 1. A prediction that examples share is made once."""
    masks = [example.targets for example in examples]
    bounds = np.array([0, *accumulate(map(len, masks))])
    (scored,) = np.concatenate(masks).nonzero()  # among the tokens of all examples, end to end
    firsts = scored.searchsorted(bounds)
    counts = firsts[1:] - firsts[:-1]
    at = scored - bounds[:-1].repeat(counts)
    if not at.all():
        raise ValueError("An example's first token has no context, so it cannot be a target.")
    path_starts = np.array([0, *accumulate(map(len, paths[:-1]))])
    sources = np.concatenate(paths)[path_starts.repeat(counts) + at - 1]
    targets = np.concatenate([example.tokens for example in examples])[scored]
    distinct, slots = sources << 32 | targets, np.arange(len(sources))
    if not (distinct[1:] > distinct[:-1]).all():
        distinct, slots = np.unique(distinct, return_inverse=True)
    return Batch(
        input_ids=ids,
        position_ids=positions,
        sources=torch.from_numpy(distinct >> 32),
        target_ids=torch.from_numpy(distinct & 0xFFFFFFFF),
        target_slots=torch.from_numpy(slots),
        target_counts=counts.tolist(),
        paths=paths,
    )


def with_candidates(batch: Batch, ids: Ints) -> Batch:
    """The batch with `target_ids` [U, 1 + k]: each of its N targets, and then its `ids` [N, k]."""
    own = [values[batch.target_slots].numpy() for values in (batch.sources, batch.target_ids)]
    distinct, slots = np.unique(np.column_stack([*own, ids]), axis=0, return_inverse=True)
    return replace(
        batch,
        sources=torch.tensor(distinct[:, 0]),
        target_ids=torch.tensor(distinct[:, 1:]),
        target_slots=torch.tensor(slots.ravel()),
    )


def join_images(
    samples: Sequence[dict[str, Tensor]], lengths: Sequence[int], width: int, side: Side = "right"
) -> dict[str, Tensor]:
    """Batch the image fields of samples, of which some may have none.

    - `*token_type_ids` [n] are padded like the tokens, to [B, width].
    - Fields that keep a batch axis, which `pixel_values` [1, images, C, H, W] gives away, become
      [B, most images, ...]. Models of that kind skip the all-zero images that fill them out.
    - All others are concatenated.
    """
    joined = {}
    by_row = any("pixel_values" in s and s["pixel_values"].ndim == 5 for s in samples)
    for name in dict.fromkeys(name for sample in samples for name in sample):
        given = [sample[name] for sample in samples if name in sample]
        if name.endswith("token_type_ids"):
            rows = [
                sample[name].flatten() if name in sample else given[0].new_zeros(length)
                for sample, length in zip(samples, lengths, strict=True)
            ]
            joined[name] = pad_rows(rows, width, 0, side)
        elif by_row and given[0].ndim >= 4:
            shape = [
                max(sizes) for sizes in zip(*(value.shape[1:] for value in given), strict=True)
            ]
            joined[name] = given[0].new_zeros(len(samples), *shape)
            for row, sample in zip(joined[name], samples, strict=True):
                if name in sample:
                    row[tuple(map(slice, sample[name].shape[1:]))] = sample[name][0]
        else:
            joined[name] = torch.cat(given)
    return joined
