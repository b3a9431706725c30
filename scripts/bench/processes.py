"""The child processes that are measured: a tool's long-lived worker, and seqtool's command line.

Linux counts a parent's peak RSS into its child's, so a script that reports memory imports no torch.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scripts.bench.inputs import MODELS, fetch_model

ROOT = Path(__file__).resolve().parents[2]
PEERS_PYTHON = ROOT / ".venv-peers" / "bin" / "python"
_PEER_TOOLS = ("lm-eval", "minicons", "openvino", "ctranslate2")
_PEER_TOOLS += ("trl", "trl-batches", "trl-rollouts", "trl-step")


@dataclass(frozen=True)
class Usage:
    seconds: float  # from the process's start to its end
    peak_gb: float


def set_threads(threads: int) -> None:
    """For every child, whichever tool it runs."""
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ[name] = str(threads)


class _Child:
    """Its output is shown only if it fails."""

    def __init__(
        self, name: str, command: list[str], *, talks: bool = False, clone: Path = ROOT
    ) -> None:
        self.name = name
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._started = time.perf_counter()
        self._process = subprocess.Popen(
            command,
            cwd=clone,
            env={**os.environ, "HF_HUB_OFFLINE": "1"},  # no time goes to the network
            text=True,
            stdin=subprocess.PIPE if talks else subprocess.DEVNULL,
            stdout=subprocess.PIPE if talks else self._log,
            stderr=self._log,
        )

    def private_gb(self) -> float | None:
        """Return the memory that no file backs, on Linux, or None once the process has ended."""
        for line in Path(f"/proc/{self._process.pid}/status").read_text().splitlines():
            if line.startswith("RssAnon:"):
                return int(line.split()[1]) * 1024 / 1e9
        return None

    def finish(self) -> Usage:
        if self._process.stdin:
            self._process.stdin.close()
        _, status, used = os.wait4(self._process.pid, 0)
        seconds = time.perf_counter() - self._started
        code = self._process.returncode = os.waitstatus_to_exitcode(status)
        with self._log as log:
            if code:
                log.seek(0)
                raise SystemExit(f"{self.name} failed with status {code}:\n{log.read()[-4000:]}")
        return Usage(seconds, used.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)


class Worker(_Child):
    """`Tool(**settings)` of a module in tools/, in a process of its own.

    With another `clone`, both the tool and seqtool are that folder's.
    """

    streams = 1  # how many batches the tool runs at once

    def __init__(self, tool: str, *, clone: Path = ROOT, **settings: Any) -> None:
        command = [_python_of(tool), "-m", "scripts.bench.worker", tool]
        super().__init__(tool, command, talks=True, clone=clone)
        self.call("__init__", **settings)

    def call(self, method: str, **arguments: Any) -> tuple[Any, float]:
        """The method's result, and the seconds that it took inside the worker."""
        assert self._process.stdin and self._process.stdout
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            self.finish()
            raise SystemExit(f"{self.name} ended without an answer.")
        result, seconds = json.loads(line)
        return result, seconds

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.returncode is None:
            self._process.kill()
            self._process.wait()


def _python_of(tool: str) -> str:
    if tool not in _PEER_TOOLS:
        return sys.executable
    if not PEERS_PYTHON.exists():
        raise SystemExit(f"{tool} needs the peers' environment. Run `make peers`.")
    return str(PEERS_PYTHON)


def convert_model(engine: str, model: str, folder: Path) -> None:
    command = [_python_of(engine), "-m", "scripts.bench.convert", engine, model, str(folder)]
    _Child(f"Converting {model} for {engine}", command).finish()


def save_random_models(folder: Path, names: list[str]) -> None:
    """Save each of these shapes of random_models.py under its name in `folder`."""
    fetch_model(MODELS["SmolLM2-135M"])  # They take its tokenizer, and their process is offline.
    command = [sys.executable, "-m", "scripts.bench.random_models", str(folder), *names]
    _Child("Building the random models", command).finish()


def run_seqtool(command: str, data: Path | None, output: Path, *overrides: str) -> Usage:
    return start_seqtool(command, data, output, *overrides).finish()


def run_command(command: str, *flags: str) -> Usage:
    """Run one of the subcommands that take flags instead of a config."""
    return _Child(f"seqtool {command}", [sys.executable, "-m", "seqtool", command, *flags]).finish()


def start_seqtool(command: str, data: Path | None, output: Path, *overrides: str) -> _Child:
    arguments = [command, *([f"+data={data}"] if data else []), f"output.dir={output}", *overrides]
    return _Child(f"seqtool {command}", [sys.executable, "-m", "seqtool", *arguments])
