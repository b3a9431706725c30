"""The trainable weights with their optimiser, whether each rank has them whole or a shard."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from seqtool.config import TrainConfig
from seqtool.engine.budget import needing_memory
from seqtool.engine.devices import local_shard
from seqtool.engine.engine import Engine
from seqtool.runtime.world import World
from seqtool.training.replicas import GradientSum

_FOR_STATE = (
    "for the gradients and the optimiser's state. With AdamW a trained weight takes 16 bytes in "
    "all. Try train.lora.rank=16, or parallel=fsdp on more ranks."
)


class Optimizer:
    """Sums the ranks' gradients, measures them, and moves the weights."""

    def __init__(self, engine: Engine, train: TrainConfig, world: World, unused: set[str]) -> None:
        """`unused` names the trainable weights that get no gradient in this run."""
        self._engine, self._world = engine, world
        named = engine.backbone.model.named_parameters()
        self._trained: dict[str, Tensor] = {name: p for name, p in named if p.requires_grad}
        self._inner = _optimizer(self._trained, unused, train)
        self._sum = None  # FSDP adds the gradients up itself
        if world.size > 1 and not engine.sharded:
            with needing_memory(_FOR_STATE):
                self._sum = GradientSum(list(self._trained.values()))

    @property
    def count(self) -> int:
        return sum(weight.numel() for weight in self._trained.values())

    def clear_gradients(self) -> None:
        self._inner.zero_grad(set_to_none=self._sum is None)  # DDP's are views of its buckets

    def before_last_backward(self) -> None:
        if self._sum is not None:
            self._sum.start()

    def sum_gradients(self) -> None:
        """Every rank calls this after its passes, even if one of them failed."""
        if self._sum is not None:
            self._sum.finish()

    def gradient_norm(self) -> float:
        """The norm of the gradients summed over all ranks. Every rank gets the same number."""
        for weight in self._trained.values():
            # The step did not use this weight. With several ranks its gradient would be zeros, so
            # one rank must do the same.
            if weight.grad is None:
                with needing_memory(_FOR_STATE):
                    weight.grad = torch.zeros_like(weight)
        return self._norm(self._local_gradients())

    def update(self, lr: float, gradient_factor: float) -> None:
        if gradient_factor != 1:
            torch._foreach_mul_(self._local_gradients(), gradient_factor)
        for group in self._inner.param_groups:
            group["lr"] = lr
        with needing_memory(_FOR_STATE):
            self._inner.step()
        self.clear_gradients()

    def are_finite(self) -> bool:
        return math.isfinite(self._norm([local_shard(w.detach()) for w in self._trained.values()]))

    def state(self) -> dict[str, Any]:
        """The live tensors that training changes, for a checkpoint to save or to load into."""
        model = self._engine.backbone.model
        buffers = model.state_dict().keys() & dict(model.named_buffers()).keys()
        return {
            "weights": {name: weight.detach() for name, weight in self._trained.items()},
            "buffers": {name: model.get_buffer(name) for name in sorted(buffers)},
            "optimizer": {name: self._moments(weight) for name, weight in self._trained.items()},
        }

    def _moments(self, weight: Tensor) -> dict[str, Tensor]:
        if not isinstance(self._inner, torch.optim.AdamW):
            return {}
        state: dict[str, Tensor] = self._inner.state[weight]
        if not state:  # AdamW makes these at its first step
            state["step"] = torch.zeros((), device=weight.device)
            with needing_memory(_FOR_STATE):
                state.update({key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")})
        return state

    def _local_gradients(self) -> list[Tensor]:
        return [local_shard(w.grad) for w in self._trained.values() if w.grad is not None]

    def _norm(self, tensors: list[Tensor]) -> float:
        if tensors[0].is_cpu:
            # The CPU's norm adds in fp32 one by one, and is 0.1% off on a large embedding.
            pieces = (piece for tensor in tensors for piece in tensor.flatten().split(2**18))
            square = sum(float(piece @ piece) for piece in pieces)
        else:
            square = float(torch.nn.utils.get_total_norm(tensors)) ** 2
        squares = self._world.gather(square)
        return math.sqrt(sum(squares) if self._engine.sharded else squares[0])


def _optimizer(
    weights: dict[str, Tensor], unused: set[str], train: TrainConfig
) -> torch.optim.Optimizer:
    # Biases and norm gains do not decay. Nor do unused weights, which would only shrink towards 0.
    decaying = {name for name, weight in weights.items() if weight.ndim > 1} - unused
    groups = [
        {
            "params": [w for name, w in weights.items() if (name in decaying) == decays],
            "weight_decay": train.weight_decay if decays else 0.0,
        }
        for decays in (True, False)
    ]
    if train.optimizer == "sgd":
        return torch.optim.SGD(groups)
    return torch.optim.AdamW(groups, betas=(train.betas[0], train.betas[1]), fused=True)
