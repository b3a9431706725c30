"""Read another trainer's batch as a transformers model would: its documents, and its targets.

The batch is a dict of tensors, arrays or lists. It may be padded, packed or padding-free, and may
hold the two sides of preference pairs.

`position_ids` beside a plain attention mask do not keep documents apart, since transformers' SDPA
and eager attention then let them see each other.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqtool.data.cells import as_list, is_nested
from seqtool.data.columns import (
    LENGTH_KEYS,
    OFFSET_KEYS,
    SEGMENT_KEYS,
    TOOL_MASK_KEYS,
    token_cells,
)
from seqtool.data.records.packing import find_documents
from seqtool.errors import BadRecord, counted
from seqtool.types import IGNORE_INDEX, Bools, Ints, TokenizedSequence

ONLY_AUDITED = (
    "the row holds a whole batch, which only collate-check takes, under check.purpose=train. "
    "Save each sequence as a row of its own."
)
_TARGET_KEYS = ("shift_labels", "labels", "loss_mask", "masks")  # The first that is there counts.
_SHIFTED_SHARE = 0.5  # of the labels. The others may be odd ones at the ends of documents.


class ShiftedLabels(BadRecord):
    """The labels are the next tokens' ids."""


@dataclass(slots=True)
class BatchRow:
    """One row of a batch, with its padding."""

    side: str  # "chosen" or "rejected", if the batch has keys for each; otherwise ""
    tokens: Ints  # [T]
    targets: Bools  # [T] unshifted, and False at each document's first token
    documents: list[Ints]  # for each, the positions of its tokens. All others are padding.
    faults: dict[str, str]  # a rule's name -> detail

    def sequences(self) -> list[TokenizedSequence]:
        sequences = []
        for positions in self.documents:
            sequences.append(TokenizedSequence(self.tokens[positions], self.targets[positions]))
        return sequences


def read_batch(batch: Mapping[str, Any], needs_targets: bool) -> list[BatchRow]:
    """Return the batch's rows. Raises BadRecord.

    Unless `needs_targets`, a batch without labels or a loss mask trains on all its tokens.
    """
    if "input_ids" in batch or "tokens" in batch:
        return _read_side(batch, "", needs_targets)
    rows = []
    for side in ("chosen", "rejected"):
        fields = {}
        for key, value in batch.items():
            if str(key).startswith(f"{side}_"):
                fields[key.removeprefix(f"{side}_")] = value
        if "input_ids" not in fields and "tokens" not in fields:
            raise BadRecord(f"it has no 'input_ids'. Its keys are {list(batch)}.")
        rows += _read_side(fields, side, needs_targets)
    return rows


def are_shifted(labels: Ints, tokens: Ints) -> bool:
    """Tell whether `labels` [n] are the ids of the next `tokens` [n], rather than their own."""
    labelled = labels[:-1] != IGNORE_INDEX
    as_own = np.count_nonzero((labels == tokens)[:-1])
    as_next = np.count_nonzero(labels[:-1] == tokens[1:])
    return bool(as_next > max(as_own, _SHIFTED_SHARE * np.count_nonzero(labelled)))


def _read_side(fields: Mapping[str, Any], side: str, needs_targets: bool) -> list[BatchRow]:
    cells = token_cells(fields)
    if fields.get("shift_labels") is not None:
        cells["shift_labels"] = fields["shift_labels"]
    ids_key = "input_ids" if "input_ids" in cells else "tokens"
    tokens = np.atleast_2d(_array(cells.get(ids_key), ids_key))
    if tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
        raise BadRecord(f"'{ids_key}' must hold token ids, in rows of one length.")
    tokens = tokens.astype(np.int64)

    labels = tokens
    targets_key = next((key for key in _TARGET_KEYS if key in cells), None)
    if targets_key is not None:
        labels = _labels(cells[targets_key], targets_key, tokens)
    elif needs_targets:
        raise BadRecord(
            "it has neither 'labels' nor a mask such as 'completion_mask', so nothing says what is "
            "trained on. If every token is, add labels=input_ids."
        )
    for key in TOOL_MASK_KEYS:
        if key in cells:
            labels = np.where(_grid(cells[key], key, tokens) != 0, labels, IGNORE_INDEX)

    rows = []
    for index, bounds in enumerate(_bounds_by_row(cells, tokens)):
        real, starts = find_documents(bounds, tokens.shape[1], {})
        row_labels = labels[index]
        if targets_key is None:
            row_labels = np.where(real, row_labels, IGNORE_INDEX)
        row_tokens = tokens[index]
        # transformers takes `shift_labels` as they are, and shifts `labels` itself.
        is_shifted_twice = targets_key == "labels" and are_shifted(row_labels, row_tokens)
        if is_shifted_twice or targets_key == "shift_labels":
            row_tokens, row_labels, real = _unshifted(row_tokens, row_labels, real, starts)
        row = _row(side, row_tokens, row_labels, real, starts)
        if is_shifted_twice:
            row.faults["shifted-labels"] = "the labels are the next tokens' ids"
        if len(row.documents) > 1 and _ignores_positions(cells, bounds):
            row.faults["cross-document"] = (
                f"position_ids mark {len(row.documents)} documents, but transformers' SDPA and "
                "eager attention ignore that in a batch that has an attention_mask"
            )
        rows.append(row)
    return rows


def _unshifted(
    tokens: Ints, next_labels: Ints, real: Bools, starts: list[int]
) -> tuple[Ints, Ints, Bools]:
    """Move each of `next_labels` [T] to its own token. Return the tokens, labels and `real`.

    A row's last token may be only among the labels, and then the row can grow to [T + 1].
    """
    labels = np.append(IGNORE_INDEX, next_labels)
    if labels[-1] == IGNORE_INDEX:
        labels = labels[:-1]
    else:
        tokens = np.append(tokens, labels[-1])
        real = np.append(real, False)
    labels[np.flatnonzero(real)[starts]] = IGNORE_INDEX
    return np.where(labels == IGNORE_INDEX, tokens, labels), labels, real


