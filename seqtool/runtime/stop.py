"""Stop signals become a flag, so that a run can save before it leaves."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from seqtool.errors import SeqtoolError
from seqtool.runtime.world import World

# SLURM warns with USR1 or USR2. Windows has neither.
_WARNINGS = ("SIGUSR1", "SIGUSR2")
_NAMES = ("SIGINT", "SIGTERM", *_WARNINGS)


class Stopped(SeqtoolError):
    """A signal ended the run, after its progress was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
        self.exit_code = 128 + signal_number
        self.folder: str | None = None  # the output.dir that resumes, where it is known

    def __str__(self) -> str:
        name = signal.Signals(self.signal_number).name
        if self.folder:
            where = f"output.dir={self.folder}"
        else:
            where = "the same output.dir"
        return f"Stopped by {name}. Progress is saved: run again with {where} to go on."


@dataclass
class StopFlag:
    """This signal handler only notes the signal, for the run to act on once it has saved."""

    signal_number: int = 0  # 0 until a signal has come
    impatient: bool = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_second_ctrl_c = number == signal.SIGINT and self.signal_number == signal.SIGINT
        if self.impatient and is_second_ctrl_c:
            raise KeyboardInterrupt
        # A preempted job gets SIGTERM and the warning in either order, and the warning requeues.
        if not self.signal_number or signal.Signals(number).name in _WARNINGS:
            self.signal_number = number

    def raise_if_stopped(self, world: World) -> None:
        """Every rank calls this. If any of them has had a signal, all of them stop."""
        signal_number = max(world.gather(self.signal_number))
        if signal_number:
            raise Stopped(signal_number)


@contextmanager
def deferred_stops(impatient: bool = True) -> Iterator[StopFlag]:
    """Catch the stop signals. With `impatient`, a second Ctrl-C still interrupts at once.

    With several ranks, turn `impatient` off: one Ctrl-C reaches each of them twice, from the
    terminal and from torchrun. A block inside another shares its flag, and so sees a signal that
    came earlier.
    """
    outer = signal.getsignal(signal.SIGTERM)
    flag = outer if isinstance(outer, StopFlag) else StopFlag(impatient=impatient)
    previous = {}
    # Python lets only the main thread set a signal's handler.
    if threading.current_thread() is threading.main_thread():
        for name in _NAMES:
            if hasattr(signal, name):
                number = getattr(signal, name)
                previous[number] = signal.signal(number, flag)
    try:
        yield flag
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
