"""The fused head beside the eager one and Liger's, with no model: their times and agreement."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from scripts.bench.markdown import spread
from scripts.gpu_check.agreement import Figures
from scripts.gpu_check.findings import Finding, Findings, require
from scripts.gpu_check.meter import measure
from scripts.gpu_check.models import make_config
from scripts.gpu_check.settings import Settings
from seqtool.engine.head import HeadBackend, Request
from seqtool.engine.head.fused import FusedHead
from seqtool.engine.head.logits import LinearLogits

_SHAPES = {"0.5B": "bench-0.5b", "8B": "bench-8b"}
_TOKENS, _TINY_TOKENS = 8192, 64
_REPEATS = 5
_SCORE_TOLERANCE = 1e-4  # for any one token
_GRADIENT_TOLERANCE = torch.finfo(torch.bfloat16).eps  # of the gradient's norm

Results = dict[str, Tensor]
Work = Callable[[HeadBackend], Results]


def run(settings: Settings, findings: Findings) -> None:
    for size, shape in _SHAPES.items():
        for name, task in {"scoring": _score, "training": _train}.items():
            with findings.checking(f"{size}, {name}") as figures:
                logits, targets = _inputs(shape, settings)
                figures["Tokens x hidden x vocabulary"] = " x ".join(
                    f"{count:,}" for count in (*logits.hidden.shape, len(logits.weight))
                )
                work = partial(task, logits, targets)
                fused = FusedHead(None)
                _time(work, {"Eager": fused.tiled, "Fused": fused}, settings.on_gpu, figures)
                measured = work(fused)
                ran = fused.ran and not fused.failure
                require(ran, f"The fused head did not run: {fused.exception}")
                _judge(measured, work(fused.tiled), figures)
                del measured  # It would count towards the next check's peak memory.
    _race_liger(settings, findings)


def _race_liger(settings: Settings, findings: Findings) -> None:
    """Time Liger's head. Its distance from the eager head is reported, and is no fault of ours."""
    if find_spec("liger_kernel") is None:
        findings.add(Finding("Liger", "skipped", "liger-kernel is not installed"))
        return
    for size, shape in _SHAPES.items():
        for name, task in {"scoring": _score, "training": _train}.items():
            with findings.checking(f"{size}, {name}, Liger") as figures:
                work = partial(task, *_inputs(shape, settings))
                liger = _LigerHead()
                fused = FusedHead(None)
                _time(work, {"Liger": liger, "Fused": fused}, settings.on_gpu, figures)
                require(not fused.failure, f"The fused head did not run: {fused.exception}")
                error = work(liger)["logprobs"] - work(fused.tiled)["logprobs"]
                figures["Difference in logprobs"] = f"{error.abs().max().item():.1e}"


class _LigerHead:
    """Liger's head, with the methods that the two tasks call. It computes no `greedy`."""

    def log_probs(self, logits: LinearLogits, targets: Tensor) -> Tensor:
        from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction as Loss

        return -Loss.apply(logits.hidden, logits.weight, targets)

    @torch.no_grad()
    def score(self, logits: LinearLogits, targets: Tensor, request: Request) -> Results:
        return {"logprobs": self.log_probs(logits, targets)}


def _inputs(shape: str, settings: Settings) -> tuple[LinearLogits, Tensor]:
    config, device = make_config(shape, tiny=settings.tiny), settings.device
    tokens = _TINY_TOKENS if settings.tiny else _TOKENS
    torch.manual_seed(0)
    weight = torch.randn(config.vocab_size, config.hidden_size, dtype=torch.bfloat16, device=device)
    weight *= 3 / config.hidden_size**0.5
    targets = torch.randint(len(weight), (tokens,), device=device)
    hidden = torch.randn(tokens, config.hidden_size, dtype=torch.bfloat16, device=device)
    hidden[::2] += 1.5 * weight[targets[::2]]  # These targets are likely, and many are greedy.
    return LinearLogits(hidden.requires_grad_(), weight.requires_grad_()), targets


def _score(logits: LinearLogits, targets: Tensor, head: HeadBackend) -> Results:
    return head.score(logits, targets, Request())


def _train(logits: LinearLogits, targets: Tensor, head: HeadBackend) -> Results:
    values = head.log_probs(logits, targets)
    factors = torch.arange(len(values), device=values.device) % 3 + 1.0
    to_hidden, to_weight = torch.autograd.grad(values, (logits.hidden, logits.weight), factors)
    return {"logprobs": values.detach(), "hidden gradient": to_hidden, "weight gradient": to_weight}


def _time(work: Work, heads: dict[str, HeadBackend], on_gpu: bool, figures: Figures) -> None:
    def finished(head: HeadBackend) -> float:
        return work(head)["logprobs"].sum().item()  # Reading it waits for backward too.

    medians = {}
    for name, head in heads.items():
        finished(head)  # This compiles the kernels, and grows the allocator's pool.
        runs = [measure(partial(finished, head), on_gpu) for _ in range(_REPEATS)]
        medians[name] = statistics.median(run.seconds for run in runs)
        figures[f"{name}, ms"] = spread([1000 * run.seconds for run in runs])
        figures[f"{name}, peak GB"] = f"{max(run.peak_gb for run in runs):.2f}"
    rival, fused = medians.values()
    figures["Speed-up"] = f"{rival / fused:.2f}x"


def _judge(measured: Results, expected: Results, figures: Figures) -> None:
    for name, eager in expected.items():
        if name == "greedy":
            require(
                measured[name].equal(eager), "The two heads differ on which targets are greedy."
            )
            continue
        if name == "logprobs":
            error, tolerance = (measured[name] - eager).abs().max().item(), _SCORE_TOLERANCE
        else:
            norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
            error, tolerance = (
                (norm(measured[name] - eager) / norm(eager)).item(),
                _GRADIENT_TOLERANCE,
            )
        figures[f"Difference in {name}"] = f"{error:.1e}"
        require(error <= tolerance, f"The heads' {name}: {error:.1e} apart, over {tolerance:.1e}.")
