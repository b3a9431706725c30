"""A sweep as a whole: what its jobs share, and the table that it ends with."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from seqtool.cli.overrides import as_typed
from seqtool.cli.sweep_curves import curves, shared_steps
from seqtool.cli.sweep_folders import (
    by_key,
    earlier_jobs,
    export_settings,
    job_folders,
    job_numbers,
    stored_export_settings,
    stored_overrides,
)
from seqtool.cli.sweep_tokens import TokenForecast
from seqtool.cli.unused import refuse_equal_jobs
from seqtool.config import Config
from seqtool.config.fields import Command
from seqtool.data.token_store import SweepTokens, TokenStore
from seqtool.errors import DataError, counted
from seqtool.messages import printable, warn
from seqtool.models.training_place import training_place
from seqtool.prepare.job import Job
from seqtool.report.console import results_console
from seqtool.report.console.sweep_table import JobResult, print_sweep
from seqtool.report.trackers import is_tracked, track_evaluation
from seqtool.runtime.files import read_json

_RECORDS = {
    "eval-ppl": "results.json",
    "eval-tasks": "results.json",
    "score-logprobs": "run.json",
    "train": "train.json",
    "collate-check": "check.json",
}
_TRACKED = ("eval-ppl", "eval-tasks")
_COMPARED = (*_TRACKED, "score-logprobs", "train")


@dataclass(frozen=True)
class Ended:
    """How a job ended."""

    overrides: list[str]  # as Hydra has them
    folder: Path
    code: int
    finished: bool  # it has a result. collate-check has one even where its code is 1


class Sweep:
    """`jobs` are each job's overrides and config, in the order in which Hydra runs them."""

    def __init__(
        self, command: str, jobs: list[tuple[list[str], Config]], folder: Path, submitted: bool
    ) -> None:
        self.command, self.folder, self.submitted = command, folder, submitted
        self.numbers = list(range(len(jobs)))  # of the jobs' folders
        self.ended: list[Ended] = []
        self._typed = [_typed(overrides) for overrides, _ in jobs]
        self.configs = [config for _, config in jobs]
        self._places = [training_place(config.model, quiet=True) for config in self.configs]
        varied = _varied(self._typed)
        if varied[0]:
            name = command.replace("-", "_").upper()
            refuse_equal_jobs(list(varied[0]), self.configs, Command[name])
        self._curves = curves(self.configs, self._places, varied, folder.absolute(), submitted)
        self._forecast = TokenForecast(self.configs)
        self._tokens: TokenStore | None = None

    def keep_earlier_numbers(self, record: str | None, has_glob: bool) -> None:
        """`record` is the subfolder in which each job's overrides are."""
        # A sweep may vary output.dir itself.
        folders = {Path(config.output.dir or self.folder).expanduser() for config in self.configs}
        if self.command == "export":
            jobs = [export_settings(config) for config in self.configs]
            earlier = earlier_jobs(folders, stored_export_settings)
        elif record is not None:
            jobs = self._typed
            earlier = earlier_jobs(folders, partial(stored_overrides, record))
        else:
            return
        self.numbers = job_numbers(jobs, earlier, has_glob)

    def warn(self) -> None:
        names = list(map(str, self.numbers))
        jobs = names, self.configs, self._places, self._curves
        for warning in shared_steps(self.command, *jobs) if self.command in _TRACKED else ():
            warn(f"Warning: {warning}")

    def _is_planned(self, at: int, overrides: Sequence[str]) -> bool:
        """Whether job `at` is the expected one. A sweeper plugin may choose jobs of its own."""
        return self._typed[at : at + 1] == [_typed(overrides)]

    def number(self, at: int) -> int:
        return self.numbers[at] if at < len(self.numbers) else at

    def job(self, job: Job, at: int, overrides: Sequence[str]) -> Job:
        if not self._is_planned(at, overrides):
            return job
        if self.submitted:  # each job is a process of its own
            return replace(job, curve=self._curves[at])
        later = self._forecast.shares(at, range(at + 1, len(self._typed)))
        if later and self._tokens is None:
            self._tokens = TokenStore(self.folder)
        shares = later or (self._tokens is not None and self._forecast.shares(at, range(at)))
        tokens = SweepTokens(self._tokens, later) if shares and self._tokens else None
        return replace(job, curve=self._curves[at], tokens=tokens)

    def close(self) -> None:
        if self._tokens is not None:
            self._tokens.close()

    def conclude(self) -> None:
        """On rank 0: print the table. A sweep that a failure cut short has jobs that never ran."""
        ended = self.ended
        typed = [_typed(job.overrides) for job in ended] + self._typed[len(ended) :]
        results = []
        for at, varied in enumerate(_varied(typed)):
            job = ended[at] if at < len(ended) else None
            content, status = self._outcome(job) if job else (None, "not run")
            place = self._places[at] if not job or self._is_planned(at, job.overrides) else None
            step = place.step if place and self.command != "train" else None
            results.append(JobResult(str(self.number(at)), varied, step, content, status))
        self._track(results)
        console = results_console()
        console.print()
        print_sweep(console, self.command, results)
        notes = list(self._notes(results))
        console.print(printable("\n".join(["", *notes])), soft_wrap=True)

    def _outcome(self, job: Ended) -> tuple[dict[str, Any] | None, str]:
        """The job's result and status. A refused job has none: its folder holds another run's."""
        if not job.finished:
            return None, "failed"
        if self.command not in _RECORDS:
            return None, "done"
        try:
            return read_json(job.folder / _RECORDS[self.command]), ""
        except DataError as error:
            warn(f"Warning: {error}")
            return None, "unread"

    def _track(self, results: list[JobResult]) -> None:
        """Log submitted jobs' points from here, in order: wandb allows a curve only one writer."""
        for at, job in enumerate(self.ended if self.command in _TRACKED else ()):
            if (content := results[at].content) and self._is_planned(at, job.overrides):
                config, curve = self.configs[at], self._curves[at]
                if curve is not None and curve.later and is_tracked(config.logger):
                    track_evaluation(config, job.folder, content, self._places[at], curve)

    def _notes(self, results: list[JobResult]) -> list[str]:
        own = {job.folder.resolve() for job in self.ended}
        record = _RECORDS.get(self.command, "")
        stored = [path for path in job_folders(self.folder) if (path / record).is_file()]
        others = [path for path in stored if path.resolve() not in own]
        # A sweep may vary output.dir itself.
        together = all(path.is_relative_to(self.folder.resolve()) for path in own)
        notes = [f"Each job's files are in its folder under {_short(self.folder)}"] * together
        if others and len(self.ended) == len(results):
            notes.append(f"That also holds {counted(len(others), 'job')} of an earlier sweep.")
        groups: dict[str, list[Path]] = defaultdict(list)
        for job, result in zip(self.ended, results, strict=False):
            if result.content and self.command in _COMPARED:
                groups[self._subject(result.content)].append(job.folder)
        # A refused job's folder has a result too, which is not of this sweep.
        stale = any(not job.finished and (job.folder / record).exists() for job in self.ended)
        if together and len(groups) == 1 and not stale and len(others) + len(*groups.values()) > 1:
            return [*notes, f"To compare them: seqtool compare {_argument(self.folder)}"]
        lists = [" ".join(map(_argument, each)) for each in groups.values() if len(each) > 1]
        return [*notes, *(f"To compare: seqtool compare {each}" for each in lists)]

    def _subject(self, content: dict[str, Any]) -> str:
        """What results must share for compare to take them together: the data and the protocol."""
        if self.command == "train":
            return ""
        sets = content["provenance"]["data"].values()
        return repr([(d["fingerprint"], (d["protocol"] or {}).get("fingerprint")) for d in sets])


def _typed(overrides: Sequence[str]) -> dict[str, str]:
    return by_key([as_typed(each) for each in overrides])


def _varied(jobs: list[dict[str, str]]) -> list[dict[str, str]]:
    """Each job's values of the settings in which the jobs differ."""
    keys = dict.fromkeys(key for job in jobs for key in job)
    varied = [key for key in keys if len({job.get(key) for job in jobs}) > 1]
    return [{key: job.get(key, "") for key in varied} for job in jobs]


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _argument(path: Path) -> str:
    return shlex.quote(f"./{_short(path)}" if _short(path).startswith("-") else _short(path))
