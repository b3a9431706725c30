"""Records that are token ids already. No token is added to them."""

from __future__ import annotations

from typing import Any

import numpy as np

from seqtool.config import DataConfig
from seqtool.data.cells import as_ids, as_label, as_list, as_mask, as_numbers, is_nested, optional
from seqtool.data.columns import token_cells
from seqtool.data.records import TokenRecord
from seqtool.data.records.pairs import side_flags
from seqtool.errors import BadRecord
from seqtool.types import IGNORE_INDEX, Bools, Ints, Shape, TokenizedSequence

_ROLLOUT_KEYS = ("input_ids", "attention_mask", "action_mask", "action_log_probs")


def read_ids(cells: dict[str, Any], key: str, data: DataConfig) -> TokenRecord:
    """One run of ids under `key`, with its optional masks; or one or more rollouts."""
    if optional(cells, "action_mask") is not None:
        return _read_rollouts({**cells, "input_ids": cells[key]})
    return TokenRecord("tokens", [_masked_run(cells, key, data)], is_document=True)


def read_prompt_ids(cells: dict[str, Any], data: DataConfig) -> TokenRecord:
    completions = as_list(cells["completion_ids"], "completion_ids")
    if not is_nested(completions):
        return continue_ids("tokens", cells["prompt_ids"], [completions], cells, data)
    record = continue_ids("group", cells["prompt_ids"], completions, cells, data)
    record.label = as_label(optional(cells, "label"), len(completions))
    return record


def continue_ids(
    shape: Shape, prompt: Any, sides: list[Any], cells: dict[str, Any], data: DataConfig
) -> TokenRecord:
    """A `loss_mask` covers the completion, or has a list for each of several."""
    context = _unpadded_prompt(as_ids(prompt, "prompt_ids"), cells)
    masks: list[Any] = [None] * len(sides)
    if (given := optional(cells, "loss_mask")) is not None:
        masks = as_list(given, "loss_mask") if shape in ("group", "pair") else [given]
        if len(masks) != len(sides):
            raise BadRecord(f"'loss_mask' needs a list for each of {len(sides)} completions.")
    parts = []
    for side, mask in zip(sides, masks, strict=True):
        run = np.concatenate([context, as_ids(side, "completion_ids")])
        targets = np.arange(len(run)) >= len(context)
        if mask is not None:
            targets[len(context) :] = as_mask(mask, "loss_mask", len(run) - len(context))
        parts.append(_with_shard_masks(run, targets, data))
    return TokenRecord(shape, parts, flags=_flags(shape, parts))


def _unpadded_prompt(ids: Ints, cells: dict[str, Any]) -> Ints:
    if (mask := optional(cells, "prompt_mask")) is not None:
        real = as_mask(mask, "prompt_mask", len(ids))
        ids = ids[real] if real.any() else ids  # all zeros is a loss mask, and marks no padding
    if (mask := optional(cells, "attention_mask")) is not None:
        given = as_list(mask, "attention_mask")
        rows = given if is_nested(given) else [given]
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
    """A pair as PreferenceCollator takes it: each side has its own ids and mask."""
    parts = [
        _masked_run(cells, "input_ids" if "input_ids" in cells else "tokens", data)
        for cells in map(token_cells, sides)
    ]
    return TokenRecord("pair", parts, flags=_flags("pair", parts))


def _flags(shape: Shape, parts: list[TokenizedSequence]) -> dict[str, str]:
    sides = [part.tokens.tobytes() for part in parts]
    return side_flags(shape, sides, [len(parts) > 1 and not p.targets.any() for p in parts])


