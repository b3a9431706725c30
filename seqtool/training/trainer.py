"""One step of training.

1. Every rank makes the same global batch, and takes its share.
2. Each micro-batch adds the gradient of the global loss through its own examples.
   The ranks' gradients are summed while backward runs. For a balancing loss, the experts that the
   whole step chooses are counted first.
3. The ranks exchange their sums of the loss and the objective's other figures.
4. Only if the loss and the gradients are finite do the weights move.
"""

from __future__ import annotations

import math
import time
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqtool.batching.batches import build_batch, with_candidates
from seqtool.batching.micro_batches import MicroBatches, plan_step
from seqtool.config import Config
from seqtool.engine.budget import MemoryGuard, training_batching
from seqtool.engine.engine import Engine, Reference
from seqtool.engine.experts import RoutingSums
from seqtool.engine.head import LossInputs
from seqtool.engine.precision import wider_precision
from seqtool.errors import RunError, either
from seqtool.runtime.world import World
from seqtool.training.balancing import Balancer
from seqtool.training.examples import TrainingSet
from seqtool.training.in_place_gradients import adding_in_place
from seqtool.training.losses import FigureSums, Loss, Outputs
from seqtool.training.objectives import Step
from seqtool.training.optimizer import Optimizer
from seqtool.training.schedule import Schedule
from seqtool.types import Batch, GlobalBatch

_FIRST_FP16_SCALE = 2.0**16
_STEPS_TO_DOUBLE_SCALE = 2000
_NAMED_ROWS = 10
_MEMORY_ADVICE = [
    "train.activation_checkpointing=true",
    "a lower data.max_length",
    "train.lora.rank=16",
    "parallel=fsdp",
    "parallel=sp2",
]


@dataclass
class TrainerState:
    """TrainerState is what a checkpoint holds beside tensors."""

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
    """An accumulator holds what this rank's micro-batches of a step have given so far."""

    step: Step
    known: dict[int, Outputs] = field(default_factory=dict)  # of split bundles' examples
    seen: list[tuple[list[int], Tensor]] = field(default_factory=list)  # members and log-probs
    sums: FigureSums = field(default_factory=FigureSums)


class _RankResult(NamedTuple):
    """A rank's result is what its micro-batches of a step add up to."""

    figures: FigureSums
    not_finite: list[int]  # the items with a NaN or infinite log-prob
    routing: RoutingSums


