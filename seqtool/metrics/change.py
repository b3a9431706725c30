"""The paired change of a held-out figure from step 0, and whether it is one for the better.

A model finds the same documents hard before and after training, so the change is known far more
precisely than either value. The intervals are those that `seqtool compare` gives two models.
"""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from seqtool.figures import Figure
from seqtool.metrics.intervals import MIN_UNITS, RatioSample
from seqtool.metrics.perplexity import LN2
from seqtool.metrics.proportions import paired_interval

Verdict = Literal["better", "worse", "equal", "unclear"]
Line = Mapping[str, Any]


@dataclass
class Terms:
    """Terms are a figure's parts, one for each record: the figure is sum(amounts) / sum(sizes)."""

    amounts: array[float] = field(default_factory=lambda: array("d"))
    sizes: array[float] = field(default_factory=lambda: array("d"))
    are_hits: bool = False  # Each record is one hit or one miss.
    # The records that the terms are of, where the model may decide which of them have one.
    rows: list[int] = field(default_factory=list)

    def add(self, amount: float, size: float) -> None:
        self.amounts.append(amount)
        self.sizes.append(size)


TermsByFigure = dict[str, Terms]


def document_terms(lines: Iterable[Line]) -> dict[str, TermsByFigure]:
    """Return each data set's terms of the loss and of bits per byte, from documents.jsonl."""
    sets: defaultdict[str, _Documents] = defaultdict(_Documents)
    for line in lines:
        if line.get("tokens"):
            sets[line["dataset"]].add(line)
    return {name: documents.terms() for name, documents in sets.items()}


class _Documents:
    """This collects one data set's terms by document, and by window while documents are few."""

    def __init__(self) -> None:
        self._by_token = Terms()
        self._by_byte = Terms()
        self._windows = Terms()
        self._has_bytes = True

    def add(self, line: Line) -> None:
        self._by_token.add(line["nll"], line["tokens"])
        if line["bytes"] is None:
            self._has_bytes = False
        else:
            self._by_byte.add(line["nll"] / LN2, line["bytes"])
        if len(self._by_token.sizes) < MIN_UNITS:
            for nll, tokens in line.get("windows") or [(line["nll"], line["tokens"])]:
                self._windows.add(nll, tokens)

    def terms(self) -> TermsByFigure:
        has_few = len(self._by_token.sizes) < MIN_UNITS
        terms = {"loss": self._windows if has_few else self._by_token}
        num_bytes = sum(self._by_byte.sizes)
        if not self._has_bytes or not num_bytes:
            return terms
        if not has_few:
            return terms | {"bits_per_byte": self._by_byte}
        # A window's bytes are not known, so the tokens per byte are taken as fixed.
        scale = sum(self._windows.sizes) / num_bytes / LN2
        bits = array("d", [nll * scale for nll in self._windows.amounts])
        return terms | {"bits_per_byte": Terms(bits, self._windows.sizes)}


def item_terms(lines: Iterable[Line]) -> dict[str, TermsByFigure]:
    """Return each task's terms of its accuracies and gold bits per byte, from items.jsonl."""
    tasks: dict[str, TermsByFigure] = {}
    for line in lines:
        if "error" in line:
            continue
        if line["task"] not in tasks:
            tasks[line["task"]] = {
                "acc": Terms(are_hits=True),
                "acc_norm": Terms(are_hits=True),
                "gold_bits_per_byte": Terms(),
            }
        for key, terms in tasks[line["task"]].items():
            terms.add(line[key], 1)
    return tasks


def paired_changes(before: TermsByFigure, after: TermsByFigure) -> dict[str, Any]:
    """Return each figure's change, with its interval as `<key>_ci`.

    An accuracy also has the numbers of records that changed, as `<key>_gained` and `<key>_lost`.
    """
    changes: dict[str, Any] = {}
    for key, new in after.items():
        old = before.get(key)
        # An objective may divide a figure by a count that depends on the model, such as that of
        # the pairs that it wins. Then a term may have no partner.
        if old is None or old.sizes != new.sizes or old.rows != new.rows:
            continue
        if old.are_hits and new.are_hits:
            changes |= _change_of_hits(key, old, new)
            continue
        sample = RatioSample()
        for old_amount, amount, size in zip(old.amounts, new.amounts, new.sizes, strict=True):
            sample.add(amount - old_amount, size)  # type: ignore[arg-type]
        change = sample.ratio()
        margin = sample.margin()
        changes[key] = change
        if change is not None and margin is not None:
            changes[f"{key}_ci"] = [change - margin, change + margin]
    return changes


def _change_of_hits(key: str, old: Terms, new: Terms) -> dict[str, Any]:
    outcomes = Counter(zip(old.amounts, new.amounts, strict=True))
    gained = outcomes[0, 1]
    lost = outcomes[1, 0]
    records = outcomes.total()
    return {
        key: (gained - lost) / records,
        f"{key}_ci": paired_interval(gained, lost, records),
        f"{key}_gained": gained,
        f"{key}_lost": lost,
    }


def verdict_on(
    figure: Figure, ends: list[float] | None, gained: float | None, lost: float | None
) -> Verdict:
    """Judge a paired difference by its interval. An accuracy has items `gained` and `lost`."""
    # An accuracy's interval has a width even where no item has changed.
    if ends == [0, 0] or gained == lost == 0:
        return "equal"
    if not ends or ends[0] <= 0 <= ends[1]:
        return "unclear"
    has_risen = ends[0] > 0
    return "better" if has_risen == (figure.better == "higher") else "worse"
