"""A data set in, scored records out, in input order, on any number of ranks.

Four threads each have a block in hand, so that the model waits for none of the others:

1. The reader reads rows. Among several ranks it also tokenises this rank's share of them.
2. The planner completes the block's records and puts their examples in pools of bounded size. Every
   rank makes the same plan of a pool, and builds the batches of its own share.
3. The caller's thread runs the model, in rounds of about half a second. It alone meets the other
   ranks: after a round they exchange stop signals, and send their scores to rank 0.
4. The writer, on rank 0, saves each round's scores and hands on each block's records.

Blocks and plans never depend on timing, so neither does a score.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from seqtool.batching.plan import CPU_BUDGET
from seqtool.batching.ranks import schedule
from seqtool.data.loader import Loader, PendingBlock
from seqtool.drafts.writer import why_no_features
from seqtool.engine.precision import wider_precision
from seqtool.errors import DataError, RunError, either
from seqtool.runtime.background import Worker, one_early, with_quick_turns
from seqtool.runtime.journal import Journal, Key
from seqtool.runtime.stop import StopFlag, Stopped
from seqtool.runtime.world import World
from seqtool.scoring.pools import Block, Pool, Work
from seqtool.scoring.runner import Fetched, Runner, fetch
from seqtool.types import Progress, ScoredRecord, Timing, TokenScores, total

T = TypeVar("T")

_ROUND_SECONDS = 0.5
_MOST_WAVES_A_ROUND = 256
_MOST_BUILT_POSITIONS = 2**20  # of a pool, ahead of the model
_PATIENCE_SECONDS = 10  # for a read that has stalled, once the pass has failed or was stopped


@dataclass
class Pipeline:
    """Scores data sets with one runner. Every rank runs a pass to its end."""

    runner: Runner
    world: World = field(default_factory=World)
    stop: StopFlag = field(default_factory=StopFlag)
    journal: Journal | None = None  # on rank 0
    watch: Callable[[Loader], Progress] = lambda loader: Progress()
    timings: dict[str, Timing] = field(default_factory=dict)  # of each data set's last pass

    def score(self, loader: Loader) -> Iterator[ScoredRecord]:
        """The records in input order on rank 0, and nothing on the other ranks."""
        with closing(self.blocks(loader, lambda block: block)) as blocks:
            for block in blocks:
                yield from block

    def write(self, loader: Loader, write: Callable[[list[ScoredRecord]], None]) -> None:
        """On rank 0, the writer's thread calls `write` with each block. Some must have targets."""
        deque(self.blocks(loader, write, needs_targets=True), maxlen=0)

    def blocks(
        self, loader: Loader, make: Callable[[list[ScoredRecord]], T], needs_targets: bool = False
    ) -> Generator[T]:
        """On rank 0, what the writer's thread has made of each block, in input order."""
        turn = threading.Lock()
        with (
            self.watch(loader) as progress,
            Worker("reader", turn, _PATIENCE_SECONDS) as reader,
            Worker("planner", turn, _PATIENCE_SECONDS) as planner,
            Worker("writer", turn, chained=True) as writer,
        ):
            one_pass = _Pass(self, loader, progress, writer)
            pending = loader.pending_blocks(self.world, one_pass.scale, reader)
            planned = (planner.ahead(one_pass.pools(block)) for block in pending)
            try:
                yield from with_quick_turns(one_pass.run(planned, make))
            finally:
                self.runner.forget_prefixes()
        if needs_targets and not one_pass.has_targets:
            source = loader.data.path or "The input"
            raise DataError(
                f"{source} has no token to score. `seqtool collate-check` shows why not."
            )


class _Report(NamedTuple):
    """What a rank tells all the others after a round."""

    seconds: float
    signal_number: int
    tokens: int
    logprob: float
    # The first record with NaN or infinity, and whether the model's own log-probs are finite there.
    broken: tuple[int, bool] | None


