"""A head for GPUs, which goes over each tile of logits once, in a kernel that Inductor compiles.

The matmul still writes each tile in fp32. Forward reads it and leaves four numbers for each block
of a row, which are combined in fp64. Backward reads it again and writes its gradient in the dtype
that the next matmuls take. That is 4 bytes a logit and 6 more, beside the matmuls' own traffic.

Only a tile's height differs between batches, and no kernel depends on it. The temperature is an
input too, and the entropy's sum is always taken. So the self-check's few targets run the very
kernels that every later batch does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqtool.batching.layout import round_up
from seqtool.engine.attention import cause_of
from seqtool.engine.attention.kernels import NotCompiled
from seqtool.engine.head import LossInputs, Request
from seqtool.engine.head.gradients import add_product
from seqtool.engine.head.logits import LinearLogits, Logits, LogitTransform, Tiling
from seqtool.engine.head.summary import RowSummary
from seqtool.engine.head.tiled import TiledHead
from seqtool.types import SCORE_COLUMNS

_BLOCK = 1024  # the longest reduction that Inductor can hold in registers, and so read only once
_USUAL_HEIGHT = 4096  # kernels are laid out for this, not for the few rows that they first see
_LEAST = -1e30  # stands in for -inf, which would turn a block's sums into NaN
_TOLERANCE = 1e-4  # for any one token, between the two heads
_OPTIONS = {
    # A fused multiply-add would round a logit in one way for its maximum, and in another after it.
    "emulate_precision_casts": True,
    # A reduction that was tuned by timing would add in another order on the next run.
    "deterministic": True,
}


class FusedHead:
    """A HeadBackend. Top-k, a reference, entropy's gradient and a model's own logits go to `tiled`.

    So does everything once a kernel has failed: `failure` then says why, and `give_up` is told.
    `ran` is set whenever the fused kernels give a result. Clear it to watch a stretch of work.
    """

    def __init__(self, chunk_size: int | None, give_up: Callable[[str], None]) -> None:
        self.tiled = TiledHead(chunk_size)
        self.failure: str | None = None
        self.ran = False
        self._give_up = give_up

    @torch.no_grad()
    def score(
        self, logits: Logits, targets: Tensor, request: Request, reference: Logits | None = None
    ) -> dict[str, Tensor]:
        needs_tiles = reference or request.top_k or request.token_sets is not None
        if isinstance(logits, LinearLogits) and len(targets) and not needs_tiles:
            with suppress(_GivenUp):
                tiles = _Tiles(self, logits.at_temperature(request.temperature))
                pieces = [summary.scores(request) for summary in tiles.summaries(targets)]
                self.ran = True
                return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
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
        """Why the two heads do not agree on these logits, if they do not. It waits for the device.

        They share the matmul, so this is far stricter than a 16-bit model's own noise allows.
        """
        zeros = logits.buffer(logits.shape[0]).zero_().long()
        targets = self.tiled.score(logits, zeros, Request(top_k=1))["top_ids"][:, 0]
        others = targets[::2]  # These go down from the last id, through all the tiles.
        others.copy_(torch.linspace(logits.shape[1] - 1, 0, len(others)))
        request = Request(temperature=0.9, entropy=True)
        ours, theirs = (head.score(logits, targets, request) for head in (self, self.tiled))
        for name in ("logprobs", "entropy", "greedy"):
            if not ours[name].float().allclose(theirs[name].float(), rtol=1e-6, atol=_TOLERANCE):
                return f"it differs from the tiled head in {name}"
        return self.failure

    def _launch(self, kernel: Callable[..., Any], *by_row: Tensor, **shared: Any) -> Any:
        """Run `kernel` compiled. The tensors of `by_row` have a tile's height."""
        try:
            return _compiled(kernel)(*by_row, **shared)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers fail in many ways
            if isinstance(cause := getattr(error, "inner_exception", None), torch.OutOfMemoryError):
                raise cause from None
            self.failure = cause_of(error)
        self._give_up(self.failure)
        raise _GivenUp


class _GivenUp(Exception):
    """A kernel has failed, now or earlier, and the tiled head must do the work."""


