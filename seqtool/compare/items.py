"""The paired difference of two runs of eval-tasks or score-logprobs, item by item."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from statistics import fmean
from typing import Any, NamedTuple

from seqtool.compare.runs import (
    TRUNCATION_KEYS,
    ScoringRun,
    check_same_names,
    check_same_rows,
    refusal,
    was_truncated,
)
from seqtool.config.fields import Command, changed_keys
from seqtool.errors import counted
from seqtool.metrics.accuracy import ACCURACIES
from seqtool.metrics.documents import targets_hash
from seqtool.metrics.evaluation import NO_GROUP, capped
from seqtool.metrics.intervals import Estimate
from seqtool.metrics.proportions import is_win, mean_of, paired_interval
from seqtool.runs.record_lines import Line, score_parts
from seqtool.runs.tokenizer_identity import same_tokenizer

_WINDOW_KEYS = ("protocol.window", "protocol.stride")


class _Amount(NamedTuple):
    """An amount is one item's share of a figure that is a ratio of sums, such as a loss."""

    total: float
    size: int
    scored: object  # Two runs' amounts compare only if this is equal.


@dataclass(frozen=True)
class _Outcome:
    """An outcome is how one run did on one record."""

    row: int
    error: str | None = None
    group: str | None = None
    gold: tuple[object, int] | None = None  # the right choice, and how many there are
    hits: dict[str, bool] = field(default_factory=dict)  # by the key of each accuracy
    amounts: dict[str, _Amount] = field(default_factory=dict)
    tokens_hash: str | None = None  # Not every stored benchmark item has one.


def compare_items(first: ScoringRun, other: ScoringRun, names: Sequence[str]) -> dict[str, Any]:
    """Return `other` minus `first` on each of `names` and on their mean, as `--json` has it.

    If the runs cannot be compared, a DataError says what differs.
    """
    check_same_names(first, other)
    has_same_tokenizer = same_tokenizer(
        first.record.model.tokenizer_fingerprint, other.record.model.tokenizer_fingerprint
    )
    results = {}
    settings: set[str] = set()
    retokenised = 0
    for name in names:
        differing = _differing_settings(first, other, name)
        check_same_rows(first, other, name, differing)
        whole = _Difference()
        groups: defaultdict[str, _Difference] = defaultdict(_Difference)
        for before, after in _paired_outcomes(first, other, name, differing):
            whole.add(before, after)
            group = after.group if before.group is None else before.group
            if group is not None:
                groups[capped(group, groups)].add(before, after)
        if not whole.retokenised:  # Each model's own window then divided no record differently.
            differing = [line for line in differing if not line.startswith(_WINDOW_KEYS)]
        settings.update(differing)
        # Another prompt or other shots are named already, and explain other tokens.
        if not differing or not has_same_tokenizer:
            retokenised += whole.retokenised
        if whole.one_lacks_hashes:
            settings.add("release: the earlier did not record its tokens, which may be other ones")

        result = whole.result(whole.unlike)
        if not paired_keys(result):
            problem = f"{name} was scored as other tokens, and has no accuracy"
            advice = "eval-ppl's runs compare by bits per byte."
            raise refusal(first.folder, other.folder, problem, [advice])
        result["groups"] = {}
        if list(groups) != [NO_GROUP]:
            for group in sorted(groups):
                result["groups"][group] = groups[group].result(whole.unlike)
        results[name] = result

    if retokenised:
        settings.add(f"the tokens of {counted(retokenised, 'item')}")
    section = "tasks" if first.record.command == Command.EVAL_TASKS else "datasets"
    return {
        "baseline": str(first.folder),
        "run": str(other.folder),
        "metric": paired_keys(results[names[0]])[0],
        **_mean(list(results.values())),
        "settings_that_differ": sorted(settings),
        section: results,
    }


def paired_keys(result: Mapping[str, Any]) -> list[str]:
    """Return the keys of the figures that a paired result has, the main one first."""
    keys = []
    for key, value in result.items():
        if key.endswith("_baseline") and value is not None:
            keys.append(key.removesuffix("_baseline"))
    return keys


class _Difference:
    """A difference holds sums over pairs of outcomes, of the first run and of the other."""

    def __init__(self) -> None:
        self.unlike: set[str] = set()  # the figures for which the runs scored other tokens
        self.retokenised = 0  # items whose tokens differ, in the prompt or in an answer
        self.one_lacks_hashes = False
        self._items = 0
        # For each accuracy, this counts the items by whether each of the two runs got them right.
        self._hits: dict[str, Counter[tuple[bool, bool]]] = defaultdict(Counter)
        self._changes: dict[str, Estimate] = defaultdict(Estimate)
        self._baselines: dict[str, float] = defaultdict(float)

    def add(self, before: _Outcome, after: _Outcome) -> None:
        self._items += 1
        if (before.tokens_hash is None) != (after.tokens_hash is None):
            self.one_lacks_hashes = True
        elif before.tokens_hash != after.tokens_hash:
            self.retokenised += 1
        for key, hit in before.hits.items():
            if key in after.hits:
                self._hits[key][hit, after.hits[key]] += 1
        for key, amount in before.amounts.items():
            if amount.scored != after.amounts[key].scored:
                self.unlike.add(key)
            self._baselines[key] += amount.total
            self._changes[key].add(after.amounts[key].total - amount.total, amount.size)

    def result(self, left_out: Collection[str]) -> dict[str, Any]:
        result: dict[str, Any] = {"items": self._items}
        for key, counts in self._hits.items():
            items = counts.total()
            both = counts[True, True]
            gained = counts[False, True]
            lost = counts[True, False]
            result[f"{key}_baseline"] = (both + lost) / items
            result[key] = (both + gained) / items
            result[f"{key}_difference"] = (gained - lost) / items
            result[f"{key}_difference_ci"] = paired_interval(gained, lost, items)
            result[f"{key}_gained"] = gained
            result[f"{key}_lost"] = lost
        for key, change in self._changes.items():
            difference = change.value()
            if key in left_out or difference is None:
                continue
            baseline = self._baselines[key] / change.documents.size
            result[f"{key}_baseline"] = baseline
            result[key] = baseline + difference
            result[f"{key}_difference"] = difference
            result[f"{key}_difference_ci"] = change.interval()
        return result


