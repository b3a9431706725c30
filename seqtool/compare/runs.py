"""Find the finished runs in a folder, and say what `compare` needs to know of a scoring run."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqtool.config.fields import Command
from seqtool.errors import DataError
from seqtool.runs.outputs import EVAL_RECORD, METRICS, SCORE_RECORD, TRAIN_RECORD, is_set_aside
from seqtool.runs.record import RunRecord
from seqtool.runs.record_lines import are_sound_totals

_SCORING_RECORDS = (EVAL_RECORD, SCORE_RECORD)
_TRAINING_RECORDS = (TRAIN_RECORD,)

# These follow each model's context unless they are given, and matter only to a record that is cut.
TRUNCATION_KEYS = ("data.max_length", "data.truncate")


@dataclass(frozen=True, eq=False)
class ScoringRun:
    """A finished run of eval-ppl, eval-tasks or score-logprobs, with its place on a curve."""

    record: RunRecord
    model_name: str
    precision: str
    settings: dict[str, dict[str, Any]]  # for each data set, those that can change its scores
    step: int | None
    curve: str  # what the models of one curve share. It is empty if nothing says so
    is_checkpoint: bool  # If so, `curve` is the label of its training run.
    sweep: Path | None  # the folder in which it was found with other runs

    @classmethod
    def from_record(cls, record: RunRecord, sweep: Path | None = None) -> ScoringRun:
        for totals in record.totals.values():
            if not are_sound_totals(record.command, totals):
                raise record.malformed()
        try:
            training = record.model.training or {}
            logger = record.config.get("logger", {})
            step = logger.get("step")  # The user's own step comes before the checkpoint's.
            if type(step) is not int:
                step = training.get("step")
            return cls(
                record,
                model_name=model_name(record),
                precision=record.provenance["precision"],
                settings={name: _score_settings(record, name) for name in record.totals},
                step=step if type(step) is int else None,
                curve=str(training.get("run") or logger.get("name") or ""),
                is_checkpoint=bool(training.get("run")),
                sweep=sweep,
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise record.malformed() from error

    @property
    def folder(self) -> Path:
        return self.record.folder

    @property
    def names(self) -> list[str]:
        """The names of its data sets or tasks."""
        return list(self.settings)

    @property
    def title(self) -> str:
        return f"{self.model_name}, {self.precision}"

    def has_same_names(self, other: ScoringRun) -> bool:
        """Say whether `name_of` matches the two runs' data sets one to one."""
        return len(self.names) == len(other.names) == 1 or set(self.names) == set(other.names)

    def name_of(self, name: str) -> str:
        """Return this run's name for what a comparable run calls `name`.

        A lone data set is known by its content, because its file may have been renamed.
        """
        return self.names[0] if len(self.names) == 1 else name

    def totals(self, name: str) -> dict[str, Any]:
        """Return this run's own figures for the data set that a comparable run calls `name`."""
        return self.record.totals[self.name_of(name)]


def model_name(record: RunRecord) -> str:
    """Return the name of a run's model. Random weights must not pass for the pretrained ones."""
    if record.config.get("model", {}).get("init") == "random":
        return f"{record.model.name} at random (seed {record.config.get('seed')})"
    return record.model.name


def _score_settings(record: RunRecord, name: str) -> dict[str, Any]:
    stored = record.data[name].settings
    if record.command != Command.EVAL_PPL:
        return stored | {"score.temperature": record.settings.get("score.temperature")}
    # eval-ppl's protocol is checked apart from these, since a difference in it is refused.
    settings = {key: value for key, value in stored.items() if key.startswith(("data.", "chat_"))}
    return settings | {"score.temperature": record.config["score"]["temperature"]}


