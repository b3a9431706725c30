"""The paired difference of two runs, from one pass over both of their documents.

Both models find the same documents hard, so the interval of the difference is far narrower
than either run's own.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from itertools import zip_longest
from typing import Any

from seqtool.compare.runs import (
    DocumentLine,
    EvalResult,
    matching_sets,
    other_settings,
    refusal,
)
from seqtool.errors import counted
from seqtool.metrics.evaluation import NO_GROUP, capped
from seqtool.metrics.intervals import Estimate, RatioSample
from seqtool.metrics.perplexity import LN2
from seqtool.runs.tokenizer_identity import same_tokenizer

MOVERS = 5
# Tokenizers may draw the edge of the scored text a little apart, as where a token spans the end
# of a prompt. Beyond this share of the bytes, the runs did not score the same thing.
UNSHARED_BYTES = 0.01


class _Difference:
    """Sums over pairs of lines: `a` of the first run, `b` of the other."""

    def __init__(self) -> None:
        self.same_tokens = self.has_bytes = True
        self.unshared_bytes = self.unshared_documents = 0
        self._nll, self._bytes = [0.0, 0.0], [0, 0]
        self._per_token, self._per_byte = Estimate(), RatioSample()

    def add(self, a: DocumentLine, b: DocumentLine) -> None:
        self._nll = [self._nll[0] + a["nll"], self._nll[1] + b["nll"]]
        self.same_tokens &= a["targets_hash"] == b["targets_hash"]
        self._per_token.add(b["nll"] - a["nll"], a["tokens"], _paired_windows(a, b))
        self.has_bytes &= a["bytes"] is not None and b["bytes"] is not None
        if self.has_bytes:
            self._bytes = [self._bytes[0] + a["bytes"], self._bytes[1] + b["bytes"]]
            self.unshared_bytes += abs(a["bytes"] - b["bytes"])
            self.unshared_documents += a["bytes"] != b["bytes"]
            scale = a["bytes"] / b["bytes"] if b["bytes"] else 1.0
            self._per_byte.add(b["nll"] * scale - a["nll"], a["bytes"])

    def comparable(self) -> bool:
        shared = self.has_bytes and self.unshared_bytes <= UNSHARED_BYTES * self._bytes[0]
        return self.same_tokens or (shared and all(self._bytes))

    def result(self) -> dict[str, Any]:
        tokens, documents = self._per_token.documents.size, self._per_token.documents.units
        result: dict[str, Any] = dict.fromkeys(
            f"{metric}{ending}"
            for metric in ("loss", "bits_per_byte")
            for ending in ("", "_baseline", "_difference", "_difference_ci")
        )
        if self.same_tokens:
            result["loss_baseline"], result["loss"] = (nll / tokens for nll in self._nll)
            result["loss_difference"] = self._per_token.value()
            result["loss_difference_ci"] = self._per_token.interval()
        if self.has_bytes and all(self._bytes):
            before, after = (n / size / LN2 for n, size in zip(self._nll, self._bytes, strict=True))
            change, margin = after - before, self._margin_per_byte()
            result["bits_per_byte_baseline"], result["bits_per_byte"] = before, after
            result["bits_per_byte_difference"] = change
            if margin is not None:
                result["bits_per_byte_difference_ci"] = [change - margin, change + margin]
        return result | {"interval": self._basis(), "documents": documents}

    def _margin_per_byte(self) -> float | None:
        margin, ends = self._per_byte.margin(), self._per_token.interval()
        if margin is None and ends and self.same_tokens:  # by window
            margin = (ends[1] - ends[0]) / 2 * self._per_token.documents.size / self._bytes[0]
        return None if margin is None else margin / LN2

    def _basis(self) -> dict[str, str | int | None]:
        basis = self._per_token.basis()
        if basis["unit"] is None and not self.same_tokens:
            basis["reason"] = (
                "there are too few documents, and windows of different tokens don't pair"
            )
        return basis


def compare(first: EvalResult, other: EvalResult) -> dict[str, Any]:
    """`other` minus `first`. DataError, saying what differs, if they cannot be compared."""
    overall = _Difference()
    datasets = {}
    movers: list[tuple[float, int, str, DocumentLine, DocumentLine]] = []
    seen = other_contexts = 0
    pairs = matching_sets(first, other)
    settings = sorted({line for names in pairs for line in other_settings(first, other, *names)})
    for name, other_name in pairs:
        whole = _Difference()
        groups: defaultdict[str, _Difference] = defaultdict(_Difference)
        retokenised = _may_be_retokenised(first, other, name, other_name)
        for a, b in zip_longest(first.lines(name), other.lines(other_name)):
            if a is None or b is None:
                missing = f"record {(a or b)['index']} of {name} is missing from one run"
                raise refusal(first, other, missing, settings)
            if problem := _mismatch(a, b, retokenised):
                raise refusal(first, other, f"record {a['index']} of {name} {problem}", settings)
            if not a.get("tokens"):
                continue
            other_contexts += _has_other_context(a, b)
            overall.add(a, b)
            whole.add(a, b)
            if (group := a.get("group", b.get("group"))) is not None:
                groups[capped(group, groups)].add(a, b)
            if change := abs(b["nll"] - a["nll"]):
                seen += 1
                keep = heapq.heappush if len(movers) < MOVERS else heapq.heappushpop
                keep(movers, (change, -seen, name, a, b))
        if not first.totals[name]["tokens"]:
            raise refusal(first, other, f"{name} has no scored token", settings)
        if not whole.same_tokens and first.sources[name]["protocol"]["layout"] == "chunks":
            problem = "half of each chunk is scored, and that is other text for each tokenizer"
            raise refusal(first, other, problem, settings)
        if not whole.comparable():
            why = "as other text" if whole.has_bytes else "has no bytes to compare by"
            raise refusal(first, other, f"{name} was scored as other tokens, and {why}", settings)
        by_group = {group: own.result() for group, own in sorted(groups.items())}
        if list(groups) == [NO_GROUP]:
            by_group = {}
        datasets[name] = whole.result() | {"groups": by_group}
    if not overall.comparable():
        raise refusal(first, other, "the tokens differ, and not every data set has bytes", settings)
    if other_contexts and overall.same_tokens:
        settings.append(f"the tokens before the targets of {counted(other_contexts, 'document')}")
    return {
        "baseline": str(first.folder),
        "run": str(other.folder),
        "metric": "loss" if overall.same_tokens else "bits_per_byte",
        **overall.result(),
        "documents_with_other_bytes": overall.unshared_documents,
        "settings_that_differ": settings,
        "datasets": datasets,
        "moved_most": [_mover(*mover[2:]) for mover in sorted(movers, reverse=True)],
    }


def _may_be_retokenised(first: EvalResult, other: EvalResult, name: str, other_name: str) -> bool:
    """Whether the same records may have given other tokens. If not, the targets must be equal."""
    if first.chat_template(name) != other.chat_template(other_name):
        return True
    if not same_tokenizer(first.tokenizer, other.tokenizer):
        return True
    if first.tokenizer == other.tokenizer:
        return False
    # One run is of a release that did not record its tokenizer's rules. They are the cause of
    # other tokens only if nothing else can be.
    same_data = first.sources[name]["fingerprint"] == other.sources[other_name]["fingerprint"]
    return same_data and not other_settings(first, other, name, other_name)


def _has_other_context(a: DocumentLine, b: DocumentLine) -> bool:
    """For lines with the same targets. Earlier releases stored no hash of the whole record."""
    return "tokens_hash" in a and "tokens_hash" in b and a["tokens_hash"] != b["tokens_hash"]


def _mismatch(a: DocumentLine, b: DocumentLine, retokenised: bool) -> str | None:
    if a["index"] != b["index"]:
        return "is missing from one run"
    if bool(a.get("tokens")) != bool(b.get("tokens")):
        return f"was scored in one run only ({a.get('error') or b.get('error') or 'no targets'})"
    if not retokenised and a.get("targets_hash") != b.get("targets_hash"):
        return f"has other targets ({a['tokens']} and {b['tokens']} tokens)"
    return None


def _paired_windows(a: DocumentLine, b: DocumentLine) -> list[tuple[float, int]]:
    ours, theirs = (line.get("windows") or [[line["nll"], line["tokens"]]] for line in (a, b))
    if a["targets_hash"] != b["targets_hash"] or [w[1] for w in ours] != [w[1] for w in theirs]:
        return []
    return [(after - before, size) for (before, size), (after, _) in zip(ours, theirs, strict=True)]


def _mover(dataset: str, a: DocumentLine, b: DocumentLine) -> dict[str, Any]:
    return {
        "dataset": dataset,
        **{key: a[key] for key in ("index", "id") if key in a},
        "tokens": a["tokens"],
        "nll_baseline": a["nll"],
        "nll": b["nll"],
        "nll_difference": b["nll"] - a["nll"],
    }
