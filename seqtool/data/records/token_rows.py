"""Read records that are token ids already. No token is added to them."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from seqtool.config import DataConfig
from seqtool.data.cells import as_ids, as_label, as_list, as_mask, as_numbers, is_nested, optional
from seqtool.data.columns import BOUND_KEYS, MASK_KEYS, TOOL_MASK_KEYS, opened, token_cells
from seqtool.data.records import TokenRecord
from seqtool.data.records.packing import find_documents
from seqtool.data.records.pairs import side_flags
from seqtool.data.records.sampler import check_logprobs, flag_missing_logprobs, read_sampler
from seqtool.data.records.trainer_batches import ShiftedLabels, are_shifted, read_batch
from seqtool.errors import BadRecord
from seqtool.types import IGNORE_INDEX, Bools, Continuation, Ints, Shape, TokenizedSequence

ROLLOUT_KEYS = (
    "input_ids",
    "position_ids",
    "action_mask",
    "action_log_probs",
    *MASK_KEYS,
    *TOOL_MASK_KEYS,
)
_LAYOUT_KEYS = ("attention_mask", *BOUND_KEYS)
_SHARED_FROM = 2**13  # A group stores its prompt once if that saves this many tokens.


def read_ids(cells: dict[str, Any], key: str, data: DataConfig) -> TokenRecord:
    """Read the ids under `key` with their optional masks, as rollouts if they have actions."""
    if optional(cells, "action_mask") is not None:
        return _read_rollouts({**cells, "input_ids": cells[key]})
    cells = {**cells, key: as_list(cells[key], key)}
    if holds_batch(cells, key):
        return read_dumped_batch(cells)
    flags: dict[str, str] = {}
    documents = _documents(cells, key, data, flags)
    # A padding-free batch has one row, and its attention mask can undo its positions.
    if len(documents) > 1 and is_nested(cells[key]):
        bounds = [name for name in _LAYOUT_KEYS if optional(cells, name) is not None]
        if bounds == ["attention_mask", "position_ids"]:
            (row,) = read_batch({name: cells[name] for name in (key, *bounds)}, needs_targets=False)
            if "cross-document" in row.faults:
                flags["cross-document"] = row.faults["cross-document"]
    return TokenRecord("tokens", documents, is_document=True, flags=flags)


def holds_batch(cells: dict[str, Any], key: str) -> bool:
    """Tell a trainer's batch from a token row, whose ids may have the shape [1, n] too."""
    ids = opened(cells[key])
    if not isinstance(ids, list) or not is_nested(ids):
        return False
    return len(ids) > 1 or optional(cells, "shift_labels") is not None


def read_dumped_batch(cells: dict[str, Any]) -> TokenRecord:
    """Read a trainer's batch as one record, which has the documents of all the batch's rows."""
    record = TokenRecord("batch", [], is_document=True)
    for index, row in enumerate(read_batch(cells, needs_targets=False)):
        record.sides += row.sequences()
        for rule, detail in row.faults.items():
            record.flags.setdefault(rule, f"in the batch's row {index}, {detail}")
    if not record.sides:
        raise BadRecord("the batch holds nothing but padding.")
    return record


def read_prompt_ids(cells: dict[str, Any], data: DataConfig, needs_sampler: bool) -> TokenRecord:
    """Read a prompt's ids with those of one completion, or of a group of them."""
    prompt = cells["prompt_ids"]
    completions = as_list(cells["completion_ids"], "completion_ids")
    if not is_nested(completions):
        return continue_ids("tokens", prompt, [completions], cells, data, needs_sampler)
    record = continue_ids("group", prompt, completions, cells, data, needs_sampler)
    record.label = as_label(optional(cells, "label"), len(completions))
    return record


def continue_ids(
    shape: Shape,
    prompt: Any,
    sides: list[Any],
    cells: dict[str, Any],
    data: DataConfig,
    needs_sampler: bool,
) -> TokenRecord:
    """Join a prompt's ids to those of each side, whose tokens are the targets."""
    context = _unpadded_prompt(as_ids(prompt, "prompt_ids"), cells)
    mask_cells = _completion_masks(cells, shape, len(sides))
    # A group stores a long prompt once. Not with `data.mask_left`, though, whose separators may lie
    # inside the prompt.
    shares_prompt = len(context) * (len(sides) - 1) >= _SHARED_FROM and data.mask_left is None
    shared = TokenizedSequence(context, np.zeros(len(context), np.bool_))
    parts: list[TokenizedSequence] = []
    for index, side in enumerate(sides):
        ids = as_ids(side, "completion_ids")
        tokens = np.concatenate([context, ids])
        targets = np.arange(len(tokens)) >= len(context)
        masks = {key: as_mask(lists[index], key, len(ids)) for key, lists in mask_cells.items()}
        # A tool's mask only narrows the targets, while the other masks must agree.
        for key in TOOL_MASK_KEYS:
            if key in masks:
                targets[len(context) :] &= masks.pop(key)
        if masks:
            targets[len(context) :] &= _agreed(masks, first=0)
        part = _with_shard_masks(tokens, targets, data)
        if shares_prompt:
            part = Continuation(shared, TokenizedSequence(ids, part.targets[len(context) :].copy()))
        parts.append(part)
    record = TokenRecord(shape, parts, prompt_ids=context, flags=_flags(shape, parts))
    read_sampler(record, sides, cells, needs_sampler)
    return record


