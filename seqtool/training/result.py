"""The "result" of train.json: how much was trained, and the figures before and after."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from seqtool.figures import Figure, TrainingFigures, figure_of
from seqtool.metrics.change import verdict_on
from seqtool.metrics.steps import StepLog
from seqtool.metrics.validation import HeldOutResult, Validation
from seqtool.training.run import TrainingRun

_TOTALS = ("examples", "tokens", "seconds")
_TASK_KEYS = ("acc", "acc_norm", "gold_bits_per_byte")


def training_result(
    run: TrainingRun, best: dict[str, Any] | None, samples: list[dict[str, Any]]
) -> dict[str, Any]:
    """On rank 0: return the result of a run that has logged its last step.

    `best` describes the step that `train.keep_best` has chosen, and `samples` are the replies of
    `train.samples`.
    """
    folder = run.folder
    result = summarise_steps(run.validator.steps(folder.logged_steps()), run.figures)
    result["skipped"] = sum(len(data_set["skipped_rows"]) for data_set in run.datasets.values())
    result |= run.data.counts
    result["sets"] = run.schedule.describe_sets()
    if samples:
        result["samples"] = samples
    if best is not None:
        # If there was no room for the last step's checkpoint, only the model has its weights.
        checkpoint = folder.best_checkpoint(best) or folder.model
        result["best"] = best | {"checkpoint": str(checkpoint)}
    return result


def summarise_steps(steps: Iterable[StepLog], figures: TrainingFigures) -> dict[str, Any]:
    """Return the figures of a run. Its `steps` may begin with step 0, and include step 1."""
    before: Validation | None = None
    first_loss = None
    totals = dict.fromkeys(_TOTALS, 0)
    last = StepLog(0)
    for log in steps:
        if log.step == 0:
            before = log.validation
            continue
        if first_loss is None:
            first_loss = log.batch["loss"]
        for key in _TOTALS:
            totals[key] += log.batch[key]
        last = log

    result = {"steps": last.step, "epochs": last.batch["epoch"], "first_loss": first_loss}
    for key in figures.of_batch():
        if key in last.batch:
            result[key] = last.batch[key]
    sets = _set_summaries(last.validation, figures)
    result["valid_loss"] = _one_figure(sets, "loss")
    result["valid"] = sets
    result |= totals
    tasks = _task_summaries(last.validation)
    if tasks:
        result["valid_acc"] = _one_figure(tasks, "acc")
        result["valid_tasks"] = tasks
    if before is not None:
        result["before"] = {
            "valid": _set_summaries(before, figures),
            "valid_tasks": _task_summaries(before),
        }
    if any(held_out.change for held_out in last.validation.results.values()):
        result["change"] = _changes(last.validation, figures)
    pair_sets = [name for name in sets if name in figures.pair_sets]
    if pair_sets:
        result["valid_pairs"] = pair_sets
    return result


def _set_summaries(validation: Validation, figures: TrainingFigures) -> dict[str, dict[str, Any]]:
    """Return each data set's main figures. Its "loss" is always the language model's."""
    return {name: result.summary(_set_keys(figures)) for name, result in validation.sets.items()}


def _set_keys(figures: TrainingFigures) -> list[str]:
    return ["objective_loss", *figures.objective, "loss", "bits_per_byte"]


def _changes(validation: Validation, figures: TrainingFigures) -> dict[str, Any]:
    """Return the change from step 0 in the main figures of each data set and task."""
    changes: dict[str, Any] = {"valid": {}, "valid_tasks": {}}
    for name, result in validation.sets.items():
        of_set = {key: figures.held_out(name, key) for key in _set_keys(figures)}
        changes["valid"][name] = _judged_changes(result, of_set)
    for name, result in validation.tasks.items():
        of_task = {key: figure_of(key) for key in _TASK_KEYS}
        changes["valid_tasks"][name] = _judged_changes(result, of_task)
    return changes


def _judged_changes(result: HeldOutResult, figures: Mapping[str, Figure]) -> dict[str, Any]:
    """Return each figure's change, with `<key>_ci`, and `<key>_verdict` if it has a direction."""
    change = HeldOutResult(result.change)
    summary: dict[str, Any] = {}
    for key, figure in figures.items():
        summary |= change.summary([key])
        if key in summary and figure.better != "neither":
            gained = change.value(f"{key}_gained")
            lost = change.value(f"{key}_lost")
            summary[f"{key}_verdict"] = verdict_on(figure, summary[f"{key}_ci"], gained, lost)
    return summary


def _task_summaries(validation: Validation) -> dict[str, dict[str, Any]]:
    return {name: result.summary(_TASK_KEYS) for name, result in validation.tasks.items()}


def _one_figure(summaries: dict[str, dict[str, Any]], key: str) -> dict[str, float]:
    return {name: summary[key] for name, summary in summaries.items() if key in summary}
