"""`seqtool collate-check`: audit the batches that another command would run, with no weights."""

from __future__ import annotations

import gc
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path

from seqtool.audit import clean
from seqtool.audit.rules import RULES, RuleSet
from seqtool.audit.tally import OVERALL, Summary, Tally, merge_tallies, statistics, summarise
from seqtool.config import Config, DataConfig, ReferenceConfig
from seqtool.data.loader import Loader, RowEncoder
from seqtool.data.readers import CheckedRows, read_rows, read_whole_rows
from seqtool.data.readers.cleaned import CleanFiles, is_cleaned
from seqtool.data.tokenize.vocabulary import load_vocabulary
from seqtool.drafts import feature_rows, features_folder
from seqtool.messages import warn
from seqtool.prepare.checks import (
    Sets,
    check_cleanable,
    check_setup,
    checked_tasks,
    clean_outputs,
    collate_check_sets,
)
from seqtool.prepare.provenance import input_provenance
from seqtool.report.console import print_opening
from seqtool.report.console.check_view import print_check, print_cleaned
from seqtool.report.console.progress import reading
from seqtool.report.pages.check_page import write_check_page
from seqtool.runs.folder import check_files, in_the_way_of_check
from seqtool.runs.lock import lock_run_dir
from seqtool.runs.outputs import is_unchanged, release_name, stored_checksums
from seqtool.runtime.files import checksums, read_json, write_json
from seqtool.runtime.world import World
from seqtool.tasks.definitions import is_named, tasks_of
from seqtool.tasks.encoder import OpenTask
from seqtool.training.objective_config import load_objective, objective_name
from seqtool.types import EncodedRecord, Purpose, Row, TokenizerInfo

AuditBlock = Callable[[str, Sequence[EncodedRecord]], None]  # given a data set's name and a block


def run(config: Config, world: World, path: Path) -> int:
    rules = RuleSet(config.check)
    if config.check.write_clean:
        check_cleanable(config)
    tasks = []
    if is_named(config.task):
        check_setup(config := _for_tasks(config), world)
        tasks = checked_tasks(tasks_of(config.task, config.data), config, world, strict=False)
    sets = {} if tasks else collate_check_sets(config, world)
    outputs = clean_outputs(config, sets, path, world) if config.check.write_clean else []
    errors = [rule for rule in RULES if outputs and rules.severity(rule) == "error"]
    with lock_run_dir(path, world):
        files = world.on_main(lambda: check_files(path))
        # A check without `write_clean` leaves the clean files, so their checksums stay too.
        written_before = world.on_main(lambda: stored_checksums(files[0]))
        world.on_main(lambda: _refuse_edited(outputs, written_before))
        with world.at_own_pace():
            vocabulary = load_vocabulary(config.model)
        names = (*sets, *(task.reader.task.name for task in tasks), OVERALL)
        tallies = {name: Tally(name, config.check.rows, errors) for name in names}
        audits = [_loader_and_audit(config, data, vocabulary, tallies) for data in sets.values()]
        audits += [_task_audit(config, task, vocabulary, tallies) for task in tasks]
        loaders = [loader for loader, _ in audits]
        opening = _opening(config, loaders)
        if world.is_main:
            print_opening(opening)
        with _fewer_collections():
            if _follows_train(config, loaders):
                from seqtool.audit.auditor import BatchAudit
                from seqtool.training.rehearsal import rehearse

                # The tokens go to disk, so that data of any size is checked in little memory.
                with tempfile.TemporaryFile(dir=path if world.is_main else None) as storage:
                    audit = BatchAudit(config, vocabulary, tallies)
                    note = rehearse(config, world, audit, loaders, storage, partial(reading, world))
                if note and world.is_main:
                    warn(note)
            else:
                world.on_each(lambda: _audit_blocks(audits, world))
        *by_set, overall = merge_tallies(world.gather(list(tallies.values())))
        summaries = [summarise(tally, rules, config.check.batches) for tally in by_set]

        def report() -> None:
            content = {
                "findings": [finding for summary in summaries for finding in summary.findings],
                "stats": statistics(overall),
                "datasets": {summary.name: summary.stats for summary in summaries},
                "provenance": input_provenance(config, vocabulary, loaders, weights=False)
                | {"checksums": written_before},
                "config": asdict(config),
            }
            write_json(files[0], content)
            subtitle = f"{opening['model']} · {opening['batches']}"
            write_check_page(files[1], summaries, vocabulary.tokenizer, subtitle)
            print_check(summaries, vocabulary.tokenizer, files)
            _warn_of_absent_rows(config.check.rows, summaries)

        def write_clean() -> None:
            written = []
            try:
                if outputs:
                    clean.check_findings(by_set, rules)
                for loader, tally, own in zip(loaders, by_set, outputs, strict=False):
                    for file in own:
                        if file.name not in written_before:
                            release_name(file)
                    with reading(world, f"cleaning {loader.name}") as progress:
                        cleaned = clean.write_clean(loader, tally, own, progress)
                    _note_checksums(files[0], own)
                    written.append(own.clean)
                    print_cleaned(cleaned)
            finally:
                _warn_of_earlier_files(path, written, sets)

        world.on_main(report)
        world.on_main(write_clean)
    return int(any(summary.count("error") for summary in summaries))


