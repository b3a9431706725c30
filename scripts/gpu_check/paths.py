"""What each compiled path costs from a cold start, and what it then saves, on a 0.5B model.

Each choice of paths runs in a new process with empty caches of kernels: this file, as a program.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from scripts.gpu_check.agreement import Figures
from scripts.gpu_check.findings import Findings, require
from scripts.gpu_check.meter import measure
from scripts.gpu_check.models import make_config, random_model
from scripts.gpu_check.settings import Settings
from seqtool import Scorer
from seqtool.engine.compiling import COMPILED_PATHS, OVERRIDE, TRAINING_FACTOR, Workload
from seqtool.engine.model_info import ModelInfo

_SHAPE = "bench-0.5b"
# Rows and their length. All the repeats together are still too little work for `auto` to compile.
_SCORED, _TRAINED, _TINY = (256, 512), (16, 512), (2, 24)
_REPEATS = 3


@dataclass(frozen=True)
class Timed:
    """The times of scoring or of training, under one choice of paths."""

    tokens: int
    cold_seconds: float  # of the self-check and the first run, less a later run's
    seconds: float  # of a later run
    peak_gb: float
    compiled: list[str]


def run(settings: Settings, findings: Findings) -> None:
    # A CPU compiles nothing whatever the choice, so two choices exercise all of this part.
    choices = ["auto", *COMPILED_PATHS, "all"] if settings.on_gpu else ["auto", "fused_head"]
    eager: dict[str, Timed] = {}
    for choice in choices:
        timed: dict[str, Timed] = {}
        for task in ("scoring", "training"):
            with findings.checking(f"{choice}, {task}") as figures:
                timed = timed or _in_a_cold_process(choice, settings)
                if choice == "auto":
                    eager = timed
                _describe(timed[task], figures)
                if choice != "auto" and eager:
                    _compare(timed[task], eager[task], figures)
                if choice in COMPILED_PATHS:
                    figures["The rule's tokens"] = f"{_by_the_rule(choice, task, settings):,.0f}"
                judge_compiled(timed[task].compiled, choice, settings.on_gpu)


def judge_compiled(compiled: list[str], choice: str, on_gpu: bool) -> None:
    """A short job must compile nothing by itself, and a path that was asked for must be on."""
    expected = []
    if on_gpu:
        expected = [path for path in COMPILED_PATHS if choice in (path, "all")]
    require(compiled == expected, f"It compiled {compiled}, not {expected}. See paths.log.")


def _describe(timed: Timed, figures: Figures) -> None:
    figures["Cold start, s"] = f"{timed.cold_seconds:.1f}"
    figures["Tokens/s"] = f"{timed.tokens / timed.seconds:,.0f}"
    figures["Peak GB"] = f"{timed.peak_gb:.2f}"


def _compare(timed: Timed, eager: Timed, figures: Figures) -> None:
    figures["Speed-up"] = f"{eager.seconds / timed.seconds:.2f}x"
    saved_per_token = (eager.seconds - timed.seconds) / timed.tokens
    figures["Tokens to repay"] = "never"
    if saved_per_token > 0:
        cost = max(timed.cold_seconds - eager.cold_seconds, 0)
        figures["Tokens to repay"] = f"{cost / saved_per_token:,.0f}"


def _by_the_rule(path: str, task: str, settings: Settings) -> float:
    """Return the tokens from which seqtool compiles `path` for this model."""
    model = random_model(make_config(_SHAPE, tiny=settings.tiny), "meta")
    tokens = Workload(ModelInfo(model), torch.device(settings.device)).break_even(path)
    return tokens / TRAINING_FACTOR if task == "training" else tokens


def _in_a_cold_process(choice: str, settings: Settings) -> dict[str, Timed]:
    with TemporaryDirectory(dir=".") as name:
        folder = Path(name).resolve()
        variables = {
            OVERRIDE: choice,
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "TRITON_CACHE_DIR": str(folder / "triton"),
        }
        result = folder / "times.json"
        command = [sys.executable, "-m", __name__, settings.as_json(), str(result)]
        code = subprocess.run(command, env=os.environ | variables).returncode
        require(code == 0, f"It ended with status {code}. See paths.log.")
        times = json.loads(result.read_text("utf-8"))
    return {task: Timed(**fields) for task, fields in times.items()}


def _time_both_tasks(settings: Settings) -> dict[str, Timed]:
    """Time scoring, and then training, whose cold start is what it adds to that of scoring."""
    config = make_config(_SHAPE, tiny=settings.tiny)
    model = random_model(config, settings.device)
    scored = torch.randint(config.vocab_size, _TINY if settings.tiny else _SCORED)
    trained = torch.randint(config.vocab_size, _TINY if settings.tiny else _TRAINED)
    records = [{"input_ids": row} for row in scored.tolist()]
    start = measure(lambda: Scorer(model), settings.on_gpu)
    scorer = start.result

    def score() -> float:
        return scorer.perplexity(records)["loss"]

    def train() -> float:
        model.zero_grad()
        scorer.log_probs(trained).mean().backward()
        return model.get_input_embeddings().weight.grad[0, 0].item()  # This waits for backward.

    def timed(work: Callable[[], Any], tokens: int, earlier_seconds: float) -> Timed:
        first, *later = [measure(work, settings.on_gpu) for _ in range(1 + _REPEATS)]
        seconds = statistics.median(run.seconds for run in later)
        peak_gb = max(run.peak_gb for run in later)
        compiled = [path for path in COMPILED_PATHS if path in scorer.fast_paths]
        return Timed(tokens, earlier_seconds + first.seconds - seconds, seconds, peak_gb, compiled)

    return {
        "scoring": timed(score, scored.numel(), start.seconds),
        "training": timed(train, trained.numel(), 0),
    }


if __name__ == "__main__":
    both = _time_both_tasks(Settings(**json.loads(sys.argv[1])))
    content = json.dumps({task: asdict(timed) for task, timed in both.items()})
    Path(sys.argv[2]).write_text(content, "utf-8")
