"""Arrays that grow with the data lie in files, and are mapped into memory.

Every file is filled by plain writes before it is mapped. A full disk then raises OSError, where a
write into a map's hole would kill the process.
"""

from __future__ import annotations

import mmap
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from seqtool.errors import RunError

_AT_A_TIME = 2**16  # values


def slices(length: int) -> Iterator[slice]:
    """Divide an array into parts, so that what is computed from each takes little memory."""
    for start in range(0, length, _AT_A_TIME):
        yield slice(start, min(start + _AT_A_TIME, length))


def running_starts(sizes: Iterable[NDArray[Any]]) -> Iterator[NDArray[np.int64]]:
    """Yield where each of `sizes` starts when they lie end to end, and last their sum.

    Both come in pieces, none of which may be empty.
    """
    ends = np.zeros(1, np.int64)
    yield ends
    for piece in sizes:
        ends = ends[-1] + np.cumsum(piece, dtype=np.int64)
        yield ends


class GrowingArray:
    """A growing array is a .npy file of one dimension, to which values are appended."""

    def __init__(self, path: Path, dtype: np.dtype[Any]) -> None:
        self.path = path
        self._dtype = dtype
        self.length = 0
        with path.open("wb") as file:
            self._write_header(file)

    def append(self, values: NDArray[Any]) -> None:
        with self.path.open("ab") as file:
            file.write(np.ascontiguousarray(values, self._dtype).data)
        self.length += len(values)

    def repeat(self, value: float, count: int) -> None:
        for part in slices(count):
            self.append(np.full(part.stop - part.start, value, self._dtype))

    def finish(self) -> None:
        """Write the length into the header, where NumPy leaves room for any."""
        with self.path.open("r+b") as file:
            self._write_header(file)

    def _write_header(self, file: IO[bytes]) -> None:
        descr = np.lib.format.dtype_to_descr(self._dtype)
        header = {"descr": descr, "fortran_order": False, "shape": (self.length,)}
        np.lib.format.write_array_header_1_0(file, header)


def mapped(path: Path, writable: bool = False) -> NDArray[Any]:
    """Map a .npy file as a plain array, which is quicker to index than NumPy's `memmap`."""
    return np.asarray(np.load(path, mmap_mode="r+" if writable else "r"))


def scratch_array(pieces: Iterable[NDArray[np.int64]], length: int) -> NDArray[np.int64]:
    """Join pieces of about `length` values in all. If they are many, it is in a temporary file."""
    if length <= _AT_A_TIME:
        return np.concatenate(list(pieces))
    file = ArrayFile(np.int64)
    for piece in pieces:
        file.append(piece)
    return file.mapped(writable=True)


class ArrayFile:
    """The file has no name, so it goes with its array, or when the process ends in any way."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self.length = 0
        with _explained():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._close = weakref.finalize(self, _close, self._file)

    def append(self, values: ArrayLike) -> None:
        flat = np.ascontiguousarray(values, self._dtype).ravel()
        with _explained():
            self._file.write(flat.data)
        self.length += len(flat)

    def mapped(self, writable: bool = False) -> NDArray[Any]:
        """End the writing, and return all the values [length]."""
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        content: mmap.mmap | bytes = b""  # An empty file cannot be mapped.
        with _explained():
            self._file.flush()
            if self.length:
                content = mmap.mmap(self._file.fileno(), 0, access=access)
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
            f"{folder} cannot hold the arrays that are too long for memory: "
            f"{error.strerror or error}. Free some space, or name another folder with the "
            "environment variable TMPDIR."
        ) from error
