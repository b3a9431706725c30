"""Finished runs on disk, and whether two of them measured the same thing."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from seqtool.compare.item_runs import ItemRun, ScoreRun, TaskRun
from seqtool.compare.stored import StoredRun
from seqtool.compare.train_runs import TrainRun
from seqtool.config.fields import changed_keys
from seqtool.errors import Damaged, DataError
from seqtool.metrics.evaluation import capped
from seqtool.runs.outputs import is_set_aside
from seqtool.runtime.files import damaged_files, read_json

DocumentLine = dict[str, Any]  # of documents.jsonl
_RECORDS = ("results.json", "run.json")
_TRAINING = ("train.json",)
_TOTALS = ("records", "tokens", "nll", "sequences", "documents")
_CUT_KEYS: tuple[str, ...] = ("data.max_length", "data.truncate")


class EvalResult(StoredRun):
    """A finished eval-ppl run, as its folder holds it."""

    command = "eval-ppl"

    def __init__(self, folder: Path) -> None:
        results = read_json(folder / "results.json")
        try:
            super().__init__(folder, results)
            provenance = results["provenance"]
            self.totals: dict[str, Any] = results["datasets"]
            self.sources = {name: provenance["data"][name] for name in self.totals}
            self._temperature = results["config"]["score"]["temperature"]
            for name, source in self.sources.items():
                _check_entries(self.totals[name], source)
            self._checksums = dict(provenance.get("checksums", {}))
            given = provenance.get("settings", {}).items()
            self.names_ids = any(key.startswith("data.columns.id") and v for key, v in given)
        except (AttributeError, KeyError, TypeError) as error:
            raise DataError(f"{folder / 'results.json'} is not a result of eval-ppl.") from error

    def chat_template(self, name: str) -> object:
        return self.sources[name]["settings"].get("chat_template")

    def settings(self, name: str) -> dict[str, Any]:
        """What a user can set, outside the protocol, that changes a score."""
        given = self.sources[name]["settings"].items()
        return {key: value for key, value in given if key.startswith(("data.", "chat_"))} | {
            "score.temperature": self._temperature
        }

    def lines(self, name: str) -> Iterator[DocumentLine]:
        """One data set's lines of documents.jsonl, checked against results.json."""
        path, names = self.folder / "documents.jsonl", list(self.totals)
        start = sum(self.totals[earlier]["records"] for earlier in names[: names.index(name)])
        totals, sums = self.totals[name], _Sums()
        try:
            with open(path, "rb") as file:
                for text in islice(file, start, start + totals["records"]):
                    line = json.loads(text)
                    if not _is_valid_line(line) or line["dataset"] != name:
                        raise ValueError(f"it is not a line for {name}")
                    sums.add(line)
                    yield line
        except OSError as error:
            raise DataError(f"{path} cannot be read: {error.strerror}.") from error
        except ValueError as error:
            raise DataError(
                f"{path}, line {start + sums.records + 1} is damaged: {error}"
            ) from error
        if not sums.equal(totals):
            raise DataError(f"{path} does not add up to results.json. Run eval-ppl again.")
        if name == names[-1] and damaged_files(self.folder, self._checksums):
            raise Damaged(f"{path} does not match its checksum. Run eval-ppl again.")


class _Sums:
    """What a data set's lines come to. Damage that leaves them valid JSON shows here."""

    def __init__(self) -> None:
        self.records = self._tokens = self._bytes = 0
        self._nll = 0.0
        self._groups: Counter[str] = Counter()  # tokens

    def add(self, line: DocumentLine) -> None:
        self.records += 1
        if tokens := line.get("tokens"):
            self._tokens += tokens
            self._bytes += line["bytes"] or 0
            self._nll += line["nll"]
            if "group" in line:
                self._groups[capped(line["group"], self._groups)] += tokens

    def equal(self, totals: Mapping[str, Any]) -> bool:
        groups = {group: own["tokens"] for group, own in totals["groups"].items()}
        return (
            (self.records, self._tokens) == (totals["records"], totals["tokens"])
            and _close(self._nll, totals["nll"])
            and totals["bytes"] in (None, self._bytes)
            and groups in ({}, self._groups)
        )


