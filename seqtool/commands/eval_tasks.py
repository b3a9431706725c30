"""`seqtool eval-tasks`: benchmark accuracies with their intervals, a report, and the trackers."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from seqtool.config import Config, ReferenceConfig
from seqtool.config.fields import Command
from seqtool.data.loader import Loader
from seqtool.metrics.accuracy import TaskTotals, task_results
from seqtool.metrics.evaluation import speed
from seqtool.prepare import scoring
from seqtool.prepare.attempt import Attempt, identify_early, identify_fully
from seqtool.prepare.inputs import resolve_task_inputs, warn_of_absent_columns
from seqtool.prepare.job import Job
from seqtool.prepare.pipelines import resumable_pipeline
from seqtool.prepare.scoring_folder import ScoringFolder
from seqtool.prepare.setup import Setup, set_up
from seqtool.report.console import print_opening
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
        setup = set_up(inputs, job, "eval")
        loaders = [setup.task_loader(data_set) for data_set in inputs.data_sets]
        opening = setup.opening(tasks=loaders)
        if world.is_main:
            print_opening(opening)
        attempt = identify_fully(attempt, setup, loaders)
        warn_of_absent_columns(attempt.inputs, world)

        attempt = scoring.supersede_if_outdated(attempt, setup, loaders)
        record = scoring.reuse_finished_run(attempt, folder, world)
        if record is None:
            record = _evaluate(attempt, folder, setup, loaders)

    if world.is_main:
        limits = _limits(loaders)
        print_report(eval_tasks_report(record.content, opening, folder.page, limits=limits))
        scoring.track(record, attempt, setup)
    return 0


def _evaluate(
    attempt: Attempt, folder: ScoringFolder, setup: Setup, loaders: list[Loader]
) -> RunRecord:
    """Load the model, score the tasks, and store the result."""
    from seqtool.scoring.runner import Runner

    world = setup.world
    engine, _ = scoring.load_models(setup)
    scoring.take_over_folder(attempt, folder, world)
    with resumable_pipeline(Runner(engine), attempt, setup) as pipeline:
        with world.held_by_main(partial(atomic_write, folder.lines), None) as lines:
            totals = evaluate_tasks(pipeline, loaders, lines, setup.config.output.keep)
        description = scoring.describe_run(attempt, folder, setup, engine)
        return world.on_main(
            partial(_save, totals, pipeline.timings, description, folder, setup, loaders)
        )


def _save(
    totals: dict[str, TaskTotals],
    timings: dict[str, Timing],
    description: dict[str, Any],
    folder: ScoringFolder,
    setup: Setup,
    loaders: list[Loader],
) -> RunRecord:
    """On rank 0: write the page, and then results.json, which marks the run as finished."""
    provenance = description["provenance"]
    results = task_results(totals)
    for name, result in results["tasks"].items():
        for key in ("shots", "shot_order", "chat"):
            result[key] = provenance["data"][name]["settings"][f"task.{key}"]
        result |= speed(timings[name])

    heading = setup.opening(tasks=loaders) | {"seqtool": provenance["versions"]["seqtool"]}
    mistakes = {name: task.mistakes() for name, task in totals.items()}
    report = eval_tasks_report(results, heading, folder.page, mistakes, _limits(loaders))
    write_page(folder.page, report)
    return RunRecord.write(folder.record, results | description)


def _limits(loaders: list[Loader]) -> dict[str, int | None]:
    return {loader.name: loader.data.limit for loader in loaders}
