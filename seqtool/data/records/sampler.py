"""Read the sampler's log-probs that stand beside the ids of a prompt and its completions."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqtool.data.cells import as_ids, as_list, as_numbers, has_entries
from seqtool.data.columns import SAMPLER_KEYS
from seqtool.data.records import TokenRecord
from seqtool.data.responses import sampled_logprobs
from seqtool.errors import BadRecord, counted
from seqtool.types import Continuation, Floats, TokenizedSequence


def read_sampler(
    record: TokenRecord, completions: list[Any], cells: dict[str, Any], needed: bool
) -> None:
    """Add the sampler's log-probs to the record. Bad ones matter only if they are `needed`."""
    key = sampler_key(cells)
    if key is None or not has_entries(cells, key):
        return
    parts = []
    for side in record.sides:
        if isinstance(side, Continuation):
            side = side.rest
        parts.append(side)
    aligned = []
    try:
        if record.shape in ("group", "pair"):
            lists = as_list(cells[key], key)
        else:
            lists = [cells[key]]
        if len(lists) != len(parts):
            raise BadRecord(f"'{key}' needs a list for each of {len(parts)} completions.")
        for values, completion, part in zip(lists, completions, parts, strict=True):
            aligned.append(_aligned(key, values, completion, part))
    except BadRecord as error:
        # A column named just `logprobs` may hold something else, so the user can pass it over.
        if needed and key != "logprobs":
            raise
        rule = "unread-column" if needed else "extra-column"
        record.flags[rule] = f"{error} It is not read"
        return
    for part, logprobs in zip(parts, aligned, strict=True):
        part.sampler_logprobs = logprobs
    flag_missing_logprobs(parts, record.flags)


def sampler_key(keys: Container[str]) -> str | None:
    """Return the one of a row's standard keys under which the sampler's log-probs are read."""
    for key in SAMPLER_KEYS:
        if key in keys:
            return key
    return None


def flag_missing_logprobs(parts: list[TokenizedSequence], flags: dict[str, str]) -> None:
    missing = 0
    for part in parts:
        if part.sampler_logprobs is not None:
            missing += int(np.isnan(part.sampler_logprobs).sum())
    if missing:
        flags["missing-logprob"] = f"the sampler gave no log-prob for {counted(missing, 'target')}"


def check_logprobs(values: NDArray[np.float64], key: str) -> None:
    """Refuse what float32 cannot hold. NaN stands for a null, which says that it is not known."""
    if (np.abs(values) > np.finfo(np.float32).max).any():
        raise BadRecord(f"'{key}' is not a finite number at every target.")


def _aligned(key: str, cell: Any, completion: Any, part: TokenizedSequence) -> Floats:
    """Return log-probs [n] for the part's n tokens, from one for each of the completion's ids."""
    ids = as_ids(completion, "completion_ids")
    length = len(ids)
    if cell is None:
        values = np.full(length, np.nan)
    else:
        values = as_numbers(sampled_logprobs(as_list(cell, key), ids), key)
    if len(values) != length:
        raise BadRecord(f"'{key}' has {len(values)} entries for {length} tokens.")
    # The values are indexed from the end, since `data.squash` deletes tokens before the first
    # target.
    positions = np.flatnonzero(part.targets)
    scored = values[positions - len(part.targets)]
    check_logprobs(scored, key)
    logprobs = np.zeros(len(part.targets), np.float32)
    logprobs[positions] = scored
    return logprobs
