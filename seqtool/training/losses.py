"""Hand a micro-batch's outputs to the objective, check what it returns, and add its figures up."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqtool.errors import ConfigError
from seqtool.figures import ROUTING_KEYS
from seqtool.training.examples import TrainingSet
from seqtool.training.objectives import BuiltIn, Step, Targets
from seqtool.types import GlobalBatch

Outputs = dict[str, Tensor]  # the model's, by their names in Targets

# The trainer writes these keys to metrics.jsonl, so an objective's figures cannot have them.
_TRAINERS_KEYS = {"step", "lr", "grad_norm", "epoch", "examples", "tokens", "seconds", "loss_scale"}
_ADDITIVE_WITHIN = 1e-4


@dataclass
class FigureSums:
    """FigureSums holds an objective's sums, and counts for those that the normaliser skips."""

    sums: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, Any] = field(default_factory=dict)

    def add(self, other: FigureSums) -> None:
        for name, amount in other.sums.items():
            self.sums[name] = self.sums.get(name, 0) + amount
        for name, count in other.counts.items():
            self.counts[name] = self.counts.get(name, 0) + count

    def on_host(self) -> FigureSums:
        """Return a copy that holds floats in place of tensors."""
        return FigureSums(
            sums={name: float(amount) for name, amount in self.sums.items()},
            counts={name: float(count) for name, count in self.counts.items()},
        )

    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.sums.values()))

    @staticmethod
    def means(shares: Sequence[FigureSums], normaliser: float) -> dict[str, float]:
        """Add up the ranks' sums, and divide once. A figure whose count is 0 is left out."""
        whole = FigureSums()
        for share in shares:
            whole.add(share)
        means = {}
        for name, amount in whole.sums.items():
            count = whole.counts.get(name, normaliser)
            if count:
                means[name] = amount / count
        return means


class Loss:
    """A Loss computes the objective of a training set on the device."""

    def __init__(
        self, data: TrainingSet, to_device: Callable[[Tensor], Tensor] = Tensor.cpu
    ) -> None:
        self._data = data
        self._objective = data.objective
        self._to_device = to_device
        # Only a user's objective is checked for being a sum, and only once.
        self._seen_to_add_up = isinstance(data.objective, BuiltIn)

    def normaliser(self, step: Step) -> float:
        count = self._objective.normaliser(step)
        if not 0 < count < math.inf:
            raise self._misuse(f"its normaliser must be a number above 0, and is {count}")
        return count

    def of(
        self, batch: GlobalBatch, step: Step, members: list[int], outputs: list[Outputs]
    ) -> tuple[Tensor, FigureSums]:
        """Return the summed loss and figures of `members`, which must be whole bundles.

        `outputs` hold the members' targets in order, in one piece or several.
        """
        joined = {}
        for name in outputs[0]:
            joined[name] = torch.cat([_in_fp64(piece[name]) for piece in outputs])
        returned = self._objective.loss(self._targets(batch, step, members, joined))
        loss = returned.get("loss") if isinstance(returned, Mapping) else None
        if not isinstance(loss, Tensor) or loss.ndim:
            raise self._misuse("its `loss` must return a dict whose 'loss' is a tensor of one sum")
        if joined["logprobs"].requires_grad and not loss.requires_grad:
            raise self._misuse("its loss has no gradient, so nothing would be learnt")
        figures = self._figures(returned)
        if not self._seen_to_add_up and len(set(batch.bundles[members])) > 1:
            self._check_additive(batch, step, members, joined, float(loss.detach()))
        return loss, figures

    def _figures(self, returned: Mapping[str, Any]) -> FigureSums:
        """Check the sums that the objective returned, and detach them from the graph."""
        taken = returned.keys() & {*_TRAINERS_KEYS, *ROUTING_KEYS}
        if taken:
            name = min(taken)
            raise self._misuse(f"it returns '{name}', which metrics.jsonl has already. Rename it")
        figures = FigureSums()
        for name, value in returned.items():
            if isinstance(value, tuple):
                value, count = value
                figures.counts[name] = count.detach() if isinstance(count, Tensor) else count
            if not isinstance(value, Tensor) or value.ndim:
                raise self._misuse(f"its figure '{name}' must be a tensor of one sum")
            figures.sums[name] = value.detach()
        return figures

    @torch.no_grad()
    def _check_additive(
        self, batch: GlobalBatch, step: Step, members: list[int], outputs: Outputs, whole: float
    ) -> None:
        """Refuse a user's loss that is a mean, not a sum: the update would depend on batching."""
        self._seen_to_add_up = True
        counts = [batch.examples[index].num_targets for index in members]

        def loss_of(chosen: NDArray[np.bool_]) -> float:
            mask = self._to_device(torch.from_numpy(chosen.repeat(counts)))
            subset = {name: values[mask] for name, values in outputs.items()}
            targets = self._targets(batch, step, np.array(members)[chosen].tolist(), subset)
            loss: Any = self._objective.loss(targets)["loss"]
            return float(loss)

        is_first = batch.bundles[members] == batch.bundles[members[0]]
        pieces = [loss_of(is_first), loss_of(~is_first)]
        tolerance = _ADDITIVE_WITHIN * sum(map(abs, pieces))
        if abs(sum(pieces) - whole) <= tolerance:
            return
        # A loss that draws random numbers or keeps a running value cannot be judged in this way.
        if abs(loss_of(np.ones_like(is_first)) - whole) <= tolerance:
            raise self._misuse(
                f"its loss is {whole:.6g} on a micro-batch, but {sum(pieces):.6g} summed over two "
                "parts of it, so the update would depend on how a step is divided. Return sums, "
                "not means, and set `unit` to the part or record if one term needs all of it"
            )

    def _targets(
        self, batch: GlobalBatch, step: Step, members: list[int], outputs: Outputs
    ) -> Targets:
        """Gather what the objective is given for the N targets of `members`."""
        logprobs = outputs["logprobs"]

        def placed(values: NDArray[Any]) -> Tensor:
            tensor = torch.from_numpy(values)
            if tensor.is_floating_point():
                tensor = tensor.to(logprobs.dtype)
            return self._to_device(tensor)

        examples = [batch.examples[index] for index in members]
        counts = [example.num_targets for example in examples]
        # `firsts` [P] is each unit's first member, and `units` is each member's unit, from 0.
        _, firsts, units = np.unique(batch.bundles[members], return_index=True, return_inverse=True)
        reference_sums = self._data.reference_sums
        stored = [example.columns or {} for example in examples]
        columns = {}
        for name in stored[0]:
            columns[name] = placed(np.concatenate([of_example[name] for of_example in stored]))
        for name, default in self._objective.column_defaults.items():
            if name not in columns:
                columns[name] = logprobs.new_full(logprobs.shape, default)
        items = batch.items[batch.owners[members][firsts]]
        return Targets(
            units=placed(units.repeat(counts)),
            parts=placed(batch.sides[members].repeat(counts)),
            num_units=len(firsts),
            columns=columns,
            step=step,
            reference=None if reference_sums is None else placed(reference_sums[items]),
            **outputs,
        )

    def _misuse(self, cause: str) -> ConfigError:
        return ConfigError(f"objective={self._data.objective_name}: {cause}.")


def _in_fp64(values: Tensor) -> Tensor:
    return values if values.is_mps else values.double()  # Apple's GPUs have no fp64.
