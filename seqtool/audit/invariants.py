"""Hold a batch against its examples: the engine's, or a collate function's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from seqtool.audit.rules import Fault
from seqtool.audit.view import Grid
from seqtool.types import IGNORE_INDEX, Batch, Bools, Example, Ints


def width_faults(width: int, sp_degree: int) -> Iterator[Fault]:
    if width % sp_degree:
        yield Fault("batch-width", f"the width, {width}, is no multiple of {sp_degree}")


def batch_faults(examples: Sequence[Example], batch: Batch, sp_degree: int) -> Iterator[Fault]:
    """Yield what is wrong with the engine's batch of `examples`."""
    grids = (batch.input_ids, batch.position_ids, batch.attention_mask)
    if len({grid.shape for grid in grids if grid is not None}) > 1:
        yield Fault("batch-shape", "ids, positions and attention mask differ in shape")
        return
    yield from width_faults(batch.input_ids.shape[1], sp_degree)
    ids = batch.input_ids.numpy().ravel()
    positions = batch.position_ids.numpy().ravel()

    # The examples are laid end to end. Of their tokens, `fed` picks those that the batch holds,
    # `places` says where it holds them, and `offsets` gives their positions within their examples.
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

    sources = batch.sources.numpy()
    slots = batch.target_slots.numpy()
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


# Each field of a collated batch goes by one of these names.
_FIELDS = {
    "ids": ("tokens", "input_ids"),
    "labels": ("labels",),
    "loss mask": ("loss_mask", "masks"),
    "attention mask": ("attention_mask", "padding_mask"),
    "positions": ("position_ids",),
}


class _Unreadable(Exception):
    """A collated batch has a fault that rules out any further check."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def inspect_collated(
    batch: Any,
    examples: Sequence[Example],
    sp_degree: int,
    vocabulary_size: int,
    prefix: str = "",
    needs_targets: bool = True,
) -> tuple[Grid | None, list[Fault]]:
    """Return a collated batch as a Grid, and all that is wrong with it.

    The grid is None if the examples cannot be found in the batch.
    """
    try:
        fields = _fields(batch, prefix, needs_targets)
        paths = _locate(fields, examples)
    except _Unreadable as unreadable:
        return None, [unreadable.fault]
    ids = fields["ids"]
    if "labels" in fields:
        targets = fields["labels"] != IGNORE_INDEX
    else:
        targets = fields.get("loss mask", np.zeros_like(ids)) != 0
    grid = Grid(ids, targets, paths)
    faults = list(width_faults(ids.shape[1], sp_degree))
    outside = ids[(ids < 0) | (ids >= vocabulary_size)]
    if len(outside):
        faults.append(Fault("id-out-of-range", f"the batch holds the id {outside[0]}"))
    faults += _padding_faults(grid, fields)
    flat = {name: values.ravel() for name, values in fields.items()}
    for index, (example, path) in enumerate(zip(examples, paths, strict=True)):
        example_fields = {name: values[path] for name, values in flat.items()}
        follows_another = len(ids) < len(examples) and index > 0
        cause = _wrong_attention(example_fields, follows_another)
        if cause is None and needs_targets:
            cause = _wrong_targets(example, example_fields, targets.ravel()[path], follows_another)
        if cause is not None:
            faults.append(Fault("batch-mismatch", cause, index))
    return grid, faults


def _fields(batch: Any, prefix: str, needs_targets: bool) -> dict[str, Ints]:
    """Return the batch's known fields, each [B, T]. Raises _Unreadable."""

    def broken(detail: str) -> _Unreadable:
        return _Unreadable(Fault("batch-shape", detail))

    if not isinstance(batch, Mapping):
        raise broken(f"the batch is a {type(batch).__name__}, not a dict")
    fields: dict[str, Ints] = {}
    for field, names in _FIELDS.items():
        keys = [prefix + name for name in names]
        key = next((key for key in keys if batch.get(key) is not None), None)
        if key is None:
            continue
        try:
            values = torch.as_tensor(batch[key]).detach().cpu()
        except (TypeError, ValueError, RuntimeError) as error:
            raise broken(f"{key} is not a rectangle of numbers") from error
        if field == "attention mask" and values.ndim > 2:
            continue  # A mask for each pair of positions has too many conventions to be judged.
        if "mask" in field:
            values = values != 0
        fields[field] = torch.atleast_2d(values).long().numpy()
        differs_from_ids = "ids" in fields and fields[field].shape != fields["ids"].shape
        if values.ndim > 2 or differs_from_ids:
            raise broken(f"{key} has the shape {tuple(values.shape)}, not the tokens' [B, T]")
    if "ids" not in fields:
        raise broken(f"the batch has neither {prefix}tokens nor {prefix}input_ids")
    if needs_targets and "labels" not in fields and "loss mask" not in fields:
        raise broken(f"the batch has neither {prefix}labels nor {prefix}loss_mask")
    return fields


