"""A run replaces neither its own input, nor a file that something else has made."""

import pytest

from tests.cli import write_jsonl
from tests.training import plain
from tests.training.plain import command

OVERWRITE = "output.overwrite=true"
OUTPUTS = [
    ("eval_ppl", "documents.jsonl"),
    ("score_logprobs", "scores.jsonl"),
    ("train", "metrics.jsonl"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return plain.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "pairs.jsonl", plain.pairs(2))


@pytest.mark.parametrize(("name", "output"), OUTPUTS)
def test_data_with_an_outputs_name_is_kept(model, data, tmp_path, name, output):
    content, path = data.read_bytes(), data.rename(tmp_path / output)
    for more in ([], [OVERWRITE]):
        assert "would replace" in command(name, model, path, tmp_path, *more, code=2).stderr
    assert path.read_bytes() == content


def test_a_reference_in_the_runs_model_folder_is_kept(model, data, tmp_path):
    plain.with_lora(model).save_pretrained(tmp_path / "model")
    more = ["objective=dpo", f"reference={model}", f"reference.adapter={tmp_path / 'model'}"]
    refusal = command("train", model, data, tmp_path, *more, OVERWRITE, code=2).stderr
    assert "would replace" in refusal


@pytest.mark.parametrize(("name", "output"), OUTPUTS)
def test_a_file_of_unknown_origin_is_replaced_only_on_request(model, data, tmp_path, name, output):
    (tmp_path / output).write_text("mine")
    assert f"{output} is in the way" in command(name, model, data, tmp_path, code=2).stderr
    assert (tmp_path / output).read_text() == "mine"
    command(name, model, data, tmp_path, OVERWRITE)


def test_training_keeps_an_evaluations_report(model, data, tmp_path):
    command("eval_ppl", model, data, tmp_path)
    report = (tmp_path / "report.html").read_bytes()
    assert "report.html is in the way" in command("train", model, data, tmp_path, code=2).stderr
    assert (tmp_path / "report.html").read_bytes() == report


def test_evaluating_in_a_training_runs_folder(model, data, tmp_path):
    command("train", model, data, tmp_path)
    report = (tmp_path / "report.html").read_bytes()
    assert "eval.html" in command("eval_ppl", model, data, tmp_path, OVERWRITE).stdout
    assert (tmp_path / "report.html").read_bytes() == report and (tmp_path / "eval.html").exists()


def test_a_data_sets_own_id_column_counts_as_a_change(model, data, tmp_path):
    own = f"data.sets.one.path={data}"
    command("score_logprobs", model, data, tmp_path, own)
    more = [own, "data.sets.one.columns.id=prompt"]
    refusal = command("score_logprobs", model, data, tmp_path, *more, code=2).stderr
    assert "data.columns.id: was None, is now prompt" in refusal
