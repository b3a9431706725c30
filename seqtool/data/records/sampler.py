"""Read the sampler's log-probs that stand beside the ids of a prompt and its completions."""

from __future__ import annotations

from typing import Any

import numpy as np

from seqtool.data.cells import as_ids, as_list, as_numbers, has_entries
from seqtool.data.columns import SAMPLER_KEYS
from seqtool.data.records import TokenRecord
from seqtool.errors import BadRecord
from seqtool.types import Continuation, Floats, TokenizedSequence


def read_sampler(
    record: TokenRecord, completions: list[Any], cells: dict[str, Any], needed: bool
) -> None:
    """Add the sampler's log-probs to the record. Bad ones are an error if `needed`, else a flag."""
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
        if needed:
            raise
        record.flags["unread-column"] = f"{error} It is not read"
        return
    for owner, logprobs in zip(owners, found, strict=True):
        owner.sampler_logprobs = logprobs


def _lined_up(key: str, given: Any, completion: Any, part: TokenizedSequence) -> Floats:
    """[n] from a value for each of the completion's ids."""
    values, length = as_numbers(given, key), len(as_ids(completion, "completion_ids"))
    if len(values) != length:
        raise BadRecord(f"'{key}' has {len(values)} entries for {length} tokens.")
    # Counted from the end, since `data.squash` deletes tokens before the first target.
    at = np.flatnonzero(part.targets)
    scored = values[at - len(part.targets)]
    if not (np.abs(scored) <= np.finfo(np.float32).max).all():
        raise BadRecord(f"'{key}' is not a finite number at every target.")
    logprobs = np.zeros(len(part.targets), np.float32)
    logprobs[at] = scored
    return logprobs
