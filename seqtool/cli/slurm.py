"""Sweeps through submitit: what each task of a job does, and what the submitting command shows.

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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus

from seqtool.cli.failures import explained, report
from seqtool.cli.process import prepare_process
from seqtool.errors import ConfigError, RunError, SeqtoolError
from seqtool.runtime.files import atomic_write
from seqtool.runtime.stop import Stopped, deferred_stops
from seqtool.runtime.world import LOOPBACK, LostRanks, launched_size, leave_world

_WATCH_SECONDS = 2  # between two looks for another rank's failure
_GRACE_SECONDS = 5  # for a rank to notice that failure by itself


@dataclass(frozen=True)
class Outcome:
    code: int
    stdout: str
    failure: str | None
    folder: Path  # the job's


def check_launcher(target: str, sweeping: bool) -> None:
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


def submit(sweep: Callable[[], list[Outcome]], number_of: Callable[[int], int]) -> list[int]:
    """Wait for the jobs that `sweep` submits, show what they say, and return their exit codes.

    `number_of` gives the number of a job's folder from its place in the sweep.
    """
    from submitit.core.utils import FailedJobError, UncompletedJobError

    from seqtool.messages import printable

    try:
        outcomes = sweep()
    except KeyboardInterrupt:
        print("Jobs that were submitted go on: `scancel` ends them.", file=sys.stderr)
        raise
    except UncompletedJobError as error:
        if isinstance(error, FailedJobError) and "failed during processing" not in str(error):
            raise ConfigError(f"SLURM refused the sweep:\n{str(error).strip()}") from error
        raise RunError(
            f"A job ended without a result. It was cancelled or killed, or could not start.\n"
            f"{_gist(str(error))}\nOther jobs go on. Run again with the same output.dir to resume."
        ) from error
    for at, outcome in enumerate(outcomes):
        print(outcome.stdout, end="", flush=True)
        if outcome.failure:
            print(f"Job #{number_of(at)} failed {printable(outcome.failure)}", file=sys.stderr)
    return [outcome.code for outcome in outcomes]


def _gist(message: str) -> str:
    """submitit's message names the job and its state, then quotes a whole log."""
    lines = message.strip().splitlines()
    return " ".join(lines[:2]) if "has not produced" in message else "\n".join(lines[-7:])


def run_task(work: Callable[[], int], overrides: list[str], folder: Path) -> Outcome:
    """Do `work` as one rank of the job that has these overrides and this folder."""
    import submitit

    job = submitit.JobEnvironment()
    _export_ranks(job)
    prepare_process()
    warning = job._usr_sig()
    requeue = signal.getsignal(warning)
    stdout = io.StringIO()
    # From the start: submitit's own handler would requeue at once, and save nothing.
    with deferred_stops(impatient=False) as stop:
        try:
            with redirect_stdout(stdout), _ending_with_others(job, overrides, folder):
                code, failure = work(), None
            leave_world()
        except Exception as error:
            stopped_by = error.signal_number if isinstance(error, Stopped) else 0
            warned = stopped_by and warning in (stopped_by, stop.signal_number)
            code, failure = _requeue(job, requeue, warning) if warned else _fail(job, error)
    print(stdout.getvalue(), end="", flush=True)
    if code:  # submitit stores the outcome and then exits with 0, which SLURM would call success
        atexit.register(os._exit, code)
    return Outcome(code, stdout.getvalue(), failure, folder)


@contextmanager
def _ending_with_others(job: Any, overrides: list[str], folder: Path) -> Iterator[None]:
    """End this task soon after another has failed, and with that one's message.

    A rank that waits in NCCL does not notice that another has gone, and no signal interrupts it.
    """
    done = threading.Event()

    def watch() -> None:
        from submitit.core.utils import cloudpickle_dump, temporary_save_path

        first = None
        while first is None:
            if done.wait(_WATCH_SECONDS):
                return
            first = _first_failure(job)
        code, failure = first
        if code > 128 or done.wait(_GRACE_SECONDS):  # after a stop signal, each rank saves first
            return
        try:
            print(f"The job failed {failure}", file=sys.stderr, flush=True)
            # This is what submitit would store if the task returned.
            returned = JobReturn(overrides=overrides, status=JobStatus.COMPLETED)
            returned.return_value = Outcome(code, "", failure, folder)
            with temporary_save_path(job.paths.result_pickle) as path:
                cloudpickle_dump(("success", returned), path)
        finally:
            os._exit(code)

    if job.num_tasks > 1:
        threading.Thread(target=watch, name="seqtool-failures", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _export_ranks(job: Any) -> None:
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
        submitits_handler(warning, None)  # on the first task it requeues the job, and exits
    except UncompletedJobError:
        message = (
            "Out of time, with no requeue left (hydra.launcher.max_num_timeout). "
            "Progress is saved: run again with the same output.dir to go on."
        )
        return _fail(job, RunError(message))
    return 0, None  # a cluster may kill a job's other tasks when one exits with more


def _fail(job: Any, error: Exception) -> tuple[int, str]:
    """Log the error. The exit code and message are those of the rank that failed first."""
    if isinstance(error, SeqtoolError | OSError):
        error = explained(error)
        code, message = report(error), str(error)
    else:  # a bug, whose traceback belongs in the log
        traceback.print_exception(error)
        code, message = 1, f"{type(error).__name__}: {error}"
    failure = f"on rank {job.global_rank}: {message}\nIts log is {job.paths.stderr}"
    if isinstance(error, LostRanks):
        return _first_failure(job) or (code, failure)
    path = Path(job.paths.folder, _failure_name(job, str(job.global_rank)))
    with suppress(OSError), atomic_write(path) as file:
        file.write(f"{code} {failure}")
    return code, failure


def _first_failure(job: Any) -> tuple[int, str] | None:
    """The exit code and message that a failed rank has left."""
    with suppress(OSError):
        for path in sorted(Path(job.paths.folder).glob(_failure_name(job, "*"))):
            code, _, text = path.read_text("utf-8").partition(" ")
            if code.isdigit():
                return int(code), text
    return None


def _failure_name(job: Any, rank: str) -> str:
    """A requeued job has the same id, and must not meet its last attempt's failures."""
    attempt = os.environ.get("SLURM_RESTART_COUNT", "0")
    return f"{job.job_id}_{rank}_failure_{attempt}.txt"
