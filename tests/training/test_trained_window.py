"""A model that was pretrained here is scored at the window that it was trained at."""

import json
import shutil
from types import SimpleNamespace

import pytest

import seqtool as api
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.training import plain

RUN = ["train.steps=1", "train.batch_size=2"]
STEP = "checkpoints/step-000001"
TEXTS = [{"text": " ".join(f"w{3 + n * k % 90}" for n in range(300))} for k in (7, 11)]
PROMPT = TEXTS[0]["text"]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("texts") / "texts.jsonl", TEXTS)


@pytest.fixture(scope="module")
def design(tmp_path_factory):
    return plain.save_model(tmp_path_factory.mktemp("design"), max_position_embeddings=1024)


@pytest.fixture(scope="module")
def pretrained(design, texts, tmp_path_factory):
    run = tmp_path_factory.mktemp("pretrained")
    plain.train(design, texts, run, *RUN, "model.init=random", "protocol.window=128")
    return run


def evaluated(model, texts, folder, *more):
    """The window and the loss."""
    plain.command("eval_ppl", model, texts, folder, *more, "output.overwrite=true")
    record = plain.record(folder, "results.json")
    return record["provenance"]["settings"]["protocol.window"], record["overall"]["loss"]


def test_each_form_of_the_model_has_its_window(pretrained, texts, tmp_path):
    expected = evaluated(pretrained / "model", texts, tmp_path / "eval", "protocol.window=128")
    whole = evaluated(pretrained / "model", texts, tmp_path / "eval", "protocol.window=1024")
    assert whole[0] == 1024 and abs(whole[1] - expected[1]) > 1e-4
    release = tmp_path / "release"
    assert seqtool("export", f"model={pretrained / STEP}", f"output.dir={release}").code == 0
    copy = shutil.copytree(pretrained / "model", tmp_path / "copy")
    for model in (pretrained / "model", pretrained / STEP, release, copy):
        assert evaluated(model, texts, tmp_path / "eval") == pytest.approx(expected, abs=1e-5)
    figures = api.Scorer.from_pretrained(copy, device="cpu").perplexity(TEXTS)
    assert figures["loss"] == pytest.approx(expected[1], abs=1e-5)


def test_a_completion_is_cut_to_it(pretrained, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": PROMPT, "completion": " w5 w6"}])
    default, cut, whole = (
        evaluated(pretrained / "model", rows, tmp_path / "eval", *more)[1]
        for more in ([], ["data.max_length=129"], ["protocol.window=1024"])
    )
    assert default == cut != whole


def test_a_tasks_item_is_cut_to_it(pretrained, tmp_path):
    rows = write_jsonl(tmp_path / "quiz.jsonl", [{"q": PROMPT, "c": ["w5", "w6"], "a": 0}])
    task = [f"+data={rows}", "task.prompt=q", "task.choices=c", "task.answer=a"]
    common = [f"model={pretrained / 'model'}", f"output.dir={tmp_path / 'eval'}", *task]
    items = []
    for more in ([], ["data.max_length=129"], ["data.max_length=1025"]):
        outcome = seqtool("eval-tasks", *common, *more, "output.overwrite=true")
        assert outcome.code == 0, outcome.stderr
        items.append(read_jsonl(tmp_path / "eval/items.jsonl"))
    assert items[0] == items[1] != items[2]


def test_the_lm_eval_back_end_takes_it_unless_max_length_is_given(pretrained):
    from seqtool.lm_eval import SeqtoolLM

    scorer = api.Scorer.from_pretrained(pretrained / "model", device="cpu")
    record = {"prompt": PROMPT, "completion": " w5 w6"}
    request = SimpleNamespace(args=tuple(record.values()))
    for max_length, longest in [(None, 129), (1024, 1025)]:
        ((logprob, _),) = SeqtoolLM(scorer, max_length).loglikelihood([request])
        (line,) = scorer.score([record], max_length=longest)
        assert logprob == pytest.approx(line["logprob"], abs=1e-5)


@pytest.mark.parametrize(
    ("more", "window"),
    [(["protocol.window=200"], 200), (["protocol.window=16", "train.lora.rank=2"], 128)],
)
def test_further_training_can_only_widen_it(more, window, pretrained, texts, tmp_path):
    plain.train(pretrained / "model", texts, tmp_path / "run", *RUN, *more)
    assert evaluated(tmp_path / "run/model", texts, tmp_path / "eval")[0] == window


def test_validation_keeps_the_long_completions_that_training_learns_on(pretrained, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": PROMPT, "completion": " w5 w6"}])
    plain.train(pretrained / "model", rows, tmp_path / "run", *RUN, f"train.valid.rows={rows}")
    validated = read_jsonl(tmp_path / "run/metrics.jsonl")[-1]["valid/rows/loss"]
    assert validated == pytest.approx(evaluated(tmp_path / "run/model", rows, tmp_path / "eval")[1])


def test_validation_keeps_them_after_pretraining_at_the_default_window_too(tmp_path):
    texts = write_jsonl(tmp_path / "texts.jsonl", [{"text": "w3 w4 w5"}, {"text": "w6 w7"}])
    design = plain.save_model(tmp_path / "design", max_position_embeddings=8192)
    plain.train(design, texts, tmp_path / "first", *RUN, "model.init=random")
    long = {"prompt": " ".join([PROMPT] * 14), "completion": " w5 w6"}  # 4,202 tokens
    rows = write_jsonl(tmp_path / "rows.jsonl", [long])
    plain.train(tmp_path / "first/model", texts, tmp_path / "run", *RUN, f"train.valid.rows={rows}")
    findings = plain.record(tmp_path / "run", "train.json")["datasets"]["valid/rows"]["findings"]
    assert "truncated" not in json.dumps(findings)


def test_tuning_a_model_from_elsewhere_sets_no_window(design, texts, tmp_path):
    plain.train(design, texts, tmp_path / "run", *RUN, "protocol.window=128")
    assert evaluated(tmp_path / "run/model", texts, tmp_path / "eval")[0] == 1024


def test_a_reference_has_its_window_too(pretrained, design, texts, tmp_path):
    assert evaluated(design, texts, tmp_path, f"reference={pretrained / 'model'}")[0] == 128


def test_token_rows_that_were_cut_beforehand_give_the_window(design, texts, tmp_path):
    rows = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": [n] * 33} for n in (4, 5, 6)])
    plain.train(design, rows, tmp_path / "run", *RUN, "model.init=random")
    assert evaluated(tmp_path / "run/model", texts, tmp_path / "eval")[0] == 32


def test_an_earlier_releases_model_has_it_from_its_runs_record(pretrained, texts, tmp_path):
    run = shutil.copytree(pretrained, tmp_path / "run")
    assert json.loads((run / "model/seqtool.json").read_text())["window"] == 128
    (run / "model/seqtool.json").unlink()
    assert evaluated(run / "model", texts, tmp_path / "eval")[0] == 128
