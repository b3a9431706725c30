"""`seqtool collate-check`: audit the batches that another command would run, with no weights."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

from seqtool.audit.clean import check_findings
from seqtool.audit.rules import RuleSet
from seqtool.audit.tally import Summary, Tally, merge_tallies, summarise
from seqtool.config import Config
from seqtool.data.loader import RowEncoder
from seqtool.data.tokenize.vocabulary import load_vocabulary
from seqtool.messages import warn
from seqtool.models.resolve import identify_models
from seqtool.prepare.collate_check import (
    Check,
    CheckFolder,
    CheckInputs,
    RehearsalResult,
    rare_garbage_collection,
    resolve_check_inputs,
)
from seqtool.prepare.job import Job
from seqtool.prepare.provenance import describe_checked_inputs
from seqtool.report.collate_check import check_report, cleaned_views
from seqtool.report.console import print_opening
from seqtool.report.console.render import print_report, print_views
from seqtool.report.pages.render import write_page
from seqtool.runs.lock import lock_run_dir
from seqtool.training.objective_config import load_objective, objective_name
from seqtool.training.objectives import Objective
from seqtool.types import TokenizerInfo


def run(config: Config, job: Job) -> int:
    world = job.world
    rules = RuleSet(config.check, strict=True)
    inputs = resolve_check_inputs(config, job)
    config = inputs.config
    if not inputs.models.model.is_local:  # A commit is known already, but a hash would take long.
        inputs = replace(inputs, models=identify_models(inputs.models, config.seed, world))

    with lock_run_dir(job.folder, world):
        folder = world.on_main(partial(CheckFolder.checked, job.folder, inputs))
        with world.at_own_pace():
            vocabulary = load_vocabulary(inputs.models.model)
        objective = load_objective(config.objective)
        also_read = objective.reads if config.check.purpose == "train" else ()
        check = Check(inputs, vocabulary, _encoders(inputs, vocabulary, objective), also_read)
        if world.is_main:
            print_opening(_opening(check))

        with rare_garbage_collection():
            if check.follows_train:
                from seqtool.training.rehearsal import rehearse

                rehearsed = rehearse(check, objective, job)
            else:
                rehearsed = RehearsalResult()
                world.on_each(partial(check.audit_blocks, world))
        *tallies, overall = merge_tallies(world.gather(list(check.tallies.values())))
        summaries = [summarise(tally, rules, config.check.batches) for tally in tallies]

        world.on_main(partial(_save_and_show, inputs, check, rehearsed, summaries, overall, folder))
        world.on_main(partial(_write_clean_files, inputs, check, tallies, folder))
    has_errors = any(summary.count("error") for summary in summaries)
    return 1 if has_errors else 0


def _encoders(
    inputs: CheckInputs, vocabulary: TokenizerInfo, objective: Objective
) -> dict[str, RowEncoder]:
    """Make each set of records the encoder that the audited command would give it."""
    from seqtool.data.tokenize.encoder import Encoder
    from seqtool.training.loaders import objective_encoder

    config = inputs.config
    encoders: dict[str, RowEncoder] = {}
    for data in inputs.record_sets:
        if config.check.purpose == "train":
            ungrouped = replace(data, group_by=None)  # train groups only its validation sets.
            encoder = objective_encoder(ungrouped, "train", config, vocabulary, objective)
        else:
            encoder = Encoder(vocabulary, data, config.protocol, "eval")
        encoders[str(data.name)] = encoder
    return encoders


def _opening(check: Check) -> dict[str, str]:
    """Say what is checked, for the terminal's first lines and the page's heading."""
    config = check.config
    lines = {"model": f"{config.model.path}", "precision": "none, as no weights are loaded"}
    protocol = check.loaders[0].encoder.protocol()
    if protocol:
        lines["window"] = f"{protocol['window']:,} (protocol {config.protocol.name})"
    lines["data"] = ", ".join(loader.name for loader in check.loaders)
    collator = config.collator._target_ or config.collator.name
    lines["batches"] = f"collator={collator} check.purpose={config.check.purpose}"
    if check.follows_train:
        lines["batches"] += f" objective={objective_name(config.objective)}"
        lines["batches"] += f" train.batch_size={config.train.batch_size}"
    if config.collator._target_ is not None:
        lines["masks"] = "seqtool's own, not your trainer's"
    return lines


def _save_and_show(
    inputs: CheckInputs,
    check: Check,
    rehearsed: RehearsalResult,
    summaries: list[Summary],
    overall: Tally,
    folder: CheckFolder,
) -> None:
    model = inputs.models.model
    provenance = describe_checked_inputs(model, check.vocabulary, check.loaders, rehearsed.scans)
    folder.write_record(summaries, overall, rehearsed.sets, provenance, inputs.config)
    files = [folder.record, folder.page]
    report = check_report(
        summaries, check.vocabulary.tokenizer, _opening(check), files, rehearsed.sets
    )
    write_page(folder.page, report)
    print_report(report)

    absent_rows = set(inputs.config.check.rows)
    for summary in summaries:
        absent_rows -= {view.order[0] for view in summary.shown if view.whole}
    for row in sorted(absent_rows):
        warn(f"check.rows: there is no row {row} to show.")


def _write_clean_files(
    inputs: CheckInputs, check: Check, tallies: list[Tally], folder: CheckFolder
) -> None:
    """Write any clean files that were asked for, and name those that earlier checks have left."""
    written: list[Path] = []
    try:
        if inputs.clean_files:
            check_findings(tallies, RuleSet(inputs.config.check))
            for loader, tally, files in zip(
                check.loaders, tallies, inputs.clean_files, strict=True
            ):
                print_views(cleaned_views(folder.write_clean(loader, tally, files)))
                written.append(files.clean)
    finally:
        folder.warn_of_earlier_files(written, inputs)
