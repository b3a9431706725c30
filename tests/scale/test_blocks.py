"""Several ranks over many blocks, where the next block is exchanged before this one is scored."""

import signal
from functools import partial

import pytest

from tests.cli import write_jsonl
from tests.scale import cases
from tests.scale.launch import forked, signal_at_batch, succeeds
from tests.scale.test_resume import restored

RECORDS = cases.documents(41, 30, 60)


def small_blocks(then=lambda: None):
    from seqtool.data import loader

    loader._MOST_ROWS = 2
    then()


def fail_at_row(index):
    from seqtool.data.tokenize.encoder import Encoder
    from seqtool.errors import DataError

    encode = Encoder.encode

    def failing(encoder, rows):
        if any(row.index == index for row in rows):
            raise DataError("One rank's disk is gone.")
        return encode(encoder, rows)

    Encoder.encode = failing


@pytest.fixture
def score(saved, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", RECORDS)
    places = [f"data={data}", f"model={saved()[1]}", f"output.dir={tmp_path / 'out'}"]
    return ["score-logprobs", *places, "collator.max_tokens=32"]


@pytest.mark.parametrize("parallel", ["data", "fsdp"])
def test_a_stop_and_a_resume_on_more_ranks(saved, score, tmp_path, parallel):
    stop = partial(small_blocks, partial(signal_at_batch, 7, signal.SIGTERM))
    outcomes = forked(2, *score, f"parallel={parallel}", faults={0: small_blocks, 1: stop})
    assert [outcome.code for outcome in outcomes] == [128 + signal.SIGTERM] * 2
    faults = dict.fromkeys(range(3), small_blocks)
    assert restored(succeeds(3, *score, f"parallel={parallel}", faults=faults)) > 12 * 29
    cases.assert_plain_scores(tmp_path / "out", saved()[0], RECORDS)


def test_one_ranks_fault_in_reading_ends_all_after_the_blocks_before_it(score):
    faults = {0: small_blocks, 1: partial(small_blocks, partial(fail_at_row, 13))}
    for outcome in forked(2, *score, faults=faults):
        assert outcome.code == 2 and "One rank's disk is gone" in outcome.stderr
    before = sum(len(record["input_ids"]) - 1 for record in RECORDS[:12])
    assert restored(succeeds(1, *score)) == before
