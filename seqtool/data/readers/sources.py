"""Resolve a data set once, so that every later pass over it reads the same rows.

A pipe can be read only once, and a Hub data set may be pushed to while a run reads it. So a
command resolves each `DataConfig` to a `ResolvedData`, which holds its pipes and its commit.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace

from seqtool.config import Config, DataConfig
from seqtool.data.readers.formats import format_of, is_guessed
from seqtool.data.readers.paths import data_files, hub_id, needs_datasets
from seqtool.data.readers.pipes import Pipe, Pipes, is_pipe, refusal
from seqtool.data.readers.reading import check_source, is_echoed
from seqtool.data.readers.resolved import ResolvedData
from seqtool.data.readers.streams import CHUNK
from seqtool.messages import say
from seqtool.runtime.world import World

_QUIET_SECONDS = 3
_FORMAT_NAMES = {"json": "JSON", "csv": "CSV", "tsv": "TSV", "text": "plain text"}


@dataclass(frozen=True)
class Sources:
    """Sources holds the pipes and the Hub commits that one command line has opened.

    All of its data sets, and all the jobs of a sweep, get the same bytes from a pipe and the same
    commit of a Hub data set. Every rank calls `open` and then `pin` for each data set.
    """

    pipes: Pipes | None = field(default_factory=Pipes)  # None refuses pipes.
    commits: dict[tuple[str, str | None], str] = field(default_factory=dict)  # by id and revision

    def open(self, data: DataConfig, world: World) -> ResolvedData:
        """Take in the pipes that `data` names, and check its files. The Hub is not asked."""
        resolved = self._resolved(data)
        pipes = []
        if not needs_datasets(resolved):
            pipes = [file for file in data_files(resolved) if isinstance(file, Pipe)]
        for pipe in pipes:
            _take_in(pipe, resolved, world)
        check_source(resolved)
        if world.is_main:
            for pipe in pipes:
                _say_how_it_is_read(pipe, resolved)
        return resolved

    def pin(self, data: DataConfig, world: World, commit: str | None = None) -> ResolvedData:
        """Hold a Hub data set to `commit`, or else to the one that rank 0 finds first."""
        resolved = self._resolved(data)
        if not needs_datasets(data) or os.path.isdir(hub_id(data)):
            return resolved
        from seqtool.data.readers.hub_datasets import current_commit, fetch

        key = (hub_id(data), data.revision)
        commit = commit or self.commits.get(key) or world.on_main(lambda: current_commit(data))
        self.commits[key] = commit
        resolved = replace(resolved, commit=commit)
        with world.at_own_pace():  # Each node may have a cache of its own.
            fetch(resolved)
        return resolved

    def _resolved(self, data: DataConfig) -> ResolvedData:
        settings = {entry.name: getattr(data, entry.name) for entry in fields(DataConfig)}
        return ResolvedData(**settings, pipes=self.pipes)


def refuse_pipes(config: Config) -> None:
    """Refuse a config that reads a pipe, before a launcher submits a job that could only fail."""
    entries = [config.data.path, *config.data.sets.values(), *config.train.valid.values()]
    for entry in [*entries, config.task.data, config.task.shot_data]:
        path = entry.get("path") if isinstance(entry, Mapping) else entry
        if not isinstance(path, str):
            continue
        for name in path.split("::"):
            if is_pipe(name):
                raise refusal(name)


def _take_in(pipe: Pipe, data: DataConfig, world: World) -> None:
    waiting = threading.Timer(_QUIET_SECONDS, say, [f"Waiting for the data from {pipe}."])
    if world.is_main:
        waiting.start()
    try:
        if world.size > 1:
            pipe.share(world)
        elif data.limit is None:  # Its writer may fill another of the run's pipes next.
            pipe.copy_up_to()
        else:
            pipe.copy_up_to(CHUNK)
    finally:
        waiting.cancel()


def _say_how_it_is_read(pipe: Pipe, data: DataConfig) -> None:
    kind = format_of(pipe, data)
    if is_echoed(pipe, data):
        say(f"Reading {pipe} as one line, without its newline. data.format=text keeps that.")
    elif is_guessed(pipe, data) and not (kind == "text" and data.split_on):
        say(f"Reading {pipe} as {_FORMAT_NAMES[kind]}. If it is not, set data.format.")
