"""The "result" of train.json: how much was trained, and the figures before and after."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from seqtool.figures import TrainingFigures
from seqtool.metrics.steps import StepLog
from seqtool.metrics.validation import Validation
from seqtool.training.run import TrainingRun

_TOTALS = ("examples", "tokens", "seconds")
_TASK_KEYS = ("acc", "acc_norm", "gold_bits_per_byte")


def training_result(run: TrainingRun, best: dict[str, Any] | None) -> dict[str, Any]:
    """On rank 0: return the result of a run that has logged its last step.

    `best` describes the step that `train.keep_best` has chosen.
    """
    folder = run.folder
    result = summarise_steps(run.validator.steps(folder.logged_steps()), run.figures)
    result["skipped"] = sum(len(data_set["skipped_rows"]) for data_set in run.datasets.values())
    result |= run.data.counts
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
    pair_sets = [name for name in sets if name in figures.pair_sets]
    if pair_sets:
        result["valid_pairs"] = pair_sets
    return result


def _set_summaries(validation: Validation, figures: TrainingFigures) -> dict[str, dict[str, Any]]:
    """Return each data set's main figures. Its "loss" is always the language model's."""
    keys = ["objective_loss", *figures.objective, "loss", "bits_per_byte"]
    return {name: result.summary(keys) for name, result in validation.sets.items()}


def _task_summaries(validation: Validation) -> dict[str, dict[str, Any]]:
    return {name: result.summary(_TASK_KEYS) for name, result in validation.tasks.items()}


def _one_figure(summaries: dict[str, dict[str, Any]], key: str) -> dict[str, float]:
    return {name: summary[key] for name, summary in summaries.items() if key in summary}
