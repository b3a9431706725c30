"""Threads that prepare input for the model or write its output. They never meet other ranks."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any, Self, TypeVar

T = TypeVar("T")

_SWITCH_SECONDS = 1e-4
_TURN_SECONDS = 0.1  # A longer task may be waiting for a disk or the network.


class Worker:
    """A worker is one thread that does its tasks in order, for the length of a `with` block.

    At the block's end, tasks that have not begun are dropped. The one that has is awaited for up to
    `patience` seconds. A ThreadPoolExecutor would let a stalled download hold up the exit.
    """

    def __init__(
        self, name: str, turn: threading.Lock, patience: float | None = None, chained: bool = False
    ) -> None:
        """Make a worker. With `chained`, the tasks after a failed one get its error, unrun.

        Workers that share `turn` mostly run one at a time, so that the model's thread has only one
        rival for the GIL.
        """
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f"seqtool-{name}", daemon=True)
        self._turn = turn
        self._patience = patience
        self._chained = chained
        self._closed = False
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed = True
        self._tasks.put(None)
        # The garbage collector may end an abandoned pass on any thread, or as Python shuts down.
        if threading.current_thread() is not self._thread and not sys.is_finalizing():
            self._thread.join(self._patience)

    def submit(self, task: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, partial(task, *arguments)))
        return future

    def ahead(self, items: Iterator[T]) -> Iterator[T]:
        """Yield `items`, each made on this thread while the one before is in use.

        The first is begun at once, which is why this method is no generator itself.
        """

        def prefetched(future: Future[list[T]]) -> Iterator[T]:
            while holder := future.result():
                future = self.submit(_take_one, items)
                yield holder.pop()

        return prefetched(self.submit(_take_one, items))

    def _work(self) -> None:
        while True:
            entry = self._tasks.get()
            if entry is None or self._closed:
                return
            has_turn = self._turn.acquire(timeout=_TURN_SECONDS)
            self._do(*entry)
            if has_turn:
                self._turn.release()
            del entry  # Otherwise an idle thread would keep its last block in memory.

    def _do(self, future: Future[Any], task: Callable[[], Any]) -> None:
        if self._failure is not None:
            future.set_exception(self._failure)
            return
        try:
            future.set_result(task())
        except BaseException as error:
            if self._chained:
                self._failure = error
            future.set_exception(error)


def _take_one(items: Iterator[T]) -> list[T]:
    """Return a list of the next item, which is empty if there is none.

    A generator that yields the item by popping it keeps no reference to it, so its consumer can
    free it.
    """
    return list(islice(items, 1))


def with_lookahead(items: Iterable[T]) -> Iterator[T]:
    """Yield each of `items` only once the next has been fetched."""
    held: list[T] = []
    for item in items:
        held.append(item)
        if len(held) > 1:
            yield held.pop(0)
    yield from held


def with_short_switch_interval(items: Iterator[T]) -> Iterator[T]:
    """Yield `items`, with Python's thread switch interval shortened while each is computed.

    Every torch call releases the GIL, and by default would wait 5 ms to get it back from a Worker.
    The caller's own interval is restored between items.
    """
    while True:
        before = sys.getswitchinterval()
        # If it is short already, a pass on another thread has set it.
        shortens = before > 2 * _SWITCH_SECONDS
        if shortens:
            sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            holder = _take_one(items)
        finally:
            if shortens:
                sys.setswitchinterval(before)
        if not holder:
            return
        yield holder.pop()
