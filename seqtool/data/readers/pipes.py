"""Let a run read standard input and other pipes many times, though they can be read only once.

Each is copied to a temporary file that has no name, so not even a killed run leaves it behind.
"""

from __future__ import annotations

import io
import os
import re
import stat
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seqtool.config import STANDARD_INPUT, source_name
from seqtool.errors import DataError, RunError, SeqtoolError
from seqtool.runtime.world import World

_DESCRIPTOR = re.compile(r"/(dev|proc/self)/fd/\d+")  # what a shell makes of `<(command)`
_BYTES_AT_A_TIME = 2**22


def is_unnamed(name: str) -> bool:
    """Tell whether the name is a descriptor's number, which differs from shell to shell."""
    return name not in STANDARD_INPUT and bool(_DESCRIPTOR.fullmatch(name))


def is_pipe(name: str) -> bool:
    """Tell whether the name is a pipe's, without opening it, which would block or use it up."""
    try:
        return name in STANDARD_INPUT or stat.S_ISFIFO(os.stat(name).st_mode)
    except (OSError, ValueError):
        return False


class Pipe:
    """Any number of readers can read this pipe from its start. It is copied as far as they go."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.size = 0  # of the copy so far
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115  # It lives as long as this object.
        weakref.finalize(self, self._copy.close)
        self._chunks = _chunks_of(name)
        self._failure: SeqtoolError | None = None
        self._is_shared = False
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return source_name(self.name)

    def open(self) -> io.BufferedReader[Any]:
        return io.BufferedReader(_Reader(self))

    def read_at(self, start: int, size: int) -> bytes:
        self.copy_up_to(start + size)
        return os.pread(self._copy.fileno(), size, start)

    def copy_up_to(self, end: int = sys.maxsize) -> None:
        with self._lock:
            try:
                while not self._failure and self.size < end:
                    chunk = next(self._chunks, b"")
                    if not chunk:
                        break
                    self._append(chunk)
            except SeqtoolError as error:
                self._failure = error
            # The failure is kept for a sweep's later jobs, which must not get a part of the data.
            if self._failure:
                raise self._failure

    def share(self, world: World) -> None:
        """Every rank calls this. All have inherited the one pipe, so rank 0 alone reads it."""
        if self._is_shared:
            return
        world.on_main(self.copy_up_to)
        # Rank 0 broadcasts its copy in chunks, and an empty chunk ends them.
        if world.is_main:
            for start in range(0, self.size, _BYTES_AT_A_TIME):
                world.from_main(self.read_at(start, _BYTES_AT_A_TIME))
            world.from_main(b"")
        else:
            self._chunks = iter(lambda: world.from_main(b""), b"")
            self.copy_up_to()
        self._is_shared = True

    def _append(self, chunk: bytes) -> None:
        try:
            self._copy.write(chunk)
            self._copy.flush()
        except OSError as error:
            raise RunError(
                f"{self} cannot be copied to a temporary file in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a folder with room for it."
            ) from error
        self.size += len(chunk)


def _chunks_of(name: str) -> Iterator[bytes]:
    is_stdin = name in STANDARD_INPUT
    if is_stdin and (sys.stdin is None or sys.stdin.isatty()):
        raise DataError(
            "Nothing is piped to standard input. Pipe the data in, as in "
            "`zcat a.jsonl.gz | seqtool eval-ppl +data=-`, or type a text as data.text='...'."
        )
    try:
        file = sys.stdin.fileno() if is_stdin else name
        with open(file, "rb", buffering=0, closefd=not is_stdin) as pipe:
            # Unlike `pipe.read`, this raises if the pipe does not block, and so never ends early.
            while chunk := os.read(pipe.fileno(), 2**16):
                yield chunk
    except OSError as error:
        raise DataError(f"{source_name(name)} cannot be read: {error.strerror}.") from error


class _Reader(io.RawIOBase):
    """A reader keeps its own place in a Pipe."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            self._pipe.copy_up_to()
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._pipe.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._pipe.read_at(self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


DataFile = Path | Pipe


class Pipes:
    """Pipes holds each pipe that a command line has opened, so that all read the one copy."""

    def __init__(self) -> None:
        self._opened: dict[str, Pipe] = {}

    def find(self, name: str) -> Pipe | None:
        """Return the one Pipe for `name`, or None if it names no pipe."""
        if is_unnamed(name) and "TORCHELASTIC_RUN_ID" in os.environ:
            raise DataError(
                f"{name} is a pipe of your shell, which torchrun does not pass on to its ranks. "
                "Pipe the data to torchrun's standard input, with +data=-, or save it to a file."
            )
        key = "-" if name in STANDARD_INPUT else os.path.abspath(name)
        if key in self._opened:  # Its writer may have removed it by now.
            return self._opened[key]
        if not is_pipe(name):
            return None
        if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
            raise DataError(
                "torchrun has restarted its ranks, and what they read from the pipe is gone. "
                "Run the command again with the same output.dir."
            )
        return self._opened.setdefault(key, Pipe(name))


def refusal(name: str) -> DataError:
    """Return the error for a pipe that is named where none can be read."""
    return DataError(
        f"{source_name(name)} is a pipe, which the jobs of a launcher such as submitit cannot "
        "read. Save the data to a file, and name that."
    )
