"""An expected failure is a few plain lines on stderr and an exit code."""

from __future__ import annotations

import errno
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from seqtool.errors import RunError, SeqtoolError
from seqtool.runtime.stop import Stopped
from seqtool.runtime.world import launched_rank, launched_size, under_torchrun

DEBUG = "SEQTOOL_DEBUG"  # set it for tracebacks and the libraries' warnings


def reported(work: Callable[[], int]) -> int:
    """The exit code of `work`. An unexpected error is a bug, and keeps its traceback."""
    try:
        return work()
    except SystemExit as leaving:
        return leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except KeyboardInterrupt:
        _say_once("Interrupted.")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `seqtool ... | head`; Python would complain again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (SeqtoolError, OSError) as error:
        if os.environ.get(DEBUG):
            raise
        return report(explained(error))


def report(error: SeqtoolError) -> int:
    from seqtool.messages import printable

    rank = f" on rank {launched_rank()}" if launched_size() > 1 else ""
    label = "" if isinstance(error, Stopped) else f"Error{rank}: "
    _say_once(label + printable(str(error)))
    return error.exit_code


def explained(error: SeqtoolError | OSError) -> SeqtoolError:
    if isinstance(error, SeqtoolError):
        return error
    place = f"{error.filename}: " if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RunError(
            f"{place}the disk is full ({error.strerror}). What was saved before is kept: "
            "free some space, and run again with the same output.dir."
        )
    return RunError(f"{place}{error.strerror or error}")


def _say_once(message: str) -> None:
    """Print from only the first rank of a node, as most failures strike all ranks alike."""
    with _turn_to_speak() as first:
        if not first:
            return
        print(message, file=sys.stderr, flush=True)
        # torchrun ends with a long report, whose last lines quote this file.
        if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
            # The earliest whole second marks the root cause, and the other ranks follow within one.
            details = {"py_callstack": message, "timestamp": str(int(time.time()) - 1)}
            with suppress(OSError):
                Path(path).write_text(
                    json.dumps({"message": {"message": message, "extraInfo": details}})
                )


@contextmanager
def _turn_to_speak() -> Iterator[bool]:
    store, first = None, True
    key = f"seqtool/failure/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    if launched_size() > 1 and under_torchrun():
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        with suppress(RuntimeError):  # the store's node may be the one that failed
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store = TCPStore(*address, timeout=timedelta(seconds=5))
            # Each node has a log of its own.
            key += f"/{os.environ.get('GROUP_RANK')}"
            first = store.add(key, 1) == 1
    yield first
    with suppress(RuntimeError):
        if store is not None and first:
            store.set(f"{key}/said", "")
        elif store is not None:  # torchrun ends all ranks as soon as one leaves
            store.wait([f"{key}/said"])
