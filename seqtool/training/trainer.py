"""One step of training.

1. Every rank makes the same global batch, and takes its share.
2. Each micro-batch adds the gradient of the global loss through its own examples.
   The ranks' gradients are summed while backward runs.
3. The ranks exchange their examples' log-probs, from which each computes the same loss.
4. Only if the loss and the gradients are finite do the weights move.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqtool.collate.batches import build_batch
from seqtool.config import Config
from seqtool.engine.devices import is_out_of_memory
from seqtool.engine.engine import Engine
from seqtool.engine.precision import wider_precision
from seqtool.errors import RunError, either
from seqtool.runtime.world import World
from seqtool.training.examples import GlobalBatch, TrainingSet
from seqtool.training.objectives import Objective
from seqtool.training.schedule import Schedule
from seqtool.training.shares import Share, divide, plan_share, training_batching, with_budget
from seqtool.training.weights import Weights

_FIRST_FP16_SCALE = 2.0**16
_STEPS_TO_DOUBLE_SCALE = 2000
_NAMED_ROWS = 10


@dataclass
class Progress:
    """What a checkpoint holds beside tensors."""

    step: int = 0  # the last one whose update is in the weights
    loss_scale: float = 1.0
    unlogged: dict[str, Any] | None = None  # that step's figures, until they are in metrics.jsonl


class Trainer:
    def __init__(
        self,
        engine: Engine,
        weights: Weights,
        data: TrainingSet,
        schedule: Schedule,
        objective: Objective,
        config: Config,
        world: World,
    ) -> None:
        self._engine, self._data, self._objective, self._world = engine, data, objective, world
        self.weights, self.schedule = weights, schedule
        self._max_norm = config.train.max_grad_norm
        self._scales_loss = engine.backbone.precision.compute == torch.float16
        self.progress = Progress(loss_scale=_FIRST_FP16_SCALE if self._scales_loss else 1.0)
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
            self.weights.sum_gradients()
            shares = self._world.gather(own)
            if any(share is None for share in shares):
                continue
            logprobs: Any = sum(shares[:: self._engine.sp_degree])  # peers have the same numbers
            found = self._objective(batch, torch.as_tensor(logprobs))
            figures = {name: float(value) for name, value in found.items()}
            if not all(map(math.isfinite, figures.values())):
                raise self._not_finite("loss", step, batch, batch.owners[~np.isfinite(logprobs)])
            norm = self.weights.gradient_norm() / progress.loss_scale
            if math.isfinite(norm):
                break
            if progress.loss_scale <= 1:
                raise self._not_finite("gradient", step, batch, batch.owners)
            progress.loss_scale /= 2  # fp16 overflowed: the same batch runs again, and is not lost

        lr = self.schedule.lr(step)
        clip = min(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
        self.weights.update(lr, clip / progress.loss_scale)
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

    def _attempt(self, batch: GlobalBatch, step: int, note: Callable[[str], None]) -> Any:
        """[E] the log-probs of this rank's examples, and 0 for the others.

        None after a failure that this rank has adapted to. All ranks then take the step again.
        """
        # By the engine's batching, which is the same on all ranks even if one has had to shrink.
        groups = self._world.size // self._engine.sp_degree
        share = self._share(divide(batch, self._engine.batching, groups), batch)
        self.weights.clear_gradients()
        torch.manual_seed(self.schedule.dropout_seed(step, self._world.rank))
        try:
            return self._backward(batch, share).cpu().double().numpy()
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

    def _share(self, items: list[list[list[int]]], batch: GlobalBatch) -> Share:
        if not self._engine.sharded:
            return plan_share(items[self._group], batch.examples, self._batching)
        # Every pass gathers weights from all ranks, so each must make as many as the busiest.
        shares = [plan_share(each, batch.examples, self._batching) for each in items]
        own = shares[self._group]
        own.batches += [[]] * (max(len(each.batches) for each in shares) - len(own.batches))
        own.partial += [[]] * (max(len(each.partial) for each in shares) - len(own.partial))
        return own

    def _backward(self, batch: GlobalBatch, share: Share) -> Tensor:
        device = self._engine.backbone.device
        wide = torch.float32 if device.type == "mps" else torch.float64
        known = torch.zeros(len(batch.examples), dtype=wide, device=device)
        for members in share.partial:
            with torch.no_grad(), self._log_probs(batch, members, known) as logprobs:
                known = logprobs
        for number, members in enumerate(share.batches, 1):
            with self._log_probs(batch, members, known) as logprobs:
                if number == len(share.batches):
                    self.weights.before_last_backward()
                (self._objective(batch, logprobs)["loss"] * self.progress.loss_scale).backward()
            known = logprobs.detach()
        return known

    @contextmanager
    def _log_probs(self, batch: GlobalBatch, members: list[int], known: Tensor) -> Iterator[Tensor]:
        """[E] `known`, with the sums of `members` computed anew. No members make an idle pass."""
        if not members:
            with self._engine.log_probs(self._engine.filler()) as logprobs:
                yield known + logprobs[:0].sum()
            return
        examples = [self._data.with_images(batch.numbers[i], batch.examples[i]) for i in members]
        built = build_batch(examples, self._batching)
        to_device = self._engine.backbone.to_device
        owners = to_device(torch.from_numpy(np.repeat(members, built.target_counts)))
        others = known.index_fill(0, to_device(torch.tensor(members)), 0)
        with self._engine.log_probs(built) as logprobs:
            yield others.index_add(0, owners, logprobs.to(known.dtype))

    def _halve(self, batch: GlobalBatch, share: Share, note: Callable[[str], None]) -> None:
        budget = self._batching.max_tokens // 2
        if all(len(set(batch.owners[members])) <= 1 for members in share.batches):
            raise RunError(
                "Out of memory on a single example. Try train.activation_checkpointing=true, "
                "a lower data.max_length, train.lora.rank=16, parallel=fsdp or parallel=sp2."
            )
        if self._engine.in_lockstep:  # the other ranks are waiting inside this batch
            raise RunError(f"Out of memory. Set collator.max_tokens={budget} and run again.")
        self._batching = with_budget(self._batching, budget)
        note(f"Out of memory. Going on with micro-batches of {budget:,} tokens.")
        if torch.cuda.is_available():
            torch.cuda.empty_cache()

    def _not_finite(self, what: str, step: int, batch: GlobalBatch, suspects: Any) -> RunError:
        items = batch.items[suspects] if len(suspects) else batch.items
        origins = sorted({self._data.origin(item) for item in items.tolist()})
        rows = ", ".join(f"{name} row {row}" for name, row in origins[:_NAMED_ROWS])
        rows += " and more" if len(origins) > _NAMED_ROWS else ""
        wider = wider_precision(
            self._engine.backbone.precision.compute, self._engine.backbone.device
        )
        return RunError(
            f"Step {step} has a NaN or infinite {what}, on {rows}. It did not reach the weights. "
            f"Try {either(['a lower train.lr', *wider])}, in another output.dir."
        )
