"""A finished tally as findings and statistics, in the form that check.json has them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqtool.audit.rules import RULES, RuleSet
from seqtool.audit.tally import Tally
from seqtool.audit.view import View

_MOST_BARS = 8


@dataclass(slots=True)
class Summary:
    """One data set's audit."""

    name: str
    findings: list[dict[str, Any]]
    stats: dict[str, Any]
    shown: list[View]

    def count(self, severity: str) -> int:
        return sum(finding["severity"] == severity for finding in self.findings)


def summarise(name: str, tally: Tally, rules: RuleSet, batches: int) -> Summary:
    hits = {**tally.hits, "duplicate": tally.duplicates()}
    findings = []
    for rule in sorted(hits, key=lambda r: (rules.severity(r) != "error", list(RULES).index(r))):
        rows = np.unique(np.frombuffer(hits[rule].rows, np.int64))
        if len(rows) and rules.severity(rule):
            findings.append(
                {
                    "rule": rule,
                    "severity": rules.severity(rule),
                    "dataset": name,
                    "count": len(rows),
                    "hint": RULES[rule].hint,
                    "examples": [case._asdict() for case in hits[rule].cases],
                    "rows": rows.tolist(),
                }
            )
    shown = [view for place, view in enumerate(tally.shown) if view.whole or place < batches]
    return Summary(name, findings, statistics(tally), shown)


def statistics(tally: Tally) -> dict[str, Any]:
    counts = tally.counts
    tokens = sum(length * count for length, count in tally.lengths.items())
    stats = {
        "records": counts["records"],
        "bad_records": counts["bad_records"],
        "sequences": tally.lengths.total(),
        "batches": counts["batches"],
        "tokens": tokens,
        "target_tokens": counts["target_tokens"],
        "target_share": counts["target_tokens"] / tokens if tokens else None,
        "lengths": _lengths(tally.lengths) if tokens else None,
        "padding_waste": {
            collator: tally.padding[layout] / positions
            for layout, positions in tally.positions.items()
            for collator in _collators(layout, counts)
            if positions
        },
        "prefix_sharing": None,
    }
    if counts["fed_tokens"]:
        saved = counts["shared_tokens"]
        stats["prefix_sharing"] = {"tokens": saved, "share": saved / counts["fed_tokens"]}
    if counts["regions"]:
        stats["regions"] = counts["regions"]
        stats["regions_lost_under_min"] = counts["regions_lost_under_min"]
    return stats


def _collators(layout: str, counts: Counter[str]) -> list[str]:
    """Those that fit the data and lay it out in this way. All that pad share one plan."""
    if layout == "regions":
        return ["regions"]
    if counts["image_sequences"]:
        return ["auto" if layout == "packed" else "vlm"]
    if layout == "packed":
        return ["packed"]
    only_pairs = counts["pairs"] >= counts["records"] - counts["bad_records"]
    return ["training", "padded", "serving", *["preference"] * only_pairs]


def _lengths(counts: Counter[int]) -> dict[str, Any]:
    lengths, weights = np.array(sorted(counts.items())).T
    shortest, longest, ranks = int(lengths[0]), int(lengths[-1]), weights.cumsum()
    median, p95 = lengths[np.searchsorted(ranks, ranks[-1] * np.array([0.5, 0.95]))].tolist()
    if longest > 8 * shortest:  # a long tail reads best in doublings
        ends = [2**power for power in range((longest - 1).bit_length() + 1) if 2**power > shortest]
    else:
        step = 2 ** ((longest - shortest) // _MOST_BARS).bit_length()
        ends = list(range(shortest + -shortest % step, longest + step, step))
    starts = [shortest, *(end + 1 for end in ends[:-1])]
    histogram = [
        {
            "from": start,
            "to": min(end, longest),
            "count": int(weights[(lengths >= start) & (lengths <= end)].sum()),
        }
        for start, end in zip(starts, ends, strict=True)
    ]
    return {"min": shortest, "median": median, "p95": p95, "max": longest, "histogram": histogram}
