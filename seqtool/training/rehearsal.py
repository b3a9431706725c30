"""Go through an epoch of training without a model, and audit its micro-batches, for collate-check.

The items, their order and their division come from the very code that train runs. They are those
of one data-parallel rank on a CPU, unless `collator.max_tokens` names another budget.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import IO

from seqtool.audit.auditor import BatchAudit
from seqtool.audit.rules import RuleSet
from seqtool.audit.tally import Tally
from seqtool.audit.view import Member
from seqtool.batching.micro_batches import plan_step
from seqtool.batching.plan import Batching
from seqtool.config import Config
from seqtool.data.loader import Loader
from seqtool.engine.budget import training_batching
from seqtool.errors import DataError
from seqtool.runtime.world import World
from seqtool.training.dataset_builder import DatasetBuilder
from seqtool.training.examples import TrainingSet
from seqtool.training.objectives import BuiltIn
from seqtool.training.schedule import Schedule
from seqtool.types import EncodedRecord, GlobalBatch, Part, Progress, Row


def rehearse(
    config: Config,
    world: World,
    audit: BatchAudit,
    loaders: list[Loader],
    storage: IO[bytes],
    watch: Callable[[str], Progress],
) -> str:
    """Every rank adds its share of the findings to the tallies. Returns the objective's warning."""
    data = TrainingSet(loaders, config.objective, storage)
    audit.batching = training_batching(audit.batching, config, None)
    for loader in loaders:
        _add_data_set(data, loader, RuleSet(config.check), world, audit, watch)
    schedule = Schedule(replace(config.train, steps=None, epochs=1), len(data), config.seed, lr=0)
    world.on_each(partial(_audit_steps, data, schedule, world, audit, watch))
    return _complete(data, world, audit)


def _add_data_set(
    data: TrainingSet,
    loader: Loader,
    rules: RuleSet,
    world: World,
    audit: BatchAudit,
    watch: Callable[[str], Progress],
) -> None:
    """Add a loader's records to `data`, and audit the examples that training would leave out."""
    why = f"Not trained on, under objective={data.objective_name}"
    # Every rank sees every record, and rank 0 alone counts them.
    tally = audit.tallies[loader.name] if world.is_main else Tally(loader.name)
    builder = DatasetBuilder(data, rules, tally)
    with watch(loader.name) as progress:
        for number, block in enumerate(loader.blocks(world)):
            unused = builder.add(block)
            targets = sum(member.example.num_targets for member in unused)
            tally.counts.update(unused_sequences=len(unused), unused_target_tokens=targets)
            if number % world.size == world.rank:
                with world.busy():
                    audit.audit_unused(unused, why)
            progress.advance({"records": len(block)})


def _audit_steps(
    data: TrainingSet,
    schedule: Schedule,
    world: World,
    audit: BatchAudit,
    watch: Callable[[str], Progress],
) -> None:
    """Audit this rank's steps. The ranks take whole steps in turn."""
    with watch("batches") as progress:
        for step in range(1 + world.rank, schedule.steps + 1, world.size):
            batch = data.batch(schedule.items(step))
            audit.audit(_members(data, batch), partial(_micro_batches, batch), step, step=True)
            progress.advance({"share": min((step + world.size - 1) / schedule.steps, 1)})


def _complete(data: TrainingSet, world: World, audit: BatchAudit) -> str:
    """Let the objective see the whole data, and return its warning."""
    if not len(data) or not isinstance(data.objective, BuiltIn):
        return ""
    try:
        _, warning = data.objective.complete(data)
    except DataError as refusal:
        # It becomes a finding, because the other findings may well be its cause.
        if world.is_main:
            for item in range(len(data)):
                dataset, row = data.origin(item)
                audit.tallies[dataset].flag("bad-grouping", Row(row, "", {}), str(refusal))
        return ""
    return warning


def _micro_batches(batch: GlobalBatch, batching: Batching) -> list[list[int]]:
    return plan_step(batch, batching).batches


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
        record.parts[min(side, 1)].examples.append(example)  # collator=preference pairs them up
        name = f"{dataset} row {row}" if len(data.loaders) > 1 else f"row {row}"
        name += data.part_names[number]
        members.append(Member(example, record, dataset, name, data.windows[number]))
    return members
