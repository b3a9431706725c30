"""Run a sweep through submitit: what each task of a job does, and what the submitter shows.

Hydra hands back only the result of a job's first task, so that task speaks for all of them.
"""

from __future__ import annotations

import atexit
import io
import os
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus

from seqtool.cli.failures import explained, report
from seqtool.cli.process import prepare_process
from seqtool.errors import ConfigError, RunError, SeqtoolError
from seqtool.messages import printable, warn
from seqtool.runtime.files import atomic_write
from seqtool.runtime.stop import Stopped, deferred_stops
from seqtool.runtime.world import LOOPBACK, LostRanks, launched_size, leave_world

_WATCH_SECONDS = 2  # between two looks for another rank's failure
_GRACE_SECONDS = 5  # for a rank to notice that failure by itself


@dataclass
class Outcome:
    """An outcome is what a submitted job hands back."""

    arguments: list[str]
    folder: Path
    code: int = 1
    stdout: str = ""
    failure: str | None = None  # the rank, its message and its log


def check_launcher(target: str, sweeping: bool) -> None:
    """Refuse a command line that the launcher of class `target` could not submit."""
    if launched_size() > 1:
        raise ConfigError(
            "Under torchrun each rank would submit the whole sweep. Run it without torchrun, "
            "and set the ranks of a job with hydra.launcher.tasks_per_node."
        )
    if not sweeping:
        raise ConfigError("hydra/launcher submits only sweeps. Add -m, also for a single job.")
    if target.endswith("SlurmLauncher") and not (shutil.which("sbatch") and shutil.which("srun")):
        raise ConfigError(
            "There is no sbatch or srun here. Submit from a node of a SLURM cluster, "
            "or leave out hydra/launcher to run the sweep on this machine."
        )


@contextmanager
def explained_failures() -> Iterator[None]:
    """Put into words what can go wrong while the block submits jobs and waits for them."""
    from submitit.core.utils import FailedJobError, UncompletedJobError

    try:
        yield
    except KeyboardInterrupt:
        warn("Jobs that were submitted go on: `scancel` ends them.")
        raise
    except UncompletedJobError as error:
        if isinstance(error, FailedJobError) and "failed during processing" not in str(error):
            raise ConfigError(f"SLURM refused the sweep:\n{str(error).strip()}") from error
        raise RunError(
            f"A job ended without a result. It was cancelled or killed, or could not start.\n"
            f"{_gist(str(error))}\nOther jobs go on. Run again with the same output.dir to resume."
        ) from error


def show(outcome: Outcome, number: int) -> None:
    """Print what the job of this number would have printed if it had run here."""
    print(outcome.stdout, end="", flush=True)
    if outcome.failure:
        print(f"Job #{number} failed {printable(outcome.failure)}", file=sys.stderr)


def _gist(message: str) -> str:
    """Shorten submitit's message, which names the job and its state and then quotes a whole log."""
    lines = message.strip().splitlines()
    if "has not produced" in message:
        return " ".join(lines[:2])
    return "\n".join(lines[-7:])


@contextmanager
def as_task(arguments: list[str], folder: Path) -> Iterator[Outcome]:
    """Run the block as one rank of the job that has these arguments and this folder.

    The block sets the outcome's `code`. If it raises, the error goes into the outcome instead.
    """
    import submitit

    job = submitit.JobEnvironment()
    _export_ranks(job)
    prepare_process()
    warning = signal.Signals[f"SIG{job.USR_SIG}"]  # SLURM sends it before the time limit.
    submitits_handler = signal.getsignal(warning)
    stdout = io.StringIO()
    outcome = Outcome(arguments, folder)
    # Signals are deferred from the start, as submitit's handler would requeue and save nothing.
    with deferred_stops(impatient=False) as stop:
        try:
            with redirect_stdout(stdout), _ending_with_others(job, arguments, folder):
                yield outcome
            leave_world()
        except Exception as error:
            if isinstance(error, Stopped) and warning in (error.signal_number, stop.signal_number):
                outcome.code, outcome.failure = _requeue(job, submitits_handler, warning)
            else:
                outcome.code, outcome.failure = _fail(job, error)
    outcome.stdout = stdout.getvalue()
    print(outcome.stdout, end="", flush=True)
    # submitit stores the outcome and then exits with 0, which SLURM would call success.
    if outcome.code:
        atexit.register(os._exit, outcome.code)


