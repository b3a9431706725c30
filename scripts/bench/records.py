"""What every scoring tool is given: token ids, so that all of them score the same tokens."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

Ids = list[int]
Request = tuple[Ids, Ids]  # a context, and the targets that follow it


class Record(TypedDict):
    """One of seqtool's own record shapes."""

    prompt_ids: Ids
    completion_ids: list[Ids]


def requests_of(records: Iterable[Record]) -> list[Request]:
    return [(record["prompt_ids"], ids) for record in records for ids in record["completion_ids"]]


def length(request: Request) -> int:
    return len(request[0]) + len(request[1])


def sorted_batches(requests: Sequence[Request], size: int) -> list[list[int]]:
    """Indices, longest request first, so that a batch holds little padding."""
    order = sorted(range(len(requests)), key=lambda index: -length(requests[index]))
    return [order[start : start + size] for start in range(0, len(order), size)]


def logprobs_of(lines: Iterable[dict[str, Any]]) -> list[float]:
    """A summed log-prob for each request, from lines of scores.jsonl."""
    return [score["logprob"] for line in lines for score in line.get("completions", [line])]
