"""Run seqtool in real processes: under torchrun, or as forked ranks, which start far sooner."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from seqtool.cli.main import main
from seqtool.cli.process import prepare_process
from seqtool.runtime.world import leave_world
from tests.cli import TORCHRUN, Outcome, seqtool
from tests.ranks import exit_codes

PATIENCE = 600  # seconds until a test calls it a hang


@contextmanager
def torchrun_started(ranks, *arguments, cwd=None):
    command = [*TORCHRUN, f"--nproc-per-node={ranks}", "-m", "seqtool"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, *map(str, arguments)], cwd=cwd, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()  # torchrun ends its ranks


def torchrun(ranks, *arguments, **options):
    with torchrun_started(ranks, *arguments, **options) as process:
        stdout, stderr = process.communicate(timeout=PATIENCE)
    return Outcome(process.returncode, stdout, stderr)


def forked(size, *arguments, faults=None, env=None, program=main):
    """Each rank's Outcome of one command line. `faults` maps a rank to a function to run first."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {**os.environ, **(env or {}), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared["WORLD_SIZE"] = str(size)
    with tempfile.TemporaryDirectory() as name:
        logs = [Path(name, str(rank)) for rank in range(size)]
        argv, faults = list(map(str, arguments)), faults or {}
        calls = [
            (program, shared | {"RANK": str(rank)}, argv, faults.get(rank), log)
            for rank, log in enumerate(logs)
        ]
        codes = exit_codes(_rank, calls, PATIENCE)
        assert None not in codes, "a rank hangs"
        return [
            Outcome(code, *(log.with_suffix(suffix).read_text() for suffix in (".out", ".err")))
            for code, log in zip(codes, logs, strict=True)
        ]


def _without_hydra():
    """Do what `main` does, through `tests.cli.seqtool`."""
    prepare_process()
    outcome = seqtool(*sys.argv[1:])
    sys.stdout.write(outcome.stdout)
    sys.stderr.write(outcome.stderr)
    if outcome.code == 0:
        leave_world()
    sys.exit(outcome.code)


def succeeds(size, *arguments, program=_without_hydra, **options):
    """Rank 0's Outcome of a command that every rank finishes.

    As in `tests.cli.seqtool`, a plain command skips Hydra. `program=main` is the whole program.
    """
    outcomes = forked(size, *arguments, program=program, **options)
    assert [o.code for o in outcomes] == [0] * size, "\n".join(o.stderr for o in outcomes)
    return outcomes[0]


def all_succeed(size, commands):
    """Run commands in turn on the same ranks. Here too, plain ones skip Hydra."""
    succeeds(size, program=partial(_run_all, commands))


def _run_all(commands):
    prepare_process()
    for command in commands:
        outcome = seqtool(*command)
        assert outcome.code == 0, f"{command}\n{outcome.stderr}"
    leave_world()


def _rank(program, env, arguments, fault, log):
    import torch

    # After a fork, torch makes its thread pool anew, and fails if two threads ask for it at once.
    torch.set_num_threads(torch.get_num_threads())
    os.environ.update(env)
    for descriptor, suffix in [(1, ".out"), (2, ".err")]:
        os.dup2(os.open(log.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
    if fault is not None:
        fault()
    sys.argv = ["seqtool", *arguments]
    program()


def before_batch(number, action):
    """A fault: call `action` when this rank comes to its batch `number`, counted from 1."""
    from seqtool.engine.engine import Engine

    score, calls = Engine.score, iter(range(1, sys.maxsize))

    def watched(*arguments, **options):
        if next(calls) == number:
            action()
        return score(*arguments, **options)

    Engine.score = watched


def signal_at_batch(number, signal_number):
    before_batch(number, lambda: os.kill(os.getpid(), signal_number))


def kill_at_moment(batch, seconds):
    """A fault: SIGKILL so long after a batch, in whatever the rank is then doing."""
    timer = threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGKILL])
    before_batch(batch, timer.start)
    before_batch(batch + 12, lambda: time.sleep(PATIENCE))  # a fast machine must not outrun it


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
