"""Sort scoring runs into families that can be compared, and a family's checkpoints into curves.

Every run of a family is compared with its first. On a curve that is not enough: a step can beat the
first and still be clearly worse than the one before. So its steps are also tested against the best.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from seqtool.compare.documents import compare_documents
from seqtool.compare.items import compare_items, paired_keys
from seqtool.compare.runs import ScoringRun
from seqtool.config.fields import Command
from seqtool.figures import figure_of

# A comparison is one run against another, in the form of `--json`. Its top level has the figures
# over all data sets, and `of_set` finds those of one.
Comparison = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """A family is one or more runs of one command on the same data."""

    runs: list[ScoringRun]
    comparisons: dict[ScoringRun, Comparison]  # of each run after the first, against the first
    curves: dict[str, list[ScoringRun]]  # each in the order of its steps
    # Each data set's rankings, and under None those of several data sets together.
    rankings: dict[str | None, list[Ranking]] = field(default_factory=dict)

    @property
    def first(self) -> ScoringRun:
        return self.runs[0]

    @property
    def command(self) -> Command:
        return self.first.record.command

    @property
    def baselines(self) -> list[ScoringRun]:
        """The runs that have no step, such as the base model's."""
        return [run for run in self.runs if run.step is None]

    def shared_keys(self, name: str | None) -> list[str]:
        """Return the figures by which every run compares with the first, the main one first.

        Here and below, `name` is a data set's or a task's, or None for all of them together.
        """
        results = [of_set(comparison, name) for comparison in self.comparisons.values()]
        keys = []
        for key in paired_keys(results[0]):
            if all(result.get(key) is not None for result in results):
                keys.append(key)
        if self.command == Command.EVAL_PPL:
            return keys[:1]  # On the same tokens, bits per byte only repeats the loss.
        return keys

    def value(self, run: ScoringRun, name: str | None, key: str) -> float:
        """Return a run's value of one of the shared figures."""
        if run is self.first:
            return float(of_set(self.comparisons[self.runs[1]], name)[f"{key}_baseline"])
        return float(of_set(self.comparisons[run], name)[key])


@dataclass(frozen=True)
class Ranking:
    """A ranking tests runs against the best step among them, by one data set's main figure."""

    curve: str | None  # This is None where each curve's best step stands against the others'.
    runs: list[ScoringRun]
    best: ScoringRun
    differences: dict[ScoringRun, dict[str, Any]]  # each other run minus the best


def of_set(comparison: Comparison, name: str | None) -> dict[str, Any]:
    """Return a comparison's figures for one data set or task, or its overall ones for None."""
    if name is None:
        return comparison
    return set_results(comparison)[name]


def set_results(comparison: Comparison) -> dict[str, dict[str, Any]]:
    """Return a comparison's figures for each data set or task, by its name in the baseline."""
    return dict(comparison.get("tasks") or comparison["datasets"])


def split_into_families(
    runs: Sequence[ScoringRun], for_card: bool = False
) -> list[list[ScoringRun]]:
    """Group the runs by command, and also by data if that makes a curve of each group.

    A model card may also gather the same models' runs on several benchmarks.
    """
    by_command = defaultdict(list)
    for run in runs:
        by_command[run.record.command].append(run)
    families = []
    for members in by_command.values():
        groups = _group_by_data(members)
        are_curves = all(_count_steps(group) > 1 for group in groups)
        if are_curves or (for_card and _are_other_benchmarks(groups)):
            families += groups
        else:  # They are one comparison. If their data differs, that is refused with its cause.
            families.append(members)
    return families


def _are_other_benchmarks(groups: Sequence[Sequence[ScoringRun]]) -> bool:
    """Say whether the groups have the same models, and no data set's name in common."""
    models = {frozenset(run.model_name for run in group) for group in groups}
    names = [name for group in groups for name in group[0].names]
    return len(models) == 1 and len(set(names)) == len(names)


def _count_steps(runs: Sequence[ScoringRun]) -> int:
    return len({run.step for run in runs if run.step is not None})


def compare_family(runs: list[ScoringRun]) -> Family:
    first = runs[0]
    comparisons = {run: _compare(first, run, first.names) for run in runs[1:]}
    family = Family(runs, comparisons, _curves(runs))
    names: list[str | None] = [*first.names]
    if len(names) > 1:
        names.append(None)
    return replace(family, rankings={name: _rankings(family, name) for name in names})


