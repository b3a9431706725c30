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

import gc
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

from seqtool.batching.plan import CPU_BUDGET, Plan
from seqtool.batching.ranks import schedule
from seqtool.data.loader import Loader, PendingBlock
from seqtool.drafts.writer import why_no_features
from seqtool.engine.head import HEAD_INPUTS
from seqtool.engine.precision import wider_precision
from seqtool.errors import DataError, RunError, either
from seqtool.runs.head_inputs import HeadInputWriter
from seqtool.runs.journal import Journal, Key
from seqtool.runtime.background import Worker, with_lookahead, with_short_switch_interval
from seqtool.runtime.stop import StopFlag, Stopped
from seqtool.runtime.world import World
from seqtool.scoring.forecast import Forecast
from seqtool.scoring.pools import Block, Pool, Work
from seqtool.scoring.runner import Fetched, Runner, fetch
from seqtool.types import EncodedRecord, Progress, ScoredRecord, Timing, TokenScores, total

T = TypeVar("T")

_ROUND_SECONDS = 0.5
_MAX_WAVES_PER_ROUND = 256
# The planner builds a pool's batches ahead of the model until they have this many positions.
_MAX_BUILT_POSITIONS = 2**20
# Once a pass has failed or was stopped, a read that has stalled is awaited for this long.
_PATIENCE_SECONDS = 10
_OBJECTS_PER_RECORD = 32  # at most, of a short record, that the garbage collector counts


@dataclass
class Pipeline:
    """A pipeline scores data sets with one runner. Every rank runs a pass to its end."""

    runner: Runner
    world: World = field(default_factory=World)
    stop: StopFlag = field(default_factory=StopFlag)
    journal: Journal | None = None  # on rank 0
    watch: Callable[[Loader], Progress] = lambda loader: Progress()
    timings: dict[str, Timing] = field(default_factory=dict)  # of each data set's last pass
    head_inputs: HeadInputWriter | None = None  # on rank 0, while a reference is being stored
    owns_process: bool = False  # as a command does, which may therefore tune the garbage collector

    def score(self, loader: Loader) -> Iterator[ScoredRecord]:
        """Yield the scored records in input order on rank 0, and nothing on the other ranks."""
        with closing(self.blocks(loader, lambda block: block)) as blocks:
            for block in blocks:
                yield from block

    def write(self, loader: Loader, write: Callable[[list[ScoredRecord]], None]) -> None:
        """Score a data set, which must have a target.

        On rank 0, the writer's thread calls `write` with each block.
        """
        for _ in self.blocks(loader, write, needs_targets=True):
            pass

    def blocks(
        self, loader: Loader, make: Callable[[list[ScoredRecord]], T], needs_targets: bool = False
    ) -> Generator[T]:
        """Yield on rank 0, in input order, what `make` returns for each block.

        `make` runs on the writer's thread.
        """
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
                yield from with_short_switch_interval(one_pass.run(planned, make))
            finally:
                one_pass.space_collections(records=0)
                self.runner.forget_prefixes()
        if needs_targets and not one_pass.has_targets:
            source = loader.data.path or "The input"
            raise DataError(
                f"{source} has no token to score. `seqtool collate-check` shows why not."
            )


class _Report(NamedTuple):
    """A report is what a rank tells all the others after a round."""

    seconds: float
    signal_number: int
    tokens: int
    logprob: float
    # The first record with NaN or infinity, and whether the model's own log-probs are finite there.
    broken: tuple[int, bool] | None