def _completion_masks(cells: dict[str, Any], shape: Shape, num_sides: int) -> dict[str, list[Any]]:
    """Return the masks that the row has, by key, each with one list for each completion."""
    masks: dict[str, list[Any]] = {}
    for key in ("loss_mask", "action_mask", *TOOL_MASK_KEYS):
        cell = optional(cells, key)
        if cell is None:
            continue
        masks[key] = as_list(cell, key) if shape in ("group", "pair") else [cell]
        if len(masks[key]) != num_sides:
            raise BadRecord(f"'{key}' needs a list for each of {num_sides} completions.")
    return masks


def _unpadded_prompt(ids: Ints, cells: dict[str, Any]) -> Ints:
    prompt_mask = optional(cells, "prompt_mask")
    if prompt_mask is not None:
        real = as_mask(prompt_mask, "prompt_mask", len(ids))
        if real.any():  # A mask of all zeros is a loss mask, and marks no padding.
            ids = ids[real]
    attention_mask = optional(cells, "attention_mask")
    if attention_mask is not None:
        entries = as_list(attention_mask, "attention_mask")
        rows = entries if is_nested(entries) else [entries]
        if not all(as_mask(row, "attention_mask").all() for row in rows):
            raise BadRecord(
                "'attention_mask' marks padding, but goes only with 'input_ids'. Beside a prompt's "
                "ids, mark padding with 'prompt_mask' and 'completion_mask'."
            )
    if not len(ids):
        raise BadRecord(
            "'prompt_ids' is empty, so nothing predicts the completion's first token. "
            "Put the model's start token there."
        )
    return ids


def is_token_side(value: Any) -> bool:
    return isinstance(value, dict) and bool(token_cells(value).keys() & {"input_ids", "tokens"})


def read_token_pair(sides: list[dict[str, Any]], data: DataConfig) -> TokenRecord:
    """Read a pair as PreferenceCollator takes it: each side has its own ids and mask."""
    parts: list[TokenizedSequence] = []
    flags: dict[str, str] = {}
    for side in sides:
        cells = token_cells(side)
        key = "input_ids" if "input_ids" in cells else "tokens"
        parts += _documents(cells, key, data, flags)
    if len(parts) > 2:
        raise BadRecord("a pair's side is one sequence, and this one packs several documents.")
    return TokenRecord("pair", parts, flags=flags | _flags("pair", parts))


def _flags(shape: Shape, parts: list[TokenizedSequence]) -> dict[str, str]:
    sides = [part.tokens.tobytes() for part in parts[:2]]  # Only a pair's sides are compared.
    blank = [len(parts) > 1 and not part.targets.any() for part in parts]
    return side_flags(shape, sides, blank)


def _documents(
    cells: dict[str, Any], key: str, data: DataConfig, flags: dict[str, str]
) -> list[TokenizedSequence]:
    """Split the ids under `key` into the documents that are packed in them, without padding."""
    tokens = as_ids(cells[key], key)
    masks: dict[str, Bools] = {}
    for name in ("loss_mask", "masks"):
        cell = optional(cells, name)
        if cell is not None:
            masks[name] = as_mask(cell, name, len(tokens))
    labels = optional(cells, "labels")
    if labels is not None:
        masks["labels"] = _labelled(as_ids(labels, "labels"), tokens)

    real, starts = find_documents(cells, len(tokens), flags)
    tokens = tokens[real]
    masks = {name: mask[real] for name, mask in masks.items()}
    if not masks:
        masks["all"] = np.ones(len(tokens), np.bool_)
    # What a tool or an environment wrote is no target, whatever the other masks say.
    by_model = np.ones(len(real), np.bool_)
    for name in TOOL_MASK_KEYS:
        if optional(cells, name) is not None:
            by_model &= as_mask(cells[name], name, len(real))
    by_model = by_model[real]

    documents = []
    for start, end in pairwise([0, *starts, len(tokens)]):
        targets = _agreed({name: mask[start:end] for name, mask in masks.items()}, first=1)
        targets = targets & by_model[start:end]
        documents.append(_with_shard_masks(tokens[start:end], targets, data))
    return documents


def _agreed(masks: dict[str, Bools], first: int) -> Bools:
    """Return the first of `masks`. Raises BadRecord unless all agree from position `first` on."""
    targets, *others = masks.values()
    if any((other[first:] != targets[first:]).any() for other in others):
        raise BadRecord(f"{' and '.join(map(repr, masks))} mark different tokens. Keep one.")
    return targets


