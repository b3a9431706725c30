"""Is a result as near to the plain fp32 one as bf16 allows, and would a fault have shown?"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scripts.bench.records import Request
from scripts.gpu_check.findings import require
from scripts.gpu_check.plain import (
    Pass,
    controls,
    fp32_copy,
    in_fp32,
    leaked,
    log_probs,
    recurrent_layers,
)

MARGIN = 3  # times the plain bf16 pass's own error

Figures = dict[str, str]
Gradients = dict[str, Tensor]


@dataclass(frozen=True)
class Tolerance:
    """Each tensor holds errors against the plain fp32 pass."""

    noise: Tensor  # of the plain bf16 pass
    controls: dict[str, Tensor]  # of that pass with a fault

    def share(self, errors: Tensor) -> float:
        """The RMS shows a small fault in many places, and the maximum a large fault in one."""
        ratios = [errors.norm() / self.noise.norm(), errors.abs().max() / self.noise.abs().max()]
        return torch.stack(ratios).max().item() / MARGIN  # Unlike Python's, this max keeps a NaN.

    def judge(self, errors: Tensor, figures: Figures) -> None:
        share = self.share(errors)
        power, weakest = min(
            (self.share(measured), name) for name, measured in self.controls.items()
        )
        figures["bf16 noise"] = f"{self.noise.square().mean().sqrt():.2g}"
        figures["Error"], figures["Weakest control"] = f"{share:.2f}", f"{power:.1f} ({weakest})"
        require(share <= 1, f"The error against plain transformers is {share:.2f} x the tolerance.")
        require(power > 1, f"The check is blind: its control '{weakest}' passes too.")


class PlainScores:
    """What a bf16 model's scores should be."""

    @torch.no_grad()
    def __init__(self, model: Any, requests: Sequence[Request]) -> None:
        def scores(model: Any, forward: Pass) -> list[Tensor]:
            return [forward(model, request).double().cpu() for request in requests]

        if recurrent_layers(model):
            self.exact = scores(fp32_copy(model), log_probs)
        else:
            with in_fp32(model):
                self.exact = scores(model, log_probs)
        self._rounded = scores(model, log_probs)
        self._controls = {name: scores(model, fault) for name, fault in controls(model).items()}

    def judge_tokens(self, measured: Iterable[Sequence[float]], figures: Figures) -> None:
        rows = [torch.tensor(row, dtype=torch.float64) for row in measured]
        require(list(map(len, rows)) == list(map(len, self.exact)), "Other tokens were scored.")
        self._judge(torch.cat(rows), torch.cat, self._controls, figures)

    def judge_sums(self, measured: Sequence[float], figures: Figures) -> None:
        """For a result that has only each request's sum, in which the finer faults cancel."""
        # A sum's noise grows with the root of its length.
        roots = torch.tensor([len(row) for row in self.exact]).sqrt()

        def sums(rows: list[Tensor]) -> Tensor:
            return torch.stack([row.sum() for row in rows]) / roots

        leak = {"leak": self._controls["leak"]}
        self._judge(torch.tensor(measured, dtype=torch.float64) / roots, sums, leak, figures)

    def _judge(
        self,
        measured: Tensor,
        view: Callable[[list[Tensor]], Tensor],
        faults: dict[str, list[Tensor]],
        figures: Figures,
    ) -> None:
        exact = view(self.exact)
        errors = {name: view(rows) - exact for name, rows in faults.items()}
        Tolerance(view(self._rounded) - exact, errors).judge(measured - exact, figures)


class PlainGradients:
    """What the gradients of a bf16 model should be. `loss` takes every request's log-probs."""

    def __init__(
        self, model: Any, requests: Sequence[Request], loss: Callable[[list[Tensor]], Tensor]
    ) -> None:
        def gradients(model: Any, forward: Pass) -> Gradients:
            weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
            value = loss([forward(model, request) for request in requests])
            by_weight = torch.autograd.grad(value, list(weights.values()))
            return dict(zip(weights, by_weight, strict=True))

        self._exact = gradients(fp32_copy(model), log_probs)
        noise, leak = (self._errors(gradients(model, forward)) for forward in (log_probs, leaked))
        self._tolerance = Tolerance(noise, {"leak": leak})

    def judge(self, measured: Gradients, figures: Figures) -> None:
        self._tolerance.judge(self._errors(measured), figures)

    def _errors(self, measured: Gradients) -> Tensor:
        """Relative, and for each weight, so that a large gradient hides no small one."""
        pairs = [(measured[name].to(exact), exact) for name, exact in self._exact.items()]
        return torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in pairs])


def judge_paths(
    used: Sequence[str],
    off: Sequence[str],
    on_gpu: bool,
    figures: Figures,
    dropout: bool = False,
    has_layers_to_fuse: bool = True,
) -> None:
    """Right numbers from a fallback would say nothing about the paths under test."""
    figures["Fast paths"], figures["Switched off"] = ", ".join(used), "; ".join(off) or "none"
    needed = ["packed", "tiled_head"]
    if on_gpu:
        needed += ["fused_head"] if dropout else ["fused_attention", "fused_head"]
        if has_layers_to_fuse:
            needed.append("fused_layers")
    lost = [name for name in needed if name not in used]
    require(not lost, f"Not used: {', '.join(lost)}. Switched off: {figures['Switched off']}")