def _masked_run(cells: dict[str, Any], key: str, data: DataConfig) -> TokenizedSequence:
    tokens = as_ids(cells[key], key)
    masks = {
        name: as_mask(value, name, len(tokens))
        for name in ("loss_mask", "masks")
        if (value := optional(cells, name)) is not None
    }
    if (labels := optional(cells, "labels")) is not None:
        masks["labels"] = _labelled(as_ids(labels, "labels"), tokens)
    real = _real_tokens(cells, len(tokens))
    targets, *others = [mask[real] for mask in masks.values()] or [real[real]]
    if any((other[1:] != targets[1:]).any() for other in others):
        raise BadRecord(f"{' and '.join(map(repr, masks))} mark different tokens. Keep one.")
    return _with_shard_masks(tokens[real], targets, data)


def _labelled(labels: Ints, tokens: Ints) -> Bools:
    if len(labels) != len(tokens):
        raise BadRecord(f"'labels' has {len(labels)} entries for {len(tokens)} tokens.")
    mask: Bools = labels != IGNORE_INDEX
    if len(wrong := np.flatnonzero(mask & (labels != tokens))):
        at = wrong[0]
        raise BadRecord(
            f"'labels' has {labels[at]} at position {at}, where the token is {tokens[at]}. "
            f"Labels are not shifted: each is its own token's id, or {IGNORE_INDEX}."
        )
    return mask


def _real_tokens(cells: dict[str, Any], length: int) -> Bools:
    """[n] False on padding."""
    mask = optional(cells, "attention_mask")
    return np.ones(length, np.bool_) if mask is None else as_mask(mask, "attention_mask", length)


def _with_shard_masks(tokens: Ints, targets: Bools, data: DataConfig) -> TokenizedSequence:
    if data.mask_token is not None:
        targets &= tokens != data.mask_token
    if data.mask_left is not None and (separators := tokens == data.mask_left).any():
        targets[: np.flatnonzero(separators)[-1] + 1] = False
        if data.squash:
            tokens, targets = tokens[~separators], targets[~separators]
    targets[:1] = False
    return TokenizedSequence(tokens, targets)


def _read_rollouts(cells: dict[str, Any]) -> TokenRecord:
    present = [key for key in _ROLLOUT_KEYS if optional(cells, key) is not None]
    lists = {key: as_list(cells[key], key) for key in present}
    if not is_nested(lists["input_ids"]):
        return TokenRecord("rollout", [_rollout(lists)])
    count = len(lists["input_ids"])
    for key, values in lists.items():
        if len(values) != count or not is_nested(values):
            raise BadRecord(f"'input_ids' holds {count} rollouts, so '{key}' needs {count} lists.")
    parts = [_rollout({key: values[i] for key, values in lists.items()}) for i in range(count)]
    return TokenRecord("group", parts, flags=_flags("group", parts))


def _rollout(cells: dict[str, Any]) -> TokenizedSequence:
    """`action_mask` and `action_log_probs` [N] line up with the last N of the padded ids."""
    tokens = as_ids(cells["input_ids"], "input_ids")
    real = _real_tokens(cells, len(tokens))
    actions = as_mask(cells["action_mask"], "action_mask")
    prompt_width = len(tokens) - len(actions)
    if prompt_width < 0:
        raise BadRecord(f"'action_mask' has {len(actions)} entries for {len(tokens)} tokens.")
    targets = np.concatenate([np.zeros(prompt_width, np.bool_), actions])
    if (targets & ~real).any():
        raise BadRecord("'action_mask' marks a token that 'attention_mask' calls padding.")
    part = TokenizedSequence(tokens[real], targets[real])
    if part.targets[:1].any():
        raise BadRecord("'action_mask' marks the first token, which nothing predicts.")
    if cells.get("action_log_probs") is not None:
        sampled = as_numbers(cells["action_log_probs"], "action_log_probs")
        if len(sampled) != len(actions):
            raise BadRecord(
                f"'action_log_probs' has {len(sampled)} entries, and 'action_mask' {len(actions)}."
            )
        if not (np.abs(sampled[actions]) <= np.finfo(np.float32).max).all():
            raise BadRecord("'action_log_probs' is not a finite number at every action.")
        part.sampler_logprobs = np.zeros(len(part.tokens), np.float32)
        part.sampler_logprobs[part.targets] = sampled[actions]
    return part
