"""A repeated command never shows a stale number, and never keeps less than the stored run did."""

import json
import shutil
from unittest import mock

import pytest

from seqtool.config import DataConfig
from seqtool.data.readers.paths import data_files
from seqtool.runtime.files import file_checksum, read_json, write_json
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.training import plain

EACH_STEP = ["train.batch_size=3", "train.lr=0.01", "train.schedule=constant", "train.save_every=1"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return plain.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "pairs.jsonl", plain.pairs())


def steps_in(run):
    return [int(path.name[5:]) for path in sorted(run.glob("checkpoints/step-*[0-9]"))]


def test_a_longer_run_keeps_as_much_as_the_stored_one_unless_told(model, pairs, tmp_path):
    usual = EACH_STEP[:3]
    plain.train(model, pairs, tmp_path, *EACH_STEP, "train.steps=3", "train.keep_checkpoints=all")
    plain.train(model, pairs, tmp_path, *usual, "train.steps=5")
    plain.train(model, pairs, tmp_path, *usual, "train.steps=6")
    assert steps_in(tmp_path) == [1, 2, 3, 4, 5, 6]
    plain.train(model, pairs, tmp_path, *usual, "train.steps=7", "train.keep_checkpoints=3")
    assert steps_in(tmp_path) == [5, 6, 7]


def test_a_longer_run_keeps_the_best_checkpoint_without_validation(model, pairs, tmp_path):
    valid = [f"train.valid.dev={pairs}", "train.valid_every=1", "train.keep_best=max:dev/loss"]
    plain.train(model, pairs, tmp_path, *EACH_STEP, "train.steps=2", *valid)
    plain.train(model, pairs, tmp_path, *EACH_STEP, "train.steps=6")
    assert steps_in(tmp_path) == [1, 5, 6]
    assert (tmp_path / "best").resolve().name == "step-000001"


def test_results_inside_a_checkpoint_keep_it_from_being_pruned(model, pairs, tmp_path):
    plain.train(model, pairs, tmp_path, *EACH_STEP, "train.steps=2")
    first = tmp_path / "checkpoints/step-000001"
    plain.command("eval_ppl", first, pairs, first / "eval")
    result = (first / "eval/results.json").read_bytes()
    plain.train(model, pairs, tmp_path, *EACH_STEP, "train.steps=5")
    assert steps_in(tmp_path) == [1, 4, 5]
    plain.train(model, pairs, tmp_path, *EACH_STEP, "train.steps=1", "output.overwrite=true")
    assert (tmp_path / "checkpoints/step-000001.old/eval/results.json").read_bytes() == result


def test_an_edited_table_stays_as_it_is(model, pairs, tmp_path):
    plain.command("score_logprobs", model, pairs, tmp_path, "output.table=csv")
    table = tmp_path / "scores.csv"
    table.write_text(edited := table.read_text() + "my total\n")
    said = plain.command("score_logprobs", model, pairs, tmp_path, "output.table=csv").stderr
    assert table.read_text() == edited and "had finished" in said
    plain.command("score_logprobs", model, pairs, tmp_path, "output.overwrite=true")
    assert (tmp_path / "scores.csv.old").read_text() == edited


def test_each_damaged_copy_is_kept(model, pairs, tmp_path):
    plain.command("eval_ppl", model, pairs, tmp_path)
    lines = tmp_path / "documents.jsonl"
    sound = lines.read_text()
    for note in ("first", "second"):
        lines.write_text(sound + note)
        plain.command("eval_ppl", model, pairs, tmp_path)
        assert lines.read_text() == sound
    assert (tmp_path / "documents.jsonl.damaged").read_text() == sound + "first"
    assert (tmp_path / "documents.jsonl.2.damaged").read_text() == sound + "second"


def test_the_score_page_never_moves_onto_a_users_page(model, pairs, tmp_path):
    plain.command("score_logprobs", model, pairs, tmp_path)
    (tmp_path / "scores.html").write_text("mine")
    plain.command("eval_ppl", model, pairs, tmp_path)
    assert (tmp_path / "scores.html").read_text() == "mine"