class _Pass:
    """A pass takes one data set through a Pipeline."""

    def __init__(
        self, pipeline: Pipeline, loader: Loader, progress: Progress, writer: Worker
    ) -> None:
        runner, world = pipeline.runner, pipeline.world
        self._runner = runner
        self._world = world
        self._stop = pipeline.stop
        self._journal = pipeline.journal
        self._head_inputs = pipeline.head_inputs
        self._loader = loader
        self._progress = progress
        self._writer = writer
        self._timing = Timing(ranks=world.size)
        pipeline.timings[loader.name] = self._timing
        # The ranks of one sequence-parallel group run the same batches.
        self._group, self._rank_in_group = divmod(world.rank, runner.engine.sp_degree)
        self._num_groups = world.size // runner.engine.sp_degree
        # A block should make several batches for each rank.
        scale_per_group = max(1, min(runner.batching.max_tokens // (4 * CPU_BUDGET), 16))
        self.scale = self._num_groups * scale_per_group
        self.has_targets = False
        # This is 0 if the collector is switched off, or is not ours to tune.
        self._gc_threshold = gc.get_threshold()[0] if pipeline.owns_process else 0
        self._since = time.perf_counter()  # when the work began that no Timing has counted yet
        self._waves_per_round = 1
        self._saving: Future[None] | None = None
        self._last_saved = world.from_main(
            self._journal.last_record(loader.name) if self._journal else -1
        )
        self._forecast = Forecast(runner.engines, loader, world)
        if runner.drafts is not None:
            runner.drafts.begin(loader.name)

    def pools(self, pending: PendingBlock) -> Iterator[Pool]:
        """Yield a block's pools, planned. This runs on the planner's thread.

        A pool that may have saved scores is left unplanned. Only rank 0 has the journal, and only
        the caller's thread may ask it which examples are left.
        """
        records = pending()
        if self._runner.drafts is not None:
            for record in records:
                record.error = record.error or why_no_features(record)
        block = Block(records, skip_bad=self._loader.data.on_error == "skip")
        for pool in block.pools(self.scale):
            if not pool.keys or min(pool.keys)[0] > self._last_saved:
                pool.work = self._planned(pool, range(len(pool.keys)))
            yield pool

    def _planned(self, pool: Pool, places: Sequence[int]) -> Work:
        """Plan the examples at `places` in the pool, and build this rank's first batches."""
        runner = self._runner
        examples = [pool.examples[place] for place in places]
        waves = schedule(examples, runner.batching, self._num_groups, runner.engine.sharded)
        plans: list[Plan | None] = []
        for wave in waves:
            plans += wave[self._group]
        # Overlapping windows can have far more positions than their rows have bytes.
        max_positions = min(2 * pool.block.size, _MAX_BUILT_POSITIONS)
        records = [pool.keys[place][0] for place in places]
        built = runner.build(plans, examples, max_positions)
        return Work(places, records, examples, waves, plans, built)

    def run(
        self, blocks: Iterable[Iterator[Pool]], make: Callable[[list[ScoredRecord]], T]
    ) -> Iterator[T]:
        """Score each block's pools, and yield on rank 0 what `make` returns for the block."""
        made: deque[Future[T]] = deque()
        some_good = False
        try:
            for pools in with_lookahead(blocks):
                for pool in pools:
                    self.space_collections(len(pool.block.records))
                    self._score(pool)
                block = pool.block  # Every block has at least one pool.
                some_good = some_good or block.some_good
                if self._world.is_main:
                    made.append(self._writer.submit(_make_from_scores, make, block))
                if block.bad is not None:
                    # What comes before the bad record is still scored, and saved.
                    self._catch_up()
                    raise _bad_record_error(block.bad, some_good)
                # The newest block stays with the writer, which works on it while the model goes on.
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
            for future in made:
                yield future.result()
            self._wait_for_writer()
            raise
        for future in made:
            yield future.result()

    def space_collections(self, records: int) -> None:
        """Collect garbage at most once in a block of `records`, whose objects die together."""
        if self._gc_threshold:
            gc.set_threshold(max(self._gc_threshold, records * _OBJECTS_PER_RECORD))

    def _wait_for_writer(self) -> None:
        """Wait until the writer has done all its tasks, and raise the error of one that failed."""
        self._writer.submit(lambda: None).result()

    def _catch_up(self) -> None:
        """No rank goes on before rank 0 has written all that was scored."""
        with self._world.at_own_pace():
            self._wait_for_writer()

    def _count_time(self) -> None:
        now = time.perf_counter()
        self._timing.total_seconds += now - self._since
        self._since = now

    def _score(self, pool: Pool) -> None:
        """Run the pool's examples that have no saved scores, in at least one round."""
        block, timing = pool.block, self._timing
        if block.targets:
            self.has_targets = True
        else:
            self._progress.advance({"tokens": 0, "logprob": 0.0, "size": block.size, "saved": True})
        work = pool.work or self._planned(pool, self._restore(pool))
        timing.data_seconds += time.perf_counter() - self._since
        if self._forecast.is_needed:
            self._count_work(pool)
        launches = self._runner.launch(work.plans, work.built, work.examples, work.records)
        remaining = work.waves
        while True:
            waves = remaining[: self._waves_per_round]
            remaining = remaining[self._waves_per_round :]
            started = time.perf_counter()
            num_plans = sum(len(wave[self._group]) for wave in waves)
            fetched = fetch(islice(launches, num_plans))
            # Sequence-parallel peers have the same scores, so only the first of them reports.
            is_first_peer = self._rank_in_group == 0
            self._end_round(pool, work, fetched if is_first_peer else None, len(waves), started)
            if not remaining:
                break
        if self._world.is_main:
            self._writer.submit(block.keep, pool)
        for wave in work.waves:
            for group_plans in wave:
                timing.batches += sum(plan is not None for plan in group_plans)
        timing.sequences += len(work.examples)
        self._count_time()

    def _count_work(self, pool: Pool) -> None:
        """Count the whole pool, whatever of it is saved. The engines may compile now."""
        started = time.perf_counter()
        runner = self._runner
        if pool.work is not None:
            waves = pool.work.waves
        else:
            sharded = runner.engine.sharded
            waves = schedule(pool.examples, runner.batching, self._num_groups, sharded)
        self._forecast.count(pool, waves)
        self._since += time.perf_counter() - started  # Like loading, this is no part of the rate.

    def _restore(self, pool: Pool) -> list[int]:
        """Rank 0 puts saved scores in the pool. All ranks learn which places lack one."""
        saved: dict[Key, TokenScores] = {}
        if self._journal is not None:
            wanted = dict(zip(pool.keys, pool.examples, strict=True))
            if self._head_inputs is not None:  # Scores are of no use without the head's inputs.
                wanted = {
                    key: wanted[key] for key in wanted if self._head_inputs.resumes(wanted[key])
                }
            saved = self._journal.restore(self._loader.name, wanted)
        drafts = self._runner.drafts
        if drafts is not None:  # A record's features may have been removed since.
            saved = {key: scores for key, scores in saved.items() if drafts.holds(key[0])}
        if saved:
            pool.scores = list(map(saved.get, pool.keys))
            logprobs = np.concatenate([scores.logprobs for scores in saved.values()])
            self._advance(pool.block, len(logprobs), total(logprobs), saved=True)
        lacking = self._world.from_main(np.array([key not in saved for key in pool.keys]))
        return list(np.flatnonzero(lacking).tolist())

    def _end_round(
        self, pool: Pool, work: Work, fetched: Fetched | None, num_waves: int, started: float
    ) -> None:
        """Meet the other ranks, and have the round saved. Raises Stopped only once it is."""
        seconds = time.perf_counter() - started
        world = self._world
        # The last round is saved first, so that a kill loses no more than two rounds.
        if self._saving is not None:
            with nullcontext() if self._saving.done() else world.busy():
                self._saving.result()
        reports = world.gather(_report(seconds, self._stop.signal_number, fetched, work))
        broken = [report.broken for report in reports if report.broken is not None]
        if broken:
            self._catch_up()
            raise self._not_finite(pool.block, *min(broken))
        shares = world.to_main(fetched) if num_waves else []
        if world.is_main:
            self._saving = self._writer.submit(self._save, pool, work, shares)
        if num_waves:
            self._size_next_round(num_waves, max(report.seconds for report in reports))
            tokens = sum(report.tokens for report in reports)
            self._advance(pool.block, tokens, sum(report.logprob for report in reports))
            self._timing.tokens += tokens
        signal_number = max(report.signal_number for report in reports)
        if signal_number:
            self._catch_up()
            raise Stopped(signal_number)

    def _size_next_round(self, num_waves: int, seconds: float) -> None:
        """Aim at _ROUND_SECONDS, given that the slowest rank took `seconds` for `num_waves`."""
        fitting = int(num_waves * _ROUND_SECONDS / max(1e-6, seconds))
        limit = min(2 * self._waves_per_round, _MAX_WAVES_PER_ROUND)
        self._waves_per_round = max(1, min(fitting, limit))

    def _advance(self, block: Block, tokens: int, logprob: float, saved: bool = False) -> None:
        """Report progress, in which `tokens` stand for their share of the block's size."""
        size = tokens * block.size / block.targets
        self._progress.advance({"tokens": tokens, "logprob": logprob, "size": size, "saved": saved})

    def _save(self, pool: Pool, work: Work, shares: list[Fetched | None]) -> None:
        """Put the ranks' scores in the pool and the journal. This runs on the writer's thread."""
        filled = [share for share in shares if share is not None]
        if not filled:
            return
        fetched = Fetched.join(filled)
        if self._head_inputs is not None:
            examples = [work.examples[member] for member in fetched.members]
            self._head_inputs.append(examples, fetched.columns.pop(HEAD_INPUTS))
        spans = fetched.spans()
        places = [work.places[member] for member in spans]
        for place, scores in zip(places, fetched.scores_at(spans.values()), strict=True):
            pool.scores[place] = scores
        if self._journal is not None:
            keys = [pool.keys[place] for place in places]
            examples = [pool.examples[place] for place in places]
            self._journal.save(self._loader.name, keys, examples, fetched.columns, spans.values())

    def _not_finite(self, block: Block, index: int, model_is_finite: bool) -> RunError:
        record = next(record for record in block.records if record.row.index == index)
        if self._runner.live_reference is not None and model_is_finite:
            engine, who, prefix = self._runner.live_reference, "reference", "reference."
        else:
            engine, who, prefix = self._runner.engine, "model", ""
        precision = engine.backbone.precision
        settings = wider_precision(precision.compute, engine.backbone.device)
        wider = [prefix + setting for setting in settings]
        advice = f"Try {either(wider)}." if wider else f"Check the {who}'s weights."
        return RunError(
            f"{record.row.place}: the {who} gives NaN or infinity in {precision.name}, "
            f"on this record or one in its batch. {advice}"
        )


def _make_from_scores(make: Callable[[list[ScoredRecord]], T], block: Block) -> T:
    return make(block.scored())


def _bad_record_error(record: EncodedRecord, some_good: bool) -> DataError:
    """Return the refusal of a bad record. It advises skipping only if that leaves some record."""
    skip = ", or add data.on_error=skip to go on without it" if some_good else ""
    return DataError(f"{record.row.place}: {record.error}\nMend the record{skip}.")


def _report(seconds: float, signal_number: int, fetched: Fetched | None, work: Work) -> _Report:
    """Sum up this rank's round for the other ranks."""
    if fetched is None:
        return _Report(seconds, signal_number, tokens=0, logprob=0.0, broken=None)
    logprobs = fetched.columns["logprobs"]
    kl = fetched.columns.get("kl")
    logprob = total(logprobs)
    is_finite = math.isfinite(logprob) and (kl is None or np.isfinite(kl).all())
    broken = None if is_finite else _first_broken(fetched, work)
    return _Report(seconds, signal_number, len(logprobs), logprob, broken)


def _first_broken(fetched: Fetched, work: Work) -> tuple[int, bool]:
    """Return the first record with NaN or infinity, and whether its log-probs are all finite."""
    record_of_target = np.array(work.records)[fetched.members].repeat(fetched.counts)
    model_is_finite = np.isfinite(fetched.columns["logprobs"])
    is_finite = model_is_finite
    if "kl" in fetched.columns:
        is_finite = model_is_finite & np.isfinite(fetched.columns["kl"])
    first = record_of_target[~is_finite].min()
    return int(first), bool(model_is_finite[record_of_target == first].all())
