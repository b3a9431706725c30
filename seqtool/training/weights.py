"""The trainable weights with their optimiser, whether each rank has them whole or a shard."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seqtool.config.train import TrainConfig
from seqtool.engine.engine import Engine
from seqtool.errors import RunError
from seqtool.runtime.world import World
from seqtool.scoring.runner import is_out_of_memory


class Weights:
    def __init__(self, engine: Engine, train: TrainConfig, world: World) -> None:
        self._engine, self._world = engine, world
        reshard(engine)
        named = engine.backbone.model.named_parameters()
        self._trained: dict[str, Tensor] = {name: p for name, p in named if p.requires_grad}
        self._optimizer = _optimizer(list(self._trained.values()), train)

    @property
    def count(self) -> int:
        return sum(weight.numel() for weight in self._trained.values())

    def clear_gradients(self) -> None:
        self._optimizer.zero_grad()

    def sum_gradients(self) -> float:
        """Add up the ranks' gradients in place, and return the norm, equal on every rank."""
        for weight in self._trained.values():
            if weight.grad is None:  # unused here, though perhaps not on another rank
                with _holding_state():
                    weight.grad = torch.zeros_like(weight)
        gradients = self._local_gradients()
        if self._world.size > 1 and not self._engine.sharded:
            for pending in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                pending.wait()
        return self._norm(gradients)

    def update(self, lr: float, gradient_factor: float) -> None:
        if gradient_factor != 1:
            torch._foreach_mul_(self._local_gradients(), gradient_factor)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        with _holding_state():
            self._optimizer.step()
        self.clear_gradients()

    def are_finite(self) -> bool:
        return math.isfinite(self._norm([_local(w.detach()) for w in self._trained.values()]))

    def state(self) -> dict[str, Any]:
        """The live tensors that training changes, for a checkpoint to save or to load into."""
        reshard(self._engine)
        model = self._engine.backbone.model
        buffers = model.state_dict().keys() & dict(model.named_buffers()).keys()
        return {
            "weights": {name: weight.detach() for name, weight in self._trained.items()},
            "buffers": {name: model.get_buffer(name) for name in sorted(buffers)},
            "optimizer": {name: self._moments(weight) for name, weight in self._trained.items()},
        }

    def _moments(self, weight: Tensor) -> dict[str, Tensor]:
        if not isinstance(self._optimizer, torch.optim.AdamW):
            return {}
        state: dict[str, Tensor] = self._optimizer.state[weight]
        if not state:  # AdamW makes these at its first step
            state["step"] = torch.zeros((), device=weight.device)
            with _holding_state():
                state.update({key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")})
        return state

    def _local_gradients(self) -> list[Tensor]:
        return [_local(w.grad) for w in self._trained.values() if w.grad is not None]

    def _norm(self, tensors: list[Tensor]) -> float:
        if tensors[0].is_cpu:
            # The CPU's norm adds in fp32 one by one, and is 0.1% off on a large embedding.
            pieces = (piece for tensor in tensors for piece in tensor.flatten().split(2**18))
            square = sum(float(piece @ piece) for piece in pieces)
        else:
            square = float(torch.nn.utils.get_total_norm(tensors)) ** 2
        squares = self._world.gather(square)
        return math.sqrt(sum(squares) if self._engine.sharded else squares[0])


def reshard(engine: Engine) -> None:
    """After a forward pass with no backward, FSDP's root still shows its gathered copies."""
    if engine.sharded:
        root: Any = engine.backbone.root
        root.reshard()


@contextmanager
def _holding_state() -> Iterator[None]:
    """What is kept for each weight takes the same memory, however small the micro-batches are."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            "Out of memory for the gradients and the optimiser's state. With AdamW a trained "
            "weight takes 16 bytes in all. Try train.lora.rank=16, or parallel=fsdp on more ranks."
        ) from error


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _optimizer(weights: list[Tensor], train: TrainConfig) -> torch.optim.Optimizer:
    groups = [  # biases and norm gains do not decay
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": train.weight_decay},
        {"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0.0},
    ]
    if train.optimizer == "sgd":
        return torch.optim.SGD(groups)
    return torch.optim.AdamW(groups, betas=(train.betas[0], train.betas[1]), fused=True)
