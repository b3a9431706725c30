"""Training runs side by side. They keep no score for each document, so nothing here is paired.

Wherever two runs' figures do not measure the same thing, `unlike` names what they differ in.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from seqtool.compare.train_runs import TrainRun
from seqtool.metrics.validation import StepLine, by_importance, estimates, set_names, task_estimates
from seqtool.runs.tokenizer_identity import same_tokenizer

_LOWER_IS_BETTER = ("loss", "bits_per_byte", "kl")  # how the names of such figures end
_HIGHER_IS_BETTER = ("acc", "accuracy", "margin")
_LANGUAGE_MODELS = ("loss", "bits_per_byte")
_OF_TASKS = ("acc", "gold_bits_per_byte")
# These scale a pair's margin and its loss, but do not decide which side wins.
_SCALES = ("objective.beta", "objective.gamma", "objective.sft_weight", "objective.loss")


def compare_training(runs: Sequence[TrainRun]) -> dict[str, Any]:
    """The comparison. Each list has an entry for each run, or None if it lacks the figure."""
    _align_tokenizers(runs)
    held_out = []
    for kind, name, key in _measures(runs):
        curves = [_curve(run, name, key, kind) for run in runs]
        having = [(run, curve) for run, curve in zip(runs, curves, strict=True) if curve]
        basis = _task_basis if kind == "task" else _set_basis
        unlike = _unlike([basis(run, name, key, line) for run, curve in having for line in curve])
        if not unlike and _read_other_tokens([run for run, _ in having], name):
            unlike = ["held-out data" if kind == "data set" else "prompts or shots"]
        if key != "bits_per_byte" or "tokenizer" in _unlike([_tokenizer(run) for run, _ in having]):
            summaries = [_summary(curve, name, key) if curve else None for curve in curves]
            held_out.append(
                {"kind": kind, "name": name, "figure": key, "unlike": unlike, "runs": summaries}
            )
    return {
        "runs": [
            {"run": str(run.folder), "steps": run.steps, "tokens": run.tokens, "kept": run.kept}
            for run in runs
        ],
        "settings_that_differ": _differing_settings(runs),
        "held_out": held_out,
        "training_loss_unlike": _unlike([_batch_basis(run) for run in runs]),
    }


def _align_tokenizers(runs: Sequence[TrainRun]) -> None:
    """Give a run of an earlier release the whole fingerprint of a later run with its vocabulary.

    If its rules were other ones after all, the counts and hashes of the tokens show that.
    """
    whole = [run.tokenizer for run in runs if run.tokenizer and "-" in run.tokenizer]
    for run in runs:
        for fingerprint in whole:
            if same_tokenizer(run.tokenizer, fingerprint):
                run.tokenizer = run.settings["model.tokenizer"] = fingerprint


def _measures(runs: Sequence[TrainRun]) -> Iterator[tuple[str, str, str]]:
    """The kind, name and figure of all that any of the runs validated."""
    lines = [line for run in runs for line in run.validated]
    own = [key for run in runs for key in run.valid_keys if key not in _LANGUAGE_MODELS]
    for name in dict.fromkeys(name for line in lines for name in set_names(line)):
        for key in by_importance(dict.fromkeys((*own, *_LANGUAGE_MODELS))):
            if any(estimates(line, name, [key]) for line in lines):
                yield "data set", name, key
    for name in dict.fromkeys(name for line in lines for name in task_estimates(line)):
        yield from (("task", name, key) for key in _OF_TASKS)


def _curve(run: TrainRun, name: str, key: str, kind: str) -> list[StepLine]:
    names = task_estimates if kind == "task" else set_names
    return [line for line in run.validated if estimates(line, name, [key]) and name in names(line)]


def _summary(curve: list[StepLine], name: str, key: str) -> dict[str, Any]:
    found = [(line["step"], estimates(line, name, [key])) for line in curve]
    points = [{"step": step, "value": own[key], "ci": own[f"{key}_ci"]} for step, own in found]
    sign = -1 if key.endswith(_LOWER_IS_BETTER) else int(key.endswith(_HIGHER_IS_BETTER))
    return {
        "before": points[0] if not points[0]["step"] else None,
        "final": points[-1],
        "best": max(points, key=lambda point: sign * point["value"]) if sign else None,
        "curve": points,
    }


def _tokenizer(run: TrainRun) -> dict[str, Any]:
    return {"tokenizer": run.tokenizer}


def _read_other_tokens(runs: Sequence[TrainRun], name: str) -> bool:
    """Whether runs with one tokenizer validated on different tokens, as after an edit of a task."""
    known = {(run.tokenizer, run.valid_tokens[name]) for run in runs if name in run.valid_tokens}
    return len(known) > len({tokenizer for tokenizer, _ in known})


def _set_basis(run: TrainRun, name: str, key: str, line: StepLine) -> dict[str, Any]:
    """All that a held-out figure depends on, but for the weights."""
    counts = [line.get(f"valid/{name}/{unit}") for unit in ("documents", "bytes")]
    basis = {
        "held-out data": [run.valid_sources.get(name), *counts],
        "chat template": run.settings.get("chat_template"),
        **{k: v for k, v in run.settings.items() if k.startswith("protocol.") or k == "data.turns"},
    }
    if basis.get("data.turns") == "auto":  # It differs from `all` only in the training data.
        basis["data.turns"] = "all"
    if key != "bits_per_byte":
        basis |= _tokenizer(run) | {"tokens scored": line.get(f"valid/{name}/tokens")}
    if key not in _LANGUAGE_MODELS:
        idle = _SCALES if key == "reward_accuracy" else ()
        basis |= {k: v for k, v in _objective(run).items() if k not in idle}
    return basis


def _task_basis(run: TrainRun, name: str, key: str, line: StepLine) -> dict[str, Any]:
    return {"items": [line.get(f"valid/{name}/{each}") for each in ("items", "chance")]}


def _batch_basis(run: TrainRun) -> dict[str, Any]:
    cuts = {k: v for k, v in run.settings.items() if k.startswith(("data.", "protocol.", "chat_"))}
    return {"training data": run.contents["data"], **_tokenizer(run), **cuts, **_objective(run)}


def _objective(run: TrainRun) -> dict[str, Any]:
    own = {key: value for key, value in run.settings.items() if "objective" in key}
    if "objective.reference_scores" in own:  # only an objective with a reference stores this key
        given = own.pop("objective.reference_scores")
        own["reference"] = given or run.contents["reference"] or run.contents["model"]
    return own


def _unlike(bases: Sequence[dict[str, Any]]) -> list[str]:
    """The keys that differ, leaving out those that differ only because another does."""
    keys = _differing(bases)
    if "objective" in keys:
        keys = [k for k in keys if k == "objective" or not ("objective" in k or k == "reference")]
    if {"tokenizer", "held-out data"} & set(keys):
        keys = [key for key in keys if key != "tokens scored"]
    return keys


def _differing(mappings: Sequence[dict[str, Any]]) -> list[str]:
    """The keys whose values differ. A setting that an older run lacks counts as off."""
    keys = dict.fromkeys(key for each in mappings for key in each)
    return [key for key in keys if not _all_same([each.get(key) for each in mappings])]


def _all_same(values: list[Any]) -> bool:
    return not any(values) or values.count(values[0]) == len(values)


def _differing_settings(runs: Sequence[TrainRun]) -> dict[str, list[Any]]:
    settings = [dict(run.settings) for run in runs]
    for key in _differing([run.contents for run in runs]):
        # One path may have held other weights or data for each run.
        held = {(run.settings[key], str(run.contents[key])) for run in runs}
        for own, run in zip(settings, runs, strict=True):
            if sum(path == own[key] for path, _ in held) > 1:
                own[key] = f"{own[key]} ({run.contents[key]})"
    return {key: [own.get(key) for own in settings] for key in _differing(settings)}
