"""The paired difference of two runs of eval-ppl, from one pass over both of their documents.

Both models find the same documents hard, so the interval of the difference is far narrower than
either run's own.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from seqtool.compare.runs import (
    TRUNCATION_KEYS,
    ScoringRun,
    check_same_names,
    check_same_rows,
    refusal,
    was_truncated,
)
from seqtool.config.fields import changed_keys
from seqtool.errors import counted
from seqtool.metrics.evaluation import NO_GROUP, capped
from seqtool.metrics.intervals import Estimate, RatioSample
from seqtool.metrics.perplexity import LN2
from seqtool.runs.record_lines import Line
from seqtool.runs.tokenizer_identity import same_tokenizer

MOST_MOVERS = 5
# Tokenizers may draw the edge of the scored text a little apart, as where a token spans the end
# of a prompt. Beyond this share of the bytes, the runs did not score the same thing.
UNSHARED_BYTES = 0.01


def compare_documents(first: ScoringRun, other: ScoringRun, names: Sequence[str]) -> dict[str, Any]:
    """Return `other` minus `first` on the data sets `names`, as `--json` has it.

    If the runs cannot be compared, a DataError says what differs.
    """
    check_same_names(first, other)
    differing: set[str] = set()
    for name in names:
        set_settings = _differing_settings(first, other, name)
        check_same_rows(first, other, name, set_settings)
        _check_same_protocol(first, other, name, set_settings)
        differing.update(set_settings)
    settings = sorted(differing)

    overall = _Difference()
    movers = _Movers()
    datasets: dict[str, Any] = {}
    for name in names:
        whole = _Difference()
        groups: defaultdict[str, _Difference] = defaultdict(_Difference)
        for before, after in _paired_lines(first, other, name, settings):
            overall.add(before, after)
            whole.add(before, after)
            movers.add(name, before, after)
            group = before.get("group", after.get("group"))
            if group is not None:
                groups[capped(group, groups)].add(before, after)
        problem = _why_not_comparable(first, name, whole)
        if problem:
            raise refusal(first.folder, other.folder, problem, settings)
        datasets[name] = whole.result() | {"groups": {}}
        if list(groups) != [NO_GROUP]:
            datasets[name]["groups"] = {group: groups[group].result() for group in sorted(groups)}

    if not overall.is_comparable():
        problem = "the tokens differ, and not every data set has bytes"
        raise refusal(first.folder, other.folder, problem, settings)
    if overall.other_contexts and overall.same_tokens:
        documents = counted(overall.other_contexts, "document")
        settings.append(f"the tokens before the targets of {documents}")
    return {
        "baseline": str(first.folder),
        "run": str(other.folder),
        "metric": "loss" if overall.same_tokens else "bits_per_byte",
        **overall.result(),
        "documents_with_other_bytes": overall.unshared_documents,
        "settings_that_differ": settings,
        "datasets": datasets,
        "moved_most": movers.result(),
    }


class _Difference:
    """A difference holds sums over pairs of lines. `before` is always the first run's line."""

    def __init__(self) -> None:
        self.same_tokens = True
        self.has_bytes = True
        self.unshared_documents = 0  # whose scored text has another length in each run
        self.other_contexts = 0  # documents with other tokens before their targets
        self._unshared_bytes = 0
        self._nll_before = 0.0
        self._nll_after = 0.0
        self._bytes_before = 0
        self._bytes_after = 0
        self._per_token = Estimate()
        self._per_byte = RatioSample()

    def add(self, before: Line, after: Line) -> None:
        self._nll_before += before["nll"]
        self._nll_after += after["nll"]
        change = after["nll"] - before["nll"]
        self._per_token.add(change, before["tokens"], _paired_windows(before, after))
        if before["targets_hash"] != after["targets_hash"]:
            self.same_tokens = False
        # Not every stored line has a hash of the whole record.
        if "tokens_hash" in before and "tokens_hash" in after:
            self.other_contexts += before["tokens_hash"] != after["tokens_hash"]
        if before["bytes"] is None or after["bytes"] is None:
            self.has_bytes = False
        if not self.has_bytes:
            return
        self._bytes_before += before["bytes"]
        self._bytes_after += after["bytes"]
        self._unshared_bytes += abs(before["bytes"] - after["bytes"])
        self.unshared_documents += before["bytes"] != after["bytes"]
        scale = before["bytes"] / after["bytes"] if after["bytes"] else 1.0
        self._per_byte.add(after["nll"] * scale - before["nll"], before["bytes"])

    def is_comparable(self) -> bool:
        """Say whether the runs scored the same tokens, or else nearly the same text."""
        if self.same_tokens:
            return True
        return self._counted_bytes() and self._unshared_bytes <= UNSHARED_BYTES * self._bytes_before

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key in ("loss", "bits_per_byte"):
            for ending in ("", "_baseline", "_difference", "_difference_ci"):
                result[key + ending] = None
        if self.same_tokens:
            tokens = self._per_token.documents.size
            result["loss_baseline"] = self._nll_before / tokens
            result["loss"] = self._nll_after / tokens
            result["loss_difference"] = self._per_token.value()
            result["loss_difference_ci"] = self._per_token.interval()
        if self._counted_bytes():
            result["bits_per_byte_baseline"] = self._nll_before / self._bytes_before / LN2
            result["bits_per_byte"] = self._nll_after / self._bytes_after / LN2
            change = result["bits_per_byte"] - result["bits_per_byte_baseline"]
            result["bits_per_byte_difference"] = change
            margin = self._margin_per_byte()
            if margin is not None:
                result["bits_per_byte_difference_ci"] = [change - margin, change + margin]
        return result | {"interval": self._basis(), "documents": self._per_token.documents.units}

    def _counted_bytes(self) -> bool:
        return self.has_bytes and self._bytes_before > 0 and self._bytes_after > 0

    def _margin_per_byte(self) -> float | None:
        margin = self._per_byte.margin()
        if margin is not None:
            return margin / LN2
        # With too few documents the interval is over windows, whose bytes are not known.
        ends = self._per_token.interval()
        if not ends or not self.same_tokens:
            return None
        return (ends[1] - ends[0]) / 2 * self._per_token.documents.size / self._bytes_before / LN2

    def _basis(self) -> dict[str, str | int | None]:
        basis = self._per_token.basis()
        if basis["unit"] is None and not self.same_tokens:
            basis["reason"] = (
                "there are too few documents, and windows of different tokens don't pair"
            )
        return basis


