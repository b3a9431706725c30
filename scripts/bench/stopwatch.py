"""Time one function of a tool that does not report that time itself."""

from __future__ import annotations

import time
from typing import Any


def time_calls(owner: object, method: str) -> list[float]:
    """From now on, each call's seconds are added to the list returned."""
    original, seconds = getattr(owner, method), []

    def timed(*arguments: Any, **keywords: Any) -> Any:
        started = time.perf_counter()
        result = original(*arguments, **keywords)
        seconds.append(time.perf_counter() - started)
        return result

    setattr(owner, method, timed)
    return seconds
