"""`seqtool eval-tasks`: benchmark accuracies with their intervals, a report, and the trackers."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from seqtool.config import Config, ReferenceConfig
from seqtool.config.fields import Command
from seqtool.metrics.accuracy import TaskTotals, task_results
from seqtool.metrics.evaluation import speed
from seqtool.prepare import scoring
from seqtool.prepare.attempt import identify_early
from seqtool.prepare.inputs import resolve_task_inputs
from seqtool.prepare.job import Job
from seqtool.prepare.scoring import ScoringRun
from seqtool.prepare.scoring_folder import ScoringFolder
from seqtool.report.console.render import print_report
from seqtool.report.eval_tasks import eval_tasks_report
from seqtool.report.pages.render import write_page
from seqtool.runs.record import RunRecord
from seqtool.runtime.files import atomic_write
from seqtool.tasks.evaluate import evaluate_tasks
from seqtool.types import Timing


def run(config: Config, job: Job) -> int:
    world = job.world
    config = replace(config, reference=ReferenceConfig())  # A sweep may share one with eval-ppl.
    inputs = resolve_task_inputs(config, job)
    folder = ScoringFolder(job.folder, Command.EVAL_TASKS, config)

    with scoring.lock_folder(folder, inputs, world) as stored:
        attempt = identify_early(inputs, folder, stored, world)
        scoring_run = scoring.prepare_scoring(attempt, folder, job)
        record = scoring.reuse_finished_run(scoring_run)
        if record is None:
            record = _evaluate(scoring_run)

    if world.is_main:
        opening = scoring_run.opening()
        limits = _limits(scoring_run)
        print_report(eval_tasks_report(record.content, opening, folder.page, limits=limits))
        scoring.track(scoring_run, record)
    return 0


def _evaluate(run: ScoringRun) -> RunRecord:
    """Load the model, score the tasks, and store the result."""
    from seqtool.scoring.runner import Runner

    engine, _ = scoring.load_models(run)
    with scoring.open_pipeline(run, Runner(engine)) as pipeline:
        with run.world.held_by_main(partial(atomic_write, run.folder.lines), None) as lines:
            totals = evaluate_tasks(pipeline, run.loaders, lines, run.config.output.keep)
        description = scoring.describe_run(run, engine)
        return run.world.on_main(partial(_save, run, totals, pipeline.timings, description))


def _save(
    run: ScoringRun,
    totals: dict[str, TaskTotals],
    timings: dict[str, Timing],
    description: dict[str, Any],
) -> RunRecord:
    """On rank 0: write the page, and then results.json, which marks the run as finished."""
    folder = run.folder
    provenance = description["provenance"]
    results = task_results(totals)
    limits = _limits(run)
    for name, result in results["tasks"].items():
        for key in ("shots", "shot_order", "chat"):
            result[key] = provenance["data"][name]["settings"][f"task.{key}"]
        result["limit"] = limits[name]
        result |= speed(timings[name])

    heading = run.opening() | {"seqtool": provenance["versions"]["seqtool"]}
    mistakes = {name: task.mistakes() for name, task in totals.items()}
    report = eval_tasks_report(results, heading, folder.page, mistakes, limits)
    write_page(folder.page, report)
    return RunRecord.write(folder.record, results | description)


def _limits(run: ScoringRun) -> dict[str, int | None]:
    return {loader.name: loader.data.limit for loader in run.loaders}
