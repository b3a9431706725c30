"""A head for GPUs, which goes over each tile of logits once, in a kernel that Inductor compiles.

The matmul still writes each tile in fp32. Forward reads it and leaves four numbers for each block
of a row, which are combined in fp64. Backward reads it again and writes its gradient in the dtype
that the next matmuls take. That is 4 bytes a logit and 6 more, beside the matmuls' own traffic.

Only a tile's height differs between batches, and no kernel depends on it. The temperature is an
input too, and the entropy's sum is always taken. So the self-check's few targets run the very
kernels that every later batch does.

Those bytes are Inductor's count for its Triton code for sm_90, with bf16 tiles of 4,096 x 16,384.
The eager head's passes come to 24 bytes a logit in scoring, and 60 in training. A compiled call
costs the host about 0.2 ms for each tile, which may outweigh the gain on small batches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqtool.batching.layout import round_up
from seqtool.engine.failures import Failure
from seqtool.engine.head import LossInputs, Request
from seqtool.engine.head.gradients import add_product
from seqtool.engine.head.logits import LinearLogits, Logits, LogitTransform, Tiling
from seqtool.engine.head.summary import RowSummary, computed_columns, join_bands, to_fp32
from seqtool.engine.head.tiled import TiledHead
from seqtool.engine.row_kernels import compiled_by_rows, raise_if_out_of_memory

_BLOCK = 1024  # the longest reduction that Inductor can hold in registers, and so read only once
_LOWEST_LOGIT = -1e30  # stands in for -inf, which would turn a block's sums into NaN
_TOLERANCE = 1e-4  # for any one token, between the two heads


class FusedHead:
    """The HeadBackend that runs the fused kernels.

    Top-k, a reference, entropy's gradient and a model's own logits go to `tiled`. So does
    everything once a kernel has failed: `failure` then says why.
    `ran` is set whenever the fused kernels give a result. Clear it to watch a stretch of work.
    """

    def __init__(self, chunk_size: int | None) -> None:
        self.tiled = TiledHead(chunk_size)
        self.failure: str | None = None
        self.exception: str | None = None  # what torch raised, for a report of the fault
        self.ran = False

    @torch.no_grad()
    def score(
        self, logits: Logits, targets: Tensor, request: Request, reference: Logits | None = None
    ) -> dict[str, Tensor]:
        needs_tiles = reference or request.top_k or request.token_sets is not None
        if (
            isinstance(logits, LinearLogits)
            and len(targets)
            and not (needs_tiles or request.outline)
        ):
            with suppress(_GivenUp):
                tiles = _Tiles(self, logits.at_temperature(request.temperature))
                pieces = [summary.scores(request) for summary in tiles.summaries(targets)]
                self.ran = True
                return join_bands(pieces)
        return self.tiled.score(logits, targets, request, reference)

    def log_probs(self, logits: Logits, targets: Tensor) -> Tensor:
        if isinstance(logits, LinearLogits) and len(targets):
            with suppress(_GivenUp):
                values: Tensor = _FusedLogProbs.apply(  # type: ignore[no-untyped-call]
                    logits.hidden, logits.weight, logits.bias, targets, logits.transform, self
                )
                self.ran = True
                return values
        return self.tiled.log_probs(logits, targets)

    def loss_inputs(
        self, logits: Logits, targets: Tensor, wanted: LossInputs, teacher: Logits | None = None
    ) -> dict[str, Tensor]:
        if wanted.entropy or teacher is not None or targets.ndim > 1:
            return self.tiled.loss_inputs(logits, targets, wanted, teacher)
        return {"logprobs": self.log_probs(logits, targets)}

    def disagreement(self, logits: Logits) -> str | None:
        """Say why the two heads disagree on these logits, if they do. This waits for the device.

        They share the matmul, so this is far stricter than a 16-bit model's own noise allows.
        """
        zeros = logits.buffer(logits.shape[0]).zero_().long()
        targets = self.tiled.score(logits, zeros, Request(top_k=1))["top_ids"][:, 0]
        # Half the targets stay the argmax. The others go down from the last id, through all tiles.
        spread = targets[::2]
        spread.copy_(torch.linspace(logits.shape[1] - 1, 0, len(spread)))
        request = Request(temperature=0.9, entropy=True)
        fused = self.score(logits, targets, request)
        tiled = self.tiled.score(logits, targets, request)
        for name in ("logprobs", "entropy", "greedy"):
            if not fused[name].float().allclose(tiled[name].float(), rtol=1e-6, atol=_TOLERANCE):
                return f"it differs from the tiled head in {name}"
        return self.failure

    def launch(self, kernel: Callable[..., Any], *by_row: Tensor, **shared: Any) -> Any:
        """Run `kernel` compiled. The tensors of `by_row` have a tile's height."""
        try:
            return compiled_by_rows(kernel)(*by_row, **shared)
        except Exception as error:  # compilers and drivers fail in many ways
            raise_if_out_of_memory(error)
            self.failure = Failure.of_exception(error).reason("fused_head")
            self.exception = f"{type(error).__name__}: {str(error).strip()[:300]}"
        raise _GivenUp


