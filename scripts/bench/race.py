"""One workload's race: heats choose the peers and their batch sizes, then timed runs alternate."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from scripts.bench.markdown import progress
from scripts.bench.peers import ENGINES
from scripts.bench.processes import Worker
from scripts.bench.records import Record, Request, length, requests_of, sorted_batches

FAR_BEHIND = 10  # A peer that takes this many times seqtool's time runs only once.
_HOPELESS = 1.5  # A peer that takes this many times a finalist's time tries no larger batch.
_TIE = 1.1  # Heats cannot tell apart peers that are this close, so all of those are timed in full.
_FULL_BATCH = 1000  # With this many tokens in a batch, a CPU gains nothing from more.


@dataclass(frozen=True)
class Rules:
    repeats: int
    batch_sizes: Sequence[int]
    finalists: int  # how many of the heats' fastest peers run the whole workload, at least
    heat_tokens: int = 800  # the least that a heat runs
    tolerance: float = 1e-4  # on a request's log-prob, for each of its targets


@dataclass
class Entry:
    """One tool on one workload."""

    tool: str
    heats: dict[int, float] = field(default_factory=dict)  # batch size -> projected seconds
    seconds: list[float] = field(default_factory=list)
    gap: float = 0.0  # the largest difference from seqtool, a target
    admitted: bool = True

    @property
    def batch_size(self) -> int:
        return min(self.heats, key=self.heats.__getitem__)

    @property
    def projected(self) -> float:
        return min(self.heats.values())

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def check(
        self, requests: list[Request], scores: list[float], expected: list[float], tolerance: float
    ) -> None:
        """An engine that disagrees leaves the race. Any other tool ends the benchmark."""
        if self.tool in ENGINES:
            gap = max(_gaps(requests, scores, expected))
            self.admitted = self.admitted and gap <= tolerance
        else:
            gap = check_scores(self.tool, requests, scores, expected, tolerance)
        self.gap = max(self.gap, gap)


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
        timed = [peer for peer in self.peers if peer.seconds and peer.admitted]
        return min(timed, key=lambda peer: peer.median, default=None)


def check_scores(
    tool: str, requests: list[Request], scores: list[float], expected: list[float], tolerance: float
) -> float:
    """The largest difference a target. One above the tolerance ends the benchmark."""
    gaps = _gaps(requests, scores, expected)
    for index, gap in enumerate(gaps):
        if gap > tolerance:
            raise SystemExit(
                f"Scores differ: {tool} gives {scores[index]} and seqtool {expected[index]}, over "
                f"{len(requests[index][1])} targets. At most {tolerance} a target is allowed."
            )
    return max(gaps)


def _gaps(requests: list[Request], scores: list[float], expected: list[float]) -> list[float]:
    gaps = []
    for (_, targets), score, expected_score in zip(requests, scores, expected, strict=True):
        gap = abs(score - expected_score) / len(targets)
        gaps.append(math.inf if math.isnan(gap) else gap)
    return gaps


def warm_up(worker: Worker) -> None:
    record: Record = {"prompt_ids": [1], "completion_ids": [list(range(2, 130))]}
    settings = {} if worker.name == "seqtool" else {"batch_size": 1}
    worker.call("score", records=[record] * worker.streams, **settings)


def race(
    model: str,
    records: list[Record],
    seqtool: Worker,
    peers: list[Worker],
    floor: Worker,
    rules: Rules,
) -> Result:
    requests = requests_of(records)
    needed, _ = floor.call("multiply_adds", model=model, records=records)
    rates = [floor.call("matmul_rate")[0]]
    scores, seconds = seqtool.call("score", records=records)
    ours = Entry("seqtool", seconds=[seconds])
    entries = _heats(peers, requests, scores, rules)
    finalists = _finalists(entries, ours, rules)

    def run(worker: Worker, entry: Entry, **settings: int) -> None:
        measured, seconds = worker.call("score", records=records, **settings)
        entry.seconds.append(seconds)
        entry.check(requests, measured, scores, rules.tolerance)
        progress(f"{entry.tool}: {seconds:.2f} s")

    for repeat in range(rules.repeats):
        if repeat:
            rates.append(floor.call("matmul_rate")[0])
            run(seqtool, ours)
        for peer in finalists:
            entry = entries[peer]
            if not entry.seconds or entry.median < FAR_BEHIND * ours.median:
                run(peer, entry, batch_size=entry.batch_size)
        if not all(entries[peer].admitted for peer in finalists):
            finalists = _finalists(entries, ours, rules)
    return Result(requests, scores, ours, list(entries.values()), needed, rates)


def _ranking(entries: dict[Worker, Entry]) -> list[Worker]:
    """The admitted peers, fastest first."""
    admitted = [peer for peer, entry in entries.items() if entry.admitted]
    return sorted(admitted, key=lambda peer: entries[peer].projected)


def _finalists(entries: dict[Worker, Entry], ours: Entry, rules: Rules) -> list[Worker]:
    ranking = _ranking(entries)
    finalists = ranking[: rules.finalists]
    for peer in ranking[rules.finalists :]:
        projected = entries[peer].projected
        is_tied = projected <= _TIE * entries[ranking[0]].projected
        if is_tied and projected < FAR_BEHIND * ours.median:
            finalists.append(peer)
    return finalists


def _heats(
    peers: list[Worker], requests: list[Request], scores: list[float], rules: Rules
) -> dict[Worker, Entry]:
    """Try the batch sizes in turn. A peer goes on while it gains, and could still be a finalist."""
    entries = {peer: Entry(peer.name) for peer in peers}
    contenders = peers
    for size in sorted({min(size, len(requests)) for size in rules.batch_sizes}):
        batches = sorted_batches(requests, size)
        for peer in contenders:
            _heat(peer, entries[peer], requests, scores, size, rules)
        ranking = _ranking(entries)
        if not ranking or _padded(requests, batches) >= _FULL_BATCH * len(batches):
            break
        last_finalist = ranking[: rules.finalists][-1]
        limit = _HOPELESS * entries[last_finalist].projected
        contenders = []
        for peer in ranking:
            if entries[peer].batch_size == size and entries[peer].projected <= limit:
                contenders.append(peer)
    return entries


def _heat(
    peer: Worker,
    entry: Entry,
    requests: list[Request],
    scores: list[float],
    size: int,
    rules: Rules,
) -> None:
    """Time the middle batches, and scale by padded tokens, so that padding counts in full."""
    batches = sorted_batches(requests, size)
    sample: list[list[int]] = []
    middle = (len(batches) - 1) // 2
    for number in sorted(range(len(batches)), key=lambda number: abs(number - middle)):
        leaves_a_stream_idle = len(sample) % peer.streams != 0
        if _padded(requests, sample) < rules.heat_tokens or leaves_a_stream_idle:
            sample.append(batches[number])
    indices = [index for batch in sample for index in batch]
    chosen = [requests[index] for index in indices]
    records = [{"prompt_ids": context, "completion_ids": [ids]} for context, ids in chosen]
    if peer.name.startswith("openvino"):  # It builds kernels and buffers for each new shape.
        peer.call("score", records=records, batch_size=size)
    measured, seconds = peer.call("score", records=records, batch_size=size)
    entry.check(chosen, measured, [scores[index] for index in indices], rules.tolerance)
    entry.heats[size] = seconds * _padded(requests, batches) / _padded(requests, sample)
    progress(f"{peer.name}, heat at batch size {size}: {entry.heats[size]:.2f} s projected")


def _padded(requests: list[Request], batches: list[list[int]]) -> int:
    return sum(len(batch) * length(requests[batch[0]]) for batch in batches)
