"""A stored reference's logits, which its head gives from its stored inputs, tile by tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from seqtool.engine.backbone import Backbone, BatchForward
from seqtool.engine.head import Request
from seqtool.engine.head.logits import LinearLogits, LogitTransform
from seqtool.engine.matmul import DEFAULT_KERNELS
from seqtool.errors import DataError
from seqtool.models.stored_reference import HEAD, StoredReference
from seqtool.runs.head_inputs import Rows
from seqtool.types import Batch, Example, Floats


class StoredHead:
    """A stored head stands in for a reference's Engine, beside the model of `backbone`."""

    def __init__(self, stored: StoredReference, backbone: Backbone, shared_ids: int | None) -> None:
        """The logits stop at `shared_ids`, if the two models pad their vocabularies differently."""
        self.alone_above = stored.head.alone_above
        self.switched_off: dict[str, str] = {}  # It runs no model, so it has no fast paths.
        self._stored = stored
        self._inputs = stored.open_inputs()
        self._backbone = backbone
        self._dtype: torch.dtype = getattr(torch, stored.head.dtype)
        self._transform = LogitTransform(stored.head.scale, stored.head.cap)
        tensors = load_file(stored.folder / HEAD)
        self._weight = tensors["weight"][:shared_ids].to(backbone.device)
        self._bias = None
        if "bias" in tensors:
            self._bias = tensors["bias"][:shared_ids].to(backbone.device)

    def with_inputs(self, batch: Batch, examples: Sequence[Example]) -> Batch:
        """Return the batch of `examples` with the head's input for each of its U predictions.

        A prediction that only ends a word gets zeros, as its comparison is never read.
        """
        slots = batch.target_slots.numpy()
        rows = np.zeros((len(batch.sources), self._stored.head.row_format.size), np.uint8)
        start = 0
        for example, count in zip(examples, batch.target_counts, strict=True):
            if count and not example.is_word_end:
                rows[slots[start : start + count]] = self._rows_of(example)
            start += count
        return replace(batch, reference_inputs=torch.from_numpy(rows).view(self._dtype))

    def logits_beside(self, work: BatchForward) -> LinearLogits | None:
        """Return the logits of the predictions that `work` makes, or None for a filler batch."""
        inputs = work.batch.reference_inputs
        if inputs is None:
            return None
        return self._logits(inputs[work.predictions])

    def log_probs(self, examples: Sequence[Example], temperature: float) -> Floats:
        """Return the log-probs [N] of the examples' targets, in order."""
        rows = np.concatenate([self._rows_of(example) for example in examples])
        ids = np.concatenate([example.tokens[example.targets] for example in examples])
        logits = self._logits(torch.from_numpy(rows).view(self._dtype))
        targets = self._backbone.to_device(torch.from_numpy(ids))
        scores = self._backbone.fused_head.tiled.score(logits, targets, Request(temperature))
        return scores["logprobs"].cpu().numpy()

    def _logits(self, hidden: Tensor) -> LinearLogits:
        backbone = self._backbone
        # The model's kernels are for its own precision, and may round another.
        kernels = DEFAULT_KERNELS
        if backbone.paths.cpu_kernels and backbone.precision.name == self._stored.precision:
            kernels = backbone.kernels
        hidden = backbone.to_device(hidden)
        return LinearLogits(hidden, self._weight, self._bias, self._transform, kernels)

    def _rows_of(self, example: Example) -> Rows:
        rows = self._inputs.rows_of(example)
        if rows is None:  # Other data and other settings were refused before the run.
            raise DataError(
                f"The stored reference in {self._stored.folder} lacks an example, so it or the "
                f"data's tokens have changed. {self._stored.advice}"
            )
        return rows


def head_tensors(logits: LinearLogits) -> dict[str, Tensor]:
    """Return the tensors of the head that made `logits`, in the dtype that it multiplied in."""
    weight = logits.weight.detach()
    if logits.hidden.is_cuda:
        weight = weight.to(logits.hidden.dtype)
    tensors = {"weight": weight.cpu().contiguous()}
    if logits.bias is not None:
        tensors["bias"] = logits.bias.detach().cpu()
    return tensors


def save_head(tensors: dict[str, Tensor], folder: Path) -> None:
    save_file(tensors, folder / HEAD)
