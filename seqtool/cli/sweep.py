"""A sweep as a whole: its jobs' folders, what they share, and the table that it ends with."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import orjson
import xxhash

from seqtool.cli.globs import MODEL_KEYS, real_path
from seqtool.cli.hydra_record import recorded_arguments
from seqtool.cli.overrides import by_key
from seqtool.cli.unused import refuse_equal_jobs
from seqtool.cli.values import within
from seqtool.config import Config
from seqtool.config.fields import Command
from seqtool.data.readers import data_sets
from seqtool.errors import DataError, SeqtoolError, counted
from seqtool.messages import warn
from seqtool.models.preview import ModelPreview, preview
from seqtool.prepare.job import Job
from seqtool.report.console.render import print_views
from seqtool.report.sweep import JobResult, sweep_table
from seqtool.report.trackers import Curve, curve_step, is_tracked, track_evaluation
from seqtool.report.views import Note
from seqtool.runs.outputs import OUTPUTS
from seqtool.runs.record import RunRecord
from seqtool.tasks.definitions import tasks_of
from seqtool.training.objective_config import load_objective

Settings = dict[str, str]  # one job's typed values, by their keys

_TRACKED = Command.EVAL_PPL | Command.EVAL_TASKS
_COMPARABLE = _TRACKED | Command.SCORE_LOGPROBS | Command.TRAIN
# A run's checkpoints differ in these keys, and still lie on one curve.
_ALONG_A_CURVE = (
    "model",
    "model.path",
    "model.adapter",
    "logger.step",
    "logger.epoch",
    "logger.train_tokens",
)


@dataclass(frozen=True)
class PlannedJob:
    """A planned job is one that the sweep expects Hydra to run."""

    settings: Settings
    config: Config
    model: ModelPreview
    curve: Curve | None  # on which its point lies in the trackers


@dataclass(frozen=True)
class EndedJob:
    arguments: list[str]
    folder: Path
    code: int
    finished: bool  # whether it has a result, as collate-check has even where its code is 1


class Sweep:
    """A sweep knows its jobs by their index, which is their place in the order of running."""

    def __init__(
        self, command: Command, jobs: list[tuple[list[str], Config]], folder: Path, submitted: bool
    ) -> None:
        """`jobs` are each job's arguments and config. `submitted` ones run through submitit."""
        self.command = command
        self.folder = folder
        self.submitted = submitted
        self.numbers = list(range(len(jobs)))  # of the jobs' folders
        self.ended: list[EndedJob] = []

        all_settings = [by_key(arguments) for arguments, _ in jobs]
        configs = [config for _, config in jobs]
        varied = _varied(all_settings)
        if varied[0]:
            refuse_equal_jobs(list(varied[0]), configs, command)
        models = [preview(config.model) for config in configs]
        # Without checkpoints there are no curves, and each job logs as a lone run does.
        has_checkpoints = any(model.training for model in models)
        self._planned = []
        for index, model in enumerate(models):
            curve = None
            if has_checkpoints:
                curve = Curve(folder, _curve_name(model, varied[index]), later=submitted)
            self._planned.append(PlannedJob(all_settings[index], configs[index], model, curve))
        self._forecast = _TokenForecast(self._planned)

    def number(self, index: int) -> int:
        """Return the number of a job's folder. A sweeper plugin may run more jobs than planned."""
        return self.numbers[index] if index < len(self.numbers) else index

    def keep_earlier_numbers(self, record_subfolder: str | None, has_glob: bool) -> None:
        """Give each job the number that it had when a sweep last ran in this folder.

        So a checkpoint that is pruned keeps its result, and does not shift the later ones into
        folders that are not theirs. `has_glob` says whether a glob has listed the models.
        """
        # A sweep may vary output.dir itself.
        parents = {Path(job.config.output.dir or self.folder).expanduser() for job in self._planned}
        folders = []
        for parent in sorted(parents):
            folders += _job_folders(parent)
        if self.command == Command.EXPORT:
            jobs = [_planned_export(job.config) for job in self._planned]
            earlier = {int(folder.name): _stored_export(folder) for folder in folders}
        elif record_subfolder is not None:
            jobs = [job.settings for job in self._planned]
            earlier = {int(path.name): _stored_job(path / record_subfolder) for path in folders}
        else:
            return
        self.numbers = _job_numbers(jobs, earlier, has_glob)

    def warn_of_shared_steps(self) -> None:
        """Warn of each step of a curve on which the points of several jobs would land."""
        if self.command not in _TRACKED:
            return
        numbers_by_point: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for number, job in zip(self.numbers, self._planned, strict=True):
            for point in _tracker_points(job, self.command):
                numbers_by_point[point].append(number)
        # The same jobs clash in each tracker and on each data set, which is worth one warning.
        clashes = []
        for (step, *_), numbers in numbers_by_point.items():
            if len(numbers) > 1 and (step, numbers) not in clashes:
                clashes.append((step, numbers))
        for step, numbers in clashes:
            warn(
                f"Warning: jobs {', '.join(map(str, numbers))} all land on step {step} of one "
                "curve in the trackers. Give each its own logger.step or logger.name. "
                "Checkpoints know their steps, so leave both out for them."
            )

    def share_with(self, job: Job, index: int, arguments: Sequence[str]) -> Job:
        """Return `job` with the sweep's folder and its curve. Every rank calls this."""
        folder = Path(_short(self.folder))
        job = replace(job, sweep_folder=job.world.from_main(folder))  # It may be dated.
        planned = self._planned_as(index, arguments)
        if planned is None:
            return job
        return replace(job, curve=planned.curve, shares_tokens=self._forecast.may_share(index))

    def conclude(self) -> None:
        """Print the table on rank 0, unless no job has run or the sweep was told to stop."""
        was_stopped = not self.submitted and any(job.code > 128 for job in self.ended)
        if not self.ended or was_stopped:
            return
        results = self._results()
        if self.command in _TRACKED:
            self._track_submitted(results)
        notes = [Note(text, "plain", has_path=True) for text in self._notes(results)]
        print()
        print_views([*sweep_table(results), *notes])

    def _planned_as(self, index: int, arguments: Sequence[str]) -> PlannedJob | None:
        """Return the plan for a job, or None if a sweeper plugin has chosen a job of its own."""
        if index < len(self._planned) and self._planned[index].settings == by_key(arguments):
            return self._planned[index]
        return None

    def _results(self) -> list[JobResult]:
        """Return a result for each job, also for those that a failure has kept from running."""
        all_settings = [by_key(job.arguments) for job in self.ended]
        all_settings += [job.settings for job in self._planned[len(self.ended) :]]
        results = []
        for index, varied in enumerate(_varied(all_settings)):
            if index < len(self.ended):
                planned = self._planned_as(index, self.ended[index].arguments)
                record, status = self._record_of(self.ended[index])
            else:
                planned = self._planned[index]
                record, status = None, "not run"
            step = None
            if planned and planned.model.training and self.command != Command.TRAIN:
                step = planned.model.training.step
            results.append(JobResult(str(self.number(index)), varied, step, record, status))
        return results

    def _record_of(self, job: EndedJob) -> tuple[RunRecord | None, str]:
        """Return a job's record, or else the status to show in place of its figures."""
        if not job.finished:  # If it was refused, the record in its folder is another run's.
            return None, "failed"
        if self.command == Command.EXPORT:
            return None, "done"
        try:
            return RunRecord.read(job.folder / OUTPUTS[self.command].record), ""
        except DataError as error:
            warn(f"Warning: {error}")
            return None, "unread"

    def _track_submitted(self, results: list[JobResult]) -> None:
        """Log submitted jobs' points from here, in order, as wandb allows a curve one writer."""
        for index, job in enumerate(self.ended):
            planned = self._planned_as(index, job.arguments)
            record = results[index].record
            if record is None or planned is None or planned.curve is None:
                continue
            if planned.curve.later and is_tracked(planned.config.logger):
                place = planned.model.training
                track_evaluation(planned.config, job.folder, record.content, place, planned.curve)

    def _notes(self, results: list[JobResult]) -> list[str]:
        """Return the lines under the table: where the files are, and how to compare them."""
        record_name = OUTPUTS[self.command].record
        folders = {job.folder.resolve() for job in self.ended}
        earlier_jobs = 0
        for folder in _job_folders(self.folder):
            if (folder / record_name).is_file() and folder.resolve() not in folders:
                earlier_jobs += 1
        notes = []
        # A sweep may vary output.dir itself.
        are_together = all(folder.is_relative_to(self.folder.resolve()) for folder in folders)
        if are_together:
            notes.append(f"Each job's files are in its folder under {_short(self.folder)}")
        if earlier_jobs and len(self.ended) == len(results):
            notes.append(f"That also holds {counted(earlier_jobs, 'job')} of an earlier sweep.")

        groups = _comparable_folders(results) if self.command in _COMPARABLE else []
        # compare would take the result in a refused job's folder for one of this sweep.
        has_stale_result = any(
            not job.finished and (job.folder / record_name).exists() for job in self.ended
        )
        is_one_comparison = are_together and len(groups) == 1 and not has_stale_result
        if is_one_comparison and len(groups[0]) + earlier_jobs > 1:
            return [*notes, f"To compare them: seqtool compare {_argument(self.folder)}"]
        for group in groups:
            if len(group) > 1:
                notes.append(f"To compare: seqtool compare {' '.join(map(_argument, group))}")
        return notes


