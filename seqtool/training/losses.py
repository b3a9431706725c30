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
from seqtool.training.examples import TrainingSet
from seqtool.training.objectives import BuiltIn, Step, Targets
from seqtool.types import GlobalBatch

Outputs = dict[str, Tensor]  # the model's, by their names in Targets

_TRAINERS_KEYS = {"step", "lr", "grad_norm", "epoch", "examples", "tokens", "seconds", "loss_scale"}
_ADDITIVE_WITHIN = 1e-4


@dataclass
class FigureSums:
    """An objective's summed figures, and the counts of any that the normaliser does not divide."""

    sums: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, Any] = field(default_factory=dict)

    def add(self, other: FigureSums) -> None:
        for ours, theirs in ((self.sums, other.sums), (self.counts, other.counts)):
            ours |= {name: ours.get(name, 0) + value for name, value in theirs.items()}

    def on_host(self) -> FigureSums:
        return FigureSums(*({k: float(v) for k, v in each.items()} for each in vars(self).values()))

    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.sums.values()))

    @staticmethod
    def means(shares: Sequence[FigureSums], normaliser: float) -> dict[str, float]:
        """Add up the ranks' sums, and divide once. A figure whose count is 0 is left out."""
        whole = FigureSums()
        for share in shares:
            whole.add(share)
        counts = {name: whole.counts.get(name, normaliser) for name in whole.sums}
        return {name: whole.sums[name] / count for name, count in counts.items() if count}


class Loss:
    """The objective of a training set, on the device."""

    def __init__(
        self, data: TrainingSet, to_device: Callable[[Tensor], Tensor] = Tensor.cpu
    ) -> None:
        self._data, self._objective, self._to_device = data, data.objective, to_device
        self._seen_to_add_up = isinstance(data.objective, BuiltIn)

    def normaliser(self, step: Step) -> float:
        count = self._objective.normaliser(step)
        if not 0 < count < math.inf:
            raise self._misuse(f"its normaliser must be a number above 0, and is {count}")
        return count

    def of(
        self, batch: GlobalBatch, step: Step, members: list[int], outputs: list[Outputs]
    ) -> tuple[Tensor, FigureSums]:
        """The summed loss and figures of `members`, which must be whole bundles.

        `outputs` hold the members' targets in order, in one piece or several.
        """
        joined = {
            name: torch.cat([_in_fp64(each[name]) for each in outputs]) for name in outputs[0]
        }
        found = self._objective.loss(self._targets(batch, step, members, joined))
        loss = found.get("loss") if isinstance(found, Mapping) else None
        if not isinstance(loss, Tensor) or loss.ndim:
            raise self._misuse("its `loss` must return a dict whose 'loss' is a tensor of one sum")
        if joined["logprobs"].requires_grad and not loss.requires_grad:
            raise self._misuse("its loss has no gradient, so nothing would be learnt")
        for name in found.keys() & _TRAINERS_KEYS:
            raise self._misuse(f"it returns '{name}', which metrics.jsonl has already. Rename it")
        figures = FigureSums()
        for name, value in found.items():
            if isinstance(value, tuple):
                value, count = value
                figures.counts[name] = count.detach() if isinstance(count, Tensor) else count
            if not isinstance(value, Tensor) or value.ndim:
                raise self._misuse(f"its figure '{name}' must be a tensor of one sum")
            figures.sums[name] = value.detach()
        if not self._seen_to_add_up and len(set(batch.bundles[members])) > 1:
            self._check_additive(batch, step, members, joined, float(loss.detach()))
        return loss, figures

    @torch.no_grad()
    def _check_additive(
        self, batch: GlobalBatch, step: Step, members: list[int], outputs: Outputs, whole: float
    ) -> None:
        """Refuse a user's loss that is a mean, not a sum: the update would depend on batching."""
        self._seen_to_add_up = True

        def loss_of(chosen: NDArray[np.bool_]) -> float:
            mask = self._to_device(torch.from_numpy(chosen.repeat(counts)))
            subset = {name: values[mask] for name, values in outputs.items()}
            targets = self._targets(batch, step, np.array(members)[chosen].tolist(), subset)
            loss: Any = self._objective.loss(targets)["loss"]
            return float(loss)

        is_first = batch.bundles[members] == batch.bundles[members[0]]
        counts = [batch.examples[index].num_targets for index in members]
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
        logprobs = outputs["logprobs"]

        def placed(values: NDArray[Any]) -> Tensor:
            tensor = torch.from_numpy(values)
            tensor = tensor.to(logprobs.dtype) if tensor.is_floating_point() else tensor
            return self._to_device(tensor)

        examples = [batch.examples[index] for index in members]
        counts = [example.num_targets for example in examples]
        _, firsts, units = np.unique(batch.bundles[members], return_index=True, return_inverse=True)
        stored, sums = [example.columns or {} for example in examples], self._data.reference_sums
        columns = {
            name: placed(np.concatenate([own[name] for own in stored])) for name in stored[0]
        }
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
            reference=None if sums is None else placed(sums[items]),
            **outputs,
        )

    def _misuse(self, cause: str) -> ConfigError:
        return ConfigError(f"objective={self._data.objective_name}: {cause}.")


def _in_fp64(values: Tensor) -> Tensor:
    return values if values.is_mps else values.double()  # Apple's GPUs have no fp64
