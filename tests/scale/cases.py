"""Records of token ids for tiny models, and the checks that scores are right."""

import json
from functools import cache

import numpy as np
import pytest

from tests import reference
from tests.cli import read_jsonl

TOLERANCE = 1e-4


def documents(count, shortest=2, longest=60, seed=0):
    random = np.random.default_rng(seed)
    lengths = random.integers(shortest, longest + 1, count)
    return [{"input_ids": random.integers(3, 97, length).tolist()} for length in lengths]


def families(seed=0):
    """Groups whose prompts start alike, of odd and even lengths, and some past a sliding window."""
    random = np.random.default_rng(seed)

    def ids(count):
        return random.integers(3, 97, count).tolist()

    header = ids(30)
    return [
        {"prompt_ids": start + ids(own), "completion_ids": [ids(n) for n in lengths]}
        for start, own, lengths in [
            (header, 9, [1, 4, 110]),
            ([], 1, [1, 200]),
            (header, 2, [7, 8]),
            ([], 120, [3, 2]),
            ([], 5, [33, 41]),
        ]
    ]


def scores_in(folder):
    """Each score of a run, in order, once it is checked that every record has its one line."""
    lines = read_jsonl(folder / "scores.jsonl")
    assert [line["index"] for line in lines] == list(range(len(lines)))
    return [
        score
        for line in lines
        for score in line.get("completions")
        or ([line["chosen"], line["rejected"]] if "chosen" in line else [line])
    ]


# Many tests score the same records, and none changes its model.
_plain_log_probs = cache(reference.log_probs)


def assert_plain_scores(folder, model, records):
    """The run scored `records` as the model's own forward does."""
    rows = []
    for record in records:
        if "input_ids" in record:
            rows.append((record["input_ids"], 1))
        else:
            prompt = record["prompt_ids"]
            rows += [(prompt + ids, len(prompt)) for ids in record["completion_ids"]]
    for score, (ids, first) in zip(scores_in(folder), rows, strict=True):
        assert score["token_ids"] == ids[first:]
        expected = _plain_log_probs(model, tuple(ids))[first - 1 :]
        np.testing.assert_allclose(score["token_logprobs"], expected, atol=TOLERANCE, rtol=0)


def assert_same_scores(folder, expected):
    for ours, theirs in zip(scores_in(folder), scores_in(expected), strict=True):
        assert ours.keys() == theirs.keys()
        for key, value in theirs.items():
            slack = TOLERANCE * (theirs["num_tokens"] if key == "logprob" else 1)
            assert_close(ours[key], value, slack)


def assert_close(ours, theirs, slack=TOLERANCE):
    """Two JSON values are equal but for rounding."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[key] for key in theirs], list(theirs.values())
    if isinstance(theirs, list):
        for one, other in zip(ours, theirs, strict=True):
            assert_close(one, other, slack)
    else:
        assert ours == (pytest.approx(theirs, abs=slack) if isinstance(theirs, float) else theirs)


def read_json(path):
    return json.loads(path.read_text())
