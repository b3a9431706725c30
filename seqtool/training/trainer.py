"""One step of training.

1. Every rank makes the same global batch, and takes its share.
2. Each micro-batch adds the gradient of the global loss through its own items.
   The ranks' gradients are summed while backward runs.
3. The ranks exchange their sums of the loss and the objective's other figures.
4. Only if the loss and the gradients are finite do the weights move.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqtool.batching.batches import build_batch
from seqtool.batching.micro_batches import plan_step
from seqtool.config import Config
from seqtool.engine.budget import MemoryGuard, training_batching
from seqtool.engine.engine import Engine
from seqtool.engine.precision import wider_precision
from seqtool.errors import RunError, either
from seqtool.runtime.world import World
from seqtool.training.examples import TrainingSet
from seqtool.training.objectives import Targets
from seqtool.training.optimizer import Optimizer
from seqtool.training.schedule import Schedule
from seqtool.types import Batch, GlobalBatch, Progress

_FIRST_FP16_SCALE = 2.0**16
_STEPS_TO_DOUBLE_SCALE = 2000
_NAMED_ROWS = 10
_MEMORY_ADVICE = [
    *("train.activation_checkpointing=true", "a lower data.max_length", "train.lora.rank=16"),
    *("parallel=fsdp", "parallel=sp2"),
]


@dataclass
class TrainerState:
    """What a checkpoint holds beside tensors."""

    step: int = 0  # the last one whose update is in the weights
    loss_scale: float = 1.0
    unlogged: dict[str, Any] | None = None  # that step's figures, until they are in metrics.jsonl
    metrics_checksum: str | None = None  # of that file, as it was when the checkpoint was saved


@dataclass
class _Accumulator:
    """What this rank's micro-batches of a step have given so far."""

    known: dict[int, Tensor] = field(default_factory=dict)  # log-probs of split items' examples
    seen: list[tuple[list[int], Tensor]] = field(default_factory=list)  # members and log-probs
    sums: dict[str, Tensor] = field(default_factory=dict)


class _Sums(NamedTuple):
    """What one rank's micro-batches of a step add up to."""

    figures: dict[str, float]
    not_finite: list[int]  # the items with a NaN or infinite log-prob


