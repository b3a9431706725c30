"""Read the sampler's log-probs that stand beside the ids of a prompt and its completions."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqtool.data.cells import as_ids, as_list, as_numbers, has_entries
from seqtool.data.columns import SAMPLER_KEYS
from seqtool.data.records import TokenRecord
from seqtool.errors import BadRecord, counted
from seqtool.types import Continuation, Floats, TokenizedSequence


def read_sampler(
    record: TokenRecord, completions: list[Any], cells: dict[str, Any], needed: bool
) -> None:
    """Add the sampler's log-probs to the record. Bad ones matter only if they are `needed`."""
    key = next((key for key in SAMPLER_KEYS if key in cells), None)
    if key is None or not has_entries(cells, key):
        return
    owners = [side.rest if isinstance(side, Continuation) else side for side in record.sides]
    try:
        lists = as_list(cells[key], key) if record.shape in ("group", "pair") else [cells[key]]
        if len(lists) != len(owners):
            raise BadRecord(f"'{key}' needs a list for each of {len(owners)} completions.")
        found = [_lined_up(key, *each) for each in zip(lists, completions, owners, strict=True)]
    except BadRecord as error:
        # A column named just `logprobs` may hold something else, so the user can pass it over.
        if needed and key != "logprobs":
            raise
        rule = "unread-column" if needed else "extra-column"
        record.flags[rule] = f"{error} It is not read"
        return
    for owner, logprobs in zip(owners, found, strict=True):
        owner.sampler_logprobs = logprobs
    flag_missing_logprobs(owners, record.flags)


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


def _lined_up(key: str, given: Any, completion: Any, part: TokenizedSequence) -> Floats:
    """[n] from a value for each of the completion's ids."""
    length = len(as_ids(completion, "completion_ids"))
    values = np.full(length, np.nan) if given is None else as_numbers(given, key)
    if len(values) != length:
        raise BadRecord(f"'{key}' has {len(values)} entries for {length} tokens.")
    # Counted from the end, since `data.squash` deletes tokens before the first target.
    at = np.flatnonzero(part.targets)
    scored = values[at - len(part.targets)]
    check_logprobs(scored, key)
    logprobs = np.zeros(len(part.targets), np.float32)
    logprobs[at] = scored
    return logprobs
