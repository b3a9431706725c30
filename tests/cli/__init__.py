"""Run the command line inside the test's process, which saves importing torch each time."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

TORCHRUN = [sys.executable, str(Path(__file__).parents[2] / "scripts" / "loopback_torchrun.py")]


class Outcome(NamedTuple):
    code: int
    stdout: str
    stderr: str


def seqtool(*arguments):
    from seqtool.cli.main import run

    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        code = run([str(argument) for argument in arguments])
    return Outcome(code, stdout.getvalue(), stderr.getvalue())


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]
