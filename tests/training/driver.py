"""Run several command lines in one launch of torchrun, to import torch only once.

The first argument is a JSON list of {"argv", "code", "fault"}. A fault strikes the last rank alone.
Then come a working folder and one more command line, with which the program itself ends the launch.
"""

import gc
import json
import os
import signal
import sys
from contextlib import nullcontext
from importlib import import_module
from unittest.mock import patch

from seqtool.cli.main import main
from seqtool.cli.process import prepare_process
from seqtool.runtime.world import launched_rank, launched_size
from tests.cli import command_line, seqtool


def sigterm_in_step_2():
    from seqtool.training.schedule import Schedule

    lr = Schedule.lr

    def signalling(self, step):
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return lr(self, step)

    return patch.object(Schedule, "lr", signalling)


def nan_gradient():
    from seqtool.training.optimizer import Optimizer

    gradient_norm = Optimizer.gradient_norm

    def spoiling(self):
        self._local_gradients()[-1].view(-1)[0] = float("nan")
        return gradient_norm(self)

    return patch.object(Optimizer, "gradient_norm", spoiling)


def run_case(case):
    """A failure goes through the whole program. Other plain commands skip Hydra."""
    run = command_line if case.get("fault") else seqtool
    struck = case.get("fault") and launched_rank() == launched_size() - 1
    with globals()[case["fault"]]() if struck else nullcontext():
        outcome = run(*case["argv"])
    sys.stderr.write(outcome.stderr)
    assert outcome.code == case.get("code", 0), (outcome.code, case)


if __name__ == "__main__":
    _, cases, folder, *last = sys.argv
    prepare_process()
    import_module("seqtool.training.trainer")
    gc.freeze()
    for case in json.loads(cases):
        run_case(case)
    os.chdir(folder)
    sys.argv = ["seqtool", *last]
    main()
