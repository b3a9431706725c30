"""A joined text that comes in pieces is evaluated, saved and resumed as if it were whole."""

import io
from contextlib import closing

import pytest

from seqtool import Scorer
from seqtool.config import IntervalConfig
from seqtool.engine.head import Request
from seqtool.runs.journal import Journal
from seqtool.scoring.evaluate import evaluate
from seqtool.scoring.pipeline import Pipeline
from seqtool.scoring.runner import Runner
from tests import models
from tests.data.tokenize.test_joined_text import MIXED, loader, pieces_of
from tests.data.tools import llama_style, protocol


@pytest.fixture(scope="module")
def runner():
    model, reference = (Scorer(models.tiny("llama", seed, vocab_size=400)) for seed in (0, 1))
    return Runner(model._engine, Request(), reference._engine)


def outcome(pipeline, subject):
    lines = io.StringIO()
    interval = IntervalConfig(sequences=True, tokens=True, iterations=100)
    evaluation = evaluate(pipeline, [subject], interval, documents=lines)
    extremes = evaluation.extremes
    return evaluation.result(), lines.getvalue(), extremes.hardest(), extremes.easiest()


@pytest.mark.parametrize("name", ["default", "hf_guide", "llama_cpp"])
def test_figures_lines_and_saved_scores_are_the_whole_texts(runner, name, tmp_path):
    arguments = MIXED, llama_style(), protocol(name, join="\n", window=64)
    in_pieces = loader(*arguments)
    assert len(pieces_of(in_pieces)) > 5
    with closing(Journal(tmp_path / "journal", {})) as journal:
        expected = outcome(Pipeline(runner, journal=journal), loader(*arguments, whole_join=True))
        assert expected[0]["overall"]["reference"]["kl"] > 0
        assert outcome(Pipeline(runner), in_pieces) == expected

        resumed = Pipeline(runner, journal=journal)
        assert outcome(resumed, in_pieces) == expected
        assert resumed.timings["data"].tokens == 0