class _Tiles:
    """The matmul's bare tiles, and the kernels' passes over them."""

    def __init__(self, head: FusedHead, logits: LinearLogits) -> None:
        if head.failure is not None:
            raise _GivenUp
        self._launch, self._logits = head._launch, logits
        self._bare = replace(logits, bias=None, transform=LogitTransform())
        tiling = Tiling.of(logits, head.tiled.chunk_size)
        # With whole blocks in all tiles but the last, a block's number gives its first id.
        self._tiling = replace(tiling, width=min(round_up(tiling.width, _BLOCK), logits.shape[1]))
        self._buffer = logits.buffer(self._tiling.area)
        # These are filled in on the device, since a copy from the host would wait for it.
        transform, scalar = logits.transform, self._buffer.new_full
        self._inner = scalar((), transform.scale / (transform.cap or transform.temperature))
        self._outer = scalar((), transform.cap / transform.temperature) if transform.cap else None

    def summaries(self, targets: Tensor) -> Iterator[_BlockSummary]:
        """One for each band of rows."""
        for rows in self._tiling.rows():
            ids = targets[rows]
            found = [self._run(_reduce, rows, columns, ids) for columns in self._tiling.columns()]
            yield _BlockSummary(ids, *(torch.cat(each, 1) for each in zip(*found, strict=True)))

    def gradients(
        self, targets: Tensor, log_total: Tensor, upstream: Tensor, needed: tuple[bool, ...]
    ) -> list[Tensor | None]:
        """Those of hidden, weight and bias, in the tiles' dtype. The tensors given are [U]."""
        hidden, weight, bias = self._logits.hidden, self._logits.weight, self._logits.bias
        wide = self._buffer.dtype
        to_hidden, to_weight, to_bias = (
            self._buffer.new_zeros(value.shape) if wanted and value is not None else None
            for value, wanted in zip((hidden, weight, bias), needed, strict=True)
        )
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
                if to_hidden is not None:
                    add_product(to_hidden[rows], tile, weight[columns], hidden.dtype)
                if to_weight is not None:
                    add_product(to_weight[columns], tile.T, hidden[rows], hidden.dtype)
                if to_bias is not None:
                    to_bias[columns] += tile.sum(0, dtype=wide)
                del tile  # so that the next one takes its memory
        return [to_hidden, to_weight, to_bias]

    def _run(
        self,
        kernel: Callable[..., Any],
        rows: slice,
        columns: slice,
        targets: Tensor,
        *by_row: Tensor,
        **shared: Any,
    ) -> Any:
        # Detached, a view is compiled for without regard to the size of the buffer beneath it.
        tile = self._bare.tile(rows, columns, self._buffer).detach()
        bias = self._logits.bias
        if bias is not None:
            bias = bias[columns].to(tile.dtype, copy=True)
        shared |= {"bias": bias, "inner": self._inner, "outer": self._outer}
        return self._launch(kernel, tile, targets - columns.start, *by_row, **shared)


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
        self.maxima, self.sums, self._products = maxima.double(), sums.double(), products
        self.log_total = (self.maxima + self.sums.log()).logsumexp(1)
        self.logprobs = picked.double().sum(1) - self.log_total
        best = maxima.argmax(1, keepdim=True)  # the first of equals, so the lowest id wins a tie
        self.argmax = (best * _BLOCK + places.gather(1, best).long())[:, 0]

    def scores(self, request: Request) -> dict[str, Tensor]:
        scores = {"logprobs": self.logprobs, "greedy": self.argmax == self.targets}
        if request.entropy:
            offsets = self.maxima - self.log_total[:, None]
            scores["entropy"] = -(offsets.exp() * (self._products + self.sums * offsets)).sum(1)
        for name, column in SCORE_COLUMNS.items():
            if column.compute and (values := column.compute(self, request)) is not None:
                scores[name] = values
        return {name: v.float() if v.is_floating_point() else v for name, v in scores.items()}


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
        bands = [
            (band.logprobs, band.log_total) for band in _Tiles(head, logits).summaries(targets)
        ]
        logprobs, log_total = map(torch.cat, zip(*bands, strict=True))
        ctx.save_for_backward(hidden, weight, bias, targets, log_total)
        ctx.transform, ctx.head = transform, head
        return logprobs.to(logits.buffer(0).dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, log_total = ctx.saved_tensors
        logits, needed = LinearLogits(hidden, weight, bias, ctx.transform), ctx.needs_input_grad[:3]
        try:
            found = _Tiles(ctx.head, logits).gradients(targets, log_total, upstream, needed)
        except _GivenUp:  # Other ranks may be waiting inside this pass, so it must go on.
            found = _gradients_by(ctx.head.tiled, logits, targets, upstream, needed)
        return *found, None, None, None  # autograd casts them back


def _gradients_by(
    head: TiledHead,
    logits: LinearLogits,
    targets: Tensor,
    upstream: Tensor,
    needed: tuple[bool, ...],
) -> list[Tensor | None]:
    leaves: list[Any] = [
        None if value is None else value.detach().requires_grad_(wanted)
        for value, wanted in zip((logits.hidden, logits.weight, logits.bias), needed, strict=True)
    ]
    hidden, weight, bias = leaves
    with torch.enable_grad():
        values = head.log_probs(replace(logits, hidden=hidden, weight=weight, bias=bias), targets)
    values.backward(upstream)
    return [None if leaf is None else leaf.grad for leaf in leaves]


def _transformed(bare: Tensor, bias: Tensor | None, inner: Tensor, outer: Tensor | None) -> Tensor:
    """A LogitTransform as `inner * x`, or with a soft cap as `outer * tanh(inner * x)`."""
    scaled = (bare if bias is None else bare + bias) * inner
    return scaled if outer is None else scaled.tanh() * outer


def _reduce(
    tile: Tensor, targets: Tensor, *, bias: Tensor | None, inner: Tensor, outer: Tensor | None
) -> tuple[Tensor, ...]:
    """A kernel. `tile` is [n, W], and `targets` [n] count from its first column.

    It returns [n, 1] the target's logit, or 0 if that lies in another tile. Then, each [n, blocks]:
    the maximum, its first place, and with x a logit less the maximum, the sums of e^x and x e^x.
    """
    width = tile.shape[1]
    local = targets.clamp(0, width - 1)[:, None]
    own_bias = None if bias is None else bias[local]
    picked = _transformed(tile.gather(1, local), own_bias, inner, outer)
    picked = picked.where(local == targets[:, None], 0)

    logits = _transformed(tile, bias, inner, outer).clamp(min=_LEAST)
    blocks = F.pad(logits, (0, -width % _BLOCK), value=_LEAST).unflatten(1, (-1, _BLOCK))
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
    """A kernel: [n, W] the gradient of `tile`. `shift`, `factor` and `upstream` are [n, 1]."""
    logits = _transformed(tile, bias, inner, outer)
    is_target = torch.arange(tile.shape[1], device=tile.device) == targets[:, None]
    gradient = (logits - shift).exp() * factor + torch.where(is_target, upstream, 0)
    slope = inner if outer is None else inner * outer * (1 - (logits * outer.reciprocal()).square())
    return (gradient * slope).to(to)


@cache
def _compiled(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled for any first size of the positional arguments, and for all else as it is."""
    from torch._dynamo import config as dynamo
    from torch.fx.experimental import _config as shapes

    def never_eager(*by_row: Tensor, **shared: Any) -> Any:
        if not torch.compiler.is_compiling():  # it would be slower than the tiled head
            raise NotCompiled
        return kernel(*by_row, **shared)

    options: dict[str, Any] = dict(_OPTIONS)
    compiled = torch.compile(never_eager, fullgraph=True, dynamic=False, options=options)
    compiled = dynamo.patch(recompile_limit=256)(compiled)
    # Without this, a tile of one row would get a kernel of its own.
    compiled = shapes.patch(backed_size_oblivious=True)(compiled)  # type: ignore[attr-defined]

    def launch(*by_row: Tensor, **shared: Any) -> Any:
        for tensor in by_row:
            torch._dynamo.mark_dynamic(tensor, 0, hint_override=_USUAL_HEIGHT)
        return compiled(*by_row, **shared)

    return launch
