"""An array that may be too long for memory. It is written to a temporary file, and then mapped."""

from __future__ import annotations

import mmap
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from seqtool.errors import RunError


class ArrayFile:
    """The file has no name, so it goes with its array, or when the process ends in any way."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self.length = 0
        with _explained():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._close = weakref.finalize(self, _close, self._file)

    def append(self, values: ArrayLike) -> None:
        # Writing through a map would be simpler, but a full disk would then kill the process.
        flat = np.ascontiguousarray(values, self._dtype).ravel()
        with _explained():
            self._file.write(flat.data)
        self.length += len(flat)

    def mapped(self) -> NDArray[Any]:
        """End the writing, and return all the values [length], read-only."""
        content: mmap.mmap | bytes = b""  # An empty file cannot be mapped.
        with _explained():
            self._file.flush()
            if self.length:
                content = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self._close()
        return np.frombuffer(content, self._dtype)


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # After a failed write, closing tries it again.
        file.close()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        folder = tempfile.tempdir or "The temporary folder"
        raise RunError(
            f"{folder} cannot hold the tokens and scores of the joined text: "
            f"{error.strerror or error}. Free some space, or name another folder with the "
            "environment variable TMPDIR."
        ) from error
