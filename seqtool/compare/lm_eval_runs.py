"""Read the runs that lm-eval wrote with `--log_samples`, through any of its back ends.

Each of lm-eval's commands writes `results_<date>.json`, and beside it `samples_<task>_<date>.jsonl`
with a line for each document and filter. Both are read as JSON alone: the code and the templates
that they quote are never run, and lm-eval need not be installed.
"""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from seqtool.compare.runs import job_order
from seqtool.errors import Damaged, DataError, counted
from seqtool.figures import Better
from seqtool.messages import say, warn
from seqtool.runs.record_lines import read_lines

# `--output_path name.json` puts that name in place of "results".
_RESULTS_NAME = re.compile(r"(?P<stem>.+)_(?P<date>\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d(\.\d+)?)\.json")
_NO_FILTER = "none"
# One of these may equal the mean by chance, as a median of zeros does.
_OTHER_AGGREGATIONS = ("median", "bypass")
# `model_args` may hold a key to an API, so only these are ever shown.
_SHOWN_ARGUMENTS = ("adapter", "revision", "quantize", "quantization", "dtype")


class Metric(NamedTuple):
    """A metric of a task or a group under one filter, as the results file has it."""

    value: float | None  # This is None if it is no finite number.
    better: Better
    aggregation: str = ""  # a name, a function's source, or nothing


class Document(NamedTuple):
    """The hashes of a document, and of the prompt and target that were made of it."""

    content: str
    prompt: str
    target: str


@dataclass(frozen=True)
class Samples:
    """What a task's samples file holds. Each mapping is by lm-eval's `doc_id`."""

    documents: dict[int, Document]
    means: dict[str, dict[int, float]]  # the values of each metric that is their mean


@dataclass(frozen=True, eq=False)
class Task:
    """One task of one lm-eval command. A metric's key ends in its filter, if it has one."""

    name: str
    results_path: Path
    samples_path: Path
    metrics: dict[str, Metric]
    filters: list[str]
    settings: dict[str, Any]  # those that can change its scores
    limit: float | None
    scored: int  # how many of its documents were evaluated
    available: int

    @property
    def shots(self) -> int:
        return int(self.settings["shots"])

    @cached_property
    def samples(self) -> Samples:
        """Its samples, read on first use and checked against the results."""
        return _read_samples(self)


@dataclass(frozen=True, eq=False)
class Group:
    """A group of tasks, with the means that lm-eval took over them."""

    name: str
    members: list[str]  # the names of the tasks and groups directly in it
    tasks: list[Task]  # at any depth
    metrics: dict[str, Metric]


@dataclass(eq=False)
class LmEvalRun:
    """A run is one model's tasks in one folder. Several commands may have written them."""

    model_name: str
    back_end: str
    identity: object  # It is equal for the commands that ran one model.
    paths: list[Path]  # of its results files
    tasks: dict[str, Task]
    groups: dict[str, Group]
    rivals: list[LmEvalRun] = field(default_factory=list, repr=False)  # all runs in its folder

    @property
    def folder(self) -> Path:
        """The path that names it: its folder, or its results file if others share the folder."""
        if len(self.rivals) == 1:
            return self.paths[-1].parent
        return self.paths[-1]

    @property
    def title(self) -> str:
        return f"{self.model_name}, by lm-eval's {self.back_end}"

    def outline(self) -> list[tuple[Task | Group, bool]]:
        """List each group before its members, and say of each entry whether it is a member."""
        entries: dict[str, Task | Group] = {**self.groups, **self.tasks}
        nested = set()
        for group in self.groups.values():
            nested.update(group.members)
        roots = [name for name in entries if name not in nested]
        names = _with_members(roots, {name: group.members for name, group in self.groups.items()})
        return [(entries[name], name in nested) for name in names]

    def can_take(self, later: LmEvalRun) -> bool:
        """Say whether a later command only added tasks to this run, or repeated some alike."""
        if later.identity != self.identity:
            return False
        for name in later.tasks.keys() & self.tasks.keys():
            if later.tasks[name].settings != self.tasks[name].settings:
                return False
        return True

    def likeness(self, other: LmEvalRun) -> tuple[int, int]:
        """Count the tasks that both runs have, and then the settings that tasks of both have."""
        settings: list[set[str]] = [set(), set()]
        for found, run in zip(settings, (self, other), strict=True):
            for task in run.tasks.values():
                found.update(map(repr, task.settings.items()))
        return len(self.tasks.keys() & other.tasks.keys()), len(settings[0] & settings[1])

    def take(self, later: LmEvalRun) -> None:
        repeated = later.tasks.keys() & self.tasks.keys()
        for path in sorted({self.tasks[name].results_path for name in repeated}):
            say(
                f"{later.paths[0]} repeats tasks of {path.name}, and the later results are taken. "
                "For the earlier ones, name their file."
            )
        self.paths += later.paths
        self.tasks |= later.tasks
        for name, group in list(self.groups.items()):
            # Its means are of results that have been replaced.
            if any(task.name in repeated for task in group.tasks):
                del self.groups[name]
        self.groups |= later.groups


