"""A benchmark's figures, from the lines of items.jsonl."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from seqtool.metrics.evaluation import NO_GROUP, capped
from seqtool.metrics.intervals import Estimate, perplexity, perplexity_interval
from seqtool.metrics.perplexity import NAMED_ROWS
from seqtool.metrics.proportions import mean_of, share_interval

ACCURACIES = ("acc", "acc_norm", "acc_bytes", "acc_mutual_info")
MOST_MISTAKES = 5  # of a task


class Mistake(NamedTuple):
    """A mistake is a wrong item, as the report shows it."""

    # How far the model's choice is ahead of the gold one, in nats. For a lone target, its
    # surprisal.
    lead: float
    order: int  # minus its index, so that of equal mistakes the first is kept
    place: str
    prompt: str
    choices: Sequence[str]
    target: str | None
    gold: int
    logprobs: list[float]


class _Figures:
    """Figures holds sums over the good items of a task or a group."""

    def __init__(self) -> None:
        self._items = 0
        self._chance = 0.0
        self._right: Counter[str] = Counter()
        self._bits = Estimate()
        self._lone_targets = Estimate()  # the losses of the items that have no choices

    def add(self, line: Mapping[str, Any]) -> None:
        self._items += 1
        for name in ACCURACIES:
            if name in line:
                self._right[name] += int(line[name])
        self._bits.add(line["gold_bits_per_byte"], 1)
        self._chance += 1 / len(line["logprobs"])
        if len(line["logprobs"]) == 1:
            self._lone_targets.add(-line["logprobs"][0], 1)

    def result(self) -> dict[str, Any]:
        items = self._items
        loss = self._lone_targets.value()
        result: dict[str, Any] = {"items": items, "right": dict(self._right)}
        # An item without choices cannot be guessed, so a task that has one has no chance level.
        result["chance"] = self._chance / items if loss is None else None
        for name, right in self._right.items():
            result[name] = right / items
            result[f"{name}_ci"] = share_interval(right, items)
        result["gold_bits_per_byte"] = self._bits.value()
        result["gold_bits_per_byte_ci"] = self._bits.interval(0.0)
        if loss is not None:
            result["perplexity"] = perplexity(loss)
            result["perplexity_ci"] = perplexity_interval(self._lone_targets.interval(0.0))
        return result


class TaskTotals:
    """TaskTotals holds a task's figures, its groups', its flags and its worst mistakes."""

    def __init__(self, group_by: str | None) -> None:
        self._group_by = group_by
        self._all = _Figures()
        self._groups: dict[str, _Figures] = defaultdict(_Figures)
        self._flags: dict[str, dict[str, Any]] = defaultdict(lambda: {"count": 0, "rows": []})
        self._records = 0
        self._mistakes: list[Mistake] = []

    def add(self, line: Mapping[str, Any]) -> None:
        self._records += 1
        flags = ["bad-record"] if "error" in line else line.get("flags", ())
        for flag in flags:
            flagged = self._flags[flag]
            flagged["count"] += 1
            if flagged["count"] <= NAMED_ROWS:
                flagged["rows"].append(line["index"])
        if "error" not in line:
            self._all.add(line)
        if "group" in line:
            self._groups[capped(line["group"], self._groups)].add(line)

    def note_mistake(self, mistake: Mistake) -> None:
        """Keep the MOST_MISTAKES with the largest lead."""
        if len(self._mistakes) < MOST_MISTAKES:
            heapq.heappush(self._mistakes, mistake)
        else:
            heapq.heappushpop(self._mistakes, mistake)

    def mistakes(self) -> list[Mistake]:
        return sorted(self._mistakes, reverse=True)

    def result(self) -> dict[str, Any]:
        # A task whose items all lack the column has no breakdown.
        groups = {} if list(self._groups) == [NO_GROUP] else self._groups
        return self._all.result() | {
            "records": self._records,
            "flags": dict(sorted(self._flags.items())),
            "group_by": self._group_by,
            "groups": {name: groups[name].result() for name in sorted(groups)},
        }


def task_results(totals: Mapping[str, TaskTotals]) -> dict[str, Any]:
    """Return the keys "tasks" and "mean" of results.json."""
    tasks = {name: task.result() for name, task in totals.items()}
    results = list(tasks.values())
    mean: dict[str, Any] = {"items": sum(result["items"] for result in results)}
    chances = [result["chance"] for result in results]
    mean["chance"] = None if None in chances else fmean(chances)
    for key in (*ACCURACIES, "gold_bits_per_byte"):
        mean |= mean_of(results, key)
    return {"tasks": tasks, "mean": mean}
