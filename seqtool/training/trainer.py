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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqtool.batching.batches import build_batch
from seqtool.config import Config
from seqtool.engine.devices import is_out_of_memory
from seqtool.engine.engine import Engine
from seqtool.engine.precision import wider_precision
from seqtool.errors import RunError, either
from seqtool.runtime.world import World
from seqtool.training.examples import TrainingSet
from seqtool.training.micro_batches import MicroBatches, divide, plan_share, training_batching
from seqtool.training.objectives import Targets
from seqtool.training.optimizer import Optimizer
from seqtool.training.reference import PairScores
from seqtool.training.schedule import Schedule
from seqtool.types import GlobalBatch

_FIRST_FP16_SCALE = 2.0**16
_STEPS_TO_DOUBLE_SCALE = 2000
_NAMED_ROWS = 10


@dataclass
class TrainerState:
    """What a checkpoint holds beside tensors."""

    step: int = 0  # the last one whose update is in the weights
    loss_scale: float = 1.0
    unlogged: dict[str, Any] | None = None  # that step's figures, until they are in metrics.jsonl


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
        reference: PairScores | None,
        config: Config,
        world: World,
    ) -> None:
        self._engine, self._data, self._reference, self._world = engine, data, reference, world
        self.optimizer, self.schedule = optimizer, schedule
        self._max_norm = config.train.max_grad_norm
        self._scales_loss = engine.backbone.precision.compute == torch.float16
        self.progress = TrainerState(loss_scale=_FIRST_FP16_SCALE if self._scales_loss else 1.0)
        self._group = world.rank // engine.sp_degree
        self._batching = training_batching(
            engine, config.collator.max_tokens, config.train.activation_checkpointing
        )

    def step(self, note: Callable[[str], None]) -> dict[str, Any]:
        """Take the next step on every rank, and return its line of metrics.jsonl."""
        started, progress = time.perf_counter(), self.progress
        step = progress.step + 1
        batch = self._data.batch(self.schedule.items(step))
        while True:
            own = self._attempt(batch, step, note)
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
            norm = self.optimizer.gradient_norm() / progress.loss_scale
            if math.isfinite(norm):
                break
            if progress.loss_scale <= 1:
                raise self._not_finite("gradient", step, batch, batch.owners)
            progress.loss_scale /= 2  # fp16 overflowed: the same batch runs again, and is not lost

        lr = self.schedule.lr(step)
        clip = min(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
        self.optimizer.update(lr, clip / progress.loss_scale)
        progress.step = step
        if self._scales_loss:
            figures["loss_scale"] = progress.loss_scale
            progress.loss_scale *= 1 if step % _STEPS_TO_DOUBLE_SCALE else 2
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

    def _attempt(self, batch: GlobalBatch, step: int, note: Callable[[str], None]) -> _Sums | None:
        """None after a failure that this rank has adapted to. All then take the step again."""
        # By the engine's batching, which is the same on all ranks even if one has had to shrink.
        groups = self._world.size // self._engine.sp_degree
        share = self._share(divide(batch, self._engine.batching, groups), batch)
        self.optimizer.clear_gradients()
        torch.manual_seed(self.schedule.dropout_seed(step, self._world.rank))
        try:
            return self._backward(batch, share)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                # The fused kernel is the one suspect that can be replaced. In lockstep the other
                # ranks are waiting inside this batch, so it cannot be taken again.
                if not self._engine.backbone.paths.fused_attention or self._engine.in_lockstep:
                    raise
                self._engine.backbone.fusion.step_down(error)
                return None
        # Out here the failed attempt's tensors are free again.
        self._halve(batch, share, note)
        return None

    def _share(self, items: list[list[list[int]]], batch: GlobalBatch) -> MicroBatches:
        if not self._engine.sharded:
            return plan_share(items[self._group], batch.examples, self._batching)
        # Every pass gathers weights from all ranks, so each must make as many as the busiest.
        shares = [plan_share(each, batch.examples, self._batching) for each in items]
        own = shares[self._group]
        own.batches += [[]] * (max(len(each.batches) for each in shares) - len(own.batches))
        own.partial += [[]] * (max(len(each.partial) for each in shares) - len(own.partial))
        return own

    def _backward(self, batch: GlobalBatch, share: MicroBatches) -> _Sums:
        objective = self._data.objective
        factor = self.progress.loss_scale / objective.normaliser(batch)
        known: dict[int, Tensor] = {}  # the log-probs of examples that run apart from their item
        for members in share.partial:
            with torch.no_grad(), self._log_probs(batch, members) as logprobs:
                known |= dict.fromkeys(members, logprobs)
        sums: dict[str, Tensor] = {}
        seen: list[tuple[list[int], Tensor]] = []
        for number, members in enumerate(share.batches, 1):
            with self._log_probs(batch, members) as logprobs:
                if number == len(share.batches):
                    self.optimizer.before_last_backward()
                if not members:
                    logprobs.sum().backward()
                    continue
                whole = np.flatnonzero(np.isin(batch.owners, batch.owners[members])).tolist()
                others = sorted(set(whole) - set(members))
                joined = torch.cat([logprobs, *(known[index] for index in others)])
                found = objective.loss(self._targets(batch, [*members, *others], joined))
                (found["loss"] * factor).backward()
            seen.append((members, logprobs.detach()))
            if whole[0] in members:  # an item that spans micro-batches counts in one of them
                sums = {name: sums.get(name, 0) + value.detach() for name, value in found.items()}
        figures = {name: float(value) for name, value in sums.items()}
        sound = all(map(math.isfinite, figures.values()))
        return _Sums(figures, [] if sound else _items_not_finite(batch, seen))

    @contextmanager
    def _log_probs(self, batch: GlobalBatch, members: list[int]) -> Iterator[Tensor]:
        """[N] for the targets of `members`. With none it is an idle pass, to join FSDP."""
        examples = [self._data.with_images(batch.numbers[i], batch.examples[i]) for i in members]
        built = build_batch(examples, self._batching) if members else self._engine.filler()
        with self._engine.log_probs(built) as logprobs:
            wide = logprobs if logprobs.is_mps else logprobs.double()  # Apple's GPUs have no fp64
            yield wide if members else wide[:0]

    def _targets(self, batch: GlobalBatch, members: list[int], logprobs: Tensor) -> Targets:
        def placed(values: NDArray[Any]) -> Tensor:
            tensor = torch.from_numpy(values)
            tensor = tensor.to(logprobs.dtype) if tensor.is_floating_point() else tensor
            return self._engine.backbone.to_device(tensor)

        examples = [batch.examples[index] for index in members]
        counts = [example.num_targets for example in examples]
        items, owners = np.unique(batch.owners[members], return_inverse=True)
        columns = [example.columns or {} for example in examples]
        return Targets(
            logprobs,
            placed(owners.repeat(counts)),
            placed(batch.sides[members].repeat(counts)),
            {name: placed(np.concatenate([own[name] for own in columns])) for name in columns[0]},
            None if self._reference is None else placed(self._reference[batch.items[items]]),
            len(items),
        )

    def _halve(self, batch: GlobalBatch, share: MicroBatches, note: Callable[[str], None]) -> None:
        budget = self._batching.max_tokens // 2
        if all(len(set(batch.owners[members])) <= 1 for members in share.batches):
            raise RunError(
                "Out of memory on a single example. Try train.activation_checkpointing=true, "
                "a lower data.max_length, train.lora.rank=16, parallel=fsdp or parallel=sp2."
            )
        if self._engine.in_lockstep:  # the other ranks are waiting inside this batch
            raise RunError(f"Out of memory. Set collator.max_tokens={budget} and run again.")
        self._batching = self._batching.with_budget(budget)
        note(f"Out of memory. Going on with micro-batches of {budget:,} tokens.")
        if torch.cuda.is_available():
            torch.cuda.empty_cache()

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


def _items_not_finite(batch: GlobalBatch, seen: list[tuple[list[int], Tensor]]) -> list[int]:
    items = []
    for members, logprobs in seen:
        owners = batch.owners[members].repeat([batch.examples[i].num_targets for i in members])
        items += np.unique(owners[~logprobs.isfinite().cpu().numpy()]).tolist()
    return items
