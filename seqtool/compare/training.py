"""Training runs side by side. They keep no score for each document, so nothing here is paired.

Wherever two runs' figures do not measure the same thing, `unlike` names what they differ in.
Across tokenizers, held-out data is recognised only by its path and its counts of documents and
bytes, and a benchmark by its number of items and its chance level.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from seqtool.compare.runs import model_name
from seqtool.errors import DataError
from seqtool.figures import FIGURES, Figure, TrainingFigures, by_importance, is_all_ties
from seqtool.metrics.steps import StepLog, ValidationHistory
from seqtool.metrics.validation import PREFIX, HeldOutResult
from seqtool.runs.record import RunRecord
from seqtool.runs.tokenizer_identity import same_tokenizer

Kind = Literal["data set", "task"]
# A basis has all that a figure depends on except the weights, by the words that a user knows.
Basis = dict[str, Any]

_LANGUAGE_MODEL_KEYS = ("loss", "bits_per_byte")
_TASK_KEYS = ("acc", "gold_bits_per_byte")
# These scale a pair's margin and its loss, but do not decide which side wins.
_SCALES = ("objective.beta", "objective.gamma", "objective.sft_weight", "objective.loss")


@dataclass(frozen=True, eq=False)
class TrainRun:
    """A finished training run."""

    record: RunRecord
    title: str
    steps: int
    tokens: int
    kept: dict[str, Any] | None  # the step that `train.keep_best` chose
    settings: dict[str, Any]  # as they were resolved
    contents: dict[str, Any]  # a hash of what the paths "model", "reference" and "data" held
    figures: TrainingFigures
    summary_keys: list[str]  # the figures that its result gives for a validation set
    valid_sources: dict[str, Any]  # each validation set's path or name
    valid_tokens: dict[str, str]  # a hash of each set's or task's tokens, where one is stored
    batch_losses: list[tuple[int, float]]  # each step, and the loss of its batch
    validated: list[StepLog]

    @classmethod
    def from_record(cls, record: RunRecord) -> TrainRun:
        try:
            history = ValidationHistory.from_record(record.content)
            batch_losses = []
            validated = []
            for log in history.steps(record.steps()):
                if log.step:
                    batch_losses.append((log.step, log.batch["loss"]))
                if log.validation or not log.step:
                    validated.append(log)

            result = record.content["result"]
            summary_keys = []
            for summary in result.get("valid", {}).values():
                summary_keys += [key for key in summary if not key.endswith("_ci")]
            valid_tokens = {}
            for name, entry in record.content.get("datasets", {}).items():
                if "fingerprint" in entry:
                    valid_tokens[name.removeprefix(PREFIX)] = entry["fingerprint"]
            settings = _resolved_settings(record)
            objective = record.settings["objective"]
            return cls(
                record,
                title=f"{objective} of {settings['model']}, {record.provenance['precision']}",
                steps=int(result["steps"]),
                tokens=int(result["tokens"]),
                kept=result.get("best"),
                settings=settings,
                contents={
                    "model": record.model.revision,
                    "reference": record.reference and record.reference.revision,
                    "data": _one_or_all(data.fingerprint for data in record.data.values()),
                },
                figures=stored_figures(record),
                summary_keys=summary_keys,
                valid_sources=dict(record.config["train"]["valid"]),
                valid_tokens=valid_tokens,
                batch_losses=batch_losses,
                validated=validated,
            )
        except DataError:  # It is a ValueError too, and names the damaged file already.
            raise
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise record.malformed() from error

    @property
    def folder(self) -> Path:
        return self.record.folder

    @property
    def tokenizer(self) -> str | None:
        return self.settings.get("model.tokenizer")

    def results(self, kind: Kind, name: str, key: str) -> dict[int, HeldOutResult]:
        """Return a data set's or task's results at the steps that measured the figure `key`."""
        results = {}
        for log in self.validated:
            by_name = log.validation.tasks if kind == "task" else log.validation.sets
            if name in by_name and key in by_name[name].figures:
                results[log.step] = by_name[name]
        return results


@dataclass(frozen=True)
class Point:
    step: int
    value: float
    interval: list[float] | None
    is_all_ties: bool  # The value then says nothing, as `figures.is_all_ties` explains.

    def to_json(self) -> dict[str, Any]:
        return {"step": self.step, "value": self.value, "ci": self.interval}


@dataclass(frozen=True)
class HeldOutCurve:
    """A held-out curve is one run's values of one figure, by step."""

    points: list[Point]
    best: Point | None  # A figure that should be neither high nor low has no best value.

    @property
    def before(self) -> Point | None:
        return self.points[0] if self.points[0].step == 0 else None

    @property
    def final(self) -> Point:
        return self.points[-1]

    def to_json(self) -> dict[str, Any]:
        return {
            "before": self.before and self.before.to_json(),
            "final": self.final.to_json(),
            "best": self.best and self.best.to_json(),
            "curve": [point.to_json() for point in self.points],
        }


@dataclass(frozen=True)
class HeldOutComparison:
    """One figure of one validation set or task, in the runs that have it."""

    kind: Kind
    name: str
    key: str
    figure: Figure
    chance: float | None
    unlike: list[str]
    curves: dict[TrainRun, HeldOutCurve]