class Trainer:
    """Takes steps. Every rank has one."""

    def __init__(
        self,
        engine: Engine,
        optimizer: Optimizer,
        data: TrainingSet,
        schedule: Schedule,
        config: Config,
        world: World,
    ) -> None:
        self._engine, self._data, self._world = engine, data, world
        self.optimizer, self.schedule = optimizer, schedule
        self._max_norm = config.train.max_grad_norm
        self._scales_loss = engine.backbone.precision.compute == torch.float16
        self.state = TrainerState(loss_scale=_FIRST_FP16_SCALE if self._scales_loss else 1.0)
        batching = training_batching(engine.batching, config, engine.backbone)
        self._guard = MemoryGuard(batching, engine.in_lockstep, _MEMORY_ADVICE)

    def step(self, progress: Progress) -> dict[str, Any]:
        """Take the next step on every rank, and return its line of metrics.jsonl."""
        started, state = time.perf_counter(), self.state
        step = state.step + 1
        batch = self._data.batch(self.schedule.items(step))
        while True:
            own = self._attempt(batch, step, progress)
            self.optimizer.sum_gradients()
            shares = self._world.gather(own)
            if any(share is None for share in shares):
                continue
            # Sequence-parallel peers have the same sums.
            sums = [share for share in shares[:: self._engine.sp_degree] if share]
            totals: Counter[str] = Counter()
            for share in sums:
                totals.update(share.figures)
            count = self._data.objective.normaliser(batch)
            figures = {name: value / count for name, value in totals.items()}
            if not all(map(math.isfinite, figures.values())):
                suspects = [item for share in sums for item in share.not_finite]
                raise self._not_finite("loss", step, batch, suspects)
            norm = self.optimizer.gradient_norm() / state.loss_scale
            if math.isfinite(norm):
                break
            if state.loss_scale <= 1:
                raise self._not_finite("gradient", step, batch, batch.owners)
            state.loss_scale /= 2  # fp16 overflowed: the same batch runs again, and is not lost

        lr = self.schedule.lr(step)
        clip = min(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
        self.optimizer.update(lr, clip / state.loss_scale)
        state.step = step
        if self._scales_loss:
            figures["loss_scale"] = state.loss_scale
            state.loss_scale *= 1 if step % _STEPS_TO_DOUBLE_SCALE else 2
        return {
            "step": step,
            **figures,
            "lr": lr,
            "grad_norm": norm,
            "epoch": self.schedule.epochs(step),
            "examples": len(batch.items),
            "tokens": batch.num_targets,
            "seconds": time.perf_counter() - started,
        }

    def _attempt(self, batch: GlobalBatch, step: int, progress: Progress) -> _Sums | None:
        """None after a failure that this rank has adapted to. All then take the step again."""
        engine, world, guard, so_far = self._engine, self._world, self._guard, _Accumulator()
        place = world.rank // engine.sp_degree, world.size // engine.sp_degree
        share = plan_step(batch, guard.batching, *place, lockstep=engine.sharded)
        self.optimizer.clear_gradients()
        torch.manual_seed(self.schedule.dropout_seed(step, world.rank))
        work = [(members, self._forward) for members in share.partial]
        work += [(members, self._forward_backward) for members in share.batches]
        try:
            for number, (members, run) in enumerate(work, 1):
                built = self._built(batch, members)
                call = partial(run, batch, members, built, so_far, number == len(work))
                divisible = len(set(batch.owners[members])) > 1
                if guard.attempt(call, built.input_ids.numel(), divisible, progress) is None:
                    return None
        except RuntimeError as error:
            # The fused kernel is the one suspect that can be replaced. In lockstep the other
            # ranks are waiting inside this batch, so it cannot be taken again.
            if not engine.backbone.paths.fused_attention or engine.in_lockstep:
                raise
            engine.backbone.fusion.step_down(error)
            return None
        figures = {name: float(value) for name, value in so_far.sums.items()}
        suspects = []
        for members, logprobs in () if all(map(math.isfinite, figures.values())) else so_far.seen:
            owners = batch.owners[members].repeat([batch.examples[i].num_targets for i in members])
            suspects += np.unique(owners[~logprobs.isfinite().cpu().numpy()]).tolist()
        return _Sums(figures, suspects)

    def _built(self, batch: GlobalBatch, members: list[int]) -> Batch:
        """With no members it is an idle pass, so that this rank joins FSDP's collectives."""
        examples = [self._data.with_images(batch.numbers[i], batch.examples[i]) for i in members]
        return build_batch(examples, self._guard.batching) if members else self._engine.filler()

    def _forward(
        self, batch: GlobalBatch, members: list[int], built: Batch, so_far: _Accumulator, last: bool
    ) -> _Accumulator:
        """Score an example that runs apart from its item, for the item's other examples."""
        with torch.no_grad(), self._engine.log_probs(built) as logprobs:
            so_far.known |= dict.fromkeys(members, _wide(logprobs))
        return so_far

    def _forward_backward(
        self, batch: GlobalBatch, members: list[int], built: Batch, so_far: _Accumulator, last: bool
    ) -> _Accumulator:
        """Add the gradient of the step's loss through one micro-batch."""
        objective = self._data.objective
        with self._engine.log_probs(built) as logprobs:
            if last:
                self.optimizer.before_last_backward()
            if not members:
                logprobs[:0].sum().backward()
                return so_far
            whole = np.flatnonzero(np.isin(batch.owners, batch.owners[members])).tolist()
            others = sorted(set(whole) - set(members))
            joined = torch.cat([_wide(logprobs), *(so_far.known[index] for index in others)])
            found = objective.loss(self._targets(batch, [*members, *others], joined))
            (found["loss"] * (self.state.loss_scale / objective.normaliser(batch))).backward()
        so_far.seen.append((members, logprobs.detach()))
        if whole[0] in members:  # an item that spans micro-batches counts in one of them
            so_far.sums = {key: so_far.sums.get(key, 0) + v.detach() for key, v in found.items()}
        return so_far

    def _targets(self, batch: GlobalBatch, members: list[int], logprobs: Tensor) -> Targets:
        def placed(values: NDArray[Any]) -> Tensor:
            tensor = torch.from_numpy(values)
            tensor = tensor.to(logprobs.dtype) if tensor.is_floating_point() else tensor
            return self._engine.backbone.to_device(tensor)

        examples = [batch.examples[index] for index in members]
        counts = [example.num_targets for example in examples]
        items, owners = np.unique(batch.owners[members], return_inverse=True)
        columns, reference = [e.columns or {} for e in examples], self._data.reference_sums
        return Targets(
            logprobs,
            placed(owners.repeat(counts)),
            placed(batch.sides[members].repeat(counts)),
            {name: placed(np.concatenate([own[name] for own in columns])) for name in columns[0]},
            None if reference is None else placed(reference[batch.items[items]]),
            len(items),
        )

    def _not_finite(self, what: str, step: int, batch: GlobalBatch, suspects: Any) -> RunError:
        items = batch.items[suspects] if len(suspects) else batch.items
        origins = sorted({self._data.origin(item) for item in items.tolist()})
        rows = ", ".join(f"{name} row {row}" for name, row in origins[:_NAMED_ROWS])
        rows += " and more" if len(origins) > _NAMED_ROWS else ""
        backbone = self._engine.backbone
        wider = wider_precision(backbone.precision.compute, backbone.device)
        return RunError(
            f"Step {step} has a NaN or infinite {what}, on {rows}. It did not reach the weights. "
            f"Try {either(['a lower train.lr', *wider])}, in another output.dir."
        )


def _wide(logprobs: Tensor) -> Tensor:
    return logprobs if logprobs.is_mps else logprobs.double()  # Apple's GPUs have no fp64
