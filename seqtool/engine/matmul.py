"""Which library multiplies matrices on this CPU, and the products themselves.

torch's fp32 matmul is MKL's, which leaves AVX-512 unused on AMD, and its 16-bit matmul is several
times slower than fp32 on a CPU without instructions for it. The choice follows from the CPU's kind
and the operands' shapes, never from timing, so that a run repeats bit for bit.

- `onednn` takes large fp32 products, forward and backward: those of linear layers, the head and
  attention (attention/stacked.py). Experts' 3-D weights stay with torch.
- `bf16_head` gives the head the CPU's bf16 instructions, with a second product that takes back the
  rounding. Beside `onednn`, only the head's gradients use them. It has not been timed on Intel.
- `upcast` multiplies 16-bit linear layers in fp32, and rounds the result.

SEQTOOL_CPU_KERNELS=default, onednn or bf16 overrides the choice. With it, the tests check every
kernel against an fp64 pass on any CPU.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from seqtool.batching.layout import ceil_div
from seqtool.engine.precision import Precision
from seqtool.errors import ConfigError, either
from seqtool.private_api.torch import onednn_linear

OVERRIDE = "SEQTOOL_CPU_KERNELS"
_CHOICES = ("auto", "default", "onednn", "bf16")
_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16"),
}
# oneDNN compiles a kernel for each new shape, which takes about 0.5 ms and 0.7 MB. It and torch
# would each keep the last 1,024, though few outlive the batch whose length they are for.
_CACHE_SIZES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96", "LRU_CACHE_CAPACITY": "96"}
# Smaller products are faster without oneDNN.
_LEAST_ROWS = 32
_LEAST_INNER = 32  # For a weight's gradient, this is the number of positions.
_LEAST_COLUMNS = 128
_LEAST_MULTIPLY_ADDS = 2**23
_TALLEST_BLOCK = 256  # rows
_LEAST_WIDTH_FOR_SPARE_ROWS = 512
_PAD_FROM = 256  # rows
_PAD_UP_TO = 2**22  # weights; a larger copy would be faulted in page by page each time
_PANEL = 16  # columns: one cache line


@dataclass(frozen=True)
class CpuKernels:
    """Which kernels replace torch's default matmul. With nothing set, none does."""

    onednn: bool = False  # fp32 products go to oneDNN
    upcast: bool = False  # 16-bit linear layers multiply in fp32, and round the result
    bf16_head: bool = False  # the head multiplies in bf16, as torch's linear layers already do
    # With this, small products use them too, so that the self-check's few tokens test them.
    every_size: bool = False

    def names(self) -> list[str]:
        return [name for name in ("onednn", "upcast", "bf16_head") if getattr(self, name)]

    @property
    def unrounds_logits(self) -> bool:
        """Say whether logits take two bf16 products. On AMD, one in fp32 by oneDNN is faster."""
        return self.bf16_head and not self.onednn

    def takes_onednn(self, rows: int, inner: int, columns: int) -> bool:
        """Say whether oneDNN gets the product of [rows, inner] and [inner, columns]."""
        work = rows * inner * columns
        if self.every_size:
            return self.onednn and work > 0
        wide = rows >= _LEAST_ROWS and inner >= _LEAST_INNER and columns >= _LEAST_COLUMNS
        return self.onednn and wide and work >= _LEAST_MULTIPLY_ADDS

    def spare_rows(self, rows: int, width: int) -> int:
        """Return how many more rows would make the products of a model of `width` faster.

        oneDNN cuts the rows into the tallest equal blocks that it can, and copies the weight anew
        for each. So 1,023 rows make eleven blocks, and take longer than the four of 1,024 rows.
        """
        if not self.onednn or width < _LEAST_WIDTH_FOR_SPARE_ROWS:
            return 0
        if self.every_size:
            return 1
        if rows <= _TALLEST_BLOCK:
            return 0
        blocks = 2 * ceil_div(rows, 2 * _TALLEST_BLOCK)  # Two threads want an even number.
        return -rows % blocks

    def product(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiply [M, K] by [K, N] and add [N], all at most fp32, in fp32 and without gradient.

        The result's rows may have gaps between them.
        """
        left = left.float()
        right = right.float()
        if bias is not None:
            bias = bias.float()
        if not self.takes_onednn(len(left), *right.shape):
            with torch.autocast("cpu", enabled=False):
                if bias is None:
                    return left @ right
                return torch.addmm(bias, left, right)
        is_tall = self.every_size or len(left) >= _PAD_FROM
        if not (is_tall and _repays_padding(right)):
            return onednn_product(_row_major(left), right, bias)
        if bias is not None:
            bias = F.pad(bias, (0, _PANEL))
        # Any columns will do. F.pad would fill the whole copy with zeros first.
        wider = torch.cat([right, right[:, :_PANEL]], 1)
        return onednn_product(_row_major(left), wider, bias)[:, :-_PANEL]


DEFAULT_KERNELS = CpuKernels()


def choose_kernels(device: torch.device, precision: Precision) -> CpuKernels:
    """Choose the kernels for this CPU, or those that SEQTOOL_CPU_KERNELS asks for.

    Call it before the model first runs, as oneDNN reads the sizes of its caches only once.
    """
    asked = os.environ.get(OVERRIDE) or "auto"
    if asked not in _CHOICES:
        raise ConfigError(f"{OVERRIDE} must be {either(list(_CHOICES))}, not '{asked}'.")
    dtype = precision.compute
    if device.type != "cpu" or asked == "default" or dtype.itemsize > 4:
        return DEFAULT_KERNELS
    has_onednn = torch.backends.mkldnn.is_available()
    if asked == "onednn" and not has_onednn:
        raise ConfigError(f"{OVERRIDE}=onednn, but this build of torch has no oneDNN.")
    cpu = torch.cpu.get_capabilities()
    # Only AMD's designs have SSE4a, and a virtual machine may hide the CPU's name.
    mkl_lags = bool(cpu.get("sse4a") and cpu.get("avx512_f")) and torch.backends.mkl.is_available()
    has_instructions = any(cpu.get(name) for name in _INSTRUCTIONS.get(dtype, ()))
    forces_bf16 = asked == "bf16" and dtype == torch.bfloat16
    native = (has_onednn and has_instructions) or forces_bf16
    kernels = CpuKernels(
        onednn=asked == "onednn" or (has_onednn and mkl_lags),
        upcast=dtype.itemsize == 2 and not native and cpu["architecture"] == "x86_64",
        bf16_head=dtype == torch.bfloat16 and native,
    )
    if kernels.onednn or native:
        for name, size in _CACHE_SIZES.items():
            os.environ.setdefault(name, size)
    return kernels


_current: ContextVar[CpuKernels] = ContextVar("cpu_kernels", default=DEFAULT_KERNELS)


def current_kernels() -> CpuKernels:
    """Return the kernels of the innermost `using_kernels` block."""
    return _current.get()


@contextmanager
def using_kernels(kernels: CpuKernels) -> Iterator[None]:
    token = _current.set(kernels)
    try:
        yield
    finally:
        _current.reset(token)


def onednn_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply fp32 [M, K] by [K, N] and add [N], through oneDNN whatever their size."""
    # With gaps in `right`, oneDNN would take its reference kernel, which is 1,000 times slower.
    weight = right.T if right.T.is_contiguous() else right.contiguous().T
    if bias is not None:
        bias = bias.contiguous()
    return onednn_linear(left, weight, bias)


def _repays_padding(right: Tensor) -> bool:
    """Say whether a tall product is faster with a wider copy of `right` [K, N], made for it alone.

    oneDNN reads a row-major one in place, unless N is a power of two. Where N is a multiple of
    128, such as GPT-2's 3,072, its rows then evict each other from the cache, at up to half speed.
    """
    width = right.shape[1]
    collides = right.is_contiguous() and width % 128 == 0 and width.bit_count() > 1
    return collides and right.numel() <= _PAD_UP_TO


def _row_major(matrix: Tensor) -> Tensor:
    """Make `matrix` contiguous, on all cores where it is a transpose: torch would use only one."""
    rows, columns = matrix.shape
    if matrix.is_contiguous() or not matrix.T.is_contiguous() or rows % _PANEL:
        return matrix.contiguous()
    panels = matrix.T.view(columns, -1, _PANEL).transpose(0, 1).contiguous()
    # A channel shuffle transposes each pixel's channels, with vector instructions.
    pixels = panels.view(1, len(panels), 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixels, columns).permute(0, 2, 3, 1).reshape(rows, columns)


def unrounded_product(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """Write the product of bf16 [M, K] and [K, N] into the fp32 `out`, by bf16 instructions.

    On the CPU, torch rounds such a product to bf16. But it adds to a matrix before it rounds, so
    a second product, added to minus the first, is what rounding took. The two keep 16 significant
    bits, where bf16 has 8: a logit near -100 is then within 0.0005, not 0.25.
    """
    rounded = left @ right
    out.copy_(rounded)
    return out.add_(rounded.neg_().addmm_(left, right))


@cache
def can_unround(inner: int) -> bool:
    """Test whether `unrounded_product` is accurate for K = `inner`. No library promises that."""
    generator = torch.Generator().manual_seed(0)
    left, right = torch.rand(2, 64, inner, generator=generator, dtype=torch.float32).bfloat16()
    exact = left.double() @ right.double().T
    product = unrounded_product(left, right.T, torch.empty_like(exact, dtype=torch.float32))
    return bool(((product - exact).abs() <= exact * 2**-14).all())
