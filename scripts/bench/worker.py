"""A tool's process: a JSON line on stdin calls a method, and one on stdout answers it."""

from __future__ import annotations

import json
import os
import sys
import time
from importlib import import_module


def serve(name: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what libraries print must not mix with the answers
    if name.startswith("seqtool-"):  # These stand for commands. "seqtool" is the Python API.
        from seqtool.cli.process import prepare_process

        prepare_process()  # as seqtool's command line does, before torch is imported
    module = import_module(f"scripts.bench.tools.{name.replace('-', '_')}")
    tool = None
    for line in sys.stdin:
        method, arguments = json.loads(line)
        started, result = time.perf_counter(), None
        if method == "__init__":
            tool = module.Tool(**arguments)
        else:
            result = getattr(tool, method)(**arguments)
        print(json.dumps([result, time.perf_counter() - started]), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
