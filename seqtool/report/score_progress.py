"""The progress of a scoring pass. Importing this imports the engine."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from seqtool.errors import SeqtoolError
from seqtool.report.progress import ProgressLine
from seqtool.scoring.pipeline import Watcher
from seqtool.types import Row


class ScoringProgress(ProgressLine, Watcher):
    """Tokens a second, running perplexity and time left, for one pass over a data set.

    `reread` gives the rows once more. A background thread adds up their size, so that a large file
    does not delay the start.
    """

    def __init__(self, label: str, reread: Callable[[], Iterable[Row]] | None) -> None:
        super().__init__(label)
        self._started = time.monotonic()
        self._tokens = self._fresh_tokens = 0
        self._logprob = self._size = self._fresh_size = 0.0
        self._total_size: int | None = None
        self._ended = False
        if reread is not None:
            threading.Thread(target=self._measure, args=[reread], daemon=True).start()

    def __exit__(self, *error: object) -> None:
        self._ended = True
        if error[0] is None:  # sizes are rough, and may not have been added up yet
            self._show(1.0)
        super().__exit__(*error)
        if restored := self._tokens - self._fresh_tokens:
            self.note(f"Resumed: {restored:,} tokens were already scored.")

    def _measure(self, reread: Callable[[], Iterable[Row]]) -> None:
        total = 0
        with suppress(SeqtoolError, OSError):  # the pass itself will meet the fault, and report it
            for row in reread():
                if self._ended:
                    return
                total += row.size
            self._total_size = total

    def advance(self, tokens: int, logprob: float, size: float, restored: bool = False) -> None:
        self._tokens += tokens
        self._logprob += logprob
        self._size += size
        if not restored:
            self._fresh_tokens += tokens
            self._fresh_size += size
        self._show(min(self._size / self._total_size, 1.0) if self._total_size else None)

    def _show(self, share: float | None) -> None:
        if not self._tokens:
            return
        seconds = time.monotonic() - self._started
        loss = -self._logprob / self._tokens
        figures = [
            f"{self._tokens:,} tokens",
            f"{self._fresh_tokens / seconds:,.0f} tokens/s",
            f"ppl {math.exp(loss):.2f}" if loss < 20 else f"loss {loss:.1f}",
        ]
        left = None
        if share and share < 0.999 and self._fresh_size:
            left = self._size * (1 / share - 1) * seconds / self._fresh_size
        self.show(share, figures, left)