class Trainer:
    """The trainer takes steps. Every rank has one."""

    def __init__(
        self,
        engine: Engine,
        optimizer: Optimizer,
        balancer: Balancer,
        data: TrainingSet,
        schedule: Schedule,
        config: Config,
        world: World,
        teacher: Reference | None = None,
        is_reference: bool = False,
    ) -> None:
        """`is_reference` says that the model starts with the weights of its reference."""
        self._engine = engine
        self._balancer = balancer
        self._data = data
        self._world = world
        self._teacher = teacher
        self._is_reference = is_reference
        self._loss = Loss(data, engine.backbone.to_device)
        objective = data.objective
        self._wanted = LossInputs(
            objective.temperature,
            objective.entropy,
            objective.kl_temperature,
            objective.reverse_kl,
            # Several ranks sum their gradients from autograd's hooks.
            adds_to_grad=world.size == 1 and engine.backbone.device.type == "cpu",
        )
        self.optimizer = optimizer
        self.schedule = schedule
        self._max_norm = config.train.max_grad_norm
        self._scales_loss = engine.backbone.precision.compute == torch.float16
        self.state = TrainerState(loss_scale=_FIRST_FP16_SCALE if self._scales_loss else 1.0)
        batching = training_batching(engine.batching, config, engine.backbone)
        batching = replace(batching, feed_all_but_last=bool(balancer.weight))
        self._guard = MemoryGuard(batching, engine.in_lockstep, _MEMORY_ADVICE)

    @property
    def is_reference(self) -> bool:
        """The model equals its reference only until the first update."""
        return self._is_reference and not self.state.step

    def step(self) -> dict[str, Any]:
        """Take the next step on every rank, and return its line of metrics.jsonl."""
        started = time.perf_counter()
        state = self.state
        step = state.step + 1
        batch = self._data.batch(self.schedule.items(step))
        counts = Step(batch, self._data.objective.column_defaults, self.is_reference)
        figures, norm = self._compute_gradients(batch, counts, step)

        lr = self.schedule.lr(step)
        clip = min(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
        self.optimizer.update(lr, clip / state.loss_scale)
        state.step, state.epoch = step, self.schedule.epochs(step)
        state.tokens = (state.tokens or 0) + counts.num_targets
        if self._scales_loss:
            figures["loss_scale"] = state.loss_scale
            if step % _STEPS_TO_DOUBLE_SCALE == 0:
                state.loss_scale *= 2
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

    def _compute_gradients(
        self, batch: GlobalBatch, counts: Step, step: int
    ) -> tuple[dict[str, float], float]:
        """Run the batch until its gradients are finite. Return its figures and their norm.

        The gradients are left multiplied by the loss scale, and the norm is not.
        """
        state = self.state
        while True:
            result = self._attempt(batch, _Accumulator(counts), step)
            self._balancer.pool()  # The others wait for a rank that had no work, or gave up.
            self.optimizer.sum_gradients()
            results = self._world.gather(result)
            if None in results:  # A rank has had to adapt, so all of them start again.
                continue
            # Sequence-parallel peers have the same sums.
            shares = [share for share in results[:: self._engine.sp_degree] if share is not None]
            figures = FigureSums.means(
                [share.figures for share in shares], self._loss.normaliser(counts)
            )
            routing = [share.routing for share in results if share is not None]
            figures = self._balancer.with_figures(figures, routing)
            if not all(map(math.isfinite, figures.values())):
                suspects: list[int] = []
                for share in shares:
                    suspects += share.not_finite
                raise self._not_finite("loss", step, batch, suspects)
            norm = self.optimizer.gradient_norm() / state.loss_scale
            if math.isfinite(norm):
                return figures, norm
            if state.loss_scale <= 1:
                raise self._not_finite("gradient", step, batch, batch.owners)
            # fp16 overflowed. The same batch runs again at half the scale, so it is not lost.
            state.loss_scale /= 2

    def held_out(self, data: TrainingSet, batch: GlobalBatch) -> dict[int, Outputs]:
        """Run held-out examples without gradients. Return this rank's outputs, on the CPU."""
        engine = self._engine

        def run(built: Batch) -> Outputs:
            with (
                engine.evaluating(),
                engine.loss_inputs(built, self._wanted, self._teacher) as on_device,
            ):
                return {name: values.cpu() for name, values in on_device.items()}

        by_example: dict[int, Outputs] = {}
        for members in self._share(batch).batches:
            built = self._built(data, batch, members)
            positions = built.input_ids.numel()
            divisible = len(set(batch.bundles[members])) > 1
            outputs = self._guard.attempt(partial(run, built), positions, divisible)
            if outputs is None:  # Memory ran out, and the guard has lowered the budget.
                return self.held_out(data, batch)
            if not members:  # It was a filler.
                continue
            counts = [batch.examples[index].num_targets for index in members]
            pieces = {name: values.split(counts) for name, values in outputs.items()}
            for place, index in enumerate(members):
                by_example[index] = {name: values[place] for name, values in pieces.items()}
        # Sequence-parallel peers have the same outputs, so only the first of them reports.
        is_first_peer = self._world.rank % engine.sp_degree == 0
        return by_example if is_first_peer else {}

    def _share(self, batch: GlobalBatch) -> MicroBatches:
        """Plan this rank's micro-batches. Sequence-parallel peers count as one rank."""
        engine, world = self._engine, self._world
        group = world.rank // engine.sp_degree
        num_groups = world.size // engine.sp_degree
        return plan_step(batch, self._guard.batching, group, num_groups, lockstep=engine.sharded)

    def _attempt(self, batch: GlobalBatch, so_far: _Accumulator, step: int) -> _RankResult | None:
        """Run this rank's micro-batches of a step, and return their sums.

        None means that the rank ran out of memory or a kernel failed, and that it has adapted. All
        ranks then take the step again.
        """
        engine, world, guard = self._engine, self._world, self._guard
        share = self._share(batch)
        self.optimizer.clear_gradients()
        self._balancer.start_attempt()
        seed = self.schedule.dropout_seed(step, world.rank)
        torch.manual_seed(seed)
        work = [(members, self._forward) for members in share.partial]
        if self._balancer.weight:
            work += [(members, self._count_choices) for members in share.batches[1:]]
        work += [(members, self._forward_backward) for members in share.batches]
        try:
            for number, (members, run) in enumerate(work, 1):
                if self._balancer.weight and members:
                    # Both passes of a micro-batch draw the same dropout, and so choose alike.
                    torch.manual_seed(seed ^ members[0])
                built = self._built(self._data, batch, members)
                is_last = number == len(work)
                call = partial(run, batch, members, built, so_far, is_last)
                divisible = len(set(batch.bundles[members])) > 1
                if guard.attempt(call, built.input_ids.numel(), divisible) is None:
                    return None
        except RuntimeError as error:
            # Only the fused attention kernel can be replaced after a failure. Under FSDP or
            # sequence parallelism even that is impossible, as the other ranks are waiting inside
            # this batch.
            if not engine.backbone.paths.fused_attention or engine.in_lockstep:
                raise
            engine.backbone.fusion.step_down(error)
            engine.backbone.switch_off_failed_paths()
            return None
        figures = so_far.sums.on_host()
        suspects = [] if figures.is_finite() else _items_not_finite(batch, so_far.seen)
        return _RankResult(figures, suspects, self._balancer.sums.on_host())

    def _built(self, data: TrainingSet, batch: GlobalBatch, members: list[int]) -> Batch:
        """Build a micro-batch. With no members it is a filler, so that this rank joins FSDP."""
        if not members:
            return self._engine.filler()
        examples = [
            data.with_images(batch.numbers[index], batch.examples[index]) for index in members
        ]
        built = build_batch(examples, self._guard.batching)
        if self._teacher is not None:
            built = self._teacher.with_inputs(built, examples)
        if data.objective.reference == "top-k":
            ids = [(batch.examples[index].columns or {})["top_ids"] for index in members]
            built = with_candidates(built, np.concatenate(ids, dtype=np.int64))
        return built

    def _forward(
        self,
        batch: GlobalBatch,
        members: list[int],
        built: Batch,
        so_far: _Accumulator,
        is_last: bool,
    ) -> _Accumulator:
        """Score an example that must run alone, since the loss of its bundle needs its outputs."""
        with (
            torch.no_grad(),
            self._engine.loss_inputs(built, self._wanted, self._teacher) as outputs,
        ):
            so_far.known |= dict.fromkeys(members, outputs)
        return so_far

    def _count_choices(
        self,
        batch: GlobalBatch,
        members: list[int],
        built: Batch,
        so_far: _Accumulator,
        is_last: bool,
    ) -> _Accumulator:
        """Count the experts that a micro-batch chooses, which the balancing loss needs first."""
        self._balancer.count_choices(built, [batch.examples[index] for index in members])
        return so_far

    def _forward_backward(
        self,
        batch: GlobalBatch,
        members: list[int],
        built: Batch,
        so_far: _Accumulator,
        is_last: bool,
    ) -> _Accumulator:
        """Add the gradient of the step's loss through one micro-batch."""
        balancer = self._balancer
        whole = bool(balancer.weight)  # The last layer's router sees every position too.
        with (
            adding_in_place(self._engine.backbone) if self._wanted.adds_to_grad else nullcontext(),
            balancer.recording(built, [batch.examples[index] for index in members]) as recorder,
            self._engine.loss_inputs(built, self._wanted, self._teacher, whole) as outputs,
        ):
            router_loss = balancer.loss_of(recorder)
            if is_last:
                self.optimizer.before_last_backward()
            if not members:
                # A filler adds nothing, but FSDP's other ranks wait for its backward pass.
                outputs["logprobs"][:0].sum().backward()
                return so_far
            # The loss needs whole bundles. `_forward` has scored their members in other batches.
            bundle_members = np.flatnonzero(np.isin(batch.bundles, batch.bundles[members])).tolist()
            others = sorted(set(bundle_members) - set(members))
            all_outputs = [outputs, *(so_far.known[index] for index in others)]
            loss, sums = self._loss.of(batch, so_far.step, [*members, *others], all_outputs)
            scale = self.state.loss_scale
            scaled_loss = loss * (scale / self._loss.normaliser(so_far.step))
            (scaled_loss + router_loss * scale).backward()
        so_far.seen.append((members, outputs["logprobs"].detach()))
        if bundle_members[0] in members:  # A bundle that spans micro-batches counts in one of them.
            so_far.sums.add(sums)
        return so_far

    def _not_finite(self, what: str, step: int, batch: GlobalBatch, suspects: Any) -> RunError:
        items = batch.items[suspects] if len(suspects) else batch.items
        origins = sorted({self._data.origin(item) for item in items.tolist()})
        rows = ", ".join(f"{name} row {row}" for name, row in origins[:_NAMED_ROWS])
        if len(origins) > _NAMED_ROWS:
            rows += " and more"
        backbone = self._engine.backbone
        wider = wider_precision(backbone.precision.compute, backbone.device)
        return RunError(
            f"Step {step} has a NaN or infinite {what}, on {rows}. The weights were not updated. "
            f"Try {either(['a lower train.lr', *wider])}, in another output.dir."
        )


def _items_not_finite(batch: GlobalBatch, seen: list[tuple[list[int], Tensor]]) -> list[int]:
    """Return the places in `batch.items` of the items with a NaN or infinite log-prob."""
    places: list[int] = []
    for members, logprobs in seen:
        counts = [batch.examples[index].num_targets for index in members]
        owners = batch.owners[members].repeat(counts)
        places += np.unique(owners[~logprobs.isfinite().cpu().numpy()]).tolist()
    return places
