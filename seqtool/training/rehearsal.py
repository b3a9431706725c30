"""Go through an epoch of training without a model, and audit its micro-batches, for collate-check.

The items, their order and their division come from the very code that train runs. They are those
of one data-parallel rank on a CPU, unless `collator.max_tokens` names another budget.
"""

from __future__ import annotations

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from seqtool.audit.auditor import BatchAudit
from seqtool.audit.rules import RuleSet
from seqtool.audit.tally import Tally
from seqtool.audit.view import Member
from seqtool.config import Config
from seqtool.data.loader import Loader
from seqtool.engine.budget import training_batching
from seqtool.errors import DataError
from seqtool.messages import warn
from seqtool.report.progress import reading
from seqtool.runtime.world import World
from seqtool.training.dataset_builder import DatasetBuilder
from seqtool.training.examples import TrainingSet
from seqtool.training.objectives import BuiltIn
from seqtool.training.schedule import Schedule
from seqtool.types import EncodedRecord, GlobalBatch, Part, Row, TokenizerInfo


def rehearse(
    config: Config,
    vocabulary: TokenizerInfo,
    loaders: list[Loader],
    tallies: dict[str, Tally],
    folder: Path,
    world: World,
) -> None:
    """Every rank calls this, and adds its share of the findings to its `tallies`."""
    audit = BatchAudit(config, vocabulary, tallies)
    audit.batching = training_batching(audit.batching, config, None)
    # The tokens go to disk, so that data of any size is checked in little memory.
    with tempfile.TemporaryFile(dir=folder if world.is_main else None) as storage:
        data = TrainingSet(loaders, config.objective, storage)
        for loader in loaders:
            _add_data_set(data, loader, RuleSet(config.check), world, audit)
        one_epoch = replace(config.train, steps=None, epochs=1)
        schedule = Schedule(one_epoch, len(data), config.seed, lr=0)
        world.on_each(partial(_audit_steps, data, schedule, world, audit))
        _check_grouping(data, world, audit)


def _add_data_set(
    data: TrainingSet, loader: Loader, rules: RuleSet, world: World, audit: BatchAudit
) -> None:
    """Add a loader's records to `data`, and audit the examples that training would leave out."""
    why = f"Not trained on, under objective={data.objective_name}"
    # Every rank sees every record, and rank 0 alone counts them.
    tally = audit.tallies[loader.name] if world.is_main else Tally(loader.name)
    builder = DatasetBuilder(data, rules, tally)
    with reading(world, loader.name) as progress:
        for number, block in enumerate(loader.blocks(world)):
            unused = builder.add(block)
            targets = sum(member.example.num_targets for member in unused)
            tally.counts.update(unused_sequences=len(unused), unused_target_tokens=targets)
            if number % world.size == world.rank:
                with world.busy():
                    audit.audit_unused(unused, why)
            progress.advance({"records": len(block)})


def _audit_steps(data: TrainingSet, schedule: Schedule, world: World, audit: BatchAudit) -> None:
    """Audit this rank's steps. The ranks take whole steps in turn."""
    with reading(world, "batches") as progress:
        for step in range(1 + world.rank, schedule.steps + 1, world.size):
            batch = data.batch(schedule.items(step))
            audit.audit(_members(data, batch), step, batch)
            progress.advance({"share": min((step + world.size - 1) / schedule.steps, 1)})


def _check_grouping(data: TrainingSet, world: World, audit: BatchAudit) -> None:
    """Let the objective see the whole data, as it does before training, and pass on its verdict."""
    if not len(data) or not isinstance(data.objective, BuiltIn):
        return
    try:
        _, warning = data.objective.complete(data)
    except DataError as refusal:
        # It becomes a finding, because the other findings may well be its cause.
        if world.is_main:
            for item in range(len(data)):
                dataset, row = data.origin(item)
                audit.tallies[dataset].flag("bad-grouping", Row(row, "", {}), str(refusal))
        return
    if warning and world.is_main:
        warn(warning)


def _members(data: TrainingSet, batch: GlobalBatch) -> list[Member]:
    """Return the step's examples for the audit, each with a stand-in for its record."""
    origins = [data.origin(item) for item in batch.items.tolist()]
    records = [EncodedRecord(Row(row, "", {}), parts=[Part([]), Part([])]) for _, row in origins]
    members = []
    for example, number, owner, side in zip(
        batch.examples, batch.numbers, batch.owners, batch.sides, strict=True
    ):
        dataset, row = origins[owner]
        record = records[owner]
        example = data.with_images(number, example)
        record.parts[min(side, 1)].examples.append(example)  # collator=preference pairs them.
        name = f"{dataset} row {row}" if len(data.loaders) > 1 else f"row {row}"
        name += data.part_names[number]
        members.append(Member(example, record, dataset, name, data.windows[number]))
    return members
