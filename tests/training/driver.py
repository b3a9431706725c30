"""Run several command lines in one launch of torchrun, to import torch only once.

The argument is a JSON list of {"argv", "code", "fault"}. A fault strikes the last rank alone.
"""

import gc
import json
import os
import signal
import sys
from contextlib import nullcontext
from unittest.mock import patch

from seqtool.cli.main import run
from seqtool.cli.process import prepare_process
from seqtool.runtime.world import launched_rank, launched_size, leave_world
from seqtool.training.optimizer import Optimizer
from seqtool.training.schedule import Schedule


def sigterm_in_step_2():
    lr = Schedule.lr

    def signalling(self, step):
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return lr(self, step)

    return patch.object(Schedule, "lr", signalling)


def nan_gradient():
    gradient_norm = Optimizer.gradient_norm

    def spoiling(self):
        self._local_gradients()[-1].view(-1)[0] = float("nan")
        return gradient_norm(self)

    return patch.object(Optimizer, "gradient_norm", spoiling)


if __name__ == "__main__":
    prepare_process()
    gc.freeze()
    for case in json.loads(sys.argv[1]):
        struck = case.get("fault") and launched_rank() == launched_size() - 1
        with globals()[case["fault"]]() if struck else nullcontext():
            code = run(case["argv"])
        assert code == case.get("code", 0), (code, case)
    leave_world()
