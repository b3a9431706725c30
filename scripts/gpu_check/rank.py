"""One rank under torchrun. It runs a JSON list of command lines, to import and compile once."""

import json
import sys

import torch.distributed as dist

from seqtool.cli.main import run

if __name__ == "__main__":
    for arguments in json.loads(sys.argv[1]):
        code = run(arguments)
        if code:
            sys.exit(code)
    dist.destroy_process_group()
