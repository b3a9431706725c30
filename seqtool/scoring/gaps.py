"""What a run keeps of its gaps to a sampler: the largest, and a sample that can explain them."""

from __future__ import annotations

from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from seqtool.data.tokenize.spelling import Speller
from seqtool.scoring.passages import text_of
from seqtool.types import Example, Floats, Part, ScoredRecord, total

_KEPT_GAPS = 30
_CONTEXT_TOKENS = 8
# The sample is scored twice more, so it stops at whichever of these limits it meets first.
_SAMPLE_ROLLOUTS = 256
_SAMPLE_POSITIONS = 2**14
_SAMPLE_TARGETS = 1024
_LEAST_SHARE = 64  # of the targets, for each rollout


@dataclass(slots=True)
class TokenGap:
    """A TokenGap is one token with both of its log-probs. The names are those of a token table."""

    sampler_gap: float
    dataset: str | None  # where a run has several
    index: int
    part: int | None  # where a record has several
    position: int
    context: str
    token: str
    logprob: float
    sampler_logprob: float


class SampledRollout(NamedTuple):
    example: Example
    sampler_logprobs: Floats  # [k], with NaN where the sampler gave none


class _Candidate(NamedTuple):
    priority: str
    rollout: SampledRollout


class SamplerGaps:
    """SamplerGaps takes the records of one data set in their order, in bounded memory."""

    def __init__(self) -> None:
        self.tokens = 0  # that have a sampler's log-prob
        self.total = 0.0  # of their absolute gaps
        self.largest: list[TokenGap] = []  # the worst first
        self._candidates: list[_Candidate] = []
        self._positions = 0

    def add(self, scored: ScoredRecord, line: dict[str, Any], speller: Speller | None) -> None:
        """Consider each score of a record. Its `line` of scores.jsonl says which record it is."""
        parts = scored.encoded.parts
        for number, scores in enumerate(scored.scores):
            part = parts[number]
            sampler = part.sampler_logprobs
            if sampler is None or np.isnan(sampler).all():
                continue
            known = np.flatnonzero(~np.isnan(sampler))
            gaps = np.abs(scores.logprobs - sampler)
            self.tokens += len(known)
            self.total += total(gaps[known])
            self._consider_for_sample(part, sampler)
            for position in known[np.argsort(-gaps[known], kind="stable")[:_KEPT_GAPS]].tolist():
                gap = float(gaps[position])
                if len(self.largest) == _KEPT_GAPS and gap <= self.largest[-1].sampler_gap:
                    break
                *context, token = _ids_up_to(part, position)
                entry = TokenGap(
                    sampler_gap=gap,
                    dataset=line.get("dataset"),
                    index=line["index"],
                    part=number if len(parts) > 1 else None,
                    position=position,
                    context=text_of(context, speller),
                    token=text_of([token], speller),
                    logprob=float(scores.logprobs[position]),
                    sampler_logprob=float(sampler[position]),
                )
                insort(self.largest, entry, key=_worst_first)
                del self.largest[_KEPT_GAPS:]

    def _consider_for_sample(self, part: Part, sampler: Floats) -> None:
        """Keep the rollouts whose tokens have the lowest hashes, which spreads them evenly."""
        priority = part.tokens_hash()
        candidates = self._candidates
        is_full = len(candidates) == _SAMPLE_ROLLOUTS or self._positions >= _SAMPLE_POSITIONS
        if is_full and priority >= candidates[-1].priority:
            return
        example = next(example for example in part.examples if example.num_targets)
        rollout = _shortened(SampledRollout(example, sampler), _SAMPLE_TARGETS)
        insort(candidates, _Candidate(priority, rollout), key=attrgetter("priority"))
        self._positions += len(rollout.example.tokens)
        while True:
            others = self._positions - len(candidates[-1].rollout.example.tokens)
            if len(candidates) <= _SAMPLE_ROLLOUTS and others < _SAMPLE_POSITIONS:
                break
            candidates.pop()
            self._positions = others

    def sample(self) -> list[SampledRollout]:
        """Return the starts of some rollouts, with about _SAMPLE_TARGETS targets in all."""
        share = max(_SAMPLE_TARGETS // len(self._candidates), _LEAST_SHARE)
        rollouts = []
        targets = 0
        for candidate in self._candidates:
            rollout = _shortened(candidate.rollout, share)
            rollouts.append(rollout)
            targets += len(rollout.sampler_logprobs)
            if targets >= _SAMPLE_TARGETS:
                break
        return rollouts


def largest_gaps(data_sets: Iterable[SamplerGaps]) -> list[TokenGap]:
    """Return the largest gaps of a whole run, the worst first."""
    gaps: list[TokenGap] = []
    for data_set in data_sets:
        gaps += data_set.largest
    return sorted(gaps, key=_worst_first)[:_KEPT_GAPS]


def _worst_first(gap: TokenGap) -> float:
    return -gap.sampler_gap


def _shortened(rollout: SampledRollout, most_targets: int) -> SampledRollout:
    """Copy a rollout up to its last kept target. A view would keep its whole block in memory."""
    example = rollout.example
    places = np.flatnonzero(example.targets)[:most_targets]
    end = places[-1] + 1
    start = Example(example.tokens[:end].copy(), example.targets[:end].copy())
    return SampledRollout(start, rollout.sampler_logprobs[: len(places)].copy())


def _ids_up_to(part: Part, position: int) -> list[int]:
    """Return the part's target at `position`, after the few ids that precede it."""
    for example in part.examples:
        if position < example.num_targets:
            break
        position -= example.num_targets
    place = np.flatnonzero(example.targets)[position]
    ids: list[int] = example.tokens[max(place - _CONTEXT_TOKENS, 0) : place + 1].tolist()
    return ids