def _refuse_edited(outputs: list[CleanFiles], listed: dict[str, str | None]) -> None:
    """Users mend records in a clean file, or in the file of those left out."""
    for file in chain.from_iterable(outputs):
        if file.name in listed and file.exists() and not is_unchanged(file, listed):
            raise in_the_way_of_check(file)


def _note_checksums(record: Path, files: CleanFiles) -> None:
    content = read_json(record)
    content["provenance"]["checksums"] |= checksums(record.parent, filter(Path.exists, files))
    write_json(record, content)


def _warn_of_earlier_files(path: Path, written: list[Path], sets: Sets) -> None:
    """A clean file may be all that a user has kept of the data, so it is never just removed."""
    own = {file.resolve() for file in (*written, *(Path(data.source) for data in sets.values()))}
    for file in sorted(path.glob("clean*.jsonl")):
        if is_cleaned(file) and file.resolve() not in own:
            warn(f"{file} is from an earlier run, and is left as it was.")


def _for_tasks(config: Config) -> Config:
    """A batch's view shortens its sequences, so the first item is shown whole instead."""
    check = replace(config.check, purpose="eval", rows=config.check.rows or [0])
    task = replace(config.task, mutual_info=False)
    return replace(config, check=check, task=task, reference=ReferenceConfig())


def _task_audit(
    config: Config, task: OpenTask, vocabulary: TokenizerInfo, tallies: dict[str, Tally]
) -> tuple[Loader, AuditBlock]:
    from seqtool.audit.auditor import BatchAudit

    return task.loader(vocabulary, config), BatchAudit(config, vocabulary, tallies).audit_block


def _loader_and_audit(
    config: Config, data: DataConfig, vocabulary: TokenizerInfo, tallies: dict[str, Tally]
) -> tuple[Loader, AuditBlock]:
    """By what the data is: region captions, draft features or records."""
    from seqtool.audit.auditor import BatchAudit
    from seqtool.data.tokenize.encoder import Encoder
    from seqtool.drafts.reader import FeatureReader
    from seqtool.regions.audit import RegionAudit

    encoder: RowEncoder
    audit: AuditBlock
    rows: Callable[[], Iterable[Row]] = _checked_rows(config, data)
    if config.collator.name == "regions":
        encoder = regions = RegionAudit(config, data, vocabulary, tallies)
        audit = regions.audit_block
    elif folder := features_folder(data.path):
        encoder = FeatureReader(folder, vocabulary.size)
        rows = partial(feature_rows, folder, data.limit)
        audit = BatchAudit(config, vocabulary, tallies, encoder.sample).audit_block
    else:
        trains = config.check.purpose == "train"
        purpose: Purpose = "train" if trains else "eval"
        objective = load_objective(config.objective)
        chosen_only, reads = trains and objective.chosen_only, objective.reads if trains else ()
        settings = data, config.protocol, purpose
        encoder = Encoder(vocabulary, *settings, chosen_only=chosen_only, also_read=reads)
        rows = _checked_rows(config, data, reads)
        tally = tallies[str(data.name)]
        tally.columns, tally.also_read = data.columns, tuple(reads)
        audit = BatchAudit(config, vocabulary, tallies).audit_block
    return Loader(data, rows, encoder, config.collator, config.parallel.sp_degree), audit


def _checked_rows(config: Config, data: DataConfig, also: Sequence[str] = ()) -> CheckedRows:
    """A clean file holds every column of a Parquet file, so then every column is audited."""
    if config.check.write_clean:
        return CheckedRows(partial(read_whole_rows, data, ()), data)
    return CheckedRows(partial(read_rows, data, also), data)


def _audit_blocks(audits: list[tuple[Loader, AuditBlock]], world: World) -> None:
    for loader, audit in audits:
        with reading(world, loader.name) as progress:
            for records in loader.own_blocks(world, progress):
                audit(loader.name, records)


def _follows_train(config: Config, loaders: list[Loader]) -> bool:
    """train runs neither region captions, draft features nor a user's own collate function."""
    records = all(loader.encoder.protocol() is not None for loader in loaders)
    return records and config.check.purpose == "train" and config.collator._target_ is None


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """Else the collector keeps walking the libraries' objects, and each block's many times over."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def _opening(config: Config, loaders: list[Loader]) -> dict[str, str]:
    lines = {"model": f"{config.model.path}", "precision": "none, as no weights are loaded"}
    if protocol := loaders[0].encoder.protocol():
        lines["window"] = f"{protocol['window']:,} (protocol {config.protocol.name})"
    collator = config.collator._target_ or config.collator.name
    batches = f"collator={collator} check.purpose={config.check.purpose}"
    if _follows_train(config, loaders):
        batches += f" objective={objective_name(config.objective)}"
        batches += f" train.batch_size={config.train.batch_size}"
    return lines | {"data": ", ".join(loader.name for loader in loaders), "batches": batches}


def _warn_of_absent_rows(rows: list[int], summaries: list[Summary]) -> None:
    shown = {view.order[0] for summary in summaries for view in summary.shown if view.whole}
    for row in sorted(set(rows) - shown):
        warn(f"check.rows: there is no row {row} to show.")
