"""`Scorer` beside the plain transformers loop, on one copy of the weights."""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from logging.handlers import BufferingHandler

import torch

from scripts.bench.markdown import spread
from scripts.bench.records import Record, length, requests_of
from scripts.bench.tools.transformers import score as plain_loop
from scripts.bench.workloads import WORKLOADS, RandomText, build
from scripts.gpu_check.agreement import Figures, PlainScores, judge_paths
from scripts.gpu_check.findings import Finding, Findings, require
from scripts.gpu_check.meter import measure
from scripts.gpu_check.models import make_config, random_model
from scripts.gpu_check.settings import Settings
from seqtool import Scorer

_SCALES = {"bench-0.5b": 16, "bench-8b": 4}  # times the records of `make bench`
_TINY_SCALE, _TINY_WORKLOADS = 0.1, ("docs", "pairs")
_BATCH_SIZES = (256, 128, 64, 32, 16, 8, 4, 2, 1)
_REPEATS = 3
_JUDGED = 12  # requests of a workload, spread over it
_HEADROOM = 6e9  # bytes beside the weights, for activations and the fp32 pass


def run(settings: Settings, findings: Findings) -> None:
    config = make_config(settings.part, tiny=settings.tiny)
    weights = random_model(config, "meta").num_parameters()
    needed = 2 * weights + _HEADROOM
    if settings.on_gpu:
        free, _ = torch.cuda.mem_get_info()
        if free < needed:
            why = f"it needs {needed / 1e9:.0f} GB, and the card has {free / 1e9:.0f} GB free"
            findings.add(Finding("every workload", "skipped", why))
            return
    # A Scorer's warnings say which paths it has switched off, and why.
    warnings = BufferingHandler(capacity=10_000)
    logging.getLogger("seqtool").addHandler(warnings)
    scorer = Scorer(random_model(config, settings.device))
    scale = settings.scale * (_TINY_SCALE if settings.tiny else _SCALES[settings.part])
    for name in _TINY_WORKLOADS if settings.tiny else WORKLOADS:
        with findings.checking(name) as figures:
            figures["Weights"] = f"{weights / 1e6:,.2f}M"
            records = build(name, RandomText(config.vocab_size), scale)
            scores = _race(scorer, records, settings.on_gpu, figures)
            requests = requests_of(records)
            judged = slice(None, None, math.ceil(len(requests) / _JUDGED))
            PlainScores(scorer.model, requests[judged]).judge_tokens(scores[judged], figures)
            off = [record.getMessage() for record in warnings.buffer]
            judge_paths(scorer.fast_paths, off, settings.on_gpu, figures)


def best_batch_size(seconds_at: Callable[[int], float], requests: int) -> int:
    """From the largest that fits downwards, until a size is clearly slower than the best."""
    seconds: dict[int, float] = {}
    for size in dict.fromkeys(min(size, requests) for size in _BATCH_SIZES):
        with suppress(torch.OutOfMemoryError):
            # The first run pays for new shapes and for the allocator's growth.
            seconds[size] = min(seconds_at(size), seconds_at(size))
            if seconds[size] > 1.15 * min(seconds.values()):
                break
    require(seconds, "The plain loop runs out of memory at every batch size.")
    return min(seconds, key=seconds.__getitem__)


def token_scores(scorer: Scorer, records: list[Record]) -> list[list[float]]:
    """Return each request's token log-probs."""
    scores = []
    for line in scorer.score(records):
        scores += [score["token_logprobs"] for score in line.get("completions", [line])]
    return scores


def _race(
    scorer: Scorer, records: list[Record], on_gpu: bool, figures: Figures
) -> list[list[float]]:
    """Returns each request's token log-probs, from seqtool's last timed run."""
    ours = partial(token_scores, scorer, records)
    requests, plain = requests_of(records), partial(plain_loop, scorer.model, records)
    size = best_batch_size(lambda n: measure(partial(plain, n), on_gpu).seconds, len(requests))
    figures |= {"Tokens": f"{sum(map(length, requests)):,}", "Loop's batch": str(size)}
    medians = {}
    for tool, work in {"Loop": partial(plain, size), "seqtool": ours}.items():
        torch.cuda.empty_cache()  # Neither tool inherits the other's fragments.
        work()  # This compiles the kernels, and grows the allocator's pool.
        runs = [measure(work, on_gpu) for _ in range(_REPEATS)]
        medians[tool] = statistics.median(run.seconds for run in runs)
        figures[f"{tool}, s"] = spread([run.seconds for run in runs])
        figures[f"{tool}, peak GB"] = f"{max(run.peak_gb for run in runs):.2f}"
    figures["Speed-up"] = f"{medians['Loop'] / medians['seqtool']:.2f}x"
    return runs[-1].result