@dataclass(frozen=True)
class TrainingComparison:
    runs: list[TrainRun]
    held_out: list[HeldOutComparison]
    batch_loss_unlike: list[str]

    def differing_settings(self) -> dict[str, list[Any]]:
        """Return each run's value of the settings that differ.

        Where one path held other weights or data for each run, a `PathContent` stands for it.
        """
        settings = [dict(run.settings) for run in self.runs]
        for key in _differing_keys([run.contents for run in self.runs]):
            contents_by_path: dict[str, set[str]] = {}
            for run in self.runs:
                contents_by_path.setdefault(run.settings[key], set()).add(str(run.contents[key]))
            for run, run_settings in zip(self.runs, settings, strict=True):
                if len(contents_by_path[run.settings[key]]) > 1:
                    run_settings[key] = PathContent(run.settings[key], str(run.contents[key]))
        differing = {}
        for key in _differing_keys(settings):
            differing[key] = [run_settings.get(key) for run_settings in settings]
        return differing

    def to_json(self) -> dict[str, Any]:
        """Return `--json`'s object "training", whose lists have an entry for each run."""
        runs = []
        for run in self.runs:
            runs.append(
                {"run": str(run.folder), "steps": run.steps, "tokens": run.tokens, "kept": run.kept}
            )
        settings = self.differing_settings()
        for values in settings.values():
            for place, value in enumerate(values):
                if isinstance(value, PathContent):
                    values[place] = f"{value.path} ({value.fingerprint})"
        held_out = []
        for comparison in self.held_out:
            curves = [comparison.curves.get(run) for run in self.runs]
            held_out.append(
                {
                    "kind": comparison.kind,
                    "name": comparison.name,
                    "figure": comparison.key,
                    "unlike": comparison.unlike,
                    "runs": [curve and curve.to_json() for curve in curves],
                }
            )
        return {
            "runs": runs,
            "settings_that_differ": settings,
            "held_out": held_out,
            "training_loss_unlike": self.batch_loss_unlike,
        }


@dataclass(frozen=True)
class PathContent:
    """A path, with a hash of what it held when a run read it."""

    path: str
    fingerprint: str


def stored_figures(record: RunRecord) -> TrainingFigures:
    """Return what a finished training run's figures mean, without loading its objective."""
    try:
        pair_sets = list(record.content["result"].get("valid_pairs", ()))
        declarations = record.content.get("figures")
        return TrainingFigures.from_stored(record.settings["objective"], declarations, pair_sets)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise record.malformed() from error


def compare_training(runs: Sequence[TrainRun]) -> TrainingComparison:
    aligned = [_with_whole_fingerprint(run, runs) for run in runs]
    set_names: dict[str, Any] = {}
    task_names: dict[str, Any] = {}
    objective_keys = []
    for run in aligned:
        for log in run.validated:
            set_names |= log.validation.sets
            task_names |= log.validation.tasks
        objective_keys += [key for key in run.summary_keys if key not in _LANGUAGE_MODEL_KEYS]
    set_keys = by_importance(dict.fromkeys([*objective_keys, *_LANGUAGE_MODEL_KEYS]))

    held_out = []
    for name in set_names:
        for key in set_keys:
            held_out.append(_compare_held_out(aligned, "data set", name, key))
    for name in task_names:
        for key in _TASK_KEYS:
            held_out.append(_compare_held_out(aligned, "task", name, key))
    comparisons = [comparison for comparison in held_out if comparison is not None]
    batch_loss_unlike = _unlike([_batch_basis(run) for run in aligned])
    return TrainingComparison(aligned, comparisons, batch_loss_unlike)


def _with_whole_fingerprint(run: TrainRun, runs: Sequence[TrainRun]) -> TrainRun:
    """Complete a tokenizer's fingerprint that covers only its vocabulary, from another run's.

    If its rules were other ones after all, the counts and hashes of the tokens show that.
    """
    for other in runs:
        is_whole = other.tokenizer is not None and "-" in other.tokenizer
        if is_whole and same_tokenizer(run.tokenizer, other.tokenizer):
            return replace(run, settings=run.settings | {"model.tokenizer": other.tokenizer})
    return run


def _compare_held_out(
    runs: Sequence[TrainRun], kind: Kind, name: str, key: str
) -> HeldOutComparison | None:
    """Return None if no run has the figure, or if it would only repeat the loss."""
    curves = {}
    figures = []
    bases = []
    chances = set()
    for run in runs:
        results = run.results(kind, name, key)
        if not results:
            continue
        figure = FIGURES[key] if kind == "task" else run.figures.held_out(name, key)
        figures.append(figure)
        curves[run] = _held_out_curve(results, key, figure)
        for result in results.values():
            if kind == "task":
                bases.append({"items": [result.value("items"), result.value("chance")]})
                chances.add(result.value("chance") if figure.is_share else None)
            else:
                bases.append(_set_basis(run, name, key, result))
                chances.add(figure.chance)
    if not curves or (key == "bits_per_byte" and len({run.tokenizer for run in curves}) == 1):
        return None

    unlike = _unlike(bases)
    if not unlike and _read_other_tokens(curves, name):
        unlike = ["prompts or shots" if kind == "task" else "held-out data"]
    shared_figure = figures[0]
    if key == "loss" and len(set(figures)) > 1:  # Only some of the runs read the set as pairs.
        shared_figure = FIGURES["loss"]
    chance = chances.pop() if len(chances) == 1 else None
    return HeldOutComparison(kind, name, key, shared_figure, chance, unlike, curves)


