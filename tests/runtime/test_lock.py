"""The folder's lock, with and without flock. Holders are real processes on "another node"."""

import errno
import fcntl
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from seqtool.errors import ConfigError
from seqtool.runs import lock
from seqtool.runtime.world import World

LEASE = 1.0
HOLDER = f"""
import errno, fcntl, pathlib, socket, sys
socket.gethostname = lambda: "another-node"
def no_flock(*given):
    raise OSError(errno.ENOSYS, "Function not implemented")
if sys.argv[2] == "lease":
    fcntl.flock = no_flock
from seqtool.runs import lock
from seqtool.runtime import world
lock._LEASE_SECONDS = {LEASE}
with lock.lock_run_dir(pathlib.Path(sys.argv[1]), world.World()):
    print("holding", flush=True)
    sys.stdin.read()
"""


@contextmanager
def held(folder, kind):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLDER, folder, kind], text=True, **pipes) as job:
        try:
            assert job.stdout.readline() == "holding\n", job.stderr.read()
            yield job
        finally:
            job.kill()


@pytest.fixture(params=[errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK], ids=errno.errorcode.get)
def no_flock(request, monkeypatch):
    def fail(*given):
        raise OSError(request.param, "no flock here")

    monkeypatch.setattr(fcntl, "flock", fail)
    monkeypatch.setattr(lock, "_LEASE_SECONDS", LEASE)


def test_a_killed_jobs_lease_runs_out(tmp_path, no_flock, caplog):
    with held(tmp_path, "lease"):
        assert lock.in_use(tmp_path)
    assert "another-node" in (tmp_path / ".lease").read_text()
    with lock.lock_run_dir(tmp_path, World()):
        assert "another-node" not in (tmp_path / ".lease").read_text()
    assert "Waiting up to" in caplog.text and not lock.in_use(tmp_path)


@pytest.mark.parametrize("no_flock", [errno.ENOSYS], indirect=True)
def test_a_live_jobs_lease_holds_and_a_suspended_job_gives_way(tmp_path, no_flock):
    with held(tmp_path, "lease") as job:
        with pytest.raises(ConfigError, match="in use"), lock.lock_run_dir(tmp_path, World()):
            pass
        job.send_signal(signal.SIGSTOP)
        with lock.lock_run_dir(tmp_path, World()):
            job.send_signal(signal.SIGCONT)
            assert job.wait(60) == 1 and "has lost" in job.stderr.read()


def test_a_requeued_job_waits_for_its_last_attempts_flock(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with held(tmp_path, "flock") as job:
        monkeypatch.setattr("logging.Logger.warning", lambda *_: job.kill())
        with lock.lock_run_dir(tmp_path, World()):
            assert job.wait(60) == -signal.SIGKILL and lock.in_use(tmp_path)
