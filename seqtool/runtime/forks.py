"""Spread work that holds Python's lock over a rank's cores, in forked processes."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from seqtool.errors import RunError, SeqtoolError
from seqtool.runtime.world import World

Task = TypeVar("Task")
Result = TypeVar("Result")

_MOST_WORKERS = 16  # One process cannot read rows fast enough for more.


def count_workers(world: World) -> int:
    """Count the cores that are this rank's to use. Every rank calls this."""
    if sys.platform != "linux":  # Elsewhere a fork is not safe.
        return 1
    cores = os.sched_getaffinity(0)
    place = (socket.gethostname(), cores)
    sharing_ranks = world.gather(place).count(place)
    return min(max(len(cores) // sharing_ranks, 1), _MOST_WORKERS)


def in_forks(
    work: Callable[[Task], Result], tasks: Iterable[Task], workers: int
) -> Generator[Result]:
    """Yield `work(task)` for each task in order, with up to `workers` of them under way.

    Each task gets a fork of its own, so neither it nor `work` is pickled. The first runs in this
    process: a lone task then needs no fork, and the forks inherit whatever `work` has cached.
    """
    running: deque[_Fork] = deque()
    try:
        for number, task in enumerate(tasks):
            if number == 0 or workers == 1:
                yield work(task)
                continue
            finished = []
            if len(running) == workers:
                finished.append(running[0].result())
                running.popleft()
            # The free core gets its next task before the caller gets the result.
            running.append(_Fork(work, task))
            yield from finished
        while running:
            yield running[0].result()
            running.popleft()
    finally:
        for fork in running:
            fork.kill()


class _Fork:
    """A fork does one task, and sends back its result or its error."""

    def __init__(self, work: Callable[[Any], Any], task: Any) -> None:
        context = multiprocessing.get_context("fork")
        self._receiver, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_serve, args=(work, task, sender))
        with warnings.catch_warnings():
            # Python warns of the locks that other threads may hold. Here those threads draw the
            # progress bar and answer other ranks, and a fork keeps clear of both.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._process.start()
        sender.close()

    def result(self) -> Any:
        try:
            result, error = self._receiver.recv()
        except (EOFError, OSError):
            self._process.join()
            raise RunError(
                f"A worker process ended with status {self._process.exitcode}. If memory ran out, "
                "give the job more of it, or fewer cores."
            ) from None
        self.kill()
        if error is not None:
            raise error
        return result

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._receiver.close()


def _serve(work: Callable[[Any], Any], task: Any, sender: Connection) -> None:
    """Do the task in a fork, on one thread."""
    # The parent decides what a signal means, and kills its forks if it stops.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # A progress bar stands in for sys.stderr, and its thread may have held its lock at the fork.
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    gc.disable()  # A collection would touch, and so copy, every object of the parent's.
    # The libraries' thread pools do not survive a fork, and would wait for ever.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    try:
        sender.send((work(task), None))
    except SeqtoolError as error:
        sender.send((None, error))
    except Exception:  # A library's own exception may not survive pickling.
        sender.send((None, RuntimeError(traceback.format_exc())))


def _end_with_parent() -> None:
    """A fork shares its parent's locks, so it must not outlive a parent that is killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
