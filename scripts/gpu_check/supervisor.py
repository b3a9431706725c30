"""Run one part's process within its time limit, and keep the report up to date meanwhile."""

from __future__ import annotations

import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from scripts.bench.markdown import progress
from scripts.gpu_check.clone import environment
from scripts.gpu_check.findings import PROCESS, Finding, Findings
from scripts.gpu_check.report import write_report


def supervise(part: str, command: list[str], clone: Path, output: Path, limit: float) -> None:
    findings, log = Findings(output, part), output / f"{part}.log"
    findings.path.unlink(missing_ok=True)
    findings.add(Finding(PROCESS))
    progress(part)
    started = time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            cwd=clone,
            env=environment(clone),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )
    try:
        while process.poll() is None and time.monotonic() - started < limit:
            write_report(output)
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
    finally:
        code = process.poll()
        if code is None:
            _kill_tree(process)

    seconds = f"{time.monotonic() - started:.0f}"
    finding = Finding(PROCESS, "passed", figures={"Seconds": seconds})
    if code != 0:
        cause = f"ended at its limit of {limit} s" if code is None else f"exit status {code}"
        tail = log.read_text(errors="replace")[-2000:]
        finding.status, finding.why = "failed", f"{cause}. The end of {log.name}:\n{tail}"
    findings.add(finding)
    write_report(output)


def _kill_tree(process: subprocess.Popen[bytes]) -> None:
    """Not by process group: torchrun gives each rank one of its own."""
    parent = psutil.Process(process.pid)
    for member in [parent, *parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
