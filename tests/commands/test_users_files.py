"""What the commands make of keys that other trainers use, and of files that fit no shape."""

import json
import signal
import subprocess
import sys

import pytest

from seqtool.training.schedule import Schedule
from tests.cli import read_jsonl, write_jsonl
from tests.training import plain

COMMANDS = ["collate_check", "eval_ppl", "score_logprobs", "train"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return plain.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(model, tmp_path):
    def command(name, records, *more, code=0):
        data = write_jsonl(tmp_path / "rows.jsonl", records)
        return plain.command(name, model, data, tmp_path / name, *more, code=code)

    return command


def test_an_undesirable_row_is_scored_but_never_learnt_or_evaluated(run, tmp_path):
    rows = [
        {"prompt": "w4", "completion": " w5 w6", "label": True},
        {"prompt": "w4", "completion": " w7 w8 w9", "label": False},
    ]
    for name in COMMANDS:
        outcome = run(name, rows)
        assert "undesirable" in outcome.stdout + outcome.stderr, name
    assert [line["tokens"] for line in plain.metrics(tmp_path / "train")] == [3]
    assert json.loads((tmp_path / "train/train.json").read_text())["result"]["skipped"] == 1
    overall = json.loads((tmp_path / "eval_ppl/results.json").read_text())["overall"]
    assert (overall["tokens"], overall["flags"]["undesirable"]["count"]) == (2, 1)
    line = read_jsonl(tmp_path / "score_logprobs/scores.jsonl")[1]
    assert (line["num_tokens"], line["flags"]) == (3, ["undesirable"])


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_reports_an_unread_mask_and_training_stops(run, name):
    rows = [{"input_ids": [4, 5, 6, 2], "keep": [0, 0, 1, 1], "lang": "en"}]
    outcome = run(name, rows, code={"collate_check": 1, "train": 2}.get(name, 0))
    assert "unread-column" in outcome.stdout + outcome.stderr


def test_collate_check_lists_the_columns(run, tmp_path):
    outcome = run("collate_check", [{"text": "w4 w5", "source": "web"}, {"TEXT": "w6", "id": 1}])
    result = json.loads((tmp_path / "collate_check/check.json").read_text())
    assert result["stats"]["columns"] == {"read": ["TEXT", "id", "text"], "unread": ["source"]}
    assert result["findings"] == [] and "Not read  source" in outcome.stdout


def test_sft_keeps_the_prompt_whatever_the_rejected_sides_length(run, tmp_path):
    pair = {"prompt": " ".join(["w4"] * 10), "chosen": " w5 w6"}
    more = ["data.max_length=16", "data.truncate=left"]
    run("train", [pair | {"rejected": " w7" * 30}], *more)
    cut = plain.metrics(tmp_path / "train")
    run("train", [pair | {"rejected": " w7"}], *more, "output.overwrite=true")
    assert cut == plain.metrics(tmp_path / "train")


@pytest.mark.parametrize("name", COMMANDS)
def test_a_file_that_fits_no_shape_is_refused_before_torch_is_imported(model, tmp_path, name):
    (tmp_path / "sentences.csv").write_text("sentence,source\nIt rains.,web\nIt snows.,web\n")
    program = "import sys; from seqtool.cli.main import run; code = run(sys.argv[1:]); "
    program += "print(code, 'torch' in sys.modules)"
    settings = [f"+data={tmp_path / 'sentences.csv'}", f"model={model}", f"output.dir={tmp_path}/o"]
    command = [sys.executable, "-c", program, name.replace("_", "-"), *settings]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["2", "False"]
    assert "data.columns.text=sentence" in done.stderr and "on_error" not in done.stderr


def test_skipping_looks_past_any_number_of_shapeless_rows(run):
    rows = [{"other": 1}] * 1500
    assert "no known shape" in run("eval_ppl", rows, "data.on_error=skip", code=2).stderr
    run("eval_ppl", [*rows, {"text": "w4 w5"}], "data.on_error=skip")


@pytest.mark.parametrize("name", COMMANDS)
def test_skipping_is_suggested_only_where_some_rows_are_good(run, name):
    code = 1 if name == "collate_check" else 2
    for rows, suggested in (([{"text": 1}], False), ([{"text": 1}, {"text": "w4 w5"}], True)):
        outcome = run(name, rows, code=code)
        assert ("on_error=skip" in outcome.stdout + outcome.stderr) == suggested


@pytest.mark.parametrize("name", COMMANDS)
def test_rows_that_are_added_during_a_run_stop_it(run, tmp_path, monkeypatch, name):
    from seqtool.prepare import attempt
    from seqtool.training import rehearsal

    def appending(module, function):
        usual = getattr(module, function)

        def hashed(*given, **options):
            found = usual(*given, **options)
            with (tmp_path / "rows.jsonl").open("a") as file:
                file.write('{"text": "w9 w9"}\n')
            return found

        monkeypatch.setattr(module, function, hashed)

    if name == "collate_check":
        appending(rehearsal, "scan_data")
    else:
        appending(attempt, "describe_inputs")
    assert "changed during the run" in run(name, [{"text": "w4 w5"}], code=2).stderr
    assert not list((tmp_path / name).glob("*.json*"))


@pytest.mark.parametrize(("data", "out"), [("d", "d/run"), ("d", "d"), ("d/**/*.json*", "d/run")])
def test_a_run_inside_its_data_folder_resumes(model, tmp_path, monkeypatch, data, out):
    (tmp_path / "d").mkdir()
    write_jsonl(tmp_path / "d/rows.jsonl", plain.pairs())
    given, step = [model, tmp_path / data, tmp_path / out, *plain.FOUR_STEPS], Schedule.lr
    with monkeypatch.context() as patch:
        patch.setattr(Schedule, "lr", lambda *a: signal.raise_signal(signal.SIGTERM) or step(*a))
        plain.train(*given, code=143)
    assert "Resumed after step 1" in plain.train(*given).stderr
    plain.assert_equals_plain(tmp_path / out, model, "sft")
    assert "had finished" in plain.train(*given).stderr
    for name in COMMANDS[:3]:
        plain.command(name, *given[:3])
    assert json.loads((tmp_path / out / "run.json").read_text())["summary"]["records"] == 7


def test_a_users_own_train_json_is_still_data(model, tmp_path):
    (tmp_path / "train.json").write_text(json.dumps([{"text": "w4 w5"}] * 2, indent=2))
    for name in COMMANDS[:3]:
        plain.command(name, model, tmp_path, tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["summary"]["records"] == 2
