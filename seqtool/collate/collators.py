"""The public collators. Each has the field names of one convention, and the engine's padding.

Labels are unshifted, and -100 where a token is masked or padded.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from seqtool.batching.batches import join_images
from seqtool.batching.layout import pack, pad_rows, position_ids, real_positions, round_up
from seqtool.collate.samples import (
    Named,
    Sample,
    alike,
    any_has,
    as_row,
    check_fields,
    ids_of,
    image_fields,
    loosely_named,
    masks_of,
    match_images,
    named,
)
from seqtool.types import IGNORE_INDEX

_MASKS = ("attention_mask", "loss_mask")
_STATES = ("hidden_state", "target")


@runtime_checkable
class Collator(Protocol):
    """A collator makes a batch of samples, and so serves as a DataLoader's `collate_fn`."""

    def collate_batch(self, samples: Sequence[Sample]) -> dict[str, Any] | None: ...

    def __call__(self, samples: Sequence[Sample]) -> dict[str, Any] | None: ...


@dataclass(eq=False)
class PaddingSettings:
    """The settings that all collators share."""

    pad_id: int = 0
    sp_degree: int = 1  # the width is rounded up to a multiple of it

    def __post_init__(self) -> None:
        if not isinstance(self.pad_id, int | np.integer):
            raise ValueError(f"pad_id must be a token id, not {self.pad_id}. EOS's will do.")
        if not isinstance(self.sp_degree, int | np.integer) or self.sp_degree < 1:
            raise ValueError(f"sp_degree must be a whole number from 1, not {self.sp_degree}.")

    def _width(self, rows: Sequence[Tensor]) -> int:
        return round_up(max(map(len, rows)), self.sp_degree)


class _TextCollator(PaddingSettings):
    def collate_batch(self, samples: Sequence[Sample]) -> dict[str, Any]:
        raise NotImplementedError

    def __call__(self, samples: Sequence[Sample]) -> dict[str, Any]:
        return self.collate_batch(samples)


def _tokens_and_labels(samples: Named) -> tuple[list[Tensor], list[Tensor]]:
    """Return each sample's tokens [n], and its labels [n], which are -100 outside its mask."""
    tokens = ids_of(samples, "tokens")
    masks = masks_of(samples, "masks", tokens)
    return tokens, [row.where(mask, IGNORE_INDEX) for row, mask in zip(tokens, masks, strict=True)]


class TrainingCollator(_TextCollator):
    """This collator turns `tokens` and `masks` into right-padded `tokens` and `labels` [B, T]."""

    def collate_batch(self, samples: Sequence[Sample]) -> dict[str, Any]:
        tokens, labels = _tokens_and_labels(named(samples))
        width = self._width(tokens)
        return {
            "tokens": pad_rows(tokens, width, self.pad_id),
            "labels": pad_rows(labels, width, IGNORE_INDEX),
        }


class PreferenceCollator(_TextCollator):
    """This collator pads the `tokens` and `masks` of `chosen` and `rejected` to four [B, T]."""

    def collate_batch(self, samples: Sequence[Sample]) -> dict[str, Any]:
        pairs = named(samples)
        sides = {}
        for side in ("chosen", "rejected"):
            for name, pair in pairs.items():
                if not isinstance(pair.get(side), Mapping):
                    raise ValueError(f"{name} needs '{side}', a dict with 'tokens' and 'masks'.")
            halves = {f"{name}, {side}": pair[side] for name, pair in pairs.items()}
            check_fields(halves)
            sides[side] = _tokens_and_labels(halves)
        width = max(self._width(tokens) for tokens, _ in sides.values())
        batch = {}
        for side, (tokens, labels) in sides.items():
            batch[f"{side}_tokens"] = pad_rows(tokens, width, self.pad_id)
            batch[f"{side}_labels"] = pad_rows(labels, width, IGNORE_INDEX)
        return batch


