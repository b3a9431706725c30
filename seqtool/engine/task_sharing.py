"""Let a lane that has finished its batch do some of the other lane's tasks (lanes.py)."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

# An offer is some tasks, and their results so far by index.
Offer = tuple[Sequence[Callable[[], Any]], dict[int, Any]]

_current: ContextVar[Offers | None] = ContextVar("offers", default=None)


class Offers:
    """What one lane offers to the other. The owner works from the first task on."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Offer | None] = SimpleQueue()

    def add(self, offer: Offer) -> None:
        self._queue.put(offer)

    def close(self) -> None:
        self._queue.put(None)

    def take_until_closed(self) -> None:
        """Do each offer's tasks from the last back, as far as the owner has left them."""
        for tasks, results in iter(self._queue.get, None):
            for index in reversed(range(len(tasks))):
                if index in results:
                    break
                results[index] = tasks[index]()


@contextmanager
def offering() -> Iterator[Offers]:
    """Within this block, `share` adds its tasks to new offers."""
    offers = Offers()
    token = _current.set(offers)
    try:
        yield offers
    finally:
        _current.reset(token)


def share(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Return the tasks' results. The other lane does some of them, if it has finished its batch.

    A task must change nothing, as both lanes may do the one at which they meet. They have equally
    many threads, so no result depends on which lane gave it.
    """
    results: dict[int, T] = {}
    offers = _current.get()
    if offers is not None:
        offers.add((tasks, results))
    for index, task in enumerate(tasks):
        if index not in results:
            results[index] = task()
    return [results[index] for index in range(len(tasks))]
