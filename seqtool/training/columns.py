"""Give a record's examples the columns that its objective wants stored beside their tokens."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from seqtool.errors import BadRecord, either
from seqtool.training.objectives import BuiltIn, Objective, PartInfo
from seqtool.types import EncodedRecord, Ints, Part

_SHAPE_NAMES = {"pair": "pairs (chosen and rejected)", "tokens": "token rows"}


def learnt_parts(objective: Objective, record: EncodedRecord) -> list[Part]:
    """Return the parts of a record that the objective trains on."""
    if objective.chosen_only and record.shape == "pair":
        return record.parts[:1]
    if record.label is not None and isinstance(objective, BuiltIn) and objective.is_likelihood:
        return record.parts[record.label : record.label + 1]  # The other completions are wrong.
    return record.parts


def has_users_columns(objective: Objective) -> bool:
    """Say whether the objective is a user's own that stores columns."""
    return not isinstance(objective, BuiltIn) and type(objective).columns is not Objective.columns


def add_columns(objective: Objective, name: str, record: EncodedRecord, dataset: str) -> None:
    """Add the columns in place. If the objective cannot use the record, set its `error`."""
    if record.error is not None:
        return
    if objective.shapes is not None and record.shape not in objective.shapes:
        taken = either([_SHAPE_NAMES.get(shape, f"{shape}s") for shape in objective.shapes])
        record.error = f"objective={name} takes {taken}, and this is a {record.shape} record"
        return
    parts = learnt_parts(objective, record)
    has_targets = any(part.num_targets for part in parts)
    _flag_unused(objective, name, record, parts, has_targets)
    try:
        for index, part in enumerate(parts):
            info = PartInfo(
                record=record.row.fields,
                index=index,
                count=len(parts),
                prompt_ids=_prompt_ids(record, part),
                target_ids=part.target_ids(),
                weights=part.weights,
                sampler_logprobs=part.sampler_logprobs,
            )
            if has_targets:
                _split_among_examples(objective.columns(info), part)
            if isinstance(objective, BuiltIn) and index == 0:
                objective.note_record(dataset, record, info)
    except KeyError as error:
        record.error = f"objective={name} needs {error}, which the record lacks"
    except ValueError as error:
        record.error = str(error)
    except TypeError as error:  # as from a null cell
        record.error = f"objective={name} cannot read it: {error}"


def _flag_unused(
    objective: Objective, name: str, record: EncodedRecord, parts: list[Part], has_targets: bool
) -> None:
    """Flag a record whose learnt `parts` have no target, or have weights that go unread."""
    if has_targets:
        if not objective.weighs and any(part.weights is not None for part in parts):
            detail = f"objective={name} does not use weights. Set data.columns.weight=none"
            record.flags.setdefault("unread-column", detail)
    elif record.shape == "pair":
        record.flags.setdefault("no-targets", "the chosen side has no target")
    elif len(parts) < len(record.parts):
        record.flags.setdefault("no-targets", "the right completion has no target")


def _prompt_ids(record: EncodedRecord, part: Part) -> Ints | None:
    """Return the ids of the whole prompt, or None if the part's tokens do not show them."""
    if record.prompt_ids is not None:
        return record.prompt_ids
    first = next((example for example in part.examples if example.num_targets), None)
    # A cut from the right removes targets and sets `part.kept`. A cut from the left removes the
    # start of the prompt.
    is_cut = "truncated" in record.flags and part.kept is None
    if first is None or first.images or is_cut or "boundary-merge" in record.flags:
        return None
    return first.tokens[: first.targets.argmax()]


def _split_among_examples(columns: Mapping[str, ArrayLike], part: Part) -> None:
    """Give each example of `part` its own targets' values of every column."""
    if not columns:
        return
    counts = [example.num_targets for example in part.examples]
    for name, column in columns.items():
        values = np.asarray(column, np.float32)
        if not values.ndim:
            values = np.full(sum(counts), values)
        elif part.kept is not None and len(values) == len(part.kept):
            values = values[part.kept]  # They were given for the targets before the cut.
        if values.shape != (sum(counts),):
            shape = " by ".join(map(str, values.shape))
            raise BadRecord(f"'{name}' has {shape} values for {sum(counts)} targets")
        shares = np.split(values, np.cumsum(counts))[:-1]
        for example, share in zip(part.examples, shares, strict=True):
            example.columns = {**(example.columns or {}), name: share}