class ServingCollator(_TextCollator):
    """This collator left-pads `tokens`, and adds `padding_mask` (True if real), `position_ids`."""

    def collate_batch(self, samples: Sequence[Sample]) -> dict[str, Any]:
        prompts = named(samples)
        tokens = ids_of(prompts, "tokens")
        if any_has(prompts, "masks"):
            masks_of(prompts, "masks", tokens)  # unused here, but a wrong length betrays bad data
        width = self._width(tokens)
        real = real_positions([len(row) for row in tokens], width, "left").to(tokens[0].device)
        return {
            "tokens": pad_rows(tokens, width, self.pad_id, "left"),
            "padding_mask": real,
            "position_ids": position_ids(real),
        }


class PackedCollator(_TextCollator):
    """This collator packs `tokens` and `masks` into `tokens`, `labels`, `position_ids` [1, T].

    Sample i lies at `cu_seqlens[i]:cu_seqlens[i + 1]`, and any padding after the last. A sample's
    first token is never a label, as it would be predicted from the sample before.
    """

    def collate_batch(self, samples: Sequence[Sample]) -> dict[str, Any]:
        tokens, labels = _tokens_and_labels(named(samples))
        sequences = [ids.cpu().numpy() for ids in tokens]
        row = pack(sequences, share=False, multiple=self.sp_degree, pad_id=self.pad_id)
        device = tokens[0].device
        lengths = [len(ids) for ids in tokens]
        positions = torch.as_tensor(row.positions, device=device)[None]
        flat_labels = pad_rows([torch.cat(labels)], len(row.tokens), IGNORE_INDEX)
        return {
            "tokens": torch.as_tensor(row.tokens, device=device)[None],
            "labels": flat_labels.where(positions > 0, IGNORE_INDEX),
            "position_ids": positions,
            "cu_seqlens": torch.tensor([0, *lengths], device=device).cumsum(0, dtype=torch.int32),
            "max_seqlen": max(lengths),
        }


class PaddedCollator(_TextCollator):
    """This collator right-pads `input_ids`, `attention_mask` and `loss_mask` to [B, T].

    `hidden_state` and `target` come together or not at all, and become [B, T, H] or None.
    """

    def collate_batch(self, samples: Sequence[Sample]) -> dict[str, Any]:
        batch, _ = self._padded(named(samples, optional=_STATES))
        return batch

    def _padded(self, samples: Named) -> tuple[dict[str, Any], list[int]]:
        """Return the batch, and each sample's length."""
        ids = ids_of(samples, "input_ids")
        width = self._width(ids)
        lengths = [len(row) for row in ids]
        batch: dict[str, Any] = {"input_ids": pad_rows(ids, width, self.pad_id)}
        for key in _MASKS:
            batch[key] = pad_rows(masks_of(samples, key, ids), width, False).long()
        batch |= dict.fromkeys(_STATES)
        if not any_has(samples, *_STATES):
            return batch, lengths
        for key in _STATES:
            states = {}
            for (name, sample), length in zip(samples.items(), lengths, strict=True):
                states[name] = as_row(sample.get(key), name, key, ndim=2, length=length)
            batch[key] = pad_rows(alike(states, key, from_axis=1), width, 0)
        return batch, lengths


class VisionCollator(PaddedCollator):
    """A PaddedCollator that adds the processor's image fields. Some samples may be text alone.

    Every array beyond the text's is an image field. `pixel_values` as patches are concatenated,
    with `image_grid_thw` as [images, 3], and both are None in a batch without images.
    `pixel_values` [1, images, C, H, W] and its mask are padded with zeros to the most images.
    `*token_type_ids` are padded like the tokens, and any other field is concatenated.
    """

    def collate_batch(self, samples: Sequence[Sample]) -> dict[str, Any]:
        by_name = loosely_named(samples)
        batch, lengths = self._padded(by_name)
        images = {}
        for (name, sample), length in zip(by_name.items(), lengths, strict=True):
            images[name] = image_fields(sample, name, length)
        match_images(images)
        joined = join_images(list(images.values()), lengths, batch["input_ids"].shape[1])
        return batch | {"pixel_values": None, "image_grid_thw": None} | joined
