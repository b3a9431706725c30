"""Scoring and training on two ranks, in each way of splitting the work."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from scripts.gpu_check.commands import Commands
from scripts.gpu_check.findings import Finding, Findings, require
from scripts.gpu_check.settings import Settings

_TORCHRUN = [sys.executable, "-m", "scripts.loopback_torchrun", "--nproc-per-node=2"]


def run(settings: Settings, findings: Findings) -> None:
    if settings.on_gpu and torch.cuda.device_count() < 2:
        findings.add(Finding("data, fsdp and sp2", "skipped", "not run, as they need two GPUs"))
        return
    with TemporaryDirectory(dir=".") as folder:
        commands = Commands("llama", settings, Path(folder).resolve())
        chosen = [commands.score(), commands.sft(), commands.dpo()]
        for parallel in ("data", "fsdp", "sp2"):
            options = [f"parallel={parallel}", "parallel.timeout=150"]
            lines, together = [[*command.arguments, *options] for command in chosen], False
            with findings.checking(f"{parallel}: torchrun"):
                _launch(lines)
                together = True
            for command, line in zip(chosen, lines, strict=True):
                with findings.checking(f"{parallel}: {command.name}") as figures:
                    if not together:  # One failed command must not keep the others from running.
                        _launch([line])
                    command.judge(figures)
                shutil.rmtree(commands.output(command.name), ignore_errors=True)


def _launch(command_lines: list[list[str]]) -> None:
    command = [*_TORCHRUN, "-m", "scripts.gpu_check.rank", json.dumps(command_lines)]
    code = subprocess.run(command).returncode
    require(code == 0, f"It ended with status {code}. See ranks.log.")
