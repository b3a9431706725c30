"""What a job gets from the sweep that it is part of. A lone run gets the defaults."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from seqtool.data.loader import Loader
from seqtool.data.token_store import StoredTokens, TokenStore, vocabulary_key
from seqtool.report.trackers import Curve
from seqtool.types import TokenizerInfo


@dataclass
class SweepJob:
    curve: Curve | None = None  # where the trackers get its point
    tokens: TokenStore | None = None  # none if no other job tokenises in the same way
    leaves_tokens: bool = False  # whether a later job can reuse this one's tokens
    _vocabulary_key: str = field(default="", init=False)  # a job has one tokenizer

    def sharing(self, loader: Loader, vocabulary: TokenizerInfo, *settings: object) -> Loader:
        """`loader`, reusing tokens across the sweep. `settings` are all that decide its tokens."""
        if self.tokens is None:
            return loader
        self._vocabulary_key = self._vocabulary_key or vocabulary_key(vocabulary)
        key = repr((self._vocabulary_key, loader.encoder.settings(), settings))
        has_processor = vocabulary.processor is not None
        return replace(
            loader, stored=StoredTokens(self.tokens, key, self.leaves_tokens, has_processor)
        )


_CURRENT: ContextVar[SweepJob] = ContextVar("sweep_job")


def current_job() -> SweepJob:
    return _CURRENT.get(SweepJob())


@contextmanager
def running(job: SweepJob) -> Iterator[None]:
    earlier = _CURRENT.set(job)
    try:
        yield
    finally:
        _CURRENT.reset(earlier)
