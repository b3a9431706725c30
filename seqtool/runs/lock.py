"""Allow one run at a time in a folder, without letting a killed run block the next.

The system frees a killed run's flock. Where a file system has none, as Lustre often does, a run
holds a lease instead: it keeps touching a file, and loses the folder once it has stopped doing so.
"""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, LeaseCompromise, SoftFileLease, Timeout

from seqtool.errors import ConfigError, end_process
from seqtool.messages import say, warn
from seqtool.runtime.stop import Stopped, deferred_stops
from seqtool.runtime.world import World, was_restarted

_LEASE_SECONDS = 60  # All releases must agree on it, or filelock refuses.
_RESTART_SECONDS = 120  # NFS frees a lost node's flock after 90 seconds.
_NO_FLOCK = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK)


@contextmanager
def lock_run_dir(folder: Path, world: World) -> Iterator[None]:
    """Every rank calls this, and rank 0 holds the lock."""
    with ExitStack() as stack:

        def acquire() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                lock = _acquired(folder)
            except Timeout:
                raise ConfigError(
                    f"{folder} is in use by another run. Wait for it, or choose another output.dir."
                ) from None
            stack.callback(lock.release)

        world.on_main(acquire)
        yield


@contextmanager
def take_turn(folder: Path, waiting: str) -> Iterator[None]:
    """Hold a folder that runs share, once it is free. `waiting` is said if it is not yet.

    A stop signal ends the wait, so that a job on SLURM is requeued before its time is up.
    """
    folder.mkdir(parents=True, exist_ok=True)

    def acquire(lock: BaseFileLock) -> BaseFileLock:
        try:
            lock.acquire(timeout=0)
        except Timeout:
            _wait_unless_stopped(lock, waiting)
        return lock

    try:
        lock = acquire(_flock(folder))
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        lock = acquire(_lease(folder))
    try:
        yield
    finally:
        lock.release()


def _wait_unless_stopped(lock: BaseFileLock, waiting: str) -> None:
    with deferred_stops() as stop, suppress(Timeout):  # A cancelled wait raises Timeout.
        say(waiting)
        lock.acquire(poll_interval=0.25, cancel_check=lambda: bool(stop.signal_number))
    if stop.signal_number:
        lock.release()  # It may have come free just then.
        raise Stopped(stop.signal_number)


def in_use(folder: Path) -> bool:
    """Say whether a run holds the folder. This does not wait, so even an expired lease counts."""
    try:
        with _flock(folder).acquire(timeout=0):
            return False
    except Timeout:
        return True
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return (folder / ".lease").exists()


def _acquired(folder: Path) -> BaseFileLock:
    """Take the folder's flock, or its lease where the file system has no flock."""
    try:
        # A requeued job may start before its last attempt has let go.
        return _wait_for(_flock(folder), _RESTART_SECONDS if was_restarted() else 0)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    return _wait_for(_lease(folder), 1.5 * _LEASE_SECONDS)


def _lease(folder: Path) -> BaseFileLock:
    return SoftFileLease(folder / ".lease", lease_duration=_LEASE_SECONDS, on_compromise=_give_up)


def _flock(folder: Path) -> BaseFileLock:
    # filelock's own fallback is a marker that never expires if another node wrote it.
    return FileLock(folder / ".lock", fallback_to_soft=False)


def _wait_for(lock: BaseFileLock, seconds: float) -> BaseFileLock:
    try:
        lock.acquire(timeout=0)
    except Timeout:
        if not seconds:
            raise
        warn(
            f"Waiting up to {seconds:.0f} s for {lock.lock_file}, which a killed run may have left."
        )
        lock.acquire(timeout=seconds, poll_interval=0.25)
    return lock


def _give_up(loss: LeaseCompromise) -> None:
    """A job that was suspended can wake to find its folder taken, and must write no more to it."""
    if loss.reason != "refresh-failed":  # A failed refresh is only a slow disk.
        end_process(f"Error: this run has lost {loss.lock_file}, so another may be in its folder.")