Finished = EvalResult | ItemRun


def find_runs(
    folder: Path, prefer_training: bool = False
) -> tuple[list[Finished | TrainRun], list[Path]]:
    """The run in `folder`, or those below it in job order; and a sweep's unfinished jobs.

    A training run may hold evaluations of its models. Those are taken, unless `prefer_training`.
    """
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder. Give the output.dir of a finished run.")
    choices = (_TRAINING, _RECORDS) if prefer_training else (_RECORDS, _TRAINING)
    found = _records(folder, choices[0]) or _records(folder, choices[1])
    if not found:
        raise DataError(
            f"{folder} holds no results.json, run.json or train.json, so no finished run of "
            "eval-ppl, eval-tasks, score-logprobs or train."
        )
    opened = {record.parent: _opened(record) for record in sorted(found, key=_job_order)}
    runs = [run for run in opened.values() if run]
    if not runs:
        raise DataError(f"The training in {folder} has not finished. Run it again to resume it.")
    jobs = [job for job in folder.iterdir() if job.is_dir() and job.name.isdigit()]
    unfinished = [job for job in jobs if not any(run.is_relative_to(job) for run in opened)]
    unfinished += [job for job, run in opened.items() if not run]
    return runs, [] if folder in opened else sorted(unfinished, key=_job_order)


def holds_only_training(folder: Path) -> bool:
    return not _records(folder, _RECORDS) and bool(_records(folder, _TRAINING))


def _records(folder: Path, names: tuple[str, ...]) -> list[Path]:
    """The result file in `folder`, or else all files below it that have the first name found."""
    for name in names:
        if _is_record(folder / name):
            return [folder / name]
    for name in names:
        records = []
        for path in folder.rglob(name):
            # An earlier result that a rerun moved aside is opened only when it is named.
            is_superseded = any(map(is_set_aside, path.relative_to(folder).parents))
            if _is_record(path) and not is_superseded:
                records.append(path)
        if records:
            return records
    return []


def _is_record(path: Path) -> bool:
    """Whether a result file exists. A train.json with no metrics.jsonl beside it is just data."""
    return path.exists() and (
        path.name not in _TRAINING or path.with_name("metrics.jsonl").exists()
    )


def _opened(record: Path) -> Finished | TrainRun | None:
    """None for a training run that has not finished."""
    content = read_json(record)
    if record.name in _TRAINING:
        return TrainRun(record, content) if "result" in content else None
    if record.name == "run.json":
        return ScoreRun(record, content)
    return TaskRun(record, content) if "tasks" in content else EvalResult(record.parent)


def matching_names(first: Finished, other: Finished) -> list[tuple[str, str]]:
    """Each data set's name in both runs."""
    ours, theirs = list(first.sources), list(other.sources)
    if len(ours) == len(theirs) == 1:  # a file may have been renamed: its content decides
        return [(ours[0], theirs[0])]
    if set(ours) != set(theirs):
        raise refusal(first, other, "they have other data sets", [f"{ours} and {theirs}"])
    return [(name, name) for name in ours]


def matching_sets(first: EvalResult, other: EvalResult) -> list[tuple[str, str]]:
    """As `matching_names`. DataError for other data or another protocol."""
    pairs = matching_names(first, other)
    for names in pairs:
        _check_set(first, other, *names)
    return pairs


def other_data(
    first: Finished, other: Finished, name: str, other_name: str, details: list[str]
) -> DataError:
    sources = first.sources[name], other.sources[other_name]
    data = [f"{own['path']} (fingerprint {own['fingerprint']})" for own in sources]
    return refusal(first, other, "they ran on other data", [" and ".join(data), *details])


def other_settings(first: EvalResult, other: EvalResult, name: str, other_name: str) -> list[str]:
    """The settings that differ, but for those that cannot have touched a record."""
    ours, theirs = first.settings(name), other.settings(other_name)
    idle = () if _was_cut(first.totals[name], other.totals[other_name]) else _CUT_KEYS
    if None in (ours.get("chat_template"), theirs.get("chat_template")):  # so there were no chats
        idle += ("chat_template",)
    # Either run may be the older one, which lacks the newer settings.
    changed = set(changed_keys(ours, theirs)) & set(changed_keys(theirs, ours))
    keys = [key for key in ours | theirs if key in changed and key not in idle]
    return [f"{key}: {ours.get(key)} and {theirs.get(key)}" for key in keys]


