"""An objective's own loss and figures on held-out records, with 95% intervals by record."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from seqtool.data.loader import Loader
from seqtool.errors import DataError
from seqtool.metrics.intervals import RatioSample
from seqtool.metrics.proportions import share_interval
from seqtool.runtime.stop import StopFlag
from seqtool.runtime.world import World
from seqtool.training.columns import add_columns, learnt_parts
from seqtool.training.examples import TrainingSet
from seqtool.training.objectives import BuiltIn, Step
from seqtool.types import GlobalBatch, Progress

if TYPE_CHECKING:
    from seqtool.config import ObjectiveConfig
    from seqtool.training.trainer import Trainer

_ITEMS_A_RANK = 64  # stop signals are checked between batches of this size
# For each figure and record: the figure's sum, and the count that divides it.
_ByRecord = dict[str, dict[int, Any]]


@dataclass
class HeldOut:
    """The records of one validation set that the objective can take."""

    data: TrainingSet
    left_out: int = 0
    first_cause: str = ""

    @classmethod
    def read(cls, loader: Loader, config: ObjectiveConfig, world: World) -> HeldOut:
        found = cls(data := TrainingSet([loader], config))
        for record in (each for block in loader.blocks(world, world.size) for each in block):
            add_columns(data.objective, data.objective_name, record, loader.name)
            parts = learnt_parts(data.objective, record)
            # A side without targets has no reward to compare, and score-logprobs does not rank it.
            whole = all if record.shape == "pair" else any
            if record.error is None and whole(part.num_targets for part in parts):
                data.add(loader.name, record)
            else:
                found.left_out += 1
                cause = f"{record.row.place}: {record.error or 'it lacks targets'}"
                found.first_cause = found.first_cause or cause
        if len(data) and isinstance(data.objective, BuiltIn):
            try:
                data.objective.complete(data)
            except DataError as error:  # The set still has eval-ppl's figures.
                return cls(TrainingSet([loader], config), first_cause=str(error))
        return found

    def figures(
        self, trainer: Trainer, world: World, stop: StopFlag, progress: Progress
    ) -> dict[str, Any]:
        """Every rank calls this. The loss is "objective_loss", and each figure has its `_ci`."""
        from seqtool.training.losses import Loss

        data, items, own = self.data, np.arange(len(self.data)), []
        own_counts: set[str] = set()  # the figures that the normaliser does not divide
        defaults, loss = data.objective.column_defaults, Loss(data)
        # All the records are one step, so that the figures do not depend on `train.batch_size`.
        step = Step(data.batch(items), defaults, trainer.is_reference)
        for start in range(0, len(items), size := _ITEMS_A_RANK * world.size):
            batch = data.batch(items[start : start + size])
            outputs = trainer.held_out(data, batch, progress)
            for _, bundle in groupby(sorted(outputs), batch.bundles.__getitem__):
                members = list(bundle)
                _, found = loss.of(batch, step, members, [outputs[index] for index in members])
                found = found.on_host()
                count = data.objective.normaliser(Step(_subset(batch, members), defaults))
                row = data.origin(batch.items[batch.owners[members[0]]])[1]
                own_counts |= found.counts.keys()
                own += [(k, row, v, found.counts.get(k, count)) for k, v in found.sums.items()]
            stop.raise_if_stopped(world)
        sums: _ByRecord = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
        for name, row, *amounts in (entry for share in world.gather(own) for entry in share):
            sums[name][row] += amounts
        result: dict[str, Any] = {}
        fixed = data.objective.fixed_figures(data) if isinstance(data.objective, BuiltIn) else ()
        counted_apart = set().union(*world.gather(own_counts))
        for name, by_record in ((name, each) for name, each in sums.items() if name not in fixed):
            shown = data.objective.figures.get(name)
            is_share = shown is not None and shown.format.endswith("%")
            key = "objective_loss" if name == "loss" else name
            records = [by_record[row] for row in sorted(by_record)]
            amount, size = np.sum(records, 0).tolist()
            count = size if name in counted_apart else data.objective.normaliser(step)
            if count and np.isfinite(amount):
                # A normaliser that is no sum over records, such as a constant, gives no interval.
                ends = _interval(records, is_share) if math.isclose(size, count) else None
                result |= {key: amount / count, f"{key}_ci": ends}
        return result


def _subset(batch: GlobalBatch, members: list[int]) -> GlobalBatch:
    arrays = (
        values[members] for values in (batch.numbers, batch.owners, batch.sides, batch.bundles)
    )
    return GlobalBatch(batch.items, [batch.examples[index] for index in members], *arrays)


def _interval(records: list[Any], is_share: bool) -> list[float] | None:
    sample = RatioSample()
    for amount, size in (record.tolist() for record in records if record.any()):
        sample.add(amount, size)
    if is_share and all(size == 1 and amount in (0, 1) for amount, size in records):
        return share_interval(round(sample.amount), sample.units)
    if (margin := sample.margin()) is None or (value := sample.ratio()) is None:
        return None
    lowest, highest = (0.0, 1.0) if is_share else (-math.inf, math.inf)
    return [max(value - margin, lowest), min(value + margin, highest)]
