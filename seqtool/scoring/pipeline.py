"""A data set in, scored records out, in input order, on any number of ranks.

For each block:

1. The loader gives every rank its tokenised records. Their examples go on in pools of bounded size,
   of which an ordinary block makes one.
2. Scores that an earlier run saved are looked up.
3. Every rank makes the same plan of the rest, and runs its share in rounds of about half a second.
4. After a round the ranks exchange their scores and stop signals, and rank 0 saves them.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice
from operator import itemgetter

import numpy as np

from seqtool.batching.plan import CPU_BUDGET, in_pools
from seqtool.batching.ranks import Wave, schedule
from seqtool.data.loader import Loader
from seqtool.drafts.writer import why_no_features
from seqtool.engine.precision import wider_precision
from seqtool.errors import DataError, RunError, either
from seqtool.runtime.journal import Journal, Key
from seqtool.runtime.stop import StopFlag, Stopped
from seqtool.runtime.world import World
from seqtool.scoring.runner import Launched, Runner, fetch
from seqtool.types import EncodedRecord, Example, Part, Progress, ScoredRecord, Timing, TokenScores

_ROUND_SECONDS = 0.5
_MOST_WAVES_A_ROUND = 64


@dataclass
class Pipeline:
    """Scores data sets with one runner. Every rank runs a pass to its end."""

    runner: Runner
    world: World = field(default_factory=World)
    stop: StopFlag = field(default_factory=StopFlag)
    journal: Journal | None = None  # on rank 0
    watch: Callable[[Loader], Progress] = lambda loader: Progress()
    timings: dict[str, Timing] = field(default_factory=dict)  # of each data set's last pass

    def __post_init__(self) -> None:
        self._group, self._peer = divmod(self.world.rank, self.runner.engine.sp_degree)
        self._groups = self.world.size // self.runner.engine.sp_degree
        self._waves = 1
        self._since = 0.0  # when the work began that no Timing has counted yet

    def score(self, loader: Loader, needs_targets: bool = False) -> Iterator[ScoredRecord]:
        """The records in input order on rank 0, and nothing on the other ranks."""
        # A block should make several batches for each rank.
        scale = self._groups * max(1, min(self.runner.batching.max_tokens // (4 * CPU_BUDGET), 16))
        self.timings[loader.name], self._waves = Timing(ranks=self.world.size), 1
        skips, some_good = loader.data.on_error == "skip", False
        self._since = time.perf_counter()
        self.runner.forget_prefixes()
        if self.runner.drafts is not None:
            self.runner.drafts.begin(loader.name)
        with self.watch(loader) as progress:
            for records in loader.blocks(self.world, scale):
                for record in records if self.runner.drafts is not None else ():
                    record.error = record.error or why_no_features(record)
                some_good = some_good or any(record.error is None for record in records)
                bad = None if skips else next((r for r in records if r.error), None)
                if bad is not None:  # what comes before it is still scored, and saved
                    records = records[: records.index(bad)]
                scores = self._score_block(loader.name, records, scale, progress)
                needs_targets = needs_targets and not scores
                if self.world.is_main:
                    yield from (_assemble(record, scores) for record in records)
                if bad is not None:
                    skip = ", or add data.on_error=skip to go on without it" if some_good else ""
                    raise DataError(f"{bad.row.place}: {bad.error}\nMend the record{skip}.")
                self._since = time.perf_counter()
        if self.world.from_main(needs_targets):
            source = loader.data.path or "The input"
            raise DataError(
                f"{source} has no token to score. `seqtool collate-check` shows why not."
            )

    def _score_block(
        self, name: str, records: list[EncodedRecord], scale: int, progress: Progress
    ) -> dict[Part, list[TokenScores]]:
        """For each part that has targets, its scores from each pool."""
        size = sum(record.row.size for record in records)
        targets = sum(p.num_targets for r in records if r.error is None for p in r.parts)
        if not targets:
            progress.advance({"tokens": 0, "logprob": 0.0, "size": size, "saved": True})
        by_part = defaultdict(list)
        for pool in in_pools(_with_targets(records), itemgetter(1), scale):
            wanted = {key: example for key, example, _ in pool}
            scores = self._score_pool(name, records, wanted, size / max(targets, 1), progress)
            for part, own in groupby(pool, itemgetter(2)) if self.world.is_main else ():
                by_part[part].append(TokenScores.join([scores[key] for key, _, _ in own]))
        return by_part

    def _score_pool(
        self,
        name: str,
        records: list[EncodedRecord],
        wanted: dict[Key, Example],
        bytes_a_target: float,
        progress: Progress,
    ) -> dict[Key, TokenScores]:
        timing = self.timings[name]
        scores = self.journal.restore(name, wanted) if self.journal else {}
        if (drafts := self.runner.drafts) is not None:  # a record's features may have been removed
            scores = {key: found for key, found in scores.items() if drafts.holds(key[0])}
        restored = self.world.from_main(set(scores))
        keys = [key for key in wanted if key not in restored]
        examples = [wanted[key] for key in keys]
        waves = schedule(examples, self.runner.batching, self._groups, self.runner.engine.sharded)
        timing.data_seconds += time.perf_counter() - self._since

        if scores:
            tokens, logprob = _sums(scores.values())
            size = tokens * bytes_a_target
            progress.advance({"tokens": tokens, "logprob": logprob, "size": size, "saved": True})
        mine = [plan for wave in waves for plan in wave[self._group]]
        launches = self.runner.launch(mine, examples, [key[0] for key in keys], progress)
        for done in self._rounds(waves, launches):
            tokens, logprob = _sums(done.values())
            if not np.isfinite(logprob):
                raise self._not_finite(records, {keys[i]: s for i, s in done.items()})
            if self.journal is not None:
                entries = ((keys[i], examples[i], s) for i, s in done.items())
                self.journal.save(name, entries)
            scores.update((keys[index], found) for index, found in done.items())
            size = tokens * bytes_a_target
            progress.advance({"tokens": tokens, "logprob": logprob, "size": size})
            timing.tokens += tokens
        timing.batches += sum(p is not None for wave in waves for share in wave for p in share)
        timing.sequences += len(examples)
        started, self._since = self._since, time.perf_counter()
        timing.total_seconds += self._since - started
        return scores

    def _rounds(
        self, waves: list[Wave], launches: Iterator[list[Launched]]
    ) -> Iterator[dict[int, TokenScores]]:
        """What all ranks finished in each round. The caller saves it before a stop is raised."""
        while True:
            now, waves = waves[: self._waves], waves[self._waves :]
            started = time.perf_counter()
            found = fetch(islice(launches, sum(len(wave[self._group]) for wave in now)))
            report = ({} if self._peer else found, time.perf_counter() - started)
            shares, seconds, signals = zip(
                *self.world.gather((*report, self.stop.signal_number)), strict=True
            )
            if now:
                fitting = int(len(now) * _ROUND_SECONDS / max(*seconds, 1e-6))
                self._waves = max(1, min(fitting, 2 * self._waves, _MOST_WAVES_A_ROUND))
                yield {index: scores for share in shares for index, scores in share.items()}
            if any(signals):
                raise Stopped(max(signals))
            if not waves:
                return

    def _not_finite(self, records: list[EncodedRecord], done: dict[Key, TokenScores]) -> RunError:
        index = min(key[0] for key, found in done.items() if not np.isfinite(_sums([found])[1]))
        record = next(record for record in records if record.row.index == index)
        ours = (found.logprobs for key, found in done.items() if key[0] == index)
        engine, who, prefix = self.runner.engine, "model", ""
        if self.runner.reference is not None and all(np.isfinite(each).all() for each in ours):
            engine, who, prefix = self.runner.reference, "reference", "reference."
        precision = engine.backbone.precision
        wider = [
            prefix + each for each in wider_precision(precision.compute, engine.backbone.device)
        ]
        advice = f"Try {either(wider)}." if wider else f"Check the {who}'s weights."
        return RunError(
            f"{record.row.place}: the {who} gives NaN or infinity in {precision.name}, "
            f"on this record or one in its batch. {advice}"
        )


def _with_targets(records: list[EncodedRecord]) -> Iterator[tuple[Key, Example, Part]]:
    for record in (record for record in records if record.error is None):
        number = 0
        for part in record.parts:
            for example in part.examples:
                if example.num_targets:
                    yield (record.row.index, number), example, part
                number += 1


def _sums(scores: Iterable[TokenScores]) -> tuple[int, float]:
    """The count and sum of the log-probs. The sum is NaN if a reference's is not finite."""
    joined = TokenScores.join(list(scores))
    broken = joined.kl is not None and not np.isfinite(joined.kl).all()
    return len(joined.logprobs), np.nan if broken else float(joined.logprobs.sum(dtype=np.float64))


def _assemble(record: EncodedRecord, scores: dict[Part, list[TokenScores]]) -> ScoredRecord:
    parts = record.parts if record.error is None else []
    return ScoredRecord(record, [TokenScores.join(scores.pop(part, [])) for part in parts])
