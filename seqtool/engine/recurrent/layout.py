"""Run a packed row through the convolutions and scans of a hybrid model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from seqtool.engine.attention.visibility import Visibility
from seqtool.engine.failures import Unsupported
from seqtool.engine.prefixes import Carry
from seqtool.engine.recurrent.scans import DeltaRule, Mamba2, Scan, time_step
from seqtool.engine.recurrent.tree import ConvolutionPlan, PieceBatch, ScanPlan

LONGEST_TWIG = 64
# With this limit, the self-check's few tokens make both trunks and twigs.
LONGEST_TWIG_IN_PROBES = 8
# transformers' own scans take time that grows with the square of their length: Mamba2's always, and
# the delta rule's in backward. The GPU's kernels do not.
_LONGEST_CPU_TRUNK = 1024
_HARMLESS_TENSORS = {"position_ids", "cache_position", "mm_token_type_ids", "token_type_ids"}


class RecurrentLayout:
    """How one packed row passes through recurrent layers. Its plans serve all the layers.

    The public methods stand in for transformers' functions. Each takes the function that it
    replaces, and then that function's own arguments.
    """

    def __init__(
        self, visibility: Visibility, device: torch.device, carry: Carry | None, longest_twig: int
    ) -> None:
        carried = visibility.carried
        self._until = visibility.until[carried:] - carried
        self._depths = visibility.positions[carried:] - carried
        self._device = device
        self._carry = carry
        self._longest_twig = longest_twig
        self._cuts = [length - carried for length in carry.snapshot_lengths()] if carry else []
        self._scan_plans: dict[int, ScanPlan] = {}  # by their longest twig
        self._convolution_plans: dict[int, ConvolutionPlan] = {}  # by their reach
        # A GPU runs the model's own convolution, which may be an installed kernel.
        self.sums_shifts = device.type == "cpu"
        self.scans = 0  # how many have run
        self.convolutions = 0

    def convolve(
        self,
        function: Callable[..., Tensor],
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **others: Any,
    ) -> Tensor:
        """Convolve `hidden_states` [1, C, T] with `weight` [C, width] along the tree's paths."""
        self._check_call("convolution", hidden_states.mT, others)
        self.convolutions += 1
        reach = (weight.shape[-1] - 1) * dilation
        if reach not in self._convolution_plans:
            self._convolution_plans[reach] = ConvolutionPlan(self._depths, reach, self._device)
        plan = self._convolution_plans[reach]

        fed = hidden_states[0].mT
        before = self._carried_state()
        if before is None:
            before = fed.new_zeros(reach, fed.shape[1])
        inputs = torch.cat([before, fed])
        self._leave_states([inputs[cut : cut + reach] for cut in self._cuts])
        spread = plan.spread(inputs)
        if self.sums_shifts:
            outputs = plan.collect(_shifted_sum(spread, weight, bias, dilation))
            if activation is not None:
                outputs = ACT2FN[activation](outputs)
        else:
            whole = function(
                spread.mT[None], weight, bias, activation=activation, dilation=dilation
            )
            outputs = plan.collect(whole[0].mT[reach:])
        return outputs.to(hidden_states.dtype).mT[None]

    def delta_rule(
        self,
        function: Callable[..., Any],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **others: Any,
    ) -> tuple[Tensor, None]:
        self._check_call("scan", query, others)
        scan = DeltaRule(function, (query, key, value), g, beta, use_qk_l2norm_in_kernel)
        return self._scan(scan), None

    def mamba2(
        self,
        function: Callable[..., Any],
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        chunk_size: int,
        D: Tensor | None = None,
        dt_bias: Tensor | None = None,
        dt_softplus: bool = False,
        dt_limit: tuple[float, float] = (0.0, torch.inf),
        **others: Any,
    ) -> Tensor:
        self._check_call("scan", hidden_states, others)
        step = time_step(dt, dt_bias, dt_softplus, dt_limit)
        return self._scan(Mamba2(function, (hidden_states, B, C), step, A, D, chunk_size))

    def decline(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        """Stand in for a kernel that fuses a whole layer. On None, the layer takes its steps."""

    def _scan(self, scan: Scan) -> Tensor:
        """Run each piece from its parent's state, and return the output [1, T, heads, D]."""
        self.scans += 1
        plan = self._scan_plan(self._longest_twig if scan.takes_twigs else 0)
        split = [plan.split(values) for values in scan.inputs]
        split += [plan.split(gate, is_gate=True) for gate in scan.gates]
        states: dict[int, Tensor] = {}
        carried = self._carried_state()
        if carried is not None:
            states[0] = carried

        outputs = []
        for batch, *tensors in zip(plan.batches, *split, strict=True):
            state = _starting_states(batch, states)
            if batch.ancestry is not None:
                with torch.autocast(self._device.type, enabled=False):
                    outputs.append(scan.twigs(tensors, state, batch.ancestry))
                continue
            ends = [piece.end for piece in batch.pieces]
            output, state = scan.trunks(tensors, state, not plan.needed_states.isdisjoint(ends))
            outputs.append(output)
            if state is not None:
                states.update(zip(ends, state.unbind(), strict=True))
        self._leave_states([states[cut] for cut in self._cuts])
        return plan.join(outputs)

    def _scan_plan(self, longest_twig: int) -> ScanPlan:
        if longest_twig not in self._scan_plans:
            longest_trunk = _LONGEST_CPU_TRUNK if self._device.type == "cpu" else len(self._until)
            self._scan_plans[longest_twig] = ScanPlan(
                self._until, self._cuts, longest_twig, longest_trunk, self._device
            )
        return self._scan_plans[longest_twig]

    def _carried_state(self) -> Tensor | None:
        return self._carry.next_recurrent_state() if self._carry else None

    def _leave_states(self, states: list[Tensor]) -> None:
        if self._carry:
            self._carry.leave_recurrent_states(states)

    def _check_call(self, kind: str, values: Tensor, others: dict[str, Any]) -> None:
        """Refuse a call on other `values` than the row's [1, T, ...], or with unknown tensors."""
        if values.shape[:2] != (1, len(self._until)):
            raise Unsupported(f"its {kind} does not run on the row's own positions")
        for name, argument in others.items():
            if isinstance(argument, Tensor) and name not in _HARMLESS_TENSORS:
                raise Unsupported(f"its {kind} takes `{name}`")


def _shifted_sum(inputs: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    """Convolve `inputs` [reach + n, C] to [n, C] in fp32, as a sum of shifted copies.

    On a CPU, conv1d wants the channels first, and with the transposing it is several times as slow.
    """
    taps = weight.float().mT.contiguous()
    length = len(inputs) - (len(taps) - 1) * dilation
    outputs = inputs[:length] * taps[0]
    for index in range(1, len(taps)):
        start = index * dilation
        outputs.addcmul_(inputs[start : start + length], taps[index])
    if bias is not None:
        outputs += bias
    return outputs


def _starting_states(batch: PieceBatch, states: dict[int, Tensor]) -> Tensor | None:
    """Stack the states [B, ...] of the pieces' parents. Either all pieces have one, or none has."""
    if batch.pieces[0].parent not in states:
        return None
    if len(batch.pieces) == 1:
        return states[batch.pieces[0].parent][None]
    return torch.stack([states[piece.parent] for piece in batch.pieces])
