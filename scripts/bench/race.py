"""One workload's race: heats choose the peers' batch sizes, then the timed runs alternate."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from scripts.bench.markdown import progress
from scripts.bench.processes import Worker
from scripts.bench.records import Record, Request, length, requests_of, sorted_batches


@dataclass(frozen=True)
class Rules:
    repeats: int
    batch_sizes: Sequence[int]
    finalists: int  # how many of the heats' fastest peers run the whole workload
    heat_tokens: int = 800  # the least that a heat runs
    tolerance: float = 1e-4  # on a request's log-prob, for each of its targets


@dataclass
class Entry:
    """One tool on one workload."""

    tool: str
    heats: dict[int, float] = field(default_factory=dict)  # batch size -> projected seconds
    seconds: list[float] = field(default_factory=list)
    gap: float = 0.0  # the largest difference from seqtool, a target

    @property
    def batch_size(self) -> int:
        return min(self.heats, key=self.heats.__getitem__)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass
class Result:
    requests: list[Request]
    scores: list[float]
    seqtool: Entry
    peers: list[Entry]
    multiply_adds: int
    matmul_rates: list[float]  # one just before each of seqtool's runs

    @property
    def floor_share(self) -> float:
        runs = zip(self.matmul_rates, self.seqtool.seconds, strict=True)
        return statistics.median(self.multiply_adds / rate / seconds for rate, seconds in runs)

    @property
    def fastest_peer(self) -> Entry | None:
        return min((p for p in self.peers if p.seconds), key=lambda p: p.median, default=None)


def check_scores(
    tool: str, requests: list[Request], scores: list[float], expected: list[float], tolerance: float
) -> float:
    """The largest difference a target. One above the tolerance ends the benchmark."""
    gaps = [abs(a - b) / len(r[1]) for r, a, b in zip(requests, scores, expected, strict=True)]
    for index, gap in enumerate(gaps):
        if not gap <= tolerance:
            raise SystemExit(
                f"Scores differ: {tool} gives {scores[index]} and seqtool {expected[index]}, over "
                f"{len(requests[index][1])} targets. At most {tolerance} a target is allowed."
            )
    return max(gaps)


def warm_up(worker: Worker) -> None:
    record: Record = {"prompt_ids": [1], "completion_ids": [list(range(2, 130))]}
    worker.call(
        "score", records=[record], **({} if worker.name == "seqtool" else {"batch_size": 1})
    )


def race(records: list[Record], seqtool: Worker, peers: list[Worker], rules: Rules) -> Result:
    requests = requests_of(records)
    needed, _ = seqtool.call("multiply_adds", records=records)
    rates = [seqtool.call("matmul_rate")[0]]
    scores, seconds = seqtool.call("score", records=records)
    ours = Entry("seqtool", seconds=[seconds])
    entries = {peer: _heats(peer, requests, scores, rules) for peer in peers}
    finalists = sorted(peers, key=lambda peer: min(entries[peer].heats.values()))[: rules.finalists]

    def run(worker: Worker, entry: Entry, **settings: int) -> None:
        measured, seconds = worker.call("score", records=records, **settings)
        entry.seconds.append(seconds)
        gap = check_scores(entry.tool, requests, measured, scores, rules.tolerance)
        entry.gap = max(entry.gap, gap)
        progress(f"{entry.tool}: {seconds:.2f} s")

    for repeat in range(rules.repeats):
        if repeat:
            rates.append(seqtool.call("matmul_rate")[0])
            run(seqtool, ours)
        for peer in finalists:
            run(peer, entries[peer], batch_size=entries[peer].batch_size)
    return Result(requests, scores, ours, list(entries.values()), needed, rates)


def _heats(peer: Worker, requests: list[Request], scores: list[float], rules: Rules) -> Entry:
    """Try each batch size on a sample, until one is slower than the one before.

    The sample's time is scaled to the workload by padded tokens, so padding counts in full.
    """
    entry = Entry(peer.name)
    for size in sorted({min(size, len(requests)) for size in rules.batch_sizes}):
        batches = sorted_batches(requests, size)
        sample: list[list[int]] = []
        middle = (len(batches) - 1) // 2
        for number in sorted(range(len(batches)), key=lambda number: abs(number - middle)):
            if _padded(requests, sample) < rules.heat_tokens:
                sample.append(batches[number])
        indices = [index for batch in sample for index in batch]
        chosen = [requests[index] for index in indices]
        records = [{"prompt_ids": context, "completion_ids": [ids]} for context, ids in chosen]
        measured, seconds = peer.call("score", records=records, batch_size=size)
        gap = check_scores(
            peer.name, chosen, measured, [scores[i] for i in indices], rules.tolerance
        )
        entry.gap = max(entry.gap, gap)
        entry.heats[size] = seconds * _padded(requests, batches) / _padded(requests, sample)
        progress(f"{peer.name}, heat at batch size {size}: {entry.heats[size]:.2f} s projected")
        if entry.batch_size != size:
            break
    return entry


def _padded(requests: list[Request], batches: list[list[int]]) -> int:
    return sum(len(batch) * length(requests[batch[0]]) for batch in batches)
