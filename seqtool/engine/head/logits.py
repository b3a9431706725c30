"""Logits that can be had one tile at a time, so that the whole matrix never has to exist."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from seqtool.batching.layout import ceil_div
from seqtool.engine.matmul import CpuKernels, can_unround, current_kernels, unrounded_product

_CPU_TILE = (1024, 2048)  # 8 MB, which stays in the last-level cache between passes
_GPU_TILE = (4096, 16384)  # at most
_GPU_TILE_SHARE = 1 / 256  # of the device's memory
_LOWEST_LOGIT = -1e30  # stands in for a forbidden token's -inf, which would turn sums into NaN
_SAMPLED_ROWS = 64  # of the weight, for their median


@dataclass(frozen=True)
class LogitTransform:
    """What follows the head's linear layer: `cap * tanh(scale * x / cap) / temperature`."""

    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap / self.temperature)
        factor = self.scale / self.temperature
        if factor == 1:
            return logits
        return logits.mul_(factor)

    def slope(self, logits: Tensor) -> Tensor | float:
        """Return the derivative of the transform, given its output."""
        factor = self.scale / self.temperature
        if self.cap is None:
            return factor
        return (logits * (self.temperature / self.cap)).square_().neg_().add_(1).mul_(factor)


class Logits(Protocol):
    """A [U, V] matrix of logits, with a row for each prediction."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def buffer(self, size: int) -> Tensor:
        """Allocate flat memory of the tiles' dtype, fp32 at least, on their device."""

    def tile(self, rows: slice, columns: slice, buffer: Tensor) -> Tensor:
        """Return a tile of logits, which the caller may overwrite. It may lie in `buffer`."""

    def at_temperature(self, temperature: float) -> Logits: ...

    def first_columns(self, count: int) -> Logits:
        """Return the logits [U, count] of the first ids. Their softmax leaves the others out."""


@dataclass(frozen=True)
class LinearLogits:
    """The logits `transform(hidden @ weight.T + bias)`, of which a tile is computed on request."""

    hidden: Tensor  # [U, H]
    weight: Tensor  # [V, H]
    bias: Tensor | None = None  # [V]
    transform: LogitTransform = LogitTransform()
    # These are taken when the logits are made, as a reference's are read in the model's block.
    kernels: CpuKernels = field(default_factory=current_kernels)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.hidden), len(self.weight)

    def buffer(self, size: int) -> Tensor:
        return _buffer_like(self.hidden, size)

    def tile(self, rows: slice, columns: slice, buffer: Tensor) -> Tensor:
        hidden = self.hidden[rows]
        weight = self.weight[columns]
        tile = buffer[: len(hidden) * len(weight)].view(len(hidden), len(weight))
        # Logits are never rounded to 16 bits: at GPT-2's -100, bf16 steps by a half.
        if hidden.is_cuda and hidden.element_size() == 2:
            torch.mm(hidden, weight.to(hidden.dtype).T, out_dtype=tile.dtype, out=tile)
        elif self.kernels.unrounds_logits and can_unround(hidden.shape[1]):
            unrounded_product(hidden.bfloat16(), weight.bfloat16().T, tile)
        elif self.kernels.takes_onednn(len(hidden), *weight.T.shape):
            tile = self.kernels.product(hidden, (weight - self.centre).T).add_(self._offsets[rows])
        else:
            torch.mm(hidden.to(tile.dtype), weight.to(tile.dtype).T, out=tile)
        if self.bias is not None:
            tile += self.bias[columns].to(tile.dtype).clamp(min=_LOWEST_LOGIT)
        return self.transform.apply_(tile)

    @cached_property
    def centre(self) -> Tensor:
        """A typical row [H] of the weight in fp32, which oneDNN's products leave out.

        oneDNN adds a logit's terms in one chain, which rounds at each step. Near GPT-2's -100, the
        part that all logits share would double the error.
        """
        sample = self.weight[:: max(1, len(self.weight) // _SAMPLED_ROWS)]
        return sample.float().median(0).values

    @cached_property
    def _offsets(self) -> Tensor:
        """The logits [U, 1] of `centre`."""
        return (self.hidden * self.centre).sum(1, keepdim=True)

    def at_temperature(self, temperature: float) -> LinearLogits:
        return replace(self, transform=replace(self.transform, temperature=temperature))

    def first_columns(self, count: int) -> LinearLogits:
        bias = None if self.bias is None else self.bias[:count]
        return replace(self, weight=self.weight[:count], bias=bias)


@dataclass(frozen=True)
class ReadyLogits:
    """Ready logits are those that the model computed itself, as its head cannot be tiled."""

    values: Tensor  # [U, V]
    temperature: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def buffer(self, size: int) -> Tensor:
        return _buffer_like(self.values, size)

    def tile(self, rows: slice, columns: slice, buffer: Tensor) -> Tensor:
        values = self.values[rows, columns]
        tile = buffer[: values.numel()].view(values.shape).copy_(values).div_(self.temperature)
        return tile.clamp_(min=_LOWEST_LOGIT)

    def at_temperature(self, temperature: float) -> ReadyLogits:
        return replace(self, temperature=temperature)

    def first_columns(self, count: int) -> ReadyLogits:
        return replace(self, values=self.values[:, :count])


def _buffer_like(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.promote_types(like.dtype, torch.float32))


@dataclass(frozen=True)
class Tiling:
    """How a matrix of `shape` is cut into tiles of at most [height, width]."""

    shape: tuple[int, int]
    height: int
    width: int

    @classmethod
    def of(cls, logits: Logits, chunk_size: int | None) -> Tiling:
        count, vocabulary = logits.shape
        tallest, width = _tile_for(logits.buffer(0).device)
        # Heights are equal, as a last tile of a few rows would read all weights for little work.
        bands = max(1, ceil_div(count, chunk_size or tallest))
        height = max(1, ceil_div(count, bands))
        return cls(logits.shape, height, min(width, vocabulary))

    @property
    def area(self) -> int:
        return self.height * self.width

    def rows(self) -> Iterator[slice]:
        """Yield at least one slice, so that no targets still give results of the right kind."""
        for start in range(0, max(self.shape[0], 1), self.height):
            yield slice(start, start + self.height)

    def columns(self) -> Iterator[slice]:
        for start in range(0, self.shape[1], self.width):
            yield slice(start, start + self.width)


def _tile_for(device: torch.device) -> tuple[int, int]:
    """Return the largest height and width of a tile on `device`."""
    if device.type != "cuda":
        return _CPU_TILE
    height, widest = _GPU_TILE
    memory = torch.cuda.get_device_properties(device).total_memory
    cells = int(memory * _GPU_TILE_SHARE) // 4  # of fp32
    width = max(cells // height // 1024, 1) * 1024
    return height, min(width, widest)


def locate(targets: Tensor, columns: slice, width: int) -> tuple[Tensor, Tensor]:
    """Find ids [n] or [n, k] in a tile.

    Returns their columns [n, 1] or [n, k], clamped into the tile, and whether each lies in it.
    """
    local = targets - columns.start
    clamped = local.clamp(0, width - 1)
    inside = clamped == local
    if clamped.ndim > 1:
        return clamped, inside
    return clamped[:, None], inside