def _varied(jobs: list[Settings]) -> list[Settings]:
    """Return each job's values of the settings in which the jobs differ."""
    keys = [key for key in _all_keys(jobs) if _count_distinct(jobs, [key]) > 1]
    return [{key: job.get(key, "") for key in keys} for job in jobs]


def _all_keys(jobs: Sequence[Settings]) -> list[str]:
    merged: Settings = {}
    for job in jobs:
        merged |= job
    return list(merged)


def _count_distinct(jobs: Sequence[Settings], keys: Collection[str]) -> int:
    return len({_values(job, keys) for job in jobs})


def _values(job: Settings, keys: Collection[str]) -> tuple[str | None, ...]:
    return tuple(job.get(key) for key in keys)


# The numbers of the jobs' folders


def _job_folders(parent: Path) -> list[Path]:
    """Return the numbered folders that are not empty, in order."""
    folders = [path for path in parent.glob("*/") if path.name.isdecimal() and any(path.iterdir())]
    return sorted(folders, key=lambda path: int(path.name))


def _stored_job(hydra_record: Path) -> Settings | None:
    arguments = recorded_arguments(hydra_record)
    return None if arguments is None else by_key(arguments)


def _planned_export(config: Config) -> Settings:
    return _export_settings(asdict(config.model), asdict(config.export))


