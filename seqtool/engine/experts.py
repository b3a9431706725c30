"""A mixture of experts: where its tokens go, its balancing loss, and its experts' precision.

transformers shares three things among these models, and nothing here names an architecture. A
model lists its routers under "router_logits" in `can_record_outputs`. Its module has a
`load_balancing_loss_func` if it has that loss. And one decorator marks each layer's experts.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqtool.engine.model_info import ModelInfo

_WEIGHT_NAMES = ("router_aux_loss_coef", "aux_loss_coef")
_ALIGNMENT = 16  # torch's grouped product takes only rows of a multiple of this many bytes.


class Mixture:
    """A mixture holds a model's routers and experts. A dense model has neither."""

    def __init__(self, model_info: ModelInfo) -> None:
        self._model_info = model_info
        self.routers = _find_routers(model_info.inner)  # each with the index of its logits
        self.experts = _find_experts(model_info.inner)

    @property
    def has_balancing_loss(self) -> bool:
        """Say whether transformers can add a balancing loss to this model's loss."""
        module = inspect.getmodule(type(self._model_info.inner))
        return bool(self.routers) and hasattr(module, "load_balancing_loss_func")

    @property
    def configured_weight(self) -> float:
        """Return the weight that the model's config gives the balancing loss."""
        for name in _WEIGHT_NAMES:
            weight = self._setting(name)
            if weight:
                return float(weight)
        return 0.0

    @property
    def top_k(self) -> int:
        """Return how many experts each position is sent to."""
        return int(self._setting("num_experts_per_tok") or 1)

    def _setting(self, name: str) -> Any:
        # The model has copied a setting that its config keeps under another name, as DBRX's does.
        return getattr(self._model_info.inner, name, None) or self._model_info.setting(name)


def _find_routers(model: nn.Module) -> dict[nn.Module, int]:
    """Return the modules whose output transformers records as router logits, with its index."""
    routers = {}
    for submodel in model.modules():
        recorders = getattr(submodel, "can_record_outputs", {}).get("router_logits", [])
        if not isinstance(recorders, list):
            recorders = [recorders]
        for recorder in recorders:
            router_class = getattr(recorder, "target_class", None)
            for module in submodel.modules():
                if router_class is not None and isinstance(module, router_class):
                    routers[module] = recorder.index
    return routers


def _find_experts(model: nn.Module) -> list[Any]:
    """Return the modules that `use_experts_implementation` has marked, one for each layer."""
    experts = []
    for module in model.modules():
        if "has_gate" in vars(module) and hasattr(module, "num_experts"):
            experts.append(module)
    return experts


@dataclass
class RoutingSums:
    """Routing sums say where some positions went. A sum that nothing was added to is a scalar 0."""

    # Over all routers: how often each expert is in the top k [E], and its summed probability [E].
    chosen: Tensor = field(default_factory=partial(torch.zeros, (), dtype=torch.int64))
    probabilities: Tensor = field(default_factory=partial(torch.zeros, ()))
    # For each layer: how many positions each expert really got [E], which a bias may change.
    loads: dict[int, Tensor] = field(default_factory=dict)

    def add(self, other: RoutingSums) -> None:
        """Add `other`, without its gradient."""
        self.chosen = self.chosen + other.chosen
        self.probabilities = self.probabilities + other.probabilities.detach()
        for layer, load in other.loads.items():
            self.loads[layer] = self.loads.get(layer, 0) + load

    def on_host(self) -> RoutingSums:
        """Return the sums on the CPU, so that they can be sent to other ranks."""
        loads = {layer: load.cpu() for layer, load in self.loads.items()}
        return RoutingSums(self.chosen.cpu(), self.probabilities.cpu().double(), loads)


def balancing_loss(chosen: Tensor, probabilities: Tensor, top_k: int) -> Tensor:
    """Return transformers' loss, E * sum(f * P), from `RoutingSums`' fields of these names [E].

    It is linear in `probabilities`, so those of some of the positions give their part of it.
    """
    decisions = chosen.sum() / top_k  # positions times routers
    return len(chosen) * (chosen / decisions * probabilities / decisions).sum()