class _Movers:
    """The movers are the documents whose summed loss changed most."""

    def __init__(self) -> None:
        self._seen = 0
        # This is a heap by the size of the change. Of equal changes, the first one stays.
        self._largest: list[tuple[float, int, str, Line, Line]] = []

    def add(self, dataset: str, before: Line, after: Line) -> None:
        change = abs(after["nll"] - before["nll"])
        if not change:
            return
        self._seen += 1
        heapq.heappush(self._largest, (change, -self._seen, dataset, before, after))
        if len(self._largest) > MOST_MOVERS:
            heapq.heappop(self._largest)

    def result(self) -> list[dict[str, Any]]:
        movers = []
        for _, _, dataset, before, after in sorted(self._largest, reverse=True):
            mover = {"dataset": dataset, "index": before["index"]}
            if "id" in before:
                mover["id"] = before["id"]
            mover["tokens"] = before["tokens"]
            mover["nll_baseline"] = before["nll"]
            mover["nll"] = after["nll"]
            mover["nll_difference"] = after["nll"] - before["nll"]
            movers.append(mover)
        return movers


def _paired_lines(
    first: ScoringRun, other: ScoringRun, name: str, settings: Sequence[str]
) -> Iterator[tuple[Line, Line]]:
    """Yield both runs' lines for each scored document. A refusal lists the differing `settings`."""
    may_be_retokenised = _may_be_retokenised(first, other, name)
    lines = zip_longest(first.record.lines(name), other.record.lines(other.name_of(name)))
    for before, after in lines:
        problem = _mismatch(before, after, may_be_retokenised)
        if problem:
            record = f"record {(before or after)['index']} of {name}"
            raise refusal(first.folder, other.folder, f"{record} {problem}", settings)
        if before.get("tokens"):
            yield before, after


def _mismatch(before: Line | None, after: Line | None, may_be_retokenised: bool) -> str | None:
    """Say why two lines are not of one document, if they are not."""
    if before is None or after is None or before["index"] != after["index"]:
        return "is missing from one run"
    if bool(before.get("tokens")) != bool(after.get("tokens")):
        cause = before.get("error") or after.get("error") or "no targets"
        return f"was scored in one run only ({cause})"
    if not may_be_retokenised and before.get("targets_hash") != after.get("targets_hash"):
        return f"has other targets ({before['tokens']} and {after['tokens']} tokens)"
    return None


