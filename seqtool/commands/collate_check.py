"""`seqtool collate-check`: audit the batches that the other commands would run, with no weights."""

from __future__ import annotations

import gc
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqtool.audit.rules import RuleSet
from seqtool.audit.summary import Summary, statistics, summarise
from seqtool.audit.tally import Tally
from seqtool.commands import provenance
from seqtool.commands.checks import Sets
from seqtool.config import Config
from seqtool.data.readers import check_source, data_sets, fingerprint, pin_source, source_commit
from seqtool.data.tokenize.vocabulary import load_vocabulary, tokenizer_fingerprint
from seqtool.drafts import features_folder
from seqtool.errors import ConfigError, SeqtoolError, counted
from seqtool.report.console import print_opening, say
from seqtool.report.console.check_view import print_check
from seqtool.report.console.progress import ProgressLine
from seqtool.report.pages.check_page import write_check_page
from seqtool.runtime.files import write_json
from seqtool.runtime.hub import check_model, weights_fingerprint
from seqtool.runtime.lock import lock_run_dir
from seqtool.runtime.world import World
from seqtool.types import TokenizerInfo

if TYPE_CHECKING:
    from seqtool.commands.audits import Pass


def run(config: Config, world: World, folder: Path) -> int:
    rules = RuleSet(config.check)
    sets = _checked_sets(config, world)
    with lock_run_dir(folder, world):
        from seqtool.commands.audits import pass_over

        with world.at_own_pace():
            vocabulary = load_vocabulary(config.model)
        passes = {name: pass_over(data, config, vocabulary) for name, data in sets.items()}
        opening = _opening(config, sets, next(iter(passes.values())))
        if world.is_main:
            print_opening(opening)
        summaries, total = [], Tally()
        for name, work in passes.items():
            tally = _shared_pass(name, work, world)
            total.add_counts(tally)
            summaries.append(summarise(name, tally, rules, config.check.batches))

        def report() -> None:
            content = {
                "findings": [finding for summary in summaries for finding in summary.findings],
                "stats": statistics(total),
                "datasets": {summary.name: summary.stats for summary in summaries},
                "provenance": _provenance(config, vocabulary, sets, passes),
                "config": asdict(config),
            }
            files = [folder / "check.json", _page_path(folder)]
            write_json(files[0], content)
            subtitle = f"{opening['model']} · {opening['batches']}"
            write_check_page(files[1], summaries, vocabulary.tokenizer, subtitle)
            print_check(summaries, vocabulary.tokenizer, files)
            _warn_of_absent_rows(config.check.rows, summaries)

        world.on_main(report)
    return int(any(summary.count("error") for summary in summaries))


def _checked_sets(config: Config, world: World) -> Sets:
    """The data sets, once all is checked that can be without importing torch."""
    sets = data_sets(config.data)
    if config.collator.name == "regions" and config.collator._target_ is not None:
        raise ConfigError("collator._target_ cannot be audited on region captions.")
    for data in sets.values():
        if features_folder(data.path) is None:
            check_source(data)
        elif config.collator.name not in ("auto", "padded"):
            raise ConfigError(f"{data.path} holds draft features, which need collator=padded.")
    check_model(config.model)
    for data in sets.values():
        pin_source(data, world)
    return sets


def _opening(config: Config, sets: Sets, first: Pass) -> dict[str, str]:
    collator = config.collator._target_ or config.collator.name
    lines = {"model": f"{config.model.path}", "precision": "none, as no weights are loaded"}
    if first.protocol is not None:
        lines["window"] = f"{first.protocol['window']:,} (protocol {config.protocol.name})"
    return lines | {
        "data": ", ".join(str(data.name or data.path) for data in sets.values()),
        "batches": f"collator={collator} check.purpose={config.check.purpose}",
    }


def _shared_pass(name: str, work: Pass, world: World) -> Tally:
    """The whole data set's tally, on every rank. Ranks take the blocks in turn."""
    tally, failure, rows = Tally(), None, 0
    with world.at_own_pace(), ExitStack() as stack:
        # Else the collector keeps walking the libraries' objects, and each block's many times over.
        gc.freeze()
        stack.callback(gc.unfreeze)
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(50_000)
        progress = stack.enter_context(ProgressLine(name)) if world.is_main else None
        try:
            for number, block in enumerate(work.blocks):
                if number % world.size == world.rank:
                    work.audit(block, tally)
                rows += len(block)
                if progress is not None:
                    progress.show(None, [counted(rows, "record")], None)
        except SeqtoolError as error:
            failure = (rows, error)  # held back, or the other ranks would wait for this one
    tallies, failures = zip(*world.gather((tally, failure)), strict=True)
    if any(failures):
        raise min(filter(None, failures), key=lambda failure: failure[0])[1]
    merged: Tally = tallies[0]
    for other in tallies[1:]:
        merged.add(other)
    return merged


def _provenance(
    config: Config, vocabulary: TokenizerInfo, sets: Sets, passes: dict[str, Pass]
) -> dict[str, Any]:
    # A folder's revision is a hash of its weights, which this command does not read.
    local = any(Path(path).is_dir() for path in (config.model.path, config.model.adapter) if path)
    return {
        "model": {
            "path": config.model.path,
            "revision": None if local else weights_fingerprint(config.model),
            "tokenizer_fingerprint": tokenizer_fingerprint(vocabulary),
        },
        "data": {
            name: {
                "path": data.path,
                "revision": source_commit(data),
                "fingerprint": None if features_folder(data.path) else fingerprint(data),
                "protocol": passes[name].protocol,
                "settings": provenance.data_settings(data, passes[name].settings),
            }
            for name, data in sets.items()
        },
        "versions": provenance.library_versions(),
    }


def _page_path(folder: Path) -> Path:
    """Where eval-ppl or train has a report.html of its own, leave it be."""
    taken = any((folder / name).exists() for name in ("results.json", "metrics.jsonl"))
    return folder / ("check.html" if taken else "report.html")


def _warn_of_absent_rows(rows: list[int], summaries: list[Summary]) -> None:
    shown = {view.order[0] for summary in summaries for view in summary.shown if view.whole}
    for row in sorted(set(rows) - shown):
        say(f"check.rows: there is no row {row} to show.", "yellow")
