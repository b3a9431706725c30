"""Reading runs ahead of the model and writing behind it, within bounds, and no thread is left."""

import gc
import json
import signal
import sqlite3
import sys
import threading
from contextlib import closing
from itertools import count, islice

import pytest

from seqtool import Scorer
from seqtool.config import DataConfig, ProtocolConfig
from seqtool.data import loader as loading
from seqtool.data.tokenize.encoder import Encoder
from seqtool.engine.engine import Engine
from seqtool.errors import DataError
from seqtool.runs.journal import Journal
from seqtool.runtime.stop import Stopped
from seqtool.scoring.pipeline import Pipeline
from seqtool.scoring.runner import Runner
from seqtool.types import Row
from tests import models

BLOCK = 4  # rows, which make one batch
PATIENCE = 60  # seconds, spent only by a test that fails


@pytest.fixture(scope="module")
def scorer():
    return Scorer(models.tiny("llama"))


@pytest.fixture(autouse=True)
def small_blocks_and_nothing_left(monkeypatch):
    monkeypatch.setattr(loading, "_MOST_ROWS", BLOCK)
    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    yield
    assert not [each.name for each in threading.enumerate() if each.name.startswith("seqtool-")]
    assert sys.getswitchinterval() == interval
    assert gc.get_threshold() == thresholds


@pytest.fixture
def pipeline(scorer):
    return Pipeline(Runner(scorer._engine))


def loader_of(scorer, rows, on_read=lambda index: None):
    def read():
        for index in range(rows):
            on_read(index)
            yield Row(index, f"row {index}", {"input_ids": [3 + index % 90, 4, 5]}, size=10)

    data = DataConfig(name="rows")
    return loading.Loader(data, read, Encoder(scorer._vocabulary, data, ProtocolConfig(), "score"))


def before_each_batch(monkeypatch, action):
    score, numbers = Engine.score, count()

    def watched(*arguments, **options):
        action(next(numbers))
        return score(*arguments, **options)

    monkeypatch.setattr(Engine, "score", watched)


def test_the_next_batch_is_built_while_the_model_runs(scorer, pipeline, monkeypatch):
    running, built = ([threading.Event() for _ in range(3)] for _ in range(2))
    build, numbers = Runner.build, count()

    def watched(*arguments):
        number = next(numbers)
        assert number == 0 or running[number - 1].wait(PATIENCE)
        batches = build(*arguments)
        assert len(batches) == 1
        built[number].set()
        return batches

    def run(number):
        running[number].set()
        assert number == 2 or built[number + 1].wait(PATIENCE)

    monkeypatch.setattr(Runner, "build", watched)
    before_each_batch(monkeypatch, run)
    assert len(list(pipeline.score(loader_of(scorer, 3 * BLOCK)))) == 3 * BLOCK


def test_a_block_is_written_while_the_model_runs_the_next(scorer, pipeline, monkeypatch):
    running, written = threading.Event(), []

    def write(block):
        assert running.wait(PATIENCE)
        written.extend(scored.encoded.row.index for scored in block)

    before_each_batch(monkeypatch, lambda number: number == 1 and running.set())
    pipeline.write(loader_of(scorer, 3 * BLOCK), write)
    assert written == list(range(3 * BLOCK))


def test_reading_stays_within_four_blocks_of_writing(scorer, pipeline):
    written, gaps = [], []
    loader = loader_of(scorer, 30 * BLOCK, lambda index: gaps.append(index + 1 - len(written)))
    pipeline.write(loader, written.extend)
    assert 2 * BLOCK <= max(gaps) <= 4 * BLOCK


def test_a_fault_in_reading_comes_after_the_blocks_before_it(scorer, pipeline):
    def fail(index):
        if index == 2 * BLOCK:
            raise DataError("The file is cut short.")

    seen = []
    with pytest.raises(DataError, match="cut short"):
        seen.extend(pipeline.score(loader_of(scorer, 100, fail)))
    assert len(seen) == 2 * BLOCK


def test_a_fault_in_writing_comes_before_a_later_one_of_the_model(scorer, pipeline, monkeypatch):
    failed = threading.Event()

    def run(number):
        if number == 1:
            failed.set()
            raise RuntimeError("The model broke.")

    def write(block):
        assert failed.wait(PATIENCE)
        raise OSError("The disk is full.")

    before_each_batch(monkeypatch, run)
    with pytest.raises(OSError, match="disk is full"):
        pipeline.write(loader_of(scorer, 100), write)


@pytest.mark.parametrize(
    ("owns_process", "threshold", "is_raised"),
    [(True, 0, False), (True, 100, True), (True, 10**6, False), (False, 100, False)],
)
def test_only_a_command_tunes_the_collector(scorer, pipeline, owns_process, threshold, is_raised):
    pipeline.owns_process = owns_process
    before, seen = gc.get_threshold(), []
    gc.set_threshold(threshold)
    try:
        pipeline.write(loader_of(scorer, 6 * BLOCK), lambda _: seen.append(gc.get_threshold()[0]))
        assert gc.get_threshold() == (threshold, *before[1:])
    finally:
        gc.set_threshold(*before)
    assert seen[-1] > threshold if is_raised else seen[-1] == threshold


def test_a_program_keeps_the_threshold_that_it_sets_during_a_pass(scorer):
    def rows():
        for _ in range(3 * BLOCK):
            gc.set_threshold(123)
            yield {"input_ids": [4, 5, 6]}

    before = gc.get_threshold()
    try:
        scorer.perplexity(rows())
        assert gc.get_threshold() == (123, *before[1:])
    finally:
        gc.set_threshold(*before)


def test_a_stop_saves_all_that_was_scored(scorer, pipeline, monkeypatch, tmp_path):
    before_each_batch(monkeypatch, lambda n: n == 2 and pipeline.stop(signal.SIGTERM, None))
    with closing(Journal(tmp_path / "journal", {})) as pipeline.journal, pytest.raises(Stopped):
        pipeline.write(loader_of(scorer, 100), lambda block: None)
    with closing(sqlite3.connect(tmp_path / "journal")) as database:
        saved = database.execute("SELECT record FROM scores ORDER BY record").fetchall()
    assert saved == [(index,) for index in range(3 * BLOCK)]


def test_a_callers_records_are_read_on_its_thread_and_may_be_abandoned(scorer):
    threads = []

    def endless():
        while True:
            threads.append(threading.current_thread())
            yield {"input_ids": [4, 5, 6]}

    lines = json.dumps(list(islice(scorer.score(endless()), BLOCK + 1)))
    assert lines.count("tokens_hash") == BLOCK + 1
    assert set(threads) == {threading.current_thread()} and len(threads) <= 4 * BLOCK