def _stored_export(folder: Path) -> Settings | None:
    record = RunRecord.find(folder / OUTPUTS[Command.EXPORT].record)
    if record is None or "export" not in record.content:
        return None
    return _export_settings(record.provenance["model"], record.content["export"])


def _export_settings(model: dict[str, Any], export: dict[str, Any]) -> Settings:
    """Identify an export by what its record has, as its folder holds no arguments."""
    settings = {}
    for key in ("path", "adapter", "tokenizer", "chat_template"):
        settings[f"model.{key}"] = str(model.get(key))
    for key, value in export.items():
        settings[f"export.{key}"] = str(value)
    return settings


def _job_numbers(
    jobs: Sequence[Settings], earlier: dict[int, Settings | None], has_glob: bool
) -> list[int]:
    """Number the jobs. `earlier` has the settings in each folder, or None where they are unknown.

    A job is an earlier one if the settings that tell the sweep's jobs apart are the same. If other
    settings have changed, it is refused in that folder as any rerun is.
    """
    jobs = [_with_real_paths(job) for job in jobs]
    unmatched = {}
    for number, settings in earlier.items():
        if settings is not None:
            unmatched[number] = _with_real_paths(settings)
    keys = _identifying_keys(jobs, list(unmatched.values()), has_glob)
    # The place of a glob's match says nothing about a folder of unknown content.
    taken = set(earlier if has_glob else unmatched)

    numbers = []
    for index, job in enumerate(jobs):
        equal_settings = {}  # how many, for each earlier job that may be this one
        for number, other in unmatched.items():
            if _values(other, keys) == _values(job, keys):
                equal_settings[number] = len(job.items() & other.items())
        if equal_settings:
            number = max(equal_settings, key=equal_settings.__getitem__)
            del unmatched[number]
        elif index in taken or has_glob:
            number = max([-1, *taken, *earlier]) + 1
        else:
            number = index
        taken.add(number)
        numbers.append(number)
    return numbers


def _identifying_keys(
    jobs: Sequence[Settings], earlier: list[Settings], has_glob: bool
) -> list[str]:
    """Return the keys in which the jobs differ, and as many more as tell the earlier jobs apart."""
    keys = []
    if has_glob:  # A glob may match only one model today.
        keys += [key for key in MODEL_KEYS if within(key, "model")]
    for key in _all_keys(jobs):
        if _count_distinct(jobs, [key]) > 1 or (has_glob and key in MODEL_KEYS):
            keys.append(key)
    for key in _all_keys([*jobs, *earlier]):
        tells_more = _count_distinct(earlier, [*keys, key]) > _count_distinct(earlier, keys)
        if tells_more and not within(key, "output"):
            keys.append(key)
    return keys