@contextmanager
def _ending_with_others(job: Any, arguments: list[str], folder: Path) -> Iterator[None]:
    """End this task soon after another has failed, and with that one's message.

    A rank that waits in NCCL does not notice that another has gone, and no signal interrupts it.
    """
    done = threading.Event()
    if job.num_tasks > 1:
        watcher = threading.Thread(
            target=_watch_for_failures,
            args=(job, done, arguments, folder),
            name="seqtool-failures",
            daemon=True,
        )
        watcher.start()
    try:
        yield
    finally:
        done.set()


def _watch_for_failures(
    job: Any, done: threading.Event, arguments: list[str], folder: Path
) -> None:
    from submitit.core.utils import cloudpickle_dump, temporary_save_path

    first = None
    while first is None:
        if done.wait(_WATCH_SECONDS):
            return
        first = _first_failure(job)
    code, failure = first
    if code > 128 or done.wait(_GRACE_SECONDS):  # After a stop signal, each rank saves first.
        return
    try:
        print(f"The job failed {failure}", file=sys.stderr, flush=True)
        # This is what submitit would store if the task returned.
        returned = JobReturn(overrides=arguments, status=JobStatus.COMPLETED)
        returned.return_value = Outcome(arguments, folder, code, failure=failure)
        with temporary_save_path(job.paths.result_pickle) as path:
            cloudpickle_dump(("success", returned), path)
    finally:
        os._exit(code)


def _export_ranks(job: Any) -> None:
    """Set the environment variables by which the job's tasks find each other as ranks."""
    from submitit.helpers import TorchDistributedEnvironment

    TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
    if job.num_nodes == 1:
        os.environ["MASTER_ADDR"] = LOOPBACK
        if sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # Where SLURM does not bind tasks to cores, each would start a thread for every core.
    os.environ.setdefault("OMP_NUM_THREADS", os.environ.get("SLURM_CPUS_PER_TASK", "1"))


def _requeue(job: Any, submitits_handler: Any, warning: int) -> tuple[int, str | None]:
    """Requeue the job. Its first task exits with no result, so the submitting command waits on."""
    from submitit.core.utils import UncompletedJobError

    print("Warned by SLURM. Progress is saved.", file=sys.stderr, flush=True)
    try:
        submitits_handler(warning, None)  # On the first task this requeues the job, and exits.
    except UncompletedJobError:
        message = (
            "Out of time, with no requeue left (hydra.launcher.max_num_timeout). "
            "Progress is saved: run again with the same output.dir to go on."
        )
        return _fail(job, RunError(message))
    return 0, None  # A cluster may kill a job's other tasks when one exits with an error.


def _fail(job: Any, error: Exception) -> tuple[int, str]:
    """Log the error, and return the exit code and the message of the rank that failed first."""
    if isinstance(error, SeqtoolError | OSError):
        error = explained(error)
        code = report(error)
        message = str(error)
    else:  # This is a bug, whose traceback belongs in the log.
        traceback.print_exception(error)
        code = 1
        message = f"{type(error).__name__}: {error}"
    failure = f"on rank {job.global_rank}: {message}\nIts log is {job.paths.stderr}"
    if isinstance(error, LostRanks):
        return _first_failure(job) or (code, failure)
    path = Path(job.paths.folder, _failure_name(job, str(job.global_rank)))
    with suppress(OSError), atomic_write(path) as file:
        file.write(f"{code} {failure}")
    return code, failure


def _first_failure(job: Any) -> tuple[int, str] | None:
    """Return the exit code and the message that a failed rank has left, if there is one."""
    with suppress(OSError):
        for path in sorted(Path(job.paths.folder).glob(_failure_name(job, "*"))):
            code, _, text = path.read_text("utf-8").partition(" ")
            if code.isdigit():
                return int(code), text
    return None


def _failure_name(job: Any, rank: str) -> str:
    """Name a rank's failure file. A requeued job has the same id, so the attempt is in the name."""
    attempt = os.environ.get("SLURM_RESTART_COUNT", "0")
    return f"{job.job_id}_{rank}_failure_{attempt}.txt"
