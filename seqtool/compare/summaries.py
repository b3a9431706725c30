"""Each run's own figures with their shots and limits, in one form for seqtool's and lm-eval's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seqtool.compare.lm_eval_pairs import Entry, own_figures, tasks_in
from seqtool.compare.lm_eval_runs import Group, LmEvalRun
from seqtool.compare.runs import ScoringRun
from seqtool.config.fields import Command
from seqtool.figures import value_of

NO_LIMIT = "none"

# These figures stand for a run of each command, as far as it has them.
_MAIN_KEYS = {
    Command.EVAL_TASKS: ("acc", "acc_norm", "acc_mutual_info", "perplexity"),
    Command.EVAL_PPL: ("perplexity", "loss", "bits_per_byte", "reference/kl"),
    Command.SCORE_LOGPROBS: ("chosen_win_rate", "dpo_accuracy", "accuracy", "mean_token_logprob"),
}
SIZE_KEYS = {
    Command.EVAL_TASKS: "items",
    Command.EVAL_PPL: "documents",
    Command.SCORE_LOGPROBS: "records",
}


@dataclass(frozen=True)
class SetSummary:
    """How one run did on a data set, a task or a group of lm-eval's tasks."""

    size: int  # how many items, documents or records were scored
    limit: str
    shots: list[int]  # A group's tasks may differ in them, and a data set has none.
    figures: dict[str, Any]  # each by its key, with any interval under `<key>_ci`
    keys: list[str]
    nested: bool = False  # It is in a group.
    # These sentences say what else a reader must know.
    caveats: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Summary:
    folder: Path
    model_name: str
    sets: dict[str, SetSummary]

    def to_json(self) -> dict[str, Any]:
        sets = {}
        for name, summary in self.sets.items():
            setup = {"items": summary.size, "shots": summary.shots, "limit": summary.limit}
            sets[name] = setup | summary.figures
        return {"run": str(self.folder), "model": self.model_name, "figures": sets}


def summary_of(run: ScoringRun | LmEvalRun) -> Summary:
    sets = {}
    if isinstance(run, LmEvalRun):
        for entry, nested in run.outline():
            sets[entry.name] = _lm_eval_summary(entry, nested)
    else:
        try:
            for name in run.names:
                sets[name] = _set_summary(run, name)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise run.record.malformed() from error
    return Summary(run.folder, run.model_name, sets)


def _set_summary(run: ScoringRun, name: str) -> SetSummary:
    command = run.record.command
    totals = run.totals(name)
    keys = [key for key in _MAIN_KEYS[command] if value_of(totals, key) is not None]
    figures = {}
    for key in keys:
        figures[key] = float(value_of(totals, key))
        figures[f"{key}_ci"] = value_of(totals, f"{key}_ci")

    shots = []
    caveats = []
    size = int(totals[SIZE_KEYS[command]])
    skipped = totals.get("skipped", 0)
    if command == Command.EVAL_TASKS:
        shots.append(int(totals["shots"]))
        skipped = totals["records"] - size
        if totals["chat"]:
            caveats.append("Items are asked through the chat template.")
    elif command == Command.EVAL_PPL:
        protocol = run.record.data[name].protocol
        caveats.append(
            f"The protocol is {protocol['name']}, with a window of {protocol['window']}."
        )
    else:
        size -= skipped
    if skipped:
        caveats.append("Bad records were skipped.")
    return SetSummary(size, _limit(run, totals), shots, figures, keys, caveats=caveats)


def _limit(run: ScoringRun, totals: Mapping[str, Any]) -> str:
    config = run.record.config
    limit = totals.get("limit") or config["data"].get("limit")
    if limit is None and run.record.command == Command.EVAL_TASKS and "limit" not in totals:
        # An earlier release did not store a limit that a task's own file had set.
        limit = config["task"]["data"].get("limit")
        if limit is None and any("." in name for name in config["task"]["include"]):
            return "not stored"
    return NO_LIMIT if limit is None else f"{limit:,}"


def _lm_eval_summary(entry: Entry, nested: bool) -> SetSummary:
    tasks = tasks_in(entry)
    caveats = []
    if any(task.settings["chat template"] for task in tasks):
        caveats.append("Items are asked through the chat template.")
    if any(task.settings["system instruction"] for task in tasks):
        caveats.append("Items follow a system instruction.")
    return SetSummary(
        size=sum(len(task.samples.documents) for task in tasks),
        limit=_lm_eval_limit(entry),
        shots=sorted({task.shots for task in tasks}),
        figures=own_figures(entry),
        keys=list(entry.metrics),
        nested=nested,
        caveats=caveats,
    )


def _lm_eval_limit(entry: Entry) -> str:
    tasks = tasks_in(entry)
    limit = tasks[0].limit if tasks else None  # A group's tasks are of one command.
    if not limit:
        is_whole = all(len(task.samples.documents) >= task.available for task in tasks)
        return NO_LIMIT if is_whole else "--samples"
    if limit < 1:
        return f"{100 * limit:g}%"
    return f"{limit:,.0f} a task" if isinstance(entry, Group) else f"{limit:,.0f}"
