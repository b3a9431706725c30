"""The recurrences that transformers shares among its hybrid models, on the pieces of a tree.

Each class holds one call's arguments. Its `trunks` hands a batch of trunks to the function that
the model called, which on a GPU is the kernel of an installed package. Its `twigs` computes the
same recurrence in closed form, as one chunk whose causal mask is the tree's ancestry.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqtool.batching.layout import ceil_div

# The work within a chunk grows with its square. Mamba2's usual 256 suits only the GPU's kernels.
_CPU_CHUNK = 64
_L2_EPSILON = 1e-6


class Scan(ABC):
    """One call of a recurrence on a row of T positions."""

    inputs: list[Tensor]  # each [1, T, ...]
    gates: list[Tensor]  # likewise. Where they are all 0, a position leaves the state as it is.

    @property
    def takes_twigs(self) -> bool:
        return True

    @abstractmethod
    def trunks(
        self, tensors: list[Tensor], state: Tensor | None, needs_state: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output [B, n, heads, D], and if it is needed the state after it [B, ...].

        `tensors` are the inputs and then the gates, each [B, n, ...]. `state` precedes them.
        """

    @abstractmethod
    def twigs(self, tensors: list[Tensor], state: Tensor | None, ancestry: Tensor) -> Tensor:
        """Return the output as `trunks` does, for positions with this `ancestry` [B, n, n]."""


class DeltaRule(Scan):
    """Gated DeltaNet. Its state [heads, K, V] decays, and is corrected to map a key to a value."""

    def __init__(
        self,
        function: Callable[..., Any],
        tensors: tuple[Tensor, Tensor, Tensor],
        log_decay: Tensor,
        beta: Tensor,
        normalises: bool,
    ) -> None:
        """`tensors` are the query, the key and the value, each [1, T, heads, D]."""
        self._function = function
        self._normalises = normalises
        self.inputs = list(tensors)
        self.gates = [log_decay, beta]

    @property
    def takes_twigs(self) -> bool:
        """Kimi's variant has a decay for each channel, which the closed form here does not take."""
        return self.gates[0].ndim == 3

    def trunks(
        self, tensors: list[Tensor], state: Tensor | None, needs_state: bool
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value, log_decay, beta = tensors
        options = {"chunk_size": _even_chunk(query.shape[1])} if query.is_cpu else {}
        output, state = self._function(
            query,
            key,
            value,
            g=log_decay,
            beta=beta,
            initial_state=state,
            output_final_state=needs_state,
            use_qk_l2norm_in_kernel=self._normalises,
            **options,
        )
        return output, state

    def twigs(self, tensors: list[Tensor], state: Tensor | None, ancestry: Tensor) -> Tensor:
        query, key, value, log_decay, beta = map(_heads_first, tensors)
        length = query.shape[2]
        # Queries and keys meet the same matrices, so they are stacked: [B, key heads, 2n, K].
        readers = torch.cat([query, key], 2)
        if self._normalises:
            readers = readers * torch.rsqrt(readers.square().sum(-1, keepdim=True) + _L2_EPSILON)
        from_start, between = _decays(log_decay, ancestry)
        products = _for_each_head(readers @ readers[:, :, length:].mT, value.shape[1])
        query_key, key_key = (half * between for half in products.chunk(2, 2))

        from_state = None
        if state is not None:
            recalled = _for_each_head(readers, value.shape[1]) @ state.float()
            from_state, predicted = (half * from_start for half in recalled.chunk(2, 2))
            value = value - predicted
        # A token writes only what the state and its ancestors' writes do not already predict.
        beta = beta[..., None]
        written = torch.linalg.solve_triangular(
            key_key * beta, value * beta, upper=False, unitriangular=True
        )
        output = query_key @ written
        if from_state is not None:
            output = output + from_state
        output = output * query.shape[-1] ** -0.5
        result: Tensor = output.transpose(1, 2).to(tensors[0].dtype)
        return result


class Mamba2(Scan):
    """Mamba2. Its state [heads, D, N] decays, is written through B, and is read through C."""

    def __init__(
        self,
        function: Callable[..., Any],
        tensors: tuple[Tensor, Tensor, Tensor],
        step: Tensor,
        decay_rate: Tensor,
        skip: Tensor | None,
        chunk_size: int,
    ) -> None:
        """`tensors` are x [1, T, heads, D], and B and C [1, T, groups, N].

        `step` [1, T, heads] is the time step after its bias, softplus and limits. `decay_rate` and
        `skip`, each [heads], are the paper's A and D.
        """
        self._function = function
        self._decay_rate = decay_rate
        self._skip = skip
        self._chunk_size = chunk_size
        self.inputs = list(tensors)
        self.gates = [step]

    def trunks(
        self, tensors: list[Tensor], state: Tensor | None, needs_state: bool
    ) -> tuple[Tensor, Tensor | None]:
        x, writers, readers, step = tensors
        result = self._function(
            x,
            step,
            self._decay_rate,
            writers,
            readers,
            chunk_size=_even_chunk(x.shape[1]) if x.is_cpu else self._chunk_size,
            D=self._skip,
            initial_states=state,
            return_final_states=needs_state,
        )
        if needs_state:
            return result[0], result[1]
        return result, None

    def twigs(self, tensors: list[Tensor], state: Tensor | None, ancestry: Tensor) -> Tensor:
        x, writers, readers, step = map(_heads_first, tensors)
        heads = x.shape[1]
        from_start, between = _decays(step * self._decay_rate[:, None], ancestry)
        weights = _for_each_head(readers @ writers.mT, heads) * between * step[:, :, None]
        output = weights @ x
        if state is not None:
            output = output.addcmul(_for_each_head(readers, heads) @ state.float().mT, from_start)
        if self._skip is not None:
            output = output.addcmul(x, self._skip.float()[:, None, None])
        return output.transpose(1, 2)


def time_step(
    raw: Tensor, bias: Tensor | None, softplus: bool, limits: tuple[float, float]
) -> Tensor:
    """Return Mamba2's time step [1, T, heads]. Left to the scan, it could not be 0 on padding."""
    step = raw.float()
    if bias is not None:
        step = step + bias.float()
    if softplus:
        step = F.softplus(step)
    return step.clamp(*limits)


def _decays(log_decay: Tensor, ancestry: Tensor) -> tuple[Tensor, Tensor]:
    """Accumulate `log_decay` [B, heads, n] along the paths of a twig.

    Return the decay from the twig's start to each position [B, heads, n, 1], and that from each
    position to each of its descendants [B, heads, n, n], which is 0 for any other pair.
    """
    total = log_decay @ ancestry.mT.float()
    between = total[..., :, None] - total[..., None, :]
    return total.exp()[..., None], between.masked_fill(~ancestry[:, None], -torch.inf).exp()


def _heads_first(values: Tensor) -> Tensor:
    """Turn [B, n, heads, ...] into [B, heads, n, ...] in fp32."""
    return values.transpose(1, 2).float()


def _for_each_head(values: Tensor, heads: int) -> Tensor:
    """Repeat `values` [B, groups, ...] for the heads of each group."""
    if values.shape[1] == heads:
        return values
    return values.repeat_interleave(heads // values.shape[1], 1)


def _even_chunk(length: int) -> int:
    """Return a size of chunk that leaves almost no padding, as the scan fills its last chunk."""
    return ceil_div(length, ceil_div(length, _CPU_CHUNK))