def _labelled(labels: Ints, tokens: Ints) -> Bools:
    """Return the mask [n] of the tokens [n] that `labels` [n] does not ignore."""
    if len(labels) != len(tokens):
        raise BadRecord(f"'labels' has {len(labels)} entries for {len(tokens)} tokens.")
    mask: Bools = labels != IGNORE_INDEX
    wrong = np.flatnonzero(mask & (labels != tokens))
    if len(wrong):
        index = wrong[0]
        error = ShiftedLabels if are_shifted(labels, tokens) else BadRecord
        raise error(
            f"'labels' has {labels[index]} at position {index}, "
            f"where the token is {tokens[index]}. "
            f"Labels are not shifted: each is its own token's id, or {IGNORE_INDEX}."
        )
    return mask


def _with_shard_masks(tokens: Ints, targets: Bools, data: DataConfig) -> TokenizedSequence:
    """Apply `data.mask_token`, `data.mask_left` and `data.squash`. This may change `targets`."""
    if data.mask_token is not None:
        targets &= tokens != data.mask_token
    if data.mask_left is not None:
        separators = tokens == data.mask_left
        if separators.any():
            last_separator = np.flatnonzero(separators)[-1]
            targets[: last_separator + 1] = False
            if data.squash:
                tokens, targets = tokens[~separators], targets[~separators]
    targets[:1] = False  # Nothing predicts the first token.
    return TokenizedSequence(tokens, targets)


def _read_rollouts(cells: dict[str, Any]) -> TokenRecord:
    """Read one rollout, or a group of them if every key holds a list of lists."""
    present = [key for key in ROLLOUT_KEYS if optional(cells, key) is not None]
    lists = {key: as_list(cells[key], key) for key in present}
    flags: dict[str, str] = {}
    if not is_nested(lists["input_ids"]):
        part = _rollout(lists, flags)
        flag_missing_logprobs([part], flags)
        return TokenRecord("rollout", [part], flags=flags)
    count = len(lists["input_ids"])
    for key, values in lists.items():
        if len(values) != count or not is_nested(values):
            raise BadRecord(f"'input_ids' holds {count} rollouts, so '{key}' needs {count} lists.")
    parts: list[TokenizedSequence] = []
    for index in range(count):
        rollout_cells = {key: values[index] for key, values in lists.items()}
        parts.append(_rollout(rollout_cells, flags))
    flag_missing_logprobs(parts, flags)
    return TokenRecord("group", parts, flags=flags | _flags("group", parts))


def _rollout(cells: dict[str, Any], flags: dict[str, str]) -> TokenizedSequence:
    """Read one rollout.

    `action_mask` and `action_log_probs` [N] line up with the last N of the padded ids.
    """
    tokens = as_ids(cells["input_ids"], "input_ids")
    real, starts = find_documents(cells, len(tokens), flags)
    if starts:
        raise BadRecord("a rollout is one sequence, and this one packs several documents.")
    actions = as_mask(cells["action_mask"], "action_mask")
    targets = _left_padded(actions, "action_mask", len(tokens))
    if (targets & ~real).any():
        raise BadRecord("'action_mask' marks a token that 'attention_mask' calls padding.")
    masks = {"action_mask": targets[real]}
    for key in ("loss_mask", "masks"):
        if key in cells:
            masks[key] = _left_padded(as_mask(cells[key], key), key, len(tokens))[real]
    if "labels" in cells:
        masks["labels"] = _labelled(as_ids(cells["labels"], "labels"), tokens)[real]
    _agreed(masks, first=1)
    for key in TOOL_MASK_KEYS:
        if key in cells:
            targets &= _left_padded(as_mask(cells[key], key), key, len(tokens))
    part = TokenizedSequence(tokens[real], targets[real])
    if part.targets[:1].any():
        raise BadRecord("'action_mask' marks the first token, which nothing predicts.")
    if cells.get("action_log_probs") is not None:
        sampled = as_numbers(cells["action_log_probs"], "action_log_probs")
        if len(sampled) != len(actions):
            raise BadRecord(
                f"'action_log_probs' has {len(sampled)} entries, and 'action_mask' {len(actions)}."
            )
        sampled = sampled[targets[len(targets) - len(actions) :]]
        check_logprobs(sampled, "action_log_probs")
        part.sampler_logprobs = np.zeros(len(part.tokens), np.float32)
        part.sampler_logprobs[part.targets] = sampled
    return part


def _left_padded(mask: Bools, key: str, length: int) -> Bools:
    """Widen a mask over the last tokens to [length], with False for the tokens before them."""
    if len(mask) > length:
        raise BadRecord(f"'{key}' has {len(mask)} entries for {length} tokens.")
    return np.concatenate([np.zeros(length - len(mask), np.bool_), mask])
