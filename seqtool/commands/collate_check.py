"""seqtool collate-check: audit the batches that the other commands would run, with no weights."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from seqtool.audit.rules import Rules
from seqtool.audit.summary import Summary, statistics, summarise
from seqtool.audit.tally import Tally
from seqtool.config import Config
from seqtool.config.collate import CollatorConfig
from seqtool.config.data import DataConfig
from seqtool.data.features import features_folder
from seqtool.data.sources import check_source, data_sets
from seqtool.data.vocabulary import load_vocabulary
from seqtool.errors import ConfigError, SeqtoolError
from seqtool.report.check_console import print_check
from seqtool.report.check_page import write_check_page
from seqtool.report.terminal import progress_console
from seqtool.runtime.files import write_json
from seqtool.runtime.world import World

if TYPE_CHECKING:
    from seqtool.audit.passes import Pass


def run(config: Config, world: World, folder: Path) -> int:
    rules = Rules(config.check)
    sets = data_sets(config.data)
    for data in sets.values():
        _check_source(data, config.collator)

    from seqtool.audit.passes import pass_over

    vocabulary = load_vocabulary(config.model)
    passes = {name: pass_over(data, config, vocabulary) for name, data in sets.items()}
    summaries, total = [], Tally()
    for name, work in passes.items():
        tally = _shared_pass(work, world)
        total.add_counts(tally)
        summaries.append(summarise(name, tally, rules, config.check.batches))

    if world.is_main:
        content = {
            "findings": [finding for summary in summaries for finding in summary.findings],
            "stats": statistics(total),
            "datasets": {summary.name: summary.stats for summary in summaries},
            "config": asdict(config),
        }
        write_json(folder / "check.json", content)
        subtitle = f"{config.model.path}, collator={config.collator.name}"
        write_check_page(folder / "report.html", summaries, vocabulary.tokenizer, subtitle)
        print_check(summaries, vocabulary.tokenizer, folder)
        _warn_of_absent_rows(config.check.rows, summaries)
    world.barrier()  # torchrun ends every rank as soon as one leaves with an error code
    return int(any(summary.count("error") for summary in summaries))


def _check_source(data: DataConfig, collator: CollatorConfig) -> None:
    if collator.name == "regions" and collator._target_ is not None:
        raise ConfigError("collator._target_ cannot be audited on region captions.")
    if features_folder(data.path) is None:
        check_source(data)
    elif collator.name not in ("auto", "padded"):
        raise ConfigError(f"{data.path} holds draft features, which need collator=padded.")


def _shared_pass(work: Pass, world: World) -> Tally:
    """The whole data set's tally, on every rank. Ranks take the blocks in turn."""
    tally, failure, number = Tally(), None, -1
    try:
        for number, block in enumerate(work.blocks):
            if number % world.size == world.rank:
                work.audit(block, tally)
    except SeqtoolError as error:
        failure = (number, error)  # held back, or the other ranks would wait for this one
    tallies, failures = zip(*world.gather((tally, failure)), strict=True)
    if any(failures):
        raise min(filter(None, failures), key=lambda failure: failure[0])[1]
    merged: Tally = tallies[0]
    for other in tallies[1:]:
        merged.add(other)
    return merged


def _warn_of_absent_rows(rows: list[int], summaries: list[Summary]) -> None:
    shown = {view.order[0] for summary in summaries for view in summary.shown if view.whole}
    for row in sorted(set(rows) - shown):
        progress_console().print(f"Warning: check.rows: there is no row {row} to show.")