class _Pass:
    """One data set's way through a Pipeline."""

    def __init__(
        self, pipeline: Pipeline, loader: Loader, progress: Progress, writer: Worker
    ) -> None:
        self._runner, self._world, self._stop = pipeline.runner, pipeline.world, pipeline.stop
        self._journal, self._loader = pipeline.journal, loader
        self._progress, self._writer = progress, writer
        world, runner = self._world, self._runner
        self._timing = pipeline.timings[loader.name] = Timing(ranks=world.size)
        self._group, self._peer = divmod(world.rank, runner.engine.sp_degree)
        self._groups = world.size // runner.engine.sp_degree
        # A block should make several batches for each rank.
        self.scale = self._groups * max(1, min(runner.batching.max_tokens // (4 * CPU_BUDGET), 16))
        self.has_targets = False
        self._since = time.perf_counter()  # when the work began that no Timing has counted yet
        self._waves = 1  # in the next round
        self._saving: Future[None] | None = None
        self._last_saved = world.from_main(
            self._journal.last_record(loader.name) if self._journal else -1
        )
        if runner.drafts is not None:
            runner.drafts.begin(loader.name)

    def pools(self, pending: PendingBlock) -> Iterator[Pool]:
        """On the planner's thread. A pool that may have saved scores is left unplanned."""
        records = pending()
        for record in records if self._runner.drafts is not None else ():
            record.error = record.error or why_no_features(record)
        for pool in Block(records, self._loader.data.on_error == "skip").pools(self.scale):
            if not pool.keys or min(pool.keys)[0] > self._last_saved:
                pool.work = self._planned(pool, range(len(pool.keys)))
            yield pool

    def _planned(self, pool: Pool, places: Sequence[int]) -> Work:
        examples, runner = [pool.examples[place] for place in places], self._runner
        waves = schedule(examples, runner.batching, self._groups, runner.engine.sharded)
        plans = [plan for wave in waves for plan in wave[self._group]]
        # Overlapping windows can have far more positions than their rows have bytes.
        room = min(2 * pool.block.size, _MOST_BUILT_POSITIONS)
        records = [pool.keys[place][0] for place in places]
        return Work(places, records, examples, waves, plans, runner.build(plans, examples, room))

    def run(
        self, blocks: Iterable[Iterator[Pool]], make: Callable[[list[ScoredRecord]], T]
    ) -> Iterator[T]:
        made: deque[Future[T]] = deque()
        some_good = False
        try:
            for pools in one_early(blocks):
                for pool in pools:
                    self._score(pool)
                block, some_good = pool.block, some_good or pool.block.some_good
                if self._world.is_main:
                    made.append(self._writer.submit(_made, make, block))
                if block.bad is not None:  # what comes before it is still scored, and saved
                    self._catch_up()
                    skip = ", or add data.on_error=skip to go on without it" if some_good else ""
                    place, cause = block.bad.row.place, block.bad.error
                    raise DataError(f"{place}: {cause}\nMend the record{skip}.")
                with self._world.at_own_pace():
                    ready = [made.popleft().result()] if len(made) > 1 else []
                self._count_time()
                yield from ready
                self._since = time.perf_counter()
            # No batch follows, so `Runner.lending_model` has nothing to guard for the last lines.
            self._runner.forget_prefixes()
            self._catch_up()
            self._count_time()
        except Exception:
            # What was scored is saved and handed on. A fault in that came first, and is raised.
            yield from (future.result() for future in made)
            self._writer.submit(lambda: None).result()
            raise
        yield from (future.result() for future in made)

    def _catch_up(self) -> None:
        """No rank goes on before rank 0 has written all that was scored."""
        with self._world.at_own_pace():
            self._writer.submit(lambda: None).result()

    def _count_time(self) -> None:
        started, self._since = self._since, time.perf_counter()
        self._timing.total_seconds += self._since - started

    def _score(self, pool: Pool) -> None:
        block, timing = pool.block, self._timing
        self.has_targets = self.has_targets or block.targets > 0
        if not block.targets:
            self._progress.advance({"tokens": 0, "logprob": 0.0, "size": block.size, "saved": True})
        work = pool.work or self._planned(pool, self._restore(pool))
        timing.data_seconds += time.perf_counter() - self._since
        launches = self._runner.launch(
            work.plans, work.built, work.examples, work.records, self._progress
        )
        waves = work.waves
        while True:
            now, waves = waves[: self._waves], waves[self._waves :]
            started = time.perf_counter()
            found = fetch(islice(launches, sum(len(wave[self._group]) for wave in now)))
            self._end_round(pool, work, None if self._peer else found, len(now), started)
            if not waves:
                break
        if self._world.is_main:
            self._writer.submit(block.keep, pool)
        timing.batches += sum(p is not None for wave in work.waves for own in wave for p in own)
        timing.sequences += len(work.examples)
        self._count_time()

    def _restore(self, pool: Pool) -> list[int]:
        """Rank 0 puts saved scores in the pool. All ranks learn which places lack one."""
        saved: dict[Key, TokenScores] = {}
        if self._journal is not None:
            wanted = dict(zip(pool.keys, pool.examples, strict=True))
            saved = self._journal.restore(self._loader.name, wanted)
        if (drafts := self._runner.drafts) is not None:  # a record's features may have been removed
            saved = {key: found for key, found in saved.items() if drafts.holds(key[0])}
        if saved:
            pool.scores = list(map(saved.get, pool.keys))
            logprobs = np.concatenate([found.logprobs for found in saved.values()])
            self._advance(pool.block, len(logprobs), total(logprobs), saved=True)
        lacking = self._world.from_main(np.array([key not in saved for key in pool.keys]))
        return list(np.flatnonzero(lacking).tolist())

    def _end_round(
        self, pool: Pool, work: Work, found: Fetched | None, waves: int, started: float
    ) -> None:
        """Meet the other ranks, and have the round saved. Raises Stopped only once it is."""
        seconds, world = time.perf_counter() - started, self._world
        if self._saving is not None:  # so that a kill loses no more than two rounds
            with nullcontext() if self._saving.done() else world.busy():
                self._saving.result()
        reports = world.gather(_Report(seconds, self._stop.signal_number, *_sums(found, work)))
        if broken := [report.broken for report in reports if report.broken is not None]:
            self._catch_up()
            raise self._not_finite(pool.block, *min(broken))
        shares = world.to_main(found) if waves else []
        if world.is_main:
            self._saving = self._writer.submit(self._save, pool, work, shares)
        if waves:
            slowest = max(1e-6, *(report.seconds for report in reports))
            fitting = int(waves * _ROUND_SECONDS / slowest)
            self._waves = max(1, min(fitting, 2 * self._waves, _MOST_WAVES_A_ROUND))
            tokens = sum(report.tokens for report in reports)
            self._advance(pool.block, tokens, sum(report.logprob for report in reports))
            self._timing.tokens += tokens
        if signal_number := max(report.signal_number for report in reports):
            self._catch_up()
            raise Stopped(signal_number)

    def _advance(self, block: Block, tokens: int, logprob: float, saved: bool = False) -> None:
        size = tokens * block.size / block.targets
        self._progress.advance({"tokens": tokens, "logprob": logprob, "size": size, "saved": saved})

    def _save(self, pool: Pool, work: Work, shares: list[Fetched | None]) -> None:
        """On the writer's thread."""
        done = []
        for share in filter(None, shares):
            for member, scores in share.by_example():
                place = work.places[member]
                pool.scores[place] = scores
                done.append((pool.keys[place], pool.examples[place], scores))
        if self._journal is not None and done:
            self._journal.save(self._loader.name, done)

    def _not_finite(self, block: Block, index: int, model_is_finite: bool) -> RunError:
        record = next(record for record in block.records if record.row.index == index)
        engine, who, prefix = self._runner.engine, "model", ""
        if self._runner.reference is not None and model_is_finite:
            engine, who, prefix = self._runner.reference, "reference", "reference."
        precision = engine.backbone.precision
        wider = [
            prefix + each for each in wider_precision(precision.compute, engine.backbone.device)
        ]
        advice = f"Try {either(wider)}." if wider else f"Check the {who}'s weights."
        return RunError(
            f"{record.row.place}: the {who} gives NaN or infinity in {precision.name}, "
            f"on this record or one in its batch. {advice}"
        )


def _made(make: Callable[[list[ScoredRecord]], T], block: Block) -> T:
    return make(block.scored())


def _sums(found: Fetched | None, work: Work) -> tuple[int, float, tuple[int, bool] | None]:
    """The last three fields of a _Report."""
    if found is None:
        return 0, 0.0, None
    logprobs, kl = found.columns["logprobs"], found.columns.get("kl")
    logprob = total(logprobs)
    if math.isfinite(logprob) and (kl is None or np.isfinite(kl).all()):
        return len(logprobs), logprob, None
    records = np.array(work.records)[found.members].repeat(found.counts)
    finite = np.isfinite(logprobs)
    first = records[~(finite if kl is None else finite & np.isfinite(kl))].min()
    return len(logprobs), logprob, (int(first), bool(finite[records == first].all()))
