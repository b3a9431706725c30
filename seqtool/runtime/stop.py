"""Stop signals become a flag, so that a run can save before it leaves."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from seqtool.errors import SeqtoolError

# SLURM warns with USR1 or USR2. Windows has neither.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")


class Stopped(SeqtoolError):
    """A signal ended the run, after its progress was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
        self.exit_code = 128 + signal_number

    def __str__(self) -> str:
        name = signal.Signals(self.signal_number).name
        return f"Stopped by {name}. Progress is saved: run again with the same output.dir to go on."


@dataclass
class StopFlag:
    signal_number: int = 0  # 0 until a signal has come


@contextmanager
def deferred_stops(impatient: bool = True) -> Iterator[StopFlag]:
    """Catch the stop signals. With `impatient`, a second Ctrl-C still interrupts at once.

    Ranks must not be impatient: one Ctrl-C can reach them from the terminal and from torchrun.
    """
    flag = StopFlag()

    def note(number: int, frame: FrameType | None) -> None:
        if impatient and number == flag.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        flag.signal_number = flag.signal_number or number

    numbers = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield flag
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