def results_files(path: Path) -> list[Path]:
    """Return the files at or below `path` that are named as lm-eval names its results."""
    if not path.is_dir():
        return [path] if path.is_file() and _RESULTS_NAME.fullmatch(path.name) else []
    files = []
    for file in path.rglob("*.json"):
        # macOS leaves a hidden file of its own beside each one that it copies.
        if _RESULTS_NAME.fullmatch(file.name) and not file.name.startswith("._"):
            files.append(file)
    return sorted(files, key=lambda file: (job_order(file.parent), _name_parts(file)["date"]))


def _name_parts(path: Path) -> re.Match[str]:
    parts = _RESULTS_NAME.fullmatch(path.name)
    assert parts is not None
    return parts


def read_lm_eval_runs(path: Path) -> list[LmEvalRun]:
    """Return the runs in a results file or below a folder, by folder and then by date."""
    by_folder: dict[Path, list[LmEvalRun]] = defaultdict(list)
    without_samples = []
    for file in results_files(path):
        content = _read_results(file)
        if content is None:
            continue
        if content.get("task_hashes") == {}:
            without_samples.append(file)
            continue
        run = _run_of(file, content)
        runs = by_folder[file.parent]
        takers = [earlier for earlier in runs if earlier.can_take(run)]
        if takers:
            # Otherwise one task's shots could end up in one run, and the next task's in the other.
            max(takers, key=run.likeness).take(run)
        else:
            runs.append(run)
            if file != path:
                run.rivals = runs

    if without_samples and not by_folder:
        raise DataError(
            f"{without_samples[-1]} was written without --log_samples, so it has no score for each "
            "document. Run lm-eval again with that flag."
        )
    for file in without_samples:
        warn(f"Warning: {file} was written without --log_samples, and is left out.")
    return [run for runs in by_folder.values() for run in runs]


# The results file


