"""A job is one run of a command: a lone run, or one point of a sweep."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from seqtool.config import DataConfig
from seqtool.data.loader import Loader
from seqtool.data.readers.sources import Sources
from seqtool.data.token_store import SweepTokens
from seqtool.models.hub import Hub
from seqtool.report.trackers import Curve
from seqtool.runtime.world import World
from seqtool.tasks.definitions import Task
from seqtool.types import TokenizerInfo


@dataclass(frozen=True)
class Job:
    """Job is what a command gets beside its config, as in `run(config, job)`."""

    world: World
    folder: Path  # where the command writes
    sources: Sources = field(default_factory=Sources)  # A sweep's jobs share them.
    hub: Hub = field(default_factory=Hub)  # It has the Hub's answers on models, also for a sweep.
    curve: Curve | None = None  # the trackers' curve on which a sweep puts this job's point
    tokens: SweepTokens | None = None  # None unless another job may tokenise in the same way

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

    def with_shared_tokens(
        self, loader: Loader, vocabulary: TokenizerInfo, *settings: object
    ) -> Loader:
        """Let `loader` reuse tokens across the sweep. `settings` are all that decide its tokens."""
        if self.tokens is None:
            return loader
        stored = self.tokens.stored(vocabulary, loader.encoder.settings(), settings)
        return replace(loader, stored=stored)