def _paired_windows(before: Line, after: Line) -> list[tuple[float, int]]:
    """Return each window's change and size, if the runs cut the same targets in the same places."""
    windows_before = before.get("windows") or [[before["nll"], before["tokens"]]]
    windows_after = after.get("windows") or [[after["nll"], after["tokens"]]]
    if before["targets_hash"] != after["targets_hash"] or len(windows_before) != len(windows_after):
        return []
    changes = []
    for (nll, size), (other_nll, other_size) in zip(windows_before, windows_after, strict=True):
        if size != other_size:
            return []
        changes.append((other_nll - nll, size))
    return changes


def _why_not_comparable(first: ScoringRun, name: str, difference: _Difference) -> str | None:
    if not first.totals(name)["tokens"]:
        return f"{name} has no scored token"
    if not difference.same_tokens and first.record.data[name].protocol["layout"] == "chunks":
        return "half of each chunk is scored, and that is other text for each tokenizer"
    if difference.is_comparable():
        return None
    if difference.has_bytes:
        return f"{name} was scored as other tokens, and as other text"
    return f"{name} was scored as other tokens, and has no bytes to compare by"


def _differing_settings(first: ScoringRun, other: ScoringRun, name: str) -> list[str]:
    """Describe the settings that differ, except those that cannot have touched a record."""
    before = first.settings[name]
    after = other.settings[other.name_of(name)]
    # Either run may lack a setting that the other has, which then counts as off.
    changed = set(changed_keys(before, after)) & set(changed_keys(after, before))
    if not was_truncated(first, other, name):
        changed -= set(TRUNCATION_KEYS)
    if before.get("chat_template") is None or after.get("chat_template") is None:
        changed.discard("chat_template")  # The data has no chats.
    keys = [key for key in before | after if key in changed]
    return [f"{key}: {before.get(key)} and {after.get(key)}" for key in keys]


def _check_same_protocol(
    first: ScoringRun, other: ScoringRun, name: str, settings: Sequence[str]
) -> None:
    """Refuse two runs that cut, joined or ended the documents of `name` differently."""
    first_data = first.record.data[name]
    other_data = other.record.data[other.name_of(name)]
    for run, data in ((first, first_data), (other, other_data)):
        if not all(isinstance(data.protocol.get(key), str) for key in ("fingerprint", "layout")):
            raise run.record.malformed()

    differing = {}
    for key, value in first_data.protocol.items():
        other_value = other_data.protocol.get(key, value)
        if key not in ("name", "fingerprint") and value != other_value:
            differing[key] = f"protocol.{key}: {value} and {other_value}"
    details = list(differing.values())
    if differing and first_data.protocol["fingerprint"] != other_data.protocol["fingerprint"]:
        raise refusal(first.folder, other.folder, "they used different protocols", details)

    # A window that was left to each model's context does no harm if every document fitted both.
    totals = (first.totals(name), other.totals(name))
    if "window" in differing and any(total["sequences"] > total["documents"] for total in totals):
        problem = "their documents were cut into different windows"
        advice = "Give both runs the same protocol.window."
        raise refusal(first.folder, other.folder, problem, [*details, advice])

    binding = ["data.append_eos"]
    if was_truncated(first, other, name):
        binding += TRUNCATION_KEYS
    if any(first_data.settings.get(key) != other_data.settings.get(key) for key in binding):
        problem = f"the records of {name} were truncated or ended differently"
        raise refusal(first.folder, other.folder, problem, settings)


def _may_be_retokenised(first: ScoringRun, other: ScoringRun, name: str) -> bool:
    """Say whether the same records may have given other tokens. If not, the targets must match."""
    first_data = first.record.data[name]
    other_data = other.record.data[other.name_of(name)]
    if first_data.settings.get("chat_template") != other_data.settings.get("chat_template"):
        return True
    first_tokenizer = first.record.model.tokenizer_fingerprint
    other_tokenizer = other.record.model.tokenizer_fingerprint
    if not same_tokenizer(first_tokenizer, other_tokenizer):
        return True
    if first_tokenizer == other_tokenizer:
        return False
    # One fingerprint does not cover its tokenizer's rules. Those are taken to be the cause of other
    # tokens only if nothing else can be.
    has_same_data = first_data.fingerprint == other_data.fingerprint
    return has_same_data and not _differing_settings(first, other, name)
