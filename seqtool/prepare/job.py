"""A job is one run of a command: a lone run, or one point of a sweep."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from seqtool.config import Config, DataConfig
from seqtool.data.readers.sources import Sources
from seqtool.data.token_store import TokenStore
from seqtool.models.hub import Hub
from seqtool.report.trackers import Curve
from seqtool.runs.outputs import USUAL_CACHE
from seqtool.runtime.world import World
from seqtool.tasks.definitions import Task


@dataclass(frozen=True)
class Job:
    """Job is what a command gets beside its config, as in `run(config, job)`."""

    world: World
    folder: Path  # where the command writes
    sources: Sources = field(default_factory=Sources)  # A sweep's jobs share them.
    hub: Hub = field(default_factory=Hub)  # It has the Hub's answers on models, also for a sweep.
    curve: Curve | None = None  # the trackers' curve on which a sweep puts this job's point
    sweep_folder: Path | None = None
    shares_tokens: bool = False  # Another job of the sweep may tokenise in the same way.

    def token_store(self, config: Config) -> TokenStore:
        if config.data.cache is not None:
            return TokenStore(Path(config.data.cache).expanduser())
        return TokenStore((self.sweep_folder or self.folder) / USUAL_CACHE)

    def scoring_store(self, config: Config) -> TokenStore | None:
        """Return the store if another job may read it. Scoring does not need one for itself."""
        if config.data.cache is None and not self.shares_tokens:
            return None
        return self.token_store(config)

    def resolve_task(self, task: Task) -> Task:
        """Open and pin a task's items and shots. Every rank calls this."""
        task = replace(task, data=self._resolve_task_data(task, task.data))
        if task.shot_data is not None:
            task = replace(task, shot_data=self._resolve_task_data(task, task.shot_data))
        return task

    def _resolve_task_data(self, task: Task, data: DataConfig) -> DataConfig:
        resolved = self.sources.open(data, self.world)
        # A task may read several configs of one Hub data set. They all have the first's commit.
        first_config = self.sources.pin(task.sources(resolved)[0], self.world)
        return replace(resolved, commit=first_config.commit)
