"""Several command lines in one launch: `torchrun -m tests.scale.driver <a JSON list>`."""

import json
import sys

from seqtool.cli.main import run
from seqtool.cli.process import prepare_process
from seqtool.runtime.world import leave_world

if __name__ == "__main__":
    prepare_process()
    for command in json.loads(sys.argv[1]):
        if code := run(command):
            sys.exit(code)
    leave_world()
