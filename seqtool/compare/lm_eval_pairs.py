"""The intervals of one lm-eval run's figures, and the paired difference of two runs.

Only a mean over documents can be paired. A task's is checked against its samples, and a group's
against its tasks: lm-eval weighs those by their sizes or alike, and does not store which.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from seqtool.compare.lm_eval_runs import Group, LmEvalRun, Task
from seqtool.compare.runs import refusal
from seqtool.errors import counted
from seqtool.figures import Figure
from seqtool.metrics.intervals import Estimate
from seqtool.metrics.proportions import mean_of, paired_interval, share_interval

Entry = Task | Group
Result = dict[str, Any]


@dataclass(frozen=True)
class LmEvalFamily:
    """A family is lm-eval's runs that share a task with the first of them."""

    runs: list[LmEvalRun]
    comparisons: dict[LmEvalRun, Result]  # of each run after the first, as `--json` has them


def split_by_tasks(runs: Sequence[LmEvalRun]) -> list[list[LmEvalRun]]:
    families: list[list[LmEvalRun]] = []
    for run in runs:
        for family in families:
            if run.tasks.keys() & family[0].tasks.keys():
                family.append(run)
                break
        else:
            families.append([run])
    return families


def compare_lm_eval_family(runs: list[LmEvalRun]) -> LmEvalFamily:
    return LmEvalFamily(runs, {run: _compare(runs[0], run) for run in runs[1:]})


def tasks_in(entry: Entry) -> list[Task]:
    return entry.tasks if isinstance(entry, Group) else [entry]


def figure_for(key: str, *entries: Entry) -> Figure:
    """Return how a metric of these entries reads: in percent, if each document is a hit or not."""
    is_share = True
    for entry in entries:
        for task in _tasks_with(entry, key):
            if key not in task.samples.means or not _are_hits(task.samples.means[key].values()):
                is_share = False
    return Figure(key, ".1%" if is_share else "", entries[0].metrics[key].better)


def _tasks_with(entry: Entry, key: str) -> list[Task]:
    return [task for task in tasks_in(entry) if key in task.metrics]


def _are_hits(values: Iterable[float]) -> bool:
    return set(values) <= {0, 1}


def _poolings(entry: Entry, key: str) -> list[bool]:
    """Return the ways that give the stored figure: True pools the documents, False the tasks."""
    tasks = _tasks_with(entry, key)
    stored = entry.metrics[key].value
    if stored is None or not tasks or any(key not in task.samples.means for task in tasks):
        return []
    means = [task.metrics[key].value or 0.0 for task in tasks]
    sizes = [len(task.samples.means[key]) for task in tasks]
    candidates = {True: fmean(means, sizes), False: fmean(means)}
    return [way for way, mean in candidates.items() if math.isclose(mean, stored, rel_tol=1e-7)]


def own_figures(entry: Entry) -> Result:
    """Return each of lm-eval's figures for a task or a group, and a mean's interval."""
    result: Result = {}
    for key, metric in entry.metrics.items():
        result[key] = metric.value
        ways = _poolings(entry, key)
        if not ways:
            continue
        parts = [list(task.samples.means[key].values()) for task in _tasks_with(entry, key)]
        if ways[0]:
            parts = [[value for part in parts for value in part]]
        means = [{key: fmean(part), f"{key}_ci": _interval(part)} for part in parts]
        result[f"{key}_ci"] = mean_of(means, key)[f"{key}_ci"]
    return result


def _interval(values: Sequence[float]) -> list[float] | None:
    if _are_hits(values):
        return share_interval(values.count(1), len(values))
    return _mean_interval(values)


def _mean_interval(values: Sequence[float]) -> list[float] | None:
    estimate = Estimate()
    for value in values:
        estimate.add(value, 1)
    return estimate.interval()


# Two runs


