"""An expected failure is a few plain lines on stderr and an exit code."""

from __future__ import annotations

import errno
import os
import signal
import sys
from collections.abc import Callable

from seqtool.errors import RunError, SeqtoolError
from seqtool.runtime.stop import Stopped
from seqtool.runtime.world import launched_rank, launched_size

DEBUG = "SEQTOOL_DEBUG"  # set it for tracebacks and the libraries' warnings


def reported(work: Callable[[], int]) -> int:
    """The exit code of `work`. An unexpected error is a bug, and keeps its traceback."""
    try:
        return work()
    except SystemExit as leaving:
        return leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `seqtool ... | head`; Python would complain again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (SeqtoolError, OSError) as error:
        if os.environ.get(DEBUG):
            raise
        return report(error if isinstance(error, SeqtoolError) else _explain(error))


def report(error: SeqtoolError) -> int:
    from seqtool.report.terminal import printable

    rank = f" on rank {launched_rank()}" if launched_size() > 1 else ""
    if not isinstance(error, Stopped):
        sys.stderr.write(f"Error{rank}: {printable(str(error))}\n")
    elif launched_rank() == 0:
        sys.stderr.write(f"{error}\n")
    sys.stderr.flush()
    return error.exit_code


def _explain(error: OSError) -> RunError:
    place = f"{error.filename}: " if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RunError(
            f"{place}the disk is full ({error.strerror}). What was saved before is kept: "
            "free some space, and run again with the same output.dir."
        )
    return RunError(f"{place}{error.strerror or error}")