class _GivenUp(Exception):
    """A kernel has failed, now or earlier, and the tiled head must do the work."""


class _Tiles:
    """The matmul's bare tiles, and the kernels' passes over them."""

    def __init__(self, head: FusedHead, logits: LinearLogits) -> None:
        if head.failure is not None:
            raise _GivenUp
        self._head = head
        self._logits = logits
        self._bare = replace(logits, bias=None, transform=LogitTransform())
        tiling = Tiling.of(logits, head.tiled.chunk_size)
        # With whole blocks in all tiles but the last, a block's number gives its first id.
        self._tiling = replace(tiling, width=min(round_up(tiling.width, _BLOCK), logits.shape[1]))
        self._buffer = logits.buffer(self._tiling.area)
        # These are filled in on the device, since a copy from the host would wait for it.
        transform = logits.transform
        self._outer: Tensor | None = None
        if transform.cap:
            self._inner = self._buffer.new_full((), transform.scale / transform.cap)
            self._outer = self._buffer.new_full((), transform.cap / transform.temperature)
        else:
            self._inner = self._buffer.new_full((), transform.scale / transform.temperature)

    def summaries(self, targets: Tensor) -> Iterator[_BlockSummary]:
        """Yield a summary for each band of rows."""
        for rows in self._tiling.rows():
            ids = targets[rows]
            by_tile = [self._run(_reduce, rows, columns, ids) for columns in self._tiling.columns()]
            by_output = zip(*by_tile, strict=True)
            yield _BlockSummary(ids, *(torch.cat(pieces, 1) for pieces in by_output))

    def gradients(
        self, targets: Tensor, log_total: Tensor, upstream: Tensor, needed: tuple[bool, ...]
    ) -> list[Tensor | None]:
        """Return the gradients of hidden, weight and bias, in the tiles' dtype, where `needed`.

        `targets`, `log_total` and `upstream` are [U].
        """
        hidden, weight, bias = self._logits.hidden, self._logits.weight, self._logits.bias
        wide = self._buffer.dtype
        grad_hidden = self._buffer.new_zeros(hidden.shape) if needed[0] else None
        grad_weight = self._buffer.new_zeros(weight.shape) if needed[1] else None
        grad_bias = self._buffer.new_zeros(bias.shape) if needed[2] and bias is not None else None
        # A large log-total loses digits in fp32, so what rounding took goes into the row's factor.
        shift = log_total.to(wide)
        factor = (-upstream * (shift - log_total).exp()).to(wide)
        for rows in self._tiling.rows():
            # These are copies, as a view's offset or stride would call for another kernel.
            by_row = [torch.stack([values[rows]], 1) for values in (shift, factor, upstream)]
            for columns in self._tiling.columns():
                tile = self._run(_gradient, rows, columns, targets[rows], *by_row, to=hidden.dtype)
                if not tile.is_cuda:  # only CUDA multiplies 16-bit matrices into fp32
                    tile = tile.to(wide)
                if grad_hidden is not None:
                    add_product(grad_hidden[rows], tile, weight[columns], hidden.dtype)
                if grad_weight is not None:
                    add_product(grad_weight[columns], tile.T, hidden[rows], hidden.dtype)
                if grad_bias is not None:
                    grad_bias[columns] += tile.sum(0, dtype=wide)
                del tile  # so that the next one takes its memory
        return [grad_hidden, grad_weight, grad_bias]

    def _run(
        self,
        kernel: Callable[..., Any],
        rows: slice,
        columns: slice,
        targets: Tensor,
        *by_row: Tensor,
        **shared: Any,
    ) -> Any:
        """Multiply one tile, and run `kernel` on it."""
        # Detached, a view is compiled for without regard to the size of the buffer beneath it.
        tile = self._bare.tile(rows, columns, self._buffer).detach()
        bias = self._logits.bias
        if bias is not None:
            bias = bias[columns].to(tile.dtype, copy=True)
        shared |= {"bias": bias, "inner": self._inner, "outer": self._outer}
        return self._head.launch(kernel, tile, targets - columns.start, *by_row, **shared)


class _BlockSummary(RowSummary):
    """A finished RowSummary, from the results of `_reduce` for a whole band, side by side."""

    def __init__(
        self,
        targets: Tensor,
        picked: Tensor,
        maxima: Tensor,
        places: Tensor,
        sums: Tensor,
        products: Tensor,
    ) -> None:
        super().__init__(targets)
        self.maxima = maxima.double()
        self.sums = sums.double()
        self._products = products
        self.log_total = (self.maxima + self.sums.log()).logsumexp(1)
        self.logprobs = picked.double().sum(1) - self.log_total
        best = maxima.argmax(1, keepdim=True)  # the first of equals, so the lowest id wins a tie
        self.argmax = (best * _BLOCK + places.gather(1, best).long())[:, 0]

    def scores(self, request: Request) -> dict[str, Tensor]:
        scores = {"logprobs": self.logprobs, "greedy": self.argmax == self.targets}
        if request.entropy:
            offsets = self.maxima - self.log_total[:, None]
            scores["entropy"] = -(offsets.exp() * (self._products + self.sums * offsets)).sum(1)
        return to_fp32(scores | computed_columns(self, request))


