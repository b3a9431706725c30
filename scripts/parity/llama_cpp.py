"""llama.cpp's programs, from PATH or else from conda-forge, and the figures that they print."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from scripts.bench.processes import ROOT

PACKAGE = "llama.cpp=9222=cpu*"
# By default it rounds keys and values to 16 bits.
F32_CACHE = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32")
_HOME = ROOT / ".venv-peers" / "llama.cpp"
_ATTEMPTS = 20
# Each line of its report, by the key that results.json gives the same figure.
_LINES = {
    "Mean PPL(Q)": "model_perplexity",
    "Mean PPL(base)": "perplexity",
    "Cor(ln(PPL(Q)), ln(PPL(base)))": "loss_correlation",
    "Mean ln(PPL(Q)/PPL(base))": "loss_difference",
    "Mean PPL(Q)/PPL(base)": "perplexity_ratio",
    "Mean PPL(Q)-PPL(base)": "perplexity_difference",
    "Mean KLD": "kl",
    "Mean Δp": "probability_change",
    "RMS Δp": "probability_change_rms",
    "Same top p": "top1_agreement",
}
_LEVELS = {"Minimum": "min", "Median": "50", "Maximum": "max"}


def quantise(source: Path, path: Path, kind: str) -> Path:
    _run("llama-quantize", "", source, path, kind, _threads())
    return path


def token_ids(model: Path, text: Path) -> list[int]:
    options = ("--model", model, "--file", text, "--ids", "--no-escape", "--log-disable")
    return json.loads(_run("llama-tokenize", r"\[[\d, ]+\]", *options))


def perplexity(model: Path, text: Path, window: int, *options: object) -> float:
    arguments = (*_scoring(model, window), "--file", text, *options)
    return float(_run("llama-perplexity", r"(?<=PPL = )[\d.]+", *arguments))


def kl_report(model: Path, base: Path, window: int, *options: object) -> dict[str, float]:
    """A percentile's key is like `kl_percentiles/99`. A line that has no key is an error."""
    arguments = (*_scoring(model, window), "--kl-divergence", "--kl-divergence-base", base)
    report = _run("llama-perplexity", r"(?s)Mean PPL\(Q\).*Same top p:.*?%", *arguments, *options)
    figures = {}
    for name, value, rest in re.findall(r"^(.+?): *(-?[\d.]+)(.*)$", report, re.MULTILINE):
        name = " ".join(name.split())
        if name not in _LINES:
            level, of = name.split()
            group = {"KLD": "kl", "Δp": "probability_change"}[of]
            key = f"{group}_percentiles/{_LEVELS.get(level) or format(float(level[:-1]), 'g')}"
        figures[_LINES.get(name) or key] = float(value) / (100 if "%" in rest else 1)
    return figures


def _scoring(model: Path, window: int) -> tuple[object, ...]:
    sizes = ("--ctx-size", window, "--batch-size", window)
    return "--model", model, *sizes, "--threads", _threads(), "--no-warmup"


def _threads() -> str:
    return os.environ.get("OMP_NUM_THREADS", "1")


def _run(name: str, wanted: str, *arguments: object) -> str:
    """What matches `wanted`. A quick run may exit before its logger's thread has written that."""
    for _ in range(_ATTEMPTS):
        done = subprocess.run(
            [_program(name), *map(str, arguments)], capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            break
        match = re.search(wanted, done.stdout + done.stderr)
        if match:
            return match[0]
    raise SystemExit(f"{name} gave no result (status {done.returncode}):\n{done.stderr[-2000:]}")


def _program(name: str) -> str:
    program = shutil.which(name) or shutil.which(name, path=_HOME / "bin")
    if program:
        return program
    if shutil.which("micromamba") is None:
        raise SystemExit(f"Put llama.cpp's {name} on PATH, or micromamba, which then installs it.")
    create = ["create", "--yes", "--quiet", "--prefix", str(_HOME), "--channel", "conda-forge"]
    subprocess.run(["micromamba", *create, PACKAGE], check=True, stdout=subprocess.DEVNULL)
    return str(_HOME / "bin" / name)