def _rankings(family: Family, name: str | None) -> list[Ranking]:
    """Rank each curve's steps, and with several curves also their best steps among each other.

    The runs without a step join the last of these rankings.
    """
    if not family.curves or not family.shared_keys(name):
        return []
    if len(family.curves) == 1:
        ((curve, runs),) = family.curves.items()
        return [_rank(family, name, curve, [*family.baselines, *runs])]
    rankings = []
    finalists = list(family.baselines)
    for curve, runs in family.curves.items():
        ranking = _rank(family, name, curve, runs)
        finalists.append(ranking.best)
        if len(runs) > 1:
            rankings.append(ranking)
    return [*rankings, _rank(family, name, None, finalists)]


def _rank(family: Family, name: str | None, curve: str | None, runs: list[ScoringRun]) -> Ranking:
    key = family.shared_keys(name)[0]
    values = {run: family.value(run, name, key) for run in runs if run.step is not None}
    choose = max if figure_of(key).better == "higher" else min
    best = choose(values, key=values.__getitem__)  # On a tie, the earliest step is the best.
    differences = {}
    for run in runs:
        if run is best:
            continue
        if best is family.first:
            differences[run] = of_set(family.comparisons[run], name)
        elif name is None:
            differences[run] = _compare(best, run, best.names)
        else:
            name_in_best = best.name_of(name)
            differences[run] = of_set(_compare(best, run, [name_in_best]), name_in_best)
    return Ranking(curve, runs, best, differences)


def _compare(baseline: ScoringRun, run: ScoringRun, names: Sequence[str]) -> Comparison:
    if baseline.record.command == Command.EVAL_PPL:
        return compare_documents(baseline, run, names)
    return compare_items(baseline, run, names)


def _group_by_data(runs: Sequence[ScoringRun]) -> list[list[ScoringRun]]:
    groups: list[list[ScoringRun]] = []
    for run in runs:
        for group in groups:
            if _has_same_data(group[0], run):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def _has_same_data(first: ScoringRun, other: ScoringRun) -> bool:
    if not first.has_same_names(other):
        return False
    for name in first.names:
        if not first.record.data[name].has_same_rows(other.record.data[other.name_of(name)]):
            return False
    return True


def _curves(runs: Sequence[ScoringRun]) -> dict[str, list[ScoringRun]]:
    """Return each curve's runs by step, under its title, or nothing if no curve has two steps."""
    by_origin = defaultdict(list)
    for run in runs:
        if run.step is not None:
            by_origin[run.curve or str(run.sweep or "")].append(run)

    titles = _origin_titles(by_origin)
    curves: dict[str, list[ScoringRun]] = defaultdict(list)
    for origin, members in by_origin.items():
        for variant, evaluated_alike in _group_by_variant(members).items():
            title = ", ".join(filter(None, (titles[origin], variant))) or "checkpoints"
            # Without a training run's label, two results at one step may be of other models.
            by_model = not evaluated_alike[0].curve and _has_rival_models(evaluated_alike)
            for run in sorted(evaluated_alike, key=lambda run: run.step or 0):
                if by_model:
                    curves[f"{title}: {run.model_name}"].append(run)
                else:
                    curves[title].append(run)
    if all(_count_steps(members) == 1 for members in curves.values()):
        return {}
    return dict(curves)


def _origin_titles(by_origin: Mapping[str, list[ScoringRun]]) -> dict[str, str]:
    """Drop the hash that ends a training run's label, unless it alone tells two runs apart."""
    short = {origin: re.sub(r"-[0-9a-f]{4}$", "", origin) for origin in by_origin}
    uses = Counter(short.values())
    titles = {}
    for origin, members in by_origin.items():
        is_enough = members[0].is_checkpoint and uses[short[origin]] == 1
        titles[origin] = short[origin] if is_enough else origin
    return titles


def _group_by_variant(runs: Sequence[ScoringRun]) -> dict[str, list[ScoringRun]]:
    """Group runs by the settings in which they differ, such as shots. Each group is a curve."""
    settings = {run: _all_settings(run) for run in runs}
    keys: dict[str, Any] = {}
    for run_settings in settings.values():
        keys |= run_settings
    differing = []
    for key in keys:
        # A setting that is off and one that a run lacks are the same.
        values = {str(settings[run].get(key) or None) for run in runs}
        if len(values) > 1:
            differing.append(key)
    groups = defaultdict(list)
    for run in runs:
        variant = ", ".join(f"{key}={settings[run].get(key)}" for key in differing)
        groups[variant].append(run)
    return groups


def _all_settings(run: ScoringRun) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "precision": run.precision,
        "model.quantize": run.record.model.quantize,
    }
    for name, data_settings in run.settings.items():
        suffix = f" of {name}" if len(run.names) > 1 else ""
        for key, value in data_settings.items():
            settings[key + suffix] = value
    return settings


def _has_rival_models(runs: Sequence[ScoringRun]) -> bool:
    """Say whether two models were evaluated at one step."""
    steps = {run.step for run in runs}
    return len({(run.step, run.model_name) for run in runs}) > len(steps)
