"""`seqtool eval-tasks`: benchmark accuracies with their intervals, a report, and the trackers."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from seqtool.config import Config, ReferenceConfig
from seqtool.config.fields import Command
from seqtool.messages import printable
from seqtool.metrics.accuracy import TaskTotals, task_results
from seqtool.metrics.evaluation import speed
from seqtool.prepare.checks import check_setup, checked_tasks, warn_of_absent_columns
from seqtool.prepare.run import Run
from seqtool.report.console import results_console
from seqtool.report.console.task_table import print_tasks
from seqtool.report.pages.task_page import write_report
from seqtool.runs.folder import RunFolder
from seqtool.runtime.files import atomic_write
from seqtool.runtime.world import World
from seqtool.tasks.definitions import tasks_of
from seqtool.tasks.evaluate import evaluate_tasks
from seqtool.types import Timing


def run(config: Config, world: World, path: Path) -> int:
    config = replace(config, reference=ReferenceConfig())  # a sweep may share one with eval-ppl
    definitions = tasks_of(config.task, config.data)
    check_setup(config, world)
    tasks = checked_tasks(definitions, config, world)
    with world.at_own_pace():
        rows = (row for task in tasks for row in task.reader.rows(task.reader.task.data))
        warn_of_absent_columns(config.output.keep, rows, world)
    lines = path / "items.jsonl"
    # In a training run's folder, report.html is train's own page.
    page = path / ("tasks.html" if (path / "metrics.jsonl").exists() else "report.html")
    folder = RunFolder(path, Command.EVAL_TASKS, config.output.overwrite, [lines], page)
    with Run.open(config, world, folder, {}, tasks=tasks) as run:
        results = run.stored_result()
        if results is None:
            from seqtool.scoring.runner import Runner

            run.begin(engine := run.placement.load_engine())
            with run.scoring(Runner(engine)) as pipeline:
                with world.held_by_main(lambda: atomic_write(lines), None) as file:
                    totals = evaluate_tasks(pipeline, run.loaders, file, config.output.keep)
                results = run.write_record(
                    engine, lambda: _report(run, totals, pipeline.timings, page)
                )
    if world.is_main:
        console = results_console()
        print_tasks(console, results)
        console.print(f"The report is {printable(str(page))}", soft_wrap=True)
        run.track(results)
    return 0


def _report(
    run: Run, totals: dict[str, TaskTotals], timings: dict[str, Timing], page: Path
) -> dict[str, Any]:
    """On rank 0: write the page, and return the figures of results.json."""
    results = task_results(totals)
    for name, result in results["tasks"].items():
        settings = run.provenance["data"][name]["settings"]
        result |= {key: settings[f"task.{key}"] for key in ("shots", "shot_order", "chat")}
        result |= speed(timings[name])
    setup = run.opening() | {"seqtool": run.provenance["versions"]["seqtool"]}
    write_report(page, results, {name: own.mistakes() for name, own in totals.items()}, setup)
    return results
