"""Turn examples into the engine's Batch. This is the one place where targets are shifted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain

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
        ids = torch.from_numpy(row.tokens[None])
        positions = torch.from_numpy(row.positions[None])
        batch = _with_targets(ids, positions, row.paths, examples)
        batch.visible_until = row.visible_until
        return batch

    side: Side = "left" if batching.layout == "left" else "right"
    lengths = [len(tokens) for tokens in fed]
    width = round_up(max(lengths), batching.multiple)
    ids = pad_rows([torch.tensor(tokens) for tokens in fed], width, batching.pad_id, side)
    real = real_positions(lengths, width, side)
    paths = []  # the place of each example's tokens in the flattened [B, T]
    for index, row in enumerate(real.numpy()):
        paths.append(index * width + np.flatnonzero(row))
    batch = _with_targets(ids, position_ids(real), paths, examples)
    batch.attention_mask = real.long()
    batch.images = join_images([example.images or {} for example in examples], lengths, width, side)
    return batch


def _with_targets(
    ids: Tensor, positions: Tensor, paths: list[Ints], examples: Sequence[Example]
) -> Batch:
    """Make the Batch of `ids` [B, T], in which token i is predicted from position i - 1.

    `paths` has, for each example, the flat position of each token that is fed. A prediction that
    examples share is made once. All examples are handled at once, as a batch may have thousands.
    """
    masks = [example.targets for example in examples]
    bounds = np.array([0, *accumulate(map(len, masks))])
    (scored,) = np.concatenate(masks).nonzero()  # among the tokens of all examples, end to end
    first_targets = scored.searchsorted(bounds)
    counts = first_targets[1:] - first_targets[:-1]
    index_in_example = scored - bounds[:-1].repeat(counts)
    if not index_in_example.all():
        raise ValueError("An example's first token has no context, so it cannot be a target.")
    path_starts = np.array([0, *accumulate(map(len, paths[:-1]))])
    sources = np.concatenate(paths)[path_starts.repeat(counts) + index_in_example - 1]
    targets = np.concatenate([example.tokens for example in examples])[scored]

    # With its source and target in one number, equal predictions are found by one sort.
    distinct = sources << 32 | targets
    slots = np.arange(len(sources))
    if not (distinct[1:] > distinct[:-1]).all():  # Strictly ascending ones need no sort.
        # With `return_index` the sort is a stable one, which is quick where most are in order.
        distinct, _, slots = np.unique(distinct, return_index=True, return_inverse=True)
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
    """Copy the batch with `target_ids` [U, 1 + k]: each of N targets, then its `ids` [N, k]."""
    sources = batch.sources[batch.target_slots].numpy()
    targets = batch.target_ids[batch.target_slots].numpy()
    predictions = np.column_stack([sources, targets, ids])
    distinct, slots = np.unique(predictions, axis=0, return_inverse=True)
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
    pixels = [sample["pixel_values"] for sample in samples if "pixel_values" in sample]
    has_batch_axis = any(values.ndim == 5 for values in pixels)
    for name in dict.fromkeys(chain.from_iterable(samples)):
        values = [sample[name] for sample in samples if name in sample]
        if name.endswith("token_type_ids"):
            rows = []
            for sample, length in zip(samples, lengths, strict=True):
                if name in sample:
                    rows.append(sample[name].flatten())
                else:
                    rows.append(values[0].new_zeros(length))
            joined[name] = pad_rows(rows, width, 0, side)
        elif has_batch_axis and values[0].ndim >= 4:
            joined[name] = _stack_padded(samples, name, values)
        else:
            joined[name] = torch.cat(values)
    return joined


def _stack_padded(samples: Sequence[dict[str, Tensor]], name: str, values: list[Tensor]) -> Tensor:
    """Stack a field [1, ...] of the samples into [B, ...], with zeros filling out every axis.

    `values` are the field's tensors, of the samples that have it.
    """
    largest = np.max([value.shape[1:] for value in values], axis=0).tolist()
    stacked = values[0].new_zeros(len(samples), *largest)
    for row, sample in zip(stacked, samples, strict=True):
        if name in sample:
            corner = tuple(slice(size) for size in sample[name].shape[1:])
            row[corner] = sample[name][0]
    return stacked