@pytest.mark.parametrize("pattern", ["", "/**/*.json*"])
def test_runs_and_exports_in_a_data_folder_are_no_data(model, pairs, tmp_path, pattern):
    shutil.copy(pairs, tmp_path)
    valid = [f"train.valid.dev={pairs}", "train.keep_best=true"]
    plain.train(model, tmp_path, tmp_path / "run", "train.steps=1", *valid)
    plain.train(tmp_path / "run/model", tmp_path, tmp_path / "lora", "train.lora.rank=2")
    assert seqtool("export", f"model={tmp_path}/run/best", f"output.dir={tmp_path}/out").code == 0
    sweep = [f"model={model}", f"+data={tmp_path}", "protocol.window=8,16"]
    assert seqtool("eval-ppl", "-m", *sweep, f"output.dir={tmp_path}/sweep").code == 0
    assert list(data_files(DataConfig(path=f"{tmp_path}{pattern}"))) == [tmp_path / "pairs.jsonl"]


@pytest.mark.parametrize("name", ["more.xlsx", "more.ODS", "more.pkl"])
def test_a_table_that_cannot_be_read_is_not_passed_over(model, tmp_path, name):
    data = tmp_path / "data"
    data.mkdir()
    (data / "texts.csv").write_text("text\nw4 w5\n")
    (data / name).write_bytes(b"PK\3\4")
    said = plain.command("eval_ppl", model, data, tmp_path / "out", code=2).stderr
    assert name in said and f"{data}/*.csv" in said
    plain.command("eval_ppl", model, f"{data}/*.csv", tmp_path / "out")


@pytest.mark.parametrize("lora", [[], ["train.lora.rank=2"]], ids=["full", "lora"])
def test_a_finished_run_is_validated_on_another_file(model, pairs, tmp_path, lora):
    other = write_jsonl(tmp_path / "other.jsonl", plain.pairs(12)[7:])
    settings = [*EACH_STEP, "train.steps=2", *lora]
    plain.train(model, pairs, tmp_path / "run", *settings, f"train.valid.dev={pairs}")
    weights = {file: file.read_bytes() for file in tmp_path.glob("run/model/*.safetensors")}
    plain.train(model, pairs, tmp_path / "run", *settings, f"train.valid.dev={other}")
    plain.train(model, pairs, tmp_path / "fresh", *settings, f"train.valid.dev={other}")
    again, fresh = (read_json(tmp_path / run / "train.json")["result"] for run in ("run", "fresh"))
    assert again["valid"]["dev"]["loss"] == pytest.approx(fresh["valid"]["dev"]["loss"])
    assert again["before"]["valid"]["dev"]["loss"] == fresh["before"]["valid"]["dev"]["loss"]
    assert weights and all(file.read_bytes() == content for file, content in weights.items())
    said = plain.train(model, pairs, tmp_path / "run", *settings, f"train.valid.dev={other}")
    assert "Its stored result follows" in said.stderr


def test_a_longer_run_draws_no_curve_across_two_validation_files(model, pairs, tmp_path):
    held = write_jsonl(tmp_path / "held.jsonl", plain.pairs(3))
    settings = [*EACH_STEP, "train.valid_every=1", f"train.valid.dev={held}"]
    plain.train(model, pairs, tmp_path / "run", *settings, "train.steps=2")
    write_jsonl(held, plain.pairs(12)[7:])
    plain.train(model, pairs, tmp_path / "run", *settings, "train.steps=3")
    plain.train(model, pairs, tmp_path / "fresh", *settings, "train.steps=3")
    again, fresh = (read_json(tmp_path / run / "train.json") for run in ("run", "fresh"))
    assert again["valid_since"] == {"valid/dev": 3}
    assert again["result"]["before"] == fresh["result"]["before"]