def find_runs(folder: Path, prefer_training: bool) -> tuple[list[RunRecord], list[Path]]:
    """Return the run in `folder`, or those below it in job order, and a sweep's unfinished jobs.

    A training run may hold evaluations of its models. Those are taken, unless `prefer_training`.
    """
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder. Give the output.dir of a finished run.")
    if prefer_training:
        paths = _record_paths(folder, _TRAINING_RECORDS) or _record_paths(folder, _SCORING_RECORDS)
    else:
        paths = _record_paths(folder, _SCORING_RECORDS) or _record_paths(folder, _TRAINING_RECORDS)
    if not paths:
        raise DataError(
            f"{folder} holds no {EVAL_RECORD}, {SCORE_RECORD} or {TRAIN_RECORD}, so no finished "
            "run of eval-ppl, eval-tasks, score-logprobs or train, and no results_<date>.json of "
            "lm-eval."
        )
    records = [RunRecord.read(path) for path in sorted(paths, key=job_order)]
    finished = [record for record in records if record.is_finished]
    if not finished:
        raise DataError(f"The training in {folder} has not finished. Run it again to resume it.")
    if records[0].folder == folder:
        return finished, []

    unfinished = [record.folder for record in records if not record.is_finished]
    for job in folder.iterdir():
        is_job = job.is_dir() and job.name.isdigit()
        if is_job and not any(path.is_relative_to(job) for path in paths):
            unfinished.append(job)
    return finished, sorted(unfinished, key=job_order)


def holds_runs(folder: Path) -> bool:
    return folder.is_dir() and bool(_record_paths(folder, _SCORING_RECORDS + _TRAINING_RECORDS))


def holds_only_training(folder: Path) -> bool:
    if _record_paths(folder, _SCORING_RECORDS):
        return False
    return bool(_record_paths(folder, _TRAINING_RECORDS))


def _record_paths(folder: Path, names: Sequence[str]) -> list[Path]:
    """Return the record in `folder`, or else all below it that have the first name found."""
    for name in names:
        if _is_record(folder / name):
            return [folder / name]
    for name in names:
        paths = []
        for path in folder.rglob(name):
            # An earlier result that a rerun moved aside is opened only when it is named.
            is_superseded = any(map(is_set_aside, path.relative_to(folder).parents))
            if _is_record(path) and not is_superseded:
                paths.append(path)
        if paths:
            return paths
    return []


def _is_record(path: Path) -> bool:
    # A train.json with no metrics.jsonl beside it is somebody's training data.
    if path.name == TRAIN_RECORD and not path.with_name(METRICS).exists():
        return False
    return path.exists()


def job_order(path: Path) -> list[str]:
    """Return a key for sorting, by which job 2 comes before job 10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts]


def check_same_names(first: ScoringRun, other: ScoringRun) -> None:
    """Refuse two runs unless each data set of one has its counterpart in the other."""
    if not first.has_same_names(other):
        names = f"{first.names} and {other.names}"
        raise refusal(first.folder, other.folder, "they have other data sets", [names])


def was_truncated(first: ScoringRun, other: ScoringRun, name: str) -> bool:
    """Say whether either run cut a record of the data set `name`."""
    return any("truncated" in run.totals(name).get("flags", ()) for run in (first, other))


def check_same_rows(first: ScoringRun, other: ScoringRun, name: str, details: list[str]) -> None:
    """Refuse two runs that read other rows as the data set `name`. `details` may explain it."""
    first_data = first.record.data[name]
    other_data = other.record.data[other.name_of(name)]
    if first_data.has_same_rows(other_data):
        return
    sources = [f"{data.path} (fingerprint {data.fingerprint})" for data in (first_data, other_data)]
    lines = [" and ".join(sources), *details]
    for run, data in ((first, first_data), (other, other_data)):
        if data.fingerprint_without_id is None:
            lines.append(
                f"An older seqtool made {run.folder}, and hashed its data.columns.id with the "
                "data. If the data is the same, run the other with that data.columns.id."
            )
    raise refusal(first.folder, other.folder, "they ran on other data", lines)


def refusal(first: Path, other: Path, problem: str, details: Sequence[str]) -> DataError:
    """Return the error for the runs in two folders that cannot be compared."""
    return DataError("\n  ".join([f"{first} and {other} cannot be compared: {problem}.", *details]))