class RoutingRecorder:
    """A recorder adds up one forward pass's routing, in which position i counts `counts[i]`."""

    def __init__(self, counts: Tensor, top_k: int) -> None:
        self._counts = counts
        self._top_k = top_k
        self._sums = RoutingSums()
        self._is_finished = False

    @contextmanager
    def watching(self, routers: dict[nn.Module, int], experts: Sequence[Any]) -> Iterator[None]:
        """Hook the modules. Backward belongs inside: a layer's rerun must save the same tensors."""
        with ExitStack() as stack:
            for router, index in routers.items():
                stack.enter_context(router.register_forward_hook(partial(self._add_router, index)))
            for layer, module in enumerate(experts):
                hook = partial(self._add_load, layer)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def finish(self) -> RoutingSums:
        """End the forward pass, so that a layer which backward reruns does not count twice."""
        self._is_finished = True
        return self._sums

    def _add_router(self, index: int, router: nn.Module, arguments: Any, output: Any) -> None:
        logits = output[index] if isinstance(output, tuple) else output
        probabilities = logits.flatten(0, -2).float().softmax(-1)  # [positions, E]
        summed = (probabilities * self._counts[:, None]).sum(0)
        if self._is_finished:
            return
        choices = probabilities.detach().topk(self._top_k).indices
        self._sums.chosen = self._sums.chosen + self._tally(choices, len(summed))
        self._sums.probabilities = self._sums.probabilities + summed

    def _add_load(self, layer: int, experts: Any, arguments: Any, keywords: Any) -> None:
        choices = [*arguments, *keywords.values()][1]  # [positions, k], after the hidden states
        # A prompt-tuning adapter adds positions of its own, which have no count.
        if self._is_finished or len(choices) != len(self._counts):
            return
        # An index beyond the last expert means that the position skips the experts.
        size = experts.num_experts
        load = self._tally(choices.clamp(max=size), size + 1)[:size]
        self._sums.loads[layer] = self._sums.loads.get(layer, 0) + load

    def _tally(self, choices: Tensor, size: int) -> Tensor:
        """Count how often each of `size` experts is among `choices` [positions, k]."""
        counts = self._counts[:, None].expand_as(choices)
        # `bincount` would make the host wait for a GPU.
        return counts.new_zeros(size).scatter_add_(0, choices.flatten().long(), counts.flatten())


def autocast_experts(
    model: nn.Module, dtype: torch.dtype, except_for: Collection[nn.Module]
) -> None:
    """Make the experts multiply in `dtype` from now on, although their weights stay in fp32.

    torch's grouped product ignores autocast, and transformers runs it in the weights' dtype.
    """
    for experts in _find_experts(model):
        if experts not in except_for and _has_aligned_rows(experts, dtype):
            experts.register_forward_pre_hook(partial(_cover_weights, dtype))
            experts.register_forward_hook(_uncover_weights, always_call=True)


def _has_aligned_rows(experts: nn.Module, dtype: torch.dtype) -> bool:
    """Say whether the grouped product takes these weights [E, ., .] in `dtype`, either way up."""
    widths: list[int] = []
    for weight in experts.parameters(recurse=False):
        if weight.ndim == 3:
            widths += weight.shape[1:]
    return all(width * dtype.itemsize % _ALIGNMENT == 0 for width in widths)


def _cover_weights(dtype: torch.dtype, experts: nn.Module, arguments: Any) -> None:
    # Python finds an instance's attribute before it asks nn.Module for a parameter of that name.
    for name, weight in experts.named_parameters(recurse=False):
        if weight.ndim == 3:
            vars(experts)[name] = weight.to(dtype)


def _uncover_weights(experts: nn.Module, arguments: Any, output: Any) -> None:
    for name, _ in experts.named_parameters(recurse=False):
        vars(experts).pop(name, None)
