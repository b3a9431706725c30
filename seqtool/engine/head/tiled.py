"""The reference head: plain PyTorch that reduces logits to per-token scores, tile by tile."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seqtool.engine.head import LossInputs, Request, odds
from seqtool.engine.head.gradients import differentiable
from seqtool.engine.head.logits import LinearLogits, Logits, LogitTransform, Tiling
from seqtool.engine.head.outline import outline_columns
from seqtool.engine.head.summary import (
    RowSummary,
    Summariser,
    computed_columns,
    join_bands,
    to_fp32,
)
from seqtool.types import IGNORE_INDEX


@dataclass(frozen=True)
class TiledHead:
    """This head runs anywhere. `chunk_size` is a tile's height, by default to suit the device."""

    chunk_size: int | None = None

    @torch.no_grad()
    def score(
        self, logits: Logits, targets: Tensor, request: Request, reference: Logits | None = None
    ) -> dict[str, Tensor]:
        if request.outline:
            return outline_columns(logits, targets)
        if reference is not None and reference.shape[1] < logits.shape[1]:
            # The two are compared on the ids that they share. The model's other scores stay what
            # they would be without a reference.
            shared = logits.first_columns(reference.shape[1])
            comparison = self.score(shared, targets, Request(request.temperature), reference)
            return comparison | self.score(logits, targets, request)
        logits = logits.at_temperature(request.temperature)
        if reference is not None:
            reference = reference.at_temperature(request.temperature)
        elif isinstance(logits, LinearLogits) and odds.serves(logits, request):
            return self._score_by_odds(logits, targets, request)
        return self._summarise(logits, targets, request, reference)

    def _score_by_odds(
        self, logits: LinearLogits, targets: Tensor, request: Request
    ) -> dict[str, Tensor]:
        """Score by the targets' odds, and summarise only the rows that those leave unsettled."""
        bands = []
        for rows in Tiling.of(logits, self.chunk_size).rows():
            band, unsettled = odds.score_by_odds(logits, rows, targets[rows])
            band = to_fp32(band)
            redone = unsettled
            if logits.kernels.every_size:
                # The self-check must prove both ways. Its probe for leaks allows no rounding, so a
                # neighbour must change neither a row's way nor how many rows are summarised.
                unsettled |= targets[rows] % 2 == 0
                redone = torch.ones_like(unsettled)
            if redone.any():
                few = replace(logits, hidden=logits.hidden[rows][redone])
                for name, values in self._summarise(few, targets[rows][redone], request).items():
                    band[name][unsettled] = values[unsettled[redone]]
            bands.append(band)
        return join_bands(bands)

    def _summarise(
        self, logits: Logits, targets: Tensor, request: Request, reference: Logits | None = None
    ) -> dict[str, Tensor]:
        tiles = Summariser(logits, reference, request.entropy, self.chunk_size)
        pieces = [
            _score_rows(tiles, rows, targets[rows], request, reference is not None)
            for rows in tiles.tiling.rows()
        ]
        return to_fp32(join_bands(pieces))

    def log_probs(self, logits: Logits, targets: Tensor) -> Tensor:
        return self.loss_inputs(logits, targets, LossInputs())["logprobs"]

    def loss_inputs(
        self, logits: Logits, targets: Tensor, wanted: LossInputs, teacher: Logits | None = None
    ) -> dict[str, Tensor]:
        return differentiable(logits, targets, wanted, teacher, self.chunk_size)


def _score_rows(
    tiles: Summariser, rows: slice, targets: Tensor, request: Request, has_reference: bool
) -> dict[str, Tensor]:
    """Return the score columns of one band of rows."""
    summary = RowSummary(targets, request.top_k, full_argmax=has_reference, sets=request.token_sets)
    reference = RowSummary(targets, full_argmax=True)
    tiles.fill(rows, summary, reference)
    scores = {"logprobs": summary.logprobs, "greedy": summary.argmax == targets}
    if request.entropy:
        scores["entropy"] = summary.entropy
    if summary.top is not None:
        top_logits, top_ids = summary.top
        scores["top_logprobs"] = top_logits - summary.log_total[:, None]
        scores["top_ids"] = top_ids
    if request.token_sets is not None:
        scores["boundary_logprobs"], scores["unspaced_logprobs"] = summary.set_logprobs()
    if has_reference:
        scores["kl"] = reference.kl
        scores["reference_logprobs"] = reference.logprobs
        scores["top1_agrees"] = summary.argmax == reference.argmax
    return scores | computed_columns(summary, request)


def token_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """Return the targets' log-probs under `softmax(hidden @ weight.T + bias)`, tile by tile.

    `hidden` is [..., H], `weight` [V, H], and `targets` and the fp32 result are [...]. Nothing is
    shifted. A target of -100 costs no work and gives 0. Logits are multiplied by `scale`, capped
    to `softcap * tanh(x / softcap)`, then divided by `temperature`. `chunk_size` is the tokens in
    a tile. Gradients reach `hidden`, `weight` and `bias`.
    """
    if weight.ndim != 2 or hidden.shape != (*targets.shape, weight.shape[1]):
        raise ValueError(
            "Expected hidden [..., H], weight [V, H] and targets [...], not "
            f"{list(hidden.shape)}, {list(weight.shape)} and {list(targets.shape)}."
        )
    settings = {"temperature": temperature, "softcap": softcap, "chunk_size": chunk_size}
    for name, value in settings.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be above 0, not {value}.")
    scored = targets != IGNORE_INDEX
    ids = targets[scored]
    if ids.is_floating_point() or bool(((ids < 0) | (ids >= len(weight))).any()):
        raise ValueError(f"Targets must be ids from 0 to {len(weight) - 1}, or {IGNORE_INDEX}.")
    logits = LinearLogits(hidden[scored], weight, bias, LogitTransform(scale, softcap, temperature))
    values = TiledHead(chunk_size).log_probs(logits, ids.long())
    return values.new_zeros(targets.shape).masked_scatter(scored, values)