def _locate(fields: dict[str, Ints], examples: Sequence[Example]) -> list[Ints]:
    """Find the examples: end to end in one row, or one a row, in any order and on either side."""
    rows, width = fields["ids"].shape
    if rows not in (1, len(examples)):
        raise _Unreadable(Fault("batch-shape", f"{len(examples)} samples became {rows} rows"))
    lengths = [len(example.tokens) for example in examples]
    if rows < len(examples):
        edges = list(accumulate(lengths, initial=0))
        return [_path(fields, examples, index, [edges[index]]) for index in range(len(examples))]
    free_rows = list(range(rows))
    paths: dict[int, Ints] = {}
    # The longest go first, as a short example may also be how a longer one starts or ends.
    for index in sorted(range(rows), key=lambda index: -lengths[index]):
        starts: list[int] = []
        # The example's own row is tried first, and each row at its left end and at its right.
        for row in sorted(free_rows, key=lambda row: row != index):
            starts += [row * width, (row + 1) * width - lengths[index]]
        paths[index] = _path(fields, examples, index, starts)
        free_rows.remove(paths[index][0] // width)
    return [paths[index] for index in range(rows)]


def _path(
    fields: dict[str, Ints], examples: Sequence[Example], index: int, starts: list[int]
) -> Ints:
    """Return the flat positions of one example, which begins at one of `starts`."""
    tokens = examples[index].tokens
    ids = fields["ids"].ravel()
    width = fields["ids"].shape[1]
    attended = fields.get("attention mask")
    first_match: Ints | None = None
    if len(tokens) <= width:
        for start in starts:
            if not np.array_equal(ids[start : start + len(tokens)], tokens):
                continue
            path = np.arange(start, start + len(tokens))
            # Tokens that equal the pad can match in two places, and then the mask decides.
            if attended is None or attended.ravel()[path].all():
                return path
            if first_match is None:
                first_match = path
    if first_match is None:
        cause = f"its {len(tokens)} tokens are cut or changed in a batch of width {width}"
        raise _Unreadable(Fault("batch-mismatch", cause, index))
    return first_match


def _padding_faults(grid: Grid, fields: dict[str, Ints]) -> Iterator[Fault]:
    padding = np.ones(grid.ids.shape, np.bool_)
    padding.ravel()[np.concatenate(grid.paths)] = False
    scored = (padding & grid.targets).sum(1)
    attended = (padding & (fields.get("attention mask", 0) != 0)).sum(1)
    # The last member of a packed row is the one before the padding.
    members = {int(path[0]) // grid.ids.shape[1]: index for index, path in enumerate(grid.paths)}
    for row, member in members.items():
        if scored[row]:
            yield Fault("padding-target", f"{scored[row]} padding positions are targets", member)
        if attended[row]:
            yield Fault("batch-mismatch", "the attention mask is set on padding", member)


def _wrong_attention(fields: dict[str, Ints], follows_another: bool) -> str | None:
    """Say what is wrong with one example's attention mask or positions, each [n], if anything."""
    if "attention mask" in fields and not fields["attention mask"].all():
        return f"the attention mask hides real token {fields['attention mask'].argmin()}"
    if "positions" in fields:
        if not np.array_equal(fields["positions"], np.arange(len(fields["ids"]))):
            return "position_ids do not count from 0 at its first token"
    elif follows_another:
        return "it is packed after another sample, without position_ids"
    return None


def _wrong_targets(
    example: Example, fields: dict[str, Ints], targets: Bools, follows_another: bool
) -> str | None:
    """Say what is wrong with one example's labels or `targets`, each [n], if anything."""
    if "labels" in fields and (fields["labels"] != example.tokens)[targets].any():
        return "its labels are not its tokens: they must be unshifted, with -100 elsewhere"
    if follows_another and targets[0]:
        return "its first token is a target, predicted from the sample before it"
    # A label on a row's first token does no harm, as the model's shift drops it.
    lost = np.flatnonzero(example.targets[1:] & ~targets[1:]) + 1
    extra = np.flatnonzero(~example.targets[1:] & targets[1:]) + 1
    for places, what in ((lost, "targets are masked"), (extra, "context tokens are targets")):
        if len(places):
            first = f"the first at position {places[0]} (id {example.tokens[places[0]]})"
            return f"{len(places)} of its {what}, {first}"
    return None