def _with_real_paths(job: Settings) -> Settings:
    """Spell each model one way, as `./run/step-1`, `run/step-1/` and a link to it are the same."""
    return job | {key: real_path(job[key]) for key in MODEL_KEYS if key in job}


# The curves in the trackers


def _curve_name(model: ModelPreview, varied: Settings) -> str:
    """Name a curve for the model's training run, and for the other settings that vary."""
    parts = [str(model.training.run if model.training else model.name)]
    for key, value in varied.items():
        if key not in _ALONG_A_CURVE:
            parts.append(f"{key}={value}")
    return " ".join(parts)


def _tracker_points(job: PlannedJob, command: Command) -> list[tuple[object, ...]]:
    """Return where a job logs in trackers that it may share: step, curve, tracker and data set."""
    logger = job.config.logger
    curve_name = logger.name or (job.curve.name if job.curve else None)
    trackers: list[tuple[str, str | None]] = []
    if logger.tensorboard and (logger.dir or job.curve):
        trackers.append(("tensorboard", logger.dir))
    if logger.wandb and curve_name:
        trackers.append(("wandb", logger.project))
    if not trackers:
        return []
    step = curve_step(logger, job.model.training)
    points: list[tuple[object, ...]] = []
    for name in _data_names(job.config, command):
        points += [(step, curve_name, tracker, name) for tracker in trackers]
    return points


def _data_names(config: Config, command: Command) -> list[str]:
    try:
        if command == Command.EVAL_TASKS:
            return [task.name for task in tasks_of(config.task, config.data)]
        return list(data_sets(config.data))
    except SeqtoolError:  # The job will say what is wrong.
        return []


# The shared tokens


class _TokenForecast:
    """The forecast tells which jobs may tokenise alike, so that the others pay nothing to share.

    It loads no tokenizer, and so can be wrong. The store itself decides what is reused.
    """

    def __init__(self, jobs: Sequence[PlannedJob]) -> None:
        self._settings = [_token_settings(job.config) for job in jobs]
        self._tokenizer_files = [job.model.tokenizer_file for job in jobs]
        self._hashes: dict[Path, str | None] = {}  # A file is read only when it is needed.

    def may_share(self, index: int) -> bool:
        """Tell whether any other job may make the same tokens as the job at `index`."""
        for other, settings in enumerate(self._settings):
            if other == index or settings != self._settings[index]:
                continue
            first = self._vocabulary(index)
            second = self._vocabulary(other)
            if first is None or second is None or first == second:
                return True
        return False

    def _vocabulary(self, index: int) -> str | None:
        """Return a hash of a job's vocabulary, or None if it is not known."""
        file = self._tokenizer_files[index]
        if file is None:
            return None
        if file not in self._hashes:
            self._hashes[file] = _vocabulary_hash(file)
        return self._hashes[file]


def _token_settings(config: Config) -> str:
    """Return the settings that decide a job's tokens, beside its tokenizer."""
    objective: object = config.objective._target_  # A user's code runs only in its job.
    if objective is None:
        try:
            built_in = load_objective(config.objective)
            objective = (built_in.chosen_only, built_in.reads)
        except SeqtoolError:  # The job will say what is wrong.
            objective = None
    template = config.model.chat_template
    offsets = config.score.offsets
    return repr((config.data, config.task, config.protocol, offsets, template, objective))


def _vocabulary_hash(tokenizer_file: Path) -> str | None:
    try:
        entries = orjson.loads(tokenizer_file.read_bytes())["model"]["vocab"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return xxhash.xxh3_64_hexdigest(orjson.dumps(entries, option=orjson.OPT_SORT_KEYS))


# The advice on comparing


def _comparable_folders(results: list[JobResult]) -> list[list[Path]]:
    """Group the jobs' folders by what compare needs them to share: the data and the protocol."""
    groups: dict[tuple[object, ...], list[Path]] = defaultdict(list)
    for result in results:
        record = result.record
        if record is None:
            continue
        subject = []
        if record.command != Command.TRAIN:  # compare takes any training runs together.
            for data in record.data.values():
                subject.append((data.fingerprint, data.protocol.get("fingerprint")))
        groups[tuple(subject)].append(record.path.parent)
    return list(groups.values())


def _short(path: Path) -> str:
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return str(path)


def _argument(path: Path) -> str:
    """Return a path as a word of a command line, which neither a shell nor argparse misreads."""
    text = _short(path)
    if text.startswith("-"):
        text = f"./{text}"
    return shlex.quote(text)
