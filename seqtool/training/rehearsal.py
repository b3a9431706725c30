"""Go through an epoch of training without a model, and audit its micro-batches, for collate-check.

The items, their order and their division come from the very code that train runs. They are those
of one data-parallel rank on a CPU, unless `collator.max_tokens` names another budget.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from seqtool.audit.auditor import BatchAudit
from seqtool.audit.tally import Tally
from seqtool.audit.view import Member
from seqtool.data.loader import Loader
from seqtool.data.readers import CheckedRows
from seqtool.data.token_store import StoredTokens, vocabulary_key
from seqtool.engine.budget import training_batching
from seqtool.messages import warn
from seqtool.prepare.collate_check import Check, RehearsalResult
from seqtool.prepare.inputs import DataSet, scan_data
from seqtool.prepare.job import Job
from seqtool.report.progress import reading
from seqtool.runtime.world import World
from seqtool.training.examples import TrainingSet
from seqtool.training.objective_config import objective_name
from seqtool.training.objectives import Objective
from seqtool.training.schedule import Schedule, check_length_and_mix
from seqtool.training.store import StoredData, open_training_data
from seqtool.types import EncodedRecord, GlobalBatch, Part, Row


@dataclass(frozen=True)
class _Observer:
    """The observer audits the examples that the build of the index leaves out."""

    audit: BatchAudit
    tallies: dict[str, Tally]
    why: str

    def note_unused(self, members: list[Member]) -> None:
        if not members:
            return
        targets = sum(member.example.num_targets for member in members)
        counts = self.tallies[members[0].dataset].counts
        counts.update(unused_sequences=len(members), unused_target_tokens=targets)
        self.audit.audit_unused(members, self.why)


def rehearse(check: Check, objective: Objective, job: Job) -> RehearsalResult:
    """Every rank calls this, and adds its share of the findings to the check's tallies.

    The data stays in the token store, where train finds it.
    """
    config = check.config
    world = job.world
    check_length_and_mix(config.train, [loader.name for loader in check.loaders])
    audit = BatchAudit(config, check.vocabulary, check.tallies)
    audit.batching = training_batching(audit.batching, config, None)
    data_sets, loaders = _as_train_reads(check, objective, job)
    why = f"Not trained on, under objective={objective_name(config.objective)}"
    observer = _Observer(audit, check.tallies, why)
    stored = open_training_data(
        config, data_sets, loaders, job.token_store(config), world, observer
    )
    data = stored.data
    rehearsed = RehearsalResult(scans={data_set.name: data_set.scan for data_set in data_sets})
    if not len(data):
        return rehearsed

    schedule = Schedule(config.train, data.sets(), config.seed, lr=0)
    one_epoch = schedule.with_settings(replace(config.train, steps=None, tokens=None, epochs=1))
    world.on_each(partial(_audit_steps, data, one_epoch, world, audit))
    if world.is_main:
        _pass_on_verdict(stored, check.tallies)
    if one_epoch.steps:
        rehearsed.sets = schedule.describe_sets()
    return rehearsed


def _as_train_reads(
    check: Check, objective: Objective, job: Job
) -> tuple[list[DataSet], list[Loader]]:
    """Scan the data sets, and give them train's loaders, so that the store's keys are train's."""
    config = check.config
    store = job.token_store(config)
    with job.world.at_own_pace():
        key = vocabulary_key(check.vocabulary)
    data_sets = []
    loaders = []
    for loader in check.loaders:
        data = replace(loader.data, group_by=None)
        data_set = replace(DataSet.of_records(data, objective.reads), store=store)
        if config.check.write_clean:  # Its rows have every column, and so are not train's.
            data_set = DataSet(data, cast(CheckedRows, loader.rows))
        data_sets.append(scan_data(data_set, config, job.world, strict=False))
        stored = StoredTokens.of(store, key, loader.encoder.identity())
        loaders.append(replace(loader, data=data, rows=data_set.rows, stored=stored))
    return data_sets, loaders


def _audit_steps(data: TrainingSet, schedule: Schedule, world: World, audit: BatchAudit) -> None:
    """Audit this rank's steps. The ranks take whole steps in turn."""
    with reading(world, "batches") as progress:
        for step in range(1 + world.rank, schedule.steps + 1, world.size):
            batch = data.batch(schedule.items(step))
            audit.audit(_members(data, batch), step, batch)
            progress.advance({"share": min((step + world.size - 1) / schedule.steps, 1)})


def _pass_on_verdict(stored: StoredData, tallies: dict[str, Tally]) -> None:
    """Tell what the objective has said of the data as a whole."""
    if stored.warning:
        warn(stored.warning)
    if stored.refusal:
        # It becomes a finding, because the other findings may well be its cause.
        for item in range(len(stored.data)):
            dataset, row = stored.data.origin(item)
            tallies[dataset].flag("bad-grouping", Row(row, "", {}), stored.refusal)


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
        part_name, window = data.name_of(number)
        members.append(Member(example, record, dataset, name + part_name, window))
    return members