@pytest.mark.parametrize(
    ("command", "record", "lines"),
    [
        ("eval_ppl", "results.json", "documents.jsonl"),
        ("score_logprobs", "run.json", "scores.jsonl"),
    ],
)
def test_finished_scores_of_other_tokens_are_computed_again(
    model, pairs, tmp_path, command, record, lines
):
    """The stored run is changed, as if an earlier release had tokenised one record otherwise."""
    plain.command(command, model, pairs, tmp_path)
    todays = (tmp_path / lines).read_text()
    third = read_jsonl(tmp_path / lines)[2]
    outdated = todays.replace(third.get("chosen", third)["tokens_hash"], "0" * 16)
    (tmp_path / lines).write_text(outdated)
    stored = read_json(tmp_path / record)
    stored["provenance"]["checksums"][lines] = file_checksum(tmp_path / lines)
    write_json(tmp_path / record, stored)

    assert "It is run again" in plain.command(command, model, pairs, tmp_path).stderr
    assert (tmp_path / lines).read_text() == todays
    assert (tmp_path / "run.old" / lines).read_text() == outdated
    assert read_json(tmp_path / "run.old" / record) == stored
    assert "had finished" in plain.command(command, model, pairs, tmp_path).stderr


def test_a_finished_training_run_on_other_tokens_is_trained_again(model, pairs, tmp_path):
    plain.train(model, pairs, tmp_path, *plain.FOUR_STEPS)
    stored = read_json(tmp_path / "train.json")
    stored["provenance"]["tokens_fingerprint"] = "0" * 16
    write_json(tmp_path / "train.json", stored)

    assert "It is run again" in plain.train(model, pairs, tmp_path, *plain.FOUR_STEPS).stderr
    plain.assert_equals_plain(tmp_path, model, "sft")
    assert json.loads((tmp_path / "run.old/train.json").read_text())["result"] == stored["result"]
    assert steps_in(tmp_path / "run.old") == [4]
    plain.command("eval_ppl", tmp_path / "run.old/model", pairs, tmp_path / "old")


def test_a_stopped_extension_is_replaced_without_a_false_alarm(model, pairs, tmp_path):
    """The longer run fails after its last step, as on a full disk."""
    plain.train(model, pairs, tmp_path, *EACH_STEP, "train.steps=2")
    with mock.patch("seqtool.training.saved_model.SavedModel.write_folder", side_effect=OSError):
        plain.train(model, pairs, tmp_path, *EACH_STEP, "train.steps=3", code=1)
    assert "metrics.jsonl" not in read_json(tmp_path / "train.json")["provenance"]["checksums"]
    plain.train(model, pairs, tmp_path, *EACH_STEP, "train.steps=1", "output.overwrite=true")
    assert not list(tmp_path.glob("*.old"))


def test_a_users_data_is_read_under_the_name_of_another_commands_output(model, pairs, tmp_path):
    items = shutil.copy(pairs, tmp_path / "items.jsonl")
    plain.command("eval_ppl", model, tmp_path, tmp_path)
    for path in (tmp_path, tmp_path / "*"):
        assert list(data_files(DataConfig(path=str(path)))) == [items]


def test_a_correction_that_leaves_the_tokens_alone_costs_no_training(model, pairs, tmp_path):
    """The stored run is changed to an earlier release's, which had another stride."""
    plain.train(model, pairs, tmp_path, *plain.FOUR_STEPS)
    stored = read_json(tmp_path / "train.json")
    settings = stored["provenance"]["settings"]
    settings["model.tokenizer"] = settings["model.tokenizer"].partition("-")[0]
    settings["protocol.stride"] -= 1
    write_json(tmp_path / "train.json", stored)
    said = plain.train(model, pairs, tmp_path, *plain.FOUR_STEPS).stderr
    assert "Its stored result follows" in said


def test_the_last_step_alone_is_not_called_the_best_on_new_data(model, pairs, tmp_path):
    settings = [*EACH_STEP, "train.steps=2", "train.valid_every=1", "train.keep_best=true"]
    plain.train(model, pairs, tmp_path, *settings, f"train.valid.dev={pairs}")
    plain.train(model, pairs, tmp_path, *settings, f"train.valid.other={pairs}")
    assert read_json(tmp_path / "train.json")["result"]["best"]["since"] == 2
