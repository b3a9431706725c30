"""Where DPO's reference log-probs come from."""

import gc
import math
import re

import pytest

from seqtool.engine.engine import Engine
from seqtool.training.trainer import Trainer
from tests import field
from tests.cli import read_jsonl, write_jsonl
from tests.training import plain
from tests.training.plain import FOUR_STEPS, assert_equals_plain, metrics, train

DPO = [*FOUR_STEPS, "objective=dpo"]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return plain.save_model(tmp_path_factory.mktemp("other"), seed=1)


def scored(model, data, folder, *more):
    plain.command("score_logprobs", model, data, folder, *more)
    return f"objective.reference_scores={folder}"


def test_another_model_is_freed_before_training(llama, other, pairs, tmp_path, monkeypatch):
    def engines():
        return sum(type(each) is Engine for each in gc.get_objects())

    gc.collect()
    before, during, start = engines(), [], Trainer.__init__
    monkeypatch.setattr(Trainer, "__init__", lambda *a: during.append(engines()) or start(*a))
    train(llama, pairs, tmp_path, *DPO, f"reference={other}")
    assert during == [before + 1]
    assert_equals_plain(tmp_path, llama, "dpo", reference=other)


def test_a_reference_with_another_vocabulary_is_refused(llama, pairs, tmp_path):
    foreign = field.models() / "base"
    refusal = train(llama, pairs, tmp_path / "run", *DPO, f"reference={foreign}", code=2).stderr
    assert "another vocabulary" in refusal


def test_the_output_of_score_logprobs_serves(llama, other, pairs, tmp_path):
    given = scored(other, pairs, tmp_path / "scores", "data.append_eos=true")
    assert "reference on" not in train(llama, pairs, tmp_path / "run", *DPO, given).stderr
    assert_equals_plain(tmp_path / "run", llama, "dpo", reference=other)


@pytest.mark.parametrize(
    ("scoring", "message"),
    [
        ([], "data.append_eos: false there, true here"),
        (["data.append_eos=true", "data.max_length=12"], "data.max_length: 12 there, 256 here"),
        (["data.append_eos=true", "data.limit=5"], "lacks 2 of the pairs, first row 5"),
        (["data.append_eos=true", "score.temperature=0.5"], "score.temperature=0.5"),
    ],
)
def test_scores_of_other_settings_are_refused(llama, pairs, tmp_path, scoring, message):
    given = scored(llama, pairs, tmp_path / "scores", *scoring)
    assert message in train(llama, pairs, tmp_path / "run", *DPO, given, code=2).stderr


def test_scores_of_another_template_are_refused(tiny_model, tmp_path):
    def turn(role, text):
        return [{"role": role, "content": text}]

    sides = {"chosen": turn("assistant", "Yes."), "rejected": turn("assistant", "No.")}
    data = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": turn("user", "Well?"), **sides}])
    template = tmp_path / "template.jinja"
    template.write_text((tiny_model / "chat_template.jinja").read_text().replace("helpful", "odd"))
    given = scored(tiny_model, data, tmp_path / "scores", f"model.chat_template={template}")
    refusal = train(tiny_model, data, tmp_path / "run", *DPO, given, code=2).stderr
    assert "line 1: row 0 was scored on other tokens" in refusal and "chat_template: " in refusal


def test_damaged_scores_are_named_by_line(llama, pairs, tmp_path):
    given = scored(llama, pairs, tmp_path / "scores", "data.append_eos=true")
    path = tmp_path / "scores" / "scores.jsonl"
    first, second, *rest = read_jsonl(path)
    for line, message in [
        ([1], "line 2 is not a pair's line"),
        ({"index": 1, "logprob": -1.0}, "line 2 is not a pair's line"),
        ({"index": 1, "error": "why"}, "line 2: row 1 was not scored: why"),
        ({**second, "chosen": {**second["chosen"], "logprob": math.nan}}, "line 2: a log-prob"),
    ]:
        write_jsonl(path, [first, line, *rest])
        assert message in train(llama, pairs, tmp_path / "run", *DPO, given, code=2).stderr


def test_changed_scores_are_refused_on_a_rerun(llama, other, pairs, tmp_path, sigterm_in_step):
    given = scored(llama, pairs, tmp_path / "scores", "data.append_eos=true")
    sigterm_in_step(1)
    train(llama, pairs, tmp_path / "run", *DPO, given, code=143)
    scored(other, pairs, tmp_path / "scores", "data.append_eos=true", "output.overwrite=true")
    refusal = train(llama, pairs, tmp_path / "run", *DPO, given, code=2).stderr
    assert "objective.reference_scores: was" in refusal


def test_other_kept_columns_do_not_make_them_other_scores(llama, pairs, tmp_path, sigterm_in_step):
    scoring = llama, pairs, tmp_path / "scores", "data.append_eos=true"
    given = scored(*scoring)
    sigterm_in_step(1)
    train(llama, pairs, tmp_path / "run", *DPO, given, code=143)
    scored(*scoring, "output.keep=[chosen]")
    scored(*scoring, "output.keep=[prompt]")
    scored(*scoring, "output.keep=[prompt]", "output.as_reference=true")  # This scores again.
    assert "prompt" in read_jsonl(tmp_path / "scores" / "scores.jsonl")[0]
    train(llama, pairs, tmp_path / "run", *DPO, given)
    assert_equals_plain(tmp_path / "run", llama, "dpo")


def test_only_the_pairs_that_the_run_reaches_are_scored(llama, pairs, tmp_path):
    more = ["objective=dpo", "train.steps=1", "train.batch_size=2", "train.shuffle=false"]
    stderr = train(llama, pairs, tmp_path, *more).stderr
    replies = [pair[side] for pair in plain.pairs(2) for side in ("chosen", "rejected")]
    targets = sum(len(reply.split()) + 1 for reply in replies)
    assert re.search(rf"reference on pairs: .*\b{targets} tokens", stderr)


def test_several_sets_with_skipped_cut_and_one_sided_pairs(llama, tmp_path):
    rows = plain.pairs()
    one = write_jsonl(tmp_path / "one.jsonl", [{"text": "w4"}, *rows[:3]])
    two = write_jsonl(tmp_path / "two.jsonl", [{**rows[3], "rejected": ""}, *rows[4:]])
    more = [f"data.sets.one={one}", f"data.sets.two={two}", "data.on_error=skip"]
    more += ["data.append_eos=false", "data.max_length=12", "data.truncate=left"]
    given = scored(llama, one, tmp_path / "scores", *more)
    for name, source in (("own", []), ("given", [given])):
        train(llama, one, tmp_path / name, "objective=dpo", *more, *source)
        (line,) = metrics(tmp_path / name)
        assert line["examples"] == 7 and line["loss"] == pytest.approx(math.log(2), abs=1e-6)
