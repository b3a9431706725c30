"""Every command on one shape of model. They share this process, and so its compiled kernels."""

from __future__ import annotations

import io
import json
import math
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from scripts.gpu_check.commands import Commands
from scripts.gpu_check.findings import Findings, require
from scripts.gpu_check.settings import Settings
from seqtool.cli import main


def seqtool(arguments: list[str]) -> str:
    """What the command line prints as its result."""
    print("seqtool", *arguments)
    try:
        with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
            code = main.run(arguments)
    finally:
        print(stderr.getvalue(), stdout.getvalue(), file=sys.stderr)
    require(code == 0, f"It ended with status {code}:\n{stderr.getvalue()[-2000:]}")
    return stdout.getvalue()


def run(settings: Settings, findings: Findings) -> None:
    with TemporaryDirectory(dir=".") as folder:
        commands = Commands(settings.part, settings, Path(folder).resolve())
        before, adamw = commands.evaluate(), commands.adamw()
        after = commands.evaluate("eval-ppl after AdamW", commands.output(adamw.name) / "model")
        first = [commands.collate_check(), commands.score(), before, commands.sft(), commands.dpo()]
        for command in [*first, adamw, after]:
            with findings.checking(command.name) as figures:
                seqtool(command.arguments)
                command.judge(figures)
        with findings.checking("compare"):
            _compare(commands.output(before.name), commands.output(after.name))


def _compare(*runs: Path) -> None:
    """Both runs' losses have been held against plain transformers."""
    (comparison,) = json.loads(seqtool(["compare", *map(str, runs), "--json"]))["comparisons"]
    before, after = (json.loads((run / "results.json").read_bytes())["overall"] for run in runs)
    expected, (low, high) = after["loss"] - before["loss"], comparison["loss_difference_ci"]
    require(
        math.isclose(comparison["loss_difference"], expected) and low < expected < high,
        f"The losses differ by {expected}, not {comparison['loss_difference']} ({low} to {high}).",
    )
