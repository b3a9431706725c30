"""One step of training.

1. Every rank makes the same global batch, and takes its share.
2. Each micro-batch adds the gradient of the global loss through its own examples.
   The ranks' gradients are summed while backward runs.
3. The ranks exchange their sums of the loss and the objective's other figures.
4. Only if the loss and the gradients are finite do the weights move.
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqtool.batching.batches import build_batch, with_candidates
from seqtool.batching.micro_batches import MicroBatches, plan_step
from seqtool.config import Config
from seqtool.engine.budget import MemoryGuard, training_batching
from seqtool.engine.engine import Engine
from seqtool.engine.head import LossInputs
from seqtool.engine.precision import wider_precision
from seqtool.errors import RunError, either
from seqtool.runtime.world import World
from seqtool.training.examples import TrainingSet
from seqtool.training.losses import FigureSums, Loss, Outputs
from seqtool.training.objectives import Step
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
    unlogged: dict[str, Any] | None = None  # that step's figures, until metrics.jsonl has them
    metrics_checksum: str | None = None  # of metrics.jsonl, when the checkpoint was saved
    tokens: int | None = None  # the targets so far; None in a checkpoint of the first release
    epoch: float = 0.0
    best: dict[str, Any] | None = None  # under `train.keep_best`: its figure, step and value
    former_best: list[int] = field(default_factory=list)  # steps that were best by another figure


@dataclass
class _Accumulator:
    """What this rank's micro-batches of a step have given so far."""

    step: Step
    known: dict[int, Outputs] = field(default_factory=dict)  # of split bundles' examples
    seen: list[tuple[list[int], Tensor]] = field(default_factory=list)  # members and log-probs
    sums: FigureSums = field(default_factory=FigureSums)


