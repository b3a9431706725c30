"""`python -m seqtool.lm_eval` for a forked process, which must not have imported that module."""

import runpy
from functools import partial
from unittest.mock import patch


def run():
    from lm_eval.tasks import TaskManager

    # lm-eval takes seconds to list its own tasks and the installed packages. Neither is needed.
    with (
        patch("lm_eval.evaluator.add_env_info"),
        patch("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False)),
    ):
        runpy.run_module("seqtool.lm_eval", run_name="__main__", alter_sys=True)
