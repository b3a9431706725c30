"""The running job, for the commands that do not take it as an argument yet."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from seqtool.data.loader import Loader
from seqtool.prepare.job import Job
from seqtool.runtime.world import World
from seqtool.types import TokenizerInfo

_CURRENT: ContextVar[Job] = ContextVar("sweep_job")


class SweepJob:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.curve = job.curve

    def sharing(self, loader: Loader, vocabulary: TokenizerInfo, *settings: object) -> Loader:
        return self.job.with_shared_tokens(loader, vocabulary, *settings)


def current_job() -> SweepJob:
    return SweepJob(_CURRENT.get(Job(World(), Path())))


@contextmanager
def running(job: Job) -> Iterator[None]:
    earlier = _CURRENT.set(job)
    try:
        yield
    finally:
        _CURRENT.reset(earlier)