def _differing_settings(first: ScoringRun, other: ScoringRun, name: str) -> list[str]:
    before = first.settings[name]
    after = other.settings[other.name_of(name)]
    keys = changed_keys(before, after)
    if not was_truncated(first, other, name):
        keys = [key for key in keys if key not in TRUNCATION_KEYS]
    return [f"{key}: {before.get(key)!r} and {after.get(key)!r}" for key in keys]


def _paired_outcomes(
    first: ScoringRun, other: ScoringRun, name: str, settings: Sequence[str]
) -> Iterator[tuple[_Outcome, _Outcome]]:
    """Yield both runs' outcomes for each scored item. A refusal lists the differing `settings`."""
    first_outcomes = _outcomes(first, name)
    other_outcomes = _outcomes(other, other.name_of(name))
    for before, after in zip_longest(first_outcomes, other_outcomes):
        problem = _mismatch(before, after)
        if problem:
            record = f"record {(before or after).row} of {name}"
            raise refusal(first.folder, other.folder, f"{record} {problem}", settings)
        if before.error is None:
            yield before, after


def _mismatch(before: _Outcome | None, after: _Outcome | None) -> str | None:
    """Say why two outcomes are not of one item, if they are not."""
    if before is None or after is None or before.row != after.row:
        return "is missing from one run"
    if (before.error is None) != (after.error is None):
        return f"was scored in one run only ({before.error or after.error})"
    if before.gold != after.gold:
        return "has other choices, or another right answer"
    return None


def _outcomes(run: ScoringRun, name: str) -> Iterator[_Outcome]:
    for line in run.record.lines(name):
        if "error" in line:
            yield _Outcome(line["index"], error=str(line["error"]))
        elif run.record.command == Command.EVAL_TASKS:
            yield _item_outcome(line)
        else:
            yield _score_outcome(line)


def _item_outcome(line: Line) -> _Outcome:
    """Read a line of items.jsonl."""
    choices = len(line["logprobs"])
    # The right choice may be reworded, but a lone target is the answer itself.
    gold = line["gold"] if choices > 1 else line["gold_hash"]
    return _Outcome(
        line["index"],
        group=line.get("group"),
        gold=(gold, choices),
        hits={key: line[key] for key in ACCURACIES if key in line},
        amounts={"gold_bits_per_byte": _Amount(line["gold_bits_per_byte"], 1, line["gold_hash"])},
        tokens_hash=line.get("tokens_hash"),
    )


def _score_outcome(line: Line) -> _Outcome:
    """Read a line of scores.jsonl. `acc` is a win of a pair's chosen side or of a group's label."""
    parts = score_parts(line)
    logprobs = [part["logprob"] for part in parts]
    sizes = [part["num_tokens"] for part in parts]
    label = line.get("label") if "completions" in line else None
    hits = {}
    if all(sizes):  # A side without tokens would win with a log-prob of 0.
        if "chosen" in line:
            hits["acc"] = logprobs[0] > logprobs[1]
            if "dpo_margin" in line:
                hits["dpo_accuracy"] = is_win(line["dpo_margin"], sum(sizes))
        elif label is not None:
            hits["acc"] = logprobs.index(max(logprobs)) == label
        if len(parts) == 1:
            hits["greedy_rate"] = parts[0]["greedy"]
    targets = []
    for part in parts:
        if "token_ids" in part:
            targets.append(targets_hash(part["token_ids"]))
        else:
            targets.append(part["targets_hash"])
    nll = -sum(filter(None, logprobs))
    return _Outcome(
        line["index"],
        group=line.get("group"),
        gold=(label, len(parts)),
        hits=hits,
        amounts={"loss": _Amount(nll, sum(sizes), targets)},
        tokens_hash=" ".join(part["tokens_hash"] for part in parts),
    )


def _mean(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the mean over the data sets of the figures that all have. Counts are summed."""
    mean: dict[str, Any] = {"items": sum(result["items"] for result in results)}
    for key in paired_keys(results[0]):
        difference = mean_of(results, f"{key}_difference")
        if not difference:
            continue
        for value in (f"{key}_baseline", key):
            mean[value] = fmean(result[value] for result in results)
        mean |= difference
        for count in (f"{key}_gained", f"{key}_lost"):
            if count in results[0]:
                mean[count] = sum(result[count] for result in results)
    return mean
