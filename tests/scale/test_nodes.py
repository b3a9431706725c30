"""Faults that only several nodes or NCCL bring, acted out by ranks on one machine."""

import os
import socket
import subprocess
import sys
from functools import partial

from tests import field
from tests.scale.launch import forked, succeeds

# Rank 0 waits as it would in NCCL, and does not notice that rank 1 has failed.
STUCK_JOB = """
import os, sys, time
from pathlib import Path

import submitit

from seqtool.cli.slurm import as_task
from seqtool.errors import DataError

def work(folder):
    with as_task([], folder) as outcome:
        if os.environ["RANK"] == "1":
            raise DataError("rows.jsonl, line 3 is not JSON")
        time.sleep(600)
    return outcome

executor = submitit.LocalExecutor(sys.argv[1])
executor.update_parameters(tasks_per_node=2, timeout_min=5)
first = executor.submit(work, Path(sys.argv[1])).task(0).result()
print(first.return_value.code, first.return_value.failure)
"""


def on_host(name, interface):
    """A fault: this rank's host has that name. Neither name that is used here needs a look-up."""
    socket.gethostname = lambda: name
    if not interface:
        del os.environ["GLOO_SOCKET_IFNAME"]


def test_a_host_name_that_resolves_to_loopback_is_named(tmp_path):
    def hosts(interface):
        return {rank: partial(on_host, f"127.0.0.{rank + 1}", interface) for rank in (0, 1)}

    model = f"model={field.models() / 'base'}"
    command = "eval-ppl", f"+data={field.DOCS}", model, f"output.dir={tmp_path}"
    for outcome in forked(2, *command, faults=hosts(interface=False)):
        assert outcome.code == 2 and "Set GLOO_SOCKET_IFNAME" in outcome.stderr, outcome.stderr
    succeeds(2, *command, faults=hosts(interface=True))


def test_a_stuck_rank_ends_with_the_message_of_the_one_that_failed(tmp_path):
    command = [sys.executable, "-c", STUCK_JOB, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.startswith("2 on rank 1: rows.jsonl, line 3 is not JSON"), done.stderr