class _RankResult(NamedTuple):
    """What one rank's micro-batches of a step add up to."""

    figures: FigureSums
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
        teacher: Engine | None = None,
        is_reference: bool = False,
    ) -> None:
        """`is_reference` says that the model starts with the weights of its reference."""
        self._engine, self._data, self._world, self._teacher = engine, data, world, teacher
        self._is_reference = is_reference
        own, self._loss = data.objective, Loss(data, engine.backbone.to_device)
        self._wanted = LossInputs(own.temperature, own.entropy, own.kl_temperature, own.reverse_kl)
        self.optimizer, self.schedule = optimizer, schedule
        self._max_norm = config.train.max_grad_norm
        self._scales_loss = engine.backbone.precision.compute == torch.float16
        self.state = TrainerState(loss_scale=_FIRST_FP16_SCALE if self._scales_loss else 1.0)
        batching = training_batching(engine.batching, config, engine.backbone)
        self._guard = MemoryGuard(batching, engine.in_lockstep, _MEMORY_ADVICE)

    @property
    def is_reference(self) -> bool:
        return self._is_reference and not self.state.step

    def step(self, progress: Progress) -> dict[str, Any]:
        """Take the next step on every rank, and return its line of metrics.jsonl."""
        started, state = time.perf_counter(), self.state
        step = state.step + 1
        batch = self._data.batch(self.schedule.items(step))
        counts = Step(batch, self._data.objective.column_defaults, self.is_reference)
        while True:
            own = self._attempt(batch, _Accumulator(counts), step, progress)
            self.optimizer.sum_gradients()
            shares = self._world.gather(own)
            if any(share is None for share in shares):
                continue
            # Sequence-parallel peers have the same sums.
            sums = [share for share in shares[:: self._engine.sp_degree] if share]
            figures = FigureSums.means(
                [share.figures for share in sums], self._loss.normaliser(counts)
            )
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
        state.step, state.epoch = step, self.schedule.epochs(step)
        state.tokens = (state.tokens or 0) + counts.num_targets
        if self._scales_loss:
            figures["loss_scale"] = state.loss_scale
            state.loss_scale *= 1 if step % _STEPS_TO_DOUBLE_SCALE else 2
        return {
            "step": step,
            **figures,
            "lr": lr,
            "grad_norm": norm,
            "epoch": state.epoch,
            "examples": len(batch.items),
            "tokens": batch.num_targets,
            "seconds": time.perf_counter() - started,
        }

    def held_out(
        self, data: TrainingSet, batch: GlobalBatch, progress: Progress
    ) -> dict[int, Outputs]:
        """Run held-out examples without gradients. Returns this rank's outputs, on the CPU."""

        def run(built: Batch) -> Outputs:
            with (
                engine.evaluating(),
                engine.loss_inputs(built, self._wanted, self._teacher) as found,
            ):
                return {name: values.cpu() for name, values in found.items()}

        engine, outputs = self._engine, {}
        for members in self._share(batch).batches:
            built, divisible = self._built(data, batch, members), len({*batch.bundles[members]}) > 1
            size = built.input_ids.numel()
            if (
                found := self._guard.attempt(partial(run, built), size, divisible, progress)
            ) is None:
                return self.held_out(data, batch, progress)
            counts = [batch.examples[index].num_targets for index in members]
            pieces = {name: values.split(counts) for name, values in found.items() if members}
            for place, index in enumerate(members):
                outputs[index] = {name: values[place] for name, values in pieces.items()}
        # Sequence-parallel peers have the same outputs, so only the first of them reports
        return {} if self._world.rank % engine.sp_degree else outputs

    def _share(self, batch: GlobalBatch) -> MicroBatches:
        engine, world = self._engine, self._world
        place = world.rank // engine.sp_degree, world.size // engine.sp_degree
        return plan_step(batch, self._guard.batching, *place, lockstep=engine.sharded)

    def _attempt(
        self, batch: GlobalBatch, so_far: _Accumulator, step: int, progress: Progress
    ) -> _RankResult | None:
        """Run this rank's micro-batches of a step, and return their sums.

        None means that the rank ran out of memory or a kernel failed, and that it has adapted. All
        ranks then take the step again.
        """
        engine, world, guard, share = self._engine, self._world, self._guard, self._share(batch)
        self.optimizer.clear_gradients()
        torch.manual_seed(self.schedule.dropout_seed(step, world.rank))
        work = [(members, self._forward) for members in share.partial]
        work += [(members, self._forward_backward) for members in share.batches]
        try:
            for number, (members, run) in enumerate(work, 1):
                built = self._built(self._data, batch, members)
                call = partial(run, batch, members, built, so_far, number == len(work))
                divisible = len(set(batch.bundles[members])) > 1
                if guard.attempt(call, built.input_ids.numel(), divisible, progress) is None:
                    return None
        except RuntimeError as error:
            # Only the fused attention kernel can be replaced after a failure. Under FSDP or
            # sequence parallelism even that is impossible, as the other ranks are waiting inside
            # this batch.
            if not engine.backbone.paths.fused_attention or engine.in_lockstep:
                raise
            engine.backbone.fusion.step_down(error)
            return None
        figures = so_far.sums.on_host()
        suspects = []
        for members, logprobs in () if figures.is_finite() else so_far.seen:
            owners = batch.owners[members].repeat([batch.examples[i].num_targets for i in members])
            suspects += np.unique(owners[~logprobs.isfinite().cpu().numpy()]).tolist()
        return _RankResult(figures, suspects)

    def _built(self, data: TrainingSet, batch: GlobalBatch, members: list[int]) -> Batch:
        """Build a micro-batch. With no members it is a filler, so that this rank joins FSDP."""
        examples = [data.with_images(batch.numbers[i], batch.examples[i]) for i in members]
        if not members:
            return self._engine.filler()
        built = build_batch(examples, self._guard.batching)
        if data.objective.reference == "top-k":
            ids = [(batch.examples[index].columns or {})["top_ids"] for index in members]
            built = with_candidates(built, np.concatenate(ids, dtype=np.int64))
        return built

    def _forward(
        self, batch: GlobalBatch, members: list[int], built: Batch, so_far: _Accumulator, last: bool
    ) -> _Accumulator:
        """Score an example that must run alone, since the loss of its bundle needs its outputs."""
        with torch.no_grad(), self._engine.loss_inputs(built, self._wanted, self._teacher) as found:
            so_far.known |= dict.fromkeys(members, found)
        return so_far

    def _forward_backward(
        self, batch: GlobalBatch, members: list[int], built: Batch, so_far: _Accumulator, last: bool
    ) -> _Accumulator:
        """Add the gradient of the step's loss through one micro-batch."""
        with self._engine.loss_inputs(built, self._wanted, self._teacher) as found:
            if last:
                self.optimizer.before_last_backward()
            if not members:
                found["logprobs"][:0].sum().backward()
                return so_far
            whole = np.flatnonzero(np.isin(batch.bundles, batch.bundles[members])).tolist()
            others = sorted(set(whole) - set(members))
            outputs = [found, *(so_far.known[index] for index in others)]
            loss, sums = self._loss.of(batch, so_far.step, [*members, *others], outputs)
            (loss * (self.state.loss_scale / self._loss.normaliser(so_far.step))).backward()
        so_far.seen.append((members, found["logprobs"].detach()))
        if whole[0] in members:  # a bundle that spans micro-batches counts in one of them
            so_far.sums.add(sums)
        return so_far

    def _not_finite(self, what: str, step: int, batch: GlobalBatch, suspects: Any) -> RunError:
        items = batch.items[suspects] if len(suspects) else batch.items
        origins = sorted({self._data.origin(item) for item in items.tolist()})
        rows = ", ".join(f"{name} row {row}" for name, row in origins[:_NAMED_ROWS])
        rows += " and more" if len(origins) > _NAMED_ROWS else ""
        backbone = self._engine.backbone
        wider = wider_precision(backbone.precision.compute, backbone.device)
        return RunError(
            f"Step {step} has a NaN or infinite {what}, on {rows}. The weights were not updated. "
            f"Try {either(['a lower train.lr', *wider])}, in another output.dir."
        )
