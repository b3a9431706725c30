"""Run a plain function in several real processes that form a gloo group on loopback."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from contextlib import chdir
from datetime import timedelta
from functools import cache
from multiprocessing import forkserver
from pathlib import Path

_PROCESSES = multiprocessing.get_context("forkserver")


@cache
def _start_server():
    """Forked from a server that has imported everything, a rank starts at once."""
    _PROCESSES.set_forkserver_preload(["tests.warm_server"])
    with chdir(Path(__file__).parents[1]):  # the server imports from its current folder
        forkserver.ensure_running()


def exit_codes(target, calls, timeout):
    """Run `target` in a process for each of `calls`. One that hangs is killed, and gives None."""
    _start_server()
    processes = [_PROCESSES.Process(target=target, args=arguments) for arguments in calls]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(timeout)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()


def in_ranks(size, function, *arguments, timeout=120):
    """What `function(rank, *arguments)` returns on each rank. It must be importable."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = pickle.dumps((function, arguments))
        codes = exit_codes(
            _rank, [(rank, size, folder, job, timeout) for rank in range(size)], timeout
        )
        errors = [path.read_text() for path in sorted(folder.glob("*.error"))]
        assert not errors, "\n".join(errors)
        assert codes == [0] * size
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(size)]


def _rank(rank, size, folder, job, timeout):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    try:
        dist.init_process_group(
            "gloo", f"file://{folder}/store", timedelta(seconds=timeout), size, rank
        )
        function, arguments = pickle.loads(job)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(rank, *arguments)))
        dist.barrier()
        dist.destroy_process_group()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        raise
