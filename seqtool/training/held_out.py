"""An objective's own loss and figures on held-out records, with 95% intervals by record."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from seqtool.data.loader import Loader
from seqtool.data.token_files import pack
from seqtool.errors import DataError
from seqtool.metrics.change import Terms, TermsByFigure
from seqtool.metrics.intervals import RatioSample
from seqtool.metrics.proportions import share_interval
from seqtool.runtime.stop import StopFlag
from seqtool.runtime.world import World
from seqtool.training.columns import add_columns, learnt_parts
from seqtool.training.examples import TrainingSet
from seqtool.training.index import NO_IMAGES, IndexBuilder
from seqtool.training.objective_config import load_objective, objective_name
from seqtool.training.objectives import BuiltIn, Objective, Step
from seqtool.types import EncodedRecord, GlobalBatch

if TYPE_CHECKING:
    from seqtool.config import ObjectiveConfig
    from seqtool.training.trainer import Trainer

_ITEMS_PER_RANK = 64  # Stop signals are checked between batches of this size.
# For each figure and record, this holds the figure's sum and the count that divides it.
_ByRecord = dict[str, dict[int, Any]]
# One bundle's share of a figure: the figure's name, the record's index, the sum and its count.
_Term = tuple[str, int, float, float]


@dataclass
class HeldOut:
    """HeldOut holds the records of one validation set that the objective can take."""

    data: TrainingSet
    left_out: int = 0
    first_cause: str = ""

    @classmethod
    def read(cls, loader: Loader, config: ObjectiveConfig, world: World) -> HeldOut:
        """Read a validation set into memory. Every rank calls this, and gets all of it."""
        objective = load_objective(config)
        with_parts = config.reference_scores is not None
        builder = IndexBuilder(objective, 0, with_parts)
        tokens = []
        causes = []
        for block in loader.blocks(world, world.size):
            tokens.append(pack(block)["tokens"])
            for record in block:
                add_columns(objective, objective_name(config), record, loader.name)
                if record.error is None and _has_targets(objective, record):
                    builder.add(record)
                else:
                    builder.pass_over(record)
                    causes.append(f"{record.row.place}: {record.error or 'it lacks targets'}")
        index = builder.finish()
        data = TrainingSet([loader], config, objective, index, tokens)
        if (index.examples["images"] != NO_IMAGES).any():
            data.read_image_rows()
        if len(data) and isinstance(objective, BuiltIn):
            try:
                objective.complete(data)
            except DataError as error:  # The set still has eval-ppl's figures.
                nothing = IndexBuilder(objective, 0, with_parts).finish()
                empty = TrainingSet([loader], config, objective, nothing, [])
                return cls(empty, first_cause=str(error))
        return cls(data, len(causes), causes[0] if causes else "")

    def figures(
        self, trainer: Trainer, world: World, stop: StopFlag
    ) -> tuple[dict[str, Any], TermsByFigure]:
        """Every rank calls this. The loss is "objective_loss", and each figure has its `_ci`.

        The second result has the figures by record, by which they are paired with step 0's.
        """
        data, objective = self.data, self.data.objective
        # All the records are one step, so that the figures do not depend on `train.batch_size`.
        everything = data.batch(np.arange(len(data)))
        step = Step(everything, objective.column_defaults, trainer.is_reference)
        terms, with_own_count = self._rank_terms(step, trainer, world, stop)

        sums: _ByRecord = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
        for rank_terms in world.gather(terms):
            for name, row, amount, count in rank_terms:
                sums[name][row] += [amount, count]
        fixed = objective.fixed_figures(data) if isinstance(objective, BuiltIn) else ()
        with_own_count = set().union(*world.gather(with_own_count))

        result: dict[str, Any] = {}
        by_figure: TermsByFigure = {}
        for name, by_record in sums.items():
            if name in fixed:
                continue
            records = [by_record[row] for row in sorted(by_record)]
            amount, size = np.sum(records, 0).tolist()
            count = size if name in with_own_count else objective.normaliser(step)
            if not count or not np.isfinite(amount):
                continue
            figure = objective.figures.get(name)
            is_share = figure is not None and figure.format.endswith("%")
            key = "objective_loss" if name == "loss" else name
            result[key] = amount / count
            result[f"{key}_ci"] = None
            # A normaliser that is no sum over records, such as a constant, gives no interval.
            if math.isclose(size, count):
                result[f"{key}_ci"] = _interval(records, is_share)
                by_figure[key] = _terms(by_record, is_share)
        return result, by_figure

    def _rank_terms(
        self, step: Step, trainer: Trainer, world: World, stop: StopFlag
    ) -> tuple[list[_Term], set[str]]:
        """Run this rank's share of the records, and compute the objective on each bundle.

        Return the terms, and the names of the figures that the normaliser does not divide.
        """
        from seqtool.training.losses import Loss

        data, objective = self.data, self.data.objective
        loss = Loss(data)
        items = np.arange(len(data))
        batch_size = _ITEMS_PER_RANK * world.size
        terms: list[_Term] = []
        with_own_count: set[str] = set()
        for start in range(0, len(items), batch_size):
            batch = data.batch(items[start : start + batch_size])
            outputs = trainer.held_out(data, batch)
            for _, bundle in groupby(sorted(outputs), key=batch.bundles.__getitem__):
                members = list(bundle)
                _, figures = loss.of(batch, step, members, [outputs[index] for index in members])
                figures = figures.on_host()
                bundle_step = Step(_subset(batch, members), objective.column_defaults)
                normaliser = objective.normaliser(bundle_step)
                _, row = data.origin(batch.items[batch.owners[members[0]]])
                with_own_count |= figures.counts.keys()
                for name, amount in figures.sums.items():
                    terms.append((name, row, amount, figures.counts.get(name, normaliser)))
            stop.raise_if_stopped(world)
        return terms, with_own_count


def _has_targets(objective: Objective, record: EncodedRecord) -> bool:
    parts = learnt_parts(objective, record)
    if record.shape == "pair":
        # A side without targets has no reward to compare, and score-logprobs does not rank it.
        return all(part.num_targets for part in parts)
    return any(part.num_targets for part in parts)


def _subset(batch: GlobalBatch, members: list[int]) -> GlobalBatch:
    return GlobalBatch(
        items=batch.items,
        examples=[batch.examples[index] for index in members],
        numbers=batch.numbers[members],
        owners=batch.owners[members],
        sides=batch.sides[members],
        bundles=batch.bundles[members],
    )


def _are_hits(records: list[Any], is_share: bool) -> bool:
    """Say whether each record's [sum, count] is one hit or one miss."""
    return is_share and all(size == 1 and amount in (0, 1) for amount, size in records)


def _terms(by_record: dict[int, Any], is_share: bool) -> Terms:
    terms = Terms(are_hits=_are_hits(list(by_record.values()), is_share))
    for row, record in sorted(by_record.items()):
        if record.any():
            terms.add(*record.tolist())
            terms.rows.append(row)
    return terms


def _interval(records: list[Any], is_share: bool) -> list[float] | None:
    """Return a figure's 95% interval from each record's [sum, count], or None if too few."""
    sample = RatioSample()
    for record in records:
        if record.any():
            amount, size = record.tolist()
            sample.add(amount, size)
    if _are_hits(records, is_share):  # Wilson's interval applies.
        return share_interval(round(sample.amount), sample.units)
    margin = sample.margin()
    value = sample.ratio()
    if margin is None or value is None:
        return None
    lowest, highest = (0.0, 1.0) if is_share else (-math.inf, math.inf)
    return [max(value - margin, lowest), min(value + margin, highest)]