class _FusedLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        head: FusedHead,
    ) -> Tensor:
        logits = LinearLogits(hidden, weight, bias, transform)
        logprobs_by_band = []
        totals_by_band = []
        for band in _Tiles(head, logits).summaries(targets):
            logprobs_by_band.append(band.logprobs)
            totals_by_band.append(band.log_total)
        logprobs = torch.cat(logprobs_by_band)
        log_total = torch.cat(totals_by_band)
        ctx.save_for_backward(hidden, weight, bias, targets, log_total)
        ctx.transform = transform
        ctx.head = head
        return logprobs.to(logits.buffer(0).dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, log_total = ctx.saved_tensors
        logits = LinearLogits(hidden, weight, bias, ctx.transform)
        needed = ctx.needs_input_grad[:3]
        try:
            gradients = _Tiles(ctx.head, logits).gradients(targets, log_total, upstream, needed)
        except _GivenUp:  # Other ranks may be waiting inside this pass, so it must go on.
            gradients = _gradients_by(ctx.head.tiled, logits, targets, upstream, needed)
        return *gradients, None, None, None  # autograd casts them back


def _gradients_by(
    head: TiledHead,
    logits: LinearLogits,
    targets: Tensor,
    upstream: Tensor,
    needed: tuple[bool, ...],
) -> list[Tensor | None]:
    """Return what `_Tiles.gradients` does, by running the tiled `head` forward and backward."""
    leaves: list[Any] = []
    for value, wanted in zip((logits.hidden, logits.weight, logits.bias), needed, strict=True):
        leaves.append(None if value is None else value.detach().requires_grad_(wanted))
    hidden, weight, bias = leaves
    with torch.enable_grad():
        values = head.log_probs(replace(logits, hidden=hidden, weight=weight, bias=bias), targets)
    values.backward(upstream)
    return [None if leaf is None else leaf.grad for leaf in leaves]


def _transformed(bare: Tensor, bias: Tensor | None, inner: Tensor, outer: Tensor | None) -> Tensor:
    """Apply a LogitTransform as `inner * x`, or with a soft cap as `outer * tanh(inner * x)`."""
    scaled = (bare if bias is None else bare + bias) * inner
    if outer is None:
        return scaled
    return scaled.tanh() * outer


def _reduce(
    tile: Tensor, targets: Tensor, *, bias: Tensor | None, inner: Tensor, outer: Tensor | None
) -> tuple[Tensor, ...]:
    """Reduce `tile` [n, W], as the forward kernel. `targets` [n] count from its first column.

    It returns [n, 1] the target's logit, or 0 if that lies in another tile. Then, each [n, blocks]:
    the maximum, its first place, and with x a logit less the maximum, the sums of e^x and x e^x.
    """
    width = tile.shape[1]
    local = targets.clamp(0, width - 1)[:, None]
    target_bias = None if bias is None else bias[local]
    picked = _transformed(tile.gather(1, local), target_bias, inner, outer)
    picked = picked.where(local == targets[:, None], 0)

    logits = _transformed(tile, bias, inner, outer).clamp(min=_LOWEST_LOGIT)
    blocks = F.pad(logits, (0, -width % _BLOCK), value=_LOWEST_LOGIT).unflatten(1, (-1, _BLOCK))
    maxima = blocks.amax(2)
    centred = blocks - maxima[..., None]
    places = torch.arange(_BLOCK, device=tile.device, dtype=torch.int32)
    first = torch.where(centred < 0, _BLOCK, places).amin(2)
    exponential = centred.exp()
    return picked, maxima, first, exponential.sum(2), (exponential * centred).sum(2)


def _gradient(
    tile: Tensor,
    targets: Tensor,
    shift: Tensor,
    factor: Tensor,
    upstream: Tensor,
    *,
    bias: Tensor | None,
    inner: Tensor,
    outer: Tensor | None,
    to: torch.dtype,
) -> Tensor:
    """Return the gradient [n, W] of `tile`, as the backward kernel.

    `shift`, `factor` and `upstream` are [n, 1].
    """
    logits = _transformed(tile, bias, inner, outer)
    is_target = torch.arange(tile.shape[1], device=tile.device) == targets[:, None]
    gradient = (logits - shift).exp() * factor + torch.where(is_target, upstream, 0)
    slope = inner
    if outer is not None:
        slope = inner * outer * (1 - (logits * outer.reciprocal()).square())
    return (gradient * slope).to(to)
