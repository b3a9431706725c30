"""An expected failure is a few plain lines on stderr and an exit code."""

from __future__ import annotations

import errno
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from seqtool.errors import DEBUG, RunError, SeqtoolError
from seqtool.messages import printable
from seqtool.runtime.stop import Stopped
from seqtool.runtime.world import launched_rank, launched_size, under_torchrun

# Any other exception is a bug, and keeps its traceback.
EXPECTED = (SeqtoolError, OSError, KeyboardInterrupt, SystemExit)


def exit_code(error: SeqtoolError | OSError | KeyboardInterrupt | SystemExit) -> int:
    """Tell the user of an expected failure, and return the code with which to exit."""
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            return error.code
        return 0 if error.code is None else 1
    if isinstance(error, KeyboardInterrupt):
        _print_once("Interrupted.")
        return 128 + signal.SIGINT
    if isinstance(error, BrokenPipeError):
        # The reader has left, as in `seqtool ... | head`. Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    if os.environ.get(DEBUG):
        raise error
    return report(explained(error))


def report(error: SeqtoolError) -> int:
    """Print the error's message, and return its exit code."""
    if isinstance(error, Stopped):
        label = ""
    elif launched_size() > 1:
        label = f"Error on rank {launched_rank()}: "
    else:
        label = "Error: "
    _print_once(label + printable(str(error)))
    return error.exit_code


def explained(error: SeqtoolError | OSError) -> SeqtoolError:
    """Put an error of the operating system into words."""
    if isinstance(error, SeqtoolError):
        return error
    place = f"{error.filename}: " if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RunError(
            f"{place}the disk is full ({error.strerror}). What was saved before is kept: "
            "free some space, and run again with the same output.dir."
        )
    return RunError(f"{place}{error.strerror or error}")


def _print_once(message: str) -> None:
    """Print from only the first rank of a node to fail, as most failures strike all ranks alike."""
    with _first_to_fail() as is_first:
        if is_first:
            print(message, file=sys.stderr, flush=True)
            _write_torchrun_error_file(message)


def _write_torchrun_error_file(message: str) -> None:
    """Leave the message for torchrun, which ends with a long report whose last lines quote it."""
    path = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not path:
        return
    # The earliest whole second marks the root cause, and the other ranks follow within one.
    details = {"py_callstack": message, "timestamp": str(int(time.time()) - 1)}
    with suppress(OSError):
        Path(path).write_text(json.dumps({"message": {"message": message, "extraInfo": details}}))


@contextmanager
def _first_to_fail() -> Iterator[bool]:
    """Yield whether this rank is its node's first to fail. The others wait for its block's end."""
    store = None
    is_first = True
    # Each node has a log of its own.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    key = f"seqtool/failure/{attempt}/{os.environ.get('GROUP_RANK')}"
    if launched_size() > 1 and under_torchrun():
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        with suppress(RuntimeError):  # The store's node may be the one that failed.
            port = int(os.environ["MASTER_PORT"])
            store = TCPStore(os.environ["MASTER_ADDR"], port, timeout=timedelta(seconds=5))
            is_first = store.add(key, 1) == 1
    yield is_first
    if store is None:
        return
    with suppress(RuntimeError):
        if is_first:
            store.set(f"{key}/said", "")
        else:  # torchrun ends all ranks as soon as one leaves.
            store.wait([f"{key}/said"])