def _row(side: str, tokens: Ints, labels: Ints, real: Bools, starts: list[int]) -> BatchRow:
    """Make a row of `tokens`, `labels` and `real`, each [T]. `starts` count only real tokens."""
    faults = {}
    targets = labels != IGNORE_INDEX
    wrong = np.flatnonzero(targets & (labels != tokens))
    if len(wrong):
        first = wrong[0]
        faults["batch-mismatch"] = (
            f"the label at position {first} is {labels[first]}, and the token is {tokens[first]}"
        )

    # A last token that the attention mask hides is learnt all the same, as nothing reads it.
    scored_padding = np.flatnonzero(targets & ~real)
    if len(scored_padding) == 1 and real.any():
        after_last = np.flatnonzero(real)[-1] + 1
        if scored_padding[0] == after_last:
            real[after_last] = True
    count = int(np.count_nonzero(targets & ~real))
    if count:
        faults["padding-target"] = f"the labels score {counted(count, 'padding position')}"

    documents = []
    for positions in np.split(np.flatnonzero(real), starts):
        targets[positions[:1]] = False
        # TRL pads a packed row with one more document, which repeats the pad token.
        is_filler = (tokens[positions] == tokens[positions[:1]]).all()
        if targets[positions].any() or not is_filler:
            documents.append(positions)
    if not any(targets[positions].any() for positions in documents):
        faults["no-targets"] = "nothing is a target, usually because max_length cut the reply off"
    return BatchRow(side, tokens, targets, documents, faults)


def _labels(value: Any, key: str, tokens: Ints) -> Ints:
    """Return labels [B, T], from any key that marks the targets."""
    values = _grid(value, key, tokens)
    if key in ("labels", "shift_labels"):
        return values.astype(np.int64)
    return np.where(values != 0, tokens, IGNORE_INDEX)


def _bounds_by_row(cells: dict[str, Any], tokens: Ints) -> list[dict[str, Any]]:
    """Return, for each row, the cells that mark its padding and its documents."""
    count, width = tokens.shape
    by_key: dict[str, Any] = {"attention_mask": np.ones_like(tokens)}
    if "attention_mask" in cells:
        mask = _array(cells["attention_mask"], "attention_mask")
        if mask.shape[2:] == (width, width) and len(mask) == count:
            by_key["segment_ids"] = _segments_of_square_mask(mask[:, 0])
        else:
            by_key["attention_mask"] = _grid(mask, "attention_mask", tokens)
    if "position_ids" in cells:
        positions = _array(cells["position_ids"], "position_ids")
        if positions.ndim < 3:  # The others place an image's patches, and restart within a chat.
            if positions.size == width:
                positions = np.broadcast_to(positions, tokens.shape)
            by_key["position_ids"] = _grid(positions, "position_ids", tokens)
    for key in SEGMENT_KEYS:
        if key in cells:
            by_key[key] = _grid(cells[key], key, tokens)
    for key in LENGTH_KEYS:
        if key in cells:
            lengths = as_list(cells[key], key)
            if count == 1 and not is_nested(lengths):
                lengths = [lengths]
            if len(lengths) != count:
                raise BadRecord(f"'{key}' needs a list for each of {count} rows.")
            by_key[key] = lengths
    for key in OFFSET_KEYS:
        if key in cells:
            # The offsets run through all the rows, and whatever follows the last is padding.
            offsets = _array(cells[key], key).ravel()
            places = np.arange(tokens.size).reshape(tokens.shape)
            by_key["attention_mask"] = by_key["attention_mask"] * (places < offsets.max(initial=0))
            by_key[key] = np.clip(np.append(offsets, tokens.size) - places[:, :1], 0, width)

    rows = []
    for index in range(count):
        rows.append({key: values[index] for key, values in by_key.items()})
    return rows


def _segments_of_square_mask(mask: NDArray[Any]) -> Ints:
    """Number the documents [B, T] of a mask [B, T, T], which is boolean or added to the scores."""
    sees_previous = mask.diagonal(-1, 1, 2) != 0
    if mask.min() < 0:
        sees_previous = ~sees_previous
    return np.pad((~sees_previous).cumsum(1), ((0, 0), (1, 0)))


def _ignores_positions(cells: dict[str, Any], bounds: dict[str, Any]) -> bool:
    """Tell whether only `position_ids` mark a row's documents, beside a plain attention mask."""
    if "attention_mask" not in cells or bounds["attention_mask"].max() > 1:
        return False
    return bounds.keys() == {"attention_mask", "position_ids"}


def _grid(value: Any, key: str, tokens: Ints) -> NDArray[Any]:
    """Return a field that has an entry for each of `tokens` [B, T]."""
    values = _array(value, key)
    if np.atleast_2d(values).shape != tokens.shape:
        raise BadRecord(f"'{key}' has the shape {values.shape}, and the ids {tokens.shape}.")
    return np.atleast_2d(values)


def _array(value: Any, key: str) -> NDArray[Any]:
    if hasattr(value, "detach"):  # A tensor may be on a GPU, or in bf16, which numpy lacks.
        value = value.detach().cpu()
        if value.is_floating_point():
            value = value.float()
        value = value.numpy()
    elif isinstance(value, str):
        value = as_list(value, key)
    try:
        values = np.asarray(value)
    except ValueError:
        raise BadRecord(f"'{key}' has rows of different lengths.") from None
    if values.dtype.kind not in "biuf":
        raise BadRecord(f"'{key}' must hold only numbers.")
    return values