def _compare(first: LmEvalRun, other: LmEvalRun) -> Result:
    """Return `other` minus `first` on the tasks and groups that both have."""
    tasks = {}
    differences: dict[str, list[str]] = {}  # the tasks that have each
    other_prompts = 0
    other_targets = 0
    for name, before in first.tasks.items():
        after = other.tasks.get(name)
        if after is None:
            continue
        _check_same_documents(first, other, name)
        tasks[name] = _entry_difference(before, after)
        changed = [key for key in before.settings if before.settings[key] != after.settings[key]]
        for key in changed:
            difference = f"{key}: {before.settings[key]!r} and {after.settings[key]!r}"
            differences.setdefault(difference, []).append(name)
        # Other shots or another template are named already, and explain other prompts.
        explains_prompts = any(key != "generation_kwargs" for key in changed)
        for index, document in before.samples.documents.items():
            counterpart = after.samples.documents[index]
            other_targets += document.target != counterpart.target
            if not explains_prompts:
                other_prompts += document.prompt != counterpart.prompt

    settings = []
    for difference, names in differences.items():
        if len(names) < len(tasks):
            difference += f", for {', '.join(names)}"
        settings.append(difference)
    if other_prompts:
        settings.append(f"the prompts of {counted(other_prompts, 'item')}")
    if other_targets:
        settings.append(f"the targets of {counted(other_targets, 'item')}")

    groups = {}
    for name, group in first.groups.items():
        if name in other.groups and _task_names(group) == _task_names(other.groups[name]):
            groups[name] = _entry_difference(group, other.groups[name])
    names = [*first.groups, *first.tasks, *other.groups, *other.tasks]
    left_out = [name for name in dict.fromkeys(names) if name not in tasks and name not in groups]
    return {
        "baseline": str(first.folder),
        "run": str(other.folder),
        "items": sum(result["items"] for result in tasks.values()),
        "settings_that_differ": settings,
        "tasks": tasks,
        "groups": groups,
        "left_out": left_out,
    }


def _task_names(group: Group) -> set[str]:
    return {task.name for task in group.tasks}


def _check_same_documents(first: LmEvalRun, other: LmEvalRun, name: str) -> None:
    before = first.tasks[name].samples.documents
    after = other.tasks[name].samples.documents
    problem = f"they ran {name} on other documents"
    missing = before.keys() ^ after.keys()
    if missing:
        details = [
            f"They have {len(before):,} and {len(after):,}, and only one has doc_id "
            f"{min(missing)}. Give both the same --limit or --samples."
        ]
        raise refusal(first.folder, other.folder, problem, details)
    changed = [index for index in before if before[index].content != after[index].content]
    if changed:
        details = [
            f"The doc_hash differs in {len(changed):,} of {len(before):,}, first at doc_id "
            f"{min(changed)}. Give both the same data and the same version of the task."
        ]
        raise refusal(first.folder, other.folder, problem, details)


def _entry_difference(before: Entry, after: Entry) -> Result:
    result: Result = {"items": sum(len(task.samples.documents) for task in tasks_in(before))}
    unpaired = {}
    for key in before.metrics | after.metrics:
        reason = _why_unpaired(before, after, key)
        if reason:
            values = [side.metrics.get(key) for side in (before, after)]
            baseline, value = [metric.value if metric else None for metric in values]
            unpaired[key] = {"baseline": baseline, "value": value, "reason": reason}
        else:
            result |= _metric_difference(before, after, key)
    return result | {"unpaired": unpaired}


def _why_unpaired(before: Entry, after: Entry, key: str) -> str | None:
    if key not in before.metrics or key not in after.metrics:
        return "only one run has it"
    if before.metrics[key].value is None or after.metrics[key].value is None:
        return "it is not a finite number"
    ways = [set(_poolings(side, key)) for side in (before, after)]
    if not all(ways):
        return "it is not a mean over documents"
    if not ways[0] & ways[1]:
        return "the runs weigh its tasks differently"
    if _scored_documents(before, key) != _scored_documents(after, key):
        return "the runs have it for other documents"
    return None


def _scored_documents(entry: Entry, key: str) -> dict[str, set[int]]:
    return {task.name: set(task.samples.means[key]) for task in _tasks_with(entry, key)}


def _metric_difference(before: Entry, after: Entry, key: str) -> Result:
    later = {task.name: task.samples.means[key] for task in _tasks_with(after, key)}
    parts = []  # each task's pairs of values
    for task in _tasks_with(before, key):
        values = task.samples.means[key]
        parts.append([(values[index], later[task.name][index]) for index in sorted(values)])
    pooled = [pair for part in parts for pair in part]
    if _poolings(before, key)[0] and _poolings(after, key)[0]:
        parts = [pooled]

    is_share = figure_for(key, before, after).is_share
    changes = [_paired_change(part, f"{key}_difference", is_share) for part in parts]
    result: Result = {
        f"{key}_baseline": fmean(fmean(value for value, _ in part) for part in parts),
        key: fmean(fmean(value for _, value in part) for part in parts),
        **mean_of(changes, f"{key}_difference"),
    }
    if is_share:
        result[f"{key}_gained"] = pooled.count((0, 1))
        result[f"{key}_lost"] = pooled.count((1, 0))
    return result


def _paired_change(pairs: Sequence[tuple[float, float]], key: str, is_share: bool) -> Result:
    changes = [after - before for before, after in pairs]
    ends: list[float] | None
    if is_share:
        counts = Counter(changes)
        ends = paired_interval(counts[1], counts[-1], len(changes))
    else:
        ends = _mean_interval(changes)
    return {key: fmean(changes), f"{key}_ci": ends}