def _held_out_curve(results: Mapping[int, HeldOutResult], key: str, figure: Figure) -> HeldOutCurve:
    points = []
    for step, result in results.items():
        measurement = result.figures[key]
        # After an update, a share of 0 is a real result.
        summary = result.summary(result.figures)
        is_tied = step == 0 and is_all_ties(figure, measurement.value, summary)
        points.append(Point(step, measurement.value, measurement.interval, is_tied))
    best = None
    if figure.better == "higher":
        best = max(points, key=lambda point: point.value)
    elif figure.better == "lower":
        best = min(points, key=lambda point: point.value)
    return HeldOutCurve(points, best)


def _read_other_tokens(runs: Iterable[TrainRun], name: str) -> bool:
    """Say whether runs with one tokenizer validated on other tokens, as after an edit of a task."""
    tokens_by_tokenizer: dict[str | None, set[str]] = {}
    for run in runs:
        if name in run.valid_tokens:
            tokens_by_tokenizer.setdefault(run.tokenizer, set()).add(run.valid_tokens[name])
    return any(len(hashes) > 1 for hashes in tokens_by_tokenizer.values())


def _set_basis(run: TrainRun, name: str, key: str, result: HeldOutResult) -> Basis:
    counts = [result.value("documents"), result.value("bytes")]
    basis = {
        "held-out data": [run.valid_sources.get(name), *counts],
        "chat template": run.settings.get("chat_template"),
    }
    for setting, value in run.settings.items():
        if setting.startswith("protocol.") or setting == "data.turns":
            basis[setting] = value
    if basis.get("data.turns") == "auto":  # It differs from `all` only in the training data.
        basis["data.turns"] = "all"
    if key != "bits_per_byte":
        basis["tokenizer"] = run.tokenizer
        basis["tokens scored"] = result.value("tokens")
    if key not in _LANGUAGE_MODEL_KEYS:
        basis |= _objective_basis(run)
    if key == "reward_accuracy":
        for setting in _SCALES:
            basis.pop(setting, None)
    return basis


def _batch_basis(run: TrainRun) -> Basis:
    basis = {"training data": run.contents["data"], "tokenizer": run.tokenizer}
    for setting, value in run.settings.items():
        if setting.startswith(("data.", "protocol.", "chat_")):
            basis[setting] = value
    return basis | _objective_basis(run)


def _objective_basis(run: TrainRun) -> Basis:
    basis = {key: value for key, value in run.settings.items() if "objective" in key}
    if "objective.reference_scores" in basis:  # Only an objective with a reference stores this key.
        stored_scores = basis.pop("objective.reference_scores")
        basis["reference"] = stored_scores or run.contents["reference"] or run.contents["model"]
    return basis


def _unlike(bases: Sequence[Basis]) -> list[str]:
    """Return the keys that differ, without those that differ only because another one does."""
    keys = _differing_keys(bases)
    unlike = []
    for key in keys:
        is_of_objective = key != "objective" and ("objective" in key or key == "reference")
        if is_of_objective and "objective" in keys:
            continue
        if key == "tokens scored" and ("tokenizer" in keys or "held-out data" in keys):
            continue
        unlike.append(key)
    return unlike


def _differing_keys(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose values differ. A setting that a run lacks counts as off."""
    keys: dict[str, Any] = {}
    for mapping in mappings:
        keys |= mapping
    differing = []
    for key in keys:
        values = [mapping.get(key) for mapping in mappings]
        if any(values) and values.count(values[0]) < len(values):
            differing.append(key)
    return differing


def _resolved_settings(record: RunRecord) -> dict[str, Any]:
    """Return a run's settings with paths in place of hashes, and one entry for all its data."""
    settings = {
        "model": model_name(record),
        "reference": record.reference and record.reference.name,
        "data": ", ".join(data.path for data in record.data.values()),
    }
    for data in record.data.values():
        for key in data.settings:
            settings[key] = _one_or_all(other.settings.get(key) for other in record.data.values())
    # With several data sets, the stored settings repeat each of theirs as "<key> of <name>".
    repeated = set(settings)
    for name in record.data:
        repeated.update(f"{key} of {name}" for key in settings)
    for key, value in record.settings.items():
        if key not in repeated:
            settings[key] = value
    settings["model.tokenizer"] = record.model.tokenizer_fingerprint
    settings["train.valid_every"] = record.config["train"]["valid_every"]
    return settings


def _one_or_all(values: Iterable[Any]) -> Any:
    """Return the value that all data sets have, or a list of theirs if they disagree."""
    listed = list(values)
    return listed[0] if listed.count(listed[0]) == len(listed) else listed