def refusal(
    first: Finished, other: Finished | TrainRun, problem: str, details: list[str]
) -> DataError:
    opening = f"{first.folder} and {other.folder} cannot be compared: {problem}."
    return DataError("\n  ".join([opening, *details]))


def _check_set(first: EvalResult, other: EvalResult, name: str, other_name: str) -> None:
    a, b = first.sources[name], other.sources[other_name]
    totals = (first.totals[name], other.totals[other_name])
    settings = other_settings(first, other, name, other_name)
    if not first.fingerprints(name) & other.fingerprints(other_name):
        settings += [
            f"An older seqtool made {run.folder}, and hashed its data.columns.id with the data. "
            "If the data is the same, run the other with that data.columns.id."
            for run, source in ((first, a), (other, b))
            if run.names_ids and "fingerprint_without_id" not in source
        ]
        raise other_data(first, other, name, other_name, settings)

    ours, theirs = a["protocol"], b["protocol"]
    shared = [key for key in ours if key in theirs and key not in ("name", "fingerprint")]
    keys = [key for key in shared if ours[key] != theirs[key]]
    details = [f"protocol.{key}: {ours[key]} and {theirs[key]}" for key in keys]
    if keys and ours["fingerprint"] != theirs["fingerprint"]:
        raise refusal(first, other, "they used different protocols", details)
    # A window left to each model's context does no harm if every document fitted both.
    if "window" in keys and any(own["sequences"] > own["documents"] for own in totals):
        details.append("Give both runs the same protocol.window.")
        raise refusal(first, other, "their documents were cut into different windows", details)

    binding = ["data.append_eos", *(_CUT_KEYS if _was_cut(*totals) else ())]
    if any(a["settings"].get(key) != b["settings"].get(key) for key in binding):
        raise refusal(
            first, other, f"the records of {name} were truncated or ended differently", settings
        )


def _was_cut(*totals: Mapping[str, Any]) -> bool:
    return any("truncated" in own["flags"] for own in totals)


def _check_entries(totals: dict[str, Any], source: dict[str, Any]) -> None:
    """KeyError or TypeError, unless results.json has all that compare takes of a data set."""
    texts = [source["fingerprint"], source["protocol"]["fingerprint"], source["protocol"]["layout"]]
    if not (
        all(_is_amount(totals[key]) for key in _TOTALS)
        and all(isinstance(each, dict) for each in (totals["flags"], source["settings"]))
        and all(isinstance(text, str) for text in texts)
        and type(totals["records"]) is int
        and all(_is_amount(group["tokens"]) for group in totals["groups"].values())
        and "bytes" in totals
        and "path" in source
    ):
        raise TypeError


def _is_valid_line(line: Any) -> bool:
    if not isinstance(line, dict) or not {"dataset", "index"} <= line.keys():
        return False
    if "error" in line or line.get("tokens") == 0:
        return not line.get("tokens")
    try:
        nll, tokens = line["nll"], line["tokens"]
        losses, sizes = zip(*line.get("windows", [(nll, tokens)]), strict=True)
        return (
            all(map(_is_amount, (nll, tokens, line["bytes"] or 0, *losses, *sizes)))
            and all(isinstance(text, str) for text in (line["targets_hash"], line.get("group", "")))
            and sum(sizes) == tokens
            and _close(sum(losses), nll)
        )
    except (KeyError, TypeError):
        return False


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and -1 < value < 1e100  # a loss may round to below 0


def _close(ours: float, theirs: float) -> bool:
    """Whether two sums of the same numbers differ only as their order would make them."""
    return math.isclose(ours, theirs, rel_tol=1e-9, abs_tol=1e-9)


def _job_order(folder: Path) -> list[str]:
    """Job 2 comes before job 10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in folder.parts]
