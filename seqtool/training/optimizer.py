"""The trainable weights with their optimiser, whether each rank has them whole or a shard."""

from __future__ import annotations

import math
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from seqtool.config import TrainConfig
from seqtool.engine.budget import needing_memory
from seqtool.engine.devices import local_shard
from seqtool.engine.engine import Engine
from seqtool.private_api.torch import multiply_in_place
from seqtool.runtime.world import World
from seqtool.training.replicas import GradientSum

_FOR_STATE = (
    "for the gradients and the optimiser's state. With AdamW a trained weight takes 16 bytes in "
    "all. Try train.lora.rank=16, or parallel=fsdp on more ranks."
)


class Optimizer:
    """The optimiser sums the ranks' gradients, measures them, and moves the weights."""

    def __init__(self, engine: Engine, train: TrainConfig, world: World, unused: set[str]) -> None:
        """`unused` names the trainable weights that get no gradient in this run."""
        self._engine = engine
        self._world = world
        named = engine.backbone.model.named_parameters()
        self._trained: dict[str, Tensor] = {
            name: weight for name, weight in named if weight.requires_grad
        }
        self._inner = _optimizer(self._trained, unused, train)
        self._sum = None  # FSDP adds the gradients up itself.
        if world.size > 1 and not engine.sharded:
            with needing_memory(_FOR_STATE):
                self._sum = GradientSum(list(self._trained.values()))

    @property
    def count(self) -> int:
        return sum(weight.numel() for weight in self._trained.values())

    def clear_gradients(self) -> None:
        # DDP's gradients are views of its buckets, so they are zeroed and not dropped.
        self._inner.zero_grad(set_to_none=self._sum is None)

    def before_last_backward(self) -> None:
        if self._sum is not None:
            self._sum.start()

    def sum_gradients(self) -> None:
        """Every rank calls this after its passes, even if one of them failed."""
        if self._sum is not None:
            self._sum.finish()

    def gradient_norm(self) -> float:
        """Return the norm of the gradients summed over all ranks, the same on every rank."""
        for weight in self._trained.values():
            # The step did not use this weight. With several ranks its gradient would be zeros, so
            # one rank must do the same.
            if weight.grad is None:
                with needing_memory(_FOR_STATE):
                    weight.grad = torch.zeros_like(weight)
        return self._norm(self._local_gradients())

    def update(self, lr: float, gradient_factor: float) -> None:
        if gradient_factor != 1:
            multiply_in_place(self._local_gradients(), gradient_factor)
        for group in self._inner.param_groups:
            group["lr"] = lr
        with needing_memory(_FOR_STATE):
            self._inner.step()
        self.clear_gradients()

    def are_finite(self) -> bool:
        """Say whether all trained weights are finite. Every rank calls this."""
        shards = [local_shard(weight.detach()) for weight in self._trained.values()]
        return math.isfinite(self._norm(shards))

    def state(self) -> dict[str, Any]:
        """Return the live tensors that training changes, for a checkpoint to save or load into."""
        model = self._engine.backbone.model
        # Only the persistent buffers are in the state dict.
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
        if not state:  # AdamW makes these at its first step, but a checkpoint loads into them.
            state["step"] = torch.zeros((), device=weight.device)
            with needing_memory(_FOR_STATE):
                state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        return state

    def _local_gradients(self) -> list[Tensor]:
        return [
            local_shard(weight.grad) for weight in self._trained.values() if weight.grad is not None
        ]

    def _norm(self, tensors: list[Tensor]) -> float:
        if tensors[0].is_cpu:
            # The CPU's norm adds in fp32 one by one, and is 0.1% off on a large embedding.
            pieces = chain.from_iterable(tensor.flatten().split(2**18) for tensor in tensors)
            square = sum(float(piece @ piece) for piece in pieces)
        else:
            square = float(torch.nn.utils.get_total_norm(tensors)) ** 2
        squares = self._world.gather(square)
        # Shards add up to the whole. Replicas each hold it, and all take rank 0's number.
        return math.sqrt(sum(squares) if self._engine.sharded else squares[0])


def _optimizer(
    weights: dict[str, Tensor], unused: set[str], train: TrainConfig
) -> torch.optim.Optimizer:
    # Biases and norm gains do not decay. Nor do unused weights, which would only shrink towards 0.
    decaying = {name for name, weight in weights.items() if weight.ndim > 1} - unused
    with_decay = [weight for name, weight in weights.items() if name in decaying]
    without_decay = [weight for name, weight in weights.items() if name not in decaying]
    groups: list[dict[str, Any]] = [
        {"params": with_decay, "weight_decay": train.weight_decay},
        {"params": without_decay, "weight_decay": 0.0},
    ]
    if train.optimizer == "sgd":
        return torch.optim.SGD(groups)
    return torch.optim.AdamW(groups, betas=(train.betas[0], train.betas[1]), fused=True)
