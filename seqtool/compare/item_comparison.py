"""The paired difference of two runs of eval-tasks or score-logprobs, item by item."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from seqtool.compare.item_runs import ItemRun, Outcome
from seqtool.compare.runs import matching_names, other_data, refusal
from seqtool.config.fields import changed_keys
from seqtool.errors import counted
from seqtool.metrics.evaluation import NO_GROUP, capped
from seqtool.metrics.intervals import Estimate
from seqtool.metrics.proportions import mean_of, paired_interval
from seqtool.runs.tokenizer_identity import same_tokenizer


class _Difference:
    """Sums over pairs of outcomes: `a` of the first run, `b` of the other."""

    def __init__(self) -> None:
        self._items = 0
        self._hits: dict[str, Counter[tuple[bool, bool]]] = defaultdict(Counter)
        self._changes: dict[str, Estimate] = defaultdict(Estimate)
        self._baselines: dict[str, float] = defaultdict(float)
        self.unlike: set[str] = set()  # figures for which the runs scored other tokens
        self.retokenised = 0  # items whose tokens differ, in the prompt or in an answer
        self.one_lacks_hashes = False

    def add(self, a: Outcome, b: Outcome) -> None:
        self._items += 1
        if (a.tokens_hash is None) != (b.tokens_hash is None):
            self.one_lacks_hashes = True
        elif a.tokens_hash != b.tokens_hash:
            self.retokenised += 1
        theirs = dict(b.hits)
        for name, hit in a.hits:
            if name in theirs:
                self._hits[name][hit, theirs[name]] += 1
        for (name, before, size, scored), (_, after, _, other) in zip(
            a.amounts, b.amounts, strict=True
        ):
            if scored != other:
                self.unlike.add(name)
            self._baselines[name] += before
            self._changes[name].add(after - before, size)

    def result(self, unlike: set[str]) -> dict[str, Any]:
        result: dict[str, Any] = {"items": self._items}
        for name, counts in self._hits.items():
            items, both = counts.total(), counts[True, True]
            gained, lost = counts[False, True], counts[True, False]
            result |= {
                f"{name}_baseline": (both + lost) / items,
                name: (both + gained) / items,
                f"{name}_difference": (gained - lost) / items,
                f"{name}_difference_ci": paired_interval(gained, lost, items),
                f"{name}_gained": gained,
                f"{name}_lost": lost,
            }
        for name, change in self._changes.items():
            if name not in unlike and (difference := change.value()) is not None:
                baseline = self._baselines[name] / change.documents.size
                result |= {f"{name}_baseline": baseline, name: baseline + difference}
                result[f"{name}_difference"] = difference
                result[f"{name}_difference_ci"] = change.interval()
        return result


def compare_items(first: ItemRun, other: ItemRun) -> dict[str, Any]:
    """`other` minus `first`, for each data set and their mean. DataError if they do not pair."""
    results, settings = {}, set()
    retokenised = 0
    for name, other_name in matching_names(first, other):
        ours, theirs = first.settings(name), other.settings(other_name)
        differing = [
            f"{k}: {ours.get(k)!r} and {theirs.get(k)!r}" for k in changed_keys(ours, theirs)
        ]
        settings.update(differing)
        if not first.fingerprints(name) & other.fingerprints(other_name):
            raise other_data(first, other, name, other_name, differing)
        whole = _Difference()
        groups: defaultdict[str, _Difference] = defaultdict(_Difference)
        for a, b in zip(first.outcomes(name), other.outcomes(other_name), strict=True):
            if problem := _mismatch(a, b):
                raise refusal(first, other, f"record {a.row} of {name} {problem}", differing)
            if a.error is None:
                whole.add(a, b)
                if (group := b.group if a.group is None else a.group) is not None:
                    groups[capped(group, groups)].add(a, b)
        # Another prompt or other shots are named already, and explain other tokens.
        if not differing or not same_tokenizer(first.tokenizer, other.tokenizer):
            retokenised += whole.retokenised
        if whole.one_lacks_hashes:
            settings.add("release: the earlier did not record its tokens, which may be other ones")
        results[name] = result = whole.result(whole.unlike)
        if not any(figures_of(result)):
            problem = f"{name} was scored as other tokens, and has no accuracy"
            raise refusal(first, other, problem, ["eval-ppl's runs compare by bits per byte."])
        shown = [] if list(groups) == [NO_GROUP] else sorted(groups)
        result["groups"] = {group: groups[group].result(whole.unlike) for group in shown}
    if retokenised:
        settings.add(f"the tokens of {counted(retokenised, 'item')}")
    return {
        "baseline": str(first.folder),
        "run": str(other.folder),
        "metric": next(figures_of(next(iter(results.values())))),
        **_mean(list(results.values())),
        "settings_that_differ": sorted(settings),
        first.section: results,
    }


def figures_of(result: dict[str, Any]) -> Iterator[str]:
    return (key.removesuffix("_baseline") for key in result if key.endswith("_baseline"))


def _mismatch(a: Outcome, b: Outcome) -> str | None:
    if a.row != b.row:
        return "is missing from one run"
    if (a.error is None) != (b.error is None):
        return f"was scored in one run only ({a.error or b.error})"
    return "has other choices, or another right answer" if a.gold != b.gold else None


def _mean(results: list[dict[str, Any]]) -> dict[str, Any]:
    """The mean over the data sets, of the figures that all of them have. Counts are summed."""
    mean: dict[str, Any] = {"items": sum(result["items"] for result in results)}
    for name in figures_of(results[0]):
        if difference := mean_of(results, f"{name}_difference"):
            mean |= {key: fmean(r[key] for r in results) for key in (f"{name}_baseline", name)}
            counts = [key for key in (f"{name}_gained", f"{name}_lost") if key in results[0]]
            mean |= difference | {key: sum(result[key] for result in results) for key in counts}
    return mean