def _read_results(path: Path) -> dict[str, Any] | None:
    """Return the file's content, or None if it is another program's and only its name is alike."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        content = error
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error
    if isinstance(content, dict) and "results" in content and "configs" in content:
        return content
    parts = _name_parts(path)
    if parts["stem"] != "results" and not any(path.parent.glob(f"samples_*_{parts['date']}.jsonl")):
        return None
    if isinstance(content, ValueError):
        raise Damaged(f"{path} is damaged: {content}")
    raise DataError(f"{path} is not a results file of lm-eval: it lacks 'results' or 'configs'.")


def _run_of(path: Path, content: Mapping[str, Any]) -> LmEvalRun:
    try:
        tasks = {}
        for name in content["configs"]:
            tasks[name] = _task_of(path, content, name)
        if not tasks:
            raise ValueError("it has no task")
        back_end = str(content["config"]["model"])
        arguments = _model_arguments(content["config"].get("model_args"))
        name = _model_name(str(content.get("model_name") or back_end), arguments)
        identity = (_name_parts(path)["stem"], back_end, name, arguments)
        return LmEvalRun(name, back_end, identity, [path], tasks, _groups_of(content, tasks))
    except KeyError as error:
        raise DataError(f"{path} is not as lm-eval writes it: it lacks {error}.") from error
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise DataError(f"{path} is not as lm-eval writes it: {error}.") from error


def _model_arguments(stored: Any) -> dict[str, str]:
    """Read `model_args`, which is a mapping or text such as "pretrained=gpt2,dtype=float32"."""
    if isinstance(stored, dict):
        return {key: str(value) for key, value in stored.items()}
    arguments = {}
    for setting in (stored or "").split(","):
        key, _, value = setting.partition("=")
        arguments[key.strip()] = value
    return arguments


def _model_name(name: str, arguments: Mapping[str, str]) -> str:
    shown = [f"{key}={arguments[key]}" for key in _SHOWN_ARGUMENTS if key in arguments]
    return f"{name} ({', '.join(shown)})" if shown else name


def _task_of(path: Path, content: Mapping[str, Any], name: str) -> Task:
    config = content["configs"][name]
    aggregations = {}
    for entry in config.get("metric_list") or []:
        aggregations[str(entry["metric"])] = str(entry.get("aggregation", ""))
    shots = int(content["n-shot"][name] or 0)
    has_template = bool(content.get("chat_template_sha"))
    settings = {
        "shots": shots,
        "the shots' seed": content["config"].get("fewshot_seed") if shots else None,
        "shots as turns": bool(shots and has_template and content.get("fewshot_as_multiturn")),
        "chat template": content.get("chat_template_sha"),
        "system instruction": content.get("system_instruction_sha"),
        "generation_kwargs": config.get("generation_kwargs"),
        "task version": content.get("versions", {}).get(name),
    }
    limit = content["config"].get("limit")
    counts = content["n-samples"][name]
    filters = [key.partition(",")[2] for key in content["results"][name] if "," in key]
    if not filters:
        raise ValueError(f"the task {name} has no metric")
    return Task(
        name,
        results_path=path,
        samples_path=path.with_name(f"samples_{name}_{_name_parts(path)['date']}.jsonl"),
        metrics=_metrics_of(content, name, aggregations),
        filters=list(dict.fromkeys(filters)),
        settings=settings,
        limit=None if limit is None else float(limit),
        scored=int(counts["effective"]),
        available=int(counts["original"]),
    )


def _metrics_of(
    content: Mapping[str, Any], name: str, aggregations: Mapping[str, str]
) -> dict[str, Metric]:
    directions = content.get("higher_is_better", {}).get(name) or {}
    metrics = {}
    for stored_key, value in content["results"][name].items():
        metric, comma, filter_name = stored_key.partition(",")
        if not comma or metric.endswith("_stderr"):
            continue
        better: Better = "neither"
        if directions.get(metric) is not None:
            better = "higher" if directions[metric] else "lower"
        aggregation = aggregations.get(metric, "")
        metrics[_key(metric, filter_name)] = Metric(_number(value), better, aggregation)
    return metrics


def _key(metric: str, filter_name: str) -> str:
    return metric if filter_name == _NO_FILTER else f"{metric},{filter_name}"


def _number(value: Any) -> float | None:
    if isinstance(value, str):  # Earlier releases wrote NumPy's booleans and fp32 values as text.
        with suppress(ValueError):
            value = float({"True": 1, "False": 0}.get(value, value))
    if not isinstance(value, int | float) or not abs(value) < 1e150:  # Its square must be finite.
        return None
    return float(value)


def _groups_of(content: Mapping[str, Any], tasks: Mapping[str, Task]) -> dict[str, Group]:
    members = {}
    for name, listed in content.get("group_subtasks", {}).items():
        if name not in tasks:  # Some releases list a lone task as an empty group.
            members[name] = list(listed)
    groups = {}
    for name, listed in members.items():
        below = _with_members(listed, members)
        unknown = [member for member in below if member not in tasks and member not in members]
        if unknown or name in below:
            raise ValueError(f"the group {name} holds {(unknown or ['itself'])[0]}, and no task")
        metrics = _metrics_of(content, name, {}) if name in content["results"] else {}
        leaves = [tasks[member] for member in below if member in tasks]
        for key, metric in metrics.items():
            # lm-eval stores no direction for a group of groups, such as MMLU.
            directions = {task.metrics[key].better for task in leaves if key in task.metrics}
            better = directions.pop() if len(directions) == 1 else "neither"
            metrics[key] = metric._replace(better=better)
        groups[name] = Group(name, listed, leaves, metrics)
    return groups


def _with_members(names: Sequence[str], members: Mapping[str, Sequence[str]]) -> list[str]:
    """Return `names`, each followed by its members at any depth. No name comes twice."""
    listed: dict[str, None] = {}
    waiting = list(reversed(names))
    while waiting:
        name = waiting.pop()
        if name not in listed:
            listed[name] = None
            waiting += reversed(members.get(name, ()))
    return list(listed)


# The samples file


def _read_samples(task: Task) -> Samples:
    path = task.samples_path
    documents: dict[int, Document] = {}
    seen: dict[str, set[int]] = {name: set() for name in task.filters}
    values: dict[str, dict[int, float]] = {key: {} for key in task.metrics}
    for number, line in read_lines(path, blanks=True):
        place = f"{path}, line {number}"
        index, filter_name, document = _sample_of(line, task.filters, place)
        if index in seen[filter_name] or documents.setdefault(index, document) != document:
            raise Damaged(f"{place} is damaged: an earlier line has doc_id {index} too.")
        seen[filter_name].add(index)
        for metric, stored in line.items():
            key = _key(metric, filter_name)
            if key not in values or task.metrics[key].value is None:
                continue
            value = _number(stored)
            if value is not None:
                values[key][index] = value
            elif task.metrics[key].aggregation == "mean" and not isinstance(stored, float):
                raise Damaged(f"{place} is damaged: its {metric} is not a number.")

    expected = max(task.scored, len(documents), 1)
    found = min((len(indices) for indices in seen.values()), default=0)
    if found < expected:
        raise Damaged(
            f"{path} is cut short: it has all the lines of {counted(found, 'document')}, and "
            f"lm-eval evaluated {expected:,}."
        )
    means = {key: values[key] for key in values if _is_their_mean(task, key, values[key].values())}
    return Samples(documents, means)


def _sample_of(line: Any, filters: Sequence[str], place: str) -> tuple[int, str, Document]:
    """Return a line's `doc_id`, its filter and its document."""
    if not isinstance(line, dict):
        raise Damaged(f"{place} is damaged: it is not a JSON object.")
    if len(filters) == 1:  # Earlier releases did not name the filter.
        line.setdefault("filter", filters[0])
    kinds = {"doc_id": int, "doc_hash": str, "prompt_hash": str, "target_hash": str, "filter": str}
    for key, kind in kinds.items():
        if type(line.get(key)) is not kind:
            raise Damaged(
                f"{place} has no valid '{key}'. It is damaged, or its lm-eval was too old."
            )
    if line["filter"] not in filters:
        raise Damaged(f"{place} is damaged: the results have no filter '{line['filter']}'.")
    document = Document(line["doc_hash"], line["prompt_hash"], line["target_hash"])
    return line["doc_id"], line["filter"], document


def _is_their_mean(task: Task, key: str, values: Collection[float]) -> bool:
    """Say whether a metric is the mean of its documents' values. It must be, if it says so."""
    metric = task.metrics[key]
    if metric.value is None or metric.aggregation in _OTHER_AGGREGATIONS:
        return False
    if values and _is_mean_of(metric.value, values):
        return True
    if metric.aggregation == "mean":
        raise Damaged(
            f"{task.samples_path} does not add up to {task.results_path.name}: the mean of its "
            f"{key} is not {metric.value:.6g}."
        )
    return False


def _is_mean_of(stored: float, values: Collection[float]) -> bool:
    """Allow for lm-eval's rounding, as it sums a metric's fp32 values in fp32."""
    rounding = 1e-12 if set(values) <= {0, 1} else 1e-4 * max(map(abs, values))
    return math.isclose(math.fsum(values) / len(values), stored, rel_tol=1e-7, abs_tol=rounding)
