"""`seqtool eval-ppl`: loss and perplexity with their intervals, a report, and the trackers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from seqtool.config import Config
from seqtool.config.fields import Command
from seqtool.data.tokenize.vocabulary import with_original_tokenizer
from seqtool.messages import printable
from seqtool.metrics.evaluation import Evaluation, speed
from seqtool.models.source import named_adapter
from seqtool.prepare.checks import check_columns, checked_sets
from seqtool.prepare.run import Run
from seqtool.report.console import results_console
from seqtool.report.console.eval_table import print_results
from seqtool.report.pages.eval_page import write_report
from seqtool.report.trackers import trained_tokens
from seqtool.runs.folder import RunFolder
from seqtool.runtime.files import atomic_write
from seqtool.runtime.world import World
from seqtool.types import Timing


def run(config: Config, world: World, path: Path) -> int:
    sets = checked_sets(config, world)
    check_columns(config, sets, world)
    config = with_original_tokenizer(config)
    lines = path / "documents.jsonl"
    # Where train has a report.html of its own, leave it be.
    page = path / ("eval.html" if (path / "metrics.jsonl").exists() else "report.html")
    folder = RunFolder(path, Command.EVAL_PPL, config.output.overwrite, [lines], page)
    bootstraps = config.interval.sequences or config.interval.tokens
    with Run.open(config, world, folder, sets) as run:
        results = run.stored_result(files={"seed": config.seed if bootstraps else None})
        if results is None:
            from seqtool.scoring.evaluate import evaluate

            with run.scoring(run.load_runner()) as pipeline:
                with world.held_by_main(lambda: atomic_write(lines), None) as file:
                    totals = evaluate(
                        pipeline,
                        run.loaders,
                        config.interval,
                        config.seed,
                        file,
                        config.output.keep,
                    )
                results = run.write_record(
                    pipeline.runner.engine, lambda: _report(run, totals, pipeline.timings, page)
                )
    if world.is_main:
        console = results_console()
        print_results(console, results)
        console.print(f"The report is {printable(str(page))}", soft_wrap=True)
        run.track(results)
    return 0


def _report(run: Run, totals: Evaluation, timings: dict[str, Timing], page: Path) -> dict[str, Any]:
    """On rank 0: write the page, and return the figures of results.json."""
    config, results = run.config, totals.result()
    for name, result in results["datasets"].items():
        data = run.provenance["data"][name]
        result |= speed(timings[name]) | {
            "model": config.model.path,
            "checkpoint_path": named_adapter(config.model) or config.model.path,
            "val_data": data["path"],
            "train_tokens": trained_tokens(config.logger, run.place),
            "protocol_fingerprint": data["protocol"]["fingerprint"],
        }
    setup = _setup(config, run.provenance)
    write_report(page, results, totals.extremes, run.vocabulary.tokenizer, setup)
    return results


def _setup(config: Config, provenance: dict[str, Any]) -> dict[str, str]:
    """What the report says under its title."""
    protocol = next(iter(provenance["data"].values()))["protocol"]
    temperature = config.score.temperature
    setup = {
        "model": config.model.path,
        "data": ", ".join(provenance["data"]),
        "adapter": named_adapter(config.model),
        "tokenizer": config.model.tokenizer,
        "reference": config.reference.path,
        "reference's adapter": named_adapter(config.reference),
        "reference's precision": (provenance["reference"] or {}).get("precision"),
        "precision": provenance["precision"],
        "temperature": temperature if temperature != 1 else None,
        "protocol": f"{protocol['name']} ({protocol['fingerprint']})",
        "window": protocol["window"],
        "stride": protocol["stride"],
        "seqtool": provenance["versions"]["seqtool"],
    }
    return {key: str(value) for key, value in setup.items() if value is not None}
